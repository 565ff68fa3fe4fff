package scheduler

import "time"

const (
	// An engine is sent more work once its backlog is down to leadTokens, so that it never runs dry.
	// However fast it is, that is at least minLeadSeconds, for timers and the network.
	leadTokens     = 1000
	minLeadSeconds = 0.005
	// minHoldTokens is a backlog that fits in one engine step, where order makes no difference.
	minHoldTokens = 2048
	// leadShare is the least lead as a share of a typical prefill.
	leadShare = 0.1
	// patiencePerEndpoint bounds, per candidate, how often a waiter lets a free place go to those behind
	// it because its prompt is cached on another endpoint.
	patiencePerEndpoint = 4
)

// holdFor is how much longer the endpoint's backlog is worth holding requests for. Only first tokens
// that are really awaited count, on an engine whose speed is known: a wrong guess must not stall traffic.
func (e *Endpoint) holdFor(now time.Duration) time.Duration {
	queued := e.gauge.Load().PrefillTokens()
	if queued < minHoldTokens || e.prefill.serial.Load() <= 0 {
		return 0
	}
	rate := e.prefill.rate(now)
	if rate == 0 {
		return 0
	}
	return duration(max(e.prefill.streamedLeft(now, queued, 1/rate)-e.prefill.lead(rate), 0))
}

// lead is the backlog, in seconds, at which the engine is sent more.
//
// An engine may be faster with several prompts than with one: it tokenizes one while it prefills
// another, or is several engines behind one address. Feeding it twice the overlap seen so far lets the
// overlap grow until the engine is really saturated. A fixed lead would starve it, and then learn the
// starved rate.
func (m *prefillModel) lead(rate float64) float64 {
	lead := max(leadTokens/rate, minLeadSeconds)
	if tokens, alone := m.alone.get(); tokens > 0 {
		lead = max(lead, alone*leadShare) + 2*max(alone-tokens/rate, 0)
	}
	return lead
}

// A plan is an endpoint's part in one pass over the waiting room.
type plan struct {
	hasRoom bool
	free    bool    // it has room, and no backlog worth holding for
	seconds float64 // of prefill, for waiters earlier in the pass that chose it
}

// A planner keeps count of the endpoints that could still take a waiter during one pass.
type planner struct {
	scheduler      *Scheduler
	now            time.Duration
	withRoom, free int
}

// pass goes through the waiters in order. Each takes its best endpoint if that is free, and otherwise
// books its prefill there, so that those behind it see the true wait and turn to idle engines.
//
// When limits bind, places come free in no useful order, and filling each from the head of the queue
// would end affinity just when recomputing costs most. So a waiter whose prompt is on a full endpoint
// gives the rest of its priority class first refusal.
func (s *Scheduler) pass(now time.Duration) {
	r, settings := &s.room, s.settings.Load()
	planner := planner{scheduler: s, now: now}
	for e := range r.wanted {
		e.plan = plan{}
		planner.update(e)
	}
	var yielded []*waiter
	for entry := range r.queue.All {
		if len(yielded) > 0 && yielded[0].Priority != entry.Priority {
			planner.offerAgain(yielded)
			yielded = yielded[:0]
		}
		if planner.spent() {
			break
		}
		w, p := entry.Value, entry.Value.pick
		p.settings = settings
		patient := p.mayHold() && w.yields < patiencePerEndpoint*len(p.candidates) && now-p.arrived < (w.deadline-p.arrived)/2
		if planner.offer(w, patient) == cacheFull {
			w.yields++
			yielded = append(yielded, w)
		}
	}
	planner.offerAgain(yielded)
	s.armTimer(now)
}

// spent reports whether no waiter could start now.
func (n *planner) spent() bool {
	return n.free == 0 && (n.withRoom == 0 || n.scheduler.room.overdue == 0)
}

func (n *planner) update(e *Endpoint) {
	n.count(e.plan, -1)
	e.plan.hasRoom = e.gauge.Admits(e.gauge.Load())
	e.plan.free = e.plan.hasRoom && e.holdFor(n.now) == 0
	n.count(e.plan, 1)
}

func (n *planner) count(p plan, by int) {
	if p.hasRoom {
		n.withRoom += by
	}
	if p.free {
		n.free += by
	}
}

func (n *planner) offer(w *waiter, patient bool) result {
	p := w.pick
	if !p.hasRoom() {
		return allFull
	}
	p.patient = patient
	result := p.place(w.ticket, n.now, w.stage)
	p.patient = false
	switch result {
	case placed:
		n.update(p.req.Candidates[p.chosen])
		n.scheduler.finish(w, nil, n.now)
	case deferred:
		c := &p.candidates[p.chosen]
		p.req.Candidates[p.chosen].plan.seconds += float64(p.promptTokens-c.tokens) * c.secondsPerToken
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

// armTimer arranges a pass for when the first backlog should have cleared.
func (s *Scheduler) armTimer(now time.Duration) {
	r, soonest := &s.room, time.Duration(0)
	for e := range r.wanted {
		if left := e.holdFor(now); left > 0 && (soonest == 0 || left < soonest) {
			soonest = left
		}
	}
	if r.stopTimer != nil {
		if soonest > 0 && now < r.wakeAt && r.wakeAt <= now+soonest+time.Millisecond {
			return
		}
		r.stopTimer()
		r.stopTimer = nil
	}
	if soonest > 0 {
		soonest += time.Millisecond
		r.wakeAt, r.stopTimer = now+soonest, s.clock.AfterFunc(soonest, s.dispatch)
	}
}
