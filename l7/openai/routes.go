// Package openai knows the engines' API: its routes, what their bodies mean for routing, and its
// errors.
package openai

import (
	"cmp"
	"slices"
)

// Trait is something that is true of a route.
type Trait uint32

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
	// ReadsResponse marks the other routes that take a body of the Responses API.
	ReadsResponse
	// Media routes make images, sound or video. They have no prefill and no tokens, and may rightly be
	// silent for many minutes.
	Media
	// CreatesJob marks a route whose answer names something that stays on the engine, NamesJob those that
	// name it in the path, and ListsJobs the list of them all.
	CreatesJob
	NamesJob
	ListsJobs
)

// Route is one row of the table.
type Route struct {
	// Name is what the config and the metrics call the route. Paths that do the same job share it.
	Name   string
	Method string
	// Path holds {id} where the id of a response or a job goes.
	Path   string
	Traits Trait
	// Shown is the path by which an OpenAPI document shows the route, if that isn't Path.
	Shown string
	// Index is the row's position, below RouteCount.
	Index int
}

// Is reports whether the route has any of the traits.
func (r *Route) Is(traits Trait) bool { return r.Traits&traits != 0 }

const (
	generation  = JSON | Generates | Splits
	invocations = "/invocations"
	responses   = "/v1/responses"
	speech      = "/v1/audio/speech"
	videos      = "/v1/videos"
	meshes      = "/v1/meshes"
)

// table is an allowlist: engines mount control routes beside these, some of them under /v1.
var table = [...]Route{
	{Name: "chat", Method: "POST", Path: "/v1/chat/completions", Traits: generation | Chat},
	{Name: "completions", Method: "POST", Path: "/v1/completions", Traits: generation | Completion},
	{Name: "responses", Method: "POST", Path: responses, Traits: generation | CreatesResponse},
	{Name: "responses", Method: "GET", Path: responses + "/{id}", Traits: NamesResponse | Cheap, Shown: responses},
	{Name: "responses", Method: "POST", Path: responses + "/{id}/cancel", Traits: NamesResponse | Cheap, Shown: responses},
	{Name: "responses", Method: "DELETE", Path: responses + "/{id}", Traits: NamesResponse | Cheap, Shown: responses},
	{Name: "responses", Method: "GET", Path: responses + "/{id}/input_items", Traits: NamesResponse | Cheap, Shown: responses},
	{Name: "input_tokens", Method: "POST", Path: responses + "/input_tokens", Traits: JSON | ReadsResponse | Cheap},
	{Name: "compact", Method: "POST", Path: responses + "/compact", Traits: JSON | ReadsResponse | Generates},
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
	{Name: "responses", Method: "POST", Path: "/responses", Traits: JSON | Generates | CreatesResponse},
	{Name: "rerank", Method: "POST", Path: "/reranking", Traits: JSON},
	{Name: "rerank", Method: "POST", Path: "/v1/reranking", Traits: JSON},
	{Name: "transcriptions", Method: "POST", Path: "/audio/transcriptions", Traits: Multipart | Generates},
	{Name: "tokenize", Method: "POST", Path: "/apply-template", Traits: JSON | Cheap},

	// vLLM's and SGLang's additions to the APIs.
	{Name: "chat_batch", Method: "POST", Path: "/v1/chat/completions/batch", Traits: JSON | Generates},
	{Name: "decisions", Method: "POST", Path: "/v1/decisions", Traits: JSON},
	{Name: "decisions", Method: "POST", Path: "/v1/systemone", Traits: JSON},
	{Name: "generate", Method: "PUT", Path: "/generate", Traits: generation},
	{Name: "embeddings", Method: "PUT", Path: "/encode", Traits: JSON},
	{Name: "classify", Method: "PUT", Path: "/classify", Traits: JSON},
	{Name: "rerank", Method: "PUT", Path: "/v1/rerank", Traits: JSON},

	// vllm-omni's, and those of SGLang's diffusion server. ForContent picks between a form and JSON.
	{Name: "images", Method: "POST", Path: "/v1/images/generations", Traits: JSON | Media | CreatesJob},
	{Name: "images", Method: "GET", Path: "/v1/images/{id}/content", Traits: NamesJob | Cheap, Shown: "/v1/images/{image_id}/content"},
	{Name: "image_edits", Method: "POST", Path: "/v1/images/edits", Traits: Multipart | Media | CreatesJob},
	{Name: "image_edits", Method: "POST", Path: "/v1/images/edits", Traits: JSON | Media | CreatesJob},
	{Name: "speech", Method: "POST", Path: speech, Traits: JSON | Media},
	{Name: "speech", Method: "POST", Path: speech + "/batch", Traits: JSON | Media},
	{Name: "speech", Method: "GET", Path: speech + "/stream", Traits: WebSocket | Media | Cheap, Shown: speech},
	{Name: "speech", Method: "GET", Path: "/v1/audio/voices", Traits: Cheap},
	{Name: "audio", Method: "POST", Path: "/v1/audio/generate", Traits: JSON | Media},
	{Name: "videos", Method: "POST", Path: videos, Traits: Multipart | Media | CreatesJob},
	{Name: "videos", Method: "POST", Path: videos, Traits: JSON | Media | CreatesJob},
	{Name: "videos", Method: "POST", Path: videos + "/sync", Traits: Multipart | Media},
	{Name: "videos", Method: "GET", Path: videos, Traits: Local | ListsJobs},
	{Name: "videos", Method: "GET", Path: videos + "/{id}", Traits: NamesJob | Cheap, Shown: videos},
	{Name: "videos", Method: "DELETE", Path: videos + "/{id}", Traits: NamesJob | Cheap, Shown: videos},
	{Name: "videos", Method: "GET", Path: videos + "/{id}/content", Traits: NamesJob | Cheap, Shown: videos},
	{Name: "meshes", Method: "POST", Path: meshes, Traits: Multipart | Media | CreatesJob},
	{Name: "meshes", Method: "POST", Path: meshes, Traits: JSON | Media | CreatesJob},
	{Name: "meshes", Method: "GET", Path: meshes, Traits: Local | ListsJobs},
	{Name: "meshes", Method: "GET", Path: meshes + "/{id}", Traits: NamesJob | Cheap, Shown: meshes},
	{Name: "meshes", Method: "DELETE", Path: meshes + "/{id}", Traits: NamesJob | Cheap, Shown: meshes},
	{Name: "meshes", Method: "GET", Path: meshes + "/{id}/content", Traits: NamesJob | Cheap, Shown: meshes},
	{Name: "realtime", Method: "GET", Path: "/v1/duplex", Traits: WebSocket | Media | Cheap, Shown: speech},
	{Name: "realtime", Method: "GET", Path: "/v1/video/chat/stream", Traits: WebSocket | Media | Cheap, Shown: videos},
	{Name: "realtime", Method: "GET", Path: "/v1/realtime/video", Traits: WebSocket | Media | Cheap, Shown: videos},
	{Name: "realtime", Method: "GET", Path: "/v1/realtime_video/generate", Traits: WebSocket | Media | Cheap, Shown: videos},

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

func row(name, path string) *Route {
	for i := range table {
		if table[i].Name == name && table[i].Path == path {
			return &table[i]
		}
	}
	return nil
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
	return r.Shown == "" && r.Is(WebSocket|Extra) || paths[cmp.Or(r.Shown, r.Path)]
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
	if r.Is(ReadsResponse) {
		return "responses"
	}
	return ""
}
