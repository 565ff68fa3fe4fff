package proxy

import (
	"cmp"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"

	"warmpath/guards/breaker"
	"warmpath/l7/openai"
	"warmpath/scheduler/rules"
)

// narrow applies the rules, and finds the endpoints that could serve the request if they are up.
func (x *exchange) narrow() *openai.Error {
	p := x.plan
	pool := ""
	if len(x.view.Rules) > 0 && (!x.route.Is(openai.Cheap) || x.route.Is(openai.WebSocket)) {
		rule := x.view.Rules.Match(&rules.Facts{
			Model: p.name, Tokens: p.neededTokens(), Exact: p.exact,
			Tools: p.decoded.Tools, Thinking: p.decoded.Thinking, Stream: p.decoded.Stream, Headers: &x.request.Header,
		})
		if rule != nil {
			if x.record.Rule, pool = rule.Name, rule.Pool; rule.Reject {
				return openai.Errorf(http.StatusBadRequest, "rejected_by_rule", "%s", cmp.Or(rule.Message, "rejected by rule "+rule.Name))
			}
		}
	}
	if p.owner != nil {
		p.eligible = append(p.eligible, offer{member: p.owner})
		// Reading or cancelling a response needs no prefill, and waits for nobody else's.
		p.ask.Pool, p.ask.DecodeOnly = p.owner.Pools[0], x.route.Is(openai.Stored)
		return nil
	}
	for _, o := range p.model.offers {
		if pool == "" || slices.Contains(o.Pools, pool) {
			p.eligible = append(p.eligible, o)
		}
	}
	if len(p.eligible) == 0 {
		if pool == "" {
			return errNoEndpoint(nil)
		}
		return errRetryLater(codeNoEndpoint, fmt.Sprintf("pool %q has no endpoint for the model %.200q", pool, p.name))
	}
	if !p.keep(func(o offer) bool { return o.obstacle(x.route) == noObstacle }) {
		return x.view.errUnserved(x.route, x.request.Path, p.eligible)
	}
	p.ask.Pool = cmp.Or(pool, sharedPool(p.eligible))
	return x.fitContext()
}

// sharedPool is the pool whose limit applies to a request that no rule has placed.
func sharedPool(offers []offer) string {
	pool := offers[0].Pools[0]
	for _, o := range offers {
		if !slices.Contains(o.Pools, pool) {
			return DefaultPool
		}
	}
	return pool
}

// keep drops the eligible offers that fail a test, unless all do, and reports whether any passed.
func (p *plan) keep(passes func(offer) bool) bool {
	kept := 0
	for _, o := range p.eligible {
		if passes(o) {
			p.eligible[kept] = o
			kept++
		}
	}
	if kept > 0 {
		p.eligible = p.eligible[:kept]
	}
	return kept > 0
}

// neededTokens is the context that the request takes. For a batch it is the mean over its prompts.
func (p *plan) neededTokens() int {
	return p.ask.PromptTokens/max(p.decoded.Batch, 1) + p.decoded.MaxOutputTokens
}

// mostTokens is more than the request can plausibly take: a token for every byte, and room for
// the template and for large images.
func (p *plan) mostTokens() int {
	return p.size.TextBytes + p.size.IDs + 8192*p.size.Media + 512 + p.decoded.MaxOutputTokens
}

// fitContext keeps the endpoints whose context holds the request. Only a count that is certain
// can refuse it; otherwise the longest context gets it, and the engine decides.
func (x *exchange) fitContext() *openai.Error {
	p := x.plan
	if !x.route.Is(openai.JSON) || x.route.Is(openai.Cheap) {
		return nil
	}
	certain := p.exact && p.decoded.Batch <= 1 && !p.decoded.Truncates
	needed := p.mostTokens()
	if certain {
		needed = p.ask.PromptTokens + max(p.decoded.MaxOutputTokens, 1)
	}
	longest, longestUp := 0, 0
	for _, o := range p.eligible {
		if longest = max(longest, o.room()); o.usable() {
			longestUp = max(longestUp, o.room())
		}
		certain = certain && (!p.local || !o.Distrusted[x.tokenizerName()])
	}
	// llama.cpp takes any output limit, and stops when its context is full.
	if certain && needed > longest && p.keep(func(o offer) bool {
		return (o.llamaCpp || x.view.AllowLongOutput) && o.room() == longest && p.ask.PromptTokens < longest
	}) {
		return nil
	}
	switch {
	case certain && needed > longest:
		return openai.Errorf(http.StatusBadRequest, "context_length_exceeded",
			"this model's maximum context length is %d tokens, but the request needs %d: %d in the prompt and %d for the output",
			longest, needed, p.ask.PromptTokens, needed-p.ask.PromptTokens)
	case !certain:
		needed = min(needed, longestUp)
	}
	// Each half of a split needs an endpoint, so the roles are compared apart.
	prefill := 0
	for _, o := range p.eligible {
		if o.Role == RolePrefill {
			prefill = max(prefill, o.room())
		}
	}
	p.keep(func(o offer) bool {
		return o.room() >= needed || !certain && o.Role == RolePrefill && o.room() == prefill
	})
	return nil
}

