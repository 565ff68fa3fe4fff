package proxy

import (
	"errors"
	"net/http"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/guards/health"
	"warmpath/l7/resume"
	"warmpath/l7/router"
	"warmpath/l7/stream"
)

// resumeCounters count the streams that went on elsewhere, and why others were cut.
type resumeCounters struct {
	resumed, moved                            *metrics.Counter
	notResumable, noRoom, noEndpoint, inexact *metrics.Counter
}

func newResumeCounters(set *metrics.Set) resumeCounters {
	of := func(outcome string) *metrics.Counter {
		return set.GetOrCreateCounter(`warmpath_streams_resumed_total{outcome="` + outcome + `"}`)
	}
	return resumeCounters{of("resumed"), of("moved"), of("not_resumable"), of("no_room"), of("no_endpoint"), of("inexact")}
}

// A follower is the stream.Filter of one engine's response. While its answer could be continued, the
// exchange keeps its plan and its body.
type follower struct {
	*resume.Transcript
	x      *exchange
	target *router.Target
	// counted is how large the transcript may grow before it is counted again.
	counted int
	// noRoom is set if the buffer limit ended it, and stays once a move has been tried in vain.
	noRoom, stays bool
}

// follow has the attempt ask its engine for what it takes to continue the answer, if that could be done.
func (x *exchange) follow(answering *router.Member) {
	x.follower = nil
	if !x.access.Settings().Resume {
		return
	}
	body, transcript := resume.Begin(x.plan.Route, x.plan.Body, x.plan.Continuable(answering))
	if transcript != nil {
		x.plan.Body, x.follower = body, &follower{Transcript: transcript, x: x, target: answering.Target}
	}
}

// Sift implements stream.Filter.
func (f *follower) Sift(content []byte, ended bool) (events []byte, output bool) {
	events, output = f.Transcript.Sift(content, ended)
	if x := f.x; x.follower == f && x.plan != nil && x.stream.Committed() && !f.keeps() {
		x.delivery.letGo()
	}
	return events, output
}

// keeps counts what is kept against the buffer limit, and reports whether the answer can still be continued.
func (f *follower) keeps() bool {
	if size := f.Size(); size >= f.counted && !f.Abandoned() && f.Fault() == nil {
		f.counted = size + size/4 + 1024
		// The plan's hashes, ids and edited body come to about the body's size again.
		if f.noRoom = !f.x.conn.KeepCopies(len(f.x.request.Body) + f.counted); f.noRoom {
			f.Abandon()
		}
	}
	return !f.Abandoned()
}

// Leaving implements stream.Filter.
func (f *follower) Leaving() bool {
	return (f.target.Evacuating() || f.target.Health().Status() == health.Stalled) && !f.stays && f.Resumable()
}

// relay is stream.Relay, from as many engines as it takes.
func (d *delivery) relay(step stream.Step) stream.Step {
	x, s := d.x, &d.x.stream
	for {
		step = stream.Relay(s, step, &d.leg.source, d.loans, &d.flow)
		if step != stream.Paused && (step != stream.Failed || !s.Committed() || !x.access.Settings().Resume) {
			return step
		}
		f, cause := x.follower, s.Err()
		if step == stream.Paused {
			cause = f.Fault()
		}
		if cause != nil {
			if d.leg.Finish(d.failed(cause)); d.leg.clientLeft() {
				return s.Fail(cause)
			}
		}
		next, cut := d.continueElsewhere()
		switch {
		case cut == nil:
			step = next
		case cause == nil:
			step = s.Unpause()
		case step == stream.Failed:
			cut.Inc()
			return step
		default:
			// The client gets the engine's own words, as it would have.
			cut.Inc()
			if f.Abandon(); f.Fault() != nil {
				return s.Fail(cause)
			}
			return stream.Relay(s, s.Unpause(), &d.leg.source, nil, nil)
		}
	}
}

// failed is the outcome of the current leg, whose stream has ended early.
func (d *delivery) failed(cause error) router.Outcome {
	outcome := d.leg.interrupted(router.Broken, cause)
	if event, ok := errors.AsType[*resume.EngineError](cause); ok {
		outcome = router.Outcome{End: router.Answered, Status: event.Status}
	} else if errors.Is(cause, resume.ErrInexact) {
		outcome = router.Outcome{End: router.Cancelled}
	}
	outcome.Committed = true
	return outcome
}

