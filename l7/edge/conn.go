package edge

import (
	"context"
	"io"
	"net/netip"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"warmpath/l7/forwarded"
	"warmpath/l7/http1"
	"warmpath/l7/rawio"
)

// lingerTime is how long a finished connection waits for its client to close. Closing first with
// input unread would send a reset, which can destroy a response that is still on its way.
const lingerTime = 4 * time.Second

// Duplex is a connection that no longer speaks HTTP.
type Duplex interface {
	io.ReadWriteCloser
	SetWriteDeadline(t time.Time) error
}

// link is the socket under a Conn.
type link interface {
	// write never waits. If it returns errFull, it has kept a copy of what the socket did not take.
	write(parts [][]byte) error
	// flush waits until the socket has taken some of that, and returns errFull if more is left.
	flush() error
	closeWrite()
	// close leads to Conn.linkClosed, and so must be called without Conn.mu.
	close(reset bool)
	// detach leaves the link as it was if it fails.
	detach() (Duplex, error)
	control(f func(fd int)) bool
	// trim lets go of spare read buffers.
	trim()
}

type phase uint8

const (
	idle phase = iota
	readingHead
	readingBody
	// In serving, the handler's goroutine owns the request, and input only joins the backlog.
	serving
	lingering
	finished
)

// Conn is one client's connection, or one Substream. Its exported methods are for the handler, while it has a request.
type Conn struct {
	server *Server
	worker *worker
	peer   netip.AddrPort
	link   link
	ctx    context.Context
	endCtx context.CancelFunc
	parts  [rawio.MaxParts][]byte
	// answered is set by WriteLast, and cleared for each request.
	answered atomic.Bool
	// writeErr is the state of the link's output. While spooling is set, Write doesn't wait for it.
	writeErr error
	spooling bool
	// settled is set once steering has been told so, and streaming by OpenStream.
	settled, streaming bool

	watching sync.Mutex
	watcher  Interrupter

	mu    sync.Mutex
	phase phase
	since time.Time
	// preamble is set while a PROXY header may yet come, which replaces peer.
	preamble *forwarded.Preamble
	// session is set once the connection speaks HTTP/2. It is then serving to its end.
	session *Session
	// used is set once a request has been served.
	used      bool
	overLimit bool
	gone      bool
	hijacked  bool
	// blocked is set while a write waits for the client, and stalled once that has taken too long.
	blocked, stalled bool
	tenancy
	reader
}

func newConn(w *worker, peer netip.AddrPort) *Conn {
	c := &Conn{server: w.server, worker: w, peer: peer, since: time.Now()}
	c.ctx, c.endCtx = context.WithCancel(context.Background())
	if w.server.proxySenders.Load().Trusts(peer.Addr()) {
		c.preamble = new(forwarded.Preamble)
	}
	return c
}

func (c *Conn) open(l link) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.link = l
	c.overLimit = !c.server.add(c)
}

// Context ends when the client leaves. A half-close counts as leaving.
func (c *Conn) Context() context.Context { return c.ctx }

// Peer is the connection's other end, or the client that its PROXY header names.
func (c *Conn) Peer() netip.AddrPort { return c.peer }

// KeepAlive reports whether another request may follow this one.
func (c *Conn) KeepAlive() bool {
	return c.request.KeepAlive && c.request.whole && !c.server.draining.Load()
}

// Reset breaks the connection, so that the client can't take its end for the end of a body.
func (c *Conn) Reset() {
	c.cancel()
	c.link.close(true)
}

// ReleaseBody lets the request's body go. Nothing may point into it afterwards.
func (c *Conn) ReleaseBody() {
	c.request.Body = nil
	c.body.free(c.server)
	c.CountCopies(0)
	c.link.trim()
}

// Control calls f with the socket's descriptor, which stays open meanwhile. It returns false,
// without calling f, if the socket has closed or doesn't carry plain bytes.
func (c *Conn) Control(f func(fd int)) bool { return c.link.control(f) }

