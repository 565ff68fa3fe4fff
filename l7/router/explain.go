package router

import (
	"context"
	"net/http"
	"slices"
	"time"

	"warmpath/guards/health"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// Explanation is where a request would go now, and why.
type Explanation struct {
	Route string `json:"route"`
	// Model is the one behind any alias.
	Model string `json:"model"`
	// FallbackFor is set if Model would serve in place of that one.
	FallbackFor string `json:"fallback_for,omitempty"`
	Rule        string `json:"rule,omitempty"`
	Pool        string `json:"pool"`
	// Exact is false when the prompt's tokens are an estimate. Tokenized is the tokenizer's outcome.
	Exact     bool   `json:"exact"`
	Tokenized string `json:"tokenized,omitempty"`
	scheduler.Explanation
	// Excluded lists the endpoints that are not candidates.
	Excluded []Exclusion `json:"excluded"`
}

// Exclusion is why one endpoint is not a candidate.
type Exclusion struct {
	Endpoint string `json:"endpoint"`
	Reason   string `json:"reason"`
}

// Explain routes a JSON request for path without reserving or sending anything. Without a path,
// the body decides between chat, Messages, Responses, completions and the pooling routes. An error is an
// *openai.Error: the answer that a client would get.
func (r *Router) Explain(ctx context.Context, path string, header http.Header, body []byte) (*Explanation, error) {
	return r.ExplainFor(ctx, nil, path, header, body)
}

// ExplainFor is Explain for a request that a gateway would send, unless that is nil.
func (r *Router) ExplainFor(ctx context.Context, g *Gateway, path string, header http.Header, body []byte) (*Explanation, error) {
	head := &http1.Request{Path: []byte(path)}
	if path == "" {
		head.Path = []byte(openai.GuessPath(body))
	}
	for name, values := range header {
		if len(values) > 0 {
			head.Header = append(head.Header, http1.Field{Name: []byte(name), Value: []byte(values[0])})
		}
	}
	route, _ := openai.Find(head.Path)
	if route != nil {
		route = route.ForContent([]byte("application/json"))
	}
	if route == nil || !route.Is(openai.JSON) {
		return nil, openai.Errorf(http.StatusNotFound, "route_not_found", "%.200q is not a route that takes JSON", head.Path)
	}
	access := Access{Route: route, view: r.view.Load()}
	if err := access.assumeKey(head); err != nil {
		return nil, err
	}
	var p Plan
	request := Request{Access: access, Head: head, Body: body, Received: time.Now(), Gateway: g, dryRun: true}
	if err := r.Plan(ctx, &request, &p); err != nil {
		return nil, err
	}

	// What the scheduler would pass over for its health is shown with the other exclusions.
	p.gather(RoleBoth)
	p.candidates.prefer(func(o offer) bool { return o.status() == health.Ready }, failing)
	p.candidates.require(func(o offer) bool { return o.status().Usable() }, stalled)
	reasons := map[*member]string{}
	for _, excluded := range p.candidates.excluded {
		reasons[excluded.member] = excluded.explain()
	}
	p.ask.Candidates = nil
	for _, o := range p.candidates.offers {
		reasons[o.member], p.ask.Candidates = "", append(p.ask.Candidates, o.Target.Endpoint)
	}
	e := &Explanation{
		Route: p.Route.Name, Model: p.choice.name, Rule: p.Rule, Pool: p.ask.Pool, Exact: p.prompt.exact, Tokenized: p.Tokenized,
		Explanation: r.opts.Scheduler.Explain(&p.ask), Excluded: []Exclusion{}, FallbackFor: p.choice.fallbackFor(),
	}
	for _, m := range p.view.members {
		reason, offered := reasons[m]
		switch {
		case !offered && m.status() >= health.Down:
			reason = exclusion{m, unhealthy(m.status())}.explain()
		case !offered:
			reason = "does not serve the model"
		case reason == "":
			continue
		}
		e.Excluded = append(e.Excluded, Exclusion{m.Target.ID(), reason})
	}
	return e, nil
}

// assumeKey takes the key that the head has, if any, or the first of the tenant that X-Warmpath-Tenant names.
func (a *Access) assumeKey(head *http1.Request) *openai.Error {
	v := a.view
	a.Key = v.findKey(head.Header)
	if name := string(head.Header.Get("x-warmpath-tenant")); name != "" {
		i := slices.IndexFunc(v.APIKeys, func(key APIKey) bool { return key.Tenant == name })
		if i < 0 {
			return openai.Errorf(http.StatusUnauthorized, "invalid_api_key", "no key has the tenant %.200q", name)
		}
		a.Key = &v.APIKeys[i]
	}
	if a.Key != nil {
		a.tenant = v.tenants[a.Key.Tenant]
	}
	return nil
}
