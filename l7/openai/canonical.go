package openai

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/zeebo/xxh3"

	"warmpath/scheduler/prefix"
)

const (
	// bytesPerToken and tokensPerMedia turn a prompt into an estimate of its tokens.
	bytesPerToken  = 4
	tokensPerMedia = 750
	// markerBytes stands for what a template puts around a message.
	markerBytes = 4 * bytesPerToken
	// Objects with more members than maxSorted, or deeper than maxSortedDepth, keep their order.
	maxSorted      = 12
	maxSortedDepth = 4
)

// Size measures a prompt without a tokenizer.
type Size struct {
	TextBytes, Media int
	// IDs counts the token ids that the prompt gives directly.
	IDs int
}

// Tokens estimates the prompt's length.
func (s Size) Tokens() int {
	return (s.TextBytes+bytesPerToken-1)/bytesPerToken + s.Media*tokensPerMedia + s.IDs
}

// Hash writes the request's canonical text into b: the model or adapter, the salt, then the
// prompt. Spacing, the choice of escapes and the order of a message's keys make no difference,
// so a conversation is recognised whichever client sends its next turn.
func (r *Request) Hash(b *prefix.Builder, model string) Size {
	w := writer{request: r, chain: b}
	b.Reset()
	w.word(model)
	w.word(r.CacheSalt)
	if r.MixesAdapters || r.Adapter != "" && r.Adapter != model {
		w.compact(r.fields[fieldAdapterPath])
	}
	w.compact(r.fields[fieldAdapterScales])
	if data := r.fields[fieldMediaData]; data != nil {
		w.media(data, maxSortedDepth)
	}
	w.prompt()
	return w.size
}

// Conversation returns a hash that stays the same across a conversation's turns, whichever model
// serves it. It uses b as scratch space.
func (r *Request) Conversation(b *prefix.Builder) uint64 {
	w := writer{request: r, chain: b, openingOnly: true}
	b.Reset()
	w.prompt()
	return b.Chain().Anchor()
}

type writer struct {
	request *Request
	chain   *prefix.Builder
	// digest takes the text instead of chain while a media part is written.
	digest *xxh3.Hasher
	size   Size
	// openingOnly stops at the end of the first user message.
	openingOnly bool
	system      systemText
}

func (w *writer) write(p []byte) {
	if w.digest != nil {
		_, _ = w.digest.Write(p)
		return
	}
	w.size.TextBytes += len(p)
	_, _ = w.chain.Write(p)
}

// word writes a name and a separator that no JSON text contains.
func (w *writer) word(s string) {
	if w.digest != nil {
		_, _ = w.digest.WriteString(s)
		return
	}
	_, _ = w.chain.WriteString(s)
	_ = w.chain.WriteByte(0)
}

func (w *writer) prompt() {
	r := w.request
	for f, raw := range r.fields[:fieldModel] {
		if raw == nil {
			continue
		}
		switch first := firstItem(raw); {
		case field(f) == fieldTools, field(f) == fieldFunctions:
			if first != 0 {
				w.tools(raw)
				w.chain.EndMessage()
			}
		case field(f) == fieldMessages, field(f) == fieldInput && first == '{':
			w.messages(raw)
		case field(f) == fieldInput && raw[0] == '"' && r.InputIsMessage:
			w.userMessage(raw)
		case field(f) == fieldSystem, field(f) == fieldInstructions:
			w.system = systemLines
			if first != 0 {
				w.system = systemBlocks
			}
			w.value(raw, 0)
			w.system = notSystem
			w.chain.EndMessage()
		case field(f) == fieldText && raw[0] == '{':
			// In the Responses API this is the output's format.
		case '0' <= first && first <= '9':
			before := w.size.TextBytes
			w.compact(bytes.TrimSuffix(raw, []byte("]")))
			w.size.TextBytes = before
			w.size.IDs += bytes.Count(raw, []byte(",")) + 1
		default:
			w.value(raw, 0)
			if field(f) == fieldQuery {
				w.chain.EndMessage()
			}
		}
	}
	if r.upload != 0 {
		w.write(r.uploadPrompt)
		w.sum(r.upload)
	}
}

func (w *writer) messages(raw []byte) {
	c := cursor{data: raw, checked: true}
	if !c.open('[') {
		w.value(raw, 0)
		return
	}
	for c.more(']') {
		w.size.TextBytes += markerBytes
		after, role, kept := w.item(c, messageDepth, false)
		c = after
		if !kept {
			continue
		}
		if role != "user" {
			w.chain.EndMessage()
			continue
		}
		w.chain.MarkAnchor()
		w.chain.EndMessage()
		if w.openingOnly {
			return
		}
	}
}

// userMessage writes a string as the message that the conversation's next turn will send back.
func (w *writer) userMessage(raw []byte) {
	w.size.TextBytes += markerBytes
	w.word("user")
	w.word("content")
	w.value(raw, 0)
	w.chain.MarkAnchor()
}

func (w *writer) value(raw []byte, depth int) {
	c := cursor{data: raw, checked: true}
	switch {
	case len(raw) > 0 && raw[0] == '"' && w.system != notSystem:
		w.text(afterBilling(raw))
	case len(raw) > 0 && raw[0] == '"':
		w.text(raw[1 : len(raw)-1])
	case depth >= maxSortedDepth:
		w.compact(raw)
	case c.open('['):
		for follows := false; c.more(']'); {
			c, _, follows = w.item(c, depth+1, follows)
		}
	case c.peek() == '{':
		w.item(c, depth+1, false)
	default:
		w.compact(raw)
	}
}

