package openai

import (
	"bytes"
	"fmt"
	"strconv"
	"unsafe"

	"github.com/bytedance/sonic/decoder"
	"github.com/bytedance/sonic/unquote"
)

// maxDepth is sonic's limit on nesting. The engines' own is lower.
const maxDepth = 4096

// cursor steps through JSON. sonic's vectorised scanner checks and passes over each value; the
// cursor only supplies the steps between values.
//
// Decoding into a struct would read some bodies otherwise than Python does: sonic merges arrays
// under a repeated key, ignores a later null, and refuses NaN. It would also lose the positions
// that Rewrite needs.
type cursor struct {
	data []byte
	pos  int
	// opened is set between a bracket and its first item.
	opened bool
	// checked is set for data that Decode has accepted, whose strings need only be measured.
	checked bool
	// cause is the first fault. It never quotes the input, which holds the prompt.
	cause string
}

func (c *cursor) fail(cause string) {
	if c.cause == "" {
		if c.pos >= len(c.data) {
			cause = "the body ends too soon"
		}
		c.cause = fmt.Sprintf("%s at byte %d", cause, min(c.pos, len(c.data)))
	}
	c.pos = len(c.data)
}

// peek returns the next byte that isn't white space, or 0 at the end.
func (c *cursor) peek() byte {
	for ; c.pos < len(c.data); c.pos++ {
		if b := c.data[c.pos]; !isSpace(b) {
			return b
		}
	}
	return 0
}

func isSpace(b byte) bool { return b == ' ' || b == '\n' || b == '\r' || b == '\t' }

// open steps into an object or an array, if that is what comes next.
func (c *cursor) open(bracket byte) bool {
	if c.peek() != bracket {
		return false
	}
	c.pos++
	c.opened = true
	return true
}

// more steps to the next item, or past the closing bracket.
func (c *cursor) more(closing byte) bool {
	first := c.opened
	c.opened = false
	switch next := c.peek(); {
	case next == closing:
		c.pos++
		return false
	case first && c.pos < len(c.data):
		return true
	case next == ',':
		c.pos++
		return true
	}
	c.fail("expected a comma or " + string(closing))
	return false
}

// key reads a member's name and colon, and returns the name unescaped.
func (c *cursor) key() string {
	if c.peek() != '"' {
		c.fail("expected a key in double quotes")
		return ""
	}
	var key string
	if n := shortString(c.data[c.pos:]); n > 0 {
		key, c.pos = view(c.data[c.pos+1:c.pos+n-1]), c.pos+n
	} else {
		key, _ = text(c.value())
	}
	if c.peek() != ':' {
		c.fail("expected a colon")
		return ""
	}
	c.pos++
	return key
}

// value passes over one value and returns it, or nil after a fault.
func (c *cursor) value() []byte {
	first := c.peek()
	start := c.pos
	if c.checked && first == '"' {
		c.pos = stringEnd(c.data, start)
	} else if n := shortValue(c.data[start:]); n > 0 {
		c.pos += n
	} else if !c.scan() {
		c.walk(0)
	}
	if c.cause != "" {
		return nil
	}
	return c.data[start:c.pos]
}

// maxShortBytes bounds the values for which a call into sonic costs more than it saves.
const maxShortBytes = 32

// shortValue returns the length of the plain string, whole number or word that p starts with. It is 0
// for any other value, and for one that it would take more than a glance to check.
func shortValue(p []byte) int {
	if len(p) == 0 {
		return 0
	}
	switch p[0] {
	case '"':
		return shortString(p)
	case 't', 'f', 'n':
		for _, word := range [...]string{"true", "false", "null"} {
			if len(p) >= len(word) && string(p[:len(word)]) == word {
				return len(word)
			}
		}
		return 0
	}
	for n, b := range p[:min(len(p), maxShortBytes)] {
		if (b == ',' || b == '}') && (p[0] != '0' || n == 1) {
			return n
		}
		if b < '0' || b > '9' {
			break
		}
	}
	return 0
}

// shortString is shortValue for what starts with a quote.
func shortString(p []byte) int {
	for n, b := range p[1:min(len(p), maxShortBytes)] {
		if b == '"' {
			return n + 2
		}
		if b == '\\' {
			break
		}
	}
	return 0
}

