package h2

import (
	"io"
	"net"
	"net/netip"
	"sync"
	"time"
)

// What RFC 9113, sections 4.1 and 6, says of frames.
const (
	frameHeaderBytes  = 9
	frameHeaders      = 0x1
	frameGoAway       = 0x7
	frameContinuation = 0x9
	flagEndHeaders    = 0x4
)

// notice is a GOAWAY with no error and the highest stream id: the client must open no more streams,
// but those on their way are still served (section 6.8).
var notice = []byte{0, 0, 8, frameGoAway, 0, 0, 0, 0, 0, 0x7f, 0xff, 0xff, 0xff, 0, 0, 0, 0}

// conn is a session as the library's server sees it. That server's own GOAWAY drops the requests which
// cross it, and not every client sends those again. So conn puts a notice between its frames first.
type conn struct {
	socket io.ReadWriteCloser
	peer   netip.AddrPort

	mu        sync.Mutex
	sent      frames
	noticeDue bool
}

func (c *conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, err := c.socket.Write(p)
	c.sent.follow(p[:n])
	c.tryNotice()
	return n, err
}

// giveNotice sends the notice, now or as soon as a write ends where it can go.
func (c *conn) giveNotice() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.noticeDue = true
	c.tryNotice()
}

func (c *conn) tryNotice() {
	// A later GOAWAY must not name a higher stream than an earlier one.
	if c.noticeDue && c.sent.between() && !c.sent.wentAway {
		c.noticeDue = false
		_, _ = c.socket.Write(notice) // After a failure the session is over.
	}
}

func (c *conn) Read(p []byte) (int, error)       { return c.socket.Read(p) }
func (c *conn) Close() error                     { return c.socket.Close() }
func (c *conn) LocalAddr() net.Addr              { return new(net.TCPAddr) }
func (c *conn) RemoteAddr() net.Addr             { return net.TCPAddrFromAddrPort(c.peer) }
func (c *conn) SetDeadline(time.Time) error      { return nil }
func (c *conn) SetReadDeadline(time.Time) error  { return nil }
func (c *conn) SetWriteDeadline(time.Time) error { return nil }

// frames follows the framing of a server's output.
type frames struct {
	header [frameHeaderBytes]byte
	// seen counts the bytes of an unfinished header, and left those of the payload that are still to come.
	seen, left int
	// open is set while the last frame may be followed by any other.
	open, wentAway bool
}

func (f *frames) follow(p []byte) {
	for len(p) > 0 {
		if f.left > 0 {
			n := min(f.left, len(p))
			f.left, p = f.left-n, p[n:]
			continue
		}
		n := copy(f.header[f.seen:], p)
		f.seen, p = f.seen+n, p[n:]
		if f.seen < frameHeaderBytes {
			return
		}
		kind, flags := f.header[3], f.header[4]
		f.seen, f.left = 0, int(f.header[0])<<16|int(f.header[1])<<8|int(f.header[2])
		f.open = kind != frameHeaders && kind != frameContinuation || flags&flagEndHeaders != 0
		f.wentAway = f.wentAway || kind == frameGoAway
	}
}

// between reports whether another frame can go here: after the first, and not within one or within a block of headers.
func (f *frames) between() bool { return f.open && f.seen == 0 && f.left == 0 }

// listener accepts one connection.
type listener struct{ next net.Conn }

func (l *listener) Accept() (net.Conn, error) {
	next := l.next
	if next == nil {
		return nil, io.EOF
	}
	l.next = nil
	return next, nil
}

func (l *listener) Close() error   { return nil }
func (l *listener) Addr() net.Addr { return new(net.TCPAddr) }
