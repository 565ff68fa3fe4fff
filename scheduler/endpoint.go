package scheduler

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"warmpath/guards"
	"warmpath/guards/health"
	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

const (
	// DefaultCacheTokens is the cache size assumed until one is declared or learnt.
	DefaultCacheTokens = estimate.DefaultCacheTokens
	// DefaultStaleAfter is how long a scrape is believed.
	DefaultStaleAfter = 5 * time.Second
)

// EndpointOptions configure an Endpoint. Zero values mean defaults.
type EndpointOptions struct {
	Limit       int // requests in flight; zero for no limit
	CacheTokens int // the size of the engine's prefix cache, if known
	StaleAfter  time.Duration
	Clock       Clock // must be the scheduler's
}

// An Endpoint is what the scheduler knows of one engine or data-parallel rank. It should live as long as
// that engine is in the fleet, and be used with one Scheduler. Its methods are safe for concurrent use.
type Endpoint struct {
	id         string
	idHash     uint64
	clock      Clock
	staleAfter time.Duration

	gauge   guards.Gauge
	health  *health.State
	failed  atomic.Pointer[failedLoad]  // written by Fail, and cleared by the pick that finds it lapsed
	scraped atomic.Pointer[observation] // written by Observe and Restarted

	slots atomic.Int32 // written by SetSlots

	text    *prefix.TextIndex
	version atomic.Uint32 // counts changes to text, so that a waiting request knows to match again

	// Written when a request is placed.
	openings  atomic.Int32  // recent new conversations; negative until first compared with other endpoints
	fleetBusy estimate.Mean // the mean fraction of engines that its requests found prefilling
	lastTurn  atomic.Uint64 // when a baseline policy last chose it
	peak      atomic.Int32  // the most leases held since the last scrape; Observe restarts it

	// Written by tickets.
	prefill       estimate.Prefill
	cache         estimate.Cache
	stay          atomic.Int64 // the mean time that a lease is held
	totals        hitTotals
	servedVersion atomic.Uint32 // the version of text at the latest placement that has been served
	unlimited     guards.Gauge  // the requests that no limit applies to
	low           guards.Gauge  // those on gauge whose priority is low
	guests        guestCount

	// Written under the waiting room's mutex.
	waiters    atomic.Int32 // waiting requests that have it as a candidate
	heldTokens atomic.Int64 // its even share of their uncached tokens
	promised   atomic.Int64 // tokens of cache room granted to requests that have yet to start
	room       atomic.Pointer[waitingRoom]
	plan       plan
	positions  *candidateIndex // the last one whose list began with this endpoint

	changes atomic.Uint32 // set by signal, and cleared by a pass
	tokens  prefix.TokenIndex
}

// NewEndpoint returns an open endpoint. Balancers agree on placement only if they use the same id.
func NewEndpoint(id string, opts EndpointOptions) *Endpoint {
	e := &Endpoint{
		id:         id,
		idHash:     xxh3.HashString(id),
		clock:      orSystemClock(opts.Clock),
		staleAfter: cmp.Or(opts.StaleAfter, DefaultStaleAfter),
		text:       prefix.NewTextIndex(min(cmp.Or(max(opts.CacheTokens, 0), DefaultCacheTokens), prefix.MaxCapacityTokens)),
	}
	e.health = health.New(&e.gauge, func() { e.signal(changedHealth) })
	e.openings.Store(-1)
	e.gauge.SetLimit(opts.Limit)
	e.SetCacheTokens(opts.CacheTokens)
	return e
}

// ID is the name that the endpoint was made with.
func (e *Endpoint) ID() string { return e.id }

// Health decides whether the endpoint may take a request. It is read at each reservation.
func (e *Endpoint) Health() *health.State { return e.health }

// Inflight is the number of tickets that this balancer's own requests hold on the endpoint.
func (e *Endpoint) Inflight() int {
	return e.guests.own(func() int { return e.gauge.Load().Requests() }) + e.unlimited.Load().Requests()
}

// Waiting is the number of waiting requests that have the endpoint as a candidate.
func (e *Endpoint) Waiting() int { return int(e.waiters.Load()) }

// Closed reports whether the endpoint is drained.
func (e *Endpoint) Closed() bool { return e.gauge.Load().Closed() }

// Close drains the endpoint. Once it returns, no request is placed there, waiting ones included.
func (e *Endpoint) Close() { e.health.SetDrained(true) }

// Open undoes Close.
func (e *Endpoint) Open() { e.health.SetDrained(false) }

// SetLimit caps the requests in flight. Zero removes the cap.
func (e *Endpoint) SetLimit(requests int) {
	e.gauge.SetLimit(requests)
	e.signal(changedLoad)
}

// SetElsewhere says how many places under the limit another process holds.
func (e *Endpoint) SetElsewhere(requests int) {
	e.gauge.SetElsewhere(requests)
	e.signal(changedLoad)
}

func (e *Endpoint) hasRoom() bool { return e.gauge.Admits(e.gauge.Load()) }

// holdFor is how much longer the endpoint's backlog is worth holding requests for.
func (e *Endpoint) holdFor(now time.Duration) time.Duration {
	return e.prefill.HoldFor(now, e.gauge.Load().PrefillTokens())
}

// fraction clamps to [0, 1], with NaN as 0.
func fraction(v float64) float64 {
	if v > 0 {
		return min(v, 1)
	}
	return 0
}

// SetCacheTokens declares the size of the engine's prefix cache, which is where learning starts from.
// Repeating the same size, or giving zero, changes nothing.
func (e *Endpoint) SetCacheTokens(tokens int) { e.cache.Declare(e.text, tokens) }

