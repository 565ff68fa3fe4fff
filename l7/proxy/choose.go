package proxy

import (
	"net/http"
	"net/url"
	"slices"
	"strings"

	"warmpath/guards/admission"
	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
	"warmpath/tokenpool"
)

// maxTenantBytes bounds what a header can make the queue and the log hold.
const maxTenantBytes = 128

// plan is what it takes to place and send a request. It is pooled apart from the exchange, so
// that a long stream doesn't hold it.
type plan struct {
	decoded openai.Request
	// body and query are what the engine is sent.
	body, query []byte
	inflated    bool

	// model is the one asked for, after aliases, and name what the engine is to be told.
	model *model
	name  string
	// owner is the member that holds the response which the request names.
	owner *member

	chain  prefix.Builder
	size   openai.Size
	tokens tokenpool.Result
	// exact is set when ask.PromptTokens is no estimate, and local when our tokenizer gave it.
	exact, local bool
	ask          scheduler.Request

	// eligible could serve the request, and candidates can take this attempt.
	eligible, candidates []offer
	failed               []*Target
	sent                 int
}

func (p *plan) reset() {
	p.decoded.Reset()
	p.body, p.query, p.inflated = nil, nil, false
	p.model, p.name, p.owner = nil, "", nil
	p.exact, p.local, p.sent = false, false, 0
	p.ask = scheduler.Request{Candidates: emptied(p.ask.Candidates)}
	p.eligible, p.candidates, p.failed = emptied(p.eligible), emptied(p.candidates), emptied(p.failed)
}

// restart forgets what was settled under another view. The body stays decoded, and failures count on.
func (p *plan) restart(r *edge.Request) {
	p.body, p.query = r.Body, r.Query
	p.model, p.name, p.owner = nil, "", nil
	p.exact, p.local, p.eligible = false, false, p.eligible[:0]
	p.ask = scheduler.Request{Candidates: p.ask.Candidates, Waited: p.ask.Waited}
}

// emptied keeps a slice's memory, but nothing that it pointed to.
func emptied[T any](s []T) []T {
	clear(s[:cap(s)])
	return s[:0]
}

func (x *exchange) decode() *openai.Error {
	x.plan = x.proxy.plans.Get().(*plan)
	r, p := x.request, x.plan
	switch coding := r.Header.Get("content-encoding"); {
	case len(coding) == 0 || http1.EqualFold(coding, "identity"):
	case http1.EqualFold(coding, "gzip") || http1.EqualFold(coding, "x-gzip"):
		// The engines don't inflate requests, so they get what we read.
		if err := x.client.Inflate(); err != nil {
			return errUnreadable(err)
		}
		p.inflated = true
	default:
		return openai.Errorf(http.StatusUnsupportedMediaType, "unsupported_encoding", "Content-Encoding %.40q is not supported: use gzip or none", coding)
	}
	switch {
	case x.route.Is(openai.JSON):
		if err := p.decoded.Decode(r.Body); err != nil {
			return openai.Errorf(http.StatusBadRequest, "invalid_json", "%v", err)
		}
		x.route = x.route.Judge(&p.decoded)
	case x.route.Is(openai.Multipart):
		if err := p.decoded.DecodeForm(r.Body, string(r.Header.Get("content-type"))); err != nil {
			return openai.Errorf(http.StatusBadRequest, "invalid_form", "%v", err)
		}
	case x.route.Is(openai.Extra) && len(r.Body) > 0:
		// Nothing is known of these bodies, but one that names a model should reach that model.
		if p.decoded.Decode(r.Body) != nil {
			p.decoded.Reset()
		}
	default:
		query, _ := url.ParseQuery(strings.TrimPrefix(string(r.Query), "?"))
		p.decoded.Model, p.decoded.Stream = query.Get("model"), query.Get("stream") == "true"
	}
	x.record.Streamed = p.decoded.Stream
	return nil
}

func (x *exchange) chooseModel() *openai.Error {
	v, p := x.view, x.plan
	if err := x.findOwner(); err != nil {
		return err
	}
	p.name = p.decoded.Model
	if alias := v.Aliases[p.name]; len(alias) == 1 {
		p.name = alias[0].Model
	} else if len(alias) > 1 {
		p.name = alias.Choose(x.conversation(), func(name string) bool {
			return v.serves(name) && (p.owner == nil || p.owner.lists(name))
		})
	}
	if p.name == "" {
		return x.assumeModel()
	}
	// The name must not go on pointing into the body.
	if p.model = v.models[p.name]; p.model != nil {
		p.name, x.record.Model = p.model.ID, p.model.ID
		return nil
	}
	if p.model = v.unnamed; p.model != nil {
		p.name = strings.Clone(p.name)
		return nil
	}
	// Until some engine has answered, nothing is known of which models exist.
	if !slices.ContainsFunc(v.members, func(m *member) bool { return m.Healthy }) {
		return errNoEndpoint(v.everyone)
	}
	return v.errUnknownModel(p.name)
}

