package edge

import (
	"net/http"

	"warmpath/l7/http1"
	"warmpath/l7/rawio"
)

var (
	crlf      = []byte("\r\n")
	lastChunk = []byte("\r\n0\r\n\r\n")
)

// Response writes one request's response in HTTP/1's framing, or with none for a Substream. It is a stream.Client and a stream.Spooler.
type Response struct {
	conn *Conn
	// pending is the head until it goes out, and then room for a chunk's size line.
	pending []byte
	// A body of unknown length is chunked, or else bare: ended by closing, for an HTTP/1.0 client.
	chunked, bare bool
	keepAlive     bool
	status        int
}

// Reset prepares for the request that c is serving, or lets go of the connection if c is nil.
func (r *Response) Reset(c *Conn) {
	*r = Response{conn: c, pending: rawio.Scratch(r.pending)}
}

// Next is what the handler should return once the response is over.
func (r *Response) Next() Next {
	if r.keepAlive {
		return KeepAlive
	}
	return Close
}

// Status is that of the head, or 0 before there is one.
func (r *Response) Status() int { return r.status }

// TakesChunks reports whether a body of unknown length may be given with its chunk lines.
func (r *Response) TakesChunks() bool { return r.conn.request.Minor > 0 && r.conn.substream() == nil }

// Head sets the head, which goes out with the next write. The length is negative if it is unknown.
func (r *Response) Head(status int, fields []byte, length int64) {
	r.status = status
	if sub := r.conn.substream(); sub != nil {
		sub.head(status, fields, length)
		return
	}
	head := append(http1.AppendStatus(r.pending[:0], status), fields...)
	switch {
	case (&http1.Response{Status: status}).Bodiless():
	case length >= 0:
		head = http1.AppendNumber(head, "Content-Length", length)
	case r.TakesChunks():
		head, r.chunked = append(head, "Transfer-Encoding: chunked\r\n"...), true
	default:
		r.bare = true
	}
	r.keepAlive = !r.bare && r.conn.KeepAlive()
	if !r.keepAlive {
		head = append(head, "Connection: close\r\n"...)
	} else if r.conn.request.Minor == 0 {
		head = append(head, "Connection: keep-alive\r\n"...)
	}
	r.pending = append(head, crlf...)
}

// Write sends more of the body, and waits while the client is slow to read. If framed is set,
// p has its chunk lines already.
func (r *Response) Write(p []byte, framed bool) error {
	before, after := r.frame(p, framed)
	return r.wrote(r.conn.Write(before, p, after))
}

// Finish is Write for the end of the body. If framed is set, p ends with the last chunk.
func (r *Response) Finish(p []byte, framed bool) error {
	if string(r.conn.request.Method) == http.MethodHead {
		p = nil
	}
	before, after := r.frame(p, framed)
	if r.chunked && !framed {
		after = lastChunk[len(crlf)-len(after):]
	}
	return r.wrote(r.conn.WriteLast(before, p, after))
}

// Spool makes writes return at once, and without an error. What the client doesn't take is kept, so
// the caller must stop writing when the response is Backlogged.
func (r *Response) Spool() {
	r.conn.spooling = true
	if len(r.pending) == 0 {
		rawio.Recycle(&r.pending)
	}
}

// Backlogged reports whether a write since Spool has yet to be completed, or has failed.
func (r *Response) Backlogged() bool { return r.conn.writeErr != nil }

// Unspool undoes Spool, and waits as a write does until nothing is left of the backlog.
func (r *Response) Unspool() error {
	r.conn.spooling = false
	return r.wrote(r.conn.flush())
}

// Abort ends the response in a way that the client can't mistake for its end.
func (r *Response) Abort() {
	r.keepAlive = false
	if r.bare {
		r.conn.Reset()
	}
}

func (r *Response) frame(p []byte, framed bool) (before, after []byte) {
	before = r.pending
	if r.chunked && !framed && len(p) > 0 {
		before, after = http1.AppendChunkSize(before, len(p)), crlf
	}
	r.pending = before[:0]
	return before, after
}

func (r *Response) wrote(err error) error {
	r.keepAlive = r.keepAlive && err == nil
	return err
}
