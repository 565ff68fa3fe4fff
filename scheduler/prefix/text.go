package prefix

import (
	"sync"
	"sync/atomic"
)

const (
	// A text slot's value is a fork count above the epoch of the block's last use.
	epochBits = 20
	epochMask = 1<<epochBits - 1
	oneFork   = 1 << epochBits
	forkMask  = 3 << epochBits

	// An epoch ends when this fraction of the cache has been filled with new tokens.
	epochsPerCache = 128
	// Evicted blocks are remembered for this many epochs, to show when the cache is larger than thought.
	epochsKept = 4 * epochsPerCache

	// An open request counts as pinned for this many epochs, which bounds the search for them.
	pinnedEpochs = epochsPerCache / 2
	// This fraction of the tokens that an ending request refreshes counts as new, so that an epoch of
	// follow-ups doesn't hold much of the cache.
	refreshDivisor = 16

	tokensPerSlot = 16
)

// A TextIndex predicts what one engine has cached from the prompts sent to it. It ages blocks as an
// LRU cache does: a block is gone once a cache's worth of distinct tokens has been used after it.
//
// All methods are safe for concurrent use, and none waits for a lock. Its memory depends only on its capacity.
type TextIndex struct {
	table    atomic.Pointer[table] // replaced by SetCapacity and Clear
	capacity atomic.Int64          // tokens; written by SetCapacity

	arriving  atomic.Pointer[Arrival] // written by Announce and Withdraw
	forgotten atomic.Uint32           // counts calls of Forget

	// Record writes the rest, and End, Forget and Confirm correct them.
	epoch     atomic.Uint32
	oldest    atomic.Uint32            // the greatest age, in epochs, that is still cached
	newTokens atomic.Int64             // added in this epoch
	lastUsed  [epochsKept]atomic.Int64 // tokens, by the epoch of their last use
	pinned    [epochsKept]atomic.Int64 // tokens of the open requests that were recorded in each epoch
	usedAt    [epochsKept]atomic.Int64 // when a request last ended in it

	changes   atomic.Uint32 // raised after each write to those
	lastCount struct {
		sync.Mutex // only ever tried
		useCount
	}
}

// NewTextIndex returns an empty index for a cache of the given size.
func NewTextIndex(capacityTokens int) *TextIndex {
	x := &TextIndex{}
	x.table.Store(newTable(capacityTokens / tokensPerSlot))
	x.SetCapacity(capacityTokens)
	return x
}

// Capacity is the size of the modelled cache in tokens.
func (x *TextIndex) Capacity() int { return int(x.capacity.Load()) }

// MemoryBytes is the size of the index's table.
func (x *TextIndex) MemoryBytes() int { return x.table.Load().slots() * 8 }

// SetCapacity changes the size of the modelled cache and keeps the entries. The table only grows.
func (x *TextIndex) SetCapacity(tokens int) {
	x.capacity.Store(int64(max(tokens, epochsPerCache)))
	epoch := x.epoch.Load()
	if old := x.table.Load(); tableSlots(tokens/tokensPerSlot) > old.slots() {
		grown := newTable(tokens / tokensPerSlot)
		for word := range old.words {
			victim(grown.bucket(word), epoch).Store(word)
		}
		x.table.CompareAndSwap(old, grown)
	}
	x.evict(epoch)
}

// Clear forgets every block.
func (x *TextIndex) Clear() {
	x.table.Store(newTable(x.table.Load().slots()))
	for i := range x.lastUsed {
		x.lastUsed[i].Store(0)
	}
	x.evict(x.epoch.Load())
}

// age counts the epochs since a word was written. A reader's epoch may lag a writer's by a few.
func age(word uint64, epoch uint32) uint32 {
	if a := (epoch - uint32(word)) & epochMask; a < epochMask-epochsPerCache {
		return a
	}
	return 0
}

