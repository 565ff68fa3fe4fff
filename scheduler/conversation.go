package scheduler

import (
	"slices"
	"sync/atomic"

	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

const (
	// sharedForks is how many prompts must have left a prefix at its end for it to count as shared.
	sharedForks = 2
	// An endpoint is crowded once it has crowdedShare times its share of recent new conversations.
	crowdedShare = 1.4
	// openingsWindow is the count of new conversations at which all counts are halved.
	openingsWindow = 64
)

// A conversation is what the candidates' matches say of the conversation that a request belongs to.
type conversation struct {
	opening bool       // no endpoint has served it
	home    *candidate // the candidate that it or the session hashes to
}

// findConversation also marks the crowded candidates. With peers it gives the job a key that they share.
func findConversation(s *survey) (found conversation) {
	j, best := s.job, s.warmest
	chain, session := j.req.Chain, s.Session
	// A match longer than this balancer's own record came from KV events, and is a peer's conversation.
	recorded := chain.Tokens(best.blocks, j.promptTokens)
	unknown := best.blocks < max(chain.AnchorBlocks(), 1)
	found.opening = best.tokens <= recorded+estimate.MinTokens && (unknown || best.atSharedPrefix(chain) || sharedElsewhere(s))
	earlier := s.firstTurns.find(s, found.opening)
	found.opening = found.opening && earlier == nil

	if found.opening && !session {
		markCrowded(s.usable)
	}
	if s.Peers > 0 && !session {
		j.key = conversationKey(s)
	}
	// Skipping a crowded home would hide a new conversation from other balancers.
	found.home = findHome(s.usable, j.key, !s.withPeers() || best.blocks == chain.Len())
	if earlier != nil && !s.withPeers() {
		found.home = earlier
	}
	return found
}

// placed counts a new conversation against the endpoint that it was given to, and notes where it began.
func (v conversation) placed(s *survey, chosen *Endpoint) {
	req := &s.job.req
	if v.opening && chosen.openings.Add(1) >= openingsWindow {
		for _, e := range req.Candidates {
			e.openings.Store(e.openings.Load() >> 1)
		}
	}
	// The prompt may be one that opens many conversations.
	if req.Conversation != 0 && s.job.byPrefix() && (v.opening || s.warmest.blocks == req.Chain.Len()) {
		s.firstTurns.note(prefix.Mix(req.Conversation, req.Chain.Sum()), chosen)
	}
}

// atSharedPrefix reports whether many conversations part where the candidate's match ends.
func (c *candidate) atSharedPrefix(chain *prefix.Chain) bool {
	return c.endpoint.text.Forks(chain, c.blocks) >= sharedForks
}

// sharedElsewhere reports whether many conversations part where the best match ends, on another candidate.
// An engine that has only just been given a popular opening has seen none of them.
func sharedElsewhere(s *survey) bool {
	return s.job.req.Conversation != 0 && slices.ContainsFunc(s.usable, func(c *candidate) bool {
		return c != s.warmest && c.blocks == s.warmest.blocks && c.atSharedPrefix(s.job.req.Chain)
	})
}

// conversationKey is the chain's anchor, moved past any prefix that many conversations share. Few-shot
// examples and agents' boilerplate give them all the same first user message, and so the same home.
func conversationKey(s *survey) uint64 {
	req := &s.job.req
	if req.Conversation != 0 && !req.SharedName {
		// With peers a home pulls hard, so an agent's sub-agents, which share its name, get their own.
		return prefix.Mix(req.Conversation, req.Chain.Anchor())
	}
	chain, first, last := req.Chain, s.usable[0], s.usable[len(s.usable)-1]
	for blocks := min(s.warmest.blocks, chain.Len()-1); blocks >= max(chain.AnchorBlocks(), 1); blocks-- {
		forks := s.warmest.endpoint.text.Forks(chain, blocks)
		if forks == 0 && blocks != first.blocks && blocks != last.blocks {
			continue // nothing suggests that prompts part here, so spare the other endpoints' indexes
		}
		for _, c := range s.usable {
			if c != s.warmest && c.blocks >= blocks {
				forks += c.endpoint.text.Forks(chain, blocks)
			}
		}
		if forks > sharedForks {
			return chain.Hash(blocks)
		}
	}
	return chain.Anchor()
}

// findHome finds the first candidate in the rendezvous order of a key. A home is never crowded.
func findHome(candidates []*candidate, key uint64, skipCrowded bool) (home *candidate) {
	var highest uint64
	for _, c := range candidates {
		c.hashOrder = prefix.Mix(key, c.endpoint.idHash)
		if c.hashOrder >= highest && (!skipCrowded || !c.crowded) {
			home, highest = c, c.hashOrder
		}
	}
	if home != nil {
		home.crowded = false
	}
	return home
}

func markCrowded(candidates []*candidate) {
	limit := max(crowdedShare*(meanOpenings(candidates)+1/float64(len(candidates))), 2)
	for _, c := range candidates {
		c.crowded = float64(c.endpoint.openings.Load()+1) > limit
	}
}

// meanOpenings starts the counts afresh when there is a newcomer, which would otherwise be flooded until
// it caught up. A candidate that has just failed counts as the most used, or its low count would make
// the others look crowded.
func meanOpenings(candidates []*candidate) float64 {
	var sum, most, failing int32
	for _, c := range candidates {
		n := c.endpoint.openings.Load()
		switch {
		case n < 0:
			for _, c := range candidates {
				c.endpoint.openings.Store(0)
			}
			return 0
		case c.penalty.ties > 0:
			failing++
		default:
			sum += n
		}
		most = max(most, n)
	}
	return float64(sum+failing*most) / float64(len(candidates))
}

// firstTurns remembers where named conversations began. When many begin with the very same prompt, the
// text index can't tell a second turn from a new conversation, and would spread it like one.
//
// A slot holds a turn's key XOR its endpoint's hash, so it answers only for that key. Reservations
// write the slots, and a collision only forgets the older turn.
type firstTurns [1 << 14]atomic.Uint64

func (f *firstTurns) slot(key uint64) *atomic.Uint64 { return &f[key%uint64(len(f))] }

func (f *firstTurns) note(key uint64, e *Endpoint) { f.slot(key).Store(key ^ e.idHash) }

// find returns the usable candidate that was sent a start of this prompt under the same name, or nil.
// Only the blocks of the best match can be such a start.
func (f *firstTurns) find(s *survey, opening bool) *candidate {
	req := &s.job.req
	if req.Conversation == 0 || s.Session {
		return nil
	}
	chain := req.Chain
	last, first := min(s.warmest.blocks, chain.Len()-1)-1, max(chain.AnchorBlocks()-1, 0)
	if !opening {
		// No other conversation has gone on from there, so an earlier turn ends where the match does.
		first = max(first, last)
	}
	for block := last; block >= first; block-- {
		key := prefix.Mix(req.Conversation, chain.Hash(block))
		idHash := f.slot(key).Load() ^ key
		for _, c := range s.usable {
			if c.endpoint.idHash == idHash {
				return c
			}
		}
	}
	return nil
}
