package scheduler

import (
	"slices"
	"sync/atomic"

	"warmpath/scheduler/prefix"
)

// firstTurns remembers where named conversations began. When many begin with the very same prompt, the
// text index can't tell a second turn from a new conversation, and would spread it like one.
//
// A slot holds a turn's key XOR its endpoint's hash, so it answers only for that key. Reservations
// write the slots, and a collision only forgets the older turn.
type firstTurns [1 << 14]atomic.Uint64

func (f *firstTurns) slot(key uint64) *atomic.Uint64 { return &f[key%uint64(len(f))] }

// noteFirstTurn records the chosen endpoint, if the prompt may be one that opens many conversations.
func (p *pick) noteFirstTurn() {
	chain := p.req.Chain
	if p.req.Conversation != 0 && p.byPrefix() && (p.opening || p.warmest.blocks == chain.Len()) {
		key := prefix.Mix(p.req.Conversation, chain.Sum())
		p.scheduler.firstTurns.slot(key).Store(key ^ p.chosen.endpoint.idHash)
	}
}

// sharedElsewhere reports whether many conversations part where best's match ends, on another candidate.
// An engine that has only just been given a popular opening has seen none of them.
func (p *pick) sharedElsewhere(best *candidate) bool {
	return p.req.Conversation != 0 && slices.ContainsFunc(p.usable, func(c *candidate) bool {
		return c != best && c.blocks == best.blocks && c.endpoint.text.Forks(p.req.Chain, c.blocks) >= sharedForks
	})
}

// findEarlierTurn returns the usable candidate that was sent a start of this prompt under the same
// name, or nil. Only the first so many blocks can be such a start.
func (p *pick) findEarlierTurn(blocks int) *candidate {
	if p.req.Conversation == 0 || p.req.SessionKey != "" {
		return nil
	}
	chain := p.req.Chain
	last, first := min(blocks, chain.Len()-1)-1, max(chain.AnchorBlocks()-1, 0)
	if !p.opening {
		// No other conversation has gone on from there, so an earlier turn ends where the match does.
		first = max(first, last)
	}
	for block := last; block >= first; block-- {
		key := prefix.Mix(p.req.Conversation, chain.Hash(block))
		idHash := p.scheduler.firstTurns.slot(key).Load() ^ key
		for _, c := range p.usable {
			if c.endpoint.idHash == idHash {
				return c
			}
		}
	}
	return nil
}
