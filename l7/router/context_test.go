package router

import (
	"fmt"
	"strings"
	"testing"

	"warmpath/l7/dialect"
)

func TestContextRefusesOnlyWhatTheMakeWould(t *testing.T) {
	const completions, embeddings = "/v1/completions", "/v1/embeddings"
	for _, c := range []struct {
		kind           dialect.Make
		path           string
		prompt, output int
		more           string
		refused        bool
	}{
		{dialect.VLLM, completions, 99, 100, "", false},
		{dialect.VLLM, completions, 10, 101, "", true},
		{dialect.VLLM, completions, 100, 1, "", true},
		{dialect.VLLM, completions, 200, 1, `,"truncate_prompt_tokens":-1`, false},
		{dialect.VLLM, "/v1/responses", 200, 1, `,"truncation":"auto"`, false},
		{dialect.VLLM, "/v1/responses", 200, 1, `,"truncation":"disabled"`, true},
		{dialect.VLLM, embeddings, 100, 0, "", false},
		{dialect.VLLM, embeddings, 200, 0, "", false},
		{dialect.SGLang, completions, 90, 10, "", false},
		{dialect.SGLang, completions, 90, 11, "", true},
		{dialect.LlamaCpp, completions, 99, 5000, "", false},
		{dialect.LlamaCpp, completions, 100, 1, "", true},
		{dialect.Ollama, completions, 200, 5000, "", false},
		{dialect.Other, completions, 90, 11, "", true},
	} {
		m := Member{Healthy: true, Make: c.kind, Models: []Model{{ID: "m", ContextTokens: 100}}}
		run(t, fmt.Sprint(c), Settings{}, []Member{m}, func(f *fixture) {
			f.counts = map[string]int{"m": c.prompt}
			body := fmt.Sprintf(`{"prompt":[%s7],"max_tokens":%d%s}`, strings.Repeat("7,", c.prompt-1), c.output, c.more)
			if _, err := f.plan(c.path, body); (err != nil) != c.refused {
				f.t.Errorf("got %v", err)
			}
		})
	}
}
