package scheduler

import (
	"math"
	"slices"
	"time"

	"warmpath/guards/health"
	"warmpath/scheduler/cost"
	"warmpath/scheduler/estimate"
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
	// peerShare is the part of an engine's load above which others are taken to be using it. One equal
	// peer sends half.
	peerShare = 0.2
)

// A survey is a request's reading of its candidates.
type survey struct {
	job        *job
	firstTurns *firstTurns
	tokenChain prefix.TokenChain // empty until an endpoint with KV events needs it
	all        []candidate       // parallel to Request.Candidates
	usable     []*candidate      // those that health allows; nothing else is read or priced
	trial      *candidate        // the usable one whose trial this request should be, if any

	// Set by read.
	cost.Request
	busyNow      float64       // the fraction of candidates that are prefilling
	failures     bool          // some candidate has failed recently
	stay         time.Duration // how long a successful request lasts; read only if there are failures
	warmest      *candidate    // the candidate with the best match
	conversation conversation
}

// reset lists the candidates of a new job.
func (s *survey) reset() {
	endpoints := s.job.req.Candidates
	s.tokenChain.Set(nil, "", "")
	s.all = slices.Grow(s.all[:0], len(endpoints))[:len(endpoints)]
	clear(s.all)
	for i, e := range endpoints {
		s.all[i].endpoint, s.all[i].index = e, i
	}
}

// take brings the whole survey up to date, and reports whether any candidate is usable. When planned,
// it counts the prefill that waiters ahead have booked.
func (s *survey) take(now time.Duration, planned bool) bool {
	found := s.findUsable()
	s.read(now, planned)
	return found
}

// read is take for the candidates that have been found usable.
func (s *survey) read(now time.Duration, planned bool) {
	j := s.job
	s.Request = cost.Request{
		PromptTokens: j.promptTokens, Prefills: j.prefills(), Session: j.req.SessionKey != "", SecondsPerToken: 1.0 / defaultPrefillRate,
	}
	s.conversation = conversation{}
	if len(s.usable) == 0 {
		return
	}
	s.matchAll(s.usable, now)
	s.readLoads(now)
	s.readRates(now)
	s.stay = defaultStay
	if s.failures {
		s.priceFailures(now, planned)
	}
	s.warmest = s.usable[0]
	leastTokens := j.promptTokens
	for _, c := range s.usable {
		if c.tokens > s.warmest.tokens {
			s.warmest = c
		}
		leastTokens = min(leastTokens, c.tokens)
	}
	s.BestTokens = s.warmest.tokens
	if j.byPrefix() {
		s.conversation = findConversation(s)
		s.FollowUp = !s.conversation.opening && s.BestTokens > leastTokens
	}
}

// findUsable reads the candidates' health, and reports whether any is usable. Those are the ready
// ones or else the last resorts, and one that is due for a trial which this request can be.
func (s *survey) findUsable() bool {
	s.usable, s.trial = s.usable[:0], nil
	for i := range s.all {
		c := &s.all[i]
		c.status = c.endpoint.health.Status()
		c.usable = c.status == health.Ready
		if c.usable {
			s.usable = append(s.usable, c)
		}
	}
	if len(s.usable) == len(s.all) {
		return len(s.usable) > 0
	}
	req := &s.job.req
	useLastResorts := len(s.usable) == 0 && !req.ReadyOnly
	for i := range s.all {
		c := &s.all[i]
		if c.status == health.TrialDue && req.MayTrial && s.trial == nil && s.job.fitsOn(c.endpoint) && s.job.poolRoom() > 0 {
			s.trial = c
		}
		if c == s.trial || useLastResorts && c.status.LastResort() {
			c.usable = true
			s.usable = append(s.usable, c)
		}
	}
	return len(s.usable) > 0
}

