package edge

import (
	"math/bits"

	"github.com/bytedance/gopkg/lang/mcache"

	"warmpath/guards/quota"
	"warmpath/l7/http1"
)

// buffer is pooled memory that counts against Limits.BufferedBytes.
type buffer struct {
	bytes []byte
	// charged is how much of the capacity may be used, and is counted.
	charged int
	// holder is the tenant that the bytes count against, or nil. It changes only while there are none.
	holder *quota.Holdings
}

// grow makes room for n more bytes, unless that would pass the limit or the holder's share.
func (b *buffer) grow(s *Server, n int) *http1.Error {
	need := len(b.bytes) + n
	if need <= b.charged {
		return nil
	}
	limits := s.limits.Load()
	size := 1 << bits.Len(uint(max(need, 1024)-1))
	if need <= limits.BodyBytes {
		// Rounding up must not keep out a body that the limits allow.
		size = min(size, limits.BodyBytes)
	}
	held, total := s.hold(b.holder, size-b.charged)
	if !withinShare(size, held, total, limits) {
		s.hold(b.holder, b.charged-size)
		return s.errShare()
	}
	if total > int64(limits.BufferedBytes) {
		s.hold(b.holder, b.charged-size)
		return s.errMemory()
	}
	b.charged = size
	if old := b.bytes; size > cap(old) {
		b.bytes = append(mcache.Malloc(0, size), old...)
		if old != nil {
			mcache.Free(old)
		}
	}
	return nil
}

func (b *buffer) append(s *Server, p []byte) *http1.Error {
	if err := b.grow(s, len(p)); err != nil {
		return err
	}
	b.bytes = append(b.bytes, p...)
	return nil
}

func (b *buffer) free(s *Server) {
	if b.bytes == nil {
		return
	}
	s.hold(b.holder, -b.charged)
	mcache.Free(b.bytes)
	*b = buffer{holder: b.holder}
}
