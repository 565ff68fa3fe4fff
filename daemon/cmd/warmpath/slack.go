package main

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// timerSlack is how late the kernel may fire the daemon's timers. Events on sockets are not delayed.
//
// The Go runtime's monitor thread wakes every 20 µs for a while after each system call. At the
// request rates of an LLM fleet, that costs up to a third of the daemon's CPU.
const timerSlack = time.Millisecond

// A thread takes its slack from its creator, and the monitor exists before any of our code runs.
// So the daemon sets the slack and starts itself over, unless systemd has set it already. This is in
// init, which runs on the main thread, whose process-wide attributes must survive.
func init() {
	if len(os.Args) < 2 || os.Args[1] != "serve" || hasSlack() {
		return
	}
	program, err := os.Executable()
	// A real-time thread accepts the call and keeps no slack.
	if err != nil || unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(timerSlack), 0, 0, 0) != nil || !hasSlack() {
		return
	}
	// If this fails, the daemon only costs more.
	_ = unix.Exec(program, os.Args, os.Environ())
}

func hasSlack() bool {
	slack, err := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)
	return err == nil && time.Duration(slack) >= timerSlack
}
