// Package openai knows the engines' API: its routes, what their bodies mean for routing, and its
// errors.
package openai

import (
	"bytes"
	"slices"
)

// Trait is something that is true of a route.
type Trait uint16

// The traits.
const (
	// JSON and Multipart routes have a body that is read for routing.
	JSON Trait = 1 << iota
	Multipart
	// Generates marks a route that decodes tokens.
	Generates
	// Splits marks a route whose prefill and decode can run on different engines.
	Splits
	// Chat and Completion say how the local tokenizer reads the body.
	Chat
	Completion
	// CreatesResponse marks the route that creates a response, and NamesResponse those that name one in the path.
	CreatesResponse
	NamesResponse
	// Anthropic routes use that API's error envelope.
	Anthropic
	// WebSocket marks a route that leaves HTTP.
	WebSocket
	// Local routes are answered without an engine.
	Local
	// Extra marks a route that the operator added.
	Extra
	// Cheap routes run no model, so their success says nothing of an engine's progress.
	Cheap
)

// Route is one row of the table.
type Route struct {
	// Name is what the config and the metrics call the route. Paths that do the same job share it.
	Name   string
	Method string
	// Path holds {id} where a response's id goes.
	Path   string
	Traits Trait
	// Index is the row's position, below RouteCount.
	Index int
}

// Is reports whether the route has any of the traits.
func (r *Route) Is(traits Trait) bool { return r.Traits&traits != 0 }

const (
	generation  = JSON | Generates | Splits
	invocations = "/invocations"
	responses   = "/v1/responses"
)

// table is an allowlist: engines mount control routes beside these, some of them under /v1.
var table = [...]Route{
	{Name: "chat", Method: "POST", Path: "/v1/chat/completions", Traits: generation | Chat},
	{Name: "completions", Method: "POST", Path: "/v1/completions", Traits: generation | Completion},
	{Name: "responses", Method: "POST", Path: responses, Traits: generation | CreatesResponse},
	{Name: "responses", Method: "GET", Path: responses + "/{id}", Traits: NamesResponse | Cheap},
	{Name: "responses", Method: "POST", Path: responses + "/{id}/cancel", Traits: NamesResponse | Cheap},
	{Name: "messages", Method: "POST", Path: "/v1/messages", Traits: generation | Anthropic},
	{Name: "count_tokens", Method: "POST", Path: "/v1/messages/count_tokens", Traits: JSON | Anthropic | Cheap},
	{Name: "embeddings", Method: "POST", Path: "/v1/embeddings", Traits: JSON},
	{Name: "models", Method: "GET", Path: "/v1/models", Traits: Local},
	{Name: "models", Method: "GET", Path: "/v1/models/{id}", Traits: Local},
	{Name: "rerank", Method: "POST", Path: "/v1/rerank", Traits: JSON},
	{Name: "rerank", Method: "POST", Path: "/v2/rerank", Traits: JSON},
	{Name: "rerank", Method: "POST", Path: "/rerank", Traits: JSON},
	{Name: "score", Method: "POST", Path: "/v1/score", Traits: JSON},
	{Name: "score", Method: "POST", Path: "/score", Traits: JSON},
	{Name: "classify", Method: "POST", Path: "/classify", Traits: JSON},
	{Name: "classify", Method: "POST", Path: "/v1/classify", Traits: JSON},
	{Name: "pooling", Method: "POST", Path: "/pooling", Traits: JSON},
	{Name: "transcriptions", Method: "POST", Path: "/v1/audio/transcriptions", Traits: Multipart | Generates},
	{Name: "translations", Method: "POST", Path: "/v1/audio/translations", Traits: Multipart | Generates},
	{Name: "realtime", Method: "GET", Path: "/v1/realtime", Traits: WebSocket | Cheap},
	{Name: "tokenize", Method: "POST", Path: "/tokenize", Traits: JSON | Cheap},
	{Name: "tokenize", Method: "POST", Path: "/v1/tokenize", Traits: JSON | Cheap},
	{Name: "detokenize", Method: "POST", Path: "/detokenize", Traits: JSON | Cheap},
	{Name: "detokenize", Method: "POST", Path: "/v1/detokenize", Traits: JSON | Cheap},

	// The engines' native routes: vLLM's, then SGLang's, then llama.cpp's.
	{Name: "generate", Method: "POST", Path: "/inference/v1/generate", Traits: generation},
	{Name: "embeddings", Method: "POST", Path: "/v2/embed", Traits: JSON},
	{Name: "generate", Method: "POST", Path: "/generate", Traits: generation},
	{Name: "embeddings", Method: "POST", Path: "/encode", Traits: JSON},
	{Name: "generate", Method: "POST", Path: "/completion", Traits: JSON | Generates},
	{Name: "generate", Method: "POST", Path: "/completions", Traits: JSON | Generates},
	{Name: "generate", Method: "POST", Path: "/infill", Traits: JSON | Generates},
	{Name: "chat", Method: "POST", Path: "/chat/completions", Traits: JSON | Generates | Chat},
	{Name: "embeddings", Method: "POST", Path: "/embedding", Traits: JSON},
	{Name: "embeddings", Method: "POST", Path: "/embeddings", Traits: JSON},

	// Find returns the first of these. Judge picks among the rest by the body.
	{Name: "invocations", Method: "POST", Path: invocations, Traits: JSON},
	{Name: "chat", Method: "POST", Path: invocations, Traits: generation | Chat},
	{Name: "completions", Method: "POST", Path: invocations, Traits: generation | Completion},
	{Name: "rerank", Method: "POST", Path: invocations, Traits: JSON},
	{Name: "score", Method: "POST", Path: invocations, Traits: JSON},
	{Name: "embeddings", Method: "POST", Path: invocations, Traits: JSON},

	{Name: "extra", Traits: Extra | Cheap},
}

