package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"warmpath/bpf/relay"
	"warmpath/l7/http1"
	"warmpath/l7/rawio"
)

// readBytes is the most that one read takes from an engine, and so the most that a stream holds
// for a client that has stopped reading.
const readBytes = 32 << 10

// maxInterim bounds the 1xx responses before a final one.
const maxInterim = 16

var buffers = sync.Pool{New: func() any { return new([readBytes]byte) }}

var longAgo = time.Unix(1, 0)

// ErrInterrupted is what reads return after Interrupt.
var ErrInterrupted = errors.New("the request was cancelled")

// Conn is one connection to an engine. One goroutine uses it at a time; only Interrupt may be
// called from another.
//
// It waits on the Go runtime's poller, which runs the waiting goroutine on the thread that saw
// the event, and it holds no buffer while it waits. After Unpoll the caller does the waiting.
type Conn struct {
	// Response is filled by ReadHead. Its slices are valid until the next Read.
	Response http1.Response
	// Reused is set when the connection has carried an earlier request.
	Reused bool

	// conn is socket, or TLS over it.
	conn   net.Conn
	socket socket
	secure bool
	kernel *relay.Engine

	// tryRead, tryWrite and tryPeek are bound once, so that using them allocates nothing.
	// They pass their arguments and results through the fields after them.
	tryRead           func(fd uintptr) bool
	tryWrite, tryPeek func(fd uintptr)
	buffer            *[readBytes]byte
	n                 int
	err               error
	unsent            [][]byte
	parts             [rawio.MaxParts][]byte

	// uploading is closed by the goroutine that sends the rest of a large request, after it has
	// set uploadFailed.
	uploading    chan struct{}
	uploadFailed bool

	partialHead []byte
	interim     int
	received    bool
	idleSince   time.Time
}

func newConn(plain net.Conn) (*Conn, error) {
	raw, err := plain.(syscall.Conn).SyscallConn()
	if err != nil {
		plain.Close()
		return nil, fmt.Errorf("use the new connection: %w", err)
	}
	c := &Conn{socket: socket{polled: plain.(polledConn), raw: raw, local: plain.LocalAddr(), remote: plain.RemoteAddr()}}
	c.conn = &c.socket
	c.tryRead = func(fd uintptr) bool {
		c.takeBuffer()
		c.n, c.err = rawio.Read(fd, c.buffer[:])
		if c.err == syscall.EAGAIN { //nolint:errorlint // a bare errno
			c.DropBuffer()
			return false
		}
		return true
	}
	c.tryWrite = func(fd uintptr) { c.unsent, c.err = rawio.Write(fd, c.unsent) }
	c.tryPeek = func(fd uintptr) { c.err = rawio.Peek(fd) }
	return c, nil
}

// handshake puts TLS on a new connection, or closes it.
func (c *Conn) handshake(ctx context.Context, config *tls.Config) error {
	secure := tls.Client(&c.socket, config)
	c.conn, c.secure = secure, true
	err := secure.HandshakeContext(ctx)
	if err != nil {
		c.socket.Close()
	}
	return err
}

// quiet reports whether an idle connection is still open and has nothing to read. Bytes that
// nobody asked for would otherwise be taken for the next client's response.
func (c *Conn) quiet() bool {
	return c.socket.control(c.tryPeek) == nil && errors.Is(c.err, syscall.EAGAIN)
}

// Send starts a request. What the socket doesn't take at once is sent in the background, because
// an engine may answer before it has read everything, so the bytes must stay as they are until
// Uploaded, StopUpload or Close. A failure shows when the response is read.
func (c *Conn) Send(parts ...[]byte) {
	c.socket.repoll()
	c.unsent, c.uploadFailed, c.interim = append(c.parts[:0], parts...), false, 0
	if !c.secure {
		c.uploadFailed = c.socket.control(c.tryWrite) != nil || c.err != nil && !errors.Is(c.err, syscall.EAGAIN)
	}
	if len(c.unsent) > 0 && !c.uploadFailed {
		rest, done := net.Buffers(slices.Clone(c.unsent)), make(chan struct{})
		c.uploading = done
		go func() {
			defer close(done)
			_, err := rest.WriteTo(c.conn)
			c.uploadFailed = err != nil
		}()
	}
	c.unsent = nil
	clear(c.parts[:])
}

// Uploaded reports whether Send has finished with its bytes.
func (c *Conn) Uploaded() bool {
	if c.uploading == nil {
		return true
	}
	select {
	case <-c.uploading:
		c.uploading = nil
		return true
	default:
		return false
	}
}

// StopUpload gives up on whatever is still unsent. The response can still be read.
func (c *Conn) StopUpload() {
	if c.Uploaded() {
		return
	}
	_ = c.conn.SetWriteDeadline(longAgo)
	<-c.uploading
	c.uploading = nil
	_ = c.conn.SetWriteDeadline(time.Time{})
}

