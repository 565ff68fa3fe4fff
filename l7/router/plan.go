package router

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"warmpath/guards/admission"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
)

// maxTenantBytes bounds what a header can make the queue and the log hold.
const maxTenantBytes = 128

// Request is an authorized request. What it points to must stay as it is until Plan.Reset.
type Request struct {
	Access Access
	// Admission is nil for a request that counts against no tenant's limits.
	Admission *Admission
	Head      *http1.Request
	// Body has no transfer or content coding.
	Body []byte
	// Received is when its last byte arrived.
	Received time.Time
	// Gateway is nil unless a gateway will send the request.
	Gateway *Gateway
	// Spans is nil unless the request is traced.
	Spans Spans

	// dryRun is set by Explain, which sends nothing to an engine.
	dryRun bool
}

// Decision is what the router has settled for a request so far. It points into no body.
type Decision struct {
	// Route is the one that the request really asks for, which for /invocations depends on its body.
	Route *openai.Route
	// Model is the one behind any alias. It is empty unless an engine lists it.
	Model, Tenant, Rule string
	Streamed            bool
	// AskedModel and Conversation are the client's own words, cut short.
	AskedModel, Conversation string
	// Tokenized is the tokenizer's outcome, or empty if it wasn't asked.
	Tokenized    string
	PromptTokens int
	late         lateTokens
	// Sample is nil unless Settings.Trace is on and the request has a prompt.
	Sample *prefix.Sample

	Attempts int
	Placement
	// Decode, Tokenize and Queue are the time that each stage took.
	Decode, Tokenize, Queue time.Duration
	// EngineWait is the time for which its model had no engine.
	EngineWait time.Duration
}

// Placement is where an attempt went, and why.
type Placement struct {
	// Endpoint answers the client. PrefillEndpoint is set for a split.
	Endpoint, PrefillEndpoint string
	Pool, Affinity            string
	Reason                    PlacementReason
	// PredictedTokens were believed cached there, and BestTokens on the warmest candidate. That is
	// BestEndpoint, if it is another.
	PredictedTokens, BestTokens int
	BestEndpoint                string
	// FallbackFor is the model that had no endpoint, if Fallback serves in its place.
	Fallback, FallbackFor string
}

// A Plan is all that it takes to place and send one request, for as long as it may be sent again.
// One goroutine uses it.
type Plan struct {
	planned
	// The rest is memory that outlasts a request.
	decoded openai.Request
	chain   prefix.Builder
	tokens  Tokens
}

type planned struct {
	Decision
	// Body and Query are what the attempt is to send.
	Body, Query []byte

	router  *Router
	request Request
	named   conversationName
	// edits are those that isolation needs.
	edits []openai.Edit

	// prepare settles these under one view.
	view   *view
	choice choice
	prompt prompt
	// commonBody has the edits that every engine gets.
	commonBody []byte
	hasClass   bool
	ask        scheduler.Request
	// eligible could serve the request if they are up, and candidates can take this attempt.
	eligible, candidates selection

	history attempts
	// load is nil for a model that no engine lists.
	load *modelLoad
}

// Plan fills p, which must be new or Reset. After an error its Decision tells how far it got.
func (r *Router) Plan(ctx context.Context, request *Request, p *Plan) *openai.Error {
	p.router, p.request, p.Route = r, *request, request.Access.Route
	if err := p.checkLimits(ctx); err != nil {
		return err
	}
	if err := p.decode(); err != nil {
		return err
	}
	if err := p.isolate(); err != nil {
		return err
	}
	p.named, p.Conversation = p.nameConversation()
	if !request.dryRun {
		r.retries.earn(&request.Access.view.Retries)
	}
	err := p.prepareOrWait(ctx, request.Access.view)
	if request.Spans != nil && p.EngineWait > 0 {
		request.Spans.Queued(time.Now().Add(-p.EngineWait), err)
	}
	p.AskedModel = p.askedModel()
	if err != nil {
		return err
	}
	return p.admit(ctx)
}

