package edge

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"time"

	"warmpath/l7/forwarded"
	"warmpath/l7/http1"
)

const (
	// maxPipelinedBytes bounds what a client may send while its response is still to come.
	maxPipelinedBytes = 4 << 20
	// trustedLength is the most that is set aside for a body on its Content-Length alone.
	trustedLength = 256 << 10
	// keptHeadBytes is the largest head buffer that a connection keeps between requests.
	keptHeadBytes = 2 << 10
)

// Request is one request as far as it could be read. It is valid until the handler has ended it.
type Request struct {
	http1.Request
	// Body has no transfer coding.
	Body []byte
	// Err says why the request can't be served. The head may then be incomplete.
	Err *http1.Error
	// Received is when the last byte arrived.
	Received time.Time

	// whole is set when the connection stands at the start of the next request.
	whole bool
}

// Unread reports whether the body is missing, because of Err or because Screen said no.
func (r *Request) Unread() bool { return !r.whole }

// reader is the part of a Conn that assembles requests. Conn.mu guards it, except that the
// request and its body belong to the handler while it is served.
type reader struct {
	request Request
	head    []byte
	framing http1.Body
	body    buffer
	// framed counts the body's bytes on the wire, chunk lines included.
	framed int
	// copies is the last figure given to CountCopies.
	copies int

	backlog buffer
	// backlogRead is how much of the backlog earlier requests have used.
	backlogRead int
	// dropped is set once input after the backlog had to be thrown away.
	dropped      *http1.Error
	droppedBytes int
}

// feed takes bytes from the socket. If it returns true, the caller must see that serve is called.
func (c *Conn) feed(data []byte) (ready bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase < serving {
		data = c.read(data)
		ready = c.phase == serving
	}
	if c.phase == serving && len(data) > 0 {
		c.hold(data)
	}
	return ready
}

// hold keeps input that arrives while a request is being served.
func (c *Conn) hold(data []byte) {
	if c.session != nil {
		c.session.take(data)
		return
	}
	limit := maxPipelinedBytes
	if c.answered.Load() {
		limit += c.server.limits.Load().BodyBytes
	}
	if c.backlog.bytes == nil {
		c.backlog.holder = c.holder
	}
	switch {
	case c.dropped != nil:
	case len(c.backlog.bytes)+len(data) > limit:
		c.dropped = &http1.Error{Status: 429, Cause: fmt.Sprintf(
			"more than %d bytes were pipelined behind an unanswered request: send this one again", maxPipelinedBytes)}
	default:
		c.dropped = c.backlog.append(c.server, data)
		if c.dropped == nil {
			return
		}
	}
	// A client that floods on regardless would keep a poller busy for as long as its stream lasts.
	limit = 4 * (maxPipelinedBytes + c.server.limits.Load().BodyBytes)
	if c.droppedBytes += len(data); c.droppedBytes > limit && c.droppedBytes-len(data) <= limit {
		go c.Reset()
	}
}

// readBacklog starts on the input that was held, and reports whether a request is ready.
func (c *Conn) readBacklog() bool {
	rest := c.read(c.backlog.bytes[c.backlogRead:])
	if c.backlogRead = len(c.backlog.bytes) - len(rest); len(rest) == 0 {
		c.backlog.free(c.server)
		c.backlogRead = 0
	}
	if c.phase != serving && c.dropped != nil {
		c.refuse(c.dropped)
	}
	return c.phase == serving
}

// read consumes data up to the end of one request, and returns what is left.
func (c *Conn) read(data []byte) []byte {
	var err *http1.Error
	if c.preamble != nil {
		data, err = c.readPreamble(data)
	}
	if err == nil && c.phase == idle {
		// Some clients end a body with a spare line break.
		if data = bytes.TrimLeft(data, "\r\n"); len(data) == 0 {
			return nil
		}
		c.enter(readingHead)
	}
	if c.phase == readingHead {
		data, err = c.readHead(data)
	}
	if err == nil && c.phase == readingBody {
		data, err = c.readBody(data)
	}
	if err != nil {
		c.refuse(err)
		return nil
	}
	return data
}

