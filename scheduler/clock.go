package scheduler

import "time"

// A Clock tells the time and runs timers. Replays supply a virtual one.
type Clock interface {
	// Now is the time since a fixed start. It never goes back.
	Now() time.Duration
	// AfterFunc calls f once d has passed, and never before it returns. Calling stop cancels that.
	AfterFunc(d time.Duration, f func()) (stop func() bool)
}

var processStart = time.Now()

type systemClock struct{}

func (systemClock) Now() time.Duration { return time.Since(processStart) }

func (systemClock) AfterFunc(d time.Duration, f func()) func() bool {
	if d <= 0 {
		go f() // a timer could fire late by the timer slack
		return func() bool { return false }
	}
	return time.AfterFunc(d, f).Stop
}

func orSystemClock(c Clock) Clock {
	if c == nil {
		return systemClock{}
	}
	return c
}

// seconds is faster than Duration.Seconds, and as exact as estimates need.
func seconds(d time.Duration) float64 { return float64(d) * 1e-9 }

// duration converts an estimate, capped at a day so that no input overflows it.
func duration(seconds float64) time.Duration { return time.Duration(min(seconds, 86400) * 1e9) }