// Reset drops every reference to the request and the fleet, and keeps the plan's memory.
func (p *Plan) Reset() {
	p.decoded.Reset()
	p.planned = planned{
		ask:      scheduler.Request{Candidates: emptied(p.ask.Candidates)},
		eligible: p.eligible.emptied(), candidates: p.candidates.emptied(),
	}
}

// emptied keeps a slice's memory, but nothing that it pointed to.
func emptied[S ~[]T, T any](s S) S {
	clear(s[:cap(s)])
	return s[:0]
}

// Batch is the number of prompts, if the body gives a list of them.
func (p *Plan) Batch() int { return p.decoded.Batch }

// stale reports whether the settings or the fleet have changed since the plan was prepared.
func (p *Plan) stale() bool { return p.view != p.router.view.Load() }

func (p *Plan) decode() *openai.Error {
	head, body := p.request.Head, p.request.Body
	if p.Route.Is(openai.Media) {
		p.Route = p.Route.ForContent(head.Header.Get("content-type"))
	}
	switch {
	case p.Route.Is(openai.JSON):
		if err := p.decoded.Decode(body); err != nil {
			return openai.Errorf(http.StatusBadRequest, "invalid_json", "%v", err)
		}
		p.Route = p.Route.Judge(&p.decoded)
		p.decoded.InputIsMessage = p.Route.Is(openai.CreatesResponse | openai.ReadsResponse)
	case p.Route.Is(openai.Multipart):
		if err := p.decoded.DecodeForm(body, string(head.Header.Get("content-type"))); err != nil {
			return openai.Errorf(http.StatusBadRequest, "invalid_form", "%v", err)
		}
	case p.Route.Is(openai.Extra) && len(body) > 0:
		// Nothing is known of these bodies, but one that names a model should reach that model.
		if p.decoded.Decode(body) != nil && p.decoded.DecodeForm(body, string(head.Header.Get("content-type"))) != nil {
			p.decoded.Reset()
		}
	default:
		query := parseQuery(head.Query)
		p.decoded.Model, p.decoded.Stream = query.Get("model"), query.Get("stream") == "true"
	}
	p.Streamed = p.decoded.Stream
	return nil
}

func parseQuery(query []byte) url.Values {
	values, _ := url.ParseQuery(strings.TrimPrefix(string(query), "?"))
	return values
}

// prepare settles, under one view, all that stays the same from one attempt to the next.
func (p *Plan) prepare(ctx context.Context, v *view) *openai.Error {
	began := time.Since(p.request.Received)
	p.view, p.Rule = v, ""
	owner, err := p.findOwner(ctx)
	if err != nil {
		return err
	}
	if p.choice, err = p.chooseModel(owner); err != nil {
		return err
	}
	named := p.choice.name
	p.followAdapterPath(&p.choice)
	if err := p.confine(&p.choice, named); err != nil {
		return err
	}
	p.Model, p.load = p.choice.model.ID, nil
	if base := p.choice.model.weights(); base != "" {
		p.load = p.router.loads.of(base)
	}
	if err := checkFeatures(p.router.opts.Tokenizer, &p.choice, &p.decoded); err != nil {
		return err
	}

	p.prompt = hashPrompt(p.Route, &p.decoded, &p.chain, p.choice.name)
	if v.Trace {
		p.Sample = p.prompt.chain.Sample()
	}
	p.ask = p.describe(&p.choice, &p.prompt)
	p.Tenant, p.PromptTokens = p.ask.Tenant, p.prompt.tokens
	hashed := time.Since(p.request.Received)
	if p.Decode == 0 {
		began = p.EngineWait
	}
	p.Decode += hashed - began
	if p.Tokenized, err = p.countTokens(ctx, &p.choice, &p.prompt); err != nil {
		return err
	}
	if p.Tokenized != "" {
		p.Tokenize += time.Since(p.request.Received) - hashed
		if spans := p.request.Spans; spans != nil {
			spans.Tokenized(p.request.Received.Add(hashed), p.Tokenized, p.prompt.tokens)
		}
	}
	p.PromptTokens, p.ask.PromptTokens, p.ask.TokenIDs = p.prompt.tokens, p.prompt.tokens, p.prompt.ids

	if p.ask.Pool, err = p.narrow(&p.choice, &p.prompt); err != nil {
		return err
	}
	p.commonBody, p.Query, err = rewrite(&p.request, p.Route, &p.decoded, p.choice.name, p.edits)
	p.Body = p.commonBody
	return err
}

