package proxy

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"warmpath/l7/openai"
	"warmpath/tokenpool"
)

// tokenizerName is the name under which the model's tokenizer is configured. An adapter uses
// its base model's, unless it has its own.
func (x *exchange) tokenizerName() string {
	p := x.plan
	if p.model.Parent != "" && !x.proxy.opts.Tokens.Has(p.name) {
		return p.model.Parent
	}
	return p.name
}

// countTokens replaces the estimate of the prompt by its tokens, as far as the budget allows.
func (x *exchange) countTokens() *openai.Error {
	p, tokens := x.plan, x.proxy.opts.Tokens
	defer func() { x.record.PromptTokens = p.ask.PromptTokens }()
	p.exact = p.size.IDs > 0 && p.size.TextBytes == 0 && p.size.Media == 0
	if tokens == nil || !x.route.Is(openai.Chat|openai.Completion) {
		return nil
	}
	request := tokenpool.Request{Model: x.tokenizerName(), Kind: tokenpool.Chat, Body: p.body, TextBytes: p.size.TextBytes}
	if x.route.Is(openai.Completion) {
		request.Kind = tokenpool.Completion
	}
	configured := tokens.Has(request.Model)
	request.SkipLocal = configured && !slices.ContainsFunc(p.model.offers, func(o offer) bool {
		return o.Healthy && !o.Distrusted[request.Model]
	})
	// Explain has no client, and sends nothing to an engine.
	if x.client != nil && x.needsExactTokens() {
		request.Remote = x.remoteTokenizer()
	}
	if tokens.Tokenize(x.ctx, request, &p.tokens) != nil {
		// The cause names files, and is for the operator.
		return errRetryLater("tokenizer_unavailable", "this model requires its tokenizer, which is not usable at the moment")
	}
	if !configured && request.Remote == nil {
		return nil
	}
	x.record.Tokenize = x.elapsed() - x.record.Decode
	x.record.Tokenized = p.tokens.Outcome.String()
	p.ask.TokenIDs = p.tokens.IDs
	// Only the engine knows how many tokens an image becomes.
	if p.tokens.Exact && p.size.Media == 0 {
		p.ask.PromptTokens, p.exact, p.local = p.tokens.Count, true, p.tokens.Outcome == tokenpool.OutcomeExact
	} else if len(p.tokens.IDs) > 0 {
		p.ask.PromptTokens = p.tokens.Count + openai.Size{Media: p.size.Media}.Tokens()
	}
	return nil
}

// needsExactTokens reports whether an estimate could send the request to a worse place, which
// is when it is worth asking an engine.
func (x *exchange) needsExactTokens() bool {
	p := x.plan
	if x.view.Rules.CountsTokens(p.name) {
		return true
	}
	most := p.mostTokens()
	return slices.ContainsFunc(p.model.offers, func(o offer) bool {
		return o.KVEvents || o.contextTokens != 0 && o.contextTokens < min(most, p.model.ContextTokens)
	})
}

// remote asks an engine's /tokenize. It may outlive its request.
type remote struct {
	caller
	member *member
	// model, if set, replaces an alias.
	model string
}

func (x *exchange) remoteTokenizer() tokenpool.Remote {
	p := x.plan
	var least *member
	for _, o := range p.model.offers {
		if o.usable() && (o.Mounted == nil || o.Mounted["/tokenize"]) &&
			(least == nil || o.Target.Inflight() < least.Target.Inflight()) {
			least = o.member
		}
	}
	if least == nil {
		return nil
	}
	r := &remote{caller: x.caller(), member: least}
	if p.name != p.decoded.Model {
		r.model = p.name
	}
	return r
}

func (r *remote) Tokenize(ctx context.Context, body []byte) ([]byte, error) {
	if r.model != "" {
		body = openai.Rewrite(body, openai.Edit{Key: "model", Value: openai.Quote(r.model)})
	}
	status, answer, err := r.call(ctx, r.member, http.MethodPost, "/tokenize", body)
	if err == nil && status != http.StatusOK {
		err = fmt.Errorf("/tokenize answered %d", status)
	}
	return answer, err
}
