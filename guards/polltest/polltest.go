// Package polltest lets a test wait for a condition that nothing signals. It imports only the
// standard library, so the tests of any package may use it.
package polltest

import (
	"testing"
	"time"
)

// Patience is how long to wait for something that should happen. It allows for a loaded machine.
const Patience = 30 * time.Second

// Eventually waits for a condition, and fails the test if it doesn't come. what names it in that failure.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	if !Within(Patience, condition) {
		t.Fatalf("gave up waiting: %s", what)
	}
}

// Within reports whether the condition came true in time. It asks often at first, and then less
// often, so that a short wait ends promptly and a long one costs little.
func Within(limit time.Duration, condition func() bool) bool {
	start := time.Now()
	for !condition() {
		waited := time.Since(start)
		if waited > limit {
			return false
		}
		time.Sleep(min(2*time.Millisecond+waited/10, 200*time.Millisecond))
	}
	return true
}