// describe tells the scheduler what it is to place.
func (p *Plan) describe(c *choice, prompt *prompt) scheduler.Request {
	ask := scheduler.Request{
		Chain: prompt.chain, MaxOutputTokens: p.decoded.MaxOutputTokens, Streamed: p.decoded.Stream,
		Model: c.model.weights(), CacheSalt: strings.Clone(p.decoded.CacheSalt), SessionKey: string(p.header(p.view.SessionHeader)),
		Conversation: p.named.hash, SharedName: p.named.shared,
		// Nothing is known of an extra route, and a WebSocket is a session with a model.
		Unlimited:  p.Route.Is(openai.Cheap) && !p.Route.Is(openai.Extra|openai.WebSocket),
		HasMedia:   prompt.size.Media > 0,
		Candidates: p.ask.Candidates,
	}
	if !p.Route.Is(openai.Generates | openai.WebSocket) {
		ask.MaxOutputTokens = 1
	}
	if p.Route.Is(openai.Media) {
		// The first byte of sound is not the end of a prefill, and must not teach its rate.
		ask.ByLoad, ask.Streamed = true, false
	}
	if c.model.Parent != "" {
		ask.Adapter = c.name
	}
	var class string
	if key := p.request.Access.Key; key != nil {
		ask.Tenant, class = key.Tenant, key.Priority
	}
	if g := p.request.Gateway; g != nil {
		class = cmp.Or(class, g.Priority)
		ask.Streamed = ask.Streamed && !g.HidesBody
	}
	if ask.Tenant == "" {
		ask.Tenant = p.claimedTenant()
	}
	if class == "" {
		class = strings.ToLower(string(p.header(p.view.PriorityHeader)))
	}
	// A class that doesn't exist is the normal one.
	ask.Priority, _ = admission.ParsePriority(class)
	p.hasClass = class != ""
	return ask
}

// header reads a header that the operator may have named.
func (p *Plan) header(name string) []byte {
	if name == "" {
		return nil
	}
	return p.request.Head.Header.Get(name)
}

// call describes a request of our own, made for this client's sake.
func (p *Plan) call(method, path string) Call {
	return p.request.Access.call(p.request.Head, method, path)
}

func (a *Access) call(head *http1.Request, method, path string) Call {
	call := Call{Method: method, Path: path, Timeouts: &a.view.Timeouts}
	if a.Key == nil {
		call.Authorization = string(head.Header.Get("authorization"))
	}
	return call
}

// rewrite makes the edits that a request gets wherever it goes: the listed name of its
// model, the removal of transfer parameters, and any others of a JSON body.
func rewrite(r *Request, route *openai.Route, decoded *openai.Request, model string, edits []openai.Edit) (body, query []byte, _ *openai.Error) {
	body, query = r.Body, r.Head.Query
	named := decoded.Model != "" || decoded.IsJSON && r.Gateway != nil && r.Gateway.Model != ""
	renamed := named && model != decoded.Model
	switch {
	case !renamed && !decoded.Transfers && edits == nil:
	case !renamed:
		body = openai.Rewrite(body, edits...)
	case decoded.Form:
		form, err := openai.RewriteForm(body, string(r.Head.Header.Get("content-type")), model)
		if err != nil {
			return nil, nil, openai.Errorf(http.StatusBadRequest, "invalid_form", "%v", err)
		}
		body = form
	case route.Is(openai.JSON|openai.Extra) && len(body) > 0:
		body = openai.Rewrite(body, append(slices.Clip(edits), openai.Edit{Key: "model", Value: openai.Quote(model)})...)
	default:
		values := parseQuery(query)
		values.Set("model", model)
		query = []byte("?" + values.Encode())
	}
	return body, query, nil
}
