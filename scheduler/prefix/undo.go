package prefix

// An Undo remembers what one Record added to a TextIndex. It keeps a copy of the chain, in a
// buffer that the next Record reuses.
type Undo struct {
	table     *table // nil when nothing was recorded
	chain     Chain
	cached    int  // leading blocks that were cached already
	forked    bool // Record counted a fork at the last of those
	tokens    int
	newTokens int
	epoch     uint32
	forgotten uint32 // the index's count of Forget calls
}

// Forget takes out the blocks that a Record added, because its request failed. With keepShared it
// leaves those that a later prompt has matched.
func (x *TextIndex) Forget(u *Undo, keepShared bool) {
	if u.table == nil {
		return
	}
	x.unpin(u)
	t := x.table.Load()
	end := len(u.chain.hashes)
	for ; end > u.cached; end-- {
		slot, word := t.find(u.chain.hashes[end-1])
		if keepShared && word&forkMask != 0 {
			break
		}
		if slot != nil {
			slot.CompareAndSwap(word, 0)
		}
	}
	if u.forked {
		slot, word := t.find(u.chain.hashes[u.cached-1])
		if word&forkMask != 0 {
			slot.CompareAndSwap(word, word-oneFork)
		}
	}
	x.forgotten.Add(1)
	if end == len(u.chain.hashes) {
		return
	}

	// The tokens no longer age other blocks. An epoch that they ended can't be reopened, so the next
	// is made longer instead, within a bound.
	tokens := int64(u.newTokens) * int64(len(u.chain.hashes)-end) / int64(len(u.chain.hashes)-u.cached)
	epoch := x.epoch.Load()
	if epoch-u.epoch < epochsKept {
		x.lastUsed[u.epoch%epochsKept].Add(-tokens)
	}
	if floor := -x.capacity.Load() / 2; x.newTokens.Add(-tokens) < floor {
		x.newTokens.Store(floor)
	}
	x.evict(epoch)
}

// Confirm puts back the blocks of a successful request that another's Forget has taken out since,
// and reports whether there were any.
func (x *TextIndex) Confirm(u *Undo) bool {
	t := x.table.Load()
	if u.table != t || u.forgotten == x.forgotten.Load() {
		return false
	}
	epoch, restored := x.epoch.Load(), 0
	for _, hash := range u.chain.hashes {
		if slot, _ := t.find(hash); slot == nil {
			victim(t.bucket(hash), epoch).Store(hash&^valueMask | uint64(epoch&epochMask))
			restored++
		}
	}
	x.lastUsed[epoch%epochsKept].Add(int64(u.tokens) * int64(restored) / int64(len(u.chain.hashes)))
	x.changes.Add(1)
	return restored > 0
}
