// Package dialect holds what is particular to each make of engine, one file a make. It does no I/O.
package dialect

import (
	"maps"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

// Make is a make of engine, spelt as status and /v1/models show it.
type Make string

// Dialect is how one make departs from a plain OpenAI-compatible server, which is what the zero
// value of each field describes.
type Dialect struct {
	// BadRequestIs500 is set if it answers 500 to faults of the client's, such as an image for a text model.
	BadRequestIs500 bool
	// ClampsOutput is set if it takes an output limit that the prompt leaves no room for, and stops when its
	// context is full. RefusesLimitOverContext is set if it still refuses one that exceeds the whole context.
	ClampsOutput, RefusesLimitOverContext bool
	// TruncatesPrompt is set if it always cuts a prompt that doesn't fit.
	TruncatesPrompt bool
	// ReadsPriorityHeader is set if it takes PriorityHeader, and a body's "priority" in the same sense.
	ReadsPriorityHeader bool
	// priorityRoute, if set, reports the routes whose body may be given a "priority".
	priorityRoute func(*openai.Route) bool
	// FlagsPath, if set, is where it tells its launch options, which ParseFlags reads.
	FlagsPath  string
	ParseFlags func([]byte) Flags
	// RanksByPosition is set if a request names a data-parallel rank by its position among those of that
	// server, while metrics and the ports of KV events go by its number in the whole deployment.
	RanksByPosition bool
	// ConvertsAsWeDo is set if it makes the same chat of a Messages or Responses request as our tokenizer.
	ConvertsAsWeDo bool
	// ShapesPrompt is set if the fields behind openai.Request.ShapesPrompt give it another prompt than vLLM's.
	ShapesPrompt bool
	// NoTokenize is set if it has no route that tokenizes, and no OpenAPI document that would say so.
	NoTokenize   bool
	Probes       Probes
	Continuation Continuation
	// undocumented holds the paths that it serves but leaves out of its OpenAPI document.
	undocumented []string

	// FoldName, if set, gives the one form of all the spellings that it takes for a model's name.
	FoldName func(name string) string
	// FoldsKeys is set if it reads a body's keys in any case.
	FoldsKeys bool
	// SplitName, if set, reads a name as a base model and an adapter, given the base model that is served.
	// The base is the whole name if that has no other reading.
	SplitName     func(name, served string) (base, adapter string)
	adapterNaming func(*openai.Route) AdapterNaming
	// RankKey, if set, returns the key of the body that must hold the rank on a route which ignores the header.
	RankKey func(*openai.Route) string
}

// Flags are the launch options of one engine that change how it takes requests.
type Flags struct {
	// TruncatesPrompt is set if it cuts a prompt, and an output, that doesn't fit.
	TruncatesPrompt bool
	// PriorityOrder is 1 if it serves a body's higher "priority" first, -1 if the lower, and 0 if it isn't known to do either.
	PriorityOrder int64
	// DefaultPriority is that of a request without one.
	DefaultPriority    int64
	HasDefaultPriority bool
}

// ServesOverlong reports whether an engine answers a request whose prompt and output limit exceed its context.
func (d *Dialect) ServesOverlong(flags *Flags, promptTokens, outputTokens, contextTokens int) bool {
	return d.TruncatesPrompt || flags.TruncatesPrompt ||
		d.ClampsOutput && promptTokens < contextTokens && (outputTokens <= contextTokens || !d.RefusesLimitOverContext)
}

// Dialect returns the make's rules, which must not be changed. An unknown make has those of Other.
func (m Make) Dialect() *Dialect {
	switch m {
	case VLLM:
		return &vllm
	case SGLang:
		return &sglang
	case LlamaCpp:
		return &llamaCpp
	case Ollama:
		return &ollama
	case TensorRTLLM:
		return &tensorRTLLM
	}
	return &other
}

// Mounted returns the paths that an engine serves, given those in its OpenAPI document, or nil if it has none.
func (d *Dialect) Mounted(documented map[string]bool) map[string]bool {
	if documented == nil || len(d.undocumented) == 0 {
		return documented
	}
	mounted := maps.Clone(documented)
	for _, path := range d.undocumented {
		mounted[path] = true
	}
	return mounted
}

// IsRoutingHeader reports the headers with which some engine is told which rank to use, or whom to dial
// for a KV cache. Clients may not set them, whatever the make is believed to be.
func IsRoutingHeader(f http1.Field) bool {
	return f.Is("x-data-parallel-rank") || f.Is("x-prefiller-host-port") || f.Is("x-prefiller-url") ||
		f.Is("x-sgl-supernode-peer") || http1.HasPrefixFold(f.Name, "x-override-")
}
