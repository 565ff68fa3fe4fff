package prefix

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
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

// A TokenIndex mirrors one engine's cache from its KV events. The zero value is empty. Match and
// Coverage are lock-free; the methods that feed it share a mutex.
type TokenIndex struct {
	// Written under mu. A slot's value has a bit for each tier that holds the end of its stride.
	table     atomic.Pointer[table]
	coverage  atomic.Uint32
	offloaded atomic.Bool

	mu    sync.Mutex
	tiers [2]tierBlocks
	// Some stores never announce a removal, so the offload tier forgets its oldest blocks when it is full.
	// From then on, a block that it lacks is no sign of a lost event.
	offloadAges ageQueue
	overflowed  bool
	removals    int // from the GPU, since the last sign of a block that the index lacks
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
	x.tiers, x.offloadAges, x.overflowed = [2]tierBlocks{}, ageQueue{}, false
	x.table.Store(nil)
	x.offloaded.Store(false)
}

// Blocks is the number of engine blocks listed, in each tier that has them.
func (x *TokenIndex) Blocks() int {
	x.mu.Lock()
	defer x.mu.Unlock()
	return len(x.tiers[TierGPU].blocks) + len(x.tiers[TierOffload].blocks)
}

// Has reports whether any tier lists the block.
func (x *TokenIndex) Has(name uint64) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	_, ok := x.find(name, TierGPU)
	return ok
}

// find looks for a block in one tier, and then in the other.
func (x *TokenIndex) find(name uint64, first Tier) (engineBlock, bool) {
	block, ok := x.tiers[first].blocks[name]
	if !ok {
		block, ok = x.tiers[first.other()].blocks[name]
	}
	return block, ok
}

// Store lists blocks. A block stored twice in a tier must be removed twice.
func (x *TokenIndex) Store(s Stored) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	s.Tier = min(s.Tier, TierOffload)
	if s.Tier == TierOffload {
		x.offloaded.Store(true)
	}
	store := x.storeTokens
	if len(s.Tokens) == 0 {
		store = x.storeCopies
	}
	err := store(s)
	if err != nil {
		x.missedBlock(s.Tier)
	}
	return err
}

func (x *TokenIndex) storeCopies(s Stored) error {
	for _, name := range s.Hashes {
		block, ok := x.find(name, s.Tier)
		if !ok {
			return ErrUnknownParent
		}
		if err := x.addReference(name, block, x.tiers[s.Tier.other()].strides[name], s.Tier); err != nil {
			return err
		}
	}
	return nil
}

func (x *TokenIndex) storeTokens(s Stored) error {
	if s.BlockSize <= 0 || len(s.Tokens)%s.BlockSize != 0 || len(s.Tokens)/s.BlockSize != len(s.Hashes) {
		return fmt.Errorf("%d tokens do not fill %d blocks of %d", len(s.Tokens), len(s.Hashes), s.BlockSize)
	}
	parent := engineBlock{sum: tokenRoot(s.Adapter, s.Salt)}
	if s.HasParent {
		var ok bool
		parent, ok = x.find(s.Parent, s.Tier)
		if !ok {
			return ErrUnknownParent
		}
		if _, offloaded := x.tiers[TierOffload].blocks[s.Parent]; offloaded {
			// The end of a shared prefix is announced once, and must stay known for all that follows it.
			x.offloadAges.touch(s.Parent)
		}
	}
	own, gpu := &x.tiers[s.Tier], &x.tiers[TierGPU]
	for i, name := range s.Hashes {
		var strides []uint64
		block, known := own.blocks[name]
		if !known {
			if i < len(s.Media) {
				parent.sum += s.Media[i]
			}
			block, strides = extend(parent, s.Tokens[i*s.BlockSize:][:s.BlockSize])
			// A store's events may leave out the adapter, the salt and the media, which the GPU's have.
			if twin, ok := gpu.blocks[name]; ok && twin.sum != block.sum {
				block, strides = twin, gpu.strides[name]
			}
		}
		if err := x.addReference(name, block, strides, s.Tier); err != nil {
			return err
		}
		parent = block
	}
	return nil
}

