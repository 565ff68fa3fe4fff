package prefix

import "time"

// End notes that a recorded prompt's answer has ended. An engine pins a running request's blocks and
// only then starts to age them, together with those of its output.
func (x *TextIndex) End(u *Undo, outputTokens int, now time.Duration) {
	if u.table == nil {
		return
	}
	x.unpin(u)
	epoch, refreshed := x.epoch.Load(), 0
	if epoch != u.epoch {
		refreshed = x.refresh(u, epoch)
	}
	x.usedAt[epoch%epochsKept].Store(int64(now))
	x.add(epoch, outputTokens, outputTokens+refreshed/refreshDivisor)
}

// refresh moves a recorded prompt to the present epoch, and returns the tokens that it found.
func (x *TextIndex) refresh(u *Undo, epoch uint32) (refreshed int) {
	t, c := x.table.Load(), &u.chain
	t.startWalk(c.hashes)
	for block := 0; block < c.Len(); {
		end, runAge := refreshRun(t, c, block, epoch)
		tokens := int64(c.Tokens(end, u.tokens) - c.Tokens(block, u.tokens))
		x.lastUsed[(epoch-runAge)%epochsKept].Add(-tokens)
		x.lastUsed[epoch%epochsKept].Add(tokens)
		refreshed += int(tokens)
		block = max(end, block+1)
	}
	return refreshed
}

func (x *TextIndex) unpin(u *Undo) {
	if x.epoch.Load()-u.epoch < epochsKept {
		x.pinned[u.epoch%epochsKept].Add(-int64(u.tokens))
		x.changes.Add(1)
	}
}

// Chain is the recorded prompt. It is valid until the Undo is next used.
func (u *Undo) Chain() *Chain { return &u.chain }
