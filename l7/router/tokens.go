package router

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"warmpath/l7/openai"
	"warmpath/scheduler/prefix"
)

// A Tokenizer counts prompts within a budget.
type Tokenizer interface {
	// Has reports whether a tokenizer is configured for the model.
	Has(model string) bool
	// Allows reports what the model's asset declares.
	Allows(model string) (tools, thinking bool)
	// Tokenize always leaves tokens usable for routing. It fails only for a model that requires
	// its tokenizer.
	Tokenize(ctx context.Context, request TokenRequest, tokens *Tokens) error
}

// TokenRequest is a chat, a completion, or a request of the Messages or Responses API to tokenize.
type TokenRequest struct {
	Model string
	Route *openai.Route
	Body  []byte
	// TextBytes is how much of Body is prompt text.
	TextBytes int
	// SkipLocal is for engines whose ids differ from the local tokenizer's.
	SkipLocal bool
	// NoWait is set if the ids can't change where the request goes. Only its record wants their count.
	NoWait bool
	// UsesPrefix is set if KV events can place the request by the first of its ids.
	UsesPrefix bool
	// Remote, if set, is asked when no local tokenizer is usable.
	Remote *Remote
}

// Tokens is a Tokenizer's answer. Reusing one reuses the memory of IDs.
type Tokens struct {
	// IDs is an exact prefix of the prompt, and Count an estimate unless Exact.
	IDs   []uint32
	Count int
	// Local is set when the count is exact and no engine gave it.
	Exact, Local bool
	Outcome      string
	// Late is set if the Tokenizer didn't wait, and is still counting.
	Late LateCount
}

// A LateCount is the count of a prompt that went on without it.
type LateCount interface {
	// Count never waits. tokens leaves media out, and is 0 until all the text is counted.
	Count() (tokens int, outcome string)
	// Await gives the count the rest of its budget, and reports whether it needed any.
	Await() (waited bool)
}

// lateTokens is what a Decision needs to take up a LateCount.
type lateTokens struct {
	LateCount
	// estimate is what the request was routed on, and media the part of it that no tokenizer counts.
	estimate, media int
}

// CollectTokens takes up the tokenizer's count and outcome, if the request didn't wait for them.
// An engine's own count in PromptTokens stays.
func (d *Decision) CollectTokens() {
	late := d.late
	if late.LateCount == nil {
		return
	}
	tokens, outcome := late.Count()
	d.Tokenized = outcome
	if tokens > 0 && d.PromptTokens == late.estimate {
		d.PromptTokens = tokens + late.media
	}
}

// AwaitTokens is CollectTokens for a goroutine that no request waits for. It reports whether the
// count had to be waited for.
func (d *Decision) AwaitTokens() (waited bool) {
	waited = d.late.LateCount != nil && d.late.Await()
	d.CollectTokens()
	return waited
}

// prompt is what is known of a request's prompt.
type prompt struct {
	// chain is nil for a request that runs no model.
	chain *prefix.Chain
	size  openai.Size
	ids   []uint32
	// tokens is an estimate unless exact is set. local is set when our tokenizer gave it.
	tokens       int
	exact, local bool
	// counted is a tokenizer's count or estimate of the text, if it has seen any of it.
	counted int
}

func hashPrompt(route *openai.Route, decoded *openai.Request, chain *prefix.Builder, model string) prompt {
	if !route.Is(openai.JSON|openai.Multipart) || route.Is(openai.Cheap|openai.Media) {
		return prompt{tokens: 1}
	}
	size := decoded.Hash(chain, model)
	return prompt{chain: chain.Chain(), size: size, tokens: max(size.Tokens(), 1), exact: size.IDs > 0 && size.TextBytes == 0 && size.Media == 0}
}

// tokenizerName is the name under which the model's tokenizer is configured. An adapter uses its
// base model's, unless it has its own.
func (c *choice) tokenizerName(t Tokenizer) string {
	if c.model.Parent != "" && !t.Has(c.name) {
		return c.model.Parent
	}
	return c.name
}

// checkFeatures enforces what the model's asset declares.
func checkFeatures(t Tokenizer, c *choice, decoded *openai.Request) *openai.Error {
	if !decoded.Tools && !decoded.Thinking {
		return nil
	}
	tools, thinking := t.Allows(c.tokenizerName(t))
	switch {
	case decoded.Tools && !tools:
		return openai.Errorf(http.StatusBadRequest, "tools_not_allowed", "the model %.200q does not allow tools", c.name).About("tools")
	case decoded.Thinking && !thinking:
		return openai.Errorf(http.StatusBadRequest, "thinking_not_allowed", "the model %.200q does not allow thinking", c.name)
	}
	return nil
}