func (c *Conn) readHead(data []byte) ([]byte, *http1.Error) {
	before := len(c.head)
	if before > 0 {
		c.head = append(c.head, data[:min(len(data), http1.MaxHeadBytes)]...)
	} else if data[0] < 'A' {
		if forwarded.IsHeader(data) {
			return nil, errStrayProxyHeader
		}
		return nil, &http1.Error{Status: 400, Cause: "malformed HTTP: the request does not begin with a method (is the client using TLS?)"}
	}
	window := c.head
	if before == 0 {
		window = data
	}
	end, err := http1.HeadEnd(window, before)
	switch {
	case err != nil:
		return nil, err
	case end == 0:
		c.head = append(c.head[:before], data...)
		return nil, nil
	}
	c.head = append(c.head[:before], data[:end-before]...)
	data = data[end-before:]
	if string(c.head) == prefaceHead && !c.used && c.server.opts.HTTP2 != nil {
		c.beginSession()
		return data, nil
	}

	r, limits := &c.request, c.server.limits.Load()
	switch err := r.Parse(c.head); {
	case err != nil && forwarded.IsHeader(c.head):
		return nil, errStrayProxyHeader
	case err != nil:
		return nil, err
	}
	if err := c.admit(limits); err != nil {
		return nil, err
	}
	if r.Length > int64(limits.BodyBytes) {
		return nil, errTooLarge(limits)
	}
	if r.Chunked || r.Length > int64(len(data)) {
		if !c.server.opts.Handler.Screen(r) {
			c.refuse(nil)
			return nil, nil
		}
		if r.Continue {
			c.put([]byte("HTTP/1.1 100 Continue\r\n\r\n"))
		}
	}
	c.body.expect(c.server, r.Length)
	c.framing, c.framed, c.phase = http1.RequestBody(&r.Request), 0, readingBody
	return data, nil
}

// expect makes room now, which saves copying later. But bodies that never come mustn't crowd out real ones.
func (b *buffer) expect(s *Server, length int64) {
	if share := int64(s.limits.Load().BufferedBytes / 4); length > 0 && s.buffered.Load() < share {
		_ = b.grow(s, int(min(length, trustedLength, share)))
	}
}

func (c *Conn) readBody(data []byte) ([]byte, *http1.Error) {
	limits := c.server.limits.Load()
	for len(data) > 0 && !c.framing.Done() {
		content, n, err := c.framing.Next(data)
		data, c.framed = data[n:], c.framed+n
		switch {
		case err != nil:
			return nil, err
		case len(c.body.bytes)+len(content) > limits.BodyBytes, c.framed > 8*limits.BodyBytes+http1.MaxHeadBytes:
			return nil, errTooLarge(limits)
		}
		if err := c.body.append(c.server, content); err != nil {
			return nil, err
		}
	}
	if c.framing.Done() {
		c.enter(serving)
		c.request.Body, c.request.Received, c.request.whole = c.body.bytes, c.since, true
	}
	return data, nil
}

// refuse sends the request to the handler unread. The connection closes after the answer.
func (c *Conn) refuse(err *http1.Error) {
	c.body.free(c.server)
	c.enter(serving)
	c.request.Err, c.request.Received = err, c.since
	c.dropped = &http1.Error{}
}

func (c *Conn) clearRequest() {
	c.body.free(c.server)
	c.CountCopies(0)
	c.head = c.head[:0]
	if cap(c.head) > keptHeadBytes {
		c.head = nil
	}
	c.request.DropHeader()
	c.request = Request{}
	c.request.Minor = 1
}

// CountCopies says how many bytes the handler holds in edited copies of the body. They count against
// Limits.BufferedBytes for as long as the body does, which keeps out later requests but never this one.
func (c *Conn) CountCopies(bytes int) { c.body.countCopies(c.server, &c.copies, bytes) }

// HoldCopies is CountCopies for a request that can still be refused, as it should be if the copies take
// its tenant past its share.
func (c *Conn) HoldCopies(bytes int) *http1.Error {
	return c.body.holdCopies(c.server, &c.copies, bytes)
}

// KeepCopies is CountCopies for what a stream could do without. It reports false once half of the limit is
// taken, so that the rest stays free for new requests.
func (c *Conn) KeepCopies(bytes int) bool {
	c.CountCopies(bytes)
	return c.server.buffered.Load() <= int64(c.server.limits.Load().BufferedBytes/2)
}

// Inflate replaces a gzip body by its content, within the same limits as any other body.
func (c *Conn) Inflate() *http1.Error {
	err := c.body.inflate(c.server)
	c.request.Body = c.body.bytes
	return err
}

func (b *buffer) inflate(s *Server) *http1.Error {
	plain := buffer{holder: b.holder}
	defer func() { plain.free(s) }()
	limits := s.limits.Load()
	piece := make([]byte, 32<<10)
	zipped, err := gzip.NewReader(bytes.NewReader(b.bytes))
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	for err == nil {
		var n int
		n, err = zipped.Read(piece)
		if len(plain.bytes)+n > limits.BodyBytes {
			return errTooLarge(limits)
		}
		if err := plain.append(s, piece[:n]); err != nil {
			return err
		}
	}
	if !errors.Is(err, io.EOF) {
		return &http1.Error{Status: 400, Cause: "the body is not valid gzip: " + err.Error()}
	}
	*b, plain = plain, *b
	return nil
}

func errTooLarge(l *Limits) *http1.Error {
	return &http1.Error{Status: 413, Cause: fmt.Sprintf("the request body is larger than the limit of %d bytes", l.BodyBytes)}
}

func (s *Server) errMemory() *http1.Error {
	return &http1.Error{Status: 429, Cause: fmt.Sprintf(
		"the limit of %d bytes for all buffered requests is reached", s.limits.Load().BufferedBytes)}
}
