package slicer

import (
	"sync"

	"github.com/zeebo/xxh3"

	"warmpath/tokenpool/native"
)

const (
	// tailBytes is how much of a text's end is encoded word by word. That is where each turn adds
	// its text. Words that don't repeat cost more this way, so the rest is left to the library.
	tailBytes = 8 << 10
	// wordSlots of 64 bytes make a megabyte for each tokenizer.
	wordSlots = 1 << 14
)

// word is the text between two neighbouring cuts, with its ids.
type word struct {
	text          [22]byte
	length, count uint8
	ids           [10]uint32
}

// words remembers recent words. New text is mostly made of them, and the library spends far longer
// splitting a word off than this takes to find it. A newcomer replaces whatever has its slot.
type words struct {
	mu    sync.Mutex
	slots [wordSlots]word
}

func (w *words) slot(text []byte) *word { return &w.slots[xxh3.Hash(text)%wordSlots] }

func (w *words) appendIDs(ids []uint32, text []byte) (_ []uint32, known bool) {
	slot := w.slot(text)
	if string(slot.text[:slot.length]) != string(text) {
		return ids, false
	}
	return append(ids, slot.ids[:slot.count]...), true
}

func (w *words) put(text []byte, ids []uint32) {
	if slot := w.slot(text); len(text) <= len(slot.text) && len(ids) <= len(slot.ids) {
		slot.length, slot.count = uint8(copy(slot.text[:], text)), uint8(copy(slot.ids[:], ids))
	}
}

// encodeWords cuts text[start:end] everywhere that it may, and has the library encode only the
// words that aren't remembered, in one call.
func (s *Slicer) encodeWords(on *native.Thread, text []byte, start, end int) ([]uint32, error) {
	var (
		known   = make([]uint32, 0, (end-start)/3)
		missing [][]byte
		// gaps holds the place in known of each missing word.
		gaps []int
	)
	s.words.mu.Lock()
	for i := start + 1; i <= end; i++ {
		if i < end && s.cuts.at(text, i) == 0 {
			continue
		}
		var found bool
		if known, found = s.words.appendIDs(known, text[start:i]); !found {
			missing, gaps = append(missing, text[start:i]), append(gaps, len(known))
		}
		start = i
	}
	s.words.mu.Unlock()
	if len(missing) == 0 {
		return known, nil
	}
	encoded, err := s.tokenizer.EncodeEach(on, missing)
	if err != nil {
		return nil, err
	}

	total := len(known)
	for _, ids := range encoded {
		total += len(ids)
	}
	all, taken := make([]uint32, 0, total), 0
	s.words.mu.Lock()
	defer s.words.mu.Unlock()
	for i, ids := range encoded {
		s.words.put(missing[i], ids)
		all, taken = append(append(all, known[taken:gaps[i]]...), ids...), gaps[i]
	}
	return append(all, known[taken:]...), nil
}
