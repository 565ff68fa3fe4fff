package openai

import "slices"

// GuessPath returns the usual path for a body, which is chat's if the body doesn't tell.
func GuessPath(body []byte) string {
	var r Request
	_ = r.Decode(body) // whatever was read before a fault still counts
	name := row("invocations", invocations).Judge(&r).Name
	switch {
	case name == "chat" && r.looksAnthropic(body):
		name = "messages"
	case (name == "embeddings" || name == "invocations") && r.looksLikeResponse(body):
		name = "responses"
	}
	for _, route := range table {
		if route.Name == name && route.Path != invocations {
			return route.Path
		}
	}
	return table[0].Path
}

func (r *Request) looksAnthropic(body []byte) bool {
	isOwnBlock := func(block []byte) bool {
		kind, _ := text(member(block, "type"))
		return kind == "tool_use" || kind == "tool_result" || kind == "redacted_thinking" || hasAny(block, "source", "signature")
	}
	return r.fields[fieldSystem] != nil || hasAny(body, "stop_sequences", "output_config") ||
		anyItem(r.fields[fieldTools], func(tool []byte) bool { return hasAny(tool, "input_schema") }) ||
		anyItem(r.fields[fieldMessages], func(message []byte) bool { return anyItem(member(message, "content"), isOwnBlock) })
}

func (r *Request) looksLikeResponse(body []byte) bool {
	return r.Stream || r.Tools || r.MaxOutputTokens > 0 || r.PreviousResponseID != "" || r.fields[fieldInstructions] != nil ||
		hasAny(body, "reasoning", "store", "prompt_cache_key", "temperature") ||
		anyItem(r.fields[fieldInput], func(item []byte) bool { return hasAny(item, "role", "call_id") })
}

func hasAny(object []byte, keys ...string) bool {
	return slices.ContainsFunc(keys, func(key string) bool { return member(object, key) != nil })
}

func anyItem(array []byte, test func(item []byte) bool) bool {
	c := cursor{data: array}
	if !c.open('[') {
		return false
	}
	for c.more(']') {
		if test(c.value()) {
			return true
		}
	}
	return false
}
