package scheduler

import (
	"math"
	"slices"
	"time"

	"warmpath/guards/health"
)

const (
	// yieldsPerEndpoint bounds, per candidate, how often a waiter lets a free place go to those behind
	// it because its prompt is cached on another endpoint.
	yieldsPerEndpoint = 4
	// Quotes expire, to cover the prices that drift with no signal. They last longer in a long queue for
	// a large fleet, which bounds the CPU that renewing them takes.
	minQuoteLifetime = time.Second
	lifetimePerPrice = 100 * time.Microsecond
	// sweepPerWaiter spaces the passes that go through the whole queue, for the same reason.
	sweepPerWaiter = 100 * time.Microsecond
)

// wake arranges a pass over the waiting room. It takes no lock, and calls made before that pass
// begins share it.
func (r *waitingRoom) wake() {
	if r.length.Load() > 0 && r.woken.CompareAndSwap(false, true) {
		r.clock.AfterFunc(0, r.dispatch)
	}
}

// dispatch places the waiters that can now start.
func (r *waitingRoom) dispatch() {
	r.mu.Lock()
	defer r.unlock()
	r.woken.Store(false)
	r.pass(r.clock.Now(), nil)
}

// A plan is what passes over the waiting room know of an endpoint.
type plan struct {
	hasRoom   bool          // it is usable, and under its limit
	heldUntil time.Duration // when its backlog is no longer worth holding for; zero if it isn't now

	// The rest holds for one pass.
	booked       float64 // seconds of prefill, for waiters earlier in the pass that chose it
	backlog      float64 // in seconds; read when the first waiter needs it
	backlogKnown bool
}

func (p *plan) free() bool { return p.hasRoom && p.heldUntil == 0 }

// A quote is what a waiter found when it last priced all its candidates.
type quote struct {
	expires time.Duration // zero when the waiter must price them again
	// choice is the endpoint that it is held for, or nil if it waits for room.
	choice         *Endpoint
	baseCost       float64 // of choice, less its backlog and bookings
	prefillSeconds float64 // on choice
	cheapestFree   float64 // the lowest cost seen on a free endpoint
}

// A planner makes one pass over the waiting room.
type planner struct {
	room *waitingRoom
	now  time.Duration
	// Counts of the endpoints that could still take a waiter.
	withRoom, free int
	// opened lists the endpoints with room that have changed since the last pass.
	opened []*Endpoint
}

// pass goes through the waiters in order. Each takes its best endpoint if that is free, and otherwise
// books its prefill there, so that those behind it see the true wait and turn to idle engines.
//
// A waiter keeps its quote between passes and prices only the endpoints that have changed. It prices
// them all again only when it is likely to start. The pass ends once those endpoints are taken, and
// leaves the other waiters to the next sweep of the whole queue. A newcomer, which may be nil, is
// offered what is still free even so.
//
// When limits bind, places come free in no useful order, and filling each from the head of the queue
// would end affinity just when recomputing costs most. So a waiter whose prompt is on a full endpoint
// gives the rest of its priority class first refusal.
func (r *waitingRoom) pass(now time.Duration, newcomer *waiter) {
	n := planner{room: r, now: now}
	n.readEndpoints()
	sweep, sweepOwed := now >= r.sweepAt, false
	if sweep {
		r.sweepAt = now + sweepPerWaiter*time.Duration(r.queue.Len())
	}
	var yielded []*waiter
	for entry := range r.queue.All {
		if len(yielded) > 0 && yielded[0].Priority != entry.Priority {
			n.offerAgain(yielded)
			yielded = yielded[:0]
		}
		if n.spent() {
			break
		}
		if !sweep && !slices.ContainsFunc(n.opened, n.takesWaiters) {
			sweepOwed = true
			break
		}
		w := entry.Value
		if w == newcomer {
			newcomer = nil
		}
		if n.visit(w) == cacheFull {
			w.yields++
			yielded = append(yielded, w)
		}
	}
	n.offerAgain(yielded)
	if sweepOwed && newcomer != nil && newcomer.inQueue() && n.offer(newcomer, false) == deferred {
		newcomer.quote = quote{} // it was made without the bookings of those ahead
	}
	r.armTimer(now, sweepOwed)
}

