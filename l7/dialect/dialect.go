// Package dialect holds what is particular to each make of engine, one file a make. It does no I/O.
package dialect

import (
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
	// ClampsOutput is set if it takes any output limit, and stops when its context is full.
	ClampsOutput bool
	// RanksByPosition is set if a request names a data-parallel rank by its position among those of that
	// server, while metrics and the ports of KV events go by its number in the whole deployment.
	RanksByPosition bool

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

// IsRoutingHeader reports the headers with which some engine is told which rank to use, or whom to dial
// for a KV cache. Clients may not set them, whatever the make is believed to be.
func IsRoutingHeader(f http1.Field) bool {
	return f.Is("x-data-parallel-rank") || f.Is("x-prefiller-host-port") || f.Is("x-prefiller-url") ||
		f.Is("x-sgl-supernode-peer") || http1.HasPrefixFold(f.Name, "x-override-")
}
