package health

import (
	"sync/atomic"
	"time"
)

const (
	// backoffShare is the first backoff as a fraction of Options.Cooldown. It is short because the
	// engine may only have been full.
	backoffShare = 8
	// recentFailure is how long Report.FailedRecently stays set.
	recentFailure = 10 * time.Second
)

// breaker follows an endpoint's results. State.mu guards it.
//
// It tells faults from errors. A fault, such as a broken connection, is surely the endpoint's. An
// error, such as a 400 or a 500, may be the request's, and only a comparison with other endpoints
// can tell. So errors are only counted here, and the caller that compares calls BackOff or Eject.
type breaker struct {
	// position is Ready, BackingOff or Ejected.
	position               Status
	cooldown, cooldownLeft time.Duration
	onTrial                bool

	// faults and errors count those since the last success. Every fault is an error too, and errors
	// is read without the mutex.
	faults int
	errors atomic.Int32

	failures uint64
	cause    string
	// recentLeft is how much longer the latest failure counts as recent.
	recentLeft time.Duration
}

func (b *breaker) fail(cause string) {
	b.failures++
	b.cause, b.recentLeft = cause, recentFailure
}

func (b *breaker) forget() {
	b.faults, b.cooldown = 0, 0
	b.errors.Store(0)
}

// open takes the endpoint out, for twice as long as the last time unless it has succeeded since.
func (b *breaker) open(position Status, opts *Options) {
	b.position = max(b.position, position)
	least := opts.Cooldown
	if b.position == BackingOff {
		least /= backoffShare
	}
	b.cooldown = max(least, min(2*b.cooldown, opts.MaxCooldown))
	b.cooldownLeft = b.cooldown
}

// ClaimTrial claims the one trial of an endpoint that is due for it. The caller that gets it must
// call EndTrial, after it has reported the result.
func (s *State) ClaimTrial() (claimed bool) {
	s.update(func() {
		claimed = s.derive() == TrialDue
		s.breaker.onTrial = s.breaker.onTrial || claimed
	})
	return claimed
}

// EndTrial gives the trial back.
func (s *State) EndTrial() { s.update(func() { s.breaker.onTrial = false }) }

// Succeeded records a whole, successful response. It readmits nobody, because the request may have
// begun before the endpoint broke.
func (s *State) Succeeded() {
	if !s.Failing() {
		return
	}
	s.update(func() {
		if s.breaker.position == Ready {
			s.breaker.forget()
		}
	})
}

// Readmit is for an endpoint that has served a request which it was sent while it was out. Until a
// response has Succeeded, one more failure takes it out again. It reports whether it was ejected.
func (s *State) Readmit() (wasEjected bool) {
	s.update(func() { wasEjected = s.readmit() })
	return wasEjected
}

func (s *State) readmit() (wasEjected bool) {
	wasEjected = s.breaker.position == Ejected
	if wasEjected {
		s.rampLeft = max(s.opts.SlowStart, 0)
	}
	s.breaker.position, s.stall.stalled = Ready, false
	return wasEjected
}

// Failing reports whether the endpoint has had an error since its last success.
func (s *State) Failing() bool { return s.breaker.errors.Load() > 0 }

// Fault records a failure that is surely the endpoint's, and reports whether that ejected it.
func (s *State) Fault(cause string, trial bool) (ejected bool) {
	s.update(func() {
		b := &s.breaker
		b.errors.Add(1)
		b.faults++
		b.fail(cause)
		wasEjected := b.position == Ejected
		if trial || !wasEjected && b.faults >= s.opts.Failures {
			b.open(Ejected, &s.opts)
			ejected = !wasEjected
		}
	})
	return ejected
}

// Error records a failure that may be the request's, and reports whether there have been enough in
// a row to suspect the endpoint. Only a server's error counts in Report.Failures.
func (s *State) Error(cause string, serverError bool) (suspect bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if serverError {
		s.breaker.fail(cause)
	}
	return int(s.breaker.errors.Add(1)) >= s.opts.Failures
}

// BackOff keeps requests from a suspect endpoint for a while. If it is out already, only a failed
// trial lengthens its cooldown.
func (s *State) BackOff(cause string, trial bool) {
	s.update(func() {
		if trial || s.breaker.position == Ready {
			s.breaker.cause = cause
			s.breaker.open(BackingOff, &s.opts)
		}
	})
}

// Eject is for an endpoint that is backing off, and whose errors have proved to be its own. It
// reports whether that ejected it.
func (s *State) Eject() (ejected bool) {
	s.update(func() {
		b := &s.breaker
		ejected = b.position == BackingOff
		if ejected {
			b.position, b.cooldown = Ejected, max(b.cooldown, s.opts.Cooldown)
			b.cooldownLeft = b.cooldown
		}
	})
	return ejected
}

// Excuse undoes BackOff for an error that has proved to be the request's. An endpoint that was
// ejected before stays so, but need not wait for its next trial.
func (s *State) Excuse() {
	s.update(func() {
		b := &s.breaker
		b.cooldownLeft = 0
		if b.position == BackingOff {
			b.position, b.cooldown = Ready, 0
			// One error stays, so that the endpoint is not taken for an example of health.
			b.errors.Store(1)
		}
	})
}
