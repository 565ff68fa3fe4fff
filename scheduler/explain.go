package scheduler

import (
	"fmt"
	"slices"
	"time"

	"warmpath/guards/health"
	"warmpath/scheduler/cost"
)

// Cost is the price of one placement, part by part.
type Cost = cost.Cost

// SlowStartSeconds is the part of Cost.Balance that keeps a request off an endpoint in slow start.
const SlowStartSeconds = cost.SlowStartSeconds

// An Explanation is what the scheduler would do with a request now, and why.
type Explanation struct {
	Policy       Policy `json:"policy"`
	PromptTokens int    `json:"prompt_tokens"`
	Choice       string `json:"choice"` // the winner's id; empty when none has room
	Index        int    `json:"-"`      // of the winner in Candidates, or -1
	Affinity     string `json:"affinity"`
	Reason       string `json:"reason"`
	Waits        bool   `json:"waits"` // it would queue first, and the choice could then change
	// CacheShortage is set while requests for this model and pool are waiting for room in a cache.
	CacheShortage *CacheShortage `json:"cache_shortage,omitempty"`
	Candidates    []Candidate    `json:"candidates"` // in the order of Request.Candidates
	// Leader is the balancer that schedules the model for the fleet. WithoutLeader says why this one
	// would place the request itself.
	Leader        string `json:"leader,omitempty"`
	WithoutLeader string `json:"without_leader,omitempty"`
}

// A Candidate is one endpoint's standing in an Explanation.
type Candidate struct {
	Endpoint            string  `json:"endpoint"`
	Chosen              bool    `json:"chosen"`
	Unavailable         string  `json:"unavailable,omitempty"` // "closed", "full", "cache", or the health that rules it out
	MatchedTokens       int     `json:"matched_tokens"`
	MatchedBy           string  `json:"matched_by"` // "text" or "tokens"
	Home                bool    `json:"home"`       // the conversation or session hashes to it
	Inflight            int     `json:"inflight"`   // on a leader, those of its followers too
	ForeignRequests     int     `json:"foreign_requests"`
	QueuedPrefillTokens int     `json:"queued_prefill_tokens"`
	KVUsage             float64 `json:"kv_usage"`
	PrefillRate         float64 `json:"prefill_rate"` // tokens a second, learnt or assumed
	Cost                float64 `json:"cost"`         // the sum of Costs, which only the prefix policy heeds
	Costs               Cost    `json:"costs"`
}

// Explain scores a request as Acquire would, but reserves and records nothing.
func (s *Scheduler) Explain(req *Request) Explanation {
	p := s.newPick(req)
	defer p.free()
	now := p.arrived
	p.patience = s.patience.Find(p.shedKey())
	result := p.choose(now, false)
	if result == noCacheRoom && p.gate.workload.waiting.Load() == 0 {
		p.gate.granted = p.gate.findRoom(now, p.fleet.uncached())
		result = p.choose(now, false)
	}
	x := Explanation{
		Policy: p.settings.Policy, PromptTokens: p.promptTokens, Index: -1, Affinity: AffinityNone.String(),
		Candidates: make([]Candidate, len(p.fleet.all)),
	}
	for i := range x.Candidates {
		x.Candidates[i] = describe(&p.fleet, &p.fleet.all[i], now)
	}
	if p.gate.workload != nil && p.gate.workload.waiting.Load() > 0 {
		x.CacheShortage = new(p.gate.workload.shortage())
	}
	switch result {
	case noCacheRoom:
		x.Waits = true
		x.Reason = fmt.Sprintf("it would push live conversations out of the cache, so it waits up to %v for room", p.gate.maxWait(now).Round(time.Second))
	case noneUsable:
		x.Reason = ErrNoEndpoint.Error()
	case allFull:
		x.Reason, x.Waits = "every endpoint is at its limit", true
	default:
		e := p.chosen.endpoint
		x.Choice, x.Index, x.Affinity = e.id, p.chosen.index, p.affinity().String()
		x.Candidates[x.Index].Chosen = true
		if p.fleet.trial != nil {
			x.Reason = "it is due for a trial"
			break
		}
		x.Waits = p.poolRoom() == 0 || p.mayHold() && e.holdFor(now) > 0
		x.Reason = x.reason(req.Unlimited)
	}
	return x
}

