package prefix

import "time"

// End notes that a recorded prompt's answer has ended. An engine pins a running request's blocks and
// only then starts to age them, together with those of its output.
func (x *TextIndex) End(u *Undo, outputTokens int, now time.Duration) {
	if u.table == nil {
		return
	}
	x.unpin(u)
	t, epoch, c := x.table.Load(), x.epoch.Load(), &u.chain
	if epoch != u.epoch {
		t.startWalk(c.hashes)
	}
	refreshed := 0
	for block := 0; epoch != u.epoch && block < c.Len(); {
		end, runAge := refreshRun(t, c, block, epoch)
		tokens := int64(c.Tokens(end, u.tokens) - c.Tokens(block, u.tokens))
		x.lastUsed[(epoch-runAge)%epochsKept].Add(-tokens)
		x.lastUsed[epoch%epochsKept].Add(tokens)
		refreshed += int(tokens)
		block = max(end, block+1)
	}
	x.usedAt[epoch%epochsKept].Store(int64(now))
	x.add(epoch, outputTokens, outputTokens+refreshed/refreshDivisor)
}

func (x *TextIndex) unpin(u *Undo) {
	if x.epoch.Load()-u.epoch < epochsKept {
		x.pinned[u.epoch%epochsKept].Add(-int64(u.tokens))
		x.changes.Add(1)
	}
}

// Chain is the recorded prompt. It is valid until the Undo is next used.
func (u *Undo) Chain() *Chain { return &u.chain }
