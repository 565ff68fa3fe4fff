package estimate

import (
	"sync/atomic"

	"warmpath/scheduler/prefix"
)

// DefaultCacheTokens is the cache size assumed until one is declared or learnt.
const DefaultCacheTokens = 1 << 20

// A Cache adjusts a text index's capacity to the hits that its engine confirms. What it learns is
// the part of the cache that this balancer's prompts get, in this balancer's estimate of tokens.
type Cache struct {
	declared  atomic.Int64
	confirmed atomic.Bool // the engine has reported a hit, so its zeroes mean something
	missed    atomic.Bool // it has lost a prompt that was thought cached
}

// Declare gives the size that learning starts from. Repeating the same size, or giving zero, changes nothing.
func (m *Cache) Declare(index *prefix.TextIndex, tokens int) {
	tokens = min(tokens, prefix.MaxCapacityTokens)
	if tokens > 0 && m.declared.Swap(int64(tokens)) != int64(tokens) {
		index.SetCapacity(tokens)
	}
}

// Sized reports whether the index's capacity is more than a default.
func (m *Cache) Sized() bool { return m.declared.Load() > 0 || m.missed.Load() }

// Learn takes the number of a prompt's tokens that the engine had cached, in the index's units.
func (m *Cache) Learn(index *prefix.TextIndex, reuse prefix.Reuse, cachedTokens int) {
	if cachedTokens > 0 && !m.confirmed.Load() {
		m.confirmed.Store(true)
	}
	if reuse.ToTokens-reuse.FromTokens < prefix.MinReuseTokens || !m.confirmed.Load() {
		return
	}
	capacity, declared := index.Capacity(), int(m.declared.Load())
	least, most := DefaultCacheTokens/32, 64*DefaultCacheTokens
	if declared > 0 {
		// Other clients may take most of the cache, and offloading may extend it.
		least, most = declared/16, min(8*declared, prefix.MaxCapacityTokens)
	}
	// Each surprise moves the estimate a bounded step, since a hit can be another client's doing and a
	// miss can be a changed template's.
	switch hit := cachedTokens >= (reuse.FromTokens+reuse.ToTokens)/2; {
	case hit && reuse.DepthTokens > capacity:
		index.SetCapacity(min(capacity+min(reuse.DepthTokens-capacity, capacity/2)/4, max(most, capacity)))
	case !hit && reuse.DepthTokens < capacity:
		m.missed.Store(true)
		index.SetCapacity(max(capacity-min(capacity-reuse.DepthTokens, capacity/2)/8, min(least, capacity)))
	}
}
