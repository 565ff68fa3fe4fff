package daemontest

import (
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"warmpath/guards/polltest"
)

// leakCheck looks for leftover goroutines whenever no daemon runs in the process, so that tests
// may run in parallel.
type leakCheck struct {
	mu      sync.Mutex
	running int
	// failed keeps one leak from failing every later test.
	failed bool
}

var leaks leakCheck

func (l *leakCheck) enter() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running++
}

func (l *leakCheck) leave(t testing.TB) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.running--; l.running > 0 || l.failed {
		return
	}
	if l.failed = !polltest.Within(Patience, func() bool { return len(daemonGoroutines()) == 0 }); l.failed {
		t.Errorf("goroutines outlived the daemon:\n%s", strings.Join(daemonGoroutines(), "\n\n"))
	}
}

var (
	daemonFrame = regexp.MustCompile(`(?m)^(created by )?warmpath/(daemon|l7|scheduler|tokenpool|guards|assets|bpf)\b`)
	testFrame   = regexp.MustCompile(`testing\.tRunner|_test\.go:|_testmain\.go:|warmpath/benchmarks/|/kubetest\.|/packaging/envoy\.`)
)

// daemonGoroutines returns the stacks that are in the daemon's code and belong to no test, engine or outside program.
func daemonGoroutines() []string {
	dump := make([]byte, 8<<20)
	stacks := strings.Split(string(dump[:runtime.Stack(dump, true)]), "\n\n")
	return slices.DeleteFunc(stacks, func(stack string) bool { return !daemonFrame.MatchString(stack) || testFrame.MatchString(stack) })
}