// readEndpoints renews the plans of the endpoints that have signalled or whose hold has ended.
func (n *planner) readEndpoints() {
	var healthChanged []*Endpoint
	for _, e := range n.room.wanted {
		e.plan.booked, e.plan.backlogKnown = 0, false
		n.count(&e.plan, 1)
		if e.changes.Load() == 0 && (e.plan.heldUntil == 0 || n.now < e.plan.heldUntil) {
			continue
		}
		if e.changes.Swap(0)&changedHealth != 0 {
			healthChanged = append(healthChanged, e)
		}
		n.update(e)
		if e.plan.hasRoom {
			n.opened = append(n.opened, e)
		}
	}
	if len(healthChanged) > 0 {
		n.followHealth(healthChanged)
	}
}

// followHealth voids the quotes that involve the endpoints, and fails the waiters that are left with none.
func (n *planner) followHealth(changed []*Endpoint) {
	for entry := range n.room.queue.All {
		w := entry.Value
		if !slices.ContainsFunc(changed, func(e *Endpoint) bool { return w.candidate(e) != nil }) {
			continue
		}
		n.room.voidQuote(w)
		if !w.pick.fleet.findUsable() {
			n.room.finish(w, ErrNoEndpoint, n.now)
		}
	}
}

// spent reports whether no waiter could start now.
func (n *planner) spent() bool {
	return n.free == 0 && (n.withRoom == 0 || n.room.overdue == 0)
}

// takesWaiters reports whether some waiter could start on the endpoint now.
func (n *planner) takesWaiters(e *Endpoint) bool {
	return e.plan.free() || e.plan.hasRoom && n.room.overdue > 0
}

func (n *planner) update(e *Endpoint) {
	n.count(&e.plan, -1)
	e.plan.hasRoom = e.hasRoom() && e.health.Status().Usable()
	e.plan.heldUntil, e.plan.backlogKnown = 0, false
	if hold := e.holdFor(n.now); hold > 0 {
		e.plan.heldUntil = n.now + hold
	}
	n.count(&e.plan, 1)
}

func (n *planner) count(p *plan, by int) {
	if p.hasRoom {
		n.withRoom += by
	}
	if p.free() {
		n.free += by
	}
}

// visit is a waiter's turn in the pass.
func (n *planner) visit(w *waiter) result {
	p := w.pick
	mayYield := p.mayHold() && w.yields < yieldsPerEndpoint*len(p.fleet.usable) && n.now-p.arrived-p.gate.waited < p.settings.QueueTimeout/2
	if n.now >= w.quote.expires {
		return n.offer(w, mayYield)
	}
	result := n.checkQuote(w, mayYield)
	switch result {
	case placed:
		return n.offer(w, mayYield)
	case deferred:
		w.quote.choice.plan.booked += w.quote.prefillSeconds
	}
	return result
}

// checkQuote predicts what offer would return, from the quote and the endpoints that have changed.
func (n *planner) checkQuote(w *waiter, mayYield bool) result {
	p, q := w.pick, &w.quote
	if q.choice != nil && (!q.choice.plan.hasRoom || q.choice.plan.free()) {
		return placed
	}
	yields := false
	for _, e := range n.opened {
		if !e.plan.hasRoom || !e.plan.free() && w.stage != overdue {
			continue
		}
		c := w.candidate(e)
		switch {
		case c == nil:
			continue
		case p.req.MayTrial && e.health.Status() == health.TrialDue:
			return placed
		case !c.usable || c.ruledOut || p.isLow() && !p.fitsOn(e):
			continue
		case q.choice != nil && e.failed.Load() != c.failed:
			continue // a new failure makes it look idle, but no cheaper
		}
		p.fleet.refresh(c, n.now)
		switch {
		case c.tokens > p.fleet.BestTokens:
			return placed
		case q.choice == nil && mayYield && p.fleet.prefersFullCache(c):
			yields = true
		default:
			price := p.fleet.price(c, n.now, true)
			q.cheapestFree = min(q.cheapestFree, price.Total())
		}
	}
	switch {
	case q.cheapestFree < n.quotedCost(w):
		return placed
	case yields:
		return cacheFull
	case q.choice == nil:
		return allFull
	default:
		return deferred
	}
}

