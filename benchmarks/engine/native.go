package engine

// nativeFormat spells the engines' own generate routes, whose events have the shape of their whole answer.
type nativeFormat struct {
	spell func(g *generation, text string, final bool) object
	done  string
	g     *generation
}

func (f *nativeFormat) whole(g *generation) object { return f.spell(g, g.text(), true) }

func (f *nativeFormat) opening(g *generation) []byte {
	f.g = g
	return nil
}

func (f *nativeFormat) appendToken(events []byte, position int, word string) []byte {
	return append(events, dataEvent(f.spell(f.g, word, position == f.g.output-1))...)
}

func (f *nativeFormat) closing(*generation) []byte { return []byte(f.done) }

func (c *call) native(f *nativeFormat, limits object, limitKey string, promptKeys ...string) error {
	p, err := c.plainPrompt(promptKeys...)
	if err != nil {
		return err
	}
	g, err := c.newGeneration(c.id(""), p, limits, limitKey)
	if err != nil {
		return err
	}
	return c.generate(g, f)
}

func (c *call) vllmGenerate() error {
	spell := func(g *generation, text string, final bool) object {
		choice := object{"index": 0, "token_ids": builtinTokens(text), "finish_reason": nil}
		if final {
			choice["finish_reason"] = "length"
		}
		return object{"request_id": g.id, "choices": []any{choice}}
	}
	return c.native(&nativeFormat{spell: spell, done: c.done()}, c.nested("sampling_params"), "max_tokens", "token_ids")
}

func (c *call) sglangGenerate() error {
	spell := func(g *generation, text string, final bool) object {
		meta := object{"id": g.id, "prompt_tokens": len(g.prompt.tokens), "cached_tokens": g.cached, "finish_reason": nil}
		if final {
			meta["finish_reason"], meta["completion_tokens"] = object{"type": "length"}, g.output
		}
		return object{"text": text, "meta_info": meta}
	}
	return c.native(&nativeFormat{spell: spell, done: c.done()}, c.nested("sampling_params"), "max_new_tokens", "text", "input_ids")
}

func (c *call) llamaCompletion() error {
	spell := func(g *generation, text string, final bool) object {
		answer := object{"content": text, "stop": final}
		if final {
			answer["tokens_evaluated"] = len(g.prompt.tokens)
			answer["timings"] = object{"cache_n": g.cached, "prompt_n": len(g.prompt.tokens) - g.cached, "predicted_n": g.output}
		}
		return answer
	}
	return c.native(&nativeFormat{spell: spell}, c.fields, "n_predict", "prompt")
}
