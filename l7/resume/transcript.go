// Package resume lets one engine go on with a streamed answer that another began. It does no I/O.
//
// A Transcript stands between an engine and the client. It notes what the client has had, takes out what
// only the balancer asked for, and holds back what could not be continued if the engine died next.
// Transcript.Continue (seam.go) makes the request for the next engine, and a transcript of its response,
// which gives the client nothing until that is seen to fit (join.go). Whatever is in doubt is ErrInexact.
package resume

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"unicode"
	"unicode/utf8"

	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

const (
	// maxEventBytes has room for the ids of a prompt of two million tokens.
	maxEventBytes = 16 << 20
	// keptBufferBytes is the most scratch memory that a stream keeps between events.
	keptBufferBytes = 4 << 10
)

// ErrInexact means that a continuation might not be the rest of the same answer.
var ErrInexact = errors.New("the answer can't be continued exactly")

var errEventTooLong = fmt.Errorf("it sent an event of more than %d bytes", maxEventBytes)

func inexact(why string) error { return fmt.Errorf("%w: %s", ErrInexact, why) }

// An EngineError is an error event in the middle of an answer.
type EngineError struct{ Status int }

func (e *EngineError) Error() string {
	return fmt.Sprint("it sent an error event of status ", e.Status)
}

// A Transcript follows one engine's response, as part of one client's answer.
type Transcript struct {
	terms *terms
	answer
	// carried is how many of the answer's tokens this engine got as part of its prompt. carriedThought of them are reasoning.
	carried, carriedThought int
	// hidesUsage is set if only the balancer asked for the closing usage.
	hidesUsage bool
	// join is set until a continuation is seen to fit.
	join *join

	// partial is the start of an event. held are whole ones that the client is not to get yet, and out those that it is.
	partial, held, out []byte
	// ending is set from a tool call or a reason for finishing on. The rest is then held until the stream
	// is whole: an engine that began inside a call would send the remainder as content.
	ending bool
	// begun is set by the first chunk, finished by a reason for finishing, and whole by [DONE].
	begun, finished, whole bool
	// abandoned is set once the answer can't be continued. Events are then only edited.
	abandoned bool
	fault     error
	output    bool
}

// answer is what engines have generated for the client so far.
type answer struct {
	// id and created are JSON values of the first chunk.
	id, created []byte
	// prompt is a JSON list of ids.
	prompt       []byte
	promptTokens int
	ids          []uint32
	texts        [fields][]byte
	// spellsContent is set if the reasoning comes as reasoning_content.
	spellsContent bool
	// opened is set once the client has had a chunk, which gave it the role.
	opened bool
	// latest is where the last event with text ended, and given the last of those that the client has had.
	latest, given position
	tokens        int
}

// A position is a place in an answer.
type position struct {
	tokens  int
	lengths [fields]int
	// reasoningTo is the count of tokens at the last event with reasoning.
	reasoningTo int
}

// Begin returns the body to send in the place of a request's, and a transcript for its response. If the
// answer could not be continued, those are the same body and nil.
func Begin(route *openai.Route, body []byte, how dialect.Continuation) ([]byte, *Transcript) {
	t, ok := readTerms(route, body, how)
	if !ok {
		return body, nil
	}
	return openai.Rewrite(body, t.ask(body, false)), &Transcript{terms: t}
}

// Resumable reports whether the answer could be continued from here.
func (t *Transcript) Resumable() bool { return t.begun && !t.abandoned && !t.whole }

// Abandoned reports whether it never can be.
func (t *Transcript) Abandoned() bool { return t.abandoned }

// Whole reports whether the client has had the answer's last event.
func (t *Transcript) Whole() bool { return t.whole }

// Fault is why the response can't go on, or nil. What showed that is held until Abandon.
func (t *Transcript) Fault() error { return t.fault }

// Tokens is about how many the client has had.
func (t *Transcript) Tokens() int { return t.given.tokens }

// Size is the memory that the transcript holds, in bytes.
func (t *Transcript) Size() int {
	return cap(t.prompt) + 4*cap(t.ids) + cap(t.texts[reasoning]) + cap(t.texts[content]) + cap(t.partial) + cap(t.held)
}

// Abandon gives up continuing the answer. The next Sift returns all that was held, unless there is still a Fault.
func (t *Transcript) Abandon() {
	if t.join != nil {
		t.fail(inexact("the next engine sent something other than an answer"))
		return
	}
	if t.abandoned = true; !errors.Is(t.fault, errEventTooLong) {
		t.fault = nil
	}
	t.prompt, t.ids, t.texts = nil, nil, [fields][]byte{}
}

func (t *Transcript) fail(cause error) {
	if t.fault == nil {
		t.fault = cause
	}
}