// continueElsewhere tries other endpoints until one has taken the stream over, and returns the step at which
// its relay stopped. If none has, the stream is as it was, and cut is the counter of the reason.
func (d *delivery) continueElsewhere() (_ stream.Step, cut *metrics.Counter) {
	x, f, counters := d.x, d.x.follower, &d.x.proxy.resumes
	switch {
	case f != nil && f.noRoom:
		return 0, counters.noRoom
	case f == nil || !f.Resumable():
		return 0, counters.notResumable
	}
	ctx, placement := x.conn.Context(), x.plan.Placement
	cut = counters.noEndpoint
	for last := d.leg; ctx.Err() == nil && x.plan.Continue(ctx, &last.Lease, f.Tokens()); {
		last = new(leg)
		if !x.plan.ReserveToContinue(ctx, &last.Lease, !d.leg.Finished()) {
			break
		}
		x.prepareCall(ctx, last)
		// The connection has one watcher, which is still the last leg's.
		last.client, f.stays = nil, true
		step, err := d.splice(last)
		if err == nil {
			return step, nil
		}
		x.proxy.opts.Logger.Debug("a stream was not continued", "request_id", string(x.id), "endpoint", last.member.Target.ID(), "cause", err)
		if errors.Is(err, resume.ErrInexact) {
			cut = counters.inexact
			break
		}
	}
	x.plan.Placement, x.plan.Body = placement, nil
	return 0, cut
}

// splice has a reserved leg continue the answer. The leg that it replaces keeps its connection until the new
// one is seen to fit, so a move that fails costs the client nothing. After an error the new leg has finished.
func (d *delivery) splice(l *leg) (_ stream.Step, err error) {
	s := &d.x.stream
	d.replaced, d.leg, d.flow.From = d.leg, l, &l.source
	defer func() {
		if d.replaced != nil {
			l.cancel()
			d.leg, d.flow.From, d.replaced, d.joining = d.replaced, &d.replaced.source, nil, nil
		}
	}()
	first, err := d.openContinuation()
	if err != nil {
		return 0, err
	}
	old := s.Splice(&l.source.Conn.Response, d.joining)
	step := stream.Relay(s, s.Feed(first), &l.source, nil, &d.flow)
	if d.replaced == nil {
		return step, nil
	}
	if err = errors.Join(d.joining.Fault(), s.Err()); err == nil {
		err = errors.New("the client has gone")
		l.Finish(router.Outcome{End: router.ClientLeft})
	}
	l.Finish(d.failed(err))
	s.Restore(old)
	return 0, err
}

// openContinuation sends the current leg its request, and returns the bytes behind the head of its response.
func (d *delivery) openContinuation() (first []byte, err error) {
	x, l := d.x, d.leg
	body, transcript, err := x.follower.Continue(x.plan.Body, func(ids []uint32) (string, error) { return x.plan.Detokenize(l.ctx, l.member, ids) })
	if err != nil {
		// No model has run, so this counts neither against the endpoint nor as an attempt.
		l.Finish(router.Outcome{End: router.Unreachable, Local: true, Cause: err})
		return nil, err
	}
	d.joining = &follower{Transcript: transcript, x: x, target: l.member.Target}
	l.head = x.appendRequestHead(l.head, l.member, len(body), true)
	first, ok := l.open(body, false)
	if !ok {
		return nil, errors.Join(errors.New("it gave no response"), l.Outcome().Cause)
	}
	switch head := &l.source.Conn.Response; {
	case head.Status >= http.StatusInternalServerError || head.Status == http.StatusTooManyRequests:
		l.Finish(router.Outcome{End: router.Answered, Status: head.Status, Committed: true})
		return nil, errors.New("it answered " + http.StatusText(head.Status))
	case head.Status != http.StatusOK || !head.IsEventStream() || head.Header.Get("content-encoding") != nil:
		return nil, errors.Join(resume.ErrInexact, errors.New("it answered "+http.StatusText(head.Status)+", and not with events"))
	}
	return first, nil
}

// joined ends a splice, once the new leg's response has been seen to fit.
func (d *delivery) joined() {
	x, old := d.x, d.replaced
	if old.Finished() {
		x.proxy.resumes.resumed.Inc()
	} else {
		x.proxy.resumes.moved.Inc()
	}
	old.cancel()
	x.follower, x.plan.Body, d.replaced, d.joining = d.joining, nil, nil, nil
	x.record.Resumed++
}
