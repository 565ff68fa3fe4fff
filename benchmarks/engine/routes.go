package engine

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
)

type route struct {
	method, path string
	serve        func(*call) error
}

// withJSON makes routes that take a JSON body for a served model.
func withJSON(serve func(*call) error, paths ...string) []route {
	return routes(http.MethodPost, func(c *call) error {
		if err := c.decode(); err != nil {
			return err
		}
		return serve(c)
	}, paths...)
}

func routes(method string, serve func(*call) error, paths ...string) []route {
	var list []route
	for _, path := range paths {
		list = append(list, route{method, path, serve})
	}
	return list
}

func routeTable(flavor Flavor) []route {
	common := slices.Concat(
		withJSON((*call).chat, "/v1/chat/completions"),
		withJSON((*call).completion, "/v1/completions"),
		withJSON((*call).createResponse, "/v1/responses"),
		routes(http.MethodGet, (*call).getResponse, "/v1/responses/{response_id}"),
		routes(http.MethodPost, (*call).cancelResponse, "/v1/responses/{response_id}/cancel"),
		withJSON((*call).messages, "/v1/messages"),
		withJSON((*call).countTokens, "/v1/messages/count_tokens"),
		withJSON((*call).invocation, "/invocations"),
		withJSON((*call).embeddings, "/v1/embeddings", "/v2/embed", "/pooling"),
		withJSON((*call).classify, "/classify", "/v1/classify"),
		withJSON((*call).score, "/score", "/v1/score"),
		withJSON((*call).rerank, "/rerank", "/v1/rerank", "/v2/rerank"),
		routes(http.MethodPost, (*call).transcribe, "/v1/audio/transcriptions", "/v1/audio/translations"),
		routes(http.MethodGet, (*call).realtime, "/v1/realtime"),
		withJSON((*call).tokenizeRoute, "/tokenize"),
		withJSON((*call).detokenize, "/detokenize"),
		routes(http.MethodGet, (*call).health, "/health"),
		routes(http.MethodGet, (*call).listModels, "/v1/models"),
		routes(http.MethodGet, (*call).metrics, "/metrics"),
	)
	switch flavor {
	case SGLang:
		return slices.Concat(common,
			withJSON((*call).sglangGenerate, "/generate"),
			routes(http.MethodGet, (*call).openAPI, "/openapi.json"),
			routes(http.MethodGet, (*call).ok, "/ready", "/health_generate"),
			routes(http.MethodGet, (*call).sglangInfo, "/server_info"),
			routes(http.MethodGet, (*call).sglangLoads, "/v1/loads"),
			routes(http.MethodGet, (*call).clearCache, "/flush_cache"))
	case Ollama:
		return ollamaRoutes(common)
	case TensorRTLLM:
		return tensorRTLLMRoutes(common)
	case LlamaCpp:
		return slices.Concat(common,
			withJSON((*call).llamaCompletion, "/completion", "/completions"),
			withJSON((*call).applyTemplate, "/apply-template"),
			routes(http.MethodGet, (*call).llamaSlots, "/slots"),
			routes(http.MethodGet, (*call).llamaProps, "/props"))
	}
	return slices.Concat(common,
		withJSON((*call).vllmGenerate, "/inference/v1/generate"),
		routes(http.MethodGet, (*call).openAPI, "/openapi.json"),
		routes(http.MethodGet, (*call).ok, "/ping"),
		routes(http.MethodGet, (*call).version, "/version"),
		routes(http.MethodGet, (*call).eventSources, "/kv_event_sources"),
		routes(http.MethodPost, (*call).sleepRoute, "/sleep"),
		routes(http.MethodPost, (*call).wakeRoute, "/wake_up"),
		routes(http.MethodGet, (*call).tokenizerInfo, "/tokenizer_info"),
		routes(http.MethodPost, (*call).clearCache, "/reset_prefix_cache"))
}

func (e *Engine) mount() {
	e.mounted = slices.DeleteFunc(append(routeTable(e.opts.Flavor), e.omniRoutes()...), func(r route) bool { return slices.Contains(e.opts.Unmounted, r.path) })
	e.mux = http.NewServeMux()
	handle := func(pattern string, serve func(*call) error) {
		e.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			c, ok := r.Context().Value(callKey{}).(*call)
			if !ok {
				http.NotFound(w, r) // an unknown path under /sim/
				return
			}
			c.r = r
			c.fail(serve(c))
		})
	}
	for _, r := range e.mounted {
		handle(r.method+" "+r.path, r.serve)
	}
	handle("/", func(c *call) error {
		if c.isLlama() {
			return refuse(http.StatusNotFound, "File Not Found")
		}
		c.json(http.StatusNotFound, object{"detail": "Not Found"})
		return nil
	})

	// The simulation's own controls, for scripts. They are not recorded and suffer no faults.
	e.mux.HandleFunc("POST /sim/faults", e.postFault)
	e.mux.HandleFunc("DELETE /sim/faults", func(http.ResponseWriter, *http.Request) { e.ClearFaults() })
	e.mux.HandleFunc("POST /sim/reboot", func(http.ResponseWriter, *http.Request) { e.Reboot() })
	e.mux.HandleFunc("GET /sim/requests", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(marshal(object{"count": e.Count(), "inflight": e.Inflight(), "requests": e.Requests()}))
	})
}

func (e *Engine) postFault(w http.ResponseWriter, r *http.Request) {
	var f Fault
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&f); err != nil {
		http.Error(w, "bad fault: "+err.Error(), http.StatusBadRequest)
	} else if e.faults.full() {
		http.Error(w, "too many faults: DELETE /sim/faults first", http.StatusConflict)
	} else {
		e.Inject(f)
	}
}

func (c *call) openAPI() error {
	paths := object{}
	for _, r := range c.engine.mounted {
		// FastAPI leaves WebSocket routes out of the document, and SGLang these two.
		hidden := c.engine.opts.Flavor == SGLang && (r.path == "/tokenize" || r.path == "/detokenize")
		if r.path != "/v1/realtime" && !hidden {
			paths[r.path] = object{strings.ToLower(r.method): object{"responses": object{"200": object{"description": "OK"}}}}
		}
	}
	c.json(http.StatusOK, object{"openapi": "3.1.0", "info": object{"title": "FastAPI", "version": "0.1.0"}, "paths": paths})
	return nil
}
