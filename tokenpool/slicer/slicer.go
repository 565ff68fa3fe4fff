// Package slicer cuts text where that changes no token, and caches the ids of the slices.
//
// The next turn of a conversation repeats nearly all of the last, so encoding it costs a hash of
// the old slices and an encoder's work on the new ones.
package slicer

import (
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/zeebo/xxh3"

	"warmpath/tokenpool/native"
)

const (
	// A slice ends at the first added token after minBytes, which is usually the end of a message.
	// With none by maxBytes, it ends as soon as it can.
	minBytes = 256
	maxBytes = 2048
)

// Slicer encodes text for one tokenizer. It is safe for concurrent use.
type Slicer struct {
	tokenizer *native.Tokenizer
	cache     *Cache
	cuts      *cuts
	// seed keeps tokenizers apart in the cache. It is random, so no client can plan a collision.
	seed      uint64
	anchorIDs []uint32
	fast      fastEncoder
}

// New works out where the tokenizer's text may be cut, and keeps the rules that pass a trial.
func New(tokenizer *native.Tokenizer, cache *Cache) (*Slicer, error) {
	s := &Slicer{tokenizer: tokenizer, cache: cache, cuts: newCuts(tokenizer.Pipeline()), seed: rand.Uint64()}
	s.fast.samples = make(chan sample, maxSamples)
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
	// IDs is valid if Cached is set, or Encode gave the slice. It is shared: don't change it.
	IDs    []uint32
	Cached bool
	key    key
}

// Next returns the slice that begins at start, which is zero or the end of the slice before.
// It never calls an encoder.
func (s *Slicer) Next(text []byte, start int) Slice {
	seed, end := s.seed, s.cut(text, start)
	if s.cuts.isAnchored(text, start) {
		seed++
	}
	slice := Slice{Start: start, End: end, key: key{s.seed, xxh3.Hash128Seed(text[start:end], seed)}}
	slice.IDs, slice.Cached = s.cache.get(slice.key)
	return slice
}

// cut chooses where a slice ends. After an edit, the slices fall where they fell before from the
// next message on.
func (s *Slicer) cut(text []byte, start int) int {
	limit := min(start+maxBytes, len(text))
	end := s.cuts.firstAddedToken(text, start+minBytes, limit)
	if end < limit {
		return end
	}
	if s.cuts.rules&textRules == 0 {
		// In steps, or each slice would search all the rest for a first byte that the text lacks.
		for end == limit && limit < len(text) {
			limit = min(limit+maxBytes, len(text))
			end = s.cuts.firstAddedToken(text, end, limit)
		}
		return end
	}
	for end < len(text) && s.cuts.at(text, end) == 0 {
		end++
	}
	return end
}

// Encode encodes and caches a slice that Next didn't find. The fast encoder, which runs only on a
// Thread, goes on to those that follow. It returns them all, and whether that encoder did the work.
func (s *Slicer) Encode(on *native.Thread, text []byte, first Slice) (encoded []Slice, fast bool, err error) {
	if on != nil {
		if encoded = s.encodeFast(on, text, first); encoded != nil {
			return encoded, true, nil
		}
	}
	if first.IDs, err = s.encode(on, text, first.Start, first.End); err != nil {
		return nil, false, err
	}
	s.cache.put(first.key, first.IDs)
	return []Slice{first}, false, nil
}

func (s *Slicer) encode(on *native.Thread, text []byte, start, end int) ([]uint32, error) {
	ids, err := s.tokenizer.Encode(on, s.input(text, start, end), false)
	if err != nil {
		return nil, err
	}
	return s.output(text, start, ids)
}

// input returns what an encoder is given for a slice.
func (s *Slicer) input(text []byte, start, end int) []byte {
	if s.cuts.isAnchored(text, start) {
		return slices.Concat([]byte(anchor), text[start:end])
	}
	return text[start:end]
}

var errAnchor = errors.New("a slice merged with its anchor")

// output returns a slice's own part of the ids of its input.
func (s *Slicer) output(text []byte, start int, ids []uint32) ([]uint32, error) {
	if !s.cuts.isAnchored(text, start) {
		return ids, nil
	}
	if len(ids) < len(s.anchorIDs) || !slices.Equal(ids[:len(s.anchorIDs)], s.anchorIDs) {
		return nil, errAnchor
	}
	return ids[len(s.anchorIDs):], nil
}
