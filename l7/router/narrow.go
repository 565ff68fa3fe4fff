package router

import (
	"cmp"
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
		if !eligible.keepFor(p.request.Gateway) {
			return "", errNoEndpoint("%s", eligible.excluded.summary())
		}
		return c.owner.Pools[0], p.reachAdapters(c)
	}
	if pool != "" && !eligible.require(func(o offer) bool { return slices.Contains(o.Pools, pool) }, otherPool) {
		return "", errNoEndpoint("pool %q has no endpoint for the model %.200q", pool, c.name)
	}
	if !eligible.keepFor(p.request.Gateway) {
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
		Model: c.name, Tenant: p.request.Access.Tenant(), Tokens: prompt.tokens/max(d.Batch, 1) + d.MaxOutputTokens, Exact: prompt.exact,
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
