package tokenpool

import (
	"math/bits"
	"sync/atomic"
)

const (
	// slowAfterMisses missed budgets in a row make requests stop waiting.
	slowAfterMisses = 3
	// usefulPrefixTokens take an engine longer to prefill than the default budget lasts.
	usefulPrefixTokens = 2048
	// Size classes are four times apart, and the first ends at 4 KiB.
	sizeClasses = 6
	// remotePaces is how many paces the models whose engines are asked are spread over.
	remotePaces = 64
)

// pace tells whether a tokenizer keeps missing its budget. Bodies of each size are judged apart,
// so that a tokenizer which is too slow only for long prompts is still waited for on short ones.
type pace [sizeClasses]streak

func (p *pace) of(bodyBytes int) *streak {
	return &p[min((bits.Len(uint(bodyBytes>>12))+1)/2, sizeClasses-1)]
}

// streak counts missed budgets since the last one that was met. Requests and workers write it.
// Work that nobody waits for is judged too, which is how a recovery is noticed.
type streak struct {
	misses atomic.Int32
	// emptyMisses are the latest of those in a row that left no useful prefix.
	emptyMisses atomic.Int32
}

// slow reports whether to stop waiting. A request that uses a prefix gains by a wait that gives a long one.
func (s *streak) slow(usesPrefix bool) bool {
	if usesPrefix {
		return s.emptyMisses.Load() >= slowAfterMisses
	}
	return s.misses.Load() >= slowAfterMisses
}

func (s *streak) missed(prefixTokens int) {
	if !s.slow(false) {
		s.misses.Add(1)
	}
	if prefixTokens >= usefulPrefixTokens {
		s.emptyMisses.Store(0)
	} else if !s.slow(true) {
		s.emptyMisses.Add(1)
	}
}

func (s *streak) met() {
	s.misses.Store(0)
	s.emptyMisses.Store(0)
}
