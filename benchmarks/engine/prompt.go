package engine

import (
	"encoding/binary"
	"encoding/json"
	"net/http"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"
)

// BytesPerToken is the rate of the built-in tokenizer, whose ids are the bytes themselves.
const BytesPerToken = 4

func builtinTokens(text string) []uint32 {
	padded := append(make([]byte, 0, len(text)+BytesPerToken), text...)
	padded = append(padded, 0, 0, 0)
	tokens := make([]uint32, len(padded)/BytesPerToken)
	for i := range tokens {
		tokens[i] = binary.LittleEndian.Uint32(padded[i*BytesPerToken:])
	}
	return tokens
}

func builtinText(tokens []uint32) string {
	var text []byte
	for _, id := range tokens {
		text = binary.LittleEndian.AppendUint32(text, id)
	}
	return strings.TrimRight(string(text), "\x00")
}

// prompt is what a request asks the model to continue.
type prompt struct {
	tokens  []uint32
	last    string // the text of the last message, which decides the reply
	carried int    // the words of that reply with which the tokens end
}

// flatten gives the text of a string, or of a list of strings or content parts. Other parts, such as images,
// stand as their digest.
func flatten(content any) string {
	switch content := content.(type) {
	case nil:
		return ""
	case string:
		return content
	case []any:
		parts := make([]string, len(content))
		for i, part := range content {
			parts[i] = flatten(part)
		}
		return strings.Join(parts, "\n")
	case object:
		if text, ok := content["text"].(string); ok {
			return text
		}
	}
	return "<" + strconv.FormatUint(xxh3.Hash(marshal(content)), 16) + ">"
}

// withoutBilling drops Claude Code's billing header from a system prompt, as vLLM does.
func withoutBilling(content any) any {
	var kept []any
	for _, part := range batch(content) {
		text := flatten(part)
		if strings.HasPrefix(text, "x-anthropic-billing-header") {
			_, text, _ = strings.Cut(text, "\n")
		}
		if text != "" {
			kept = append(kept, text)
		}
	}
	return kept
}

// transcript renders messages with the built-in template.
type transcript struct {
	strings.Builder
	last string
}

func (t *transcript) add(role, text string) {
	t.WriteString("<" + role + ">\n")
	t.WriteString(text)
	t.WriteByte('\n')
	t.last = text
}

// addRequest adds the tools, the system prompt of the APIs that keep it apart, and the messages.
func (t *transcript) addRequest(tools, system, messages any) error {
	if tools != nil {
		t.add("tools", string(marshal(tools)))
	}
	if system != nil {
		t.add("system", flatten(withoutBilling(system)))
	}
	list, _ := messages.([]any)
	if len(list) == 0 {
		return refuse(http.StatusBadRequest, "messages must be a list that is not empty.")
	}
	for _, item := range list {
		message, ok := item.(object)
		if !ok {
			return refuse(http.StatusBadRequest, "Each message must be an object.")
		}
		role, _ := message["role"].(string)
		content := message["content"]
		if role == "system" {
			content = withoutBilling(content)
		}
		t.add(role, flatten(content)+flatten(message["tool_calls"])+flatten(message["output"]))
	}
	return nil
}

func (t *transcript) rendered() string { return t.String() + "<assistant>\n" }

func (c *call) tokenize(body []byte, chat bool, last string) (prompt, error) {
	tokens, err := c.engine.opts.Tokenize(body, chat)
	if err != nil {
		return prompt{}, refuse(http.StatusBadRequest, "%v", err)
	}
	return prompt{tokens: tokens, last: last}, nil
}

func (c *call) textPrompt(text, last string) (prompt, error) {
	if c.engine.opts.Tokenize != nil {
		return c.tokenize(marshal(object{"prompt": text}), false, last)
	}
	return prompt{tokens: builtinTokens(text), last: last}, nil
}

// convertedPrompt is the prompt of a Messages or Responses request. Each make converts those in its own way.
func (c *call) convertedPrompt(t *transcript, messages bool) (prompt, error) {
	opts := &c.engine.opts
	if opts.TokenizeAPI == nil || opts.Flavor != VLLM || c.text("previous_response_id") != "" {
		return c.textPrompt(t.rendered(), t.last)
	}
	tokens, err := opts.TokenizeAPI(c.body, messages)
	if err != nil {
		return prompt{}, refuse(http.StatusBadRequest, "%v", err)
	}
	return prompt{tokens: tokens, last: t.last}, nil
}

func (c *call) chatPrompt() (prompt, error) {
	var t transcript
	if err := t.addRequest(c.fields["tools"], nil, c.fields["messages"]); err != nil {
		return prompt{}, err
	}
	if c.engine.opts.Tokenize != nil {
		return c.tokenize(c.body, true, t.last)
	}
	return c.textPrompt(t.rendered(), t.last)
}

// plainPrompt reads the first of the keys that is set: text, ids, or a batch, of which only the first runs.
func (c *call) plainPrompt(keys ...string) (prompt, error) {
	for _, key := range keys {
		value := c.fields[key]
		if value == nil {
			continue
		}
		if text, ok := value.(string); ok && key == "prompt" && c.engine.opts.Tokenize != nil {
			return c.tokenize(c.body, false, text)
		}
		value = batch(value)[0]
		if text, ok := value.(string); ok {
			return c.textPrompt(text, text)
		}
		tokens, err := tokenIDs(value)
		return prompt{tokens: tokens}, err
	}
	return prompt{}, refuse(http.StatusBadRequest, "%s is required.", keys[0])
}

// batch returns the prompts of a batch, or the one prompt. It is never empty.
func batch(value any) []any {
	if list, _ := value.([]any); len(list) > 0 {
		if _, isID := list[0].(json.Number); !isID {
			return list
		}
	}
	return []any{value}
}

func tokenIDs(value any) ([]uint32, error) {
	list, _ := value.([]any)
	tokens := make([]uint32, len(list))
	for i, item := range list {
		number, _ := item.(json.Number)
		id, err := strconv.ParseUint(string(number), 10, 32)
		if err != nil {
			return nil, refuse(http.StatusBadRequest, "Item %d is not a token id.", i)
		}
		tokens[i] = uint32(id)
	}
	return tokens, nil
}

// Reply returns the text that every engine generates for a request whose last message, or prompt, is last.
// Clients use it to check that an answer is whole and is their own.
func Reply(last string, tokens int) string {
	var text strings.Builder
	seed := xxh3.HashString(last)
	for i := range tokens {
		text.WriteString(word(seed, i))
	}
	return text.String()
}

// word is one output token: a space and three letters, which is also one built-in token.
func word(seed uint64, position int) string {
	const consonants, vowels = "bdfgklmnprstvwyz", "aeio"
	x := (seed + uint64(position)) * 0x9e3779b97f4a7c15
	x = (x ^ x>>31) * 0xbf58476d1ce4e5b9 >> 40
	return string([]byte{' ', consonants[x&15], vowels[x>>4&3], consonants[x>>6&15]})
}
