package model

// cache is an LRU set of block hashes. A chain is kept head first, so a block is always more recent than
// its children: eviction takes a chain's tail, and whatever remains is a usable prefix.
type cache struct {
	capacity int
	slots    map[uint64]int32
	nodes    []node // a circular list; nodes[0] is its sentinel, and nodes[0].next the most recent block
	evicted  []uint64
}

type node struct {
	hash       uint64
	prev, next int32
}

func newCache(capacity int) cache {
	return cache{capacity: capacity, slots: make(map[uint64]int32), nodes: make([]node, 1)}
}

// match counts the leading blocks that are present, without refreshing them.
func (c *cache) match(chain []uint64) int {
	for i, hash := range chain {
		if _, ok := c.slots[hash]; !ok {
			return i
		}
	}
	return len(chain)
}

// store makes chain the most recent content. Blocks [0, hit) were present and [hit, kept) are new; a chain
// longer than the cache loses its tail. The evicted hashes are valid until the next call.
func (c *cache) store(chain []uint64) (hit, kept int, evicted []uint64) {
	kept = min(len(chain), c.capacity)
	c.evicted = c.evicted[:0]
	var cursor int32
	for i, hash := range chain[:kept] {
		slot, ok := c.slots[hash]
		switch {
		case !ok:
			slot = c.allocate(hash)
		case slot == cursor:
			continue // a malformed chain that repeats a hash
		default:
			c.unlink(slot)
			if hit == i {
				hit++
			}
		}
		c.linkAfter(cursor, slot)
		cursor = slot
	}
	return hit, kept, c.evicted
}

// allocate returns an unlinked node for hash, taking the oldest one when the cache is full.
func (c *cache) allocate(hash uint64) int32 {
	slot := int32(len(c.nodes))
	if len(c.slots) < c.capacity {
		c.nodes = append(c.nodes, node{})
	} else {
		slot = c.nodes[0].prev
		c.unlink(slot)
		delete(c.slots, c.nodes[slot].hash)
		c.evicted = append(c.evicted, c.nodes[slot].hash)
	}
	c.nodes[slot].hash = hash
	c.slots[hash] = slot
	return slot
}

func (c *cache) unlink(slot int32) {
	n := c.nodes[slot]
	c.nodes[n.prev].next = n.next
	c.nodes[n.next].prev = n.prev
}

func (c *cache) linkAfter(prev, slot int32) {
	next := c.nodes[prev].next
	c.nodes[slot].prev, c.nodes[slot].next = prev, next
	c.nodes[prev].next, c.nodes[next].prev = slot, slot
}
