// Package health gives the one answer to "may this endpoint take a request now?", with the reason.
//
// It combines the operator's drain, the probes' verdict, a circuit breaker with a half-open trial
// (breaker.go), stall detection (stall.go) and slow start. It reads no clock: time passes only in
// Tick, so a pause of this process counts as nobody's silence.
package health

import (
	"cmp"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"warmpath/guards"
)

// minWeight is the share of traffic with which slow start begins.
const minWeight = 0.1

// Options tune a State. Zero values mean the defaults.
type Options struct {
	// Failures in a row take an endpoint out. The default is 5.
	Failures int
	// Cooldown is an ejected endpoint's wait for its first trial. It doubles with each failed trial,
	// up to MaxCooldown. The defaults are 2 s and 30 s.
	Cooldown, MaxCooldown time.Duration
	// SlowStart is how long a recovered endpoint takes to reach its full share.
	// The default is 10 s; a negative value turns it off.
	SlowStart time.Duration
	// Stall is how long an endpoint may keep requests waiting while it produces nothing.
	// The default is 2 min.
	Stall time.Duration
}

func (o Options) withDefaults() Options {
	return Options{
		Failures:    cmp.Or(o.Failures, 5),
		Cooldown:    cmp.Or(o.Cooldown, 2*time.Second),
		MaxCooldown: cmp.Or(o.MaxCooldown, 30*time.Second),
		SlowStart:   cmp.Or(o.SlowStart, 10*time.Second),
		Stall:       cmp.Or(o.Stall, 2*time.Minute),
	}
}

// TickPeriod is how often Tick should be called to keep to these options.
func (o Options) TickPeriod() time.Duration {
	o = o.withDefaults()
	return max(min(250*time.Millisecond, o.Stall/4, o.Cooldown/4), time.Millisecond)
}

// State is one endpoint's health. Its methods are safe for concurrent use. Status and Weight take no
// lock, and nor does anything else that a successful request calls on a Ready endpoint.
type State struct {
	gauge   *guards.Gauge
	changed func()

	// status and weight are written by update, from the fields under mu.
	status atomic.Uint32
	weight atomic.Uint64 // float64 bits

	mu   sync.Mutex
	opts Options
	down bool
	// rampLeft is what remains of slow start.
	rampLeft time.Duration
	breaker  breaker
	stall    stall
}

// New returns the state of a Ready endpoint. The gauge holds its drain, so that no lease is taken
// after Drain returns. changed is called, with no lock held, whenever Status changes.
func New(gauge *guards.Gauge, changed func()) *State {
	s := &State{gauge: gauge, changed: changed, opts: Options{}.withDefaults()}
	s.weight.Store(math.Float64bits(1))
	return s
}

// Status is the answer for a request that would be reserved now.
func (s *State) Status() Status {
	if s.gauge.Load().Closed() {
		return Drained
	}
	return Status(s.status.Load())
}

// Weight is the share of its normal traffic, above 0 and up to 1, that slow start allows now.
func (s *State) Weight() float64 { return math.Float64frombits(s.weight.Load()) }

// Report describes the endpoint.
func (s *State) Report() Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := &s.breaker
	return Report{Status: s.derive(), Stalled: s.stall.stalled, Failures: b.failures, FailedRecently: b.recentLeft > 0, Cause: b.cause}
}

// Configure replaces the options and keeps the state.
func (s *State) Configure(opts Options) {
	s.update(func() {
		s.opts = opts.withDefaults()
		s.rampLeft = max(min(s.rampLeft, s.opts.SlowStart), 0)
	})
}

// SetDrained closes the endpoint to new requests, or opens it again.
func (s *State) SetDrained(drained bool) {
	if s.gauge.Load().Closed() == drained {
		return
	}
	if drained {
		s.gauge.Close()
	} else {
		s.gauge.Open()
	}
	s.changed()
}

// SetDown records the probes' verdict.
func (s *State) SetDown(down bool) { s.update(func() { s.down = down }) }

// Recovered is for an endpoint that came back from being down. Its past failures no longer count,
// and slow start begins.
func (s *State) Recovered() {
	s.update(func() {
		s.readmit()
		s.breaker.forget()
		s.rampLeft = max(s.opts.SlowStart, 0)
	})
}

// Tick lets a period pass, and reports whether the endpoint has just been found stalled.
func (s *State) Tick(period time.Duration) (stalled bool) {
	s.update(func() {
		s.rampLeft = max(s.rampLeft-period, 0)
		s.breaker.cooldownLeft = max(s.breaker.cooldownLeft-period, 0)
		s.breaker.recentLeft = max(s.breaker.recentLeft-period, 0)
		stalled = s.tickStall(period)
	})
	return stalled
}

// update makes a change under the mutex, and publishes the status and weight that follow from it.
func (s *State) update(change func()) {
	s.mu.Lock()
	change()
	weight := 1.0
	if s.rampLeft > 0 {
		weight = max(minWeight, 1-float64(s.rampLeft)/float64(s.opts.SlowStart))
	}
	s.weight.Store(math.Float64bits(weight))
	status := s.derive()
	before := Status(s.status.Swap(uint32(status)))
	s.mu.Unlock()
	if status != before {
		s.changed()
	}
}

func (s *State) derive() Status {
	b := &s.breaker
	switch {
	case s.down:
		return Down
	case b.position == Ready:
		return Ready
	// The requests that a stalled endpoint still holds are its trial.
	case b.cooldownLeft == 0 && !b.onTrial && (!s.stall.stalled || s.stall.waiting.Load() == 0):
		return TrialDue
	case s.stall.stalled:
		return Stalled
	}
	return b.position
}
