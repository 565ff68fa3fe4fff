package scheduler

import (
	"math"
	"time"

	"warmpath/guards"
	"warmpath/scheduler/prefix"
)

const (
	// defaultPrefillRate stands in until some candidate's rate has been learnt.
	defaultPrefillRate = 10_000
	// Above maxPrefillRate a measured rate is mostly network jitter. Rates within rateTolerance of the
	// mean count as the mean, so that noise doesn't tell equal engines apart.
	maxPrefillRate = 250_000
	rateTolerance  = 0.15
	// So does a rate learnt from prefills both smaller and quicker than these, which is mostly latency.
	tellingTokens  = 1024
	tellingSeconds = 0.05
	// An endpoint is crowded once it has crowdedShare times its share of recent new conversations.
	crowdedShare = 1.4
	// openingsWindow is the count of new conversations at which all counts are halved.
	openingsWindow = 64
	// peerShare is the part of an engine's load above which others are taken to be using it. One equal
	// peer sends half.
	peerShare = 0.2
)

// A candidate is one endpoint as a request saw it.
type candidate struct {
	match
	load            guards.Load
	scraped         *observation // nil when stale
	secondsPerToken float64
	learnt          bool // secondsPerToken is its own
	crowded         bool
}

// batch is the number of requests on the engine.
func (c *candidate) batch() int {
	if c.scraped != nil {
		return c.load.Requests() + c.scraped.foreign
	}
	return c.load.Requests()
}

// A survey is what the cost of one candidate needs to know about all of them.
type survey struct {
	secondsPerToken float64 // of the mean engine
	slowest         float64 // the most seconds per token of any
	meanBatch       float64
	busyNow         float64 // the fraction of candidates that are prefilling
	recomputeWeight float64 // the delay to others for each second of prefill work
	peers           float64 // from 0 to 1, how sure it is that other balancers share the endpoints

	warmest    int // the candidate with the best match
	bestTokens int
	opening    bool // no endpoint has served this conversation
	owned      bool // some have more of this conversation than others
	stranger   bool // it has a history that this balancer has not seen
	home       int  // the candidate that the session or the conversation hashes to
}

// read takes each candidate's load, and surveys them.
func (p *pick) read(now time.Duration) {
	var rates, learnt, batches, prefilling, busy, foreign, total, shared float64
	for i, e := range p.req.Candidates {
		c := &p.candidates[i]
		c.load, c.scraped = e.gauge.Load(), e.observed(now)
		rate := min(e.prefill.rate(now), maxPrefillRate)
		if c.learnt = rate > 0; c.learnt {
			c.secondsPerToken = 1 / rate
			rates += rate
			learnt++
		}
		if o := c.scraped; o != nil {
			foreign += o.meanForeign
			total += o.meanTotal
			if o.meanForeign > peerShare*o.meanTotal+0.01 {
				shared++
			}
		}
		batches += float64(c.batch())
		busy += math.Float64frombits(e.fleetBusy.Load())
		if c.load.PrefillTokens() > 0 || e.prefill.silentLeft(now) > 0 {
			prefilling++
		}
	}

	n := float64(len(p.candidates))
	p.survey = survey{secondsPerToken: 1.0 / defaultPrefillRate, meanBatch: batches / n, busyNow: prefilling / n, home: -1}
	if learnt > 0 {
		p.secondsPerToken = learnt / rates
	}
	for i := range p.candidates {
		c := &p.candidates[i]
		tokens, seconds := p.req.Candidates[i].prefill.busy.get()
		if !c.learnt || tokens < tellingTokens && seconds < tellingSeconds || math.Abs(c.secondsPerToken-p.secondsPerToken) < rateTolerance*p.secondsPerToken {
			c.secondsPerToken = p.secondsPerToken
		}
		p.slowest = max(p.slowest, c.secondsPerToken)
	}
	// Waiting in a queue at utilisation u goes as u/(1-u), so what added work costs goes as its square.
	// Affinity is thus worth little on an idle fleet, and a great deal on a busy one.
	utilisation := min(busy/n*(total+1)/(total+1-foreign), 0.99)
	waits := utilisation / (1 - utilisation)
	p.recomputeWeight = min(waits*waits/2, maxRecomputeWeight)
	switch {
	case p.settings.Balancers > 1:
		p.peers = 1
	case p.settings.Balancers == 0:
		// A peer loads every engine. Load on only some of them is a client that goes to them directly.
		p.peers = fraction(4*shared/n - 2)
	}
	p.surveyMatches()
}

