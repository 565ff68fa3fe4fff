package daemon

import (
	"context"

	"warmpath/l7/openai"
	"warmpath/l7/router"
	"warmpath/tokenpool"
)

// tokenizer is the pool as the router sees it, which keeps cgo out of the router.
type tokenizer struct{ *tokenpool.Pool }

func (t tokenizer) Tokenize(ctx context.Context, r router.TokenRequest, tokens *router.Tokens) error {
	request := tokenpool.Request{
		Model: r.Model, Kind: tokenKind(r.Route), Body: r.Body, TextBytes: r.TextBytes,
		SkipLocal: r.SkipLocal, NoWait: r.NoWait, UsesPrefix: r.UsesPrefix,
	}
	if r.Remote != nil {
		request.Remote = r.Remote
	}
	result := tokenpool.Result{IDs: tokens.IDs}
	err := t.Pool.Tokenize(ctx, request, &result)
	*tokens = router.Tokens{
		IDs: result.IDs, Count: result.Count, Exact: result.Exact, Local: result.Outcome == tokenpool.OutcomeExact, Outcome: result.Outcome.String(),
	}
	if result.Late != nil {
		tokens.Late = result.Late
	}
	return err
}

// tokenKind tells how the tokenizer reads a body that is sent to the route.
func tokenKind(route *openai.Route) tokenpool.Kind {
	switch {
	case route.Is(openai.Completion):
		return tokenpool.Completion
	case route.Is(openai.Anthropic):
		return tokenpool.Messages
	case route.Is(openai.CreatesResponse):
		return tokenpool.Responses
	}
	return tokenpool.Chat
}
