package scheduler

import (
	"fmt"
	"time"
)

// An Explanation is what the scheduler would do with a request now, and why.
type Explanation struct {
	Policy       Policy      `json:"policy"`
	PromptTokens int         `json:"prompt_tokens"`
	Choice       string      `json:"choice"` // the winner's id; empty when none has room
	Index        int         `json:"-"`      // of the winner in Candidates, or -1
	Affinity     string      `json:"affinity"`
	Reason       string      `json:"reason"`
	Waits        bool        `json:"waits"`      // it would queue first, and the choice could then change
	Candidates   []Candidate `json:"candidates"` // in the order of Request.Candidates
}

// A Candidate is one endpoint's standing in an Explanation.
type Candidate struct {
	Endpoint            string  `json:"endpoint"`
	Chosen              bool    `json:"chosen"`
	Unavailable         string  `json:"unavailable,omitempty"` // "closed" or "full"
	MatchedTokens       int     `json:"matched_tokens"`
	MatchedBy           string  `json:"matched_by"` // "text" or "tokens"
	Home                bool    `json:"home"`       // the conversation or session hashes to it
	Inflight            int     `json:"inflight"`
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
	result := p.choose(now, false)
	x := Explanation{
		Policy: p.settings.Policy, PromptTokens: p.promptTokens, Index: -1, Affinity: AffinityNone.String(),
		Candidates: make([]Candidate, len(p.candidates)),
	}
	for i := range x.Candidates {
		x.Candidates[i] = p.describe(i, now)
	}
	switch result {
	case allClosed:
		x.Reason = ErrNoEndpoint.Error()
	case allFull:
		x.Reason, x.Waits = "every endpoint is at its limit", true
	default:
		e := req.Candidates[p.chosen]
		x.Choice, x.Index, x.Affinity = e.id, p.chosen, p.affinity().String()
		x.Waits = !p.hasRoom() || p.mayHold() && e.holdFor(now) > 0
		x.Candidates[p.chosen].Chosen = true
		x.Reason = x.reason()
	}
	return x
}

func (p *pick) describe(i int, now time.Duration) Candidate {
	e, c := p.req.Candidates[i], &p.candidates[i]
	d := Candidate{
		Endpoint: e.id, MatchedTokens: c.tokens, MatchedBy: AffinityText.String(), Home: i == p.home,
		Inflight: c.load.Requests(), QueuedPrefillTokens: c.load.PrefillTokens(),
	}
	p.price(&d.Costs, i, now, 0)
	d.Cost, d.PrefillRate = d.Costs.Total(), 1/c.secondsPerToken
	if c.exact {
		d.MatchedBy = AffinityTokens.String()
	}
	if c.scraped != nil {
		d.ForeignRequests, d.KVUsage = c.scraped.foreign, c.scraped.KVUsage
	}
	switch {
	case c.load.Closed():
		d.Unavailable = "closed"
	case !e.gauge.Admits(c.load):
		d.Unavailable = "full"
	}
	return d
}

// reason names the part of the cost in which the winner most outdid the runner-up.
func (x *Explanation) reason() string {
	winner := &x.Candidates[x.Index]
	var second *Candidate
	for i := range x.Candidates {
		if c := &x.Candidates[i]; !c.Chosen && c.Unavailable == "" && (second == nil || c.Cost < second.Cost) {
			second = c
		}
	}
	switch {
	case second == nil:
		return "it is the only endpoint with room"
	case second.Costs.Balance >= SlowStartSeconds && winner.Costs.Balance < SlowStartSeconds:
		return "the other endpoints with room are in slow start"
	case x.Policy == PolicyRoundRobin:
		return "it is next in turn"
	case x.Policy == PolicyLeastLoad:
		return "it has the fewest requests"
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
		{"it has more KV memory free", s.Memory - w.Memory},
		{"the adapter is active there", s.Adapter - w.Adapter},
		{"the other has had its share of new conversations", s.Balance - w.Balance},
		{pull, s.Affinity - w.Affinity},
	} {
		if part.margin > widest {
			why, widest = part.why, part.margin
		}
	}
	return fmt.Sprintf("it costs %.3f s less than %s, mostly because %s", second.Cost-winner.Cost, second.Endpoint, why)
}
