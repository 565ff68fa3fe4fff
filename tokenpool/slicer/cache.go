package slicer

import (
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"
)

const (
	// entryOverheadBytes is what a map slot and the rounding of an allocation cost, roughly.
	entryOverheadBytes = 128
	cacheBytesPerHint  = 256
)

// Cache remembers the ids of slices, for any number of tokenizers, in bounded memory.
//
// It has two generations. When the young one holds half of the limit, the old one is dropped and
// the young one takes its place. A hit in the old one moves the entry back to the young one.
type Cache struct {
	// hints maps the hash of a slice's start to its length, which spares the search for a cut.
	// A hint is only a guess, so anyone may overwrite one.
	hints []atomic.Uint32

	mu                   sync.Mutex
	young, old           map[xxh3.Uint128][]uint32
	youngBytes, oldBytes int
	generationBytes      int
}

// NewCache returns a cache that holds about limitBytes at most.
func NewCache(limitBytes int) *Cache {
	hints := limitBytes/cacheBytesPerHint + 1
	return &Cache{
		hints:           make([]atomic.Uint32, hints),
		young:           map[xxh3.Uint128][]uint32{},
		generationBytes: (limitBytes - 4*hints) / 2,
	}
}

// Bytes returns about how much memory the cached ids take.
func (c *Cache) Bytes() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.youngBytes + c.oldBytes
}

func (c *Cache) hint(hash uint64) *atomic.Uint32 { return &c.hints[hash%uint64(len(c.hints))] }

func (c *Cache) get(key xxh3.Uint128) ([]uint32, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ids, ok := c.young[key]; ok {
		return ids, true
	}
	ids, ok := c.old[key]
	if ok {
		delete(c.old, key)
		c.oldBytes -= cost(ids)
		c.insert(key, ids)
	}
	return ids, ok
}

// put keeps ids, which nobody may change afterwards.
func (c *Cache) put(key xxh3.Uint128, ids []uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, ok := c.young[key]; !ok && cost(ids) <= c.generationBytes {
		c.insert(key, ids)
	}
}

func (c *Cache) insert(key xxh3.Uint128, ids []uint32) {
	if c.youngBytes+cost(ids) > c.generationBytes {
		c.old, c.oldBytes = c.young, c.youngBytes
		c.young, c.youngBytes = map[xxh3.Uint128][]uint32{}, 0
	}
	c.young[key] = ids
	c.youngBytes += cost(ids)
}

func cost(ids []uint32) int { return 4*cap(ids) + entryOverheadBytes }
