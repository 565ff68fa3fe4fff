package slicer

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"

	"warmpath/tokenpool/native"
)

const (
	// batchBytes take the fast encoder about as long as one slice takes the library.
	batchBytes = 32 << 10
	// maxSamples slices, of batchBytes at most, wait to be checked by the library.
	maxSamples = 4
)

// ErrMismatch means that the fast encoder's ids differed from the library's. No message quotes a prompt.
var ErrMismatch = errors.New("the fast encoder differs from the library")

// FastEncoder is what the slicer uses of a *native.Fast.
type FastEncoder interface {
	EncodeEach(on *native.Thread, texts [][]byte) ([][]uint32, error)
	Vocabulary() []byte
	Close()
}

type fastEncoder struct {
	// mu is held for reading from before a call until its ids are in the cache. So once the encoder
	// is taken away, nothing more of it arrives there.
	mu      sync.RWMutex
	encoder FastEncoder // nil while there is none
	samples chan sample
}

// sample is what the fast encoder made of a slice of a real prompt.
type sample struct {
	text []byte
	ids  []uint32
}

// Accelerate takes over a fast encoder for a slicer that has none, and uses it if it gives the
// library's ids for a trial text.
func (s *Slicer) Accelerate(fast FastEncoder) error {
	if err := s.proveFast(fast); err != nil {
		fast.Close()
		return err
	}
	s.fast.mu.Lock()
	defer s.fast.mu.Unlock()
	s.fast.encoder = fast
	return nil
}

// proveFast also has the encoder build the tables that it leaves to its first call.
func (s *Slicer) proveFast(fast FastEncoder) error {
	on, err := native.NewThread()
	if err != nil {
		return err
	}
	defer on.Close()
	added := s.tokenizer.Pipeline().AddedTokens
	var everyAdded []byte
	for _, token := range added {
		everyAdded = fmt.Appendf(everyAdded, "a%s %[1]s\n", token.Content)
	}
	coveredBytes := 0
	for _, trial := range []struct {
		name string
		text []byte
	}{{"mixed text", trialText(added)}, {"added tokens", everyAdded}, {"vocabulary", fast.Vocabulary()}} {
		// Pieces that are all ASCII take other paths than the rest.
		ascii := bytes.Map(onlyASCII, trial.text[:min(len(trial.text), batchBytes)])
		for _, piece := range append(slices.Collect(slices.Chunk(trial.text, maxBytes)), ascii) {
			got, err := fast.EncodeEach(on, [][]byte{piece})
			if err == nil && len(got) > 0 {
				coveredBytes += len(piece)
				err = s.compare(on, sample{piece, got[0]})
			}
			if err != nil {
				return fmt.Errorf("%w, in the trial of %s", err, trial.name)
			}
		}
	}
	if coveredBytes == 0 {
		return errors.New("it covers none of the trial's text")
	}
	return nil
}

func onlyASCII(r rune) rune {
	if r >= 0x80 {
		return -1
	}
	return r
}

// compare returns ErrMismatch unless the library gives the same ids.
func (s *Slicer) compare(on *native.Thread, got sample) error {
	want, err := s.tokenizer.Encode(on, got.text, false)
	if err != nil {
		return fmt.Errorf("%w, which refuses a slice of %d bytes", ErrMismatch, len(got.text))
	}
	if slices.Equal(got.ids, want) {
		return nil
	}
	at := 0
	for at < min(len(got.ids), len(want)) && got.ids[at] == want[at] {
		at++
	}
	return fmt.Errorf("%w at token %d of a slice of %d bytes", ErrMismatch, at, len(got.text))
}

// Decelerate frees the fast encoder, if there is one, and then drops all that the slicer has cached.
func (s *Slicer) Decelerate() {
	s.fast.mu.Lock()
	fast := s.fast.encoder
	s.fast.encoder = nil
	s.fast.mu.Unlock()
	if fast == nil {
		return
	}
	s.cache.forget(s.seed)
	fast.Close()
	for range maxSamples {
		s.nextSample()
	}
}

// WarmUp has the fast encoder, if there is one, fill the thread's cache of words from the
// vocabulary, which can take longer than a budget.
func (s *Slicer) WarmUp(on *native.Thread) {
	s.fast.mu.RLock()
	defer s.fast.mu.RUnlock()
	if s.fast.encoder == nil {
		return
	}
	// If another encoder has been closed, the thread empties its caches after the first call.
	for range 2 {
		_, _ = s.fast.encoder.EncodeEach(on, [][]byte{[]byte("warm up")}) // A failure only leaves it cold.
	}
}

// encodeFast returns nil if there is no fast encoder, or if it doesn't cover the first slice.
func (s *Slicer) encodeFast(on *native.Thread, text []byte, first Slice) []Slice {
	s.fast.mu.RLock()
	defer s.fast.mu.RUnlock()
	if s.fast.encoder == nil {
		return nil
	}
	batch, inputs := []Slice{first}, [][]byte{s.input(text, first.Start, first.End)}
	for end := first.End; end < len(text); {
		next := s.Next(text, end)
		if next.Cached || next.End-first.Start > batchBytes {
			break
		}
		batch, inputs, end = append(batch, next), append(inputs, s.input(text, next.Start, next.End)), next.End
	}
	outputs, err := s.fast.encoder.EncodeEach(on, inputs)
	if err != nil || len(outputs) == 0 {
		return nil
	}
	batch = batch[:len(outputs)]
	for i := range batch {
		if batch[i].IDs, err = s.output(text, batch[i].Start, outputs[i]); err != nil {
			return nil
		}
		s.cache.put(batch[i].key, batch[i].IDs)
	}
	if i := rand.IntN(len(batch)); len(s.fast.samples) < maxSamples && len(inputs[i]) <= batchBytes {
		select {
		case s.fast.samples <- sample{bytes.Clone(inputs[i]), outputs[i]}:
		default:
		}
	}
	return batch
}

// HasSamples reports whether Recheck has anything to do.
func (s *Slicer) HasSamples() bool { return len(s.fast.samples) > 0 }

func (s *Slicer) nextSample() *sample {
	select {
	case next := <-s.fast.samples:
		return &next
	default:
		return nil
	}
}

// Recheck has the library encode the few slices that were set aside since the last call, and
// returns how many it found equal. After ErrMismatch the caller must Decelerate.
func (s *Slicer) Recheck(on *native.Thread) (equal int, _ error) {
	for ; equal < maxSamples; equal++ {
		next := s.nextSample()
		if next == nil {
			break
		}
		if err := s.compare(on, *next); err != nil {
			return equal, err
		}
	}
	return equal, nil
}
