package scheduler

import (
	"math"
	"slices"
	"time"

	"warmpath/guards/admission"
	"warmpath/guards/health"
	"warmpath/scheduler/prefix"
)

const (
	bytesPerToken   = 4
	maxPromptTokens = 1 << 28
	maxOutputTokens = 1 << 18
)

// A pick is the working state of one request's placement. It is pooled.
type pick struct {
	scheduler    *Scheduler
	settings     *Options
	req          Request
	arrived      time.Duration
	promptTokens int
	pool         *pool               // nil if the request counts against none
	patience     *admission.Patience // nil if no client of its shedKey has given up
	key          uint64              // names the session or the conversation

	workload      *workload     // nil if working-set admission has no say
	granted       *candidate    // where it has been promised room
	cacheWait     time.Duration // spent waiting for that
	pastCacheLine bool          // it has waited for room already, or has joined the main queue without

	tokenChain prefix.TokenChain // empty until an endpoint with KV events needs it
	candidates []candidate       // parallel to req.Candidates
	usable     []*candidate      // those that health allows; nothing else is surveyed or priced
	trial      *candidate        // the usable one whose trial this request should be, if any
	survey

	// Set by choose.
	chosen       *candidate
	chosenCost   float64
	cheapestFree float64 // for a waiter, the lowest cost on an endpoint that could take it now
}

func (s *Scheduler) newPick(req *Request) *pick {
	p := s.picks.Get().(*pick)
	p.settings, p.req, p.arrived = s.settings.Load(), *req, s.clock.Now()-req.Waited
	p.promptTokens = req.PromptTokens
	if p.promptTokens <= 0 {
		p.promptTokens = max(req.knownIDs(), req.Chain.Bytes()/bytesPerToken)
	}
	p.promptTokens = min(max(p.promptTokens, 1), maxPromptTokens)
	if p.prefills() {
		p.pool = s.pools.find(req.Pool)
	}
	if p.byPrefix() && p.promptTokens >= minWorkingSetTokens && p.settings.MaxCacheWait > 0 {
		p.workload = s.workloads.find(p.shedKey())
	}
	switch {
	case req.SessionKey != "" && !req.Unlimited:
		p.key = req.HashSession()
	case req.Conversation != 0 && !req.Unlimited:
		p.key = req.Conversation
	case req.Chain.Len() > 0 && !req.Unlimited:
		p.key = req.Chain.Anchor()
	default:
		p.key = s.turns.Add(1)
	}
	p.tokenChain.Set(nil, "", "")
	p.candidates = slices.Grow(p.candidates[:0], len(req.Candidates))[:len(req.Candidates)]
	clear(p.candidates)
	for i, e := range req.Candidates {
		p.candidates[i].endpoint, p.candidates[i].index = e, i
	}
	return p
}

func (p *pick) free() {
	p.req, p.pool, p.patience = Request{}, nil, nil
	p.workload, p.granted, p.cacheWait, p.pastCacheLine = nil, nil, 0, false
	p.scheduler.picks.Put(p)
}

// prefills reports whether the engine will compute the request's prompt.
func (p *pick) prefills() bool { return !p.req.DecodeOnly && !p.req.Unlimited }

// byPrefix reports whether caches have a say in the request's placement.
func (p *pick) byPrefix() bool {
	return p.settings.Policy == PolicyPrefix && p.prefills() && !p.req.ByLoad
}

func (p *pick) mayHold() bool { return p.byPrefix() && p.settings.MaxHold > 0 }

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
		if p.pool != nil && !t.poolLease.Reserve(&p.pool.Gauge, 0) {
			return allFull
		}
		if p.reserve(t, now) {
			return placed
		}
		// The load changed since it was costed. Choosing again is what keeps a burst from herding.
		t.poolLease.Release()
		if p.pool.contended() {
			p.scheduler.wake() // a waiter may have found the pool full just now
		}
	}
}

// admit returns placed if the request should start on the chosen endpoint now.
func (p *pick) admit(now time.Duration, stage stage, mayYield bool) result {
	e := p.chosen.endpoint
	switch {
	case stage == arriving && (e.Waiting() > 0 || p.pool.contended()):
		return deferred
	case p.trial != nil:
		return placed
	case mayYield && p.prefersFullCache(p.chosen):
		return cacheFull
	case stage != overdue && p.mayHold() && e.holdFor(now) > 0:
		return deferred
	case stage == arriving && p.shouldShed(now):
		return tooLate
	default:
		return placed
	}
}

// prefersFullCache reports whether an endpoint that is at its limit has much more of the prompt than c.
func (p *pick) prefersFullCache(c *candidate) bool {
	return p.bestTokens-c.tokens >= minHoldTokens && !p.warmest.endpoint.hasRoom()
}

// findUsable reads the candidates' health, and reports whether any is usable. Those are the ready
// ones or else the last resorts, and one that is due for a trial which this request can be.
func (p *pick) findUsable() bool {
	p.usable, p.trial = p.usable[:0], nil
	for i := range p.candidates {
		c := &p.candidates[i]
		c.status = c.endpoint.health.Status()
		c.usable = c.status == health.Ready
		if c.usable {
			p.usable = append(p.usable, c)
		}
	}
	if len(p.usable) == len(p.candidates) {
		return len(p.usable) > 0
	}
	useLastResorts := len(p.usable) == 0 && !p.req.ReadyOnly
	for i := range p.candidates {
		c := &p.candidates[i]
		if c.status == health.TrialDue && p.req.MayTrial && p.trial == nil && c.endpoint.hasRoom() && p.pool.hasRoom() {
			p.trial = c
		}
		if c == p.trial || useLastResorts && c.status.LastResort() {
			c.usable = true
			p.usable = append(p.usable, c)
		}
	}
	return len(p.usable) > 0
}

