package edge

import (
	"math/bits"

	"github.com/bytedance/gopkg/lang/mcache"
)

// buffer is pooled memory that counts against Limits.BufferedBytes.
type buffer struct{ bytes []byte }

// grow makes room for n more bytes, unless that would pass the limit.
func (b *buffer) grow(s *Server, n int) bool {
	need := len(b.bytes) + n
	if need <= cap(b.bytes) {
		return true
	}
	size := 1 << bits.Len(uint(max(need, 1024)-1))
	more := int64(size - cap(b.bytes))
	if s.buffered.Add(more) > int64(s.limits.Load().BufferedBytes) {
		s.buffered.Add(-more)
		return false
	}
	old := b.bytes
	b.bytes = append(mcache.Malloc(0, size), old...)
	if old != nil {
		mcache.Free(old)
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
	s.buffered.Add(-int64(cap(b.bytes)))
	mcache.Free(b.bytes)
	b.bytes = nil
}
