package probe

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"warmpath/l7/dialect"
)

// Tokenizer is an engine's own tokenizer.
type Tokenizer struct {
	Client *Client
	Kind   dialect.Make
	// Router is set for llama.cpp's router mode, which is told not to load the model.
	Router bool
}

// Tokenize takes a body for vLLM's /tokenize, whatever the engine, and returns {"tokens": [...]}.
func (t Tokenizer) Tokenize(ctx context.Context, body []byte) (answer []byte, err error) {
	if t.Kind == dialect.LlamaCpp {
		if body, err = t.forLlamaCpp(ctx, body); err != nil {
			return nil, err
		}
	}
	answer, err = t.Client.do(ctx, http.MethodPost, "/tokenize"+t.query(), body)
	return answer, err
}

func (t Tokenizer) query() string {
	if t.Router {
		return "?autoload=false"
	}
	return ""
}

// forLlamaCpp restates a body for an engine that renders and tokenizes in separate calls.
func (t Tokenizer) forLlamaCpp(ctx context.Context, body []byte) ([]byte, error) {
	request := struct {
		Model      string          `json:"model"`
		Messages   json.RawMessage `json:"messages"`
		Prompt     string          `json:"prompt"`
		AddSpecial bool            `json:"add_special_tokens"`
	}{AddSpecial: true}
	if err := json.Unmarshal(body, &request); err != nil {
		return nil, err
	}
	if request.Messages != nil {
		rendered, err := t.Client.do(ctx, http.MethodPost, "/apply-template"+t.query(), body)
		if err != nil {
			return nil, err
		}
		if err := json.Unmarshal(rendered, &request); err != nil {
			return nil, fmt.Errorf("/apply-template: %w", err)
		}
		// It takes the leading BOS out of a rendered chat, and has the tokenizer put it back.
		request.AddSpecial = true
	}
	restated := map[string]any{"content": request.Prompt, "add_special": request.AddSpecial}
	if t.Router {
		restated["model"] = request.Model
	}
	return json.Marshal(restated)
}
