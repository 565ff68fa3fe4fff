// Package breaker keeps traffic away from an endpoint that fails, and brings it back gradually.
package breaker

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"
)

// Options tune a Breaker. Zero values mean the defaults.
type Options struct {
	// Failures in a row open the breaker. The default is 5.
	Failures int
	// Cooldown is the wait before the first trial request. It doubles with each failed trial,
	// up to MaxCooldown. The defaults are 2 s and 30 s.
	Cooldown, MaxCooldown time.Duration
	// SlowStart is how long a recovered endpoint takes to reach its full share.
	// The default is 10 s; a negative value turns it off.
	SlowStart time.Duration
}

// State is a breaker's position.
type State int32

// A closed breaker passes traffic, an open one none, and a half-open one a single trial request.
const (
	Closed State = iota
	Open
	HalfOpen
)

func (s State) String() string { return [...]string{"closed", "open", "half-open"}[s] }

// minWeight is the share of traffic with which slow start begins.
const minWeight = 0.1

// Breaker follows one endpoint's results. The zero value is closed, with default options.
// While it is closed and nothing fails, no method takes a lock.
type Breaker struct {
	// tripped and failures are written under mu, and read without it.
	tripped  atomic.Bool
	failures atomic.Int32

	mu        sync.Mutex
	opts      Options
	cooldown  time.Duration
	nextTrial time.Time
	trying    bool
	closedAt  time.Time
}

// Configure replaces the options and keeps the state.
func (b *Breaker) Configure(opts Options) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.opts = opts
}

// State reports the position. HalfOpen means that a trial request may start now.
func (b *Breaker) State() State {
	if !b.tripped.Load() {
		return Closed
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.trialDue() {
		return HalfOpen
	}
	return Open
}

func (b *Breaker) trialDue() bool {
	return b.tripped.Load() && !b.trying && !time.Now().Before(b.nextTrial)
}

// BeginTrial claims the one trial of a half-open breaker. The caller that gets it must call
// EndTrial, after Success or Failure if the request gave a verdict.
func (b *Breaker) BeginTrial() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.trialDue() {
		return false
	}
	b.trying = true
	return true
}

// EndTrial gives the trial back.
func (b *Breaker) EndTrial() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.trying = false
}

// Success records that the endpoint did real work, and reports whether that closed the breaker.
func (b *Breaker) Success() (closed bool) {
	if b.failures.Load() == 0 && !b.tripped.Load() {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failures.Store(0)
	if closed = b.tripped.Swap(false); closed {
		b.closedAt = time.Now()
	}
	return closed
}

// Failure records a fault of the endpoint's, and reports whether that opened the breaker.
func (b *Breaker) Failure() (opened bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.tripped.Load() {
		if b.trying {
			b.openFor(2 * b.cooldown)
		}
		return false
	}
	if int(b.failures.Add(1)) < cmp.Or(b.opts.Failures, 5) {
		return false
	}
	b.openFor(0)
	return true
}

// Trip opens the breaker at once, and reports whether it was closed.
func (b *Breaker) Trip() (opened bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.tripped.Load() {
		return false
	}
	b.openFor(0)
	return true
}

func (b *Breaker) openFor(cooldown time.Duration) {
	first := cmp.Or(b.opts.Cooldown, 2*time.Second)
	b.cooldown = max(first, min(cooldown, cmp.Or(b.opts.MaxCooldown, 30*time.Second)))
	b.nextTrial = time.Now().Add(b.cooldown)
	b.tripped.Store(true)
}

// Recovered is for an endpoint that came back from being down. Its past failures no longer
// count, and slow start begins.
func (b *Breaker) Recovered() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failures.Store(0)
	b.tripped.Store(false)
	b.closedAt = time.Now()
}

// Weight is the share of its normal traffic, above 0 and up to 1, that slow start allows now.
func (b *Breaker) Weight() float64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	ramp := cmp.Or(b.opts.SlowStart, 10*time.Second)
	if b.closedAt.IsZero() || ramp < 0 {
		return 1
	}
	return min(1, max(minWeight, float64(time.Since(b.closedAt))/float64(ramp)))
}
