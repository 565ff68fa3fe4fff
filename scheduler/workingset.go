package scheduler

import (
	"math"
	"time"

	"warmpath/guards/admission"
	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

// Working-set admission keeps live conversations in the engines' caches when they don't all fit. LRU
// would evict each just before its next turn. Instead a prompt that is cached nowhere waits for room
// (cachewait.go), and the others keep their hits. This file decides who waits, and where there is room.
const (
	// A prompt is protected while it runs, and afterwards for as long as the engine takes to prefill
	// protectShare of its cache. One-off prompts alone can therefore never fill the room.
	protectShare = 0.6
	maxProtect   = 2 * prefix.ReturnWindow
	// usableShare of a cache may be protected. The rest is for the conversations to grow into.
	usableShare = 0.9
	// A prompt that adds under smallShare of a cache always fits. Losing it would cost less than the wait.
	smallShare = 0.01
	// minWorkingSetTokens is the least prompt that is followed or held. Smaller ones displace little.
	minWorkingSetTokens = 1024
)

// protectFor is how long after its answer a prompt is protected on the candidate.
func (c *candidate) protectFor() time.Duration {
	return min(duration(protectShare*float64(c.endpoint.text.Capacity())*c.secondsPerToken), maxProtect)
}

// readRoom finds how many more tokens the candidate's cache can protect. It may be negative.
func (c *candidate) readRoom(now time.Duration) {
	e := c.endpoint
	taken := e.text.InUse(now-c.protectFor()) + int(e.promised.Load())
	c.cacheRoom, c.cacheIdle = int(usableShare*float64(e.text.Capacity()))-taken, taken == 0
}

// A cacheGate takes one request through working-set admission.
type cacheGate struct {
	fleet     *survey
	workload  *workload     // nil if admission has no say
	granted   *candidate    // where the request has been promised room
	waited    time.Duration // for that
	needsRoom bool          // when it was last priced
	passed    bool          // it has waited for room already, or may wait no more
}

// fits reports whether the prompt would displace nothing that is protected on c. An engine that
// protects nothing takes any prompt, and so does one whose cache size is only a guess.
func (g *cacheGate) fits(c *candidate) bool {
	small := int(smallShare * float64(c.endpoint.text.Capacity()))
	return g.fleet.PromptTokens-c.tokens <= max(c.cacheRoom, small) || c.cacheIdle || !c.endpoint.cache.Sized()
}

// on reports whether admission is on for the request. With peers it is not, since this balancer sees
// neither all that is protected nor all that is cached.
func (g *cacheGate) on() bool {
	w := g.workload
	return w != nil && (w.returning.Load() || w.waiting.Load() > 0) && !g.fleet.withPeers() && g.fleet.trial == nil
}

// narrow notes what the request would push out of each cache, which is priced. While the caches thrash it
// also keeps a follow-up with its conversation, and reports whether any other request should wait for room.
func (g *cacheGate) narrow(now time.Duration) (wait bool) {
	if g.granted != nil {
		g.preferOnly(func(c *candidate) bool { return c == g.granted })
		return false
	}
	if !g.on() {
		return false
	}
	s, nobodyWaits := g.fleet, g.workload.waiting.Load() == 0
	everywhere := true
	for _, c := range s.usable {
		c.readRoom(now)
		if !g.fits(c) {
			everywhere, c.evictedTokens = false, s.PromptTokens-c.tokens-max(c.cacheRoom, 0)
		}
	}
	switch {
	case nobodyWaits && (everywhere || !g.workload.gains()):
	case g.warm() && !s.conversation.opening:
		// It may leave a long backlog, but only for room that no other request is waiting for.
		mayMove := nobodyWaits && s.warmest.backlog(now) > float64(s.BestTokens)*s.warmest.secondsPerToken
		g.preferOnly(func(c *candidate) bool { return c.tokens > s.BestTokens-estimate.MinTokens || mayMove && g.fits(c) })
	default:
		return !g.warm() && (!everywhere || !g.small()) && now-s.job.arrived < g.maxWait(now)
	}
	return false
}

// small reports whether the prompt needs no room worth waiting in line for.
func (g *cacheGate) small() bool {
	return float64(g.fleet.uncached()) <= smallShare*float64(g.fleet.warmest.endpoint.text.Capacity())
}

// warm reports whether some candidate has half of the prompt.
func (g *cacheGate) warm() bool { return g.fleet.BestTokens >= g.fleet.uncached() }

// preferOnly rules out the other candidates, provided that a wanted one is under its limit.
func (g *cacheGate) preferOnly(wanted func(*candidate) bool) {
	for _, c := range g.fleet.usable {
		if wanted(c) && g.fleet.job.roomOn(c.endpoint, c.load) > 0 {
			for _, c := range g.fleet.usable {
				c.ruledOut = !wanted(c)
			}
			return
		}
	}
}

// maxWait is how long after its arrival the request may still be waiting for room in a cache.
func (g *cacheGate) maxWait(now time.Duration) time.Duration {
	j := g.fleet.job
	if j.req.Priority >= admission.High || j.req.NoWait || j.req.NoCacheWait || j.settings.QueueSize == 0 {
		return 0
	}
	limit := j.settings.MaxCacheWait
	if shown := j.patience.Shown(now); shown > 0 {
		// Its prefill must end in that time too, perhaps behind another like it.
		limit = min(limit, shown*3/4-duration(2*float64(j.promptTokens)*g.fleet.SecondsPerToken))
	}
	if shedding := j.maxWait(now); shedding > 0 {
		limit = min(limit, shedding)
	}
	return limit
}

// findRoom chooses the candidate for the first request in line, or nil if it is to go on waiting.
// All that wait have waitingTokens between them.
func (g *cacheGate) findRoom(now time.Duration, waitingTokens int) *candidate {
	var best *candidate
	lowest, room, fitsAnywhere := math.Inf(1), 0, false
	for _, c := range g.fleet.usable {
		room += max(c.cacheRoom, 0)
		if !g.fits(c) || g.fleet.job.ramping(c.endpoint) {
			continue
		}
		fitsAnywhere = true
		// Behind a backlog it would gain nothing by leaving the line, and better room may yet open.
		backlog := c.backlog(now) + float64(c.endpoint.promised.Load())*c.secondsPerToken
		if backlog > estimate.StepTokens*c.secondsPerToken {
			continue
		}
		if price := g.fleet.price(c, now, false); price.Total() < lowest {
			best, lowest = c, price.Total()
		}
	}
	if !fitsAnywhere && room >= waitingTokens {
		return g.roomiest() // the fleet has the room, though in pieces
	}
	return best
}

func (g *cacheGate) roomiest() *candidate {
	var best *candidate
	for _, c := range g.fleet.usable {
		if !g.fleet.job.ramping(c.endpoint) && (best == nil || c.cacheRoom+c.tokens > best.cacheRoom+best.tokens) {
			best = c
		}
	}
	return best
}
