// Package fleet observes engines, and tells routing what each of them can take.
//
// One mutex guards all that is known. Probes run outside it and record their results under it. A
// change publishes only the endpoints that it touched, and requests never take that mutex.
package fleet

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/daemon/config"
	"warmpath/daemon/kvevents"
	"warmpath/daemon/membership"
	"warmpath/l7/router"
)

// Publish takes the members that are new or differ and the targets that leave, as one change. Either
// may be empty. Calls never overlap, and it must not call the Fleet.
type Publish func(changed []router.Member, removed []*router.Target)

// Options connect a Fleet to the other parts. All are required.
type Options struct {
	Publish    Publish
	Tokenizers Tokenizers
	Logger     *slog.Logger
	Metrics    *metrics.Set
}

// Fleet is the set of engines. Its methods are safe for concurrent use.
type Fleet struct {
	opts     Options
	counters counters
	// ctx ends at Close, which then waits for running.
	ctx           context.Context
	cancel        context.CancelFunc
	running       sync.WaitGroup
	tokenizersDue trigger

	mu      sync.Mutex
	probes  config.Probes
	engines map[string]*engine
	// staged are being probed, but take no requests until Apply.
	staged  map[string]*engine
	drained map[string]bool
	// evacuating holds the targets whose streams are to move.
	evacuating []*router.Target
	// touched holds the ranks whose members may differ from the published ones.
	touched []*rank
	// leaving holds the ranks that the next publication removes, and retired those removed with requests still open.
	leaving, retired []*rank
	// eventSockets holds the sockets that each rank's KV events use.
	eventSockets kvevents.Registry[*rank]
	// eventsStopped is set once KV events are left to a successor.
	eventsStopped bool
	// modelsChanged is set until the tokenizers have been told.
	modelsChanged bool
}

// New returns an empty fleet. Apply starts its probes, and Close ends them.
func New(opts Options) *Fleet {
	f := &Fleet{
		opts: opts, counters: newCounters(opts.Metrics), tokenizersDue: newTrigger(),
		engines: map[string]*engine{}, staged: map[string]*engine{},
	}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	f.running.Go(f.watchTokenizers)
	return f
}

// Prepare probes the engines that a change adds, and waits that long for their first verdicts.
// An Apply that follows can then replace every engine without a moment in which none is known to work.
func (f *Fleet) Prepare(ctx context.Context, change membership.Change, wait time.Duration) {
	var added []*engine
	f.mu.Lock()
	for _, spec := range change.Endpoints {
		if f.ctx.Err() == nil && f.engines[spec.URL] == nil && f.staged[spec.URL] == nil {
			f.staged[spec.URL] = f.start(spec, change.Probes)
			added = append(added, f.staged[spec.URL])
		}
	}
	f.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	for _, e := range added {
		select {
		case <-e.judged:
		case <-ctx.Done():
		}
	}
}

// Apply puts a change in force through one call of publish, to which the caller may add changes of its own.
// An engine that stays keeps its leases and all that was learnt of it, and one that goes finishes its requests.
func (f *Fleet) Apply(change membership.Change, publish Publish) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ctx.Err() != nil {
		return
	}
	if f.probes != change.Probes {
		f.probes = change.Probes
		f.tokenizersDue.fire()
	}
	for _, url := range change.Removed {
		if e := f.engines[url]; e != nil {
			e.logger.Info("endpoint removed")
			e.stop()
			delete(f.engines, url)
			f.modelsChanged = true
		}
	}
	for _, spec := range change.Endpoints {
		e := f.engines[spec.URL]
		if e == nil {
			e = f.join(spec, change.Probes)
		}
		e.configure(spec, change.Probes)
		e.refresh()
	}
	for _, e := range f.staged {
		e.stop()
	}
	clear(f.staged)
	f.flush(publish)
}

// join adds an engine, with what Prepare has learnt of it. The caller holds mu.
func (f *Fleet) join(spec membership.Endpoint, probes config.Probes) *engine {
	e := f.staged[spec.URL]
	if e == nil {
		e = f.start(spec, probes)
	}
	delete(f.staged, spec.URL)
	f.engines[spec.URL], e.joined = e, true
	e.logger.Info("endpoint added", "source", spec.Source)
	return e
}

// SetDrained closes the engines at these URLs to new requests, now or whenever they join, and opens the others.
func (f *Fleet) SetDrained(drained map[string]bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	before := f.drained
	f.drained = drained
	for _, urls := range []map[string]bool{before, drained} {
		for url := range urls {
			if e := f.engines[url]; e != nil && before[url] != drained[url] {
				e.refresh()
			}
		}
	}
	f.flush(f.opts.Publish)
}

// SetMoving has the streams of the engines at these URLs go on elsewhere, and those of the others stay.
func (f *Fleet) SetMoving(urls map[string]bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, target := range f.evacuating {
		target.SetEvacuating(false)
	}
	f.evacuating = nil
	for url := range urls {
		if e := f.engines[url]; e != nil {
			for _, r := range e.ranks {
				r.target.SetEvacuating(true)
				f.evacuating = append(f.evacuating, r.target)
			}
		}
	}
}

// URLs lists the engines in order.
func (f *Fleet) URLs() []string {
	f.mu.Lock()
	urls := slices.Collect(maps.Keys(f.engines))
	f.mu.Unlock()
	slices.Sort(urls)
	return urls
}

// Inflight gives the open requests by URL, those on removed engines included.
func (f *Fleet) Inflight() map[string]int {
	f.mu.Lock()
	defer f.mu.Unlock()
	counts := map[string]int{}
	f.pruneRetired()
	for _, r := range f.retired {
		counts[r.engine.url] += r.target.Inflight()
	}
	for url, e := range f.engines {
		for _, r := range e.ranks {
			counts[url] += r.target.Inflight()
		}
	}
	return counts
}

// StopEvents ends the KV event subscriptions for good, so that a successor can bind their addresses.
func (f *Fleet) StopEvents() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.eventsStopped = true
	for _, e := range f.engines {
		e.refresh()
	}
	f.flush(f.opts.Publish)
}

// Close ends the probes and closes the connections to the engines.
func (f *Fleet) Close() {
	f.mu.Lock()
	f.cancel()
	for _, e := range f.engines {
		f.leaving = append(f.leaving, e.ranks...)
	}
	f.retireLeaving()
	clear(f.engines)
	clear(f.staged)
	f.mu.Unlock()
	f.running.Wait()
}
