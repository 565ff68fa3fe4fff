package resume

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

// maxTagBytes bounds the tags between an answer's reasoning and its content.
const maxTagBytes = 64

// A join is the test of whether a response continues the answer at its seam.
type join struct {
	seam
	decode Decoder
	// prompt is the list of ids that the engine was given.
	prompt []byte
	// promptFits is set once the engine has shown that it continues that prompt, and textFits once its first text has.
	promptFits, textFits bool
	doubt                error
}

// checkPrompt takes the ids that a chunk says were the prompt. An engine ignores ours in some cases.
func (j *join) checkPrompt(ids []byte) {
	if !j.promptFits && !bytes.Equal(ids, j.prompt) {
		j.doubt = inexact("the next engine used another prompt")
	}
	j.promptFits = true
}

// checkPromptLength is checkPrompt for text. An engine that closed the message and opened another has more
// tokens than the answer so far, and one that dropped a part of it has fewer. Encoding the text anew saves a few.
func (j *join) checkPromptLength(got, prompt, carried int) {
	if extra := got - prompt - carried; extra > 2 || extra < -2-carried/50 || got <= prompt {
		j.doubt = inexact(fmt.Sprintf("the next engine's prompt has %d tokens, and not %d", got, prompt+carried))
	}
	j.promptFits = true
}

// admit tests a chunk that comes before the join, and reports whether it holds anything new for the client.
func (t *Transcript) admit(c *chunk, counted bool) (isNew bool) {
	j := t.join
	switch {
	case j.doubt != nil || j.textFits:
	case j.field == fields:
		j.textFits = true
	case j.overlap != [fields]string{}:
		j.doubt = j.dropOverlap(c)
	case c.hasAnswer():
		if j.doubt = t.checkText(c); j.doubt == nil {
			t.payOwed(c)
		}
		j.textFits = true
	}
	if j.doubt != nil {
		t.fail(j.doubt)
		return false
	}
	if j.promptFits && j.textFits && (counted || !c.hasText()) {
		t.join, t.output = nil, true
	}
	if t.opened {
		c.replace(c.role, null)
	}
	return c.hasAnswer() || c.choices == 0 || !t.opened
}

// dropOverlap takes out of a chunk the text that the client has had, which must come again as it was.
func (j *join) dropOverlap(c *chunk) error {
	for f, text := range c.texts {
		if text == "" {
			continue
		}
		n := min(len(text), len(j.overlap[f]))
		same := text[:n] == j.overlap[f][:n] && (field(f) == reasoning || j.overlap[reasoning] == "")
		j.overlap[f] = j.overlap[f][n:]
		if !same || n < len(text) && field(f) < j.field {
			return inexact("the next engine did not repeat the client's last text")
		}
		c.texts[f] = text[n:]
		c.replace(c.values[f], openai.Quote(text[n:]))
	}
	if j.textFits = j.overlap == [fields]string{}; !j.textFits && c.hasAnswer() {
		return inexact("the next engine went on before it had repeated the client's last text")
	}
	return nil
}

// checkText tests the first chunk that holds part of an answer.
func (t *Transcript) checkText(c *chunk) error {
	j, f := t.join, content
	if c.texts[reasoning] != "" {
		f = reasoning
	}
	text := c.texts[f]
	if f < j.field {
		return inexact("the next engine took content for reasoning")
	}
	if t.terms.By != dialect.ByIDs {
		if said := string(t.texts[f]); t.repeats(text, said) || t.repeats(text, trimLeft(said)) {
			return inexact("the next engine repeats the answer's start")
		}
		return nil
	}
	// The engine's parsers start afresh, and may not know which part of an answer the prompt ends in.
	// So what they made of the first tokens is compared with the tokens themselves.
	all, err := j.decode(t.ids)
	if err != nil {
		return err
	}
	raw, ok := strings.CutPrefix(all, j.raw)
	dropped, fits := t.explain(c, f, raw)
	if !ok || !fits {
		return inexact("the next engine's parser did not take up where the last one stopped")
	}
	j.owed += dropped
	return nil
}

// repeats reports whether a continuation's first text begins with all that was said. Only a single token may
// simply have come twice.
func (t *Transcript) repeats(text, said string) bool {
	return said != "" && strings.HasPrefix(text, said) && (len(text) > len(said) || t.carried > 1)
}

// explain reports whether raw, the text of a continuation's first tokens, accounts for its first chunk. dropped is
// white space that a parser leaves out at an answer's start, but not in its middle.
func (t *Transcript) explain(c *chunk, f field, raw string) (dropped string, fits bool) {
	text, at := c.texts[f], t.join.field
	words, rawWords := trimLeft(text), trimLeft(raw)
	space, rawSpace := text[:len(text)-len(words)], raw[:len(raw)-len(rawWords)]
	first, _ := utf8.DecodeRuneInString(rawWords)
	tagged := rawWords != "" && mayBeginTag(first)
	switch {
	case text != "" && f == at && words == "":
		return "", strings.HasPrefix(raw, text)
	case text != "" && f == at:
		dropped, fits = strings.CutSuffix(rawSpace, space)
		return dropped, fits && strings.HasPrefix(rawWords, words)
	case text != "":
		return "", tagged && (words == "" || strings.Index(rawWords, words) > 0) && len(rawWords) <= maxTagBytes+maxStopBytes*min(len(t.terms.stops), 1)+len(text)
	case c.calls && at == content:
		return rawSpace, tagged
	case c.calls:
		return "", tagged
	}
	stopped := slices.ContainsFunc(t.terms.stops, func(stop string) bool { return strings.HasPrefix(raw, stop) })
	return "", stopped || strings.Trim(rawWords, replacement) == "" || tagged && len(rawWords) <= maxTagBytes
}

// payOwed makes an event of the text between the client's and the continuation's, to go before the chunk.
func (t *Transcript) payOwed(c *chunk) {
	f, text := t.join.field, t.join.owed
	if f == reasoning && c.texts[reasoning] == "" {
		// It was held back because white space at the end of the reasoning is dropped.
		text = strings.TrimRightFunc(text, unicode.IsSpace)
	}
	if text == "" {
		return
	}
	t.texts[f] = append(t.texts[f], text...)
	t.latest.lengths[f] = len(t.texts[f])
	choice := `"text":%s`
	switch {
	case f == reasoning && t.spellsContent:
		choice = `"delta":{"reasoning_content":%s}`
	case f == reasoning:
		choice = `"delta":{"reasoning":%s}`
	case t.terms.chat:
		choice = `"delta":{"content":%s}`
	}
	t.held = fmt.Appendf(t.held, `data: {"id":%s,"object":%s,"created":%s,"model":%s,"choices":[{"index":0,`+choice+`,"logprobs":null,"finish_reason":null}]}`+"\n\n",
		orNull(t.id), orNull(c.object), orNull(t.created), orNull(c.model), openai.Quote(text))
}

func orNull(value []byte) []byte {
	if value == nil {
		return null
	}
	return value
}