// countTokens replaces the prompt's estimate by its tokens, as far as the budget allows. It returns
// the tokenizer's outcome, or "" if there was none to ask.
func (p *Plan) countTokens(ctx context.Context, c *choice, prompt *prompt) (outcome string, _ *openai.Error) {
	p.late = lateTokens{}
	converted := p.Route.Is(openai.Generates) && p.Route.Is(openai.Anthropic|openai.CreatesResponse)
	if !converted && !p.Route.Is(openai.Chat|openai.Completion) {
		return "", nil
	}
	tokenizer := p.router.opts.Tokenizer
	request := TokenRequest{
		Model: c.tokenizerName(tokenizer), Route: p.Route, Body: p.request.Body, TextBytes: prompt.size.TextBytes,
		NoWait: !p.request.dryRun && !p.needsLocalTokens(c, prompt), UsesPrefix: c.model.kvEvents,
	}
	configured := tokenizer.Has(request.Model)
	request.SkipLocal = configured && !slices.ContainsFunc(c.model.offers, func(o offer) bool {
		return o.Healthy && !o.Distrusted[request.Model]
	})
	if p.decoded.ShapesPrompt && p.Route.Is(openai.Chat) {
		request.SkipLocal = request.SkipLocal || slices.ContainsFunc(c.model.offers, func(o offer) bool { return o.dialect.ShapesPrompt })
	}
	if !converted && !p.request.dryRun && p.needsExactTokens(c, prompt) {
		request.Remote = p.remote(c)
	}
	if tokenizer.Tokenize(ctx, request, &p.tokens) != nil {
		// The cause names files, and is for the operator.
		return "", openai.RetryLater("tokenizer_unavailable", "this model requires its tokenizer, which is not usable at the moment")
	}
	if !configured && request.Remote == nil {
		return "", nil
	}
	prompt.adopt(&p.tokens)
	if converted {
		prompt.doubtConversion(c.model.offers)
	}
	p.late = lateTokens{p.tokens.Late, prompt.tokens, prompt.mediaTokens()}
	return p.tokens.Outcome, nil
}

func (p *prompt) mediaTokens() int { return openai.Size{Media: p.size.Media}.Tokens() }

func (p *prompt) adopt(tokens *Tokens) {
	// The tokenizer's estimate is the better one, since it knows how dense this model's tokens are.
	if tokens.Late != nil && p.size.TextBytes > 0 && p.size.IDs == 0 {
		p.tokens = max(tokens.Count, 1) + p.mediaTokens()
	}
	if len(tokens.IDs) > 0 || tokens.Exact {
		p.ids, p.counted = tokens.IDs, tokens.Count
		p.tokens = tokens.Count + p.mediaTokens()
	}
	// Only the engine knows how many tokens an image becomes. A local count is exact only if there is none.
	if tokens.Local || tokens.Exact && p.size.Media == 0 {
		p.tokens, p.exact, p.local = tokens.Count, true, tokens.Local
	}
}

// doubtConversion takes the tokens of a Messages or Responses request for an estimate if some engine
// makes another chat of it than vLLM does. The ids go too if that engine's events would contradict them.
func (p *prompt) doubtConversion(offers []offer) {
	for _, o := range offers {
		if o.dialect.ConvertsAsWeDo {
			continue
		}
		p.exact, p.local = false, false
		if o.KVEvents {
			p.ids = nil
		}
	}
}

// needsLocalTokens reports whether the ids could change the decision: for a rule, for KV events, or
// because some context may be too short. Unlike an engine's count, they are also worth a refusal.
func (p *Plan) needsLocalTokens(c *choice, prompt *prompt) bool {
	return p.needsExactTokens(c, prompt) || c.model.shortestContext < prompt.mostTokens()+p.decoded.MaxOutputTokens
}

// needsExactTokens reports whether an estimate could send the request to a worse place, which
// is when it is worth asking an engine.
func (p *Plan) needsExactTokens(c *choice, prompt *prompt) bool {
	most := min(prompt.mostTokens()+p.decoded.MaxOutputTokens, c.model.ContextTokens)
	return p.view.Rules.CountsTokens(c.name) || c.model.kvEvents || c.model.shortestContext < most
}

// Remote asks an engine's /tokenize. It may outlive its request.
type Remote struct {
	caller Caller
	member *member
	call   Call
	// model, if set, replaces an alias.
	model string
}

// remote chooses the healthiest endpoint, and then the least loaded. It is nil if there is none.
func (p *Plan) remote(c *choice) *Remote {
	var best *member
	for _, o := range c.model.offers {
		status := o.status()
		if !status.Usable() || o.dialect.NoTokenize || o.Mounted != nil && !o.Mounted["/tokenize"] {
			continue
		}
		if best == nil || status < best.status() || status == best.status() && o.Target.Inflight() < best.Target.Inflight() {
			best = o.member
		}
	}
	if best == nil {
		return nil
	}
	r := &Remote{caller: p.router.opts.Caller, member: best, call: p.call(http.MethodPost, "/tokenize")}
	if c.name != p.decoded.Model {
		r.model = c.name
	}
	return r
}

// Tokenize sends a body to the engine, and returns its answer.
func (r *Remote) Tokenize(ctx context.Context, body []byte) ([]byte, error) {
	call := r.call
	call.Body = body
	if r.model != "" {
		call.Body = openai.Rewrite(body, openai.Edit{Key: "model", Value: openai.Quote(r.model)})
	}
	status, answer, err := r.caller.Call(ctx, &r.member.Member, call)
	if err == nil && status != http.StatusOK {
		err = fmt.Errorf("/tokenize answered %d", status)
	}
	return answer, err
}
