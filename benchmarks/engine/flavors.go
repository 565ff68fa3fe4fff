package engine

import (
	"net/http"
	"slices"
)

// only keeps the routes with these paths.
func only(all []route, paths ...string) []route {
	return slices.DeleteFunc(all, func(r route) bool { return !slices.Contains(paths, r.path) })
}

func ollamaRoutes(common []route) []route {
	return slices.Concat(
		only(common, "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/models"),
		routes(http.MethodGet, (*call).ollamaFrontPage, "/{$}"),
		routes(http.MethodGet, (*call).ollamaRunning, "/api/ps"),
		withJSON((*call).ollamaShow, "/api/show"))
}

func (c *call) ollamaFrontPage() error {
	c.reply(http.StatusOK, "text/plain; charset=utf-8", []byte("Ollama is running"))
	return nil
}

func (c *call) ollamaRunning() error {
	models, _ := c.engine.served()
	running := []any{}
	for _, name := range models {
		running = append(running, object{"name": name, "model": name, "context_length": c.engine.opts.MaxModelLen})
	}
	c.json(http.StatusOK, object{"models": running})
	return nil
}

func (c *call) ollamaShow() error {
	c.json(http.StatusOK, object{"model_info": object{"general.architecture": "llama", "llama.context_length": c.engine.opts.MaxModelLen}})
	return nil
}

func tensorRTLLMRoutes(common []route) []route {
	return slices.Concat(
		only(common, "/v1/chat/completions", "/v1/completions", "/v1/responses", "/health", "/v1/models"),
		routes(http.MethodGet, (*call).openAPI, "/openapi.json"),
		routes(http.MethodGet, (*call).iterationStats, "/metrics"))
}

// iterationStats is a JSON list, which the real engine hands out once.
func (c *call) iterationStats() error {
	c.json(http.StatusOK, []object{{"numActiveRequests": c.engine.Loads()[0].Running}})
	return nil
}

func (c *call) llamaSlots() error {
	c.process.unloaded.Store(false)
	var slots []object
	for id := range c.engine.opts.Slots {
		slots = append(slots, object{"id": id, "n_ctx": c.engine.opts.MaxModelLen, "is_processing": id < c.engine.Loads()[0].Running})
	}
	c.json(http.StatusOK, slots)
	return nil
}
