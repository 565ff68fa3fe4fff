package prefix

import (
	"sync/atomic"
	"time"
)

const (
	// ReturnWindow is how soon after its answer a block must be sent again to count as having come back.
	ReturnWindow = time.Minute

	// One block in returnSampling is followed, so that returnSlots cover about 100 million tokens.
	returnSampling = 8
	returnSlots    = 1 << 16
	// A slot's value is a flag above the second at which the block's first answer ended.
	awaited    = 1 << (valueBits - 1)
	secondMask = awaited - 1
)

// Returns finds out whether text that is seen for the first time soon comes back, as an agent's does
// and a one-off question's does not. It is lock-free, and its size is fixed. The zero value is ready.
type Returns struct {
	slots [returnSlots]atomic.Uint64
}

// Answered takes in a prompt that arrived and has now been answered. It returns the sampled bytes
// that were new, and those that were new to an answer which ended within ReturnWindow before it arrived.
func (r *Returns) Answered(c *Chain, arrived, now time.Duration) (fresh, back int) {
	arrivedSecond, start := uint64(arrived/time.Second), uint32(0)
	for i, hash := range c.hashes {
		size := int(c.ends[i] - start)
		start = c.ends[i]
		if hash%returnSampling != 0 {
			continue
		}
		slot := &r.slots[hash/returnSampling%returnSlots]
		word := slot.Load()
		// The difference wraps if the two requests overlapped, which is not a return.
		waited := (arrivedSecond - word) & secondMask
		switch {
		case (word^hash)>>valueBits != 0:
			slot.Store(hash&^valueMask | awaited | uint64(now/time.Second)&secondMask)
			fresh += size
		case word&awaited != 0 && waited <= uint64(ReturnWindow/time.Second):
			slot.Store(word &^ awaited)
			back += size
		}
	}
	return fresh, back
}