// RouteCount is the number of rows in the table.
const RouteCount = len(table)

func init() {
	for i := range table {
		table[i].Index = i
	}
}

// Routes returns a copy of the table.
func Routes() []Route { return slices.Clone(table[:]) }

// ExtraRoute is the row that stands for every route the operator added.
func ExtraRoute() *Route { return &table[RouteCount-1] }

// RouteNames lists, sorted, the names by which an endpoint's routes can be declared.
func RouteNames() []string {
	var names []string
	for _, r := range table {
		if !r.Is(Local | Extra) {
			names = append(names, r.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Find looks a path up exactly as it is spelt, and returns the {id} in it, if any. If only the
// method is wrong, it returns that path's route all the same.
func Find(path []byte) (route *Route, id []byte) {
	for i := range table[:RouteCount-1] {
		if r := &table[i]; r.Path == string(path) && !bytes.ContainsRune(path, '{') {
			return r, nil
		}
	}
	if id, ok := bytes.CutPrefix(path, []byte("/v1/models/")); ok && len(id) > 0 {
		return row("models", "/v1/models/{id}"), id
	}
	if id, ok := bytes.CutPrefix(path, []byte(responses+"/")); ok {
		template := responses + "/{id}"
		if id, ok = bytes.CutSuffix(id, []byte("/cancel")); ok {
			template += "/cancel"
		}
		if ValidID(id) {
			return row("responses", template), id
		}
	}
	return nil, nil
}

func row(name, path string) *Route {
	for i := range table {
		if table[i].Name == name && table[i].Path == path {
			return &table[i]
		}
	}
	return nil
}

// ValidID reports whether id can be put in a path without changing which route that names.
func ValidID[T string | []byte](id T) bool {
	for i := range len(id) {
		if c := id[i]; c != '_' && c != '-' && (c < '0' || c > '9') && (c|0x20 < 'a' || c|0x20 > 'z') {
			return false
		}
	}
	return len(id) > 0 && len(id) <= maxIDBytes
}

// Judge returns the route that a request really asks for. Only /invocations depends on the body.
func (r *Route) Judge(body *Request) *Route {
	if r.Path != invocations {
		return r
	}
	switch f := &body.fields; {
	case f[fieldMessages] != nil:
		return row("chat", invocations)
	case f[fieldPrompt] != nil:
		return row("completions", invocations)
	case f[fieldQuery] != nil:
		return row("rerank", invocations)
	case f[fieldText1] != nil, f[fieldQueries] != nil:
		return row("score", invocations)
	case f[fieldInput] != nil:
		return row("embeddings", invocations)
	}
	return r
}

// Mounted reports whether an engine with these OpenAPI paths can be asked for the route.
// WebSockets and the operator's routes need not appear there.
func (r *Route) Mounted(paths map[string]bool) bool {
	switch {
	case r.Is(WebSocket | Extra):
		return true
	case r.Is(NamesResponse):
		return paths[responses]
	}
	return paths[r.Path]
}

// Backed reports whether an engine that mounts /invocations also mounts a route that does the
// work asked for. It is true of every other route.
func (r *Route) Backed(paths map[string]bool) bool {
	if r.Path != invocations || r.Name == "invocations" {
		return true
	}
	return slices.ContainsFunc(table[:], func(other Route) bool {
		// Every pooling task takes an "input".
		same := other.Name == r.Name || r.Name == "embeddings" && (other.Name == "classify" || other.Name == "pooling")
		return same && other.Path != invocations && paths[other.Path]
	})
}

// Umbrella is a second name under which the route can be declared, or "".
func (r *Route) Umbrella() string {
	if r.Path == invocations {
		return "invocations"
	}
	return ""
}

// GuessPath returns the usual path for a body, which is chat's if the body doesn't tell.
func GuessPath(body []byte) string {
	var r Request
	_ = r.Decode(body) // whatever was read before a fault still counts
	name := row("invocations", invocations).Judge(&r).Name
	for _, route := range table {
		if route.Name == name && route.Path != invocations {
			return route.Path
		}
	}
	return table[0].Path
}
