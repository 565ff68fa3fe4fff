package scheduler

import (
	"math"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"warmpath/guards"
	"warmpath/scheduler/prefix"
)

const (
	bytesPerToken   = 4
	maxPromptTokens = 1 << 28
)

// A pick is the working state of one request's placement. It is pooled.
type pick struct {
	scheduler    *Scheduler
	settings     *settings
	req          Request
	arrived      time.Duration
	promptTokens int
	patience     *patience // of its audience; nil if none of them has deserted
	key          uint64    // names the session or the conversation

	tokenChain prefix.TokenChain // empty until an endpoint with KV events needs it
	candidates []candidate       // parallel to req.Candidates
	matched    bool
	survey
	chosen  int
	patient bool // it would rather wait for its cache than start elsewhere
}

func (s *Scheduler) newPick(req *Request) *pick {
	p := s.picks.Get().(*pick)
	p.settings, p.req, p.arrived, p.matched = s.settings.Load(), *req, s.clock.Now()-req.Waited, false
	if p.promptTokens = req.PromptTokens; p.promptTokens <= 0 {
		p.promptTokens = max(len(req.TokenIDs), req.Chain.Bytes()/bytesPerToken)
	}
	p.promptTokens = min(max(p.promptTokens, 1), maxPromptTokens)
	switch {
	case req.SessionKey != "":
		p.key = xxh3.HashString(req.SessionKey)
	case req.Chain.Len() > 0:
		p.key = req.Chain.Anchor()
	default:
		p.key = s.turns.Add(1)
	}
	p.tokenChain.Set(nil, "", "")
	p.candidates = slices.Grow(p.candidates[:0], len(req.Candidates))[:len(req.Candidates)]
	clear(p.candidates)
	return p
}

func (p *pick) free() {
	p.req, p.patience = Request{}, nil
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
	placed    result = iota
	deferred         // the chosen endpoint has a backlog, or others wait for it
	cacheFull        // the endpoint that holds its prompt is at its limit, and it is patient
	allFull          // the pool or every open endpoint is at its limit
	allClosed        // there is no open endpoint
	tooLate          // its client would leave before any endpoint got to it
)

// place chooses an endpoint and reserves it, unless the request has to wait. Past the arriving stage
// the caller holds the waiting room's mutex.
func (p *pick) place(t *Ticket, now time.Duration, stage stage) result {
	for {
		if result := p.choose(now, stage != arriving); result != placed {
			return result
		}
		if p.patient && p.bestTokens-p.candidates[p.chosen].tokens >= minHoldTokens {
			if load := p.candidates[p.warmest].load; !load.Closed() && !p.req.Candidates[p.warmest].gauge.Admits(load) {
				return cacheFull
			}
		}
		e := p.req.Candidates[p.chosen]
		if stage == arriving && e.waiters.Load() > 0 || stage != overdue && p.mayHold() && e.holdFor(now) > 0 {
			return deferred
		}
		if stage == arriving && p.hopeless(now) {
			return tooLate
		}
		pool := p.pool()
		if pool != nil && !t.poolLease.Reserve(pool, 0) {
			return allFull
		}
		if p.reserve(t, e, now) {
			return placed
		}
		// The load changed since it was costed. Choosing again is what keeps a burst from herding.
		if t.poolLease.Release() != 0 && stage == arriving && p.scheduler.Queued() > 0 {
			return deferred // a waiter may have found the pool full just now; queueing wakes it
		}
	}
}

func (p *pick) mayHold() bool {
	return p.settings.Policy == PolicyPrefix && p.settings.MaxHold > 0 && !p.req.DecodeOnly
}

func (p *pick) pool() *guards.Gauge {
	if len(p.settings.pools) == 0 || p.req.DecodeOnly {
		return nil
	}
	return p.settings.pools[p.req.Pool]
}