// readLoads takes each usable candidate's load, and finds how busy the fleet is and whether it is shared.
func (s *survey) readLoads(now time.Duration) {
	var batches, prefilling, busy, foreign, total, shared float64
	s.failures = false
	for _, c := range s.usable {
		e := c.endpoint
		c.readLoad(now)
		c.crowded, c.ruledOut, c.evictedTokens = false, false, 0
		if f := e.failed.Load(); f != nil || c.failed != nil {
			c.failed, c.penalty, s.failures = f, penalty{}, true
		}
		if o := c.scraped; o != nil {
			foreign += o.meanForeign
			total += o.meanTotal
			if o.meanForeign > peerShare*o.meanTotal+0.01 {
				shared++
			}
		}
		batches += float64(c.batch())
		busy += e.fleetBusy.Value()
		if c.load.PrefillTokens() > 0 || e.prefill.UnstreamedLeft(now) > 0 {
			prefilling++
		}
	}
	n, settings := float64(len(s.usable)), s.job.settings
	s.MeanBatch, s.busyNow = batches/n, prefilling/n
	s.RecomputeWeight = settings.Cost.RecomputeWeight(busy / n * (total + 1) / (total + 1 - foreign))
	switch {
	case s.job.balancers() > 1:
		s.Peers = 1
	case s.job.balancers() == 0:
		// A peer loads every engine. Load on only some of them is a client that goes to them directly.
		s.Peers = fraction(4*shared/n - 2)
	}
}

// readRates gives each usable candidate its own prefill rate if that is telling, and otherwise the mean.
func (s *survey) readRates(now time.Duration) {
	var rates, learnt float64
	for _, c := range s.usable {
		rate := min(c.endpoint.prefill.Rate(now), maxPrefillRate)
		c.learnt = rate > 0
		if c.learnt {
			c.secondsPerToken = 1 / rate
			rates += rate
			learnt++
		}
	}
	if learnt > 0 {
		s.SecondsPerToken = learnt / rates
	}
	mean := s.SecondsPerToken
	for _, c := range s.usable {
		tokens, seconds := c.endpoint.prefill.Typical()
		if !c.learnt || tokens < tellingTokens && seconds < tellingSeconds || math.Abs(c.secondsPerToken-mean) < rateTolerance*mean {
			c.secondsPerToken = mean
		}
		s.Slowest = max(s.Slowest, c.secondsPerToken)
	}
}

// withPeers reports whether other balancers probably share the engines.
func (s *survey) withPeers() bool { return s.Peers >= 0.5 }

// uncached is the part of the prompt that no candidate has.
func (s *survey) uncached() int { return s.PromptTokens - s.BestTokens }

// price is the cost of a candidate. When planned, it counts the prefill that waiters ahead have booked.
func (s *survey) price(c *candidate, now time.Duration, planned bool) cost.Cost {
	j, e, slotWait := s.job, c.endpoint, c.slotWait()
	priced := cost.Endpoint{
		CachedTokens: c.tokens, SecondsPerToken: c.secondsPerToken, Batch: c.pricedBatch(), EvictedTokens: c.evictedTokens,
		QueueSeconds: max(c.queueSeconds(now, planned), slotWait) + c.penalty.seconds,
		SlowStart:    j.ramping(e), LacksSlot: slotWait > 0, Crowded: c.crowded, Home: c == s.conversation.home,
	}
	if ties := float64(c.penalty.ties); ties > 0 {
		priced.RecentFailure = ties / (ties + 1)
	}
	if c.scraped != nil {
		priced.KVUsage = c.scraped.KVUsage
	}
	priced.LacksAdapter = j.req.Adapter != "" && (c.scraped == nil || !slices.Contains(c.scraped.ActiveAdapters, j.req.Adapter))
	priced.SharedPrefix = c.crowded && c.atSharedPrefix(j.req.Chain)
	priced.SeesPeers = priced.Home && j.req.knownIDs() > 0 && e.tokens.Coverage() == prefix.CoverageComplete
	return j.settings.Cost.Price(&s.Request, &priced)
}

// anyHasRoom reports whether some usable candidate is under its limit.
func (s *survey) anyHasRoom() bool {
	return slices.ContainsFunc(s.usable, func(c *candidate) bool { return s.job.fitsOn(c.endpoint) })
}

// prefersFullCache reports whether an endpoint that is at its limit has much more of the prompt than c.
func (s *survey) prefersFullCache(c *candidate) bool {
	return s.BestTokens-c.tokens >= estimate.StepTokens && !s.job.fitsOn(s.warmest.endpoint)
}
