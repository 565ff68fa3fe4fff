package scheduler

import (
	"time"

	"warmpath/scheduler/estimate"
)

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

func seconds(d time.Duration) float64 { return estimate.Seconds(d) }

func duration(seconds float64) time.Duration { return estimate.Duration(seconds) }
