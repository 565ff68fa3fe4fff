package scheduler

import (
	"math"
	"time"

	"warmpath/scheduler/cost"
	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

// A pick is the working state of one request's placement. It is pooled.
type pick struct {
	scheduler *Scheduler
	job
	fleet survey
	gate  cacheGate
	// arrival is the prompt between its lease and its record. Its memory outlasts the request.
	arrival *prefix.Arrival

	// Set by choose.
	chosen       *candidate
	chosenCost   float64
	cheapestFree float64 // for a waiter, the lowest cost on an endpoint that could take it now
}

func (s *Scheduler) newPick(req *Request) *pick {
	p := s.picks.Get().(*pick)
	p.scheduler, p.fleet.job, p.fleet.firstTurns = s, &p.job, &s.firstTurns
	s.setJob(&p.job, req)
	p.fleet.reset()
	p.gate = cacheGate{fleet: &p.fleet}
	if p.byPrefix() && p.promptTokens >= minWorkingSetTokens && p.settings.MaxCacheWait > 0 {
		p.gate.workload = s.workloads.find(p.shedKey())
	}
	return p
}

func (p *pick) free() {
	p.job = job{}
	p.scheduler.picks.Put(p)
}

// A stage is how far a request has got, which decides what may stop it.
type stage int

const (
	arriving stage = iota // it yields to those that wait, and to a backlog
	waiting               // it is its turn, but it yields to a backlog
	overdue               // only limits stop it
)

type result int

const (
	placed      result = iota
	deferred           // the chosen endpoint has a backlog, or others wait for it
	cacheFull          // the endpoint that holds its prompt is at its limit, and it may yield
	noCacheRoom        // it would push live conversations out of a cache
	allFull            // the pool or every usable endpoint is at its limit
	noneUsable         // health rules out every candidate
	tooLate            // its client would leave before any endpoint got to it
)

// place chooses an endpoint and reserves it, unless the request has to wait. Past the arriving stage
// the caller holds the waiting room's mutex.
func (p *pick) place(t *Ticket, now time.Duration, stage stage, mayYield bool) result {
	for {
		result := p.choose(now, stage != arriving)
		if result == placed && !p.req.Unlimited {
			result = p.admit(now, stage, mayYield)
		}
		if result != placed {
			return result
		}
		if p.poolRoom() == 0 {
			return allFull
		}
		if p.takeShares(t) && p.reserve(t, now) {
			return placed
		}
		// The load changed since it was costed. Choosing again is what keeps a burst from herding.
		p.returnShares(t)
	}
}

// takeShares takes the leases that go with one on the chosen endpoint.
func (p *pick) takeShares(t *Ticket) bool {
	e, pool := p.chosen.endpoint, p.pool
	return (pool == nil || t.poolLease.Reserve(&pool.Gauge, 0) && p.takeLow(&t.lowPoolLease, &pool.Gauge, &pool.low)) &&
		p.takeLow(&t.lowLease, &e.gauge, &e.low)
}

// returnShares wakes the waiters, one of which may have found a limit reached just now.
func (p *pick) returnShares(t *Ticket) {
	t.poolLease.Release()
	t.lowPoolLease.Release()
	if t.lowLease.Release() != 0 {
		p.chosen.endpoint.signal(changedLoad)
	}
	if p.pool.contended() {
		p.scheduler.room.wake()
	}
}

// admit returns placed if the request should start on the chosen endpoint now.
func (p *pick) admit(now time.Duration, stage stage, mayYield bool) result {
	e := p.chosen.endpoint
	switch {
	case stage == arriving && (e.Waiting() > 0 || p.pool.contended()):
		return deferred
	case p.fleet.trial != nil:
		return placed
	case mayYield && p.fleet.prefersFullCache(p.chosen):
		return cacheFull
	case stage != overdue && p.mayHold() && e.holdFor(now) > 0:
		return deferred
	case stage == arriving && p.fleet.shouldShed(now):
		return tooLate
	default:
		return placed
	}
}

// choose sets chosen to the best usable candidate that has room, and then returns placed. When planned,
// it counts the prefill that waiters ahead have booked.
func (p *pick) choose(now time.Duration, planned bool) result {
	p.chosen, p.cheapestFree = nil, math.Inf(1)
	if !p.fleet.take(now, planned) {
		return noneUsable
	}
	if p.fleet.trial != nil {
		p.chosen = p.fleet.trial
		return placed
	}
	p.gate.needsRoom = p.gate.narrow(now) && !p.gate.passed
	if p.gate.needsRoom {
		return noCacheRoom
	}
	var chosen *candidate
	var lowest float64
	var lowestTie uint64
	for _, c := range p.fleet.usable {
		if c.ruledOut || p.roomOn(c.endpoint, c.load) == 0 && !p.req.Unlimited {
			continue
		}
		price := p.fleet.price(c, now, planned)
		total, tie := p.rank(c, &price)
		if chosen == nil || total < lowest || total == lowest && tie < lowestTie {
			chosen, lowest, lowestTie = c, total, tie
		}
		if planned && c.endpoint.plan.free() {
			p.cheapestFree = min(p.cheapestFree, total)
		}
	}
	if chosen == nil {
		return allFull
	}
	p.chosen, p.chosenCost = chosen, lowest
	return placed
}

// rank is a candidate's standing under the policy. The lowest total wins, and then the lowest tie.
func (p *pick) rank(c *candidate, price *cost.Cost) (total float64, tie uint64) {
	e := c.endpoint
	switch {
	case p.req.Unlimited:
		return price.Balance + c.pricedBatch() + float64(e.unlimited.Load().Requests()), prefix.Mix(p.key, e.idHash)
	case p.settings.Policy == PolicyRoundRobin:
		return price.Balance, e.lastTurn.Load()
	case p.settings.Policy == PolicyLeastLoad, p.req.ByLoad:
		return price.Balance + c.pricedBatch(), e.lastTurn.Load()
	case p.req.DecodeOnly:
		return price.Total(), e.lastTurn.Load()
	default:
		return price.Total(), ^c.hashOrder
	}
}

// reserve takes the lease on the chosen endpoint, and its trial if that is due, and fills in t.
// It fails if the endpoint is no longer as it was costed.
func (p *pick) reserve(t *Ticket, now time.Duration) bool {
	c, e, s := p.chosen, p.chosen.endpoint, p.scheduler
	trial := p.fleet.trial != nil
	if trial && !e.health.ClaimTrial() {
		return false
	}
	start, ok := p.takeLease(t, now)
	if !ok {
		if trial {
			e.health.EndTrial()
		}
		return false
	}
	t.Endpoint, t.Index, t.Affinity, t.Trial = e, c.index, p.affinity(), trial
	t.PredictedTokens, t.BestTokens, t.Queued = c.tokens, p.fleet.BestTokens, now-p.arrived
	t.CacheWait = p.gate.waited
	if t.BestTokens > t.PredictedTokens {
		t.Warmest = p.fleet.warmest.endpoint
	}
	t.placement = placement{
		scheduler: s, pool: p.pool, start: start, shedKey: p.shedKey(), unlimited: p.req.Unlimited,
		candidates: len(p.fleet.usable), expectedStay: p.fleet.stay, workload: p.gate.workload, guest: p.req.Guest,
	}
	if p.req.Unlimited {
		return true
	}
	if n := int32(c.load.Requests() + 1); n > e.peak.Load() {
		e.peak.Store(n)
	}
	if !p.byPrefix() {
		e.lastTurn.Store(s.turns.Add(1))
	}
	if p.fleet.failures {
		p.fleet.ageFailures(p.chosen)
	}
	if p.prefills() {
		p.recordPrompt(t, now)
		e.text.Withdraw(p.arrival)
	}
	return true
}

func (p *pick) takeLease(t *Ticket, now time.Duration) (start estimate.Start, ok bool) {
	c, e := p.chosen, p.chosen.endpoint
	start.At = now
	if p.req.Unlimited {
		// The lease comes before the check, so that a drain either stops the request or sees it.
		if t.lease.Reserve(&e.unlimited, 0) && e.Closed() {
			t.lease.Release()
		}
		return start, t.lease.Held()
	}
	if !p.prefills() {
		return start, t.lease.ReserveIfUnchanged(&e.gauge, c.load, 0)
	}
	// A pick that saw a lease and not its prompt would book the prefix that they share a second time.
	// So this one's match must be current, and its own prompt is announced right after the lease.
	p.arrival = prefix.NewArrival(p.req.Chain, p.arrival)
	if e.version.Load() != c.version {
		return start, false
	}
	if p.req.Streamed {
		// It is counted before the lease, so that a pick which sees the lease sees it too.
		start = e.prefill.Begin(now, max(p.promptTokens-c.tokens, 1), c.tokens, c.load.PrefillTokens())
	}
	if !t.lease.ReserveIfUnchanged(&e.gauge, c.load, start.Tokens) {
		return start, false
	}
	e.text.Announce(p.arrival)
	e.version.Add(1)
	return start, true
}

// recordPrompt notes that the chosen endpoint has been given the prompt.
func (p *pick) recordPrompt(t *Ticket, now time.Duration) {
	c, e, s := p.chosen, p.chosen.endpoint, p.scheduler
	t.prefillTime = duration(float64(max(p.promptTokens-c.tokens, 1)) * c.secondsPerToken)
	if !p.req.Streamed {
		t.unstreamedUntil = e.prefill.AddUnstreamed(now, t.prefillTime)
	}
	e.fleetBusy.Add(p.fleet.busyNow, estimate.Samples)
	p.fleet.conversation.placed(&p.fleet, e)
	t.promptTokens, t.opening, t.undo = p.promptTokens, p.fleet.conversation.opening, s.undos.Get().(*prefix.Undo)
	t.reuse = e.text.Record(p.req.Chain, p.promptTokens, t.undo)
	t.version = e.version.Add(1)
	s.metrics.placed(t)
}

// affinity names what drew the request to the chosen endpoint.
func (p *pick) affinity() Affinity {
	c := p.chosen
	switch {
	case !p.byPrefix():
		return AffinityNone
	case p.req.SessionKey != "" && c == p.fleet.conversation.home:
		return AffinitySession
	case c.tokens > 0 && c.exact:
		return AffinityTokens
	case c.tokens > 0:
		return AffinityText
	default:
		return AffinityNone
	}
}
