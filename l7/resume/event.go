package resume

import (
	"bytes"
	"math"

	"warmpath/l7/openai"
)

// A field is one of the texts of an answer, in the order in which they come.
type field int

const (
	reasoning field = iota
	content
	fields
)

// eventEnd returns the length of the first whole event in p, or 0. The first searched bytes hold no end.
func eventEnd(p []byte, searched int) int {
	for at := max(0, searched-2); ; {
		next := bytes.IndexByte(p[at:], '\n')
		if next < 0 {
			return 0
		}
		at += next + 1
		if rest := p[at:]; len(rest) > 0 && rest[0] == '\n' {
			return at + 1
		} else if len(rest) > 1 && rest[0] == '\r' && rest[1] == '\n' {
			return at + 2
		}
	}
}

// isComment reports whether an event holds nothing for a client.
func isComment(raw []byte) bool {
	for line := range bytes.Lines(raw) {
		if line[0] != ':' && len(bytes.TrimSpace(line)) > 0 {
			return false
		}
	}
	return true
}

// dataOf returns the data of an event that is one data line, or nil.
func dataOf(raw []byte) []byte {
	data, ok := bytes.CutPrefix(bytes.TrimLeft(raw, "\r\n"), []byte("data:"))
	if data = bytes.TrimSpace(data); !ok || bytes.IndexByte(data, '\n') >= 0 {
		return nil
	}
	return data
}

// A chunk is an event of a chat or a text completion. Its slices are JSON values inside raw, and nil
// if they are absent or null.
type chunk struct {
	raw                        []byte
	id, object, created, model []byte
	usage, timings             []byte
	// These include the key and the comma before it.
	usageMember, timingsMember []byte
	promptIDs                  []byte

	choices           int
	ids, role, finish []byte
	values            [fields][]byte
	// texts are the values unescaped. They may alias raw.
	texts [fields]string
	// spellsContent is set if the reasoning is under reasoning_content.
	spellsContent bool
	// emptyDelta is set for an event that an engine sends only to carry ids.
	calls, emptyDelta bool
	// foreign is set if it holds a part of an answer that a transcript can't follow.
	foreign bool

	edits  [10]edit
	edited int
}

// An edit replaces some of a chunk's raw bytes.
type edit struct{ old, with []byte }

// parse fills a new chunk, and reports whether data, which lies inside raw, is one.
func (c *chunk) parse(raw, data []byte) bool {
	c.raw = raw
	listed, previousEnd := false, 0
	return openai.Members(data, func(key string, value []byte) {
		var member []byte
		end := c.offset(value) + len(value)
		if previousEnd > 0 {
			member = raw[previousEnd:end]
		}
		if previousEnd = end; value[0] == 'n' {
			return
		}
		switch key {
		case "id":
			c.id = value
		case "object":
			c.object = value
		case "created":
			c.created = value
		case "model":
			c.model = value
		case "usage":
			c.usage, c.usageMember = value, member
		case "timings":
			c.timings, c.timingsMember = value, member
		case "prompt_token_ids":
			c.promptIDs = value
		case "choices":
			listed = openai.Items(value, c.parseChoice)
		case "error":
			c.foreign = true
		}
	}) && listed
}

func (c *chunk) parseChoice(choice []byte) {
	c.choices++
	valid := openai.Members(choice, func(key string, value []byte) {
		if value[0] == 'n' {
			return
		}
		switch key {
		case "index":
			c.foreign = c.foreign || string(value) != "0"
		case "delta":
			c.emptyDelta = string(value) == "{}"
			valid := openai.Members(value, c.parseDelta)
			c.foreign = c.foreign || !valid
		case "text":
			c.parseText(content, value)
		case "finish_reason":
			c.finish = value
		case "token_ids":
			c.ids = value
		case "prompt_token_ids":
			c.promptIDs = value
		}
	})
	c.foreign = c.foreign || !valid || c.choices > 1
}

func (c *chunk) parseDelta(key string, value []byte) {
	if value[0] == 'n' {
		return
	}
	switch key {
	case "content":
		c.parseText(content, value)
	case "reasoning", "reasoning_content":
		c.spellsContent = key != "reasoning"
		c.parseText(reasoning, value)
	case "role":
		c.role = value
	case "tool_calls":
		c.calls = c.calls || string(value) != "[]"
	default:
		c.foreign = true
	}
}

func (c *chunk) parseText(f field, value []byte) {
	text, ok := openai.Text(value)
	c.foreign = c.foreign || !ok || c.values[f] != nil
	c.values[f], c.texts[f] = value, text
}

// hasText reports whether the chunk adds to the reasoning or the content.
func (c *chunk) hasText() bool { return c.texts[reasoning] != "" || c.texts[content] != "" }

// hasAnswer reports whether it holds any part of an answer.
func (c *chunk) hasAnswer() bool { return c.hasText() || c.calls || c.finish != nil }

// appendIDs appends the chunk's output ids, and reports whether it has a valid list of them.
func (c *chunk) appendIDs(ids []uint32) ([]uint32, bool) {
	ok := true
	listed := openai.Items(c.ids, func(item []byte) {
		id, isCount := openai.Count(item)
		ids, ok = append(ids, uint32(id)), ok && isCount && id <= math.MaxUint32
	})
	return ids, listed && ok
}

// counts returns the tokens of the prompt and of the output so far, from the timings or else the usage.
func (c *chunk) counts(fromTimings bool) (prompt, output int, ok bool) {
	source := c.usage
	if fromTimings {
		source = c.timings
	}
	openai.Members(source, func(key string, value []byte) {
		switch key {
		case "prompt_tokens", "prompt_n", "cache_n":
			n, _ := openai.Count(value)
			prompt += n
		case "completion_tokens", "predicted_n":
			output, ok = openai.Count(value)
		}
	})
	return prompt, output, ok && prompt > 0
}

func (c *chunk) offset(inside []byte) int { return cap(c.raw) - cap(inside) }

// replace notes an edit of one of the chunk's slices, unless that is nil. Each may be edited once.
func (c *chunk) replace(old, with []byte) {
	if old == nil {
		return
	}
	at := c.edited
	for ; at > 0 && c.offset(c.edits[at-1].old) > c.offset(old); at-- {
		c.edits[at] = c.edits[at-1]
	}
	c.edits[at] = edit{old, with}
	c.edited++
}

// appendTo appends the event with its edits. Every other byte stays as it came.
func (c *chunk) appendTo(out []byte) []byte {
	done := 0
	for _, e := range c.edits[:c.edited] {
		start := c.offset(e.old)
		out = append(append(out, c.raw[done:start]...), e.with...)
		done = start + len(e.old)
	}
	return append(out, c.raw[done:]...)
}
