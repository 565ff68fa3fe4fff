package prefix

import (
	"math"
	"time"
)

// A useCount is a result of InUse. It holds while the index has had just so many changes, for any
// since from from up to before until. The zero value holds for none.
type useCount struct {
	tokens      int
	changes     uint32
	from, until time.Duration
}

// InUse is the number of distinct tokens that belong to open requests, or to those that ended after since.
//
// Each placement asks this of every candidate and changes only one, so the last count is kept.
func (x *TextIndex) InUse(since time.Duration) int {
	last := &x.lastCount
	if !last.TryLock() {
		return x.countInUse(since).tokens
	}
	defer last.Unlock()
	if last.changes != x.changes.Load() || since < last.from || since >= last.until {
		last.useCount = x.countInUse(since)
	}
	return last.tokens
}

func (x *TextIndex) countInUse(since time.Duration) useCount {
	// A change is counted after it is made, so one that this overlaps voids the result.
	c := useCount{changes: x.changes.Load(), from: math.MinInt64, until: math.MaxInt64}
	epoch := x.epoch.Load()
	for a := range max(x.oldest.Load()+1, pinnedEpochs) {
		pinned, free := x.usage(epoch, a)
		c.tokens += int(pinned)
		switch at := time.Duration(x.usedAt[(epoch-a)%epochsKept].Load()); {
		case at == 0:
		case at > since:
			c.tokens += int(free)
			c.until = min(c.until, at)
		default:
			c.from = max(c.from, at)
		}
	}
	return c
}