// SetDeadline makes reads return os.ErrDeadlineExceeded at t. They can go on after a later one.
func (c *Conn) SetDeadline(t time.Time) { _ = c.socket.SetReadDeadline(t) }

// Deadline is the one last set, which outlasts its request.
func (c *Conn) Deadline() time.Time { return c.socket.readDeadline }

// Interrupt makes the current read and all later ones fail. An unpolled descriptor becomes readable.
func (c *Conn) Interrupt() { c.socket.interrupt() }

// Received reports whether any byte has arrived since Send.
func (c *Conn) Received() bool { return c.received }

// Read waits for bytes, which are valid until the next call. It returns io.EOF at a clean close.
func (c *Conn) Read() ([]byte, error) {
	c.socket.repoll()
	if c.secure {
		c.takeBuffer()
		c.n, c.err = c.conn.Read(c.buffer[:])
	} else if err := c.socket.raw.Read(c.tryRead); err != nil {
		c.n, c.err = 0, err
	}
	return c.result()
}

// Unpoll takes the connection out of the runtime's poller until the next Read, and returns its
// descriptor for that time. The upload must be over. It fails if descriptors have run out.
func (c *Conn) Unpoll() (fd int, err error) {
	c.DropBuffer()
	err = c.socket.unpoll()
	return c.socket.fd, err
}

// ReadNow is Read for an unpolled connection. It returns os.ErrDeadlineExceeded if nothing has arrived.
func (c *Conn) ReadNow() ([]byte, error) {
	if c.socket.interrupted.Load() {
		return nil, ErrInterrupted
	}
	c.takeBuffer()
	if c.n, c.err = c.conn.Read(c.buffer[:]); c.n == 0 {
		c.DropBuffer()
	}
	return c.result()
}

// Buffered reports whether bytes can wait in TLS or in the kernel relay, so that only ReadNow, and not
// the descriptor's readiness, tells whether there are any.
func (c *Conn) Buffered() bool { return c.secure || c.kernel != nil }

// result is that of the read that has just set n and err.
func (c *Conn) result() ([]byte, error) {
	if c.kernel != nil {
		if err := c.kernel.Received(c.n); err != nil {
			return nil, err
		}
	}
	switch {
	case c.n > 0:
		c.received = true
		return c.buffer[:c.n], nil
	case c.socket.interrupted.Load():
		return nil, ErrInterrupted
	case c.err == nil:
		return nil, io.EOF
	case errors.Is(c.err, os.ErrDeadlineExceeded):
		return nil, os.ErrDeadlineExceeded
	}
	return nil, c.err
}

// ReadHead reads the head of the final response into c.Response, and returns the bytes that
// came with it. After a deadline it can be called again.
func (c *Conn) ReadHead() (rest []byte, err error) {
	for {
		data, err := c.Read()
		if err != nil {
			return nil, err
		}
		searched := len(c.partialHead)
		if searched > 0 {
			data = append(c.partialHead, data...)
		}
		for c.partialHead = nil; len(data) > 0; searched = 0 {
			end, bad := http1.HeadEnd(data, searched)
			if bad == nil && end > 0 {
				bad = c.Response.Parse(data[:end])
			}
			if bad != nil {
				return nil, bad
			}
			if end == 0 {
				if c.partialHead = data; searched == 0 {
					c.partialHead = slices.Clone(data)
				}
				break
			}
			data = data[end:]
			if c.Response.Status >= 200 || c.Response.Status == http.StatusSwitchingProtocols {
				return data, nil
			}
			if c.interim++; c.interim > maxInterim {
				return nil, fmt.Errorf("more than %d interim responses", maxInterim)
			}
		}
	}
}

// NetConn gives the connection itself, for a protocol other than HTTP.
func (c *Conn) NetConn() net.Conn { return c.conn }

// Close ends the connection, which is how an engine is told to stop generating.
func (c *Conn) Close() {
	c.StopUpload()
	if c.kernel != nil {
		c.closeAttached()
	} else {
		// A TLS goodbye could wait on an engine that has stopped reading.
		c.socket.Close()
	}
	c.DropBuffer()
}

func (c *Conn) takeBuffer() {
	if c.buffer == nil {
		c.buffer = buffers.Get().(*[readBytes]byte)
	}
}

// Buffer is the memory behind the bytes that a read returned.
type Buffer struct{ bytes *[readBytes]byte }

// Free gives the memory back.
func (b Buffer) Free() {
	if b.bytes != nil {
		buffers.Put(b.bytes)
	}
}

// KeepBuffer keeps the bytes last read valid until the caller frees them, whatever becomes of c.
func (c *Conn) KeepBuffer() Buffer {
	c.Response.DropHeader()
	b := Buffer{c.buffer}
	c.buffer = nil
	return b
}

// DropBuffer lets go of the bytes last read.
func (c *Conn) DropBuffer() { c.KeepBuffer().Free() }
