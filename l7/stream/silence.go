package stream

import (
	"time"

	"warmpath/l7/rawio"
)

// lastLook is how long an engine still has once its time is up. A timer can fire before the bytes
// that came in time have been read.
const lastLook = 50 * time.Millisecond

// Timeouts bound an engine's silences.
type Timeouts struct {
	// FirstByte runs until the body begins, and Idle between its reads.
	FirstByte, Idle time.Duration
	// Stalled is how long a request waits for an engine that produces nothing for anyone.
	Stalled time.Duration
}

// A Waiter tells whether a request still awaits its first token, and if so for how long the engine
// has produced nothing for anyone.
type Waiter interface {
	Waiting() (quiet time.Duration, waiting bool)
}

// Silence decides when to give up on an engine that sends nothing. It does no I/O.
type Silence struct {
	timeouts Timeouts
	waiter   Waiter
	sentAt   time.Time
	// heardAt is when the body last brought a byte, or zero before the first.
	heardAt time.Time
	// lookUntil is the end of a last look, or zero.
	lookUntil time.Time
}

// NewSilence starts the wait for the answer to a request. waiter may be nil.
func NewSilence(sentAt time.Time, timeouts Timeouts, waiter Waiter) Silence {
	return Silence{timeouts: timeouts, waiter: waiter, sentAt: sentAt}
}

// Heard notes that the body has brought bytes. Call it once they have been passed on, because time
// spent waiting for the client is not the engine's silence.
func (s *Silence) Heard(at time.Time) { s.heardAt, s.lookUntil = at, time.Time{} }

// Deadline is when to call Expired, unless something arrives first.
func (s *Silence) Deadline(now time.Time) time.Time {
	var quiet time.Duration
	var waiting bool
	if s.waiter != nil {
		quiet, waiting = s.waiter.Waiting()
	}
	deadline := s.heardAt.Add(s.timeouts.Idle)
	if s.heardAt.IsZero() || waiting {
		deadline = latest(deadline, s.sentAt.Add(s.timeouts.FirstByte))
	}
	if waiting {
		deadline = earliest(deadline, now.Add(s.timeouts.Stalled-min(quiet, now.Sub(s.sentAt))))
	}
	return latest(deadline, s.lookUntil)
}

// Expired reports whether to give up, for a wait that was to end at due. If it ended much later,
// this process was paused, and the pause is not counted against the engine.
func (s *Silence) Expired(now, due time.Time) bool {
	switch {
	case now.Before(s.Deadline(now)):
		return false
	case now.Sub(due) > rawio.PauseThreshold:
		// The pause may have begun at any moment of the wait, so the wait starts again.
		s.sentAt, s.lookUntil = now, time.Time{}
		if !s.heardAt.IsZero() {
			s.heardAt = now
		}
		return false
	case now.Sub(s.lookUntil) > rawio.PauseThreshold:
		s.lookUntil = now.Add(lastLook)
		return false
	}
	return true
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
