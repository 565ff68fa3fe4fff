package native

// #include "native.h"
import "C"

import "unsafe"

// Thread is a thread that runs no Go code, so it can be pinned and given a low priority without
// holding up any goroutine but its caller. One goroutine uses it at a time. Where a function
// takes a Thread, nil means the caller's own.
type Thread struct{ reply C.warmpath_reply }

// NewThread starts a thread.
func NewThread() (*Thread, error) {
	t := &Thread{C.warmpath_new_thread()}
	if err := check(&t.reply); err != nil {
		return nil, err
	}
	handles.Add(1)
	return t, nil
}

// ID returns the kernel's id of the thread.
func (t *Thread) ID() int { return int(t.reply.thread_id) }

// Close ends the thread. Call it once.
func (t *Thread) Close() {
	C.warmpath_free(t.reply)
	handles.Add(-1)
}

func (t *Thread) handle() unsafe.Pointer {
	if t == nil {
		return nil
	}
	return t.reply.thread
}