func describe(s *survey, c *candidate, now time.Duration) Candidate {
	e := c.endpoint
	if !c.usable {
		s.refresh(c, now)
		c.secondsPerToken = s.SecondsPerToken
	}
	d := Candidate{
		Endpoint: e.id, MatchedTokens: c.tokens, MatchedBy: AffinityText.String(), Home: c == s.conversation.home,
		Inflight: c.load.Requests() + e.unlimited.Load().Requests(), QueuedPrefillTokens: c.load.PrefillTokens(),
	}
	d.Costs = s.price(c, now, false)
	d.Cost, d.PrefillRate = d.Costs.Total(), 1/c.secondsPerToken
	if c.exact {
		d.MatchedBy = AffinityTokens.String()
	}
	if c.scraped != nil {
		d.ForeignRequests, d.KVUsage = c.scraped.foreign, c.scraped.KVUsage
	}
	switch {
	case c.status == health.Drained:
		d.Unavailable = "closed"
	case !c.usable:
		d.Unavailable = c.status.String()
	case s.job.roomOn(e, c.load) == 0 && !s.job.req.Unlimited:
		d.Unavailable = "full"
	case c.ruledOut:
		d.Unavailable = "cache"
	}
	return d
}

// reason names the part of the cost in which the winner most outdid the runner-up.
func (x *Explanation) reason(byLoad bool) string {
	winner := &x.Candidates[x.Index]
	var second *Candidate
	for i := range x.Candidates {
		if c := &x.Candidates[i]; !c.Chosen && c.Unavailable == "" && (second == nil || c.Cost < second.Cost) {
			second = c
		}
	}
	switch {
	case second == nil && slices.ContainsFunc(x.Candidates, func(c Candidate) bool { return c.Unavailable == "cache" }):
		return "caches are short of room, so it stays with its conversation or goes where it fits"
	case second == nil:
		return "it is the only endpoint with room"
	case second.Costs.Balance >= SlowStartSeconds && winner.Costs.Balance < SlowStartSeconds:
		return "the other endpoints with room are in slow start"
	case byLoad || x.Policy == PolicyLeastLoad:
		return "it has the fewest requests"
	case x.Policy == PolicyRoundRobin:
		return "it is next in turn"
	}

	w, s := &winner.Costs, &second.Costs
	work, pull := "it prefills faster", "the conversation hashes to it"
	if more := winner.MatchedTokens - second.MatchedTokens; more > 0 {
		work = fmt.Sprintf("it has %d more tokens cached", more)
		pull = work
	}
	if x.Affinity == AffinitySession.String() {
		pull = "the session hashes to it"
	}
	why, widest := "it comes first in the conversation's hash order", 0.0
	for _, part := range []struct {
		why    string
		margin float64
	}{
		{work, s.Prefill + s.Recompute - w.Prefill - w.Recompute},
		{"its prefill backlog is shorter", s.Queue - w.Queue},
		{"it is running fewer requests", s.Decode - w.Decode},
		{"its cache has more room", s.Memory - w.Memory},
		{"the adapter is active there", s.Adapter - w.Adapter},
		{"the other has had its share of new conversations, or has just failed", s.Balance - w.Balance},
		{pull, s.Affinity - w.Affinity},
	} {
		if part.margin > widest {
			why, widest = part.why, part.margin
		}
	}
	return fmt.Sprintf("it costs %.3f s less than %s, mostly because %s", second.Cost-winner.Cost, second.Endpoint, why)
}
