package resume

import (
	"bytes"
	"slices"
	"sort"
	"strconv"
	"strings"
	"unicode"

	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

const (
	// maxSteps bounds the search for a token to go on from, in each direction.
	maxSteps = 32
	// replacement is what the bytes of an unfinished character decode to.
	replacement = "\ufffd"
)

// A Decoder returns the text of token ids, special tokens included, as the next engine reads them.
type Decoder func(ids []uint32) (string, error)

// A seam is where the next engine takes over.
//
// An engine's ids run ahead of its text, which it holds back for a stop string, a tag or white space. So the
// client's text may end inside a token. The seam then lies after that token, and the client is owed the
// rest of it, or before, and the next engine must repeat the overlap.
type seam struct {
	tokens int
	// raw is the text of those tokens.
	raw string
	// field is that of the client's last text, or fields if it has had none.
	field   field
	owed    string
	overlap [fields]string
}

// Continue returns the body that makes an engine go on from what the client has had, and the transcript of
// its response. body is the request as that engine would get it. t must be Resumable, and stays as it is.
//
// decode is called from here, and from the new transcript's Sift until that has reported output.
func (t *Transcript) Continue(body []byte, decode Decoder) (_ []byte, _ *Transcript, err error) {
	next := &Transcript{terms: t.terms, answer: t.answer, begun: true}
	var said [fields]string
	for f, text := range t.texts {
		next.texts[f] = slices.Clone(text[:t.given.lengths[f]])
		said[f] = string(next.texts[f])
	}
	j := &join{seam: seam{field: fields}, decode: decode}
	if said != [fields]string{} {
		j.tokens, j.field = t.given.tokens, content
		if said[content] == "" {
			j.field = reasoning
		}
	}
	next.hidesUsage = t.terms.By == dialect.ByTextWithUsage && !bytes.Equal(openai.Member(openai.Member(body, "stream_options"), "include_usage"), yes)
	edits := []openai.Edit{t.terms.ask(body, true)}
	switch {
	case t.terms.By == dialect.ByIDs:
		search := search{terms: t.terms, ids: t.ids[:j.tokens], said: said, decode: decode}
		if err := search.place(&j.seam); err != nil {
			return nil, nil, err
		}
		next.ids, next.carriedThought = slices.Clone(t.ids[:j.tokens]), search.thought(j.tokens, t.given.reasoningTo)
		if search.err != nil {
			return nil, nil, search.err
		}
		j.prompt = appendToList(slices.Clone(t.prompt), next.ids)
		edits = append(edits, t.terms.promptOfIDs(j.prompt))
	case j.field == fields:
		j.promptFits = true
	default:
		edits = append(edits, t.terms.promptWithText(body, said)...)
	}
	next.join, next.carried, next.tokens = j, j.tokens, j.tokens
	next.given.tokens, next.given.reasoningTo = j.tokens, min(t.given.reasoningTo, j.tokens)
	next.latest = next.given
	return openai.Rewrite(body, append(edits, t.terms.lessTokens(body, j.tokens)...)...), next, nil
}

// appendToList adds ids to a JSON list that isn't empty.
func appendToList(list []byte, ids []uint32) []byte {
	list = list[:len(list)-1]
	for _, id := range ids {
		list = strconv.AppendUint(append(list, ','), uint64(id), 10)
	}
	return append(list, ']')
}

// A search finds the seam among an answer's ids.
type search struct {
	terms  *terms
	ids    []uint32
	said   [fields]string
	decode Decoder

	// The reasoning lies between these offsets in the text of all the ids.
	thoughtFrom, thoughtTo int
	// decoded holds the text of so many ids. err is the first from decode.
	decoded map[int]string
	err     error
}

func (s *search) text(tokens int) string {
	text, known := s.decoded[tokens]
	if !known && s.err == nil {
		text, s.err = s.decode(s.ids[:tokens])
		s.decoded[tokens] = text
	}
	return text
}

// place sets all of a seam but its field.
func (s *search) place(at *seam) error {
	s.decoded = map[int]string{0: ""}
	all := s.text(len(s.ids))
	// end is where the client's text ends in all, as far as that is certain. The rest must be repeated.
	end, last := 0, reasoning
	for f, text := range s.said {
		if text == "" {
			continue
		}
		n := locate(all[end:], text, end == 0)
		if n == 0 {
			copy(at.overlap[f:], s.said[f:])
			break
		}
		end, last = end+n, field(f)
		if last == reasoning {
			// The white space inside its tags counts as reasoning, whether or not the client got it.
			s.thoughtFrom = len(strings.TrimRightFunc(all[:end-len(trimLeft(text))], unicode.IsSpace))
			s.thoughtTo = len(all) - len(trimLeft(all[end:]))
		}
	}
	at.tokens = 0
	found := end == 0
	if !found {
		// Each token after the first that reaches the end adds a byte or more.
		first := s.reach(end, len(s.ids)-(len(all)-end), len(s.ids))
		found = s.after(at, first, end) || s.before(at, first, end, last)
	}
	if s.err == nil && !found {
		return inexact("no token lies near the end of the client's text")
	}
	return s.err
}

// reach returns the fewest tokens, from least to most, whose whole characters fill so many bytes.
func (s *search) reach(length, least, most int) int {
	least, most = max(least, 0), min(most, len(s.ids))
	return least + sort.Search(most-least, func(i int) bool { return len(strings.TrimRight(s.text(least+i), replacement)) >= length })
}

// thought returns how many of the tokens before the seam are reasoning, which ends near a given token.
func (s *search) thought(seam, near int) int {
	if s.thoughtTo == 0 {
		return 0
	}
	if s.said[content] != "" {
		seam = min(seam, s.reach(s.thoughtTo, near-maxSteps, near+maxSteps))
	}
	return max(0, seam-s.reach(s.thoughtFrom, 0, maxSteps))
}

// locate returns where text ends in raw, or 0 if it is absent or could be in more than one place. Parsers drop
// tags and white space before it, and some decoders the first space.
func locate(raw, text string, atStart bool) int {
	if atStart && strings.HasPrefix(raw, text) {
		return len(text)
	}
	text = trimLeft(text)
	at := strings.Index(raw, text)
	if text == "" || at < 0 || at != strings.LastIndex(raw, text) {
		return 0
	}
	return at + len(text)
}

// canFollow reports whether an engine can go on after so many tokens. One that starts inside a character
// decodes its whole prompt into the answer.
func (s *search) canFollow(tokens int) bool {
	text := s.text(tokens)
	return s.err == nil && (s.terms.limit == 0 || tokens < s.terms.limit) && strings.HasPrefix(s.text(len(s.ids)), text) &&
		!strings.HasSuffix(text, replacement) && !s.terms.endsInsideStop([]byte(text[max(0, len(text)-maxStopBytes):]))
}

// after looks from the first token that reaches the end of the client's text onwards.
func (s *search) after(at *seam, first, end int) bool {
	repeats := at.overlap != [fields]string{}
	for tokens := first; tokens <= min(len(s.ids), first+maxSteps); tokens++ {
		text := s.text(tokens)
		if len(text) < end {
			continue
		}
		rest := text[end:]
		if strings.ContainsFunc(strings.TrimRight(rest, replacement), mayBeginTag) || repeats && trimLeft(rest) != "" {
			return false
		}
		if s.canFollow(tokens) {
			if at.tokens, at.raw = tokens, text; !repeats {
				at.owed = rest
			}
			return true
		}
	}
	return false
}

// before looks back from there.
func (s *search) before(at *seam, first, end int, f field) bool {
	for tokens := first - 1; tokens >= max(0, first-maxSteps); tokens-- {
		if text := s.text(tokens); len(text) <= end && s.canFollow(tokens) {
			repeated := min(end-len(text), len(s.said[f]))
			at.tokens, at.raw, at.overlap[f] = tokens, text, s.said[f][len(s.said[f])-repeated:]
			return true
		}
	}
	return false
}

// mayBeginTag reports the characters with which a parser's tags, or a tool call, may begin.
func mayBeginTag(r rune) bool { return strings.ContainsRune("<[{`◁＜", r) }

func trimLeft(s string) string { return strings.TrimLeftFunc(s, unicode.IsSpace) }
