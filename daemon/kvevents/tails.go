package kvevents

import "warmpath/scheduler/prefix"

// maxTails is more than a cache has blocks, each of which holds a few tails at most.
const maxTails = 1 << 18

// tails tells a prompt's tail from a whole block. For a hybrid model, whose blocks are large, vLLM also
// caches the part of a block in which a prompt ends. It announces that as one small block, mostly under
// a parent that it never announces. Neither that nor its removal is a sign of a lost event.
type tails struct {
	hybrid bool
	// blockSize is the largest that the followed group has stored.
	blockSize int
	// skipped counts the tails that are still cached, by name.
	skipped map[uint64]int
}

func mayBeTail(e *event) bool {
	return e.group != noGroup && e.Tier == prefix.TierGPU && len(e.Hashes) == 1
}

// isShort reports whether e is a tail by its size.
func (t *tails) isShort(e *event) bool {
	if e.Tier == prefix.TierGPU {
		t.blockSize = max(t.blockSize, e.BlockSize)
	}
	return mayBeTail(e) && len(e.Tokens) > 0 && e.BlockSize < t.blockSize
}

// isOrphan reports whether e is a tail by its parent, which tells before any whole block has been stored:
// a complete index has seen every parent that was announced.
func (t *tails) isOrphan(e *event, index *prefix.TokenIndex) bool {
	return t.hybrid && mayBeTail(e) && e.HasParent && index.Coverage() == prefix.CoverageComplete && !index.Has(e.Parent)
}

func (t *tails) skip(name uint64) {
	if t.skipped == nil || len(t.skipped) >= maxTails {
		t.skipped = map[uint64]int{}
	}
	t.skipped[name]++
}

// removed reports whether the name is a skipped tail's, and counts it as gone.
func (t *tails) removed(name uint64) bool {
	n := t.skipped[name]
	if n > 1 {
		t.skipped[name]--
	} else {
		delete(t.skipped, name)
	}
	return n > 0
}
