package health

import (
	"sync/atomic"
	"time"
)

// neverProgressed is Quiet's answer before the first progress.
const neverProgressed = time.Duration(1 << 62)

// stall watches for an engine that passes its probes but produces nothing.
type stall struct {
	// progressed is set by Progress and cleared by Tick.
	progressed atomic.Bool
	// waiting is written by AddWaiting.
	waiting atomic.Int32
	// quiet is the time since the last progress, plus one; zero means never. Tick writes it.
	quiet atomic.Int64

	// State.mu guards the rest. silence is the part of quiet in which requests waited.
	silence time.Duration
	stalled bool
}

// Progress records that the engine has done real work, for anyone.
func (s *State) Progress() {
	if !s.stall.progressed.Load() {
		s.stall.progressed.Store(true)
	}
}

// AddWaiting counts the requests for which the engine's silence would be a stall.
func (s *State) AddWaiting(requests int) { s.stall.waiting.Add(int32(requests)) }

// Waiting is the sum of AddWaiting.
func (s *State) Waiting() int { return int(s.stall.waiting.Load()) }

// Quiet is how long ago the engine last did real work, to within a tick. It is over a century if
// it never has.
func (s *State) Quiet() time.Duration {
	if s.stall.progressed.Load() {
		return 0
	}
	if quiet := s.stall.quiet.Load(); quiet > 0 {
		return time.Duration(quiet - 1)
	}
	return neverProgressed
}

// tickStall adds up silence across requests, so that clients who give up early can't hide a stall,
// and only while some wait, so that an idle engine is never taken for a stalled one.
func (s *State) tickStall(period time.Duration) (stalled bool) {
	w := &s.stall
	if w.progressed.Load() {
		w.quiet.Store(1)
		w.progressed.Store(false)
		w.silence = 0
		if w.stalled {
			s.readmit()
		}
		return false
	}
	if w.quiet.Load() > 0 {
		w.quiet.Add(int64(period))
	}
	if w.waiting.Load() == 0 {
		return false
	}
	w.silence += period
	if w.silence <= s.opts.Stall {
		return false
	}
	stalled = !w.stalled
	w.silence, w.stalled = 0, true
	s.breaker.cause = "no progress while requests waited"
	if s.breaker.position != Ejected {
		s.breaker.open(Ejected, &s.opts)
	}
	return stalled
}