func (p *pick) surveyMatches() {
	warmest, leastTokens := 0, p.promptTokens
	for i := range p.candidates {
		if p.candidates[i].tokens > p.candidates[warmest].tokens {
			warmest = i
		}
		leastTokens = min(leastTokens, p.candidates[i].tokens)
	}
	best := &p.candidates[warmest]
	if p.warmest, p.bestTokens = warmest, best.tokens; p.settings.Policy != PolicyPrefix || p.req.DecodeOnly {
		return
	}
	// A match longer than this balancer's own record came from KV events, and is a peer's conversation.
	recorded := p.req.Chain.Tokens(best.blocks, p.promptTokens)
	anchor := p.req.Chain.AnchorBlocks()
	unknown := best.blocks < max(anchor, 1)
	p.opening = best.tokens <= recorded+minSampleTokens &&
		(unknown || p.req.Candidates[warmest].text.Forks(p.req.Chain, best.blocks) >= sharedForks)
	p.owned = !p.opening && best.tokens > leastTokens
	p.stranger = unknown && anchor > 0 && p.req.Chain.Len() > anchor

	if p.opening && p.req.SessionKey == "" {
		limit := max(crowdedShare*(p.meanOpenings()+1/float64(len(p.candidates))), 2)
		for i, e := range p.req.Candidates {
			p.candidates[i].crowded = float64(e.openings.Load()+1) > limit
		}
	}
	if p.peers > 0 && p.req.SessionKey == "" {
		p.key = p.conversationKey()
	}
	// Skipping a crowded home would hide a new conversation from other balancers.
	p.findHome(p.peers < 0.5 || best.blocks == p.req.Chain.Len())
}

// conversationKey is the chain's anchor, moved past any prefix that many conversations share. Few-shot
// examples and agents' boilerplate give them all the same first user message, and so the same home.
func (p *pick) conversationKey() uint64 {
	chain, warmest := p.req.Chain, p.req.Candidates[p.warmest]
	for blocks := min(p.candidates[p.warmest].blocks, chain.Len()-1); blocks >= max(chain.AnchorBlocks(), 1); blocks-- {
		forks := warmest.text.Forks(chain, blocks)
		if forks == 0 && blocks != p.candidates[0].blocks && blocks != p.candidates[len(p.candidates)-1].blocks {
			continue // nothing suggests that prompts part here, so spare the other endpoints' indexes
		}
		for i, e := range p.req.Candidates {
			if i != p.warmest && p.candidates[i].blocks >= blocks {
				forks += e.text.Forks(chain, blocks)
			}
		}
		if forks > sharedForks {
			return chain.Hash(blocks)
		}
	}
	return chain.Anchor()
}

// findHome finds the first open candidate in the rendezvous order of the request's key.
func (p *pick) findHome(skipCrowded bool) {
	var highest uint64
	for i, e := range p.req.Candidates {
		c := &p.candidates[i]
		if rank := prefix.Mix(p.key, e.idHash); rank >= highest && !c.load.Closed() && (!skipCrowded || !c.crowded) {
			p.home, highest = i, rank
		}
	}
	if p.home >= 0 {
		p.candidates[p.home].crowded = false
	}
}

// meanOpenings starts the counts afresh when there is a newcomer, which would otherwise be flooded until
// it caught up.
func (p *pick) meanOpenings() float64 {
	var sum, open int32
	for _, e := range p.req.Candidates {
		n := e.openings.Load()
		if n < 0 {
			for _, e := range p.req.Candidates {
				e.openings.Store(0)
			}
			return 0
		}
		if !e.Closed() {
			sum += n
			open++
		}
	}
	return float64(sum) / float64(max(open, 1))
}

// remember updates the moving figures that later surveys read. A race may lose an update.
func (p *pick) remember(chosen *Endpoint) {
	busy := math.Float64frombits(chosen.fleetBusy.Load())
	chosen.fleetBusy.Store(math.Float64bits(busy + (p.busyNow-busy)/meanSamples))
	if p.opening && chosen.openings.Add(1) >= openingsWindow {
		for _, e := range p.req.Candidates {
			e.openings.Store(e.openings.Load() >> 1)
		}
	}
}
