package edge

import (
	"errors"
	"time"
)

// flushBytes is how much a slow client must take within Limits.WriteTimeout.
const flushBytes = 32 << 10

// ErrClientStalled means that a client read nothing for Limits.WriteTimeout.
var ErrClientStalled = errors.New("the client stopped reading")

// errFull means that a link keeps bytes which its socket has yet to take.
var errFull = errors.New("the client's socket is full")

// Write sends up to rawio.MaxParts slices in order. It waits while the client is slow to read,
// unless the connection is spooling.
func (c *Conn) Write(parts ...[]byte) error {
	c.put(parts...)
	if c.spooling {
		return nil
	}
	return c.flush()
}

// WriteLast is Write for the end of a response, after which input is no longer pipelined. Steering
// hears of the end first, so that it counts for the client's next connection.
func (c *Conn) WriteLast(parts ...[]byte) error {
	c.closeStream()
	c.answered.Store(true)
	return c.Write(parts...)
}

// put never waits. What the socket doesn't take goes out with the next flush.
func (c *Conn) put(parts ...[]byte) {
	if c.writeErr == nil || errors.Is(c.writeErr, errFull) {
		n := copy(c.parts[:], parts)
		c.writeErr = c.link.write(c.parts[:n])
		clear(c.parts[:n])
	}
}

// flush waits until the socket has taken everything, and resets the connection if it can't. The
// server's sweep times the wait, because it knows of this process's own pauses.
func (c *Conn) flush() error {
	for errors.Is(c.writeErr, errFull) {
		c.setBlocked(true)
		if c.writeErr = c.link.flush(); c.setBlocked(false) {
			c.writeErr = ErrClientStalled
		}
	}
	if c.writeErr != nil {
		c.Reset()
	}
	return c.writeErr
}

// setBlocked starts or stops the write timeout, and reports whether that has passed.
func (c *Conn) setBlocked(blocked bool) (stalled bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.blocked, c.since = blocked, time.Now()
	return c.stalled
}
