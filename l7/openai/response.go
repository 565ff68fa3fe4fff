package openai

import (
	"bytes"
	"regexp"
)

const (
	maxIDBytes = 200
	// maxUsageBytes is the longest usage object that is still read when it spans two reads.
	maxUsageBytes = 640
)

// Usage picks an engine's token counts out of a response as it passes, in any of the APIs'
// shapes. Inside a string a quote is escaped, so generated text can't pass for the key.
type Usage struct {
	// PromptTokens is 0 until it is seen.
	PromptTokens int
	// CachedTokens only has a meaning if CachedKnown is set.
	CachedTokens int
	CachedKnown  bool
	// OutputTokens is 0 until it is seen.
	OutputTokens int

	// outputKnown is set with OutputTokens, and current if that covers the last piece. laterEvents have come since.
	outputKnown, current   bool
	laterEvents, bodyBytes int
	// carry is the end of the last piece, if the next may complete it. Most responses never need one.
	carry []byte
}

// Reset prepares for another response.
func (u *Usage) Reset() { *u = Usage{} }

// Scan reads the next piece of the body.
func (u *Usage) Scan(p []byte) {
	if len(u.carry) > 0 {
		n := min(len(p), 2*maxUsageBytes-len(u.carry))
		u.carry = append(u.carry, p[:n]...)
		if u.scan(u.carry); n == len(p) {
			return
		}
	}
	u.scan(p)
}

// usageKey lacks its opening quote, since a search from there would stop at every other one.
var usageKey = []byte(`usage"`)

func (u *Usage) scan(p []byte) {
	key := usageKey
	u.carry = u.carry[:0]
	for {
		at := bytes.Index(p, key)
		if at < 0 {
			break
		}
		rest := p[at+len(key):]
		for len(rest) > 0 && (rest[0] == ':' || isSpace(rest[0])) {
			rest = rest[1:]
		}
		length := objectLength(rest[:min(len(rest), 4*maxUsageBytes)])
		switch {
		case length > 0:
			u.read(rest[:length])
		case (len(rest) == 0 || rest[0] == '{') && len(p)-at <= maxUsageBytes:
			u.carry = append(u.carry, p[at:]...)
			return
		}
		p = rest
	}
	tail := p[max(0, len(p)-len(key)+1):]
	if at := bytes.LastIndexByte(tail, key[0]); at >= 0 && bytes.HasPrefix(key, tail[at:]) {
		u.carry = append(u.carry, tail[at:]...)
	}
}

// objectLength measures an object whose strings hold no braces. It is 0 if there is no whole one.
func objectLength(p []byte) int {
	depth := 0
	for i, b := range p {
		switch {
		case b == '{':
			depth++
		case depth == 0:
			return 0
		case b == '}':
			if depth--; depth == 0 {
				return i + 1
			}
		}
	}
	return 0
}

func (u *Usage) read(object []byte) {
	var prompt, cached, apart int
	c := cursor{data: object}
	for c.open('{'); c.more('}'); {
		known := false
		switch key, value := c.key(), c.value(); key {
		case "prompt_tokens", "input_tokens":
			prompt, _ = count(value)
		case "completion_tokens", "output_tokens":
			u.OutputTokens, u.outputKnown = count(value)
			// Messages opens with a count of 0 or 1, whatever comes in the same piece.
			u.current = u.OutputTokens > 1
		case "prompt_tokens_details", "input_tokens_details":
			cached, known = count(member(value, "cached_tokens"))
		case "cache_read_input_tokens":
			// Anthropic's input_tokens leaves out what was read from a cache or written to one.
			cached, known = count(value)
			apart += cached
		case "cache_creation_input_tokens":
			written, _ := count(value)
			apart += written
		}
		if known {
			u.CachedTokens, u.CachedKnown = cached, true
		}
	}
	u.PromptTokens = max(u.PromptTokens, prompt+apart)
}

var (
	responseID = regexp.MustCompile(`"id"\s{0,8}:\s{0,8}"(resp[\w-]{1,196})"`)
	jobID      = regexp.MustCompile(`"id"\s{0,8}:\s{0,8}"([\w-]{1,200})"`)
)

// IDFinder picks the id of a created response or job out of the start of its body, streamed or not.
type IDFinder struct {
	seen []byte
	done bool
}

// Scan reads the next piece of the body, and returns the id once, when it is complete.
func (f *IDFinder) Scan(route *Route, p []byte) string {
	const window = 16 << 10
	if f.done {
		return ""
	}
	from := max(0, len(f.seen)-2*maxIDBytes)
	f.seen = append(f.seen, p[:min(len(p), window-len(f.seen))]...)
	id, pattern := "", responseID
	if route.Is(CreatesJob) {
		pattern = jobID
	}
	if match := pattern.FindSubmatch(f.seen[from:]); match != nil {
		id = string(match[1])
	}
	if id != "" || len(f.seen) == window {
		*f = IDFinder{done: true}
	}
	return id
}
