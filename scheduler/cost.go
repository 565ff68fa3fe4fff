package scheduler

import (
	"slices"
	"time"

	"warmpath/guards"
	"warmpath/scheduler/prefix"
)

// The constants of the cost. docs/scheduling.md gives the reason for each.
var (
	// defaultPrefillRate stands in until some candidate's rate has been learnt.
	defaultPrefillRate = 10_000.0
	// recomputeWeight prices prefill work at this many times its duration, beyond the request's own
	// wait for it: the work also delays those behind it, and evicts what others would have reused.
	recomputeWeight = 7.0
	// Each request on an engine costs a newcomer batchTokens in slower decoding, and is itself stalled
	// by the newcomer's prefill, which is priced at stallWeight of its duration.
	batchTokens = 100.0
	stallWeight = 0.0
	// Above kvPressureFrom of its KV memory an engine nears preemption, which costs up to a second
	// prefill of the prompt plus kvPressureTokens.
	kvPressureFrom   = 0.8
	kvPressureTokens = 20_000.0
	// adapterTokens is the time to load a LoRA adapter.
	adapterTokens = 2500.0

	// The pull of the endpoint that holds a conversation, of the one that its hash names, and of the
	// one that its session names.
	ownerTokens   = 5000.0
	homeTokens    = 500.0
	sessionTokens = 300_000.0
	// returnChance is the share of a prompt that a later turn is expected to reuse through another
	// balancer, which will look for it at the conversation's home.
	returnChance = 0.5

	// An endpoint is crowded once it has crowdedShare times its share of recent new conversations.
	crowdedShare  = 1.4
	crowdedTokens = 1000.0
)

const (
	// openingsWindow is the count of new conversations at which all counts are halved.
	openingsWindow = 64
	// rampSeconds keeps a request off an endpoint in slow start, unless nothing else has room.
	rampSeconds = 1e6
)

// Cost is the price of one placement, in seconds. The lowest sum wins.
type Cost struct {
	Prefill   float64 `json:"prefill"`   // computing the uncached tokens
	Recompute float64 `json:"recompute"` // what that work costs other requests
	Queue     float64 `json:"queue"`     // the prefill backlog ahead
	Decode    float64 `json:"decode"`    // sharing a batch
	Memory    float64 `json:"memory"`    // KV pressure
	Adapter   float64 `json:"adapter"`   // loading the LoRA adapter
	Balance   float64 `json:"balance"`   // crowding and slow start
	Affinity  float64 `json:"affinity"`  // negative: the pull of a conversation, its home or its session
}

// Total is the sum of the parts.
func (c *Cost) Total() float64 {
	return c.Prefill + c.Recompute + c.Queue + c.Decode + c.Memory + c.Adapter + c.Balance + c.Affinity
}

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
	bestTokens      int
	owned           bool    // some endpoints have more of the prompt than others, and it is this conversation's
	opening         bool    // no endpoint has served this conversation
	home            int     // the candidate that the session or the conversation hashes to
	peers           float64 // from 0 to 1, how sure it is that other balancers share the endpoints
}

// read takes each candidate's load, and surveys them.
func (p *pick) read(now time.Duration) {
	var rates, foreign, total float64
	learnt, warmest, leastTokens := 0, 0, p.promptTokens
	for i, e := range p.req.Candidates {
		c := &p.candidates[i]
		c.load, c.scraped = e.gauge.Load(), e.observed(now)
		rate := e.prefill.rate(now)
		if c.learnt = rate > 0; c.learnt {
			c.secondsPerToken = 1 / rate
			rates += rate
			learnt++
		}
		if c.scraped != nil {
			foreign += c.scraped.meanForeign
			total += c.scraped.meanTotal
		}
		if c.tokens > p.candidates[warmest].tokens {
			warmest = i
		}
		leastTokens = min(leastTokens, c.tokens)
	}

	best := &p.candidates[warmest]
	p.survey = survey{secondsPerToken: 1 / defaultPrefillRate, bestTokens: best.tokens, home: -1}
	if learnt > 0 {
		p.secondsPerToken = float64(learnt) / rates
	}
	switch {
	case p.settings.Balancers > 1:
		p.peers = 1
	case p.settings.Balancers == 0:
		// One equal peer sends half of the load. Much less than that is noise or a stray client.
		p.peers = fraction(5*foreign/(total+1) - 0.75)
	}
	if p.settings.Policy != PolicyPrefix || p.req.DecodeOnly {
		return
	}
	// A match longer than this balancer's own record came from KV events, and is a peer's conversation.
	known := p.req.Chain.Tokens(best.blocks, p.promptTokens)
	p.opening = best.tokens <= known+minSampleTokens && (best.blocks < max(p.req.Chain.AnchorBlocks(), 1) ||
		p.req.Candidates[warmest].text.Forks(p.req.Chain, best.blocks) >= sharedForks)
	p.owned = !p.opening && best.tokens > leastTokens
	p.findHome()
}

