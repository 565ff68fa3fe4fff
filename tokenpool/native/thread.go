package native

// #include "native.h"
import "C"

import (
	"os"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Thread is a thread that runs no Go code, so it can be pinned and given a low priority without
// holding up any goroutine but its caller. One goroutine uses it at a time. Where a function
// takes a Thread, nil means the caller's own.
type Thread struct {
	started C.warmpath_reply
	// done is an eventfd that the thread adds to after each call. The caller waits for it in Go's
	// poller, which is edge-triggered, so nothing needs to read it.
	done    *os.File
	poller  syscall.RawConn
	replied func(uintptr) bool
	reply   C.warmpath_reply
	pinned  runtime.Pinner
}

// NewThread starts a thread.
func NewThread() (*Thread, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	t := &Thread{done: os.NewFile(uintptr(fd), "eventfd")}
	t.replied = func(uintptr) bool {
		t.reply = C.warmpath_take_reply(t.started.thread)
		return !bool(t.reply.pending)
	}
	if t.poller, err = t.done.SyscallConn(); err == nil {
		t.started = C.warmpath_new_thread(C.int(fd))
		err = check(&t.started)
	}
	if err != nil {
		_ = t.done.Close() // nothing was written
		return nil, err
	}
	handles.Add(1)
	return t, nil
}

// ID returns the kernel's id of the thread.
func (t *Thread) ID() int { return int(t.started.thread_id) }

// Close ends the thread. Call it once.
func (t *Thread) Close() {
	C.warmpath_free(t.started)
	_ = t.done.Close() // an eventfd has nothing to flush
	handles.Add(-1)
}

func (t *Thread) handle() unsafe.Pointer {
	if t == nil {
		return nil
	}
	return t.started.thread
}

// lend returns the start of items, which the thread may read until wait returns.
func lend[T any](to *Thread, items []T) unsafe.Pointer {
	if len(items) == 0 {
		return nil
	}
	if to != nil {
		to.pinned.Pin(&items[0])
	}
	return unsafe.Pointer(&items[0])
}

// wait takes what an entry point returned, and gives the call's own reply.
func (t *Thread) wait(reply C.warmpath_reply) C.warmpath_reply {
	if t == nil {
		return reply
	}
	defer t.pinned.Unpin()
	if !reply.pending {
		return reply
	}
	// The call must be seen to its end, also if the poller had no room for the eventfd.
	for t.poller.Read(t.replied) != nil {
		time.Sleep(time.Millisecond)
	}
	return t.reply
}
