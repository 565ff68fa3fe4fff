package prefix

import "slices"

// A Tier is where an engine keeps a block.
type Tier uint8

// The tiers. Every medium other than the GPU counts as TierOffload.
const (
	TierGPU Tier = iota
	TierOffload
)

func (t Tier) other() Tier { return TierOffload - t }

// These bound each tier of a TokenIndex, at about 100 MB, whatever its engine publishes.
const (
	maxGPUBlocks     = 1 << 21
	maxOffloadBlocks = 1 << 20
	maxStrides       = maxSlots / 8
)

type engineBlock struct {
	sum  uint64 // the token hash at the block's end
	end  uint32 // tokens from the start of the prompt
	refs uint16
}

// tierBlocks lists one tier's blocks by the engine's names. The tiers are kept apart because they may cut
// a prompt into blocks of different sizes, under the same names or others.
type tierBlocks struct {
	blocks   map[uint64]engineBlock
	strides  map[uint64][]uint64 // by block, the strides that end in it
	nStrides int
}

func (b *tierBlocks) add(name uint64, block engineBlock, strides []uint64) {
	if b.blocks == nil {
		b.blocks, b.strides = map[uint64]engineBlock{}, map[uint64][]uint64{}
	}
	b.blocks[name] = block
	if len(strides) > 0 {
		b.strides[name] = strides
		b.nStrides += len(strides)
	}
}

// remove returns the block's strides.
func (b *tierBlocks) remove(name uint64) []uint64 {
	strides := b.strides[name]
	b.nStrides -= len(strides)
	delete(b.blocks, name)
	delete(b.strides, name)
	return strides
}

func (b *tierBlocks) fits(strides, maxBlocks int) bool {
	return len(b.blocks) < maxBlocks && b.nStrides+strides <= maxStrides
}

// ageQueue orders names by when each was last touched. The zero value is empty.
type ageQueue struct {
	// entries may have stale ones, whose turn is not the latest of their name.
	entries []ageEntry
	latest  map[uint64]uint64
	turns   uint64
}

type ageEntry struct{ name, turn uint64 }

func (q *ageQueue) stale(e ageEntry) bool { return q.latest[e.name] != e.turn }

func (q *ageQueue) touch(name uint64) {
	if q.latest == nil {
		q.latest = map[uint64]uint64{}
	}
	if len(q.entries) > 2*len(q.latest) {
		q.entries = slices.DeleteFunc(q.entries, q.stale)
	}
	q.turns++
	q.latest[name] = q.turns
	q.entries = append(q.entries, ageEntry{name, q.turns})
}

func (q *ageQueue) remove(name uint64) { delete(q.latest, name) }

func (q *ageQueue) oldest() (name uint64, ok bool) {
	for len(q.entries) > 0 && q.stale(q.entries[0]) {
		q.entries = q.entries[1:]
	}
	if len(q.entries) == 0 {
		return 0, false
	}
	return q.entries[0].name, true
}
