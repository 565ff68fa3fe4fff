package openai

import (
	"bytes"
	"slices"
)

// This file knows what the engines drop before they render a prompt. Clients change those parts from
// one turn to the next, so hashing them would hide a conversation from its cache.

// billingHeader opens a line of Claude Code's system prompt that differs in every request.
const billingHeader = `"x-anthropic-billing-header`

// The depths at which writer.item meets a message, one of its parts, and a part of a tool's result.
// A tool's arguments are at the last depth too, and may use any key.
const (
	messageDepth = iota
	partDepth
	resultDepth
)

// isDropped reports whether the engines ignore a member of an object whose "type" is kind.
func isDropped(kind string, depth int, key string, members []pair) bool {
	switch {
	case key == "content" || key == "text":
		return false
	case kind == "text" || kind == "input_text" || kind == "output_text":
		// vLLM hands a text part's other members to the template.
		return key == "citations" || key == "annotations" || key == "logprobs" || key == "parsed" || key == "prompt_cache_breakpoint"
	case depth == messageDepth:
		return isDroppedFromMessage(kind, key, members)
	case depth == partDepth:
		return isDroppedFromPart(kind, key)
	}
	return depth == resultDepth && kind == "" && key == "parsed_arguments"
}

// isDroppedFromMessage covers the Responses API's items too. The id of a tool's call stays, since
// some templates print it.
func isDroppedFromMessage(kind, key string, members []pair) bool {
	switch kind {
	case "", "message":
		switch key {
		case "id", "status", "phase", "annotations", "parsed", "metadata", "provider_specific_fields", "internal_chat_message_metadata_passthrough":
			return true
		}
	case "reasoning":
		// The summary only stands in for reasoning that is missing.
		return key != "summary" || slices.ContainsFunc(members, func(p pair) bool { return p.key == "content" && firstItem(p.value) != 0 })
	case "function_call", "custom_tool_call":
		return key != "call_id" && key != "name" && key != "namespace" && key != "arguments" && key != "input"
	case "function_call_output", "custom_tool_call_output":
		return key != "call_id" && key != "output"
	case "tool_search_call", "tool_search_output":
		return key != "call_id" && key != "arguments" && key != "tools"
	}
	return false
}

func isDroppedFromPart(kind, key string) bool {
	switch kind {
	case "thinking":
		return key != "thinking"
	case "tool_use":
		return key != "id" && key != "name" && key != "input"
	case "tool_result":
		return key != "tool_use_id"
	case "function":
		// A client that gathered the call from a stream leaves this in.
		return key == "index"
	}
	return false
}

// afterBilling returns the inside of a JSON string of system text, without a first line that is the
// billing header.
func afterBilling(raw []byte) []byte {
	inside := raw[1 : len(raw)-1]
	if !bytes.HasPrefix(raw, []byte(billingHeader)) {
		return inside
	}
	for i := 0; i+1 < len(inside); i++ {
		if inside[i] != '\\' {
			continue
		}
		i++
		if inside[i] == 'n' {
			return inside[i+1:]
		}
	}
	return nil
}

// isBilling reports whether a JSON value is text of which the engines keep nothing.
func (s systemText) isBilling(raw []byte) bool {
	return s != notSystem && bytes.HasPrefix(raw, []byte(billingHeader)) && (s == systemBlocks || len(afterBilling(raw)) == 0)
}

// dropsWhole reports whether the engines leave a message or a part out altogether.
func (w *writer) dropsWhole(kind string, members []pair) bool {
	return kind == "redacted_thinking" || w.system != notSystem && slices.ContainsFunc(members, func(p pair) bool {
		return (p.key == "text" || p.key == "content") && w.system.isBilling(p.value)
	})
}

// systemText says whether the writer is in a system prompt, which alone can hold the billing header.
type systemText uint8

const (
	notSystem systemText = iota
	// systemLines loses the header's line, and systemBlocks the whole block that it opens.
	systemLines
	systemBlocks
)

// tools writes a list of tools without the cache marker that Anthropic's clients put on one of them.
// Templates print a schema's keys in the order given, so that order counts.
func (w *writer) tools(raw []byte) {
	if !bytes.Contains(raw, []byte(`_control"`)) {
		w.compact(raw)
		return
	}
	c := cursor{data: raw, checked: true}
	before := "["
	for c.open('['); c.more(']'); before = "," {
		w.punctuate(before)
		if !c.open('{') {
			w.compact(c.value())
			continue
		}
		w.punctuate("{")
		for comma := ""; c.more('}'); {
			start := c.pos
			key := c.key()
			c.value()
			if key != "cache_control" {
				w.punctuate(comma)
				w.compact(raw[start:c.pos])
				comma = ","
			}
		}
		w.punctuate("}")
	}
	w.punctuate("]")
}

func (w *writer) punctuate(s string) { w.write(append(w.request.scratch[:0], s...)) }
