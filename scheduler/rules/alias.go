package rules

import (
	"math"

	"github.com/zeebo/xxh3"
)

// Side is one of the models behind an alias.
type Side struct {
	Model string
	// Weight is this side's share of conversations, relative to the other sides.
	// A side of weight zero is used only when no other is available, and the first such is preferred.
	Weight float64
	// FallbackFor names the model that this side stands in for, if it is a fallback. Those have no weight.
	FallbackFor string
}

// Alias is another name for one model or, with several sides, a weighted canary.
type Alias []Side

// Choose returns the model for a conversation, identified by a hash that stays the same across
// its turns. Sides for which available is false are passed over, unless all of them are.
//
// The choice is a weighted rendezvous, so balancers agree, and raising one side's weight only
// moves conversations onto that side.
func (a Alias) Choose(conversation uint64, available func(model string) bool) string {
	best, bestScore := a[0].Model, -1.0
	for _, side := range a {
		if !available(side.Model) {
			continue
		}
		uniform := (float64(xxh3.HashStringSeed(side.Model, conversation)>>12) + 0.5) / (1 << 52)
		if score := side.Weight / -math.Log(uniform); score > bestScore {
			best, bestScore = side.Model, score
		}
	}
	return best
}