// victim is the slot that a new entry takes: the first empty one, or else the least recently used.
// It ranks them without a branch, which would be mispredicted about twice in each bucket.
func victim(b *bucket, epoch uint32) *atomic.Uint64 {
	var best uint32
	for i := range b {
		word := b[i].Load()
		rank := age(word, epoch)
		if word == 0 {
			rank = epochMask + 1
		}
		best = max(best, rank*slotsPerBucket+slotsPerBucket-1-uint32(i))
	}
	return &b[slotsPerBucket-1-best%slotsPerBucket]
}

// Match returns how many leading blocks of c are cached. Any guess is allowed; a right one is faster.
func (x *TextIndex) Match(c *Chain, guess int) int {
	return x.match(c, guess, x.oldest.Load())
}

// Prefetch speeds up a Match with the same guess.
func (x *TextIndex) Prefetch(c *Chain, guess int) {
	if c != nil {
		x.table.Load().prefetch(c.hashes, guess)
	}
}

// MatchRecent is Match over only the prompts that brought about the last newTokens to the cache.
func (x *TextIndex) MatchRecent(c *Chain, guess, newTokens int) int {
	epochs := min(int64(newTokens)*epochsPerCache/x.capacity.Load()+1, int64(x.oldest.Load()))
	return x.match(c, guess, uint32(epochs))
}

func (x *TextIndex) match(c *Chain, guess int, oldest uint32) int {
	// An arrival is withdrawn only once it is in the table, so it must be read first.
	arriving := x.matchArrival(c)
	t, epoch := x.table.Load(), x.epoch.Load()
	return max(arriving, longestPrefix(c.Len(), guess, func(block int) bool {
		slot, word := t.find(c.hashes[block])
		return slot != nil && age(word, epoch) <= oldest
	}))
}

// Forks counts, up to 3, the recorded prompts whose match ended after exactly these blocks. Each turn
// of a conversation ends its match somewhere new, so a repeated count marks a prefix that many share.
func (x *TextIndex) Forks(c *Chain, blocks int) int {
	if blocks == 0 {
		return 0
	}
	_, word := x.table.Load().find(c.hashes[blocks-1])
	return int(word & forkMask >> epochBits)
}

// MinReuseTokens is the least Reuse that is given a depth.
const MinReuseTokens = 256

// A Reuse describes the least recently used part of a prompt that the index had seen before, evicted
// or not. Whether the engine still had that part tells whether its cache is larger than DepthTokens.
type Reuse struct {
	FromTokens, ToTokens int // where the part lies in the prompt
	DepthTokens          int // distinct tokens used since
}

// Record notes that the engine was sent c, a prompt of promptTokens. It fills in undo, which may be nil.
// Otherwise the prompt is in use until End or Forget is called with it.
func (x *TextIndex) Record(c *Chain, promptTokens int, undo *Undo) Reuse {
	if undo != nil {
		*undo = Undo{chain: Chain{hashes: undo.chain.hashes[:0], ends: undo.chain.ends[:0]}, forgotten: x.forgotten.Load()}
	}
	if c.Len() == 0 {
		return Reuse{}
	}
	t, epoch, oldest := x.table.Load(), x.epoch.Load(), x.oldest.Load()
	t.startWalk(c.hashes)

	var reuse Reuse
	known, cached := 0, 0
	for known < len(c.hashes) {
		end, runAge := refreshRun(t, c, known, epoch)
		if end == known {
			break
		}
		reuse = Reuse{FromTokens: c.Tokens(known, promptTokens), ToTokens: c.Tokens(end, promptTokens)}
		if reuse.ToTokens-reuse.FromTokens >= MinReuseTokens {
			reuse.DepthTokens = x.depth(epoch, runAge)
		}
		x.lastUsed[(epoch-runAge)%epochsKept].Add(int64(reuse.FromTokens - reuse.ToTokens))
		if known = end; runAge <= oldest {
			cached = end
		}
	}
	forked := false
	if cached > 0 {
		if slot, word := t.find(c.hashes[cached-1]); slot != nil && word&forkMask != forkMask {
			forked = slot.CompareAndSwap(word, word+oneFork)
		}
	}
	for i, hash := range c.hashes[known:] {
		t.prefetch(c.hashes, known+i+lookAhead)
		slot, word := t.find(hash)
		if slot == nil {
			slot = victim(t.bucket(hash), epoch)
		} else if age(word, epoch) == 0 {
			continue // Another Record has overtaken this one, and its forks stand.
		}
		slot.Store(hash&^valueMask | uint64(epoch&epochMask))
	}

	newTokens := promptTokens - c.Tokens(cached, promptTokens)
	if undo != nil {
		undo.table, undo.epoch = t, epoch
		undo.chain = Chain{hashes: append(undo.chain.hashes, c.hashes...), ends: append(undo.chain.ends, c.ends...), bytes: c.bytes}
		x.pinned[epoch%epochsKept].Add(int64(promptTokens))
		undo.cached, undo.forked, undo.tokens, undo.newTokens = cached, forked, promptTokens, newTokens
	}
	x.add(epoch, promptTokens, newTokens)
	return reuse
}

