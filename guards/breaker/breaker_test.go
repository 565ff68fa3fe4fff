package breaker

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestLifecycle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b Breaker
		b.Configure(Options{Failures: 2, Cooldown: time.Second, MaxCooldown: 3 * time.Second, SlowStart: 10 * time.Second})
		is := func(want State) {
			t.Helper()
			if got := b.State(); got != want {
				t.Fatalf("state is %v, want %v", got, want)
			}
		}
		b.Failure()
		b.Success()
		b.Failure()
		is(Closed)
		if !b.Failure() {
			t.Fatal("two failures in a row left it closed")
		}
		for _, cooldown := range []time.Duration{time.Second, 2 * time.Second, 3 * time.Second, 3 * time.Second} {
			time.Sleep(cooldown - time.Millisecond)
			is(Open)
			time.Sleep(time.Millisecond)
			is(HalfOpen)
			if !b.BeginTrial() || b.BeginTrial() {
				t.Fatal("want exactly one trial")
			}
			b.Failure()
			b.EndTrial()
		}

		// A trial without a verdict lets the next request try.
		time.Sleep(3 * time.Second)
		b.BeginTrial()
		is(Open)
		b.EndTrial()
		is(HalfOpen)

		if !b.Success() {
			t.Fatal("success left it open")
		}
		for _, want := range []float64{0.1, 0.5, 1, 1} {
			if got := b.Weight(); got != want {
				t.Fatalf("weight is %v, want %v", got, want)
			}
			time.Sleep(5 * time.Second)
		}
	})
}
