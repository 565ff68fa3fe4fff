// Package slicer cuts text where that changes no token, and caches the ids of the slices.
//
// The next turn of a conversation repeats nearly all of the last, so encoding it costs a hash of
// the old slices and the tokenizer's work on the new ones.
package slicer

import (
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/zeebo/xxh3"

	"warmpath/tokenpool/native"
)

const (
	// A slice ends at the first added token after minTurnBytes, which is usually the end of a
	// message. Failing that, it ends between minBytes and maxBytes, or as soon after as it can.
	minTurnBytes = 256
	minBytes     = 512
	maxBytes     = 2048
	hintBytes    = 128
)

// Slicer encodes text for one tokenizer. It is safe for concurrent use.
type Slicer struct {
	tokenizer *native.Tokenizer
	cache     *Cache
	cuts      *cuts
	// seed keeps tokenizers apart in the cache. It is random, so no client can plan a collision.
	seed      uint64
	anchorIDs []uint32
	words     words
}

// New works out where the tokenizer's text may be cut, and keeps the rules that pass a trial.
func New(tokenizer *native.Tokenizer, cache *Cache) (*Slicer, error) {
	s := &Slicer{tokenizer: tokenizer, cache: cache, cuts: newCuts(tokenizer.Pipeline()), seed: rand.Uint64()}
	var err error
	if s.anchorIDs, err = tokenizer.Encode(nil, []byte(anchor), false); err != nil {
		return nil, err
	}
	return s, s.prove()
}

// Rules names the kinds of place where the slicer cuts.
func (s *Slicer) Rules() []string { return s.cuts.rules.names() }

// Slice is text[Start:End].
type Slice struct {
	Start, End int
	// IDs is valid if Cached is set. It is shared: don't change it.
	IDs    []uint32
	Cached bool
	key    xxh3.Uint128
}

// Next returns the slice that begins at start, which is zero or the end of the slice before.
// It never calls the tokenizer.
func (s *Slicer) Next(text []byte, start int) Slice {
	if len(text)-start <= hintBytes {
		return s.lookUp(text, start, len(text))
	}
	hint := s.cache.hint(xxh3.Hash(text[start:start+hintBytes]) ^ s.seed)
	if end := start + int(hint.Load()); end > start && end < len(text) && s.cuts.at(text, end) != 0 {
		if slice := s.lookUp(text, start, end); slice.Cached {
			return slice
		}
	}
	end := s.cut(text, start)
	hint.Store(uint32(end - start))
	return s.lookUp(text, start, end)
}

func (s *Slicer) lookUp(text []byte, start, end int) Slice {
	seed := s.seed
	if s.cuts.isAnchored(text, start) {
		seed++
	}
	slice := Slice{Start: start, End: end, key: xxh3.Hash128Seed(text[start:end], seed)}
	slice.IDs, slice.Cached = s.cache.get(slice.key)
	return slice
}

// cut chooses where a slice ends. Among text cuts it takes the one whose neighbourhood hashes
// lowest, so that after an edit the slices soon fall where they fell before.
func (s *Slicer) cut(text []byte, start int) int {
	best, lowest := 0, uint64(math.MaxUint64)
	for i := start + minTurnBytes; i < len(text); i++ {
		if i-start > maxBytes && best != 0 {
			return best
		}
		switch found := s.cuts.at(text, i); {
		case found == beforeAddedToken:
			return i
		case found != 0 && i-start >= minBytes:
			if hash := binary.LittleEndian.Uint64(text[i-8:]) * 0x9e3779b97f4a7c15; hash <= lowest {
				best, lowest = i, hash
			}
		}
	}
	return len(text)
}

// Encode returns the ids of a slice that Next didn't find, and caches them. Don't change them.
func (s *Slicer) Encode(on *native.Thread, text []byte, slice Slice) (ids []uint32, err error) {
	if len(text)-slice.Start <= tailBytes && slice.End > slice.Start && s.cuts.rules&textRules != 0 && !s.cuts.needsAnchor {
		ids, err = s.encodeWords(on, text, slice.Start, slice.End)
	} else {
		ids, err = s.encode(on, text, slice.Start, slice.End)
	}
	if err == nil {
		s.cache.put(slice.key, ids)
	}
	return ids, err
}

var errAnchor = errors.New("a slice merged with its anchor")

func (s *Slicer) encode(on *native.Thread, text []byte, start, end int) ([]uint32, error) {
	if !s.cuts.isAnchored(text, start) {
		return s.tokenizer.Encode(on, text[start:end], false)
	}
	ids, err := s.tokenizer.Encode(on, withAnchor(text[start:end]), false)
	if err != nil {
		return nil, err
	}
	if len(ids) < len(s.anchorIDs) || !slices.Equal(ids[:len(s.anchorIDs)], s.anchorIDs) {
		return nil, errAnchor
	}
	return ids[len(s.anchorIDs):], nil
}