// choose sets chosen to the best candidate that has room, and then returns placed.
func (p *pick) choose(now time.Duration, planned bool) result {
	if len(p.candidates) == 0 {
		return allClosed
	}
	p.matchAll(now)
	p.read(now)
	result, lowest, lowestTie := allClosed, math.Inf(1), uint64(0)
	p.chosen = -1
	for i, e := range p.req.Candidates {
		if load := p.candidates[i].load; !e.gauge.Admits(load) {
			if !load.Closed() {
				result = allFull
			}
			continue
		}
		var cost Cost
		var plannedSeconds float64
		if planned {
			plannedSeconds = e.plan.seconds
		}
		p.price(&cost, i, now, plannedSeconds)
		if total, tie := p.rank(i, &cost); p.chosen < 0 || total < lowest || total == lowest && tie < lowestTie {
			p.chosen, lowest, lowestTie = i, total, tie
		}
	}
	if p.chosen < 0 {
		return result
	}
	return placed
}

// rank is candidate i's standing under the policy. The lowest total wins, and then the lowest tie.
func (p *pick) rank(i int, cost *Cost) (total float64, tie uint64) {
	e := p.req.Candidates[i]
	switch {
	case p.settings.Policy == PolicyRoundRobin:
		return cost.Balance, e.lastTurn.Load()
	case p.settings.Policy == PolicyLeastLoad:
		return cost.Balance + float64(p.candidates[i].batch()), e.lastTurn.Load()
	case p.req.DecodeOnly:
		return cost.Total(), e.lastTurn.Load()
	default:
		return cost.Total(), ^prefix.Mix(p.key, e.idHash)
	}
}

// reserve takes the lease on the chosen endpoint if its load is still as costed, and fills in t.
func (p *pick) reserve(t *Ticket, e *Endpoint, now time.Duration) bool {
	c, s := &p.candidates[p.chosen], p.scheduler
	uncached := max(p.promptTokens-c.tokens, 1)
	start, share := prefillStart{at: now, aheadTokens: c.load.PrefillTokens()}, 0
	if p.req.Streamed && !p.req.DecodeOnly {
		if share = uncached; start.aheadTokens == 0 {
			e.prefill.since.Store(int64(now))
		}
		start.tokens = uncached
		start.aheadFor = now - time.Duration(e.prefill.since.Load())
	}
	if !t.lease.ReserveIfUnchanged(&e.gauge, c.load, share) {
		return false
	}

	if n := int32(c.load.Requests() + 1); n > e.peak.Load() {
		e.peak.Store(n)
	}
	t.Endpoint, t.Index, t.Affinity = e, p.chosen, p.affinity()
	t.PredictedTokens, t.BestTokens, t.Queued = c.tokens, p.bestTokens, now-p.arrived
	t.placement = placement{scheduler: s, start: start, audience: p.audience()}
	t.firstTokenAt.Store(0)
	t.awaitsUsage.Store(!p.req.DecodeOnly)
	if p.settings.Policy != PolicyPrefix || p.req.DecodeOnly {
		e.lastTurn.Store(s.turns.Add(1))
	}
	if p.req.DecodeOnly {
		return true
	}
	if !p.req.Streamed {
		t.silentFor = duration(float64(uncached) * c.secondsPerToken)
		t.silentUntil = e.prefill.addSilent(now, t.silentFor)
	}
	p.remember(e)
	t.promptTokens, t.reuse = p.promptTokens, e.text.Record(p.req.Chain, p.promptTokens)
	e.version.Add(1)
	s.metrics.placed(t)
	return true
}

// affinity names what drew the request to the chosen endpoint.
func (p *pick) affinity() Affinity {
	c := &p.candidates[p.chosen]
	switch {
	case p.settings.Policy != PolicyPrefix || p.req.DecodeOnly:
		return AffinityNone
	case p.req.SessionKey != "" && p.chosen == p.home:
		return AffinitySession
	case c.tokens > 0 && c.exact:
		return AffinityTokens
	case c.tokens > 0:
		return AffinityText
	default:
		return AffinityNone
	}
}
