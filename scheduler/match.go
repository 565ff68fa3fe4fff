package scheduler

import (
	"time"

	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

const (
	// offloadSaving is the share of a block's prefill that is saved by loading it from another tier.
	offloadSaving = 0.75
	// hintLifetime is how long after its first token a prompt may be missing from the KV events.
	hintLifetime = 2 * time.Second
)

// A match is what one endpoint is believed to have cached of a prompt.
type match struct {
	version uint32 // of the endpoint's text index, when matched
	blocks  int    // in the text index
	tokens  int    // from the best source
	exact   bool   // that source is the KV events
	matched bool
}

// matchAll brings the candidates' matches up to date.
func (s *survey) matchAll(candidates []*candidate, now time.Duration) {
	if !s.job.prefills() {
		return
	}
	// Most endpoints hold the same part of a prompt, so each search starts from the usual answer.
	var blocks, strides guess
	lastTokens := 0 // of blocks.last; it saves a division
	for i, c := range candidates {
		e, m := c.endpoint, &c.match
		version := e.version.Load()
		if m.matched && m.version == version {
			continue
		}
		if i == 2 && !m.matched {
			s.prefetch(candidates[i:], blocks.usual, strides.usual)
		}
		*m = match{version: version, blocks: e.text.Match(s.job.req.Chain, blocks.usual), matched: true}
		if m.blocks != blocks.last {
			lastTokens = s.job.req.Chain.Tokens(m.blocks, s.job.promptTokens)
		}
		m.tokens = lastTokens
		blocks.add(m.blocks)
		if coverage := e.tokens.Coverage(); coverage != prefix.CoverageNone && s.job.req.knownIDs() >= prefix.StrideTokens {
			strides.add(s.matchTokens(e, m, coverage, strides.usual, now))
		}
	}
}

// refresh brings one candidate's match and load up to date, and keeps the survey.
func (s *survey) refresh(c *candidate, now time.Duration) {
	s.matchAll([]*candidate{c}, now)
	c.readLoad(now)
}

// A guess is the lesser of the last two matches, so that one long match doesn't mislead the next search.
type guess struct {
	usual, last int
	started     bool
}

func (g *guess) add(matched int) {
	if !g.started {
		g.last, g.started = matched, true
	}
	g.usual, g.last = min(g.last, matched), matched
}

// prefetch asks for the slots that the searches will end at. Each is a miss in the processor's cache, and
// a tight loop overlaps them where the searches would take them one at a time.
func (s *survey) prefetch(candidates []*candidate, blocks, strides int) {
	for _, c := range candidates {
		c.endpoint.text.Prefetch(s.job.req.Chain, blocks)
	}
	if s.tokenChain.Len() > 0 {
		for _, c := range candidates {
			c.endpoint.tokens.Prefetch(&s.tokenChain, strides)
		}
	}
}

// matchTokens corrects a text match with the engine's own account, and returns the strides on its GPU.
func (s *survey) matchTokens(e *Endpoint, m *match, coverage prefix.Coverage, usual int, now time.Duration) int {
	if s.tokenChain.Len() == 0 {
		s.job.req.HashTokens(&s.tokenChain)
	}
	gpu, anyTier := e.tokens.Match(&s.tokenChain, usual)
	tokens := min(int((float64(gpu)+offloadSaving*float64(anyTier-gpu))*prefix.StrideTokens), s.job.promptTokens)

	// The events refute a text match only if they are complete, and stop clearly short of both the
	// text match and the ids at hand. Prompts that the engine has yet to announce still stand. So do
	// those with media: the engine keys every block from an image on by that image, which the ids lack.
	refuted := coverage == prefix.CoverageComplete && !s.job.req.HasMedia && anyTier < s.tokenChain.Len() && m.tokens > tokens+estimate.MinTokens
	if refuted {
		queued := e.gauge.Load().PrefillTokens()
		lastWork := e.prefill.LastWork()
		if queued > 0 || now < lastWork+hintLifetime {
			m.blocks = e.text.MatchRecent(s.job.req.Chain, m.blocks, queued)
		} else {
			m.blocks = 0
		}
		m.tokens = s.job.req.Chain.Tokens(m.blocks, s.job.promptTokens)
	}
	if tokens+prefix.StrideTokens > m.tokens {
		m.tokens, m.exact = max(m.tokens, tokens), true
	}
	return gpu
}
