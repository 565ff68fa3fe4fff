package scheduler

import (
	"math"
	"time"

	"warmpath/guards"
	"warmpath/guards/health"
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
	endpoint *Endpoint
	index    int // in Request.Candidates
	match
	load            guards.Load
	scraped         *observation // nil when stale
	failed          *failedLoad  // nil without recent failures
	penalty         penalty
	secondsPerToken float64
	hashOrder       uint64 // its place in the rendezvous order, highest first
	status          health.Status
	usable          bool
	learnt          bool // secondsPerToken is its own
	crowded         bool

	// Set by working-set admission.
	cacheRoom int  // tokens
	cacheIdle bool // nothing is protected
	ruledOut  bool
}

func (c *candidate) readLoad(now time.Duration) {
	c.load, c.scraped = c.endpoint.gauge.Load(), c.endpoint.observed(now)
}

// pricedBatch is batch with the attempts that have failed.
func (c *candidate) pricedBatch() float64 { return float64(c.batch()) + c.penalty.requests }

// batch is the number of requests on the engine.
func (c *candidate) batch() int {
	if c.scraped != nil {
		return c.load.Requests() + c.scraped.foreign
	}
	return c.load.Requests()
}

// A survey is what the cost of one candidate needs to know about all the usable ones.
type survey struct {
	secondsPerToken float64 // of the mean engine
	slowest         float64 // the most seconds per token of any
	meanBatch       float64
	busyNow         float64 // the fraction of candidates that are prefilling
	recomputeWeight float64 // the delay to others for each second of prefill work
	peers           float64 // from 0 to 1, how sure it is that other balancers share the endpoints

	failures bool          // some candidate has failed recently
	stay     time.Duration // how long a successful request lasts; read only if there are failures

	warmest    *candidate // the candidate with the best match
	bestTokens int
	opening    bool       // no endpoint has served this conversation
	owned      bool       // some have more of this conversation than others
	stranger   bool       // it has a history that this balancer has not seen
	home       *candidate // the candidate that the session or the conversation hashes to
}

// read takes each usable candidate's load, and surveys them.
func (p *pick) read(now time.Duration, planned bool) {
	var rates, learnt, batches, prefilling, busy, foreign, total, shared float64
	failures := false
	for _, c := range p.usable {
		e := c.endpoint
		c.readLoad(now)
		c.crowded, c.ruledOut = false, false
		if f := e.failed.Load(); f != nil || c.failed != nil {
			c.failed, c.penalty, failures = f, penalty{}, true
		}
		rate := min(e.prefill.rate(now), maxPrefillRate)
		c.learnt = rate > 0
		if c.learnt {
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

	n := float64(len(p.usable))
	p.survey = survey{secondsPerToken: 1.0 / defaultPrefillRate, meanBatch: batches / n, busyNow: prefilling / n, failures: failures, stay: defaultStay}
	if learnt > 0 {
		p.secondsPerToken = learnt / rates
	}
	for _, c := range p.usable {
		tokens, seconds := c.endpoint.prefill.busy.get()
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
	case p.balancers() > 1:
		p.peers = 1
	case p.balancers() == 0:
		// A peer loads every engine. Load on only some of them is a client that goes to them directly.
		p.peers = fraction(4*shared/n - 2)
	}
	if failures {
		p.surveyFailures(now, planned)
	}
	p.surveyMatches()
}

func (p *pick) surveyMatches() {
	best, leastTokens := p.usable[0], p.promptTokens
	for _, c := range p.usable {
		if c.tokens > best.tokens {
			best = c
		}
		leastTokens = min(leastTokens, c.tokens)
	}
	p.warmest, p.bestTokens = best, best.tokens
	if !p.byPrefix() {
		return
	}
	// A match longer than this balancer's own record came from KV events, and is a peer's conversation.
	recorded := p.req.Chain.Tokens(best.blocks, p.promptTokens)
	anchor := p.req.Chain.AnchorBlocks()
	unknown := best.blocks < max(anchor, 1)
	p.opening = best.tokens <= recorded+minSampleTokens &&
		(unknown || best.endpoint.text.Forks(p.req.Chain, best.blocks) >= sharedForks || p.sharedElsewhere(best))
	earlier := p.findEarlierTurn(best.blocks)
	p.opening = p.opening && earlier == nil
	p.owned = !p.opening && best.tokens > leastTokens
	p.stranger = unknown && anchor > 0 && p.req.Chain.Len() > anchor

	if p.opening && p.req.SessionKey == "" {
		limit := max(crowdedShare*(p.meanOpenings()+1/float64(len(p.usable))), 2)
		for _, c := range p.usable {
			c.crowded = float64(c.endpoint.openings.Load()+1) > limit
		}
	}
	if p.peers > 0 && p.req.SessionKey == "" {
		p.key = p.conversationKey()
	}
	// Skipping a crowded home would hide a new conversation from other balancers.
	p.findHome(p.peers < 0.5 || best.blocks == p.req.Chain.Len())
	if earlier != nil && p.peers < 0.5 {
		p.home = earlier
	}
}

// conversationKey is the chain's anchor, moved past any prefix that many conversations share. Few-shot
// examples and agents' boilerplate give them all the same first user message, and so the same home.
func (p *pick) conversationKey() uint64 {
	if p.req.Conversation != 0 && !p.req.SharedName {
		// With peers a home pulls hard, so an agent's sub-agents, which share its name, get their own.
		return prefix.Mix(p.req.Conversation, p.req.Chain.Anchor())
	}
	chain, first, last := p.req.Chain, p.usable[0], p.usable[len(p.usable)-1]
	for blocks := min(p.warmest.blocks, chain.Len()-1); blocks >= max(chain.AnchorBlocks(), 1); blocks-- {
		forks := p.warmest.endpoint.text.Forks(chain, blocks)
		if forks == 0 && blocks != first.blocks && blocks != last.blocks {
			continue // nothing suggests that prompts part here, so spare the other endpoints' indexes
		}
		for _, c := range p.usable {
			if c != p.warmest && c.blocks >= blocks {
				forks += c.endpoint.text.Forks(chain, blocks)
			}
		}
		if forks > sharedForks {
			return chain.Hash(blocks)
		}
	}
	return chain.Anchor()
}

// findHome finds the first usable candidate in the rendezvous order of the request's key.
func (p *pick) findHome(skipCrowded bool) {
	var home *candidate
	var highest uint64
	for _, c := range p.usable {
		c.hashOrder = prefix.Mix(p.key, c.endpoint.idHash)
		if c.hashOrder >= highest && (!skipCrowded || !c.crowded) {
			home, highest = c, c.hashOrder
		}
	}
	if home != nil {
		p.home, home.crowded = home, false
	}
}

// meanOpenings starts the counts afresh when there is a newcomer, which would otherwise be flooded until
// it caught up. A candidate that has just failed counts as the most used, or its low count would make
// the others look crowded.
func (p *pick) meanOpenings() float64 {
	var sum, most, failing int32
	for _, c := range p.usable {
		n := c.endpoint.openings.Load()
		switch {
		case n < 0:
			for _, c := range p.usable {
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
	return float64(sum+failing*most) / float64(len(p.usable))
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
