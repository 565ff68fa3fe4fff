// Package fleet follows the engines, and tells the proxy what each of them can take.
//
// One mutex guards all that is known. Probes run outside it and record their results under it,
// and every change ends in one whole snapshot for the proxy, which never takes that mutex.
package fleet

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/daemon/config"
	"warmpath/l7/proxy"
	"warmpath/tokenpool"
)

// Options connect a Fleet to the other parts. All are required.
type Options struct {
	Proxy   *proxy.Proxy
	Tokens  *tokenpool.Pool
	Logger  *slog.Logger
	Metrics *metrics.Set
}

// Spec is an engine that should be in the fleet.
type Spec struct {
	config.Endpoint
	// Source is who named it.
	Source string
}

// Plan is all that the operator has asked for.
type Plan struct {
	Settings proxy.Settings
	Probes   config.Probes
	// Engines have distinct, canonical URLs.
	Engines []Spec
	// Drained holds the URLs that are closed to new requests.
	Drained map[string]bool
}

// Fleet is the set of engines. Its methods are safe for concurrent use.
type Fleet struct {
	opts     Options
	counters counters
	running  sync.WaitGroup

	mu      sync.Mutex
	plan    Plan
	engines map[string]*engine
	// staged are being probed, but take no requests until Apply.
	staged map[string]*engine
	// leaving holds the ranks that the next snapshot drops, and retired those dropped with requests still open.
	leaving, retired []*rank
	closed           bool
	// deaf is set once KV events are left to a successor.
	deaf bool
}

// New returns an empty fleet. Apply starts its probes, and Close ends them.
func New(opts Options) *Fleet {
	f := &Fleet{opts: opts, engines: map[string]*engine{}, staged: map[string]*engine{}}
	f.counters = newCounters(opts.Metrics)
	return f
}

// Prepare probes the engines that the plan adds, and waits for their first verdicts until ctx ends.
// An Apply that follows can then replace every engine without a moment in which none is known to work.
func (f *Fleet) Prepare(ctx context.Context, plan Plan) {
	var added []*engine
	f.mu.Lock()
	for _, spec := range plan.Engines {
		if !f.closed && f.engines[spec.URL] == nil && f.staged[spec.URL] == nil {
			f.staged[spec.URL] = f.start(spec, plan.Probes)
			added = append(added, f.staged[spec.URL])
		}
	}
	f.mu.Unlock()
	for _, e := range added {
		select {
		case <-e.judged:
		case <-ctx.Done():
		}
	}
}

// Apply puts the plan in force at once. An engine that stays keeps its leases and all that was
// learnt of it, and one that goes finishes its requests.
func (f *Fleet) Apply(plan Plan) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return
	}
	before := f.engines
	maps.Copy(before, f.staged)
	clear(f.staged)
	f.plan, f.engines = plan, make(map[string]*engine, len(plan.Engines))
	for _, spec := range plan.Engines {
		e := before[spec.URL]
		if e == nil {
			e = f.start(spec, plan.Probes)
		}
		delete(before, spec.URL)
		f.engines[spec.URL] = e
		e.configure(spec, plan.Probes)
		if !e.joined {
			e.joined = true
			e.logger.Info("endpoint added", "source", spec.Source)
		}
		e.arrangeRanks()
	}
	for _, e := range before {
		e.logger.Info("endpoint removed")
		e.stop()
	}
	f.publish()
}

// SetDrained changes only which engines are closed to new requests.
func (f *Fleet) SetDrained(drained map[string]bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.closed && !maps.Equal(f.plan.Drained, drained) {
		f.plan.Drained = drained
		f.publish()
	}
}

// publish hands the proxy a new snapshot. The caller holds mu.
func (f *Fleet) publish() {
	snapshot := &proxy.Snapshot{Settings: f.plan.Settings}
	for _, e := range f.sorted() {
		member := e.member()
		member.Drained = f.plan.Drained[e.url]
		for _, r := range e.ranks {
			switch closed := r.target.Closed(); {
			case member.Drained && !closed:
				e.logger.Info("endpoint drained", "open", r.target.Inflight())
			case !member.Drained && closed:
				e.logger.Info("endpoint undrained")
			}
			member.Target = r.target
			snapshot.Members = append(snapshot.Members, member)
		}
	}
	f.opts.Proxy.Publish(snapshot)
	f.retireLeaving()
}

// sorted lists the engines in an order that all balancers share. The caller holds mu.
func (f *Fleet) sorted() []*engine {
	return slices.SortedFunc(maps.Values(f.engines), func(a, b *engine) int { return cmp.Compare(a.url, b.url) })
}

// Inflight gives the open requests by URL, those on removed engines included.
func (f *Fleet) Inflight() map[string]int {
	f.mu.Lock()
	defer f.mu.Unlock()
	counts := map[string]int{}
	f.pruneRetired()
	for _, r := range f.retired {
		counts[r.url] += r.target.Inflight()
	}
	for url, e := range f.engines {
		for _, r := range e.ranks {
			counts[url] += r.target.Inflight()
		}
	}
	return counts
}

func (f *Fleet) pruneRetired() {
	f.retired = slices.DeleteFunc(f.retired, func(r *rank) bool { return r.target.Inflight() == 0 })
}

// StopEvents ends the KV event subscriptions for good, so that a successor can bind their addresses.
func (f *Fleet) StopEvents() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.deaf = true
	for _, e := range f.engines {
		e.arrangeRanks()
	}
	f.publish()
}

// Close ends the probes and closes the connections to the engines.
func (f *Fleet) Close() {
	f.mu.Lock()
	f.closed = true
	maps.Copy(f.engines, f.staged)
	for _, e := range f.engines {
		e.stop()
	}
	f.retireLeaving()
	clear(f.engines)
	clear(f.staged)
	f.mu.Unlock()
	f.running.Wait()
}

// alarm paces a loop, and lets others cut its pause short.
type alarm chan struct{}

func newAlarm() alarm { return make(alarm, 1) }

func (a alarm) ring() {
	select {
	case a <- struct{}{}:
	default:
	}
}

// pause reports false if ctx ended first.
func (a alarm) pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-a:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
