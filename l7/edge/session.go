package edge

import (
	"bytes"
	"context"
	"net"
	"net/netip"
	"sync"
	"time"
)

const (
	// prefaceHead is as much of HTTP/2's connection preface as passes for a head (RFC 9113, section 3.4).
	prefaceHead = "PRI * HTTP/2.0\r\n\r\n"
	// maxSessionInput bounds what a Session's reader may fall behind. Flow control keeps a client well below it.
	maxSessionInput = 8 << 20
	// keptBufferBytes is the largest buffer that a Session or a Substream keeps while it is empty.
	keptBufferBytes = 4 << 10
)

// A Session is a connection that speaks HTTP/2, as plain bytes from the preface on. Each of its requests
// is a Substream. It counts against Limits.Connections as one, or as its open requests if those are more.
type Session struct {
	conn   *Conn
	ctx    context.Context
	endCtx context.CancelFunc
	// arrived wakes Read, and retired is closed by retire.
	arrived, retired chan struct{}
	writing          sync.Mutex

	// conn.mu guards the rest. It is taken after that of a Substream's Conn.
	input   bytes.Buffer
	streams int
	// used is set by the first request, and claimed by the first of a tenant.
	used, claimed, retiring bool
}

// beginSession follows the preface. The caller holds mu.
func (c *Conn) beginSession() {
	c.enter(serving)
	s := &Session{conn: c, arrived: make(chan struct{}, 1), retired: make(chan struct{})}
	s.ctx, s.endCtx = context.WithCancel(c.ctx)
	s.input.WriteString(prefaceHead)
	c.session = s
}

// serve stands in for the handler, for as long as the connection lasts.
func (s *Session) serve() Next {
	s.conn.settle()
	s.conn.server.opts.HTTP2(s)
	s.endCtx()
	// A write that is under way still owns the link.
	s.writing.Lock()
	defer s.writing.Unlock()
	return Close
}

// Peer is Conn.Peer.
func (s *Session) Peer() netip.AddrPort { return s.conn.peer }

// Done is closed by Close, and when the client leaves.
func (s *Session) Done() <-chan struct{} { return s.ctx.Done() }

// Retired is closed when the client should be told to take its next requests to another connection.
func (s *Session) Retired() <-chan struct{} { return s.retired }

// Close ends reads and writes. The socket closes once Options.HTTP2 has returned.
func (s *Session) Close() error {
	s.endCtx()
	return nil
}

// take keeps input for Read. The caller holds conn.mu.
func (s *Session) take(data []byte) {
	switch {
	case s.ctx.Err() != nil:
	case s.input.Len()+len(data) > maxSessionInput:
		s.endCtx()
		go s.conn.Reset()
	default:
		s.input.Write(data)
		signal(s.arrived)
	}
}

// Read waits for input. One goroutine may call it at a time.
func (s *Session) Read(p []byte) (int, error) {
	for s.ctx.Err() == nil {
		s.conn.mu.Lock()
		n, _ := s.input.Read(p)
		if n == 0 && s.input.Len() == 0 && s.input.Cap() > keptBufferBytes {
			s.input = bytes.Buffer{}
		}
		s.conn.mu.Unlock()
		if n > 0 || len(p) == 0 {
			return n, nil
		}
		select {
		case <-s.arrived:
		case <-s.ctx.Done():
		}
	}
	return 0, net.ErrClosed
}

// Write waits while the client is slow to read, for up to Limits.WriteTimeout.
func (s *Session) Write(p []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.ctx.Err() != nil {
		return 0, net.ErrClosed
	}
	if err := s.conn.Write(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Open begins a request. It returns nil if the session is over.
func (s *Session) Open() *Substream {
	parent, server := s.conn, s.conn.server
	c := newConn(parent.worker, parent.peer)
	sub := &Substream{conn: c, session: s, written: make(chan struct{}, 1), sent: make(chan struct{}, 1)}
	// Steering holds a place for each accepted socket until that settles, and this one has none.
	c.link, c.preamble, c.settled = sub, nil, true
	// Its request has begun, so a stop must not take it for an idle connection.
	c.phase = readingHead

	c.mu.Lock()
	defer c.mu.Unlock()
	parent.mu.Lock()
	defer parent.mu.Unlock()
	if s.ctx.Err() != nil {
		c.endCtx()
		return nil
	}
	s.used = true
	s.streams++
	if s.streams > 1 {
		c.overLimit = !server.add(c)
		return sub
	}
	// The only request stands in its connection's place under the limits.
	server.busySessions.Add(1)
	server.add(c)
	c.overLimit, c.tenant, parent.tenant = parent.overLimit, parent.tenant, nil
	return sub
}

// release ends a request. The caller holds c.mu.
func (s *Session) release(c *Conn) {
	parent := s.conn
	parent.mu.Lock()
	defer parent.mu.Unlock()
	s.streams--
	if s.streams == 0 {
		s.restartIdle(time.Now())
		parent.server.busySessions.Add(-1)
	}
	// Between requests a connection belongs to a tenant, as one of HTTP/1 does.
	if c.tenant != nil && parent.tenant == nil && parent.phase != finished {
		parent.tenant, c.tenant, s.claimed = c.tenant, nil, true
	}
	parent.overLimit = parent.overLimit && c.overLimit
	if parent.overLimit || s.claimed && s.streams == 0 && parent.tenant == nil {
		s.retire(time.Now())
	}
}

// expire is the session's part of Conn.expire. The caller holds conn.mu.
func (s *Session) expire(now time.Time, limits *Limits) {
	var idle time.Duration
	// The end of the last response may still be waiting for a slow client.
	if s.streams == 0 && !s.conn.blocked {
		idle = now.Sub(s.conn.since)
	}
	switch {
	case s.retiring && idle > lingerTime:
		s.endCtx()
	case s.conn.server.draining.Load(), idle > limits.IdleTimeout, !s.used && idle > limits.HeadTimeout:
		s.retire(now)
	}
}

// retire lets the open requests finish, and those that cross the news. The caller holds conn.mu.
func (s *Session) retire(now time.Time) {
	if !s.retiring {
		s.retiring = true
		s.restartIdle(now)
		close(s.retired)
	}
}

// restartIdle leaves the clock to a write that waits, whose end restarts it. The caller holds conn.mu.
func (s *Session) restartIdle(now time.Time) {
	if !s.conn.blocked {
		s.conn.since = now
	}
}

// signal wakes the one goroutine that waits on a channel with room for one, now or when it next does.
func signal(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}
