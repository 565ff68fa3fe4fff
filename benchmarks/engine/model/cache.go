package model

import "sort"

// cache is a prefix cache that works as vLLM's block pool does. A running request pins its blocks. When it
// ends they join the LRU list tail first, so eviction takes a chain's tail and what remains is a usable prefix.
type cache struct {
	capacity int
	slots    map[uint64]int32
	// nodes[0] is the sentinel of a circular list of the unpinned blocks, and nodes[0].next the most recent.
	nodes   []node
	spare   []int32 // nodes that hold nothing
	listed  int
	pinned  int
	evicted []uint64
}

type node struct {
	hash       uint64
	prev, next int32
	follower   int32 // where the next block of a chain was last found
	users      int32
	named      bool // it holds a block that is in slots, and not output or nothing
}

// A hold is the blocks that one running request has pinned.
type hold struct {
	slots   []int32
	unnamed int
}

func newCache(capacity int) cache {
	return cache{capacity: capacity, slots: make(map[uint64]int32), nodes: make([]node, 1)}
}

// match counts the leading blocks that are present, without refreshing them.
func (c *cache) match(chain []uint64) int {
	var slot int32
	for i, hash := range chain {
		if slot = c.find(hash, slot); slot == 0 {
			return i
		}
	}
	return len(chain)
}

// find returns a block's slot, or zero. The slot of the block before it mostly spares a look in the map.
func (c *cache) find(hash uint64, before int32) int32 {
	slot := c.nodes[before].follower
	if n := &c.nodes[slot]; !n.named || n.hash != hash {
		slot = c.slots[hash]
		c.nodes[before].follower = slot
	}
	return slot
}

// fits reports whether chain and so many unnamed blocks can be pinned beside those that are.
func (c *cache) fits(chain []uint64, unnamed int) bool {
	shared := sort.Search(len(chain), func(i int) bool { return c.nodes[c.slots[chain[i]]].users == 0 })
	return c.pinned+len(chain)-shared+unnamed <= c.capacity
}

// pin takes chain and then the unnamed blocks, as far as they fit. Blocks [0, hit) were present and
// [hit, len(h.slots)) are new. The evicted hashes are valid until the next call.
func (c *cache) pin(chain []uint64, unnamed int) (h hold, hit int, evicted []uint64) {
	c.evicted = c.evicted[:0]
	h.slots = make([]int32, 0, min(len(chain), c.capacity))
	var slot int32
	for i, hash := range chain {
		slot = c.find(hash, slot)
		present := slot != 0
		if !present && c.pinned == c.capacity {
			break
		}
		switch {
		case !present:
			c.claim()
			slot = c.newNode(node{hash: hash, named: true})
			c.slots[hash] = slot
		case c.nodes[slot].users == 0:
			c.unlink(slot)
			c.pinned++
		}
		if present && hit == i {
			hit++
		}
		c.nodes[slot].users++
		h.slots = append(h.slots, slot)
	}
	h.unnamed = min(unnamed, c.capacity-c.pinned)
	for range h.unnamed {
		c.claim()
	}
	return h, hit, c.evicted
}

// unpin makes the blocks that no other request holds the most recent ones.
func (c *cache) unpin(h hold) {
	for range h.unnamed {
		c.pinned--
		c.pushFront(c.newNode(node{}))
	}
	for i := len(h.slots) - 1; i >= 0; i-- {
		n := &c.nodes[h.slots[i]]
		n.users--
		if n.users == 0 {
			c.pinned--
			c.pushFront(h.slots[i])
		}
	}
}

// claim counts one more pinned block, and evicts the oldest if the cache is full.
func (c *cache) claim() {
	c.pinned++
	if c.pinned+c.listed <= c.capacity {
		return
	}
	slot := c.nodes[0].prev
	c.unlink(slot)
	c.spare = append(c.spare, slot)
	if n := &c.nodes[slot]; n.named {
		n.named = false
		delete(c.slots, n.hash)
		c.evicted = append(c.evicted, n.hash)
	}
}

func (c *cache) newNode(n node) int32 {
	if len(c.spare) == 0 {
		c.nodes = append(c.nodes, n)
		return int32(len(c.nodes) - 1)
	}
	slot := c.spare[len(c.spare)-1]
	c.spare = c.spare[:len(c.spare)-1]
	c.nodes[slot] = n
	return slot
}

func (c *cache) unlink(slot int32) {
	n := c.nodes[slot]
	c.nodes[n.prev].next = n.next
	c.nodes[n.next].prev = n.prev
	c.listed--
}

func (c *cache) pushFront(slot int32) {
	next := c.nodes[0].next
	c.nodes[slot].prev, c.nodes[slot].next = 0, next
	c.nodes[0].next, c.nodes[next].prev = slot, slot
	c.listed++
}
