package prefix

import (
	"math/bits"
	"sync/atomic"
)

const (
	// A slot is one word: the top of a block's hash, then valueBits that belong to the table's user.
	valueBits = 22
	valueMask = 1<<valueBits - 1

	slotsPerBucket = 8 // one cache line
	minSlots       = 1 << 13
	maxSlots       = 1 << 22
)

type bucket [slotsPerBucket]atomic.Uint64

// A table is a fixed-size set-associative map from hashes to small values. An empty slot is zero.
// Writers that race may lose an entry, which costs at worst one cache hit.
type table struct {
	buckets []bucket
	shift   uint
}

// tableSlots rounds a wanted size up to one that a table can have.
func tableSlots(wanted int) int {
	return 1 << bits.Len(uint(min(max(wanted, minSlots), maxSlots)-1))
}

func newTable(wantedSlots int) *table {
	buckets := tableSlots(wantedSlots) / slotsPerBucket
	return &table{buckets: make([]bucket, buckets), shift: uint(64 - bits.TrailingZeros(uint(buckets)))}
}

func (t *table) slots() int { return len(t.buckets) * slotsPerBucket }

// bucket uses the top of the hash, which slots keep, so entries can move to a table of another size.
func (t *table) bucket(hash uint64) *bucket { return &t.buckets[hash>>(t.shift&63)] }

// find returns the slot that holds hash and its word, or nil.
func (t *table) find(hash uint64) (*atomic.Uint64, uint64) {
	b := t.bucket(hash)
	for i := range b {
		if word := b[i].Load(); (word^hash)>>valueBits == 0 && word != 0 {
			return &b[i], word
		}
	}
	return nil, 0
}

// prefetch brings the bucket of hashes[i], if there is one, into the processor's cache.
func (t *table) prefetch(hashes []uint64, i int) {
	if i < len(hashes) {
		prefetch(t.bucket(hashes[i]))
	}
}

// lookAhead is how many blocks ahead a walk along a chain prefetches, so that its cache misses overlap its work.
const lookAhead = 16

// startWalk prefetches what a walk needs before it can look ahead.
func (t *table) startWalk(hashes []uint64) {
	for i := range lookAhead {
		t.prefetch(hashes, i)
	}
}

// words yields every entry.
func (t *table) words(yield func(uint64) bool) {
	for i := range t.buckets {
		for j := range t.buckets[i] {
			if word := t.buckets[i][j].Load(); word != 0 && !yield(word) {
				return
			}
		}
	}
}

// longestPrefix returns how many of n blocks are present, given that a block is present only if all
// before it are. A right guess costs two probes, and most endpoints of a fleet hold the same part of
// a prompt: its system message, or nothing.
func longestPrefix(n, guess int, present func(block int) bool) int {
	low, high := 0, n
	guess = min(guess, n)
	switch {
	case guess > 0 && !present(guess-1):
		high = guess - 1
		if high > 0 && !present(0) {
			return 0
		}
	case guess == n || !present(guess):
		return guess
	default:
		low = guess + 1
	}
	for low < high {
		if mid := (low + high) / 2; present(mid) {
			low = mid + 1
		} else {
			high = mid
		}
	}
	return low
}
