package openai

import (
	"bytes"
	"encoding/binary"
)

// nextSuspect returns the position of the first byte that is below lowest, or is a backslash followed
// by anything but n, t, a quote or a backslash. It is len(p) if there is none.
//
// Prompts are mostly plain text and those four escapes, so one pass finds little to look at twice.
// skipPlain does the bulk of it: it may stop early, but never passes a suspect.
func nextSuspect(p []byte, lowest byte) int {
	for i := 0; i < len(p); {
		i += skipPlain(p[i:], lowest)
		for end := min(i+8, len(p)); i < end; i++ {
			if p[i] < lowest || p[i] == '\\' && (i+1 == len(p) || !isCommonEscape(p[i+1])) {
				return i
			}
		}
	}
	return len(p)
}

func isCommonEscape(b byte) bool { return b == 'n' || b == '"' || b == '\\' || b == 't' }

// skipPlainWords is skipPlain for any processor. It stops at a word that has any backslash.
func skipPlainWords(p []byte, lowest byte) (i int) {
	const ones, high = 0x0101010101010101, 0x8080808080808080
	for ; i+8 <= len(p); i += 8 {
		word := binary.LittleEndian.Uint64(p[i:])
		slash := word ^ '\\'*ones
		if ((word-uint64(lowest)*ones)&^word|(slash-ones)&^slash)&high != 0 {
			break
		}
	}
	return i
}

// checkStrings finds the faults inside strings, which sonic's scanner passes over. It also
// reports whether the body has any escape that another encoder might not have used.
// The structure must already be known to be sound.
func (c *cursor) checkStrings() (optionalEscapes bool) {
	data, lowest := c.data, byte(' ')
	for i := nextSuspect(data, lowest); i < len(data); i += 1 + nextSuspect(data[i+1:], lowest) {
		if data[i] != '\\' {
			// It may be white space between values, which is settled below.
			lowest = 0
			continue
		}
		if isEscaped(data, i) {
			continue
		}
		switch data[i+1] {
		case 'r', 'b', 'f':
			continue
		case '/', 'u':
			optionalEscapes = true
			if _, ok := hex4(data[i+2:]); ok || data[i+1] == '/' {
				continue
			}
		}
		c.pos = i
		c.fail("a string has an invalid escape")
		return false
	}
	if lowest == 0 {
		c.checkControls()
	}
	return optionalEscapes
}

func (c *cursor) checkControls() {
	for i := 0; ; {
		start := bytes.IndexByte(c.data[i:], '"')
		if start < 0 {
			return
		}
		start += i
		if i = stringEnd(c.data, start); hasControl(c.data[start:i]) {
			c.pos = start
			c.fail("an unescaped line break or control character is in the string")
			return
		}
	}
}

// hasControl reports whether any byte is below 0x20, looking at 32 at a time.
func hasControl(p []byte) bool {
	const low, high = 0x2020202020202020, 0x8080808080808080
	var seen uint64
	for ; len(p) >= 32; p = p[32:] {
		a, b := binary.LittleEndian.Uint64(p), binary.LittleEndian.Uint64(p[8:])
		c, d := binary.LittleEndian.Uint64(p[16:]), binary.LittleEndian.Uint64(p[24:])
		seen |= (a-low)&^a | (b-low)&^b | (c-low)&^c | (d-low)&^d
	}
	for _, b := range p {
		if b < 0x20 {
			return true
		}
	}
	return seen&high != 0
}

// isEscaped reports whether an odd number of backslashes comes before a byte inside a string.
func isEscaped(data []byte, i int) bool {
	escapes := 0
	for data[i-1-escapes] == '\\' {
		escapes++
	}
	return escapes%2 == 1
}
