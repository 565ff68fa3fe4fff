package engine

import (
	"net/http"
	"slices"
	"strings"
)

// selectSGLangModel answers any name from the base model, an adapter's bare name too. Each route has its
// own ways to name an adapter, and some have none.
func (c *call) selectSGLangModel(name, base string, adapters []string) error {
	var afterBase, adapter string
	if name != base {
		_, afterBase, _ = strings.Cut(strings.TrimPrefix(name, base), ":")
	}
	path, _ := batch(c.fields["lora_path"])[0].(string)
	switch c.r.URL.Path {
	case "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/invocations":
		if adapter = afterBase; adapter == "" {
			adapter = path
		}
	case "/v1/messages", "/v1/score", "/v2/embed":
		adapter = afterBase
	case "/generate", "/classify":
		adapter = path
	}
	c.model = base
	if adapter != "" {
		if !slices.Contains(adapters, adapter) {
			return refuse(http.StatusBadRequest, "The adapter %s was never loaded.", adapter)
		}
		c.model, c.adapter = adapter, adapter
	}
	c.note(func(r *Record) { r.Model = c.model })
	return nil
}
