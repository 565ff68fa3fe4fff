package replay

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sort"
	"strconv"
	"sync"

	"warmpath/scheduler/prefix"
)

const (
	// bytesPerToken is the rate of the simulated engine's built-in tokenizer.
	bytesPerToken = 4
	// Traces do not say where messages end, so a prompt is cut into messages of this size: a system
	// message, and then user and assistant in turn.
	messageTokens = 512
	fillerBytes   = 1 << 16
)

// filler is text that needs no escaping in JSON.
var filler = sync.OnceValue(func() []byte {
	random := rand.New(rand.NewPCG(3, 4))
	text := make([]byte, fillerBytes+messageTokens*bytesPerToken)
	for i := range text {
		if text[i] = 'a' + byte(random.IntN(26)); i%6 == 5 {
			text[i] = ' '
		}
	}
	return text
})

// appendText appends a request's prompt. Prompts share text exactly where they share blocks.
func (t *Trace) appendText(text []byte, r *Request) []byte {
	for block := 0; block*t.BlockTokens < r.PromptTokens; block++ {
		text = t.appendBlock(text, r, block)
	}
	return text
}

func (t *Trace) appendBlock(text []byte, r *Request, block int) []byte {
	hash := r.tail
	if block < len(r.Blocks) {
		hash = r.Blocks[block]
	}
	start, size := len(text), min(r.PromptTokens-block*t.BlockTokens, t.BlockTokens)*bytesPerToken
	text = append(text, filler()[hash%fillerBytes:][:size]...)
	var name [13]byte
	copy(text[start:], strconv.AppendUint(name[:0], hash, 36))
	return text
}

// messages yields the role and text of each message of a prompt.
func messages(text []byte) func(yield func(string, []byte) bool) {
	return func(yield func(string, []byte) bool) {
		for n, role := 0, "system"; len(text) > 0; n++ {
			size := min(len(text), messageTokens*bytesPerToken)
			if !yield(role, text[:size]) {
				return
			}
			text, role = text[size:], [...]string{"user", "assistant"}[n%2]
		}
	}
}

// chain is request i's hash, which is kept for the next replay.
func (t *Trace) chain(i int) *prefix.Chain {
	t.hashOnce.Do(func() {
		for i := range t.Requests {
			t.chains = append(t.chains, new(hasher).hash(t, &t.Requests[i]))
		}
	})
	return t.chains[i]
}

// A hasher hashes one conversation's turns, each from the message in which it parts from the last.
type hasher struct {
	builder prefix.Builder
	last    []uint64 // the whole blocks of the last turn
}

// hash is what the proxy would hash from a request as a chat. It is valid until the next call.
func (h *hasher) hash(t *Trace, r *Request) *prefix.Chain {
	whole := r.Blocks[:min(len(r.Blocks), r.PromptTokens/t.BlockTokens)]
	shared := sort.Search(min(len(h.last), len(whole)), func(i int) bool { return h.last[i] != whole[i] })
	kept := shared * t.BlockTokens / messageTokens * messageTokens
	if kept < 2*messageTokens || kept%t.BlockTokens != 0 {
		kept = 0
	}
	b := &h.builder
	h.last, kept = whole, b.Rewind(kept*bytesPerToken)/bytesPerToken
	text := make([]byte, 0, messageTokens*bytesPerToken)
	for block := kept / t.BlockTokens; block*t.BlockTokens < r.PromptTokens; block++ {
		_, _ = b.Write(t.appendBlock(text, r, block))
		switch end := (block + 1) * t.BlockTokens; {
		case end == 2*messageTokens:
			b.MarkAnchor()
		case end%messageTokens == 0:
			b.EndMessage()
		}
	}
	if r.PromptTokens > messageTokens {
		b.MarkAnchor()
	}
	return b.Chain()
}

// tokenIDs is what the simulated engine's tokenizer makes of a request as a completion.
func (t *Trace) tokenIDs(r *Request) []uint32 {
	ids := make([]uint32, r.PromptTokens)
	text := t.appendText(make([]byte, 0, len(ids)*bytesPerToken), r)
	for j := range ids {
		ids[j] = binary.LittleEndian.Uint32(text[j*bytesPerToken:])
	}
	return ids
}

// A Form is a way to put a prompt in a request. Routers differ in which they find prefixes in.
type Form string

// The forms.
const (
	FormChat       Form = "chat"       // a message for every 512 tokens
	FormMessage    Form = "message"    // a chat of one user message
	FormCompletion Form = "completion" // a prompt of text
	FormTokens     Form = "tokens"     // a prompt of token ids
)

// ParseForm reads a form by its name.
func ParseForm(name string) (Form, error) {
	switch form := Form(name); form {
	case FormChat, FormMessage, FormCompletion, FormTokens:
		return form, nil
	default:
		return "", fmt.Errorf("unknown request form %q: use chat, message, completion or tokens", name)
	}
}

// body returns the route and the streamed request for r.
func (t *Trace) body(r *Request, form Form, model string, outputTokens int) (route string, body []byte) {
	body = make([]byte, 0, r.PromptTokens*(bytesPerToken+1)+256)
	body = fmt.Appendf(body, `{"model":%q,"max_tokens":%d,"stream":true,"stream_options":{"include_usage":true},`, model, outputTokens)
	switch form {
	case FormCompletion:
		return "/v1/completions", append(t.appendText(append(body, `"prompt":"`...), r), `"}`...)
	case FormTokens:
		body = append(body, `"prompt":[`...)
		for _, id := range t.tokenIDs(r) {
			body = append(strconv.AppendUint(body, uint64(id), 10), ',')
		}
		return "/v1/completions", append(body[:len(body)-1], "]}"...)
	case FormMessage:
		body = t.appendText(append(body, `"messages":[{"role":"user","content":"`...), r)
		return "/v1/chat/completions", append(body, `"}]}`...)
	default:
		body = append(body, `"messages":[`...)
		for role, content := range messages(t.appendText(nil, r)) {
			body = fmt.Appendf(body, `{"role":"%s","content":"%s"},`, role, content)
		}
		return "/v1/chat/completions", append(body[:len(body)-1], "]}"...)
	}
}
