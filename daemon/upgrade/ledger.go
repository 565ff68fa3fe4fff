package upgrade

import (
	"maps"
	"sync"
	"time"
)

// Usage is one process's use of one limit, such as an endpoint's or a pool's.
type Usage struct {
	// Limit is the most requests in flight, or zero for any number.
	Limit             int
	Inflight, Waiting int
}

// Limits are the limits on requests in flight, which all the processes of an upgrade share. Each has a name.
type Limits interface {
	Usage() map[string]Usage
	// SetElsewhere keeps this process out of that many places under each limit, and none under the others.
	// Once it has returned, Usage includes every request that was admitted under the earlier figures.
	SetElsewhere(places map[string]int)
	// Estimate turns requests by URL, which is all that some predecessors report, into places.
	Estimate(inflight map[string]int) map[string]int
	// Queues reports whether a request without a place waits for one, rather than being refused.
	Queues() bool
}

const (
	// ledgerTick paces the search for silent neighbours. Silence is counted in ticks, not by the
	// clock, so that this process's own pause is nobody's silence.
	ledgerTick = 100 * time.Millisecond
	// silentTicks is how long a neighbour keeps its places without a claim or a grant.
	silentTicks = int(5 * time.Second / ledgerTick)
	// estimateTicks is how long estimated places last. Such a predecessor reports only changes, so
	// a frozen one can't be told from one with long streams.
	estimateTicks = int(time.Minute / ledgerTick)
)

// A ledger divides each limit between this process, the earlier ones and the later ones.
//
// A retiring process claims the places that it and its predecessors have taken or wait for. Its
// successor first keeps out of that many, then counts its own requests, and grants what is left of
// the claim. The retiring process uses only granted places, and gives one up before it claims fewer.
// So no place is ever open to both, and earlier processes, whose requests are older, go first.
// One claim at a time is unanswered, so a grant is never larger than the latest claim.
type ledger struct {
	limits Limits

	mu sync.Mutex
	// earlier is the predecessor's claim, which lapses when earlierTicks has run down.
	earlier      map[string]int
	earlierTicks int
	// claims is set once the predecessor has made a claim. Its requests by URL are then not used.
	claims bool
	// granted is what this process and the earlier ones may use. It is nil while no successor shares the limits.
	granted map[string]int
	// unanswered is set from a claim to its grant. The successor counts as gone when laterTicks has run down.
	unanswered bool
	laterTicks int
}

// grant answers the predecessor's claim.
func (l *ledger) grant(claim map[string]int) map[string]int {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.earlier, l.earlierTicks, l.claims = claim, silentTicks, true
	l.apply()
	usage, grant := l.limits.Usage(), make(map[string]int, len(claim))
	for name, places := range claim {
		u := usage[name]
		if u.Limit > 0 {
			places = min(places, u.Limit-u.Inflight)
		}
		if l.granted != nil {
			places = min(places, l.granted[name]-u.Inflight)
		}
		grant[name] = max(places, 0)
	}
	return grant
}

// estimate takes the requests by URL of a predecessor that makes no claims.
func (l *ledger) estimate(inflight map[string]int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.claims {
		l.earlier, l.earlierTicks = l.limits.Estimate(inflight), estimateTicks
		l.apply()
	}
}

// claim returns the places to ask the successor for, or nil while the last claim is unanswered.
func (l *ledger) claim() map[string]int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unanswered {
		return nil
	}
	claim := map[string]int{}
	maps.Copy(claim, l.earlier)
	for name, u := range l.limits.Usage() {
		// Under no limit, Waiting counts requests that are held for a better placement, not for a place.
		if demand := max(u.Inflight, min(u.Inflight+u.Waiting, u.Limit)); demand > 0 {
			claim[name] += demand
		}
	}
	if l.granted == nil {
		l.granted = maps.Clone(claim)
	}
	for name, places := range l.granted {
		l.granted[name] = min(places, claim[name])
	}
	l.apply()
	// A request may have taken a place just before it was given up.
	for name, u := range l.limits.Usage() {
		if u.Inflight > 0 {
			claim[name] = max(claim[name], l.earlier[name]+u.Inflight)
		}
	}
	l.unanswered, l.laterTicks = true, silentTicks
	return claim
}

// accept takes the successor's answer to a claim. nil means that no successor shares the limits any longer.
func (l *ledger) accept(grant map[string]int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.granted, l.unanswered = grant, false
	l.apply()
}

// predecessorGone frees the places of the earlier processes.
func (l *ledger) predecessorGone() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.earlier = nil
	l.apply()
}

// tickPredecessor reports whether the predecessor has just lost its places through silence.
func (l *ledger) tickPredecessor() (lapsed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.earlierTicks--
	if l.earlierTicks > 0 || len(l.earlier) == 0 {
		return false
	}
	l.earlier = nil
	l.apply()
	return true
}

// tickSuccessor reports whether the successor has just lost its places through silence.
func (l *ledger) tickSuccessor() (lapsed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.laterTicks--
	if l.laterTicks > 0 || !l.unanswered || l.granted == nil {
		return false
	}
	l.granted = nil
	l.apply()
	return true
}

// apply keeps this process out of the places that the others may use. The caller holds mu.
func (l *ledger) apply() {
	elsewhere := map[string]int{}
	maps.Copy(elsewhere, l.earlier)
	// Without a queue, waiting for a grant would refuse requests that the engine has room for.
	if l.granted != nil && l.limits.Queues() {
		for name, u := range l.limits.Usage() {
			if later := u.Limit - l.granted[name]; later > 0 {
				elsewhere[name] += later
			}
		}
	}
	l.limits.SetElsewhere(elsewhere)
}

// noLimits are those of a service that names none.
type noLimits struct{}

func (noLimits) Usage() map[string]Usage                { return nil }
func (noLimits) SetElsewhere(map[string]int)            {}
func (noLimits) Estimate(map[string]int) map[string]int { return nil }
func (noLimits) Queues() bool                           { return false }

// everyTick calls tick until stop is called.
func everyTick(tick func()) (stop func()) {
	done := make(chan struct{})
	var ticking sync.WaitGroup
	ticking.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(ledgerTick):
				tick()
			}
		}
	})
	return func() {
		close(done)
		ticking.Wait()
	}
}
