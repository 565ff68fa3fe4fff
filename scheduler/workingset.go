package scheduler

import (
	"maps"
	"math"
	"sync/atomic"
	"time"

	"warmpath/guards/admission"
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
	// While the room is over ampleShare of the fleet's cache, one full engine is no reason to wait.
	ampleShare = 0.35
	// A prompt that adds under smallShare of a cache always fits. Losing it would cost less than the wait.
	smallShare = 0.01
	// minWorkingSetTokens is the least prompt that is followed or held. Smaller ones displace little.
	minWorkingSetTokens = 1024

	// Admission is on while new text comes back: from returnsOn of it, until under returnsOff. Agents
	// score 0.5 to 0.9, chat 0.13 and questions on documents 0.2. The score is an EWMA over returnSamples.
	returnsOn        = 0.4
	returnsOff       = 0.3
	returnSamples    = 1024
	minReturnSamples = 32
	// maxWorkloads bounds the models and pools that are followed. Further ones are never held.
	maxWorkloads = 1024
)

// A workload is the traffic of one model in one pool.
type workload struct {
	key admission.ShedKey

	// Written by tickets. A race may lose a sample.
	fresh, back atomic.Uint64 // float64 bits: EWMAs of what prefix.Returns reports
	samples     atomic.Int32
	returning   atomic.Bool

	// Written under the waiting room's mutex.
	waiting atomic.Int32
	missing atomic.Int64 // tokens of cache, while any request waits
	line    cacheLine
}

func (w *workload) answered(fresh, back int) {
	mean := func(bits *atomic.Uint64, sample int) float64 {
		v := math.Float64frombits(bits.Load())
		v += (float64(sample) - v) / returnSamples
		bits.Store(math.Float64bits(v))
		return v
	}
	meanFresh, meanBack := mean(&w.fresh, fresh), mean(&w.back, back)
	switch {
	case w.samples.Load() < minReturnSamples:
		w.samples.Add(1)
	case meanBack > returnsOn*meanFresh:
		w.returning.Store(true)
	case meanBack < returnsOff*meanFresh:
		w.returning.Store(false)
	}
}

// A workloadTable finds workloads without a lock: its map is replaced, never changed.
type workloadTable struct {
	known atomic.Pointer[map[admission.ShedKey]*workload]
}

func (t *workloadTable) all() map[admission.ShedKey]*workload {
	if known := t.known.Load(); known != nil {
		return *known
	}
	return nil
}

// find adds the workload if it is new. It returns nil if there are too many.
func (t *workloadTable) find(key admission.ShedKey) *workload {
	for {
		old := t.known.Load()
		known := t.all()
		if w := known[key]; w != nil || len(known) >= maxWorkloads {
			return w
		}
		next := map[admission.ShedKey]*workload{key: {key: key}}
		maps.Copy(next, known)
		t.known.CompareAndSwap(old, &next)
	}
}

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

// fits reports whether the prompt would displace nothing that is protected on c. An engine that
// protects nothing takes any prompt, and so does one whose cache size is only a guess.
func (p *pick) fits(c *candidate) bool {
	small := int(smallShare * float64(c.endpoint.text.Capacity()))
	return p.promptTokens-c.tokens <= max(c.cacheRoom, small) || c.cacheIdle || !c.endpoint.cache.sized()
}

// guardsWorkingSet reports whether admission is on for the request. With peers it is not, since this
// balancer sees neither all that is protected nor all that is cached.
func (p *pick) guardsWorkingSet() bool {
	w := p.workload
	return w != nil && (w.returning.Load() || w.waiting.Load() > 0) && p.peers < 0.5 && p.trial == nil
}

