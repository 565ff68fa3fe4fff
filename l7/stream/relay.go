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
	// spares each event a timer.
	armed time.Time
}

// NewSource is for a connection on which a request is about to be sent.
func NewSource(conn *upstream.Conn, silence Silence) Source {
	s := Source{Conn: conn, silence: silence}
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

// Relay drives a stream from a source for as long as its step is More, and returns the step that
// follows. loans may be nil.
//
// Each read is written before the next is made, so a slow client slows the engine.
func Relay(s *Stream, step Step, from *Source, loans *Loans) Step {
	// Once an answer flows without heartbeats, its deadline only moves later, and needs no arming until it passes.
	for read, flowing := true, false; step == More; {
		now := time.Now()
		if read && s.heard {
			from.silence.Heard(now)
		}
		if !flowing {
			var next time.Time
			if step, next = s.Tick(now); step != More {
				break
			}
			from.arm(now, next)
			flowing = s.generating && next.IsZero()
		}
		if loans != nil && loans.lend(s, from) != nil {
			return ClientGone
		}
		data, err := from.Conn.Read()
		read = err == nil
		if read {
			step = s.Feed(data)
		} else if !from.goesOn(err) {
			step = s.Fail(err)
		}
	}
	return step
}
