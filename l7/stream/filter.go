package stream

import (
	"time"

	"warmpath/l7/http1"
)

// leavePeriod is how often a silent stream asks whether it should leave its engine, and the least time between two tries.
const leavePeriod = time.Second

// A Filter stands between an engine's events and the client, so that another engine can continue them.
type Filter interface {
	// Sift takes the body's next piece, and returns what the client is to get, which is valid until the
	// next call. output is set if the answer has grown.
	Sift(content []byte, ended bool) (events []byte, output bool)
	// Fault is set once the response has shown that it can't go on.
	Fault() error
	// Whole reports whether the client has had the answer's last event.
	Whole() bool
	// Leaving reports whether the answer should go on elsewhere, although nothing has failed.
	Leaving() bool
}

// SetFilter follows Begin. It reports false, and does nothing, unless the response is events that can be read.
func (s *Stream) SetFilter(f Filter) bool {
	if s.readable {
		s.filter, s.framed, s.length = f, false, -1
	}
	return s.readable
}

// Suspended is a response that another has replaced.
type Suspended struct{ response }

// Splice has a further engine's response go on with a committed stream that is Paused or has Failed. The
// observer is told of a first token when the filter first reports output. Until then the client gets only
// heartbeats, and Restore can undo the splice.
func (s *Stream) Splice(head *http1.Response, f Filter) Suspended {
	old := s.response
	s.response = response{
		Usage: old.Usage, route: old.route, observer: old.observer, status: old.status, fields: old.fields, length: -1,
		body: http1.ResponseBody(head), isStream: true, readable: true, filter: f,
	}
	return Suspended{old}
}

// Restore undoes Splice.
func (s *Stream) Restore(old Suspended) { s.response = old.response }

// Unpause has a Paused stream go on with the response that it has. The engine's silence goes on too, or a
// stream that kept trying to move would never time out.
func (s *Stream) Unpause() Step {
	s.heard = false
	return s.sift(nil, s.body.Done())
}

// sift is advance for a response that has a filter.
func (s *Stream) sift(content []byte, ended bool) Step {
	events, output := s.filter.Sift(content, ended)
	if len(events) > 0 {
		s.inspect(events)
	}
	s.heard, s.output = s.heard || output, s.output || output
	faulty := s.filter.Fault() != nil
	step := s.advance(events, ended && !faulty)
	if step == More && faulty {
		return Paused
	}
	return step
}

// leaves reports whether to pause a sound stream, so that it can move.
func (s *Stream) leaves(now time.Time) bool {
	if !s.generating || !s.filter.Leaving() || now.Before(s.staysUntil) {
		return false
	}
	s.staysUntil = now.Add(leavePeriod)
	return true
}
