// Package netnstest builds networks of namespaces for tests. It needs root.
package netnstest

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"warmpath/bpf/bpftest"
)

// A Host is a network namespace without a name, so that it goes away with the test's process.
type Host struct{ file *os.File }

func current() (Host, error) {
	file, err := os.Open("/proc/thread-self/ns/net")
	return Host{file}, err
}

func (h Host) enter() error { return unix.Setns(int(h.file.Fd()), unix.CLONE_NEWNET) }

// visit calls f after move has taken this thread to another namespace, and then brings it back.
func visit(move, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := current()
	if err != nil {
		return err
	}
	defer home.file.Close()
	if err := move(); err != nil {
		return err
	}
	defer func() {
		if err := home.enter(); err != nil {
			panic(err)
		}
	}()
	return f()
}

func keep(t testing.TB, h Host, err error) Host {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { h.file.Close() })
	return h
}

// NewHost makes a host that has no cable yet.
func NewHost(t testing.TB) (h Host) {
	t.Helper()
	err := visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		h, err = current()
		return err
	})
	return keep(t, h, err)
}

const childVariable = "WARMPATH_TEST_ISOLATED"

// Isolate runs the calling top-level test again, in a process that has a new host to itself. There it returns
// that host and true, and the test should go on. In the parent it returns false once the child has finished.
func Isolate(t *testing.T) (Host, bool) {
	t.Helper()
	if os.Getenv(childVariable) == t.Name() {
		h, err := current()
		return keep(t, h, err), true
	}
	if os.Geteuid() != 0 {
		bpftest.Unavailable(t, "needs root, to make network namespaces")
	}
	child := exec.CommandContext(t.Context(), "/proc/self/exe", append(os.Args[1:], "-test.run=^"+regexp.QuoteMeta(t.Name())+"$")...)
	child.Env = append(os.Environ(), childVariable+"="+t.Name())
	child.Stdout, child.Stderr = t.Output(), t.Output()
	child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if err := child.Run(); err != nil {
		t.Fatalf("in a network namespace: %v", err)
	}
	return Host{}, false
}

// Do calls f inside the host. The sockets and processes that f makes stay there.
func (h Host) Do(f func() error) error { return visit(h.enter, f) }

// Path names the host to ip.
func (h Host) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), h.file.Fd()) }

func (h Host) run(input string, command ...string) error {
	return h.Do(func() error {
		cmd := exec.Command(command[0], command[1:]...)
		cmd.Stdin = strings.NewReader(input)
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", command[0], err, output)
		}
		return nil
	})
}

// IP runs commands of ip, one a line.
func (h Host) IP(format string, args ...any) error {
	return h.run(fmt.Sprintf(format, args...), "ip", "-batch", "-")
}

// Filter replaces the host's nftables rules. Each begins with its chain, which is arriving or leaving.
func (h Host) Filter(rules ...string) error {
	script := "flush ruleset\nadd table ip test\n" +
		"add chain ip test arriving { type filter hook input priority 0; }\n" +
		"add chain ip test leaving { type filter hook output priority 0; }\n"
	for _, rule := range rules {
		script += "add rule ip test " + rule + "\n"
	}
	return h.run(script, "nft", "-f", "-")
}

// Dial connects from inside the host.
func (h Host) Dial(dialer *net.Dialer, addr string) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = dialer.Dial("tcp4", addr)
		return err
	})
	return conn, err
}
