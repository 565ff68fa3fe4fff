// Package bpftest helps tests that need the kernel's BPF features.
package bpftest

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/VictoriaMetrics/metrics"
	"golang.org/x/sys/unix"

	"warmpath/bpf"
)

// Require skips the test when the process may not load BPF programs. In CI it fails instead.
func Require(t testing.TB) {
	t.Helper()
	if !bpf.Capable() {
		Unavailable(t, "needs CAP_BPF and CAP_NET_ADMIN")
	}
}

// Unavailable skips the test for the given reason. In CI it fails instead.
func Unavailable(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("this test may not be skipped in CI: it %s", reason)
	}
	t.Skip(reason)
}

// ServiceCapabilities are all that the installed service holds.
var ServiceCapabilities = []uintptr{unix.CAP_BPF, unix.CAP_NET_ADMIN}

const (
	childVariable = "WARMPATH_TEST_UNPRIVILEGED"
	nobody        = 65534
)

// Unprivileged runs the calling top-level test again in a child process, as the user nobody with
// only the given capabilities. It returns true in the child, which should go on with the test, and
// false in the parent once the child has finished.
func Unprivileged(t *testing.T, capabilities ...uintptr) bool {
	t.Helper()
	if os.Getenv(childVariable) == t.Name() {
		return true
	}
	if os.Geteuid() != 0 {
		if len(capabilities) == 0 && !bpf.Capable() {
			return true
		}
		Unavailable(t, "needs root, to start a process with chosen capabilities")
	}
	if len(capabilities) > 0 {
		Require(t)
	}
	// The test binary's folder is private to root, but this link does not go through it.
	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.run=^"+regexp.QuoteMeta(t.Name())+"$")
	child.Dir = "/"
	child.Env = append(os.Environ(), childVariable+"="+t.Name())
	child.SysProcAttr = &syscall.SysProcAttr{
		Credential:  &syscall.Credential{Uid: nobody, Gid: nobody},
		AmbientCaps: capabilities,
	}
	output, err := child.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
		t.Fatalf("without root: %v\n%s", err, output)
	}
	return false
}

// WantMetrics fails the test unless the set's text holds each of the lines.
func WantMetrics(t *testing.T, set *metrics.Set, lines ...string) {
	t.Helper()
	var text strings.Builder
	set.WritePrometheus(&text)
	for _, line := range lines {
		if !strings.Contains(text.String(), line+"\n") {
			t.Errorf("metrics lack %s:\n%s", line, &text)
		}
	}
}
