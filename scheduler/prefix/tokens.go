package prefix

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
)

// A Tier is where an engine keeps a block.
type Tier uint8

// The tiers. Every medium other than the GPU counts as TierOffload.
const (
	TierGPU Tier = iota
	TierOffload
)

// These bound one TokenIndex, at about 100 MB, whatever its engine publishes.
const (
	maxEngineBlocks = 1 << 21
	maxStrides      = maxSlots / 8
)

// Errors from Store. The blocks concerned are left out, and the index stops claiming to be complete.
var (
	ErrUnknownParent = errors.New("the blocks follow one that was never announced")
	ErrIndexFull     = errors.New("the token index is full")
)

// Stored is an engine's announcement of consecutive cached blocks. Store keeps none of its slices.
type Stored struct {
	Hashes    []uint64 // the engine's opaque names for the blocks
	Parent    uint64   // the block before the first, when HasParent
	HasParent bool
	Tokens    []uint32 // BlockSize per block; empty when known blocks are copied to another tier
	BlockSize int
	Adapter   string // Adapter and Salt matter only without a parent
	Salt      string
	Tier      Tier
	Media     []uint64 // per block, a digest of its media, or zero; may be nil
}

// Coverage says how much of an engine's cache a TokenIndex knows.
type Coverage uint32

// The coverages.
const (
	CoverageNone     Coverage = iota // no events are arriving
	CoveragePartial                  // what is listed is cached, but more may be
	CoverageComplete                 // what is not listed is not cached
)

func (c Coverage) String() string { return [...]string{"none", "partial", "complete"}[c] }

type engineBlock struct {
	sum  uint64 // the token hash at the block's end
	end  uint32 // tokens from the start of the prompt
	refs [2]uint16
}

// tiers has one bit for each tier that holds the block.
func (b engineBlock) tiers() uint64 {
	return uint64(min(b.refs[TierGPU], 1)<<TierGPU | min(b.refs[TierOffload], 1)<<TierOffload)
}

// A TokenIndex mirrors one engine's cache from its KV events. The zero value is empty. Match and
// Coverage are lock-free; the methods that feed it share a mutex.
type TokenIndex struct {
	// Written under mu. A slot's value is the tiers of the block in which its stride ends.
	table     atomic.Pointer[table]
	coverage  atomic.Uint32
	offloaded atomic.Bool

	mu       sync.Mutex
	blocks   map[uint64]engineBlock
	strides  map[uint64][]uint64 // by engine block, the strides that end in it
	nStrides int
	removals int // since the last sign of a block that the index lacks
}

// Coverage reports how far the index can be trusted.
func (x *TokenIndex) Coverage() Coverage { return Coverage(x.coverage.Load()) }

// Follow declares that events are arriving, and whether the index has seen all since the cache was
// last empty. If not, it becomes complete once the cache has turned over.
func (x *TokenIndex) Follow(fromStart bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.removals = 0
	if fromStart {
		x.coverage.Store(uint32(CoverageComplete))
	} else {
		x.coverage.Store(uint32(CoveragePartial))
	}
}

// Unfollow declares that events have stopped. The contents stay, unused, until Follow or Clear.
func (x *TokenIndex) Unfollow() { x.coverage.Store(uint32(CoverageNone)) }

// Clear forgets every block. It leaves the coverage as it is.
func (x *TokenIndex) Clear() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.blocks, x.strides, x.nStrides = nil, nil, 0
	x.table.Store(nil)
	x.offloaded.Store(false)
}

// Blocks is the number of engine blocks listed.
func (x *TokenIndex) Blocks() int {
	x.mu.Lock()
	defer x.mu.Unlock()
	return len(x.blocks)
}

// Store lists blocks. A block stored twice in a tier must be removed twice.
func (x *TokenIndex) Store(s Stored) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	err := x.store(s)
	if err != nil {
		x.missedBlock()
	}
	return err
}