// Restarted forgets the prompts sent to the engine, and its scraped load. Leases are untouched, and so
// is the token index, whose feeder sees the restart in order with the events.
func (e *Endpoint) Restarted() {
	e.text.Clear()
	e.scraped.Store(nil)
	e.openings.Store(-1)
	e.version.Add(1)
}

// Tokens is the index that the engine's KV events feed.
func (e *Endpoint) Tokens() *prefix.TokenIndex { return &e.tokens }

// ExportAffinity serialises, with a version, which prompts the engine is believed to have cached.
func (e *Endpoint) ExportAffinity() []byte { return e.text.Export() }

// ImportAffinity merges in another process's ExportAffinity. It may be repeated, and under traffic.
func (e *Endpoint) ImportAffinity(data []byte) error {
	if err := e.text.Import(data); err != nil {
		return fmt.Errorf("import affinity of %s: %w", e.id, err)
	}
	e.version.Add(1)
	return nil
}

// The bits of Endpoint.changes.
const (
	changedLoad = 1 << iota
	changedHealth
)

// signal tells the endpoint's waiters of a change. It takes no lock.
func (e *Endpoint) signal(change uint32) {
	if e.Waiting() > 0 {
		e.changes.Or(change)
		e.room.Load().wake()
	}
}

// ScrapedLoad is an engine's own account of its load, from every client.
type ScrapedLoad struct {
	Running        int
	Waiting        int
	WaitingTokens  int      // uncached tokens of the waiting requests; zero when not reported
	KVUsage        float64  // the fraction of KV memory that running requests pin
	ActiveAdapters []string // LoRA adapters that are loaded on the GPU
}

// An observation is a scrape, split into this balancer's load and that of others.
type observation struct {
	ScrapedLoad
	expires time.Duration

	foreign        int // requests that are not ours
	foreignWaiting int
	// Moving means, whose ratio is the share of the engine's work that others send.
	meanForeign, meanTotal float64
}

// Observe records a scrape. If no other follows within StaleAfter, only leases count as load.
func (e *Endpoint) Observe(load ScrapedLoad) {
	load.Running = min(max(load.Running, 0), guards.MaxRequests)
	load.Waiting = min(max(load.Waiting, 0), guards.MaxRequests)
	load.WaitingTokens = max(load.WaitingTokens, 0)
	load.KVUsage = fraction(load.KVUsage)
	load.ActiveAdapters = slices.Clone(load.ActiveAdapters)

	now := e.clock.Now()
	last := cmp.Or(e.observed(now), &observation{})
	next := &observation{ScrapedLoad: load, expires: now + e.staleAfter}
	// The engine counted at some moment since the last scrape, so allow for the highest of our counts.
	total := load.Running + load.Waiting
	next.foreign = max(total-int(e.peak.Swap(int32(e.gauge.Load().Requests()))), 0)
	if next.foreign > 0 {
		next.foreignWaiting = (load.Waiting*next.foreign + total - 1) / total
	}
	next.meanForeign = last.meanForeign + (float64(next.foreign)-last.meanForeign)/estimate.Samples
	next.meanTotal = last.meanTotal + (float64(total)-last.meanTotal)/estimate.Samples
	e.scraped.Store(next)
	e.signal(changedLoad)
}

// observed is the last scrape, or nil when there is none or it is stale.
func (e *Endpoint) observed(now time.Duration) *observation {
	if o := e.scraped.Load(); o != nil && now < o.expires {
		return o
	}
	return nil
}

type hitTotals struct {
	requests, prompt, best, predicted, confirmedPrompt, confirmed atomic.Uint64
}

// Stats is a reading of an Endpoint.
type Stats struct {
	Inflight            int
	Limit               int
	QueuedPrefillTokens int
	ForeignRequests     int     // at the last scrape, beyond this balancer's own
	Scraped             bool    // a recent scrape is in use
	KVUsage             float64 // from that scrape
	PrefillRate         float64 // tokens a second; zero until learnt
	CacheTokens         int     // declared, then adjusted by what the engine confirms
	IndexBytes          int     // of the text index
	KVEvents            prefix.Coverage

	// Totals since the endpoint was made. The confirmed hit rate is the ratio of the last two, which
	// cover only responses that reported their cached tokens.
	Requests              uint64
	PromptTokens          uint64
	BestTokens            uint64 // cached on the warmest candidate, whichever was chosen
	PredictedTokens       uint64
	ConfirmedPromptTokens uint64
	ConfirmedTokens       uint64
}

// Stats reads the endpoint.
func (e *Endpoint) Stats() Stats {
	now, load := e.clock.Now(), e.gauge.Load()
	stats := Stats{
		Inflight:              e.Inflight(),
		Limit:                 e.gauge.Limit(),
		QueuedPrefillTokens:   load.PrefillTokens(),
		PrefillRate:           e.prefill.Rate(now),
		CacheTokens:           e.text.Capacity(),
		IndexBytes:            e.text.MemoryBytes(),
		KVEvents:              e.tokens.Coverage(),
		Requests:              e.totals.requests.Load(),
		PromptTokens:          e.totals.prompt.Load(),
		BestTokens:            e.totals.best.Load(),
		PredictedTokens:       e.totals.predicted.Load(),
		ConfirmedPromptTokens: e.totals.confirmedPrompt.Load(),
		ConfirmedTokens:       e.totals.confirmed.Load(),
	}
	if o := e.observed(now); o != nil {
		stats.Scraped, stats.ForeignRequests, stats.KVUsage = true, o.foreign, o.KVUsage
	}
	return stats
}
