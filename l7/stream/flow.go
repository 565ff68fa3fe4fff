package stream

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"time"

	"warmpath/l7/loop"
)

// maxReads bounds one wake's reads of a connection that must be read until it has nothing.
const maxReads = 16

// A Spooler is a client to which a loop can write. *edge.Response describes the methods.
type Spooler interface {
	Spool()
	Backlogged() bool
	Unspool() error
}

// An Owner is the request that a Flow belongs to.
type Owner interface {
	// Returned says that the stream has left the loop, and that a goroutine must call TakeBack.
	// It must not block.
	Returned()
}

// A Flow drives a committed stream on an event loop, so that no goroutine waits for its events.
//
// The loop does only what needs no waiting. At the response's end, at a failure, and when the client's
// socket is full, the stream returns to its owner, which goes on with Relay.
type Flow struct {
	Stream *Stream
	From   *Source
	Client Spooler
	Owner  Owner

	entry loop.Entry
	step  Step
	// refused is set once the stream could not get on a loop.
	refused bool
	// panicked describes a panic on the loop.
	panicked string
}

// takes reports whether the stream can go on a loop. It never does before the first token, which
// the scheduler must hear of, and a body that comes whole would only hold up the others' events.
func (f *Flow) takes() bool {
	s := f.Stream
	return !f.refused && s.generating && (s.isStream || s.length < 0) && f.From.Conn.Uploaded()
}

// Start follows Flowing, and gives the stream to a loop. Nothing that the stream uses may be touched
// from the call until the owner is told of its return.
func (f *Flow) Start(on *loop.Loop) {
	f.step = More
	fd, err := f.From.Conn.Unpoll()
	if err != nil {
		f.Left(err)
		return
	}
	f.Client.Spool()
	f.entry = loop.Entry{Task: f, FD: fd, EdgeTriggered: f.From.Conn.Buffered()}
	on.Add(&f.entry)
}

// Wake implements loop.Task. It does what a round of Relay does.
func (f *Flow) Wake(now time.Time) (due time.Time, stay bool) {
	defer func() {
		if cause := recover(); cause != nil {
			f.panicked = fmt.Sprintf("%v, on a loop:\n%s", cause, debug.Stack())
		}
	}()
	s, from := f.Stream, f.From
	for range maxReads {
		data, err := from.Conn.ReadNow()
		if err != nil && errors.Is(err, os.ErrDeadlineExceeded) && now.Before(from.armed) {
			return from.armed, true
		}
		if f.step = from.feed(s, data, err); f.step == More {
			from.Conn.DropBuffer()
			f.step = from.pace(s, now, err == nil)
		}
		if f.step != More || f.Client.Backlogged() {
			return time.Time{}, false
		}
		if !f.entry.EdgeTriggered {
			return from.armed, true
		}
	}
	return now, true
}

// Left implements loop.Task.
func (f *Flow) Left(err error) {
	f.refused = err != nil
	f.Owner.Returned()
}

// TakeBack waits until the client has all that the loop wrote, and returns the step to Relay from.
// A panic on the loop goes on here, where it costs only this request.
func (f *Flow) TakeBack() Step {
	err := f.Client.Unspool()
	switch {
	case f.panicked != "":
		panic(f.panicked)
	case err != nil:
		return ClientGone
	}
	return f.step
}
