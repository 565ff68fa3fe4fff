// Package opstest runs the real executable as an operator would: in processes of its own, which
// tests signal, kill and replace.
package opstest

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"warmpath/daemon/admin/api"
)

// Patience bounds every wait. It is long, for machines that are busy.
const Patience = 2 * time.Minute

// Builder builds the executable once for a package's tests, which must run through its Main.
type Builder struct {
	dir  string
	once sync.Once
	err  error
}

// Main runs the tests and removes the executable.
func (b *Builder) Main(m *testing.M) {
	if b.dir, b.err = os.MkdirTemp("", "warmpath-build"); b.err == nil {
		defer os.RemoveAll(b.dir)
	}
	m.Run()
}

// Executable returns its path. It has the race detector if the tests do.
func (b *Builder) Executable(t *testing.T) string {
	t.Helper()
	path := filepath.Join(b.dir, "warmpath")
	b.once.Do(func() {
		// Listing the sources makes go test's cache depend on them.
		_ = filepath.WalkDir("../..", func(_ string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Name() == ".git" && entry.IsDir() {
				return fs.SkipDir
			}
			return nil
		})
		info, _ := debug.ReadBuildInfo()
		race := slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
		output, err := exec.Command("go", "build", fmt.Sprint("-race=", race), "-ldflags=-w", "-o", path, "warmpath/daemon/cmd/warmpath").CombinedOutput()
		if err != nil {
			b.err = fmt.Errorf("%w: %s", err, output)
		}
	})
	if b.err != nil {
		t.Fatal(b.err)
	}
	return path
}

// Balancer is one installation: a link to the executable, a configuration, a state directory and a log.
type Balancer struct {
	// URL and AdminURL change at each Start.
	URL, AdminURL string
	Admin         *api.Client

	t     *testing.T
	dir   string
	first *exec.Cmd
}

// Start installs a balancer on loopback, with config added to its file, and starts it.
func (b *Builder) Start(t *testing.T, config string) *Balancer {
	t.Helper()
	balancer := &Balancer{t: t, dir: t.TempDir()}
	balancer.Install(b.Executable(t))
	balancer.Configure(config)
	t.Cleanup(func() {
		balancer.Kill()
		log := balancer.Log()
		if strings.Contains(log, "DATA RACE") || strings.Contains(log, "\npanic: ") {
			t.Error("the daemon raced or panicked")
		}
		if t.Failed() {
			t.Logf("the daemon's log:\n%s", log[max(0, len(log)-8000):])
		}
	})
	balancer.Start()
	return balancer
}

// Path gives a file of the installation: warmpath, config.yaml, log, or one under state.
func (b *Balancer) Path(name string) string { return filepath.Join(b.dir, name) }

// Install points the installation's link at an executable.
func (b *Balancer) Install(executable string) {
	os.Remove(b.Path("warmpath"))
	b.check(os.Symlink(executable, b.Path("warmpath")))
}

// Configure rewrites the file.
func (b *Balancer) Configure(config string) {
	b.check(os.WriteFile(b.Path("config.yaml"), []byte("listen: 127.0.0.1:0\nadmin: {listen: '127.0.0.1:0'}\n"+config+"\n"), 0o600))
}

// Start starts a balancer that isn't running, and waits until it serves.
func (b *Balancer) Start() {
	b.t.Helper()
	earlier := len(b.Log())
	log, err := os.OpenFile(b.Path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	b.check(err)
	defer log.Close()
	b.first = exec.Command(b.Path("warmpath"), "serve", "--config", b.Path("config.yaml"))
	b.first.Env = []string{"STATE_DIRECTORY=" + b.Path("state"), "GORACE=atexit_sleep_ms=0"}
	b.first.Stdout, b.first.Stderr = log, log
	b.first.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	b.check(b.first.Start())

	serving := regexp.MustCompile(`msg=serving listen=(\S+) admin=(\S+)`)
	Await(b.t, "the start", func() bool { return serving.MatchString(b.Log()[earlier:]) || !Running(b.first.Process.Pid) })
	addresses := serving.FindStringSubmatch(b.Log()[earlier:])
	if addresses == nil {
		b.t.Fatal("the daemon exited")
	}
	b.URL, b.AdminURL = "http://"+addresses[1], "http://"+addresses[2]
	b.Admin, err = api.NewClient(b.AdminURL, "")
	b.check(err)
}

// Kill sends SIGKILL to the process that Start started and to its successors.
func (b *Balancer) Kill() {
	if b.first != nil && b.first.Process != nil {
		_ = syscall.Kill(-b.first.Process.Pid, syscall.SIGKILL)
		_ = b.first.Wait()
		b.first = nil
	}
}

// Signal signals the process that serves at present, and returns its id.
func (b *Balancer) Signal(signal syscall.Signal) int {
	pid := b.Status().PID
	b.check(syscall.Kill(pid, signal))
	return pid
}

// Log is all that the installation's processes have written.
func (b *Balancer) Log() string {
	log, _ := os.ReadFile(b.Path("log"))
	return string(log)
}

// Status asks the admin listener.
func (b *Balancer) Status() *api.Status {
	b.t.Helper()
	status, err := b.Admin.Status(context.Background())
	b.check(err)
	return status
}

// AwaitStates waits until the endpoints are exactly these, in these states.
func (b *Balancer) AwaitStates(want map[string]string) {
	b.t.Helper()
	Await(b.t, fmt.Sprint(want), func() bool {
		endpoints := b.Status().Endpoints
		return len(endpoints) == len(want) && !slices.ContainsFunc(endpoints, func(e api.Endpoint) bool { return want[e.URL] != e.State })
	})
}

// Command prepares a command line that speaks to this balancer.
func (b *Balancer) Command(args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(b.t.Context(), Patience)
	b.t.Cleanup(cancel)
	command := exec.CommandContext(ctx, b.first.Path, args...)
	command.Env = []string{"WARMPATH_ADMIN=" + b.AdminURL, "GORACE=atexit_sleep_ms=0"}
	return command
}

// Run runs a command that must succeed, and returns its output.
func (b *Balancer) Run(args ...string) string {
	b.t.Helper()
	output, err := b.Command(args...).CombinedOutput()
	if err != nil {
		b.t.Fatalf("warmpath %s: %v\n%s", strings.Join(args, " "), err, output)
	}
	return string(output)
}

func (b *Balancer) check(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

// Running reports whether a process exists and is no zombie.
func Running(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

// Await polls until done.
func Await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}