// extend hashes a new block's tokens, and lists the strides that end in it.
func extend(parent engineBlock, ids []uint32) (block engineBlock, strides []uint64) {
	block = engineBlock{sum: parent.sum, end: parent.end}
	for _, id := range ids {
		block.sum = addToken(block.sum, int(block.end), id)
		block.end++
		if block.end%StrideTokens == 0 {
			block.sum = endStride(block.sum)
			strides = append(strides, block.sum)
		}
	}
	return block, strides
}

// addReference counts a block once more in a tier. block and strides matter only if it is new there.
func (x *TokenIndex) addReference(name uint64, block engineBlock, strides []uint64, tier Tier) error {
	own := &x.tiers[tier]
	if known, ok := own.blocks[name]; ok {
		known.refs = min(known.refs, math.MaxUint16-1) + 1
		own.blocks[name] = known
	} else {
		if !x.makeRoom(len(strides), tier) {
			return ErrIndexFull
		}
		block.refs = 1
		own.add(name, block, strides)
		x.growTable()
		x.mark(strides, tier, true)
	}
	if tier == TierOffload {
		x.offloadAges.touch(name)
	}
	return nil
}

// makeRoom reports whether a tier can take a block of so many strides.
func (x *TokenIndex) makeRoom(strides int, tier Tier) bool {
	if tier == TierGPU {
		return x.tiers[tier].fits(strides, maxGPUBlocks)
	}
	for !x.tiers[tier].fits(strides, maxOffloadBlocks) {
		name, ok := x.offloadAges.oldest()
		if !ok {
			return false
		}
		x.drop(name, tier)
		x.overflowed = true
	}
	return true
}

// growTable keeps the table at most an eighth full, where one bucket in a million overflows. With both
// tiers at their bounds it is a quarter full.
func (x *TokenIndex) growTable() {
	old, wanted := x.table.Load(), 8*(x.tiers[TierGPU].nStrides+x.tiers[TierOffload].nStrides)
	if old != nil && tableSlots(wanted) <= old.slots() {
		return
	}
	grown := newTable(wanted)
	if old != nil {
		for word := range old.words {
			setTiers(grown, word, word&valueMask)
		}
	}
	x.table.Store(grown)
}

// mark records whether a tier holds these strides.
func (x *TokenIndex) mark(strides []uint64, tier Tier, held bool) {
	t := x.table.Load()
	for _, hash := range strides {
		_, word := t.find(hash)
		tiers := word & valueMask &^ (1 << tier)
		if held {
			tiers |= 1 << tier
		}
		setTiers(t, hash, tiers)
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

func (x *TokenIndex) drop(name uint64, tier Tier) {
	x.mark(x.tiers[tier].remove(name), tier, false)
	if tier == TierOffload {
		x.offloadAges.remove(name)
	}
}

// Remove drops one reference to each block in a tier.
func (x *TokenIndex) Remove(hashes []uint64, tier Tier) {
	x.mu.Lock()
	defer x.mu.Unlock()
	tier = min(tier, TierOffload)
	for _, name := range hashes {
		block := x.tiers[tier].blocks[name]
		switch block.refs {
		case 0:
			x.missedBlock(tier)
			continue
		case 1:
			x.drop(name, tier)
		default:
			block.refs--
			x.tiers[tier].blocks[name] = block
		}
		if tier == TierGPU {
			x.removals++
		}
	}
	if x.removals > len(x.tiers[TierGPU].blocks) {
		x.coverage.CompareAndSwap(uint32(CoveragePartial), uint32(CoverageComplete))
	}
}

func (x *TokenIndex) missedBlock(tier Tier) {
	if tier == TierOffload && x.overflowed {
		return
	}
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
