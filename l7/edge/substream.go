package edge

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
)

// A Sink takes one response, and frames it for HTTP/2.
type Sink interface {
	// Head is as in Response.
	Head(status int, fields []byte, length int64)
	// Write sends the head if it hasn't yet, and p, which may be empty. It waits while the client is slow to read.
	Write(p []byte) error
}

// A Substream is one request of a Session. It is the link of a Conn of its own, so the limits, the
// timeouts, the loops and the handler treat it as they do a connection that brings one request.
//
// Its buffer stands in for a socket's: writes return at once until flushBytes wait in it, and Copy empties it.
type Substream struct {
	conn    *Conn
	session *Session
	// written wakes Copy, and sent wakes flush.
	written, sent chan struct{}

	mu sync.Mutex
	output
	// queued counts the unsent bytes, and those that Copy has taken but the sink has not.
	queued int
}

// output is what the handler has written since Copy last looked.
type output struct {
	// status is 0 unless there is a head to send.
	status int
	fields []byte
	length int64
	unsent []byte
	// whole is set by the response's last write, and ended once the handler has done.
	whole, ended bool
}

// substream is nil for a connection of its own.
func (c *Conn) substream() *Substream {
	s, _ := c.link.(*Substream)
	return s
}

// Feed takes the request in HTTP/1.1's spelling, and reports whether more of it is wanted.
func (s *Substream) Feed(data []byte) (more bool) {
	c := s.conn
	if c.feed(data) {
		c.server.runners.start(job{conn: c})
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.phase < serving
}

// Copy sends the response, and reports whether that was whole. If not, the client must be shown a cut.
func (s *Substream) Copy(to Sink) (whole bool) {
	for spare := []byte(nil); ; {
		select {
		case <-s.written:
		case <-s.conn.ctx.Done():
			return false
		}
		s.mu.Lock()
		out := s.output
		s.output = output{unsent: spare, whole: out.whole}
		s.mu.Unlock()

		if out.status != 0 {
			to.Head(out.status, out.fields, out.length)
			if len(out.unsent) == 0 && to.Write(nil) != nil {
				return false
			}
		}
		for piece := range slices.Chunk(out.unsent, flushBytes) {
			if to.Write(piece) != nil {
				return false
			}
			s.mu.Lock()
			s.queued -= len(piece)
			s.mu.Unlock()
			signal(s.sent)
		}
		if out.ended {
			return out.whole
		}
		spare = nil
		if cap(out.unsent) <= keptBufferBytes {
			spare = out.unsent[:0]
		}
	}
}

// Context ends when the request has been given up, and the sink must then stop waiting.
func (s *Substream) Context() context.Context { return s.conn.ctx }

// Close must follow Session.Open. Before the response's end it means that the client has left.
func (s *Substream) Close() { s.conn.linkClosed() }

// head keeps a head, which goes out with the next write.
func (s *Substream) head(status int, fields []byte, length int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.status, s.fields, s.length = status, slices.Clone(fields), length
}

func (s *Substream) write(parts [][]byte) error {
	if s.conn.ctx.Err() != nil {
		return net.ErrClosed
	}
	s.mu.Lock()
	for _, part := range parts {
		s.unsent, s.queued = append(s.unsent, part...), s.queued+len(part)
	}
	s.whole = s.conn.answered.Load()
	full := s.full()
	s.mu.Unlock()
	signal(s.written)
	if full {
		return errFull
	}
	return nil
}

// full makes the last write wait for every byte, so that the write timeout covers them all. The caller holds mu.
func (s *Substream) full() bool { return s.queued > flushBytes || s.whole && s.queued > 0 }

func (s *Substream) flush() error {
	select {
	case <-s.sent:
	case <-s.conn.ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !s.full():
		return nil
	case s.conn.ctx.Err() != nil:
		return net.ErrClosed
	}
	return errFull
}

func (s *Substream) closeWrite() {
	s.mu.Lock()
	s.ended = true
	s.mu.Unlock()
	signal(s.written)
}

func (s *Substream) close(bool) { s.Close() }

func (s *Substream) detach() (Duplex, error) { return nil, errors.ErrUnsupported }

func (s *Substream) control(func(fd int)) bool { return false }

func (s *Substream) trim() {}
