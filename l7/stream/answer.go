package stream

import (
	"slices"

	"warmpath/l7/openai"
)

// An Answer is a whole response that is at hand: an error of our own, or an engine's that was kept
// in case no other engine does better.
type Answer struct {
	Status int
	// Fields are its header lines, without those that frame the body.
	Fields []byte
	Body   []byte
	// Events is set for an event stream.
	Events bool

	// framed is set if Body has chunk lines.
	framed bool
}

// TooLong reports whether a Refused response blames the request's length.
func (s *Stream) TooLong() bool { return openai.RefusesLength(s.Status(), s.held) }

// Keep copies a Refused response. It returns nil if that has not arrived whole.
func (s *Stream) Keep() *Answer {
	if !s.ended {
		return nil
	}
	return &Answer{Status: s.status, Fields: slices.Clone(s.fields), Body: s.held, framed: s.framed, Events: s.readable}
}

// Takes reports whether the client can still be given the answer. After a stream's head, only events
// can follow.
func (s *Stream) Takes(a *Answer) bool { return !s.committed && (!s.headSent || a.Events) }

// Send gives the client an answer that it Takes.
func (s *Stream) Send(a *Answer) error {
	s.response = response{status: a.Status, fields: a.Fields, length: int64(len(a.Body)), held: a.Body, framed: a.framed}
	if a.framed {
		s.length = -1
	}
	s.committed = true
	return s.Finish()
}