// keepWorkingSet rules out the candidates on which the request would push out live conversations. It
// reports whether the request should wait for room instead.
func (p *pick) keepWorkingSet(now time.Duration) (wait bool) {
	if p.granted != nil {
		p.preferOnly(func(c *candidate) bool { return c == p.granted })
		return false
	}
	if !p.guardsWorkingSet() {
		return false
	}
	everywhere, room, capacity := true, 0, 0
	for _, c := range p.usable {
		c.readRoom(now)
		everywhere = everywhere && p.fits(c)
		room, capacity = room+c.cacheRoom, capacity+c.endpoint.text.Capacity()
	}
	switch {
	case everywhere && p.workload.waiting.Load() == 0:
	case float64(room) > ampleShare*float64(capacity) && p.workload.waiting.Load() == 0:
		if !p.warm() {
			p.preferOnly(p.fits)
		}
	case p.warm() && !p.opening:
		// It may leave a long backlog, but only for room that no other request is waiting for.
		mayMove := p.workload.waiting.Load() == 0 &&
			p.warmest.backlog(now) > float64(p.bestTokens)*p.warmest.secondsPerToken
		p.preferOnly(func(c *candidate) bool { return c.tokens > p.bestTokens-minSampleTokens || mayMove && p.fits(c) })
	case p.warm() || everywhere && p.small() || p.maxCacheWait(now) <= now-p.arrived:
		p.preferOnly(p.fits)
	default:
		return true
	}
	return false
}

// small reports whether the prompt needs no room worth waiting in line for.
func (p *pick) small() bool {
	return float64(p.promptTokens-p.bestTokens) <= smallShare*float64(p.warmest.endpoint.text.Capacity())
}

// warm reports whether some candidate has half of the prompt.
func (p *pick) warm() bool { return 2*p.bestTokens >= p.promptTokens }

// preferOnly rules out the other candidates, provided that a wanted one is under its limit.
func (p *pick) preferOnly(wanted func(*candidate) bool) {
	for _, c := range p.usable {
		if wanted(c) && c.endpoint.gauge.Admits(c.load) {
			for _, c := range p.usable {
				c.ruledOut = !wanted(c)
			}
			return
		}
	}
}

// maxCacheWait is how long after its arrival the request may still be waiting for room in a cache.
func (p *pick) maxCacheWait(now time.Duration) time.Duration {
	if p.req.Priority >= admission.High || p.req.NoWait || p.req.NoCacheWait || p.settings.QueueSize == 0 {
		return 0
	}
	limit := p.settings.MaxCacheWait
	if shown := p.patience.Shown(now); shown > 0 {
		// Its prefill must end in that time too, perhaps behind another like it.
		limit = min(limit, shown*3/4-duration(2*float64(p.promptTokens)*p.secondsPerToken))
	}
	if shedding := p.maxWait(now); shedding > 0 {
		limit = min(limit, shedding)
	}
	return limit
}

// findRoom chooses the candidate for the first request in line, or nil if it is to go on waiting.
// All that wait have waitingTokens between them.
func (p *pick) findRoom(now time.Duration, waitingTokens int) *candidate {
	var best *candidate
	lowest, room, fitsAnywhere := math.Inf(1), 0, false
	for _, c := range p.usable {
		room += max(c.cacheRoom, 0)
		if !p.fits(c) || p.ramping(c.endpoint) {
			continue
		}
		fitsAnywhere = true
		// Behind a backlog it would gain nothing by leaving the line, and better room may yet open.
		backlog := c.backlog(now) + float64(c.endpoint.promised.Load())*c.secondsPerToken
		if backlog > minHoldTokens*c.secondsPerToken {
			continue
		}
		var cost Cost
		p.price(&cost, c, now, false)
		if cost.Total() < lowest {
			best, lowest = c, cost.Total()
		}
	}
	if !fitsAnywhere && room >= waitingTokens {
		return p.roomiest() // the fleet has the room, though in pieces
	}
	return best
}

func (p *pick) roomiest() *candidate {
	var best *candidate
	for _, c := range p.usable {
		if !p.ramping(c.endpoint) && (best == nil || c.cacheRoom+c.tokens > best.cacheRoom+best.tokens) {
			best = c
		}
	}
	return best
}