func (x *TokenIndex) store(s Stored) error {
	s.Tier = min(s.Tier, TierOffload)
	if s.Tier == TierOffload {
		x.offloaded.Store(true)
	}
	if len(s.Tokens) == 0 {
		for _, name := range s.Hashes {
			block, ok := x.blocks[name]
			if !ok {
				return ErrUnknownParent
			}
			x.addReference(name, block, s.Tier)
		}
		return nil
	}
	if s.BlockSize <= 0 || len(s.Tokens)%s.BlockSize != 0 || len(s.Tokens)/s.BlockSize != len(s.Hashes) {
		return fmt.Errorf("%d tokens do not fill %d blocks of %d", len(s.Tokens), len(s.Hashes), s.BlockSize)
	}
	parent := engineBlock{sum: tokenRoot(s.Adapter, s.Salt)}
	if s.HasParent {
		var ok bool
		if parent, ok = x.blocks[s.Parent]; !ok {
			return ErrUnknownParent
		}
	}
	if x.blocks == nil {
		x.blocks, x.strides = map[uint64]engineBlock{}, map[uint64][]uint64{}
		x.table.Store(newTable(minSlots))
	}
	for i, name := range s.Hashes {
		block, known := x.blocks[name]
		if !known {
			if len(x.blocks) >= maxEngineBlocks || x.nStrides+s.BlockSize/StrideTokens >= maxStrides {
				return ErrIndexFull
			}
			if i < len(s.Media) {
				parent.sum += s.Media[i]
			}
			block = x.extend(parent, name, s.Tokens[i*s.BlockSize:][:s.BlockSize])
		}
		x.addReference(name, block, s.Tier)
		parent = block
	}
	return nil
}

// extend hashes a new block's tokens, and notes the strides that end in it.
func (x *TokenIndex) extend(parent engineBlock, name uint64, ids []uint32) engineBlock {
	block := engineBlock{sum: parent.sum, end: parent.end}
	var strides []uint64
	for _, id := range ids {
		block.sum = addToken(block.sum, int(block.end), id)
		if block.end++; block.end%StrideTokens == 0 {
			block.sum = endStride(block.sum)
			strides = append(strides, block.sum)
		}
	}
	if len(strides) > 0 {
		x.strides[name] = strides
		x.nStrides += len(strides)
		x.makeRoom()
	}
	return block
}

// makeRoom keeps the table at most an eighth full, where one bucket in a million overflows.
func (x *TokenIndex) makeRoom() {
	if old := x.table.Load(); tableSlots(8*x.nStrides) > old.slots() {
		grown := newTable(8 * x.nStrides)
		for word := range old.words {
			setTiers(grown, word, word&valueMask)
		}
		x.table.Store(grown)
	}
}

func setTiers(t *table, hash, tiers uint64) {
	slot, _ := t.find(hash)
	if tiers == 0 {
		if slot != nil {
			slot.Store(0)
		}
		return
	}
	for i, b := 0, t.bucket(hash); slot == nil; i++ {
		if b[i].Load() == 0 || i == len(b)-1 {
			slot = &b[i]
		}
	}
	slot.Store(hash&^valueMask | tiers)
}

func (x *TokenIndex) addReference(name uint64, block engineBlock, tier Tier) {
	if block.refs[tier] < math.MaxUint16 {
		block.refs[tier]++
	}
	x.update(name, block)
}

func (x *TokenIndex) update(name uint64, block engineBlock) {
	strides := x.strides[name]
	for _, hash := range strides {
		setTiers(x.table.Load(), hash, block.tiers())
	}
	if block.tiers() != 0 {
		x.blocks[name] = block
		return
	}
	x.nStrides -= len(strides)
	delete(x.blocks, name)
	delete(x.strides, name)
}

// Remove drops one reference to each block in a tier.
func (x *TokenIndex) Remove(hashes []uint64, tier Tier) {
	x.mu.Lock()
	defer x.mu.Unlock()
	tier = min(tier, TierOffload)
	for _, name := range hashes {
		block := x.blocks[name]
		if block.refs[tier] == 0 {
			x.missedBlock()
			continue
		}
		block.refs[tier]--
		x.update(name, block)
		x.removals++
	}
	if x.removals > len(x.blocks) {
		x.coverage.CompareAndSwap(uint32(CoveragePartial), uint32(CoverageComplete))
	}
}

func (x *TokenIndex) missedBlock() {
	x.removals = 0
	x.coverage.CompareAndSwap(uint32(CoverageComplete), uint32(CoveragePartial))
}

// Prefetch speeds up a Match with the same guess.
func (x *TokenIndex) Prefetch(c *TokenChain, guess int) {
	if t := x.table.Load(); t != nil {
		t.prefetch(c.hashes, guess)
	}
}

// Match returns how many leading strides of c are on the GPU, and how many are in any tier. Any guess
// at the first is allowed; a right one is faster.
func (x *TokenIndex) Match(c *TokenChain, guess int) (gpu, anyTier int) {
	t := x.table.Load()
	if t == nil {
		return 0, 0
	}
	wanted := uint64(1 << TierGPU)
	present := func(stride int) bool {
		_, word := t.find(c.hashes[stride])
		return word&wanted != 0
	}
	gpu = longestPrefix(c.Len(), guess, present)
	if !x.offloaded.Load() {
		return gpu, gpu
	}
	wanted |= 1 << TierOffload
	return gpu, longestPrefix(c.Len(), gpu, present)
}
