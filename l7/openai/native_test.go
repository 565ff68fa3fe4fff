package openai

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestNativeUsageInAnySplit(t *testing.T) {
	logprobs := strings.Repeat(`[-0.5,7,"}"],`, 60)
	for _, c := range []struct{ path, body, want string }{
		{"/generate", `{"text":"a","meta_info":{"prompt_tokens":90,"input_token_logprobs":[` + logprobs + `0],"cached_tokens":64}}`, "90 64 true"},
		{"/generate", `[{"meta_info":{"prompt_tokens": 9,"cached_tokens": 8}},{"meta_info":{"prompt_tokens": 70,"cached_tokens": 0}}]`, "70 0 true"},
		{"/generate", `{"text":"\"prompt_tokens\":5,","meta_info":{"num_prompt_tokens":4,"cached_tokens":null}}`, "0 0 false"},
		{"/completion", `{"tokens_evaluated":300,"tokens_cached":301,"timings":{"cache_n":256,"prompt_n":44}}`, "300 256 true"},
		{"/v1/completions", `{"usage":{"prompt_tokens":90},"meta_info":{"cached_tokens":64}}`, "90 0 false"},
	} {
		route, _ := Find([]byte(c.path))
		for piece := 1; piece <= len(c.body); piece++ {
			var u Usage
			for p := range slices.Chunk([]byte(c.body), piece) {
				u.ScanRoute(route, p)
			}
			if got := fmt.Sprint(u.PromptTokens, u.CachedTokens, u.CachedKnown); got != c.want {
				t.Fatalf("%s in pieces of %d: got %s, want %s", c.body, piece, got, c.want)
			}
		}
	}
}