// Sift takes the next piece of the engine's body, and returns whole events for the client. They are valid
// until the next call. output is set if the answer has grown, even if that is held back.
func (t *Transcript) Sift(p []byte, ended bool) (events []byte, output bool) {
	t.out, t.output = scratch(t.out), false
	if t.abandoned {
		t.release()
	}
	searched := len(t.partial)
	if searched > 0 {
		t.partial = append(t.partial, p...)
		p = t.partial
	}
	rest := p
	for n := eventEnd(rest, searched); n > 0; n = eventEnd(rest, 0) {
		t.read(rest[:n])
		rest = rest[n:]
	}
	if searched == 0 || len(rest) < len(p) {
		t.partial = append(scratch(t.partial), rest...)
	}
	if len(t.partial) > maxEventBytes {
		t.partial = nil
		t.fault = errEventTooLong
	}
	if ended {
		t.end()
	}
	return t.out, t.output
}

func scratch(buffer []byte) []byte {
	if cap(buffer) > keptBufferBytes {
		return nil
	}
	return buffer[:0]
}

// end takes the proper end of the engine's body.
func (t *Transcript) end() {
	if last := t.partial; len(last) > 0 && t.fault == nil {
		// A client would take an event that lacks only its blank line. Any other may hold what it must not see.
		data := dataOf(last)
		isChunk := new(chunk).parse(last, data)
		if isChunk && !t.abandoned && !t.finished {
			// Another engine's events may follow.
			last = append(bytes.TrimRight(last, "\r\n"), "\n\n"...)
		}
		if isChunk || string(data) == "[DONE]" || openai.ErrorStatus(data) != 0 {
			t.read(last)
		}
		t.partial = nil
	}
	t.settle()
}

// settle comes when the engine has said that there is no more.
func (t *Transcript) settle() {
	switch {
	case t.fault != nil || t.whole:
	case t.join != nil:
		t.fail(errors.New("its stream ended before it had continued the answer"))
	case t.begun && !t.finished && !t.abandoned:
		t.fail(errors.New("its stream ended before the answer did"))
	default:
		t.whole = t.begun
		t.release()
	}
}

func (t *Transcript) release() {
	t.out, t.opened = append(t.out, t.held...), t.opened || len(t.held) > 0
	t.held, t.given = scratch(t.held), t.latest
}

// read takes one whole event.
func (t *Transcript) read(raw []byte) {
	var c chunk
	data := dataOf(raw)
	switch {
	case data == nil && isComment(raw):
		if t.join == nil {
			t.out = append(t.out, raw...)
		}
		return
	case string(data) == "[DONE]":
		t.held = append(t.held, raw...)
		t.settle()
	case c.parse(raw, data) && (!c.foreign || openai.ErrorStatus(data) == 0):
		t.readChunk(&c)
	default:
		t.held = append(t.held, raw...)
		if status := openai.ErrorStatus(data); t.Resumable() && (status >= 500 || status == http.StatusTooManyRequests) {
			t.fail(&EngineError{status})
		} else if t.fault == nil {
			t.Abandon()
		}
	}
	if t.abandoned && t.fault == nil {
		t.release()
	}
}

func (t *Transcript) readChunk(c *chunk) {
	if !t.begun {
		t.begun, t.id, t.created = true, slices.Clone(c.id), slices.Clone(c.created)
	}
	if reason := string(c.finish); !t.abandoned && (reason == `"abort"` || reason == `"error"`) {
		t.fail(errors.New("it aborted the answer"))
	}
	counted := false
	if !t.abandoned && t.fault == nil {
		counted = t.count(c)
	}
	if t.join != nil && (t.fault != nil || !t.admit(c, counted)) {
		return
	}
	t.output = t.output || t.join == nil
	if !t.abandoned && t.fault == nil {
		t.note(c)
	}
	t.finished = t.finished || c.finish != nil
	t.ending = t.ending || c.calls || t.finished
	if t.disguise(c) {
		t.held = c.appendTo(t.held)
	}
	if t.join == nil && t.fault == nil && !t.ending && t.canStopHere(counted) {
		t.release()
	}
}

// count follows the tokens, and reports whether the count now covers the chunk.
func (t *Transcript) count(c *chunk) bool {
	if c.foreign {
		t.Abandon()
		return false
	}
	if t.terms.By != dialect.ByIDs {
		prompt, output, ok := c.counts(t.terms.By == dialect.ByTextWithTimings)
		if ok {
			t.tokens = t.carried + output
			t.notePromptLength(prompt)
		}
		return ok
	}
	switch {
	case t.join != nil:
		t.join.checkPrompt(c.promptIDs)
	case t.prompt == nil && bytes.HasPrefix(c.promptIDs, []byte("[")) && len(c.promptIDs) > len("[]"):
		t.prompt, t.promptTokens = slices.Clone(c.promptIDs), bytes.Count(c.promptIDs, []byte(","))+1
	}
	ok := !c.hasAnswer()
	if c.ids != nil {
		t.ids, ok = c.appendIDs(t.ids)
		t.tokens = len(t.ids)
	}
	if !ok || t.prompt == nil {
		t.Abandon()
	}
	return ok
}