// anyHasRoom reports whether some usable candidate is under its limit.
func (p *pick) anyHasRoom() bool {
	return slices.ContainsFunc(p.usable, func(c *candidate) bool { return c.endpoint.hasRoom() })
}

// choose sets chosen to the best usable candidate that has room, and then returns placed. When planned,
// it counts the prefill that waiters ahead have booked.
func (p *pick) choose(now time.Duration, planned bool) result {
	p.chosen, p.cheapestFree = nil, math.Inf(1)
	if !p.findUsable() {
		return noneUsable
	}
	p.matchAll(p.usable, now)
	p.read(now, planned)
	if p.trial != nil {
		p.chosen = p.trial
		return placed
	}
	if p.keepWorkingSet(now) && !p.pastCacheLine {
		return noCacheRoom
	}
	var chosen *candidate
	var lowest float64
	var lowestTie uint64
	for _, c := range p.usable {
		if c.ruledOut || !c.endpoint.gauge.Admits(c.load) && !p.req.Unlimited {
			continue
		}
		var cost Cost
		p.price(&cost, c, now, planned)
		total, tie := p.rank(c, &cost)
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
func (p *pick) rank(c *candidate, cost *Cost) (total float64, tie uint64) {
	e := c.endpoint
	switch {
	case p.req.Unlimited:
		return cost.Balance + c.pricedBatch() + float64(e.unlimited.Load().Requests()), prefix.Mix(p.key, e.idHash)
	case p.settings.Policy == PolicyRoundRobin:
		return cost.Balance, e.lastTurn.Load()
	case p.settings.Policy == PolicyLeastLoad, p.req.ByLoad:
		return cost.Balance + c.pricedBatch(), e.lastTurn.Load()
	case p.req.DecodeOnly:
		return cost.Total(), e.lastTurn.Load()
	default:
		return cost.Total(), ^c.hashOrder
	}
}

// reserve takes the lease on the chosen endpoint, and its trial if that is due, and fills in t.
// It fails if the endpoint is no longer as it was costed.
func (p *pick) reserve(t *Ticket, now time.Duration) bool {
	c, e, s := p.chosen, p.chosen.endpoint, p.scheduler
	trial := p.trial != nil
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
	t.PredictedTokens, t.BestTokens, t.Queued = c.tokens, p.bestTokens, now-p.arrived
	t.CacheWait = p.cacheWait
	t.placement = placement{
		scheduler: s, pool: p.pool, start: start, shedKey: p.shedKey(), unlimited: p.req.Unlimited,
		candidates: len(p.usable), expectedStay: p.stay, workload: p.workload, guest: p.req.Guest,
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
	if p.failures {
		p.ageFailures()
	}
	if p.prefills() {
		p.recordPrompt(t, now)
	}
	return true
}

func (p *pick) takeLease(t *Ticket, now time.Duration) (start prefillStart, ok bool) {
	c, e := p.chosen, p.chosen.endpoint
	start = prefillStart{at: now, aheadTokens: c.load.PrefillTokens()}
	if p.req.Unlimited {
		// The lease comes before the check, so that a drain either stops the request or sees it.
		if t.lease.Reserve(&e.unlimited, 0) && e.Closed() {
			t.lease.Release()
		}
		return start, t.lease.Held()
	}
	if p.req.Streamed && p.prefills() {
		if start.aheadTokens == 0 {
			e.prefill.since.Store(int64(now))
		}
		start.tokens = max(p.promptTokens-c.tokens, 1)
		// It is counted before the lease, so that a pick which sees the lease sees it too. A prompt that
		// is mostly cached may share the prefix that those ahead are computing, and can't end before that.
		sent := e.prefill.sent.Add(int64(start.tokens))
		if 2*c.tokens > start.aheadTokens && c.tokens > start.tokens {
			start.passes = sent
		}
		start.aheadFor = now - time.Duration(e.prefill.since.Load())
	}
	return start, t.lease.ReserveIfUnchanged(&e.gauge, c.load, start.tokens)
}

// recordPrompt notes that the chosen endpoint has been given the prompt.
func (p *pick) recordPrompt(t *Ticket, now time.Duration) {
	c, e, s := p.chosen, p.chosen.endpoint, p.scheduler
	t.prefillTime = duration(float64(max(p.promptTokens-c.tokens, 1)) * c.secondsPerToken)
	if !p.req.Streamed {
		t.silentUntil = e.prefill.addSilent(now, t.prefillTime)
	}
	p.remember(e)
	p.noteFirstTurn()
	t.promptTokens, t.opening, t.undo = p.promptTokens, p.opening, s.undos.Get().(*prefix.Undo)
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
	case p.req.SessionKey != "" && c == p.home:
		return AffinitySession
	case c.tokens > 0 && c.exact:
		return AffinityTokens
	case c.tokens > 0:
		return AffinityText
	default:
		return AffinityNone
	}
}
