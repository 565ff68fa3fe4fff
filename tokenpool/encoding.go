package tokenpool

import (
	"slices"

	"warmpath/tokenpool/native"
	"warmpath/tokenpool/slicer"
)

// encoding is the state of one request on its way from prompt to ids. It goes left to right, a
// slice at a time, so it can pause anywhere with an exact prefix.
type encoding struct {
	encoder *Encoder
	prompt  *native.Prompt

	ids  []uint32 // of all the batch's prompts, one after another
	ends []int    // where each finished prompt ends in ids
	// With countOnly, slices' ids are counted in uncopied instead, unless truncation needs them.
	countOnly bool
	uncopied  int
	// offset is how much of prompt.Text is done. started tells whether the current prompt has
	// its opening special tokens.
	offset  int
	started bool
	// beforeMedia counts the ids of the slices that end before the first image or the like.
	beforeMedia int
}

// bounds returns where the current prompt lies in prompt.Text or prompt.IDs.
func (e *encoding) bounds() (start, end int) {
	if done := len(e.ends); done > 0 {
		start = e.prompt.Ends[done-1]
	}
	return start, e.prompt.Ends[len(e.ends)]
}

// stretch returns the part of the current prompt's text that holds offset and has no break in it.
func (e *encoding) stretch() (text []byte, offset int) {
	start, end := e.bounds()
	breaks := e.prompt.Breaks
	next, _ := slices.BinarySearch(breaks, e.offset+1)
	if next > 0 {
		start = max(start, breaks[next-1])
	}
	if next < len(breaks) {
		end = min(end, breaks[next])
	}
	return e.prompt.Text[start:end], e.offset - start
}

// nextUncached takes ids from the cache up to the first slice that needs the tokenizer.
// It returns false when the request is done.
func (e *encoding) nextUncached() (slicer.Slice, bool) {
	for len(e.ends) < len(e.prompt.Ends) {
		start, end := e.bounds()
		if len(e.prompt.IDs) > 0 {
			e.ids = append(e.ids, e.prompt.IDs[start:end]...)
			e.finishPrompt()
			continue
		}
		if !e.started && e.prompt.AddSpecialTokens {
			e.ids = append(e.ids, e.encoder.before...)
		}
		e.started = true
		for e.offset < end {
			slice := e.encoder.slicer.Next(e.stretch())
			if !slice.Cached {
				return slice, true
			}
			e.take(slice)
		}
		if e.prompt.AddSpecialTokens {
			e.ids = append(e.ids, e.encoder.after...)
		}
		e.finishPrompt()
	}
	return slicer.Slice{}, false
}

// encode runs an encoder on the slice that nextUncached returned, and perhaps on more.
// It reports whether that was the fast one.
func (e *encoding) encode(on *native.Thread, first slicer.Slice) (fast bool, err error) {
	text, _ := e.stretch()
	encoded, fast, err := e.encoder.slicer.Encode(on, text, first)
	for _, slice := range encoded {
		e.take(slice)
	}
	return fast, err
}

func (e *encoding) take(slice slicer.Slice) {
	if e.countOnly && e.prompt.KeepTokens < 0 {
		e.uncopied += len(slice.IDs)
	} else {
		e.ids = append(e.ids, slice.IDs...)
	}
	e.offset += slice.End - slice.Start
	if e.offset < e.prompt.ExactBytes {
		e.beforeMedia = len(e.ids)
	}
}

// finishPrompt applies truncate_prompt_tokens. When the request names no side, vLLM leaves that
// to the tokenizer, which keeps its special tokens.
func (e *encoding) finishPrompt() {
	start := 0
	if len(e.ends) > 0 {
		start = e.ends[len(e.ends)-1]
	}
	if keep := e.prompt.KeepTokens; keep >= 0 && keep < len(e.ids)-start {
		head, tail := 0, keep
		switch {
		case e.prompt.KeepSide == native.KeepStart:
			head, tail = keep, 0
		case e.prompt.KeepSide == native.KeepDefault && e.prompt.AddSpecialTokens && len(e.prompt.IDs) == 0:
			head = min(keep, len(e.encoder.before))
			tail -= head
		}
		e.ids = append(e.ids[:start+head], e.ids[len(e.ids)-tail:]...)
	}
	e.ends = append(e.ends, len(e.ids))
	e.started = false
}

// progress is what an encoding can tell of its request.
type progress struct {
	// prefix is an exact prefix of the first prompt. The encoding never changes these ids again.
	prefix []uint32
	// tokens were counted in doneBytes of text, and restBytes are still to do.
	tokens, doneBytes, restBytes int
}

func (e *encoding) progress() progress {
	p := progress{tokens: len(e.ids) + e.uncopied, doneBytes: e.offset, restBytes: len(e.prompt.Text) - e.offset}
	switch {
	case e.prompt.Media > 0 && e.prompt.KeepTokens >= 0:
	case e.prompt.Media > 0:
		p.prefix = e.ids[:e.beforeMedia]
	case len(e.ends) > 0:
		p.prefix = e.ids[:e.ends[0]]
	case e.prompt.KeepTokens < 0:
		p.prefix = e.ids
	}
	return p
}