// quotedCost is the present cost of the endpoint that a waiter is held for.
func (n *planner) quotedCost(w *waiter) float64 {
	e := w.quote.choice
	if e == nil {
		return math.Inf(1)
	}
	if !e.plan.backlogKnown {
		c := w.candidate(e)
		c.readLoad(n.now)
		e.plan.backlog, e.plan.backlogKnown = c.backlog(n.now), true
	}
	return w.quote.baseCost + e.plan.backlog + e.plan.booked
}

// offer prices all of a waiter's candidates, and places it or gives it a new quote.
func (n *planner) offer(w *waiter, mayYield bool) result {
	r, p := n.room, w.pick
	if p.poolRoom() == 0 {
		r.voidQuote(w)
		return allFull
	}
	lifetime := max(minQuoteLifetime, lifetimePerPrice*time.Duration(r.queue.Len()*len(p.fleet.usable)))
	w.quote = quote{expires: n.now + lifetime, cheapestFree: math.Inf(1)}
	if p.fleet.findUsable() && !p.fleet.anyHasRoom() {
		return allFull
	}
	r.quotes++
	result := p.place(w.ticket, n.now, w.stage, mayYield)
	switch result {
	case placed:
		e := p.chosen.endpoint
		n.update(e)
		// It now holds another prompt, which other waiters may share.
		e.changes.Or(changedLoad)
		if !slices.Contains(n.opened, e) {
			n.opened = append(n.opened, e)
		}
		n.room.finish(w, nil, n.now)
	case noneUsable:
		n.room.finish(w, ErrNoEndpoint, n.now)
	case noCacheRoom:
		p.gate.workload.line.takeOver(w, n.now)
	case deferred:
		c := p.chosen
		n.update(c.endpoint) // a request that was placed outside a pass may have given it the backlog
		w.quote.choice, w.quote.cheapestFree = c.endpoint, p.cheapestFree
		w.quote.baseCost = p.chosenCost - c.queueSeconds(n.now, true)
		w.quote.prefillSeconds = float64(p.promptTokens-c.tokens) * c.secondsPerToken
		c.endpoint.plan.booked += w.quote.prefillSeconds
	case allFull:
		r.voidQuote(w) // it lost a race, and no endpoint need change before there is room again
	}
	return result
}

func (n *planner) offerAgain(yielded []*waiter) {
	for _, w := range yielded {
		if n.spent() {
			return
		}
		n.offer(w, false)
	}
}

// armTimer arranges a pass for when the first backlog should have cleared, or a sweep is due.
func (r *waitingRoom) armTimer(now time.Duration, sweepOwed bool) {
	const never = time.Duration(math.MaxInt64)
	soonest := never
	if sweepOwed {
		soonest = max(r.sweepAt, now)
	}
	for _, e := range r.wanted {
		if e.plan.heldUntil > 0 {
			soonest = min(soonest, e.plan.heldUntil)
		}
	}
	if r.stopTimer != nil {
		if soonest != never && now < r.wakeAt && r.wakeAt <= soonest+time.Millisecond {
			return
		}
		r.stopTimer()
		r.stopTimer = nil
	}
	if soonest != never {
		r.wakeAt = soonest + time.Millisecond
		r.stopTimer = r.clock.AfterFunc(r.wakeAt-now, r.dispatch)
	}
}
