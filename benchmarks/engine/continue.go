package engine

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

// wordMark takes the place of a word's space in its id. No text has that byte, so no prompt has such an id.
const wordMark = 0xff

func wordID(word string) uint32 {
	return binary.BigEndian.Uint32([]byte{wordMark, word[1], word[2], word[3]})
}

func isWord(id uint32) bool { return id>>24 == wordMark }

// textOf decodes a prompt's ids, and the generated ones behind them.
func (e *Engine) textOf(tokens []uint32) (prompt, generated string) {
	first := len(tokens)
	for first > 0 && isWord(tokens[first-1]) {
		first--
	}
	var words []byte
	for _, id := range tokens[first:] {
		words = append(words, ' ', byte(id>>16), byte(id>>8), byte(id))
	}
	if e.opts.Detokenize != nil && first > 0 {
		return e.opts.Detokenize(tokens[:first]), string(words)
	}
	return builtinText(tokens[:first]), string(words)
}

// carrying returns the prompt with the start of an answer behind it. The reply goes on only from its own
// start, and after any other text it is a different one.
func (p prompt) carrying(start string) prompt {
	words := len(start) / BytesPerToken
	if start != Reply(p.last, words) {
		return prompt{tokens: slices.Concat(p.tokens, builtinTokens(start)), last: p.last + start}
	}
	p.tokens, p.carried = slices.Clone(p.tokens), words
	for i := range words {
		p.tokens = append(p.tokens, wordID(start[i*BytesPerToken:]))
	}
	return p
}

// continuedChat is chatPrompt, with the ways in which the makes continue an answer: vLLM by ids, which
// replace the rendered messages, and the others by a last message of the assistant's.
func (c *call) continuedChat() (prompt, error) {
	messages, _ := c.fields["messages"].([]any)
	if last := len(messages) - 1; c.fields["continue_final_message"] == true && last > 0 && c.engine.opts.Flavor != VLLM {
		final, _ := messages[last].(object)
		c.fields["messages"], c.fields["continue_final_message"], c.fields["add_generation_prompt"] = messages[:last], false, true
		c.body = marshal(c.fields)
		p, err := c.chatPrompt()
		return p.carrying(flatten(final["content"])), err
	}
	p, err := c.chatPrompt()
	given := c.nested("kv_transfer_params")["prompt_token_ids"]
	if err != nil || given == nil || c.engine.opts.Flavor != VLLM {
		return p, err
	}
	tokens, err := tokenIDs(given)
	text, start := c.engine.textOf(tokens)
	if own := tokens[:len(tokens)-len(start)/BytesPerToken]; !slices.Equal(own, p.tokens) {
		p = prompt{tokens: own, last: text}
	}
	return p.carrying(start), err
}

// continuedCompletion is plainPrompt, for a prompt that may end with the start of its own reply. That is
// looked for only if the request asks for what a balancer needs to continue it.
func (c *call) continuedCompletion() (prompt, error) {
	text, isText := c.fields["prompt"].(string)
	if isText && c.countsEachEvent() {
		end := len(text)
		for at := end - BytesPerToken; at > 0 && text[at] == ' ' && !strings.Contains(text[at+1:at+BytesPerToken], " "); at -= BytesPerToken {
			if Reply(text[:at], (len(text)-at)/BytesPerToken) == text[at:] {
				end = at
			}
		}
		p, err := c.textPrompt(text[:end], text[:end])
		return p.carrying(text[end:]), err
	}
	p, err := c.plainPrompt("prompt")
	if err != nil || p.last != "" || !c.returnsIDs() {
		return p, err
	}
	// The reply is decided by the text alone, without the special tokens that a tokenizer puts before any.
	empty, err := c.textPrompt("", "")
	special, _ := c.engine.textOf(empty.tokens)
	text, start := c.engine.textOf(p.tokens)
	return prompt{tokens: p.tokens[:len(p.tokens)-len(start)/BytesPerToken], last: strings.TrimPrefix(text, special)}.carrying(start), err
}

func (c *call) returnsIDs() bool {
	return c.engine.opts.Flavor == VLLM && c.fields["return_token_ids"] == true
}

func (c *call) countsEachEvent() bool {
	return c.isLlama() && c.fields["timings_per_token"] == true ||
		c.engine.opts.Flavor == SGLang && c.nested("stream_options")["continuous_usage_stats"] == true
}

// idMembers are the members of a choice that give a token's id, and in a text completion the prompt's.
func (f *openAIFormat) idMembers(position int, word string) string {
	members := fmt.Sprintf(`,"token_ids":[%d]`, wordID(word))
	if position == 0 && !f.chat {
		members = f.promptIDs() + members
	}
	return members
}

func (f *openAIFormat) promptIDs() string {
	return `,"prompt_token_ids":` + string(marshal(f.g.prompt.tokens))
}

// countMember is the member of an event that counts the tokens so far.
func (f *openAIFormat) countMember(output int) string {
	prompt := len(f.g.prompt.tokens)
	if f.call.isLlama() {
		return fmt.Sprintf(`,"timings":{"cache_n":%d,"prompt_n":%d,"predicted_n":%d}`, f.g.cached, prompt-f.g.cached, output)
	}
	return fmt.Sprintf(`,"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}`, prompt, prompt+output, output)
}
