package daemon

import (
	"context"

	"warmpath/l7/router"
	"warmpath/tokenpool"
)

// tokenizer is the pool as the router sees it, which keeps cgo out of the router.
type tokenizer struct{ *tokenpool.Pool }

func (t tokenizer) Tokenize(ctx context.Context, r router.TokenRequest, tokens *router.Tokens) error {
	request := tokenpool.Request{Model: r.Model, Kind: tokenpool.Chat, Body: r.Body, TextBytes: r.TextBytes, SkipLocal: r.SkipLocal}
	if r.Completion {
		request.Kind = tokenpool.Completion
	}
	if r.Remote != nil {
		request.Remote = r.Remote
	}
	result := tokenpool.Result{IDs: tokens.IDs}
	err := t.Pool.Tokenize(ctx, request, &result)
	*tokens = router.Tokens{
		IDs: result.IDs, Count: result.Count, Exact: result.Exact, Local: result.Outcome == tokenpool.OutcomeExact, Outcome: result.Outcome.String(),
	}
	return err
}
