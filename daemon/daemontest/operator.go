package daemontest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// executable is the link that the process was started through, and that an upgrade starts again.
func (d *Daemon) executable() string { return filepath.Join(d.Dir, "warmpath") }

// Install replaces the daemon's binary, as a package manager would. The next upgrade or Restart runs it.
func (d *Daemon) Install(program string) {
	d.t.Helper()
	program, err := filepath.Abs(program)
	if err == nil {
		os.Remove(d.executable())
		err = os.Symlink(program, d.executable())
	}
	if err != nil {
		d.t.Fatal(err)
	}
}

// Command prepares a command line of the installed binary that speaks to this daemon. It needs Options.Program.
func (d *Daemon) Command(args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(d.t.Context(), 4*Patience)
	d.t.Cleanup(cancel)
	command := exec.CommandContext(ctx, d.executable(), args...)
	command.Env = []string{"WARMPATH_ADMIN=" + d.AdminURL, "GORACE=atexit_sleep_ms=0"}
	return command
}

// Run runs a Command that must succeed, and returns its output.
func (d *Daemon) Run(args ...string) string {
	d.t.Helper()
	output, err := d.Command(args...).CombinedOutput()
	if err != nil {
		d.t.Fatalf("warmpath %s: %v\n%s", strings.Join(args, " "), err, output)
	}
	// After an upgrade, a kept connection leads to a process that is about to close it.
	d.Client.CloseIdleConnections()
	return string(output)
}
