package slicer

import (
	"cmp"
	"errors"
	"slices"

	"warmpath/tokenpool/native"
)

// prove keeps each rule only if cutting a trial text everywhere that it allows changes no id.
func (s *Slicer) prove() error {
	text := trialText(s.tokenizer.Pipeline().AddedTokens)
	whole, err := s.tokenizer.Encode(nil, text, false)
	if err != nil {
		return err
	}
	var proved rule
	candidates := s.cuts.rules
	for r := rule(1); r <= candidates; r <<= 1 {
		if candidates&r == 0 {
			continue
		}
		s.cuts.rules = proved | r
		sliced, err := s.encodeAtEveryCut(text, r)
		if err != nil && !errors.Is(err, errAnchor) {
			return err
		}
		if slices.Equal(sliced, whole) {
			proved |= r
		}
	}
	s.cuts.rules = proved
	return nil
}

func (s *Slicer) encodeAtEveryCut(text []byte, rules rule) ([]uint32, error) {
	var all []uint32
	start := 0
	for end := 1; end <= len(text); end++ {
		if end < len(text) && s.cuts.at(text, end)&rules == 0 {
			continue
		}
		ids, err := s.encode(nil, text, start, end)
		if err != nil {
			return nil, err
		}
		all, start = append(all, ids...), end
	}
	return all, nil
}

// trialText puts every fragment next to every other, with one added token of each kind among them.
func trialText(added []native.AddedToken) []byte {
	fragments := []string{
		"the", " of", "It's", "7", " 1234", "\n", "\n\n", " \n", ".\n", "\r\n", "\n\nThe", "  ", "\t",
		`",`, "()", ": ", "];", "{", "中文", "，", "。\n", "です", " мир", "e\u0301", "🙂",
	}
	added = slices.SortedFunc(slices.Values(added), func(a, b native.AddedToken) int { return cmp.Compare(a.Content, b.Content) })
	seen := map[native.AddedToken]bool{}
	for _, token := range added {
		kind := token
		kind.Content = ""
		if !seen[kind] {
			seen[kind] = true
			fragments = append(fragments, token.Content, token.Content+"\n")
		}
	}
	var text []byte
	for _, first := range fragments {
		for _, second := range fragments {
			text = append(append(text, first...), second...)
		}
	}
	return text
}