func (c *cursor) scan() bool {
	if c.pos == len(c.data) {
		return false
	}
	start, end := decoder.Skip(c.data[c.pos:])
	if start != 0 || end > len(c.data)-c.pos {
		return false
	}
	c.pos += end
	return true
}

// walk goes through a value that sonic refused, to name the fault, or to find that it is only one
// of Python's own numbers.
func (c *cursor) walk(depth int) {
	switch {
	case depth >= maxDepth:
		c.fail(fmt.Sprintf("nested more than %d deep", maxDepth))
	case c.open('{'):
		for c.more('}') {
			c.key()
			c.walk(depth + 1)
		}
	case c.open('['):
		for c.more(']') {
			c.walk(depth + 1)
		}
	case c.scan():
	case c.peek() == '"':
		c.fail("a string is not closed")
	default:
		for _, word := range [...]string{"NaN", "Infinity", "-Infinity"} {
			if bytes.HasPrefix(c.data[c.pos:], []byte(word)) {
				c.pos += len(word)
				return
			}
		}
		c.fail("expected a value")
	}
}

// stringEnd returns the position after the string that opens at start. Most end at their first
// quote. In the rest, such as code, quotes come too thick to stop at each.
func stringEnd(data []byte, start int) int {
	if next := bytes.IndexByte(data[start+1:], '"'); next >= 0 && data[start+next] != '\\' {
		return start + next + 2
	}
	if from, end := decoder.Skip(data[start:]); from == 0 {
		return min(start+end, len(data))
	}
	return len(data)
}

func hex4(p []byte) (r rune, ok bool) {
	if len(p) < 4 {
		return 0, false
	}
	for _, c := range p[:4] {
		switch {
		case '0' <= c && c <= '9':
			r = r<<4 | rune(c-'0')
		case 'a' <= c|0x20 && c|0x20 <= 'f':
			r = r<<4 | rune(c|0x20-'a'+10)
		default:
			return 0, false
		}
	}
	return r, true
}

// view reads bytes as a string without copying. It must not outlive them.
func view(p []byte) string { return unsafe.String(unsafe.SliceData(p), len(p)) }

// text returns the content of a JSON string. It may alias raw.
func text(raw []byte) (string, bool) {
	if len(raw) < 2 || raw[0] != '"' {
		return "", false
	}
	content := raw[1 : len(raw)-1]
	if bytes.IndexByte(content, '\\') < 0 {
		return view(content), true
	}
	s, err := unquote.String(view(content))
	return s, err == 0
}

// truth reads a boolean as loosely as the engines' request models do.
func truth(raw []byte) bool {
	switch string(raw) {
	case "true", "1", "1.0":
		return true
	}
	s, quoted := text(raw)
	if !quoted {
		return false
	}
	for _, word := range [...]string{"true", "1", "yes", "on", "t", "y"} {
		if len(s) == len(word) && bytes.EqualFold([]byte(s), []byte(word)) {
			return true
		}
	}
	return false
}

// count reads a number that is not negative, in quotes or not.
func count(raw []byte) (n int, ok bool) {
	s, quoted := text(raw)
	if !quoted {
		s = view(raw)
	}
	if s == "" || s[0] < '0' || s[0] > '9' {
		return 0, false
	}
	// Nearly all are a few digits, which the general parser is slow to read.
	for i := 0; i < 9 && '0' <= s[i] && s[i] <= '9'; i++ {
		if n = 10*n + int(s[i]-'0'); i+1 == len(s) {
			return n, true
		}
	}
	f, err := strconv.ParseFloat(s, 64)
	return int(min(f, 1<<40)), err == nil
}

// member returns the last value under key in an object, or nil if there is none or it is null.
func member(object []byte, key string) (value []byte) {
	if len(object) == 0 {
		return nil
	}
	c := cursor{data: object}
	if !c.open('{') {
		return nil
	}
	for c.more('}') {
		if name, raw := c.key(), c.value(); name == key {
			value = raw
		}
	}
	return unlessNull(value)
}

func unlessNull(raw []byte) []byte {
	if string(raw) == "null" {
		return nil
	}
	return raw
}

// firstItem returns the first byte of an array's first item, or 0.
func firstItem(array []byte) byte {
	if len(array) == 0 {
		return 0
	}
	c := cursor{data: array}
	if !c.open('[') || !c.more(']') {
		return 0
	}
	return c.peek()
}
