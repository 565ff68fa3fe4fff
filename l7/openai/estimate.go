package openai

import "cmp"

const (
	// envelopeBytes is about what the APIs put around the text of an answer that comes whole.
	envelopeBytes = 256
	// chunkBytes is what HTTP's framing adds to an event.
	chunkBytes = 6
)

// AddEvents counts the events of output in the piece that was last scanned, or in pieces that never were.
func (u *Usage) AddEvents(n int) {
	if u.current {
		u.current, u.laterEvents = false, 0
	} else {
		u.laterEvents += n
	}
}

// AddBytes is AddEvents for a body that is not an event stream.
func (u *Usage) AddBytes(n int) { u.bodyBytes += n }

// Output is the engine's count of output tokens if that covers all that was seen. Otherwise it is an
// estimate, in which each later event is one token. whole says that the response came to its end.
func (u *Usage) Output(whole bool) (tokens int, estimated bool) {
	switch {
	case u.outputKnown && (whole || u.laterEvents == 0 && u.OutputTokens > 1):
		return u.OutputTokens, false
	case u.bodyBytes > 0 && !u.outputKnown:
		return max((u.bodyBytes-envelopeBytes)/bytesPerToken, 1), true
	}
	return u.OutputTokens + u.laterEvents, true
}

// OutputOrEvents is the engine's count of output tokens, or else a stream's count of events.
func (u *Usage) OutputOrEvents() int { return cmp.Or(u.OutputTokens, u.laterEvents) }

// Unseen estimates the events in TCP segments that bypassed Scan. Each segment ends with an event.
func (e *Events) Unseen(segments, bytes int) int {
	if e.lastBytes == 0 {
		return segments
	}
	each := e.lastBytes + chunkBytes
	return max(segments, (bytes+each/2)/each)
}
