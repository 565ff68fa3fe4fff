package proxy

import (
	"cmp"
	"context"
	"net/http"

	"warmpath/l7/openai"
	"warmpath/l7/rawio"
	"warmpath/l7/record"
	"warmpath/l7/router"
	"warmpath/l7/stream"
)

// A failure is an attempt that gave the client no answer.
type failure struct {
	// leg is the one that failed. Its lease has finished.
	leg *leg
	// granted and denied are set if the router has been asked for another attempt already.
	granted, denied bool
}

// keptAnswer is an engine's error. The client gets it if no later attempt reaches an answer.
type keptAnswer struct {
	*stream.Answer
	placement router.Placement
	status    int
}

// forward makes attempts until the client has a response, or there is no point in another.
func (x *exchange) forward(ctx context.Context) *openai.Error {
	var last router.Outcome
	for {
		f, err := x.attempt(ctx)
		if f.leg != nil {
			last = f.leg.Outcome()
		}
		switch {
		case f.leg == nil && err == nil:
			return nil
		case f.leg != nil && ctx.Err() == nil && !x.stream.Committed() && (f.granted || !f.denied && x.plan.Retry(&f.leg.Lease)):
			if f.leg.Outgrown() {
				// A longer context has room, so this refusal must not stand in for a later failure.
				x.kept = nil
			}
			continue
		case x.kept != nil && ctx.Err() == nil && x.stream.Takes(x.kept.Answer):
			x.plan.Placement = x.kept.placement
			x.noteStatus(x.kept.Status, x.kept.status)
			x.send(x.kept.Answer)
			return nil
		case err != nil && (err.Code != router.CodeNoEndpoint || last.End == router.Cancelled):
			return err
		}
		x.record.EndedBy = record.Ending(last.End)
		return errFailed(last)
	}
}

// errFailed is what the client is told of a last attempt that failed. The details, which name the
// endpoint, are in the log.
func errFailed(o router.Outcome) *openai.Error {
	switch o.End {
	case router.Unreachable:
		return openai.RetryLater(router.CodeNoEndpoint, "no endpoint accepted a connection")
	case router.TimedOut:
		return openai.Errorf(http.StatusGatewayTimeout, "engine_timeout", "the engine did not answer in time")
	case router.Answered:
		return openai.Errorf(http.StatusBadGateway, "engine_failed", "the engine answered %d", o.Status)
	}
	return openai.Errorf(http.StatusBadGateway, "engine_failed", "the engine closed the connection or sent no valid response")
}

// attempt reserves an endpoint, sends it the request and relays its response. It returns neither a
// failure nor an error if the client has had its answer, or is getting it.
func (x *exchange) attempt(ctx context.Context) (failure, *openai.Error) {
	l := &x.first
	decode, err := x.reserve(ctx, l)
	if err != nil {
		return failure{}, err
	}
	x.decode = decode
	defer x.endAttempt()
	x.follow(cmp.Or(decode, l).member)
	x.countCopies(0)
	if decode != nil {
		return x.split(ctx, l, decode)
	}
	return x.complete(l, x.plan.Body), nil
}

// endAttempt gives back whatever the attempt's legs still hold, unless its stream is bound for a loop.
// It is every attempt's one deferred call.
func (x *exchange) endAttempt() {
	if x.delivery.flowing {
		return
	}
	if x.stopPrefill != nil {
		x.stopPrefill()
	}
	if x.decode != nil {
		x.decode.cancel()
	}
	if l := x.delivery.leg; x.record.Resumed > 0 {
		l.cancel()
	}
	x.first.cancel()
	x.decode, x.stopPrefill = nil, nil
}

// reserve takes the attempt's lease, and returns a decode leg too if that lease only prefills.
func (x *exchange) reserve(ctx context.Context, l *leg) (decode *leg, err *openai.Error) {
	x.countCopies(0)
	for {
		if err := x.plan.Reserve(ctx, router.RoleBoth, &l.Lease); err != nil {
			return nil, err
		}
		if !l.Splits() {
			x.prepareCall(ctx, l)
			return nil, nil
		}
		decode = new(leg)
		paired, err := x.plan.Pair(ctx, &l.Lease, &decode.Lease)
		if err != nil {
			return nil, err
		}
		if paired {
			x.prepareCall(ctx, l)
			x.prepareCall(ctx, decode)
			return decode, nil
		}
	}
}

func (x *exchange) prepareCall(ctx context.Context, l *leg) {
	l.call = call{
		engines: x.proxy.opts.Engines, ctx: ctx, client: x.conn, head: rawio.Scratch(l.head),
		member: l.Member(), timeouts: &x.access.Settings().Timeouts, waiter: &l.Lease,
	}
}

// countCopies accounts for a rewritten body, and for so many bytes of further copies.
func (x *exchange) countCopies(bytes int) { x.conn.CountCopies(x.copiedBytes() + bytes) }

func (x *exchange) copiedBytes() int {
	if body := x.plan.Body; len(body) > 0 && &body[0] != &x.request.Body[0] {
		return len(body)
	}
	return 0
}

// complete sends the request on a reserved leg, and gives the client the response unless another
// endpoint should be tried.
func (x *exchange) complete(l *leg, body []byte) failure {
	l.head = x.appendRequestHead(l.head, l.member, len(body), x.follower != nil)
	first, ok := l.open(body, x.plan.Route.Is(openai.WebSocket))
	switch {
	case !ok:
		return failure{leg: l}
	case l.source.Conn.Response.Status == http.StatusSwitchingProtocols:
		x.tunnel(l, first)
		return failure{}
	}
	return x.delivery.begin(x, l, first)
}

func (x *exchange) keep(a *stream.Answer, status int) {
	if a != nil && x.stream.Takes(a) {
		x.kept = &keptAnswer{a, x.plan.Placement, status}
	}
}

// noteStatus records a response's own status, and the one that its body amounts to.
func (x *exchange) noteStatus(own, meant int) {
	x.record.Status = own
	if meant != own {
		x.record.StreamError = meant
	}
}
