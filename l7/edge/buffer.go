package edge

import (
	"math/bits"

	"github.com/bytedance/gopkg/lang/mcache"
)

// buffer is pooled memory that counts against Limits.BufferedBytes.
type buffer struct {
	bytes []byte
	// charged is how much of the capacity may be used, and is counted.
	charged int
}

// grow makes room for n more bytes, unless that would pass the limit.
func (b *buffer) grow(s *Server, n int) bool {
	need := len(b.bytes) + n
	if need <= b.charged {
		return true
	}
	limits := s.limits.Load()
	size := 1 << bits.Len(uint(max(need, 1024)-1))
	if need <= limits.BodyBytes {
		// Rounding up must not keep out a body that the limits allow.
		size = min(size, limits.BodyBytes)
	}
	more := int64(size - b.charged)
	if s.buffered.Add(more) > int64(limits.BufferedBytes) {
		s.buffered.Add(-more)
		return false
	}
	b.charged = size
	if old := b.bytes; size > cap(old) {
		b.bytes = append(mcache.Malloc(0, size), old...)
		if old != nil {
			mcache.Free(old)
		}
	}
	return true
}

func (b *buffer) append(s *Server, p []byte) bool {
	if !b.grow(s, len(p)) {
		return false
	}
	b.bytes = append(b.bytes, p...)
	return true
}

func (b *buffer) free(s *Server) {
	if b.bytes == nil {
		return
	}
	s.buffered.Add(-int64(b.charged))
	mcache.Free(b.bytes)
	*b = buffer{}
}
