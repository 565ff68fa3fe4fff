package edge

import (
	"warmpath/guards/quota"
	"warmpath/l7/http1"
)

// A Body is a request's body that arrives by another way than a Conn. It counts against the same limits.
type Body struct {
	server *Server
	buffer buffer
	copies int
}

// NewBody returns an empty Body, which must be freed.
func (s *Server) NewBody() Body { return Body{server: s} }

// Limits are those in force, with their defaults. They must not be changed.
func (s *Server) Limits() *Limits { return s.limits.Load() }

// Bytes is valid until the Body changes.
func (b *Body) Bytes() []byte { return b.buffer.bytes }

// Expect comes first. It takes the length that the head announces, or -1, and Server.Holder's answer.
func (b *Body) Expect(length int64, holder *quota.Holdings) *http1.Error {
	b.buffer.holder = holder
	limits := b.server.limits.Load()
	if length > int64(limits.BodyBytes) {
		return errTooLarge(limits)
	}
	b.buffer.expect(b.server, length)
	return nil
}

// Append copies the body's next bytes.
func (b *Body) Append(p []byte) *http1.Error {
	if limits := b.server.limits.Load(); len(b.buffer.bytes)+len(p) > limits.BodyBytes {
		return errTooLarge(limits)
	}
	return b.buffer.append(b.server, p)
}

// Inflate replaces a gzip body by its content.
func (b *Body) Inflate() *http1.Error { return b.buffer.inflate(b.server) }

// CountCopies is Conn.CountCopies.
func (b *Body) CountCopies(bytes int) { b.buffer.countCopies(b.server, &b.copies, bytes) }

// HoldCopies is Conn.HoldCopies.
func (b *Body) HoldCopies(bytes int) *http1.Error {
	return b.buffer.holdCopies(b.server, &b.copies, bytes)
}

// Free lets the body go. Nothing may point into it afterwards.
func (b *Body) Free() {
	b.buffer.free(b.server)
	b.CountCopies(0)
}
