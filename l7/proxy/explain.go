package proxy

import (
	"context"
	"net/http"
	"slices"
	"time"

	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// Explanation is where a request would go now, and why.
type Explanation struct {
	Route string `json:"route"`
	// Model is the one behind any alias.
	Model string `json:"model"`
	Rule  string `json:"rule,omitempty"`
	Pool  string `json:"pool"`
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
// the body decides between chat, completions and the pooling routes. An error is an
// *openai.Error: the answer that a client would get.
func (p *Proxy) Explain(ctx context.Context, path string, header http.Header, body []byte) (*Explanation, error) {
	r := &edge.Request{Body: body, Received: time.Now()}
	for name, values := range header {
		if len(values) > 0 && !http1.EqualFold([]byte(name), "content-encoding") {
			r.Header = append(r.Header, http1.Field{Name: []byte(name), Value: []byte(values[0])})
		}
	}
	if r.Path = []byte(path); path == "" {
		r.Path = []byte(openai.GuessPath(body))
	}
	x := p.begin(ctx, r)
	defer x.recycle()
	if x.route, _ = openai.Find(r.Path); x.route == nil || !x.route.Is(openai.JSON) {
		return nil, openai.Errorf(http.StatusNotFound, "route_not_found", "%.200q is not a route that takes JSON", r.Path)
	}
	if err := x.decode(); err != nil {
		return nil, err
	}
	if err := x.prepare(); err != nil {
		return nil, err
	}
	x.gather(x.starts)
	plan := x.plan
	e := &Explanation{
		Route: x.route.Name, Model: plan.name, Rule: x.record.Rule, Pool: plan.ask.Pool,
		Exact: plan.exact, Tokenized: x.record.Tokenized,
		Explanation: p.opts.Scheduler.Explain(&plan.ask), Excluded: []Exclusion{},
	}
	for _, m := range x.view.members {
		if reason := x.exclusion(m); reason != "" {
			e.Excluded = append(e.Excluded, Exclusion{m.Target.ID(), reason})
		}
	}
	return e, nil
}

func (x *exchange) exclusion(m *member) string {
	p := x.plan
	is := func(o offer) bool { return o.member == m }
	switch {
	case slices.ContainsFunc(p.candidates, is):
		return ""
	case m.Target.Closed():
		return "drained"
	case !m.Healthy:
		return "unhealthy"
	case p.owner != nil:
		return "another endpoint holds the previous response"
	case !slices.ContainsFunc(p.model.offers, is):
		return "does not serve the model"
	case x.record.Rule != "" && !slices.Contains(m.Pools, p.ask.Pool):
		return "is not in the pool"
	case m.obstacle(x.route) != noObstacle:
		return "does not serve the route"
	case !slices.ContainsFunc(p.eligible, is):
		return "its context is too short"
	case !x.starts(offer{member: m}):
		return "only does " + string(m.Role)
	}
	return "ejected: " + m.Target.Health().LastFault
}
