package daemontest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// Build returns the path of a warmpath binary: $WARMPATH_BIN, or else one built for this test.
func Build(t testing.TB) string {
	t.Helper()
	if path := os.Getenv("WARMPATH_BIN"); path != "" {
		return path
	}
	path := filepath.Join(t.TempDir(), "warmpath")
	args := []string{"build", "-ldflags=-s -w", "-o", path}
	// Built as the test was, its packages are already in the cache.
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race")
	}
	if output, err := exec.Command("go", append(args, "warmpath/daemon/cmd/warmpath")...).CombinedOutput(); err != nil {
		t.Fatalf("build warmpath: %v\n%s", err, output)
	}
	return path
}

// process is the first of a line of daemons, each the successor of the one before.
type process struct {
	command *exec.Cmd
	// err is set before Daemon.done is closed.
	err    error
	killed bool
}

var servingLine = regexp.MustCompile(`serving\W+listen\W+([\d.:]+)\W+admin\W+([\d.:]+)\W+pid\W+(\d+)`)

func (d *Daemon) startProcess(log *os.File) error {
	args := []string{"serve", "--config", d.ConfigFile, "--listen", anyPort, "--admin-listen", anyPort, "--fast-path", d.opts.FastPath}
	for _, url := range d.opts.Endpoints {
		args = append(args, "--endpoint", url)
	}
	for model, dir := range d.opts.Tokenizers {
		args = append(args, "--tokenizer", model+"="+dir)
	}
	p := &process{command: exec.Command(d.opts.Program, args...)}
	p.command.Stdout, p.command.Stderr = log, log
	p.command.Env = []string{"STATE_DIRECTORY=" + d.opts.StateDir, "PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0"}
	for name, value := range d.opts.Env {
		p.command.Env = append(p.command.Env, name+"="+value)
	}
	if err := p.command.Start(); err != nil {
		return err
	}
	d.process, d.shutdown = p, func() { d.Signal(syscall.SIGTERM) }
	go func() {
		defer close(d.done)
		p.err = p.command.Wait()
	}()
	poll(func() bool { return d.exited() || servingLine.MatchString(d.Log()) })
	match := servingLine.FindStringSubmatch(d.Log())
	if match == nil {
		_ = p.command.Process.Kill()
		<-d.done
		return errors.Join(p.err, errors.New(d.Log()))
	}
	d.Addr, d.AdminAddr = match[1], match[2]
	return nil
}

func (d *Daemon) exited() bool {
	select {
	case <-d.done:
		return true
	default:
		return false
	}
}

// PID is the id of the process that serves now, which an upgrade changes. Done is about the first.
func (d *Daemon) PID() int {
	matches := servingLine.FindAllStringSubmatch(d.Log(), -1)
	pid, _ := strconv.Atoi(matches[len(matches)-1][3])
	return pid
}

// alive reports whether pid is still one of this daemon's processes, and no stranger that got its id.
func (d *Daemon) alive(pid int) bool {
	arguments, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return strings.Contains(string(arguments), d.ConfigFile)
}

// Signal sends a signal to the process that serves now. It needs Options.Program.
func (d *Daemon) Signal(signal syscall.Signal) {
	if d.process == nil {
		d.t.Fatal("only a daemon with Options.Program takes signals")
	}
	if pid := d.PID(); d.alive(pid) {
		_ = unix.Kill(pid, signal)
	}
}

// Kill ends the process as kill -9 does, and waits for that.
func (d *Daemon) Kill() {
	d.stopping.Do(func() {})
	d.Signal(syscall.SIGKILL)
	d.process.killed = true
	d.Stop()
}

func (p *process) finish(d *Daemon) {
	d.t.Helper()
	for _, match := range servingLine.FindAllStringSubmatch(d.Log(), -1) {
		if pid, _ := strconv.Atoi(match[3]); !poll(func() bool { return !d.alive(pid) }) {
			d.t.Errorf("process %d did not stop", pid)
			_ = unix.Kill(pid, syscall.SIGKILL)
		}
	}
	<-d.done
	if p.err != nil && !p.killed {
		d.t.Errorf("the daemon ended with %v", p.err)
	}
	if strings.Contains(d.Log(), "WARNING: DATA RACE") {
		d.t.Errorf("the daemon had a data race:\n%s", d.Log())
	}
}