// findHome marks the crowded candidates, and finds the first of the others in rendezvous order.
func (p *pick) findHome() {
	limit := float64(2 * openingsWindow)
	if p.opening && p.req.SessionKey == "" {
		mean := p.meanOpenings()
		// A balancer that skips a conversation's home hides it from its peers.
		limit = max(crowdedShare*(mean+1/float64(len(p.candidates))), 2) + p.peers*openingsWindow
	}
	var highest uint64
	for i, e := range p.req.Candidates {
		c := &p.candidates[i]
		c.crowded = float64(e.openings.Load()+1) > limit
		if rank := prefix.Mix(p.key, e.idHash); !c.crowded && !c.load.Closed() && rank >= highest {
			p.home, highest = i, rank
		}
	}
}

// meanOpenings also starts newcomers at the mean, so that they are not flooded until they catch up.
func (p *pick) meanOpenings() float64 {
	var sum, counted int32
	for _, e := range p.req.Candidates {
		if n := e.openings.Load(); n >= 0 && !e.Closed() {
			sum += n
			counted++
		}
	}
	mean := float64(sum) / float64(max(counted, 1))
	if int(counted) < len(p.candidates) {
		for _, e := range p.req.Candidates {
			e.openings.CompareAndSwap(-1, int32(mean))
		}
	}
	return mean
}

func (p *pick) countOpening(chosen *Endpoint) {
	if chosen.openings.Add(1) >= openingsWindow {
		for _, e := range p.req.Candidates {
			e.openings.Store(e.openings.Load() >> 1)
		}
	}
}

// price fills in the cost of candidate i, on which plannedSeconds of prefill are booked for requests
// that wait ahead of this one.
func (p *pick) price(cost *Cost, i int, now time.Duration, plannedSeconds float64) {
	e, c := p.req.Candidates[i], &p.candidates[i]
	if !c.learnt {
		c.secondsPerToken = p.secondsPerToken
	}
	unit := p.secondsPerToken
	*cost = Cost{Decode: batchTokens * unit * float64(c.batch())}
	if p.ramping(e) {
		cost.Balance = rampSeconds
	}
	if c.scraped != nil && c.scraped.KVUsage > kvPressureFrom {
		pressure := (c.scraped.KVUsage - kvPressureFrom) / (1 - kvPressureFrom)
		cost.Memory = pressure * pressure * (kvPressureTokens + float64(p.promptTokens)) * unit
	}
	if p.req.Adapter != "" && (c.scraped == nil || !slices.Contains(c.scraped.ActiveAdapters, p.req.Adapter)) {
		cost.Adapter = adapterTokens * unit
	}
	if p.req.DecodeOnly {
		return
	}

	uncached := float64(p.promptTokens - c.tokens)
	cost.Prefill = uncached * c.secondsPerToken
	cost.Recompute = recomputeWeight * uncached * p.secondsPerToken
	cost.Queue = c.backlog(e, now) + plannedSeconds
	cost.Decode += stallWeight * float64(c.batch()) * cost.Prefill

	if c.crowded {
		// Copying a popular prefix to another engine is paid back by the conversations that follow.
		cost.Balance += crowdedTokens*unit + float64(c.tokens)*(c.secondsPerToken+recomputeWeight*p.secondsPerToken)
	}
	if p.owned && c.tokens == p.bestTokens {
		cost.Affinity -= ownerTokens * unit
	}
	if i == p.home {
		cost.Affinity -= homeTokens * unit
		if p.req.SessionKey != "" {
			cost.Affinity -= sessionTokens * unit
		} else if e.tokens.Coverage() == prefix.CoverageNone || len(p.req.TokenIDs) == 0 {
			unseen := float64(p.promptTokens-p.bestTokens) * p.secondsPerToken
			cost.Affinity -= p.peers * (ownerTokens*unit + returnChance*(1+recomputeWeight)*unseen)
		}
	}
}

// ramping reports whether slow start keeps this request off e. Every turn of a conversation draws the
// same lot, so one that was let in stays as the weight rises.
func (p *pick) ramping(e *Endpoint) bool {
	weight := e.Weight()
	return weight < 1 && float64(prefix.Mix(e.idHash, p.key)>>11)/(1<<53) >= weight
}

// backlog is the time until the engine has prefilled what it has been sent.
func (c *candidate) backlog(e *Endpoint, now time.Duration) float64 {
	queued := c.load.PrefillTokens()
	left := e.prefill.streamedLeft(now, queued, c.secondsPerToken)
	if left < 0 {
		// Work that is late by some time is expected to take as long again.
		left = min(-left, float64(queued)*c.secondsPerToken)
	}
	left += e.prefill.silentLeft(now)
	if o := c.scraped; o != nil && o.foreignWaiting > 0 {
		each, _ := e.prefill.busy.get()
		if o.WaitingTokens > 0 {
			each = float64(o.WaitingTokens) / float64(o.Waiting)
		}
		left += float64(o.foreignWaiting) * max(each, minSampleTokens) * c.secondsPerToken
	}
	return left
}