// Hijack hands the connection over, with any bytes that followed the request. The handler must
// close it before Serve returns, and when the context ends. After an error it can still answer.
func (c *Conn) Hijack() (Duplex, []byte, error) {
	if err := c.flush(); err != nil {
		return nil, nil, err
	}
	c.mu.Lock()
	c.hijacked = true
	c.mu.Unlock()
	conn, err := c.link.detach()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.hijacked = err == nil; !c.hijacked && c.gone {
		c.cancel()
	}
	return conn, slices.Clone(c.backlog.bytes), err
}

// serve answers the request that feed completed, or goes on with the one that rest belongs to, and
// then answers any that are pipelined behind it.
func (c *Conn) serve(rest Continuation) {
	for next := c.answer(rest); next != Suspend && c.next(next == KeepAlive); {
		next = c.answer(nil)
	}
}

func (c *Conn) answer(rest Continuation) Next {
	defer func() {
		if cause := recover(); cause != nil {
			c.server.opts.Logger.Error("a handler panicked", "cause", cause, "stack", string(debug.Stack()))
			c.Reset()
		}
	}()
	if rest != nil {
		return rest.Continue()
	}
	if c.session != nil {
		return c.session.serve()
	}
	return c.server.opts.Handler.Serve(c, &c.request)
}

// next ends a request, and reports whether another is ready to be served.
func (c *Conn) next(keepAlive bool) bool {
	if !keepAlive {
		// This comes last, so that a Substream has given up its place before its client sees the end.
		defer c.link.closeWrite()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.used = true
	c.closeStream()
	c.answered.Store(false)
	c.clearRequest()
	switch {
	case c.gone:
		c.finish()
	case keepAlive:
		c.enter(idle)
		return c.readBacklog()
	default:
		c.backlog.free(c.server)
		c.enter(lingering)
	}
	return false
}

func (c *Conn) enter(p phase) { c.phase, c.since = p, time.Now() }

func (c *Conn) linkClosed() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.gone {
		return
	}
	c.gone = true
	if !c.hijacked {
		c.cancel()
	}
	if c.phase != serving {
		c.finish()
	}
}

// finish runs once, when both the socket and the handler are done. The caller holds mu.
func (c *Conn) finish() {
	c.phase = finished
	c.cancel()
	c.clearRequest()
	c.backlog.free(c.server)
	c.closeStream()
	if sub := c.substream(); sub != nil {
		sub.session.release(c)
	}
	c.disown()
	c.server.remove(c)
}

// postpone takes a pause of this process out of the client's time.
func (c *Conn) postpone(pause time.Duration, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.since = c.since.Add(min(pause, now.Sub(c.since)))
}

// expire ends a wait that has lasted too long.
func (c *Conn) expire(now time.Time) {
	limits := c.server.limits.Load()
	c.mu.Lock()
	waited, closing, stalled, late := now.Sub(c.since), false, false, ""
	switch c.phase {
	case idle:
		closing = waited > limits.IdleTimeout || !c.used && waited > limits.HeadTimeout ||
			c.server.draining.Load() && waited > time.Duration(c.server.idleGrace.Load())
	case serving:
		if c.session != nil {
			c.session.expire(now, limits)
		}
		if stalled = c.blocked && !c.stalled && waited > limits.WriteTimeout; stalled {
			c.stalled = true
			c.server.timeouts.Inc()
		}
	case lingering:
		closing = waited > lingerTime
	case readingHead:
		if waited > limits.HeadTimeout {
			late = "the request's headers did not arrive within " + limits.HeadTimeout.String()
		}
	case readingBody:
		if waited > limits.BodyTimeout {
			late = "the request's body did not arrive within " + limits.BodyTimeout.String()
		}
	}
	if late != "" {
		c.server.timeouts.Inc()
		c.refuse(&http1.Error{Status: 408, Cause: late})
		go c.serve(nil)
	}
	if closing {
		// Whatever crosses the close is dropped whole, and never reaches an engine.
		c.phase = lingering
	}
	c.mu.Unlock()
	if closing {
		c.link.close(false)
	}
	if stalled {
		c.Reset()
	}
}

// busy reports whether closing the connection would cut a request of its own.
func (c *Conn) busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.phase > idle && c.phase <= serving && c.session == nil
}