type pair struct {
	key   string
	value []byte
}

// item writes the next value, which is mostly a message or one of its parts, and returns its role.
// follows says, before and after, whether its list has had an item that the engines keep.
// The cursor goes in and out by value, which keeps it off the heap however this recursion is inlined.
func (w *writer) item(c cursor, depth int, follows bool) (after cursor, role string, _ bool) {
	c.peek()
	start := c.pos
	if !c.open('{') {
		raw := c.value()
		if w.system.isBilling(raw) {
			return c, "", follows
		}
		w.separate(follows)
		w.value(raw, depth)
		return c, "", true
	}
	var (
		storage [maxSorted]pair
		kind    string
	)
	pairs, tooMany := storage[:0], false
	for c.more('}') {
		key, value := c.key(), c.value()
		at, found := 0, false
		for ; at < len(pairs) && pairs[at].key <= key; at++ {
			if found = pairs[at].key == key; found {
				break
			}
		}
		switch {
		case key == "role":
			role, _ = text(value)
		case key == "type":
			kind, _ = text(value)
		case key == "cache_control":
			// Anthropic's clients move this marker along with every turn.
		case found:
			pairs[at].value = value
		case len(pairs) == maxSorted:
			tooMany = true
		default:
			pairs = pairs[:len(pairs)+1]
			copy(pairs[at+1:], pairs[at:])
			pairs[at] = pair{key, value}
		}
	}
	if role == "system" && depth == messageDepth {
		w.system = systemLines
	}
	if !w.dropsWhole(kind, pairs) {
		w.separate(follows)
		follows = true
		switch {
		case tooMany:
			w.compact(c.data[start:c.pos])
		case w.digest == nil && isMedia(kind):
			w.media(c.data[start:c.pos], depth)
		default:
			w.members(role, kind, pairs, depth)
		}
	}
	if depth == messageDepth {
		w.system = notSystem
	}
	return c, role, follows
}

func (w *writer) separate(follows bool) {
	if follows {
		w.word("")
	}
}

func (w *writer) members(role, kind string, pairs []pair, depth int) {
	if role != "" {
		w.word(role)
	}
	for _, p := range pairs {
		if unlessNull(p.value) == nil || string(p.value) == "[]" || isDropped(kind, depth, p.key, pairs) {
			continue
		}
		// Text given as a part is the same prompt as text given as a string.
		if p.key != "text" {
			w.word(p.key)
		}
		w.value(p.value, depth)
	}
}

func isMedia(kind string) bool {
	return kind != "" && kind != "text" && slices.ContainsFunc([]string{"image", "audio", "video", "file", "document"},
		func(word string) bool { return strings.Contains(kind, word) })
}

// media writes a digest in place of a part, whose bytes say nothing of its tokens.
func (w *writer) media(raw []byte, depth int) {
	r := w.request
	if r.digest == nil {
		r.digest = xxh3.New()
	}
	r.digest.Reset()
	w.digest = r.digest
	w.value(raw, depth-1)
	w.digest = nil
	w.sum(r.digest.Sum64())
}

func (w *writer) sum(digest uint64) {
	w.size.Media++
	w.write(binary.LittleEndian.AppendUint64(w.request.scratch[:0], digest))
}

// compact writes JSON without its white space.
func (w *writer) compact(raw []byte) {
	start := 0
	for i := 0; i < len(raw); {
		switch b := raw[i]; {
		case b == '"':
			i = stringEnd(raw, i)
		case isSpace(b):
			w.text(raw[start:i])
			i++
			start = i
		default:
			i++
		}
	}
	w.text(raw[start:])
}

// text writes the inside of a JSON string with only the escapes that JSON requires. Leaving
// those as they are saves unescaping a whole prompt.
func (w *writer) text(p []byte) {
	for i := 0; w.request.optionalEscapes; {
		next := bytes.IndexByte(p[i:], '\\')
		if i += next; next < 0 || i+1 >= len(p) {
			break
		}
		r, size := unescape(p[i:])
		if size == 0 {
			i += 2
			continue
		}
		w.write(p[:i])
		w.write(appendRune(w.request.scratch[:0], r))
		p, i = p[i+size:], 0
	}
	w.write(p)
}

// unescape reads an optional escape, and returns size 0 for any other.
func unescape(p []byte) (r rune, size int) {
	if p[1] == '/' {
		return '/', 2
	}
	r, ok := hex4(p[2:])
	if p[1] != 'u' || !ok {
		return 0, 0
	}
	if utf16.IsSurrogate(r) && bytes.HasPrefix(p[6:], []byte(`\u`)) {
		low, _ := hex4(p[8:])
		if pair := utf16.DecodeRune(r, low); pair != utf8.RuneError {
			return pair, 12
		}
	}
	return r, 6
}

func appendRune(dst []byte, r rune) []byte {
	if r >= ' ' && r != '"' && r != '\\' {
		return utf8.AppendRune(dst, r)
	}
	if i := strings.IndexRune("\"\\\b\f\n\r\t", r); i >= 0 {
		return append(dst, '\\', `"\bfnrt`[i])
	}
	return fmt.Appendf(dst, `\u%04x`, r)
}
