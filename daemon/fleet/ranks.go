package fleet

import (
	"cmp"
	"context"
	"slices"

	"warmpath/daemon/config"
	"warmpath/daemon/fleet/probe"
	"warmpath/daemon/kvevents"
	"warmpath/l7/proxy"
	"warmpath/scheduler"
)

// whole is the number of the one rank of an engine that isn't split.
const whole = -1

// rank is one endpoint: a data-parallel rank, with a cache and a queue of its own, or a whole
// engine. Its fields are guarded by Fleet.mu.
type rank struct {
	url    string
	number int
	target *proxy.Target

	// eventsFrom is what events was made from.
	eventsFrom config.KVEvents
	events     *kvevents.Subscriber
	stopEvents context.CancelFunc
	// eventsDone is closed once the last subscriber has let go of the index and its address.
	eventsDone chan struct{}
}

// rankNumbers lists the ranks that the engine should have.
func (e *engine) rankNumbers() []int {
	var numbers []int
	for n := range e.spec.Ranks {
		numbers = append(numbers, n)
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

// arrangeRanks makes the ranks follow the engine and its settings, and reports whether there are
// now others. The caller holds mu, and publishes.
func (e *engine) arrangeRanks() (changed bool) {
	numbers := e.rankNumbers()
	if changed = !slices.EqualFunc(e.ranks, numbers, func(r *rank, n int) bool { return r.number == n }); changed {
		before := e.ranks
		e.ranks = nil
		for _, n := range numbers {
			if i := slices.IndexFunc(before, func(r *rank) bool { return r.number == n }); i >= 0 {
				e.ranks = append(e.ranks, before[i])
				before = slices.Delete(before, i, i+1)
			} else {
				e.ranks = append(e.ranks, e.newRank(n))
			}
		}
		e.fleet.leaving = append(e.fleet.leaving, before...)
	}
	for _, r := range e.ranks {
		e.tune(r)
	}
	return changed
}

func (e *engine) newRank(number int) *rank {
	opts := proxy.TargetOptions{Address: e.address}
	if number != whole {
		opts.Rank = &number
	}
	r := &rank{url: e.url, number: number, target: proxy.NewTarget(opts)}
	if !e.scraped.IsZero() {
		r.observe(e.scrape, nil)
	}
	return r
}

// tune applies the settings to a rank. It is cheap when nothing has changed.
func (e *engine) tune(r *rank) {
	load, _ := r.loadIn(e.scrape)
	r.target.SetCacheTokens(cmp.Or(e.spec.CacheTokens, load.CacheTokens, e.catalogue.CacheTokens))
	if r.target.Stats().Limit != e.spec.MaxRequests {
		r.target.SetLimit(e.spec.MaxRequests)
	}
	r.target.SetTLS(e.tls)
	var events config.KVEvents
	if e.spec.KVEvents != nil && !e.fleet.deaf {
		events = *e.spec.KVEvents
	}
	if events != r.eventsFrom {
		e.subscribe(r, events)
	}
}

// subscribe replaces a rank's subscription. The zero value means none.
func (e *engine) subscribe(r *rank, events config.KVEvents) {
	if r.events != nil {
		r.stopEvents()
	}
	if r.eventsFrom, r.events = events, nil; events == (config.KVEvents{}) {
		return
	}
	opts := events.Options(e.address.Hostname())
	opts.Rank, opts.Index, opts.OnCacheLost = max(r.number, 0), r.target.Tokens(), r.target.Endpoint.Restarted
	opts.Logger, opts.Metrics = e.logger, e.fleet.opts.Metrics
	subscriber, err := kvevents.New(opts)
	if err != nil {
		e.logger.Error("no KV events for this rank", "rank", r.number, "cause", err)
		return
	}
	ctx, cancel := context.WithCancel(e.ctx)
	previous, done := r.eventsDone, make(chan struct{})
	r.events, r.stopEvents, r.eventsDone = subscriber, cancel, done
	e.fleet.running.Go(func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		subscriber.Run(ctx)
	})
}

// retireLeaving closes the ranks that the published snapshot no longer has. The caller holds mu.
func (f *Fleet) retireLeaving() {
	for _, r := range f.leaving {
		if r.events != nil {
			r.stopEvents()
		}
		r.target.Retire()
	}
	f.retired, f.leaving = append(f.retired, f.leaving...), nil
	f.pruneRetired()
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
	if before, found := r.loadIn(previous); found && load.Tokens > before.Tokens {
		r.target.NoteProgress()
	}
}
