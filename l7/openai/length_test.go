package openai

import (
	"strings"
	"testing"
)

func TestRefusesLength(t *testing.T) {
	for message, want := range map[string]bool{
		"This model's maximum context length is 4096 tokens.":                         true,
		"The engine prompt length 4096 exceeds the max_model_len 4096.":               true,
		"The decoder prompt (length 5000) is longer than the maximum model length":    true,
		"Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens)": true,
		"max_completion_tokens is too large: 5000.":                                   true,
		"request (5000 tokens) exceeds the available context size (4096 tokens)":      true,
		"temperature must be non-negative":                                            false,
		"context deadline exceeded":                                                   false,
	} {
		if got := RefusesLength(400, []byte(message)); got != want || RefusesLength(429, []byte(message)) {
			t.Errorf("%q: got %v", message, got)
		}
	}
}

func TestRefusesLengthAmongLongEvents(t *testing.T) {
	instructions := `,"instructions":"` + strings.Repeat("a", 2*maxRefusalBytes) + "\"}\n\n"
	if !RefusesLength(400, []byte(`data: {"error":null`+instructions+`data: {"error":{"message":"over the context length"}`+instructions)) {
		t.Error("the error was missed")
	}
}
