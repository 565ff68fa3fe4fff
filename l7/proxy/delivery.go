package proxy

import (
	"warmpath/l7/edge"
	"warmpath/l7/openai"
	"warmpath/l7/rawio"
	"warmpath/l7/record"
	"warmpath/l7/router"
	"warmpath/l7/stream"
)

// A delivery is one engine's response on its way to the client. It begins on the goroutine that made
// the attempt, may be carried by a loop, and then ends on another goroutine.
type delivery struct {
	x     *exchange
	leg   *leg
	loans *stream.Loans
	flow  stream.Flow
	// While leg tries to continue the answer, replaced is the leg that had it, and joining follows the new one.
	replaced *leg
	joining  *follower
	// flowing is set from when the stream is ready for a loop until it has returned. The attempt
	// keeps its legs meanwhile.
	flowing bool
}

// begin takes over from the head of the engine's response.
func (d *delivery) begin(x *exchange, l *leg, first []byte) failure {
	s, conn := &x.stream, l.source.Conn
	*d = delivery{x: x, leg: l, flow: stream.Flow{Stream: s, From: &l.source, Client: &x.response, Owner: d}}
	if conn.Response.Status >= 300 {
		conn.StopUpload()
	}
	if x.proxy.opts.Engines.Relay != nil {
		d.loans = &stream.Loans{Context: l.ctx, Client: x.conn, Metrics: x.proxy.opts.Metrics}
	}
	x.fields = x.engineFields(&conn.Response)
	s.Begin(&conn.Response, x.fields, x.plan.Route, d)
	if x.follower != nil && !s.SetFilter(x.follower) {
		x.follower = nil
	}
	step := d.relay(s.Feed(first))
	if step != stream.Refused {
		return d.end(step)
	}
	l.Finish(router.Outcome{End: router.Answered, Status: s.Status(), TooLong: s.TooLong()})
	if l.ctx.Err() == nil && x.plan.Retry(&l.Lease) {
		x.keep(s.Keep(), s.Status())
		l.hangUp(s.Drained())
		return failure{leg: l, granted: true}
	}
	f := d.end(stream.Relay(s, s.Pass(), &l.source, nil, nil))
	f.denied = true
	return f
}

// start gives a flowing stream to its loop. Both heads have gone out by then, so a later request can
// have their memory, and that of the client's fields unless another engine may need them.
func (d *delivery) start() {
	rawio.Recycle(&d.x.fields)
	rawio.Recycle(&d.leg.head)
	if d.x.plan == nil {
		d.x.request.DropHeader()
	}
	d.flow.Start(d.x.conn.Loop())
}

// Returned implements stream.Owner.
func (d *delivery) Returned() { d.x.conn.Resume(d) }

// Continue implements edge.Continuation, for a stream that has returned from its loop.
func (d *delivery) Continue() edge.Next {
	x := d.x
	return x.run(func() *openai.Error {
		d.flowing = false
		defer x.endAttempt()
		// The stream is committed, so the request can't begin again.
		d.end(d.relay(d.flow.TakeBack()))
		return nil
	})
}

// end takes the step at which Relay stopped.
func (d *delivery) end(step stream.Step) failure {
	x, l, s, conn := d.x, d.leg, &d.x.stream, d.leg.source.Conn
	outcome := router.Outcome{End: router.Answered}
	switch step {
	case stream.Flowing:
		d.flowing = true
		return failure{}
	case stream.Failed:
		outcome = l.interrupted(router.Broken, s.Err())
	case stream.ClientGone:
		outcome.End = router.ClientLeft
	}
	outcome.Status, outcome.Committed = s.Status(), s.Committed()
	if x.record.Resumed == 0 {
		// A continuation's usage has been restated, and would teach the scheduler nothing true.
		outcome.SetUsage(&s.Usage)
	}
	// The lease and the connection go back before the last write, so that the client's next request finds them.
	status, buffer := conn.Response.Status, conn.KeepBuffer()
	defer buffer.Free()
	l.hangUp(s.Drained())
	l.Finish(outcome)
	if outcome.CachedOmitted && !l.Outcome().CachedOmitted {
		s.Usage.CachedKnown = true
	}
	if step != stream.Ended && !s.Committed() {
		return failure{leg: l}
	}
	x.noteStatus(status, s.Status())
	x.record.EndedBy = record.Ending(outcome.End)
	x.settle()
	if step == stream.Ended {
		x.wrote(s.Finish())
	} else {
		x.response.Abort()
	}
	return failure{}
}

// Committed implements stream.Observer.
func (d *delivery) Committed() {
	if x := d.x; x.follower != nil && x.follower.keeps() {
		x.plan.Body, x.kept = nil, nil
	} else {
		d.letGo()
	}
}

// letGo gives up the request's plan and body, once it can't be sent again.
func (d *delivery) letGo() {
	d.x.dropPlan()
	if d.leg.source.Conn.Uploaded() && !d.x.stream.Whole() {
		d.x.conn.ReleaseBody()
	}
}

// FirstToken implements stream.Observer.
func (d *delivery) FirstToken() {
	ttft := d.leg.FirstToken()
	if d.replaced != nil {
		d.joined()
		return
	}
	if d.x.record.TTFT = ttft; ttft > 0 {
		d.x.proxy.opts.Recorder.FirstToken(ttft)
	}
}

// Progress implements stream.Observer.
func (d *delivery) Progress() { d.leg.Progress() }

// Created implements stream.Observer.
func (d *delivery) Created(id string) { d.leg.Created(id) }
