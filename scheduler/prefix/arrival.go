package prefix

import "sync/atomic"

// An Arrival is a prompt that an index matches before Record has taken it in. Recording takes a step for
// each block and can be preempted, and announcing takes one.
type Arrival struct {
	hashes  []uint64
	readers atomic.Int32
}

// NewArrival copies a chain. It reuses last, which may be nil and must have been withdrawn, unless
// a match is still reading that.
func NewArrival(c *Chain, last *Arrival) *Arrival {
	if last == nil || last.readers.Load() > 0 {
		last = new(Arrival)
	}
	last.hashes = last.hashes[:0]
	if c != nil {
		last.hashes = append(last.hashes, c.hashes...)
	}
	return last
}

// Announce makes a match count the arrival as cached until Withdraw, unless another is announced already.
func (x *TextIndex) Announce(a *Arrival) { x.arriving.CompareAndSwap(nil, a) }

// Withdraw follows the Record of an announced prompt.
func (x *TextIndex) Withdraw(a *Arrival) { x.arriving.CompareAndSwap(a, nil) }

// matchArrival returns how many leading blocks c shares with the announced prompt, if there is one.
func (x *TextIndex) matchArrival(c *Chain) int {
	a := x.arriving.Load()
	if a == nil {
		return 0
	}
	a.readers.Add(1)
	defer a.readers.Add(-1)
	if x.arriving.Load() != a {
		return 0
	}
	return longestPrefix(min(c.Len(), len(a.hashes)), 0, func(block int) bool { return c.hashes[block] == a.hashes[block] })
}