// room is the context length, taking an unknown one as enough.
func (o offer) room() int { return cmp.Or(o.contextTokens, math.MaxInt) }

// open reports whether an attempt may go to the offer, leaving its breaker aside.
func (p *plan) open(o offer) bool {
	return o.Healthy && !o.Target.Closed() && !slices.Contains(p.failed, o.Target)
}

// starts reports whether an attempt can begin at the offer.
func (x *exchange) starts(o offer) bool {
	p := x.plan
	if o.Role == RoleBoth || p.owner != nil || !x.route.Is(openai.Splits) {
		return true
	}
	partner := func(role Role) bool {
		return slices.ContainsFunc(p.eligible, func(other offer) bool {
			return other.Role == role && other.Protocol == o.Protocol && p.open(other) && other.usable()
		})
	}
	if o.Role == RolePrefill {
		return partner(RoleDecode)
	}
	// A vLLM decode engine can do its own prefill when it has to. SGLang's can't.
	return o.Protocol == ProtocolNIXL && !partner(RolePrefill)
}

// gather fills the candidates with the open offers that pass a test, and reports whether there
// are any.
//
// An ejected endpoint that is due for a trial is the only candidate, since affinity might never
// choose it. If breakers alone leave nothing, they are ignored: a poor chance beats none.
func (x *exchange) gather(passes func(offer) bool) bool {
	p := x.plan
	mayTry := !x.route.Is(openai.Cheap) && len(p.failed) == 0 && x.client != nil
	p.candidates = p.candidates[:0]
	for _, o := range p.eligible {
		if !p.open(o) || !passes(o) {
			continue
		}
		if o.Target.breaker.State() == breaker.Closed {
			p.candidates = append(p.candidates, o)
		} else if mayTry && o.Target.wantsTrial() {
			p.candidates = append(p.candidates[:0], o)
			break
		}
	}
	if len(p.candidates) == 0 {
		for _, o := range p.eligible {
			if p.open(o) && o.usable() && passes(o) {
				p.candidates = append(p.candidates, o)
			}
		}
	}
	p.ask.Candidates = p.ask.Candidates[:0]
	for _, o := range p.candidates {
		p.ask.Candidates = append(p.ask.Candidates, o.Target.Endpoint)
	}
	return len(p.candidates) > 0
}

const codeNoEndpoint = "no_endpoint"

func errNoEndpoint(offers []offer) *openai.Error {
	return errRetryLater(codeNoEndpoint, whyNone(offers))
}

// whyNone counts the reasons for which endpoints can't take a request. It names none of them,
// because clients read it.
func whyNone(offers []offer) string {
	if len(offers) == 0 {
		return "no endpoint is configured or discovered"
	}
	var draining, down, stalled, halves, busy int
	for _, o := range offers {
		switch {
		case o.Target.Closed():
			draining++
		case !o.Healthy:
			down++
		case o.Target.stalled.Load():
			stalled++
		case o.Role != RoleBoth:
			halves++
		default:
			busy++
		}
	}
	var parts []string
	for i, n := range []int{down, draining, stalled, halves, busy} {
		if n > 0 {
			parts = append(parts, fmt.Sprint(n, " ", []string{
				"down or not yet reached", "drained", "ejected for making no progress", "lacking a prefill or decode partner", "failing",
			}[i]))
		}
	}
	return "no endpoint can take the request: " + strings.Join(parts, ", ")
}
