package engine

import (
	"net/http"
	"slices"
)

func (c *call) messagesPrompt() (prompt, error) {
	var t transcript
	if err := t.addRequest(c.fields["tools"], c.fields["system"], c.fields["messages"]); err != nil {
		return prompt{}, err
	}
	return c.convertedPrompt(&t, true)
}

func (c *call) messages() error {
	p, err := c.messagesPrompt()
	if err != nil {
		return err
	}
	g, err := c.newGeneration(c.id("msg_"), p, c.fields, "max_tokens")
	if err != nil {
		return err
	}
	return c.generate(g, messagesFormat{llama: c.isLlama(), sglang: c.engine.opts.Flavor == SGLang})
}

func (c *call) countTokens() error {
	p, err := c.messagesPrompt()
	if err == nil {
		c.json(http.StatusOK, object{"input_tokens": len(p.tokens)})
	}
	return err
}

// messagesFormat spells Anthropic's Messages API, whose input_tokens leaves out the cached ones.
type messagesFormat struct{ llama, sglang bool }

func (f messagesFormat) usage(g *generation, output int) object {
	usage := object{"input_tokens": len(g.prompt.tokens) - g.cached, "cache_read_input_tokens": g.cached, "output_tokens": output}
	if f.sglang && g.cached == 0 {
		delete(usage, "cache_read_input_tokens")
	}
	if !f.llama && !f.sglang {
		usage["cache_creation_input_tokens"] = 0
	}
	return usage
}

func (f messagesFormat) whole(g *generation) object {
	return object{"id": g.id, "type": "message", "role": "assistant", "model": g.model, "stop_reason": "max_tokens",
		"content": []any{object{"type": "text", "text": g.text()}}, "usage": f.usage(g, g.output)}
}

func (f messagesFormat) opening(g *generation) []byte {
	message := f.whole(g)
	message["content"], message["stop_reason"], message["usage"] = []any{}, nil, f.usage(g, 0)
	return append(namedEvent("message_start", object{"message": message}),
		namedEvent("content_block_start", object{"index": 0, "content_block": object{"type": "text", "text": ""}})...)
}

func (messagesFormat) appendToken(events []byte, _ int, word string) []byte {
	return append(events, namedEvent("content_block_delta", object{"index": 0, "delta": object{"type": "text_delta", "text": word}})...)
}

func (f messagesFormat) closing(g *generation) []byte {
	usage := f.usage(g, g.output)
	if f.llama || f.sglang {
		usage = object{"output_tokens": g.output}
	}
	return slices.Concat(
		namedEvent("content_block_stop", object{"index": 0}),
		namedEvent("message_delta", object{"delta": object{"stop_reason": "max_tokens"}, "usage": usage}),
		namedEvent("message_stop", object{}))
}
