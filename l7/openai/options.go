package openai

import (
	"slices"
	"strconv"
)

// NeedsOneEngine reports whether vLLM would compute anything but one sequence from one prompt's cache:
// a batch, several samples, a beam search, the prompt's own log probabilities, or turns with tools that
// the engine runs itself. A transfer's parameters describe one prompt's blocks and serve one fetch, but
// vLLM would apply them to each of these.
func (r *Request) NeedsOneEngine() bool {
	f := &r.fields
	embeddings := f[fieldPromptEmbeds]
	return r.Batch > 1 || r.SeveralSamples() || truth(f[fieldBeamSearch]) ||
		embeddings != nil && (embeddings[0] == '[' || f[fieldPrompt] != nil) ||
		truth(f[fieldEcho]) || f[fieldPromptLogprobs] != nil || member(f[fieldSampling], "prompt_logprobs") != nil ||
		f[fieldMessages] == nil && hasEngineTool(f[fieldTools])
}

// SeveralSamples reports whether the request asks for more than one answer to a prompt.
func (r *Request) SeveralSamples() bool {
	samples, _ := count(r.fields[fieldSamples])
	nativeSamples, _ := count(member(r.fields[fieldSampling], "n"))
	return max(samples, nativeSamples) > 1
}

// hasEngineTool reports whether a Responses request offers a tool that vLLM's tool server may run.
func hasEngineTool(tools []byte) bool {
	c := cursor{data: tools}
	if !c.open('[') {
		return false
	}
	for c.more(']') {
		switch kind, _ := text(member(c.value(), "type")); kind {
		case "web_search_preview", "code_interpreter", "container", "mcp":
			return true
		}
	}
	return false
}

// Adapters lists the items of a lora_path that is a list. The base model is "".
func (r *Request) Adapters() (names []string) {
	c := cursor{data: r.fields[fieldAdapterPath]}
	if !c.open('[') {
		return nil
	}
	for c.more(']') {
		name, _ := text(c.value())
		names = append(names, name)
	}
	return names
}

func (r *Request) readAdapterPath() {
	r.Adapter, _ = text(r.fields[fieldAdapterPath])
	if names := slices.Compact(r.Adapters()); len(names) == 1 {
		r.Adapter = names[0]
	} else {
		r.MixesAdapters = len(names) > 1
	}
}

// HasPriority reports whether the body asks for a place in the engine's queue.
func (r *Request) HasPriority() bool { return r.fields[fieldPriority] != nil }

// Priority is that place, if it is a plain integer. The engines take other spellings too.
func (r *Request) Priority() (n int64, ok bool) {
	if !r.HasPriority() {
		return 0, false
	}
	n, err := strconv.ParseInt(view(r.fields[fieldPriority]), 10, 64)
	return n, err == nil
}
