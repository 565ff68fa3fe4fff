package proxy

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/guards/polltest"
	"warmpath/l7/edge"
	"warmpath/l7/router"
)

// lateTokenizer estimates 90 tokens, and has counted 100 once it is told so.
type lateTokenizer struct {
	noTokenizer
	counted atomic.Bool
}

func (*lateTokenizer) Has(string) bool { return true }
func (*lateTokenizer) Await() bool     { return false }

func (l *lateTokenizer) Tokenize(_ context.Context, _ router.TokenRequest, tokens *router.Tokens) error {
	*tokens = router.Tokens{Count: 90, Outcome: "pending", Late: l}
	return nil
}

func (l *lateTokenizer) Count() (int, string) {
	if l.counted.Load() {
		return 100, "exact"
	}
	return 0, "pending"
}

func TestRecentRequestsShowACountThatCameAfterTheAnswer(t *testing.T) {
	tokenizer := new(lateTokenizer)
	r := newRigWith(t, 1, edge.Options{}, tokenizer)
	r.engines[0].Inject(engine.Fault{Status: http.StatusOK, Body: "{}"}) // with no usage
	if status, _, err := r.chat(t.Context(), false); status != http.StatusOK || err != nil {
		t.Fatal(status, err)
	}
	polltest.Eventually(t, "the request has ended", func() bool { return len(r.recorder.Recent()) == 1 })
	before := r.recorder.Recent()[0]
	tokenizer.counted.Store(true)
	after := r.recorder.Recent()[0]
	if before.PromptTokens != 90 || after.PromptTokens != 100 || after.Tokenized != "exact" {
		t.Errorf("%d tokens, and then %d (%s)", before.PromptTokens, after.PromptTokens, after.Tokenized)
	}
}