func (m *member) lists(name string) bool {
	return slices.ContainsFunc(m.Models, func(listed Model) bool { return listed.ID == name })
}

// conversation identifies the conversation for a canary.
func (x *exchange) conversation() uint64 {
	p := x.plan
	session := x.header(x.view.SessionHeader)
	if len(session) == 0 {
		return p.decoded.Conversation(&p.chain)
	}
	p.chain.Reset()
	_, _ = p.chain.Write(session)
	return p.chain.Chain().Sum()
}

// assumeModel is for a request that names no model, as the engines' native routes needn't.
func (x *exchange) assumeModel() *openai.Error {
	v, p := x.view, x.plan
	p.model = &model{offers: v.everyone}
	if p.owner != nil || !x.route.Is(openai.JSON|openai.Multipart) {
		return nil
	}
	for _, m := range v.members {
		switch {
		case m.base == "" || m.obstacle(x.route) != noObstacle:
		case p.name == "":
			p.name = m.base
		case !m.lists(p.name):
			return openai.Errorf(http.StatusBadRequest, "model_required",
				"several models are served here, so the request must name one of: %s", v.available()).About("model")
		}
	}
	if p.name != "" {
		p.model, x.record.Model = v.models[p.name], p.name
	}
	return nil
}

// checkFeatures enforces what the model's asset declares.
func (x *exchange) checkFeatures() *openai.Error {
	p := x.plan
	if x.proxy.opts.Tokens == nil || !p.decoded.Tools && !p.decoded.Thinking {
		return nil
	}
	switch tools, thinking := x.proxy.opts.Tokens.Allows(x.tokenizerName()); {
	case p.decoded.Tools && !tools:
		return openai.Errorf(http.StatusBadRequest, "tools_not_allowed", "the model %.200q does not allow tools", p.name).About("tools")
	case p.decoded.Thinking && !thinking:
		return openai.Errorf(http.StatusBadRequest, "thinking_not_allowed", "the model %.200q does not allow thinking", p.name)
	}
	return nil
}

// describe hashes the prompt, and tells the scheduler what it is to place.
func (x *exchange) describe() {
	p, ask := x.plan, &x.plan.ask
	if x.route.Is(openai.JSON|openai.Multipart) && !x.route.Is(openai.Cheap) {
		p.size = p.decoded.Hash(&p.chain, p.name)
		ask.Chain = p.chain.Chain()
	} else {
		p.size = openai.Size{}
	}
	ask.PromptTokens = max(p.size.Tokens(), 1)
	ask.MaxOutputTokens, ask.Streamed = p.decoded.MaxOutputTokens, p.decoded.Stream
	if !x.route.Is(openai.Generates | openai.WebSocket) {
		ask.MaxOutputTokens = 1
	}
	ask.Model, ask.CacheSalt = p.model.weights(), strings.Clone(p.decoded.CacheSalt)
	if p.model.Parent != "" {
		ask.Adapter = p.model.ID
	}
	ask.SessionKey = string(x.header(x.view.SessionHeader))

	var class string
	if x.key != nil {
		ask.Tenant, class = x.key.Tenant, x.key.Priority
	}
	if ask.Tenant == "" {
		tenant := x.header(x.view.TenantHeader)
		ask.Tenant = string(tenant[:min(len(tenant), maxTenantBytes)])
	}
	if class == "" {
		class = strings.ToLower(string(x.header(x.view.PriorityHeader)))
	}
	// A class that doesn't exist is the normal one.
	ask.Priority, _ = admission.ParsePriority(class)
	x.record.Tenant = ask.Tenant
	x.record.Decode = x.elapsed()
}

// header reads a header that the operator may have named.
func (x *exchange) header(name string) []byte {
	if name == "" {
		return nil
	}
	return x.request.Header.Get(name)
}

// rewrite makes the only edits that a request ever gets outside a split: the model behind an
// alias, and the removal of transfer parameters.
func (x *exchange) rewrite() *openai.Error {
	p := x.plan
	renamed := p.decoded.Model != "" && p.name != p.decoded.Model
	switch {
	case !renamed && !p.decoded.Transfers:
	case !renamed:
		p.body = openai.Rewrite(p.body)
	case x.route.Is(openai.Multipart):
		body, err := openai.RewriteForm(p.body, string(x.request.Header.Get("content-type")), p.name)
		if err != nil {
			return openai.Errorf(http.StatusBadRequest, "invalid_form", "%v", err)
		}
		p.body = body
	case x.route.Is(openai.JSON|openai.Extra) && len(p.body) > 0:
		p.body = openai.Rewrite(p.body, openai.Edit{Key: "model", Value: openai.Quote(p.name)})
	default:
		query, _ := url.ParseQuery(strings.TrimPrefix(string(p.query), "?"))
		query.Set("model", p.name)
		p.query = []byte("?" + query.Encode())
	}
	return nil
}
