package router

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"warmpath/guards/quota"
	"warmpath/l7/openai"
	"warmpath/scheduler/rules"
)

const (
	// maxWaitingForEngine bounds the requests that wait for one model's engine. Further ones are refused at once.
	maxWaitingForEngine = 1024
	// engineRecheck is how often they look for an engine that has come back without an Update, as a stalled one does.
	engineRecheck = time.Second
)

// A ModelPolicy says what becomes of a model's requests while it has no usable endpoint.
type ModelPolicy struct {
	// Fallback lists the models to use instead, in order. Their own fallbacks don't apply.
	Fallback []string
	// WaitForEngine is how long a request waits if none of those has an endpoint either.
	WaitForEngine time.Duration
}

// withFallbacks returns the aliases with each fallback as a further side. A model that has
// fallbacks becomes an alias of itself, so that health, trials and retries treat both alike.
func withFallbacks(given map[string]rules.Alias, models map[string]ModelPolicy) map[string]rules.Alias {
	aliases := map[string]rules.Alias{}
	for name, policy := range models {
		if len(policy.Fallback) > 0 {
			aliases[name] = rules.Alias{{Model: name, Weight: 1}}
		}
	}
	maps.Copy(aliases, given)
	for name, alias := range aliases {
		sides := slices.Clone(alias)
		for _, side := range slices.Concat(rules.Alias{{Model: name}}, alias) {
			for _, fallback := range models[side.Model].Fallback {
				if !slices.ContainsFunc(sides, func(s rules.Side) bool { return s.Model == fallback }) {
					sides = append(sides, rules.Side{Model: fallback, FallbackFor: side.Model})
				}
			}
		}
		aliases[name] = sides
	}
	return aliases
}

// fallbackFor is the model that the chosen side stands in for, or empty.
func (c *choice) fallbackFor() string {
	if i := slices.IndexFunc(c.sides, func(s rules.Side) bool { return s.Model == c.side }); i >= 0 {
		return c.sides[i].FallbackFor
	}
	return ""
}

// waitsForEngine returns the configured model that the request may wait for, and for how long.
func (p *Plan) waitsForEngine() (model string, limit time.Duration) {
	c, v := &p.choice, p.view
	for name, policy := range v.Models {
		wanted := name == c.name && c.sides == nil || name == p.decoded.Model ||
			slices.ContainsFunc(c.sides, func(s rules.Side) bool { return s.Model == name && s.FallbackFor == "" })
		if wanted && policy.WaitForEngine > limit {
			model, limit = name, policy.WaitForEngine
		}
	}
	return model, limit
}

// awaitEngine waits until the fleet may have changed, and reports whether the request should try again.
func (p *Plan) awaitEngine(ctx context.Context) bool {
	model, limit := p.waitsForEngine()
	left := limit - p.EngineWait
	if left <= 0 || p.request.dryRun || p.choice.owner != nil || ctx.Err() != nil {
		return false
	}
	load := p.router.loads.of(model)
	var held *atomic.Int64
	if holdings := p.request.Access.holdings(); holdings != nil {
		held = &holdings.Waiters
	}
	defer quota.Give(held, &load.waitingForEngine)
	if !quota.Take(held, &load.waitingForEngine, maxWaitingForEngine) {
		return false
	}
	began := time.Now()
	defer func() { p.EngineWait += time.Since(began) }()
	select {
	case <-ctx.Done():
		return false
	case <-p.view.superseded:
	case <-time.After(min(left, engineRecheck)):
	}
	return true
}

// prepareOrWait is prepare, again under each newer view for as long as that may bring an endpoint.
func (p *Plan) prepareOrWait(ctx context.Context, v *view) *openai.Error {
	for {
		err := p.prepare(ctx, v)
		if err == nil || err.Code != CodeNoEndpoint || ctx.Err() != nil || !p.stale() && !p.awaitEngine(ctx) {
			return err
		}
		v = p.router.view.Load()
	}
}

// expects reports whether the operator has said that a model may be without an engine for a while.
func (p *policy) expects(model string) bool {
	return p.Models[model].WaitForEngine > 0 || len(p.Models[model].Fallback) > 0
}
