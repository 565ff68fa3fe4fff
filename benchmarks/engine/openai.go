package engine

import (
	"fmt"
	"net/http"
)

func (c *call) chat() error {
	p, err := c.continuedChat()
	if err != nil {
		return err
	}
	g, err := c.newGeneration(c.id("chatcmpl-"), p, c.fields, "max_completion_tokens", "max_tokens")
	if err != nil {
		return err
	}
	return c.generate(g, &openAIFormat{call: c, chat: true})
}

func (c *call) completion() error {
	p, err := c.continuedCompletion()
	if err != nil {
		return err
	}
	g, err := c.newGeneration(c.id("cmpl-"), p, c.fields, "max_tokens")
	if err != nil {
		return err
	}
	return c.generate(g, &openAIFormat{call: c})
}

// invocation picks the API by the shape of the body, as vLLM's SageMaker route does.
func (c *call) invocation() error {
	switch {
	case c.fields["messages"] != nil:
		return c.chat()
	case c.fields["prompt"] != nil:
		return c.completion()
	case c.fields["input"] != nil:
		return c.embeddings()
	case c.fields["query"] != nil:
		return c.rerank()
	}
	return refuse(http.StatusBadRequest, "No handler takes this body.")
}

// openAIFormat spells chat and text completions.
type openAIFormat struct {
	call *call
	chat bool
	head string // every chunk up to its choices
	g    *generation
	// withIDs and withCounts are what the request asks of each event.
	withIDs, withCounts bool
}

func (f *openAIFormat) usage(g *generation) object {
	prompt := len(g.prompt.tokens)
	usage := object{"prompt_tokens": prompt, "completion_tokens": g.output, "total_tokens": prompt + g.output,
		"prompt_tokens_details": nil}
	if !f.call.engine.opts.NoCachedTokens {
		usage["prompt_tokens_details"] = object{"cached_tokens": g.cached}
	}
	return usage
}

func (f *openAIFormat) whole(g *generation) object {
	kind, choice := "text_completion", object{"index": 0, "logprobs": nil, "finish_reason": "length"}
	if f.chat {
		kind, choice["message"] = "chat.completion", object{"role": "assistant", "content": g.text()}
	} else {
		choice["text"] = g.text()
	}
	return object{"id": g.id, "object": kind, "created": g.created, "model": g.model, "choices": []any{choice}, "usage": f.usage(g)}
}

func (f *openAIFormat) opening(g *generation) []byte {
	kind := "text_completion"
	if f.chat {
		kind = "chat.completion.chunk"
	}
	f.g, f.withIDs, f.withCounts = g, f.call.returnsIDs(), f.call.countsEachEvent()
	f.head = fmt.Sprintf(`data: {"id":%s,"object":%q,"created":%d,"model":%s,"choices":[`, marshal(g.id), kind, g.created, marshal(g.model))
	if !f.chat {
		return nil
	}
	var ids string
	if f.withIDs {
		ids = f.promptIDs()
	}
	return []byte(f.head + `{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}]` + ids + "}\n\n")
}

func (f *openAIFormat) appendToken(events []byte, position int, word string) []byte {
	before, after, finish := `{"index":0,"text":"`, `"`, "null"
	if f.chat {
		before, after = `{"index":0,"delta":{"content":"`, `"}`
	}
	if position == f.g.output-1 {
		finish = `"length"`
	}
	var ids, counts string
	if f.withIDs {
		ids = f.idMembers(position, word)
	}
	if f.withCounts {
		counts = f.countMember(position + 1)
	}
	for _, piece := range [...]string{f.head, before, word, after, `,"logprobs":null,"finish_reason":`, finish, ids, "}]", counts, "}\n\n"} {
		events = append(events, piece...)
	}
	return events
}

func (f *openAIFormat) closing(g *generation) []byte {
	var events []byte
	if f.call.nested("stream_options")["include_usage"] == true {
		events = fmt.Appendf(nil, "%s],\"usage\":%s}\n\n", f.head, marshal(f.usage(g)))
	}
	return append(events, f.call.done()...)
}
