package router

import (
	"net/http"
	"slices"
	"sync/atomic"

	"warmpath/guards/health"
)

// attempts is what a request's earlier attempts leave for the next.
type attempts struct {
	failed []*Target
	// sent counts the failed attempts that reached an engine.
	sent      int
	suspicion suspicion
	outgrown  outgrown
	// refused and routeError are set once a lease has had them.
	refused, routeError bool
	// noTrial is set once the request has lost a trial to another, and lastResort once it has found
	// no better side of its alias.
	noTrial, lastResort bool
	// protocol is that of the latest first lease, which a decode endpoint must share.
	protocol Protocol
	// continues is set once the attempts go on with an answer that has begun.
	continues continuation
}

func (a *attempts) failedAt(t *Target) bool { return len(a.failed) > 0 && slices.Contains(a.failed, t) }

// Retry reports whether to Reserve again after a lease has finished. If not, the attempt's answer
// is the client's.
func (p *Plan) Retry(l *Lease) bool {
	if l.Outgrown() {
		return p.retryLonger(l)
	}
	if !p.worthRetrying(l) {
		return false
	}
	p.history.failed = append(p.history.failed, l.member.Target)
	p.history.refused = p.history.refused || l.refused
	p.history.routeError = p.history.routeError || l.routeError
	end := l.outcome.End
	if !p.gather(RoleBoth) && !p.otherSideServes(health.Ejected) && (end != Unreachable || !p.stale()) {
		l.raised.excuse()
		return false
	}
	if !p.withinLimits(end) {
		l.settleUnchecked()
		return false
	}
	if l.raised.member != nil {
		p.history.suspicion = l.raised
	}
	label := end.Label()
	if l.routeError {
		label = "route"
	}
	p.router.counters.retries(label).Inc()
	return true
}

// worthRetrying reports whether another endpoint might do better.
func (p *Plan) worthRetrying(l *Lease) bool {
	o := &l.outcome
	switch {
	case o.Committed || o.End == Cancelled || o.End == ClientLeft:
		return false
	case o.End != Answered || l.raised.member != nil || slices.Contains(p.view.Retries.Statuses, o.Status):
		return true
	case l.guessed && o.Status == http.StatusNotFound:
		return true
	}
	return l.routeError && slices.ContainsFunc(p.eligible.offers, func(other offer) bool {
		return other.Target.routes[p.Route.Index].proven.Load() && other.status().Usable() && !p.history.failedAt(other.Target)
	})
}

// withinLimits counts a retry against the request's attempts and the fleet's budget.
func (p *Plan) withinLimits(end End) bool {
	limits := &p.view.Retries
	// A refused connection has cost no engine anything.
	if end == Unreachable {
		return limits.Attempts > 1
	}
	p.history.sent++
	if p.history.sent >= limits.Attempts {
		return false
	}
	if !p.router.retries.spend(limits) {
		p.router.counters.retriesRefused.Inc()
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
