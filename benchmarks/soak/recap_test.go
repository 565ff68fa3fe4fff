//go:build soak

package soak

import (
	"fmt"
	"strings"
	"sync"
	"testing"
)

// recap repeats a test's failures at its very end, where the daemon's log can't bury them.
type recap struct {
	testing.TB
	mu       sync.Mutex
	failures []string
}

// withRecap must come before anything else that registers a cleanup.
func withRecap(t testing.TB) testing.TB {
	r := &recap{TB: t}
	t.Cleanup(func() {
		for _, failure := range r.failures[:min(len(r.failures), 5)] {
			t.Logf("failed: %.1000s", strings.Join(strings.Fields(failure), " "))
		}
	})
	return r
}

func (r *recap) Errorf(format string, args ...any) {
	r.Helper()
	r.mu.Lock()
	r.failures = append(r.failures, fmt.Sprintf(format, args...))
	r.mu.Unlock()
	r.TB.Errorf(format, args...)
}

func (r *recap) Fatalf(format string, args ...any) {
	r.Helper()
	r.Errorf(format, args...)
	r.FailNow()
}