func (t *Transcript) notePromptLength(tokens int) {
	if t.join != nil && t.carried > 0 {
		t.join.checkPromptLength(tokens, t.promptTokens, t.carried)
	} else if t.promptTokens == 0 {
		t.promptTokens = tokens
	}
}

// note adds a chunk's text to the answer.
func (t *Transcript) note(c *chunk) {
	if c.texts[reasoning] != "" {
		if !t.terms.Reasoning || len(t.texts[content]) > 0 {
			t.Abandon()
			return
		}
		t.latest.reasoningTo, t.spellsContent = t.tokens, c.spellsContent
	}
	if c.texts[content] != "" && t.terms.constrained {
		t.Abandon()
		return
	}
	for f, text := range c.texts {
		t.texts[f] = append(t.texts[f], text...)
		t.latest.lengths[f] = len(t.texts[f])
	}
	if c.hasText() || t.terms.By != dialect.ByIDs && t.latest.lengths != t.given.lengths {
		t.latest.tokens = t.tokens
	}
}

// canStopHere reports whether the text so far could be continued, were the client to get it now.
func (t *Transcript) canStopHere(counted bool) bool {
	if t.terms.By == dialect.ByIDs || t.latest.lengths == t.given.lengths {
		return true
	}
	text := t.texts[content]
	if len(text) == 0 {
		text = t.texts[reasoning]
	}
	// Chat templates trim a message, and no engine takes a limit of no tokens.
	last, _ := utf8.DecodeLastRune(text)
	return counted && !unicode.IsSpace(last) && !t.terms.endsInsideStop(text) && (t.terms.limit == 0 || t.tokens < t.terms.limit)
}

// disguise edits a chunk into the one that the client would have had from one engine and its own request.
// It reports false if there would have been none.
func (t *Transcript) disguise(c *chunk) bool {
	if c.id != nil && t.id != nil && !bytes.Equal(c.id, t.id) {
		c.replace(c.id, t.id)
	}
	if c.created != nil && t.created != nil && !bytes.Equal(c.created, t.created) {
		c.replace(c.created, t.created)
	}
	switch by, unasked := t.terms.By, !t.terms.wantsCounts && c.choices > 0; {
	case by == dialect.ByIDs:
		c.replace(c.promptIDs, null)
		c.replace(c.ids, null)
	case by == dialect.ByTextWithUsage && unasked:
		c.replace(c.usageMember, nil)
		c.usage = nil
	case by == dialect.ByTextWithTimings && unasked && c.finish == nil:
		c.replace(c.timingsMember, nil)
	}
	if c.usage != nil && t.carried > 0 {
		c.replace(c.usage, t.restate(c.usage))
	}
	if c.choices == 0 {
		return !t.hidesUsage || c.usage == nil
	}
	return t.terms.By != dialect.ByIDs || !c.emptyDelta || c.finish != nil
}

// restate moves the carried tokens in a continuation's usage from the prompt back to the output.
func (t *Transcript) restate(usage []byte) []byte {
	if usage[0] != '{' {
		return usage
	}
	set := func(key string, n int) openai.Edit { return openai.Edit{Key: key, Value: number(n), IfPresent: true} }
	output, _ := openai.Count(openai.Member(usage, "completion_tokens"))
	output += t.carried
	edits := []openai.Edit{set("prompt_tokens", t.promptTokens), set("completion_tokens", output), set("total_tokens", t.promptTokens+output)}
	if details := openai.Member(usage, "prompt_tokens_details"); bytes.HasPrefix(details, []byte("{")) {
		room := t.promptTokens
		for _, key := range [...]string{"cached_tokens", "created_cache_tokens"} {
			if n, ok := openai.Count(openai.Member(details, key)); ok {
				details = openai.Rewrite(details, set(key, min(n, room)))
				room -= min(n, room)
			}
		}
		edits = append(edits, openai.Edit{Key: "prompt_tokens_details", Value: details})
	}
	if details := openai.Member(usage, "completion_tokens_details"); bytes.HasPrefix(details, []byte("{")) && t.carriedThought > 0 {
		thought, _ := openai.Count(openai.Member(details, "reasoning_tokens"))
		if thought == 0 {
			// Some parsers count only from an opening tag in their own output.
			thought = max(t.latest.reasoningTo-t.carried, 0)
		}
		thought += t.carriedThought
		edits = append(edits, openai.Edit{Key: "completion_tokens_details", Value: openai.Rewrite(details, set("reasoning_tokens", thought))})
	}
	return openai.Rewrite(usage, edits...)
}
