package peers

import (
	"sync"

	"warmpath/daemon/peers/wire"
	"warmpath/scheduler"
)

// flushBytes is the size at which a frame is sent without waiting for more messages.
const flushBytes = 64 << 10

// A serial runs a node's events one at a time. All of a node's state is guarded by it.
type serial struct {
	clock scheduler.Clock

	mu     sync.Mutex // held while events run
	unsent []*outbox
	after  []func() // run once mu is unlocked

	inbox struct {
		sync.Mutex
		events   []func()
		attended bool // some goroutine will run them
	}
}

// do runs an event and those that it leads to, and then sends their messages together.
// It must not be called from an event.
func (s *serial) do(event func()) {
	s.mu.Lock()
	s.inbox.Lock()
	s.inbox.attended = true
	s.inbox.events = append(s.inbox.events, event)
	for next := 0; next < len(s.inbox.events); next++ {
		event := s.inbox.events[next]
		s.inbox.events[next] = nil
		s.inbox.Unlock()
		event()
		s.inbox.Lock()
	}
	s.inbox.events, s.inbox.attended = s.inbox.events[:0], false
	s.inbox.Unlock()

	for _, o := range s.unsent {
		o.flush()
	}
	clear(s.unsent)
	after := s.after
	s.unsent, s.after = s.unsent[:0], nil
	s.mu.Unlock()
	for _, f := range after {
		f()
	}
}

// post runs an event soon, and never waits. It is for the scheduler's callbacks, which may come from
// within an event, and for responses, which must not wait for a pass over the queue.
func (s *serial) post(event func()) {
	s.inbox.Lock()
	s.inbox.events = append(s.inbox.events, event)
	attended := s.inbox.attended
	s.inbox.attended = true
	s.inbox.Unlock()
	if !attended {
		s.clock.AfterFunc(0, func() { s.do(func() {}) })
	}
}

// An outbox gathers the messages for one Conn into frames.
type outbox struct {
	serial *serial
	conn   Conn // nil once closed
	frame  []byte
}

func (o *outbox) send(m wire.Message) {
	if o.conn == nil {
		return
	}
	if len(o.frame) == 0 {
		o.serial.unsent = append(o.serial.unsent, o)
	}
	if o.frame = wire.Append(o.frame, m); len(o.frame) >= flushBytes {
		o.flush()
	}
}

func (o *outbox) flush() {
	if o.conn != nil && len(o.frame) > 0 {
		o.conn.Send(o.frame)
	}
	o.frame = o.frame[:0]
}

func (o *outbox) close(cause error) {
	if o.conn != nil {
		o.flush()
		o.conn.Close(cause)
		o.conn = nil
	}
}
