package prefix

import (
	"sync/atomic"
	"time"
)

const (
	// ReturnWindow is how soon after its answer a block must be sent again to count as having come back.
	ReturnWindow = time.Minute

	// One block in returnSampling is followed, so that returnSlots cover about 100 million tokens.
	returnSampling = 32
	returnSlots    = 1 << 14
	// A slot's value is a flag above the second at which the block's first answer ended.
	awaited    = 1 << (valueBits - 1)
	secondMask = awaited - 1
)

// Returns finds out whether text that is seen for the first time soon comes back, as an agent's does
// and a one-off question's does not. It is lock-free, and its size is fixed. The zero value is ready.
type Returns struct {
	slots [returnSlots]atomic.Uint64
}

// A Sighting is what Returns knew of a prompt.
type Sighting struct {
	// The sampled bytes that were new, and those that were new to an answer which ended within
	// ReturnWindow before the prompt arrived.
	FreshBytes, BackBytes int
	// SeenBlocks is how many of its leading blocks are known to have been answered before.
	SeenBlocks int
}

// Answered takes in a prompt that arrived and has now been answered. It reads the prompt from its end,
// and only as far as the text that has come back before.
func (r *Returns) Answered(c *Chain, arrived, now time.Duration) (s Sighting) {
	arrivedSecond := uint64(arrived / time.Second)
	for i := c.Len() - 1; i > 0; i-- {
		hash := c.hashes[i]
		if hash%returnSampling != 0 {
			continue
		}
		slot, size := &r.slots[hash/returnSampling%returnSlots], int(c.ends[i]-c.ends[i-1])
		word := slot.Load()
		if (word^hash)>>valueBits != 0 {
			slot.Store(hash&^valueMask | awaited | uint64(now/time.Second)&secondMask)
			s.FreshBytes += size
			continue
		}
		// The difference wraps if the two requests overlapped, which is not a return.
		waited := (arrivedSecond - word) & secondMask
		if waited > secondMask/2 {
			continue
		}
		s.SeenBlocks = max(s.SeenBlocks, i+1)
		if word&awaited == 0 {
			break
		}
		slot.Store(word &^ awaited)
		if waited <= uint64(ReturnWindow/time.Second) {
			s.BackBytes += size
		}
	}
	return s
}
