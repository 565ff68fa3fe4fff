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

// fullBacklog is the prefill backlog at which an endpoint counts as saturated.
const fullBacklog = 5 * time.Second

// Saturation is the largest share that is in use of the engine's KV memory, of its limit or its slots, and
// of a prefill backlog of fullBacklog. requests counts other clients' too.
func (e *Endpoint) Saturation() (share float64, requests int) {
	now, load := e.clock.Now(), e.gauge.Load()
	requests = load.Requests()
	if o := e.observed(now); o != nil {
		share, requests = o.KVUsage, requests+o.foreign
	}
	if limit := e.gauge.Limit(); limit > 0 {
		share = max(share, float64(load.Requests())/float64(limit))
	}
	if slots := e.slots.Load(); slots > 0 {
		share = max(share, float64(requests)/float64(slots))
	}
	backlog := e.prefill.Backlog(now, load.PrefillTokens(), 1/cmp.Or(e.prefill.Rate(now), defaultPrefillRate))
	return max(share, backlog/seconds(fullBacklog)), requests
}
