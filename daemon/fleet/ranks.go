package fleet

import (
	"cmp"
	"slices"

	"warmpath/daemon/fleet/probe"
	"warmpath/l7/router"
	"warmpath/l7/upstream"
	"warmpath/scheduler"
)

// whole is the number of the one rank of an engine that isn't split.
const whole = -1

// rank is one endpoint: a data-parallel rank, with a cache and a queue of its own, or a whole
// engine. Its fields are guarded by Fleet.mu.
type rank struct {
	engine *engine
	// number is as the engine's metrics have it, and first is the number that requests call 0.
	number, first int
	target        *router.Target
	connections   *upstream.Pool
	events        subscription
	// published is zero until routing has been told of the rank.
	published publication
	// touched is set while Fleet.touched has the rank, and dropped once it has left its engine.
	touched, dropped bool
}

// firstRank is the number that requests call 0. It is above 0 on all but the first node of vLLM's
// hybrid and external data-parallel modes.
func (e *engine) firstRank() int {
	if e.scrape == nil || len(e.scrape.Ranks) == 0 || !e.kind().Dialect().RanksByPosition {
		return 0
	}
	return e.scrape.Ranks[0].Number
}

// rankNumbers lists the ranks that the engine should have.
func (e *engine) rankNumbers() []int {
	var numbers []int
	for n := range e.spec.Ranks {
		numbers = append(numbers, e.firstRank()+n)
	}
	if e.spec.Ranks == 0 && e.scrape != nil {
		for _, r := range e.scrape.Ranks {
			numbers = append(numbers, r.Number)
		}
	}
	if len(numbers) < 2 {
		return []int{whole}
	}
	return numbers
}

// arrangeRanks makes the ranks follow the engine and its settings. The caller holds mu, and flushes.
func (e *engine) arrangeRanks() {
	numbers, first := e.rankNumbers(), e.firstRank()
	same := func(r *rank, n int) bool { return r.number == n && (n == whole || r.first == first) }
	if !slices.EqualFunc(e.ranks, numbers, same) {
		before := e.ranks
		e.ranks = nil
		for _, n := range numbers {
			if i := slices.IndexFunc(before, func(r *rank) bool { return same(r, n) }); i >= 0 {
				e.ranks = append(e.ranks, before[i])
				before = slices.Delete(before, i, i+1)
			} else {
				e.ranks = append(e.ranks, e.newRank(n))
			}
		}
		e.fleet.drop(before)
	}
	for _, r := range e.ranks {
		e.tune(r)
	}
}

func (e *engine) newRank(number int) *rank {
	connections := upstream.NewPool(e.address)
	opts := router.TargetOptions{URL: e.address.String(), FirstRank: e.firstRank(), Connections: connections}
	if number != whole {
		opts.Rank = &number
	}
	r := &rank{engine: e, number: number, first: opts.FirstRank, target: router.NewTarget(opts), connections: connections}
	if !e.scraped.IsZero() {
		r.observe(e.scrape, nil)
	}
	e.fleet.touch(r)
	return r
}

// drop takes ranks out of the fleet. The caller holds mu, and flushes.
func (f *Fleet) drop(ranks []*rank) {
	for _, r := range ranks {
		r.dropped = true
		r.claimEvents()
		r.events.stop()
	}
	f.leaving = append(f.leaving, ranks...)
}

// tune applies the settings to a rank. It is cheap when nothing has changed.
func (e *engine) tune(r *rank) {
	r.target.SetCacheTokens(cmp.Or(e.spec.CacheTokens, e.reportedCacheTokens(r)))
	r.target.SetSlots(e.catalogue.Slots)
	if r.target.Stats().Limit != e.spec.MaxRequests {
		r.target.SetLimit(e.spec.MaxRequests)
	}
	r.connections.SetTLS(e.tls)
	r.claimEvents()
}

// reportedCacheTokens is the size of a rank's cache as the engine tells it, or 0.
func (e *engine) reportedCacheTokens(r *rank) int {
	load, _ := r.loadIn(e.scrape)
	return cmp.Or(load.CacheTokens, e.catalogue.CacheTokens)
}

// loadIn finds the rank's figures in a scrape, which may be nil.
func (r *rank) loadIn(scrape *probe.Scrape) (load probe.Rank, found bool) {
	if scrape == nil {
		return load, false
	}
	for _, part := range scrape.Ranks {
		if part.Number == r.number {
			return part, true
		}
		load.Running += part.Running
		load.Waiting += part.Waiting
		load.KVUsage += part.KVUsage / float64(len(scrape.Ranks))
		load.CacheTokens += part.CacheTokens
	}
	if r.number != whole {
		return probe.Rank{}, false
	}
	load.Tokens = scrape.Tokens
	return load, len(scrape.Ranks) > 0
}

// observe passes a scrape on. previous is the last one of the same process, or nil.
func (r *rank) observe(scrape, previous *probe.Scrape) {
	load, found := r.loadIn(scrape)
	if !found {
		return
	}
	r.target.Observe(scheduler.ScrapedLoad{
		Running: load.Running, Waiting: load.Waiting, KVUsage: load.KVUsage, ActiveAdapters: scrape.ActiveAdapters,
	})
	before, found := r.loadIn(previous)
	// No counter of llama.cpp's tokens moves during a prefill.
	loopTurns := load.Running > 0 && r.engine.kind().Dialect().Probes.ScrapeIsTask
	if loopTurns || found && load.Tokens > before.Tokens {
		r.target.Health().Progress()
	}
}
