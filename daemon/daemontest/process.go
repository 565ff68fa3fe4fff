package daemontest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"warmpath/guards/polltest"
)

// process is the first of a line of daemons, each the successor of the one before.
type process struct {
	command *exec.Cmd
	// err is set before Daemon.done is closed.
	err    error
	killed bool
}

var (
	servingLine = regexp.MustCompile(`serving\W+listen\W+([\d.:]+|off)\W+admin\W+([\d.:]+)\W+pid\W+(\d+)`)
	listenKey   = regexp.MustCompile(`(?m)^listen:`)
)

func (d *Daemon) startProcess(log *os.File) error {
	args := []string{"serve", "--config", d.ConfigFile, "--admin-listen", anyPort, "--fast-path", d.opts.FastPath}
	if !listenKey.MatchString(d.opts.YAML) {
		args = append(args, "--listen", anyPort)
	}
	for _, url := range d.opts.Endpoints {
		args = append(args, "--endpoint", url)
	}
	for model, dir := range d.opts.Tokenizers {
		args = append(args, "--tokenizer", model+"="+dir)
	}
	earlier := len(d.Log())
	p := &process{command: exec.Command(d.executable(), args...)}
	p.command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	p.command.Stdout, p.command.Stderr = log, log
	p.command.Env = []string{"STATE_DIRECTORY=" + d.opts.StateDir, "PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0"}
	for name, value := range d.opts.Env {
		p.command.Env = append(p.command.Env, name+"="+value)
	}
	start := p.command.Start
	if h := d.opts.Host; h != nil {
		start = func() error { return h.Do(p.command.Start) }
	}
	if err := start(); err != nil {
		return err
	}
	d.process, d.shutdown = p, func() { d.Signal(syscall.SIGTERM) }
	go func() {
		defer close(d.done)
		p.err = p.command.Wait()
	}()
	polltest.Within(Patience, func() bool { return d.exited() || servingLine.MatchString(d.Log()[earlier:]) })
	match := servingLine.FindStringSubmatch(d.Log()[earlier:])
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
	pids := d.pids()
	return pids[len(pids)-1]
}

// pids lists every process that has served, oldest first.
func (d *Daemon) pids() (pids []int) {
	for _, match := range servingLine.FindAllStringSubmatch(d.Log(), -1) {
		pid, _ := strconv.Atoi(match[3])
		pids = append(pids, pid)
	}
	return pids
}

// Running reports whether a process exists and is no zombie.
func Running(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

// alive reports whether pid is still one of this daemon's processes, and no stranger that got its id.
func (d *Daemon) alive(pid int) bool {
	arguments, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return strings.Contains(string(arguments), d.ConfigFile)
}

// Signal sends a signal to the process that serves now. It needs Options.Program.
func (d *Daemon) Signal(signal syscall.Signal) { d.SignalProcess(d.PID(), signal) }

// SignalProcess sends a signal to one of the daemon's processes, which may have been replaced since.
func (d *Daemon) SignalProcess(pid int, signal syscall.Signal) {
	if d.process == nil {
		d.t.Fatal("only a daemon with Options.Program takes signals")
	}
	if signal == syscall.SIGKILL && pid == d.process.command.Process.Pid {
		d.process.killed = true
	}
	if d.alive(pid) {
		_ = unix.Kill(pid, signal)
	}
}

// Kill ends the daemon's processes as kill -9 does, and waits for that.
func (d *Daemon) Kill() {
	d.stopping.Do(func() {})
	for _, pid := range d.pids() {
		d.SignalProcess(pid, syscall.SIGKILL)
	}
	d.Stop()
}

func (p *process) finish(d *Daemon) {
	d.t.Helper()
	for _, pid := range d.pids() {
		if !polltest.Within(Patience, func() bool { return !d.alive(pid) }) {
			d.t.Errorf("process %d did not stop", pid)
			_ = unix.Kill(pid, syscall.SIGKILL)
		}
	}
	<-d.done
	if p.err != nil && !p.killed {
		d.t.Errorf("the daemon ended with %v", p.err)
	}
	if log := d.Log(); strings.Contains(log, "WARNING: DATA RACE") || strings.Contains(log, "\npanic: ") {
		d.t.Errorf("the daemon raced or panicked:\n%s", log)
	}
}
