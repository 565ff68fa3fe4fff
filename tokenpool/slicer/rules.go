package slicer

import (
	"bytes"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"warmpath/tokenpool/native"
)

// rule is a set of kinds of place where text may be cut without changing its ids.
type rule uint8

const (
	beforeAddedToken rule = 1 << iota
	afterWord             // after a letter or digit, before a space and a letter
	beforeMark            // after a letter or digit, before punctuation

	textRules = afterWord | beforeMark
)

var ruleNames = [...]string{"added-token", "word", "punctuation"}

func (r rule) names() []string {
	var names []string
	for bit, name := range ruleNames {
		if r&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	return names
}

// pairSet is a set of pairs of neighbouring bytes.
type pairSet [1 << 16 / 64]uint64

func (s *pairSet) add(a, b byte)      { s[int(a)<<2|int(b>>6)] |= 1 << (b & 63) }
func (s *pairSet) has(a, b byte) bool { return s[int(a)<<2|int(b>>6)]&(1<<(b&63)) != 0 }

// cuts knows where one tokenizer's text may be cut.
type cuts struct {
	rules rule
	// needsAnchor is set if the tokenizer marks the start of its input, as SentencePiece does.
	needsAnchor bool
	// noCut holds the pairs that may lie inside an added token. noTextCut also holds those that
	// only a cut before an added token may part.
	noCut, noTextCut pairSet
	// added holds the added tokens that may be cut before; lengths has theirs, by first byte.
	added   map[string]bool
	lengths [256][]int
	// firstBytes and firstPairs are how they begin.
	firstBytes []byte
	firstPairs pairSet
}

func newCuts(pipeline *native.Pipeline) *cuts {
	c := &cuts{rules: beforeAddedToken, added: map[string]bool{}}
	c.readAddedTokens(pipeline.AddedTokens)
	normalizers, preTokenizers := flatten(pipeline.Normalizer), flatten(pipeline.PreTokenizer)
	if pipeline.ByteFallback && isSentencePiece(normalizers, preTokenizers) {
		c.enableSentencePiece(pipeline, append(normalizers, preTokenizers...))
	} else {
		c.rules |= byteLevelRules(normalizers, preTokenizers)
	}
	return c
}

func (c *cuts) readAddedTokens(tokens []native.AddedToken) {
	var contextual []string
	for _, token := range tokens {
		text := token.Content
		if text == "" {
			continue
		}
		for i := 1; i < len(text); i++ {
			c.noCut.add(text[i-1], text[i])
			c.noTextCut.add(text[i-1], text[i])
		}
		dependsOnLeft := token.LStrip || token.SingleWord || token.Normalized
		for other := range 256 {
			c.noTextCut.add(text[len(text)-1], byte(other))
			if token.SingleWord {
				c.noCut.add(text[len(text)-1], byte(other))
			}
			if dependsOnLeft {
				c.noTextCut.add(byte(other), text[0])
			}
		}
		if dependsOnLeft {
			contextual = append(contextual, text)
		} else if first, _ := utf8.DecodeRuneInString(text); !unicode.IsSpace(first) {
			c.added[text] = true
		}
	}
	// The longest token wins, so one that starts a contextual token is contextual too.
	for _, text := range contextual {
		for end := range text {
			delete(c.added, text[:end])
		}
	}
	for text := range c.added {
		if c.lengths[text[0]] == nil {
			c.firstBytes = append(c.firstBytes, text[0])
		}
		for second := range 256 {
			if len(text) == 1 || text[1] == byte(second) {
				c.firstPairs.add(text[0], byte(second))
			}
		}
		if lengths := &c.lengths[text[0]]; !slices.Contains(*lengths, len(text)) {
			*lengths = append(*lengths, len(text))
		}
	}
}

// enableSentencePiece allows cuts in a BPE that merges across words. Two characters that are
// neighbours in no token of the vocabulary are never merged.
func (c *cuts) enableSentencePiece(pipeline *native.Pipeline, stages []*native.Stage) {
	c.rules |= textRules
	c.needsAnchor = slices.ContainsFunc(stages, func(s *native.Stage) bool {
		return s.Type == "Prepend" || s.Type == "Metaspace" && s.PrependScheme != "never"
	})
	for _, pair := range pipeline.VocabularyPairs {
		first, second := byte(pair>>8), byte(pair)
		c.noTextCut.add(first, second)
		if c.needsAnchor && first == anchor[0] {
			for other := range 256 {
				c.noTextCut.add(byte(other), second)
			}
		}
	}
}

// at returns the enabled rule that allows a cut before text[i], or zero. 0 < i < len(text).
func (c *cuts) at(text []byte, i int) rule {
	before, after := text[i-1], text[i]
	if c.lengths[after] != nil && c.rules&beforeAddedToken != 0 && !c.noCut.has(before, after) && c.startsWithAddedToken(text[i:]) {
		return beforeAddedToken
	}
	var found rule
	switch after {
	case ' ':
		if endsWord(text[:i]) && startsWithLetter(text[i+1:]) {
			found = afterWord
		}
	case '"', ',', ';', ':', '(', ')', '[', ']', '{', '}':
		if isASCIIWord(before) {
			found = beforeMark
		}
	case 0xe3, 0xef:
		mark, _ := utf8.DecodeRune(text[i:])
		if last, _ := utf8.DecodeLastRune(text[:i]); strings.ContainsRune("，。、；：！？", mark) && unicode.IsLetter(last) {
			found = beforeMark
		}
	}
	if found == 0 || c.noTextCut.has(before, after) {
		return 0
	}
	return found & c.rules
}

// firstAddedToken returns the first cut before an added token from start on, or else limit. 0 < start.
func (c *cuts) firstAddedToken(text []byte, start, limit int) int {
	for _, first := range c.firstBytes {
		for i := start; i < limit; i++ {
			skipped := bytes.IndexByte(text[i:limit], first)
			if skipped < 0 {
				break
			}
			if i += skipped; c.at(text, i) == beforeAddedToken {
				limit = i
			}
		}
	}
	return limit
}

func (c *cuts) startsWithAddedToken(text []byte) bool {
	if len(text) > 1 && !c.firstPairs.has(text[0], text[1]) {
		return false
	}
	for _, length := range c.lengths[text[0]] {
		if length <= len(text) && c.added[string(text[:length])] {
			return true
		}
	}
	return false
}

func isASCIIWord(b byte) bool { return b|0x20-'a' < 26 || b-'0' < 10 }

func startsWithLetter(text []byte) bool {
	first, _ := utf8.DecodeRune(text)
	return unicode.IsLetter(first)
}

func endsWord(text []byte) bool {
	if last := text[len(text)-1]; last < utf8.RuneSelf {
		return isASCIIWord(last)
	}
	last, _ := utf8.DecodeLastRune(text)
	return unicode.IsLetter(last)
}

// isAnchored reports whether the slice that starts at text[i] must be encoded behind the anchor.
func (c *cuts) isAnchored(text []byte, i int) bool {
	return c.needsAnchor && i > 0 && c.at(text, i) != beforeAddedToken
}

// anchor takes the mark that a SentencePiece tokenizer puts at the start of its input.
const anchor = "\n"
