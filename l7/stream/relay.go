package stream

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"warmpath/l7/http1"
	"warmpath/l7/upstream"
)

// A Source is an engine's response on a connection. Its reads fail with os.ErrDeadlineExceeded
// once the engine has been silent for too long.
type Source struct {
	Conn    *upstream.Conn
	silence Silence
	// armed is the socket's deadline. It moves only when it has passed or must come sooner, which
	// spares each event a timer, and most requests on a kept connection too.
	armed time.Time
	// steady is set once an answer flows without heartbeats. Its deadline then only moves later, and
	// needs no arming until it passes.
	steady bool
}

// NewSource is for a connection on which a request is about to be sent.
func NewSource(conn *upstream.Conn, silence Silence) Source {
	s := Source{Conn: conn, silence: silence, armed: conn.Deadline()}
	s.arm(silence.sentAt, time.Time{})
	return s
}

// arm makes reads return by the engine's deadline, or by next if that is sooner.
func (s *Source) arm(now, next time.Time) {
	deadline := earliest(s.silence.Deadline(now), next)
	if deadline.Before(s.armed) || !now.Before(s.armed) {
		s.armed = deadline
		s.Conn.SetDeadline(deadline)
	}
}

// goesOn takes the error of a read, and reports whether to read again.
func (s *Source) goesOn(err error) bool {
	now := time.Now()
	if !errors.Is(err, os.ErrDeadlineExceeded) || s.silence.Expired(now, s.armed) {
		return false
	}
	s.arm(now, time.Time{})
	return true
}

// ReadHead reads the head into Conn.Response, and returns the bytes that came with it.
func (s *Source) ReadHead() (rest []byte, err error) {
	for {
		rest, err = s.Conn.ReadHead()
		if err == nil || !s.goesOn(err) {
			return rest, err
		}
	}
}

// ReadAll collects a body that no client gets as it comes, starting with what followed the head.
// drained is set if the connection stands at the response's very end.
func (s *Source) ReadAll(data []byte, limit int) (body []byte, drained bool, err error) {
	framing := http1.ResponseBody(&s.Conn.Response)
	for {
		for len(data) > 0 && !framing.Done() {
			content, n, bad := framing.Next(data)
			if bad != nil {
				return nil, false, bad
			}
			body, data = append(body, content...), data[n:]
			if len(body) > limit {
				return nil, false, fmt.Errorf("its response is longer than %d bytes", limit)
			}
		}
		if framing.Done() {
			return body, len(data) == 0, nil
		}
		data, err = s.Conn.Read()
		switch {
		case err == nil:
			s.silence.Heard(time.Now())
		case errors.Is(err, io.EOF) && framing.EndsAtClose():
			return body, false, nil
		case !s.goesOn(err):
			return nil, false, err
		}
	}
}

// feed gives a stream the result of a read.
func (s *Source) feed(to *Stream, data []byte, err error) Step {
	switch {
	case err == nil:
		return to.Feed(data)
	case s.goesOn(err):
		return More
	}
	return to.Fail(err)
}

// pace comes before each wait for the engine. It does what the time has made due, and arms the next
// deadline. read is set if the last wait brought bytes.
func (s *Source) pace(to *Stream, now time.Time, read bool) Step {
	if read && to.heard {
		s.silence.Heard(now)
	}
	if s.steady {
		return More
	}
	step, next := to.Tick(now)
	if step == More {
		s.arm(now, next)
		s.steady = to.generating && next.IsZero()
	}
	return step
}

// Relay drives a stream from a source for as long as its step is More, and returns the step that
// follows. That is Flowing as soon as flow can take over, unless the kernel may. loans and flow may be nil.
//
// Each read is written before the next is made, so a slow client slows the engine.
func Relay(s *Stream, step Step, from *Source, loans *Loans, flow *Flow) Step {
	for read := true; step == More; {
		if step = from.pace(s, time.Now(), read); step != More {
			break
		}
		if loans.wants(s) && loans.lend(s, from) != nil {
			return ClientGone
		}
		if flow != nil && flow.takes() && !loans.wants(s) {
			return Flowing
		}
		data, err := from.Conn.Read()
		step, read = from.feed(s, data, err), err == nil
	}
	return step
}
