package proxy

import (
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// forward makes attempts until the client has a response, or there is no point in another.
func (x *exchange) forward() *openai.Error {
	var last *fault
	for x.ctx.Err() == nil && x.gather(x.starts) {
		f, err := x.attempt()
		if f == nil || err != nil {
			return err
		}
		if last = f; !f.retrying && !x.mayRetry(f) {
			break
		}
		x.proxy.meters.count("warmpath_retries_total", "reason", string(f.kind))
	}
	if last == nil {
		return errNoEndpoint(x.plan.eligible)
	}
	x.record.EndedBy = last.endedBy()
	return last.answer()
}

// attempt reserves an endpoint, sends it the request and relays its response. It returns a fault
// if that failed before the client had a byte, and an error if no endpoint could be reserved.
func (x *exchange) attempt() (*fault, *openai.Error) {
	l := &x.main
	defer x.releaseLegs()
	x.countCopies(0)
	if err := x.reserve(l); err != nil {
		return nil, err
	}
	if l.Role == RolePrefill && x.plan.owner == nil && x.route.Is(openai.Splits) {
		return x.split()
	}
	return x.complete(l, x.plan.body), nil
}

// countCopies accounts for a rewritten body, and for so many bytes of further copies.
func (x *exchange) countCopies(bytes int) {
	if body := x.plan.body; len(body) > 0 && &body[0] != &x.request.Body[0] {
		bytes += len(body)
	}
	x.client.CountCopies(bytes)
}

// releaseLegs is the one way out of an attempt.
func (x *exchange) releaseLegs() {
	// A session always ends with its client leaving.
	if left := x.ctx.Err() != nil || x.record.EndedBy == EndedClient; left && x.main.ticket != nil && !x.route.Is(openai.WebSocket) {
		x.main.hangUp()
		x.main.ticket.Abandon()
	}
	x.main.release()
	if x.prefill != nil {
		x.prefill.release()
		x.prefill = nil
	}
}

// reserve takes a lease on one of the candidates, waiting if the scheduler says so.
func (x *exchange) reserve(l *leg) *openai.Error {
	p := x.plan
	l.reset(x)
	if x.route.Is(openai.Stored) && p.owner != nil && p.owner.Target.full() {
		// A cancellation must not queue behind the work that it would end, so it goes uncounted.
		l.bind(p.owner)
		x.record.Attempts++
		x.record.Endpoint, x.record.Pool, x.record.Affinity = l.Target.ID(), l.Pools[0], scheduler.AffinityNone.String()
		return nil
	}
	err := x.proxy.opts.Scheduler.Acquire(x.ctx, &p.ask, l.ticket)
	// A recall can overtake a request that has the new view already.
	for errors.Is(err, scheduler.ErrRecalled) && x.view == x.proxy.view.Load() {
		p.ask.Waited = l.ticket.Queued
		err = x.proxy.opts.Scheduler.Acquire(x.ctx, &p.ask, l.ticket)
	}
	switch {
	case err == nil:
		p.ask.Waited = 0
	case scheduler.RetryAfter(err) > 0:
		code := "queue_full"
		if errors.Is(err, scheduler.ErrQueueTimeout) {
			code = "queue_timeout"
		} else if errors.Is(err, scheduler.ErrOverloaded) {
			code = "overloaded"
		}
		return &openai.Error{Status: http.StatusTooManyRequests, Code: code, Message: err.Error(),
			RetryAfterSeconds: int(scheduler.RetryAfter(err) / time.Second)}
	default:
		p.ask.Waited = l.ticket.Queued
		return errNoEndpoint(p.eligible)
	}
	l.bind(p.candidates[l.ticket.Index].member)
	r := &x.record
	r.Queue += l.ticket.Queued
	r.Endpoint = l.Target.ID()
	if x.prefill == nil {
		r.Attempts++
		r.Pool, r.Affinity, r.PredictedTokens = l.Pools[0], l.ticket.Affinity.String(), l.ticket.PredictedTokens
		if slices.Contains(l.Pools, p.ask.Pool) {
			r.Pool = p.ask.Pool
		}
	}
	return nil
}

// complete sends the request on a reserved leg, and gives the client the response unless another
// endpoint should be tried.
func (x *exchange) complete(l *leg, body []byte) *fault {
	l.head = x.appendRequestHead(l.head[:0], l.member, len(body), false)
	first, f := l.open(body)
	if f != nil {
		return f
	}
	return x.deliver(l, first)
}

// deliver takes over from the head of the engine's response.
func (x *exchange) deliver(l *leg, first []byte) *fault {
	status := l.conn.Response.Status
	if status == http.StatusSwitchingProtocols {
		return x.tunnel(l, first)
	}
	if status >= 300 {
		l.conn.StopUpload()
		if f := l.judge(status); f != nil && x.worthRetrying(f) && x.mayRetry(f) {
			f.retrying = true
			return f
		}
	}
	return x.relay(l, first)
}

// worthRetrying reports whether another endpoint might answer otherwise than with this status.
func (x *exchange) worthRetrying(f *fault) bool {
	if slices.Contains(x.view.Retries.Statuses, f.status) {
		return true
	}
	return f.kind == faultRoute && slices.ContainsFunc(x.plan.eligible, func(o offer) bool {
		return o.Target != f.target && x.plan.open(o) && o.Target.routes[x.route.Index].proven.Load()
	})
}

// mayRetry rules the failed endpoint out, and reports whether to try another.
func (x *exchange) mayRetry(f *fault) bool {
	p, limits := x.plan, &x.view.Retries
	if x.ctx.Err() != nil || f.kind == faultCancelled || limits.Attempts == 1 {
		return false
	}
	p.failed = append(p.failed, f.target)
	if !x.gather(x.starts) {
		return false
	}
	// A refused connection has cost no engine anything.
	if f.kind == faultConnect {
		return true
	}
	if p.sent++; p.sent >= limits.Attempts {
		return false
	}
	if !x.proxy.retries.spend(limits) {
		x.proxy.meters.retriesRefused.Inc()
		return false
	}
	return true
}

// retryBudget keeps retries from multiplying the load on a fleet that is failing already.
type retryBudget struct {
	// owed is in thousandths of a retry. Retries add to it, and requests pay it off.
	owed atomic.Int64
}

func (b *retryBudget) earn(r *Retries) {
	for owed := b.owed.Load(); owed > 0; owed = b.owed.Load() {
		if b.owed.CompareAndSwap(owed, max(0, owed-int64(r.Ratio*1000))) {
			return
		}
	}
}

func (b *retryBudget) spend(r *Retries) bool {
	for owed := b.owed.Load(); owed+1000 <= int64(r.Burst)*1000; owed = b.owed.Load() {
		if b.owed.CompareAndSwap(owed, owed+1000) {
			return true
		}
	}
	return false
}

type faultKind string

const (
	// faultConnect means that the engine was sent nothing.
	faultConnect faultKind = "connect"
	// faultBroken is a connection that ended early, or carried something other than HTTP.
	faultBroken  faultKind = "broken"
	faultTimeout faultKind = "timeout"
	faultStatus  faultKind = "status"
	// faultRoute is a status which suggests that the endpoint doesn't serve the route.
	faultRoute     faultKind = "route"
	faultCancelled faultKind = "cancelled"
)

// fault is why one leg failed.
type fault struct {
	kind   faultKind
	target *Target
	status int
	// retrying is set when another attempt has been granted already.
	retrying bool
}

func (f *fault) endedBy() EndedBy {
	switch f.kind {
	case faultCancelled:
		return EndedClient
	case faultTimeout:
		return EndedTimeout
	}
	return EndedEngine
}

// answer is what the client is told if this was the last attempt. The details, which name the
// endpoint, are in the log.
func (f *fault) answer() *openai.Error {
	switch f.kind {
	case faultConnect:
		return errRetryLater(codeNoEndpoint, "no endpoint accepted a connection")
	case faultTimeout:
		return openai.Errorf(http.StatusGatewayTimeout, "engine_timeout", "the engine did not answer in time")
	case faultStatus, faultRoute:
		return openai.Errorf(http.StatusBadGateway, "engine_failed", "the engine answered %d", f.status)
	}
	return openai.Errorf(http.StatusBadGateway, "engine_failed", "the engine closed the connection or sent no valid response")
}
