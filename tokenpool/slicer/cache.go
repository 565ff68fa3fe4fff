package slicer

import (
	"maps"
	"sync"

	"github.com/zeebo/xxh3"
)

// entryOverheadBytes is what a map slot and the rounding of an allocation cost, roughly.
const entryOverheadBytes = 128

// key identifies a slice. owner is its slicer's seed.
type key struct {
	owner uint64
	hash  xxh3.Uint128
}

// Cache remembers the ids of slices, for any number of tokenizers, in bounded memory.
//
// It has two generations. When the young one holds half of the limit, the old one is dropped and
// the young one takes its place. A hit in the old one moves the entry back to the young one.
type Cache struct {
	mu                   sync.Mutex
	young, old           map[key][]uint32
	youngBytes, oldBytes int
	generationBytes      int
}

// NewCache returns a cache that holds about limitBytes at most.
func NewCache(limitBytes int) *Cache {
	return &Cache{young: map[key][]uint32{}, generationBytes: limitBytes / 2}
}

// Bytes returns about how much memory the cached ids take.
func (c *Cache) Bytes() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.youngBytes + c.oldBytes
}

func (c *Cache) get(k key) ([]uint32, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ids, ok := c.young[k]; ok {
		return ids, true
	}
	ids, ok := c.old[k]
	if ok {
		delete(c.old, k)
		c.oldBytes -= cost(ids)
		c.insert(k, ids)
	}
	return ids, ok
}

// put keeps ids, which nobody may change afterwards.
func (c *Cache) put(k key, ids []uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, ok := c.young[k]; !ok && cost(ids) <= c.generationBytes {
		c.insert(k, ids)
	}
}

func (c *Cache) insert(k key, ids []uint32) {
	if c.youngBytes+cost(ids) > c.generationBytes {
		c.old, c.oldBytes = c.young, c.youngBytes
		c.young, c.youngBytes = map[key][]uint32{}, 0
	}
	c.young[k] = ids
	c.youngBytes += cost(ids)
}

// forget drops all of one slicer's entries.
func (c *Cache) forget(owner uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.youngBytes -= deleteOwned(c.young, owner)
	c.oldBytes -= deleteOwned(c.old, owner)
}

func deleteOwned(generation map[key][]uint32, owner uint64) (freedBytes int) {
	maps.DeleteFunc(generation, func(k key, ids []uint32) bool {
		if k.owner == owner {
			freedBytes += cost(ids)
		}
		return k.owner == owner
	})
	return freedBytes
}

func cost(ids []uint32) int { return 4*cap(ids) + entryOverheadBytes }
