package router

import (
	"cmp"
	"math"
	"net/http"
	"slices"

	"warmpath/l7/openai"
	"warmpath/scheduler/rules"
)

// narrow applies the rules, and leaves eligible the endpoints that could serve the request if they
// are up. It returns the pool whose limit applies.
func (p *Plan) narrow(c *choice, prompt *prompt) (pool string, _ *openai.Error) {
	if rule := p.matchRule(c, prompt); rule != nil {
		p.Rule, pool = rule.Name, rule.Pool
		if rule.Reject {
			return "", openai.Errorf(http.StatusBadRequest, "rejected_by_rule", "%s", cmp.Or(rule.Message, "rejected by rule "+rule.Name))
		}
	}
	eligible := &p.eligible
	eligible.start(c.model.offers, nil)
	if c.owner != nil {
		// The owner is asked even for a model that it doesn't list, so that the refusal is its own.
		eligible.require(func(o offer) bool { return o.member == c.owner }, notOwner)
		eligible.offers = append(eligible.offers[:0], offer{member: c.owner})
		return c.owner.Pools[0], p.reachAdapters(c)
	}
	if pool != "" && !eligible.require(func(o offer) bool { return slices.Contains(o.Pools, pool) }, otherPool) {
		return "", errNoEndpoint("pool %q has no endpoint for the model %.200q", pool, c.name)
	}
	if len(eligible.offers) == 0 {
		return "", errNoEndpoint("%s", eligible.excluded.summary())
	}
	if c.model.obstructed[p.Route.Index] && !eligible.prefer(func(o offer) bool { return o.obstacles[p.Route.Index] == noObstacle }, routeNotServed) {
		return "", p.view.errUnserved(p.Route, p.request.Head.Path, eligible.offers)
	}
	if err := p.reachAdapters(c); err != nil {
		return "", err
	}
	switch {
	case pool != "":
	case len(eligible.excluded) == 0:
		pool = c.model.pool
	default:
		pool = sharedPool(eligible.offers)
	}
	return pool, p.fitContext(c, prompt)
}

func (p *Plan) matchRule(c *choice, prompt *prompt) *rules.Rule {
	if len(p.view.Rules) == 0 || p.Route.Is(openai.Cheap) && !p.Route.Is(openai.WebSocket) {
		return nil
	}
	d := &p.decoded
	return p.view.Rules.Match(&rules.Facts{
		// A batch counts by the mean over its prompts.
		Model: c.name, Tokens: prompt.tokens/max(d.Batch, 1) + d.MaxOutputTokens, Exact: prompt.exact,
		Tools: d.Tools, Thinking: d.Thinking, Stream: d.Stream, Headers: &p.request.Head.Header,
	})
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

// fitContext keeps the endpoints whose context holds the request. Only a count that is certain
// can refuse it; otherwise the longest context gets it, and the engine decides.
func (p *Plan) fitContext(c *choice, prompt *prompt) *openai.Error {
	if !p.Route.Is(openai.JSON) || p.Route.Is(openai.Cheap|openai.Media) {
		return nil
	}
	// A pooling model may fill its context, or take a longer input in pieces.
	certain := prompt.exact && p.decoded.Batch <= 1 && !p.decoded.Truncates && p.Route.Is(openai.Generates)
	needed := prompt.mostTokens() + p.decoded.MaxOutputTokens
	if certain {
		needed = prompt.tokens + max(p.decoded.MaxOutputTokens, 1)
	}
	if needed <= c.model.shortestContext {
		return nil
	}
	tokenizer := c.tokenizerName(p.router.opts.Tokenizer)
	// Each half of a split needs an endpoint, so the prefill role is compared apart.
	var longest, longestUsable, longestPrefill int
	for _, o := range p.eligible.offers {
		longest = max(longest, o.room())
		if o.status().Usable() {
			longestUsable = max(longestUsable, o.room())
		}
		if o.Role == RolePrefill {
			longestPrefill = max(longestPrefill, o.room())
		}
		certain = certain && (!prompt.local || !o.Distrusted[tokenizer])
	}
	if certain && needed > longest {
		if p.eligible.prefer(func(o offer) bool {
			return o.room() == longest && (p.view.AllowLongOutput && prompt.tokens < longest ||
				o.dialect.ServesOverlong(&o.Flags, prompt.tokens, p.decoded.MaxOutputTokens, longest))
		}, shortContext) {
			return nil
		}
		return openai.Errorf(http.StatusBadRequest, "context_length_exceeded",
			"this model's maximum context length is %d tokens, but the request needs %d: %d in the prompt and %d for the output",
			longest, needed, prompt.tokens, needed-prompt.tokens)
	}
	if !certain {
		needed = min(needed, longestUsable)
	}
	p.eligible.prefer(func(o offer) bool {
		return o.room() >= needed || !certain && o.Role == RolePrefill && o.room() == longestPrefill
	}, shortContext)
	return nil
}

// room is the context length, taking an unknown one as enough.
func (o offer) room() int { return cmp.Or(o.contextTokens, math.MaxInt) }
