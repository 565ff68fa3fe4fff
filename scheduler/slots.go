package scheduler

import (
	"cmp"
	"time"
)

// SetSlots declares how many requests the engine runs at once, while it queues the rest. Zero means
// that it batches all that fit. Unlike a limit, slots only raise the price of a full endpoint.
func (e *Endpoint) SetSlots(slots int) { e.slots.Store(int32(max(slots, 0))) }

// slotWait is the seconds that a newcomer would wait in the engine for a free slot.
func (c *candidate) slotWait() float64 {
	slots := int(c.endpoint.slots.Load())
	if slots == 0 || c.batch() < slots {
		return 0
	}
	stay := cmp.Or(time.Duration(c.endpoint.stay.Load()), defaultStay)
	return seconds(stay) * float64(c.batch()-slots+1) / float64(slots)
}