// add counts tokens as used in the epoch, and ends it once enough of them have been new.
func (x *TextIndex) add(epoch uint32, tokens, newTokens int) {
	x.lastUsed[epoch%epochsKept].Add(int64(tokens))
	added := x.newTokens.Add(int64(newTokens))
	if added >= x.capacity.Load()/epochsPerCache && x.newTokens.CompareAndSwap(added, 0) {
		next := (x.epoch.Load() + 1) % epochsKept
		x.lastUsed[next].Store(0)
		x.pinned[next].Store(0)
		x.usedAt[next].Store(0)
		x.evict(x.epoch.Add(1))
	}
	x.changes.Add(1)
}

// refreshRun moves to the present epoch the blocks from start on that were last used together.
func refreshRun(t *table, c *Chain, start int, epoch uint32) (end int, runAge uint32) {
	for end = start; end < len(c.hashes); end++ {
		t.prefetch(c.hashes, end+lookAhead)
		slot, word := t.find(c.hashes[end])
		a := age(word, epoch)
		if slot == nil || a >= epochsKept || end > start && a != runAge {
			break
		}
		if runAge = a; a > 0 {
			slot.Store(word&^epochMask | uint64(epoch&epochMask))
		}
	}
	return end, runAge
}

// usage splits the tokens last used at the given age into those of open requests, and the rest.
func (x *TextIndex) usage(epoch, age uint32) (pinned, free int64) {
	i := (epoch - age) % epochsKept
	used := max(x.lastUsed[i].Load(), 0)
	pinned = min(max(x.pinned[i].Load(), 0), used)
	return pinned, used - pinned
}

// pinnedFrom sums the tokens of the open requests that were recorded at least age epochs ago.
func (x *TextIndex) pinnedFrom(epoch, age uint32) (tokens int64) {
	for a := age; a < pinnedEpochs; a++ {
		pinned, _ := x.usage(epoch, a)
		tokens += pinned
	}
	return tokens
}

// depth is the number of distinct tokens that are pinned, or used since the middle of the epoch of the given age.
func (x *TextIndex) depth(epoch, age uint32) int {
	tokens := max(x.lastUsed[(epoch-age)%epochsKept].Load(), 0) / 2
	for a := range age {
		tokens += max(x.lastUsed[(epoch-a)%epochsKept].Load(), 0)
	}
	return int(tokens + x.pinnedFrom(epoch, age+1))
}

// evict finds the oldest epoch that still mostly fits in the cache, beside what is pinned.
func (x *TextIndex) evict(epoch uint32) {
	room, a := x.capacity.Load()-x.pinnedFrom(epoch, 0), uint32(0)
	for ; a < epochsKept; a++ {
		pinned, free := x.usage(epoch, a)
		if a >= pinnedEpochs {
			free += pinned
		}
		if a > 1 && free/2 > room {
			break
		}
		room -= free
	}
	x.oldest.Store(a - 1)
	x.changes.Add(1)
}
