package proxy

import (
	"crypto/tls"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"warmpath/guards/breaker"
	"warmpath/l7/openai"
	"warmpath/l7/upstream"
	"warmpath/scheduler"
)

// recentTTFTs is how many first tokens an endpoint's percentiles cover.
const recentTTFTs = 256

// TargetOptions identify a Target.
type TargetOptions struct {
	Address upstream.Address
	// Rank, if set, is sent as X-data-parallel-rank.
	Rank     *int
	Endpoint scheduler.EndpointOptions
}

// Target is one engine, or one data-parallel rank of it. It lives as long as the endpoint is in
// the fleet, across snapshots and reloads. Its id is the URL, with "#" and the rank if it has one.
type Target struct {
	*scheduler.Endpoint
	address upstream.Address
	// rank is the header's value, or empty.
	rank    string
	pool    *upstream.Pool
	breaker breaker.Breaker
	routes  [openai.RouteCount]experience

	// progressed is set by responses and NoteProgress, and taken by tick, which then writes
	// lastProgress.
	progressed   atomic.Bool
	lastProgress atomic.Int64
	// waiting counts the legs whose silence would be a stall. Only legs write it.
	waiting atomic.Int32
	// silence belongs to tick. stalled is set there, and cleared by progress and by Recovered.
	silence time.Duration
	stalled atomic.Bool

	// These are written by legs.
	failures  atomic.Uint64
	lastFault atomic.Pointer[string]
	ttftNext  atomic.Uint32
	ttfts     [recentTTFTs]atomic.Int64
}

// NewTarget returns a target with no history.
func NewTarget(opts TargetOptions) *Target {
	t := &Target{address: opts.Address, pool: upstream.NewPool(opts.Address)}
	id := opts.Address.String()
	if opts.Rank != nil {
		t.rank = strconv.Itoa(*opts.Rank)
		id += "#" + t.rank
	}
	t.Endpoint = scheduler.NewEndpoint(id, opts.Endpoint)
	return t
}

// SetTLS sets how future connections are secured. Nil means the system's roots.
func (t *Target) SetTLS(config *tls.Config) { t.pool.SetTLS(config) }

// Retire is for a target that has left the fleet. Requests in flight finish.
func (t *Target) Retire() {
	t.Close()
	t.pool.Close()
}

// Restarted forgets what the engine had cached, and which routes it was found to serve.
func (t *Target) Restarted() {
	t.Endpoint.Restarted()
	for i := range t.routes {
		t.routes[i].forget()
	}
}

// Recovered is for an endpoint that is healthy again after being down. It closes the breaker and
// begins slow start.
func (t *Target) Recovered() {
	t.stalled.Store(false)
	t.breaker.Recovered()
	t.SetWeight(t.breaker.Weight())
}

// NoteProgress records that the engine has done real work.
func (t *Target) NoteProgress() {
	if !t.progressed.Load() {
		t.progressed.Store(true)
	}
}

// LastProgress is about when the engine last did real work, or the zero time.
func (t *Target) LastProgress() time.Time {
	if t.progressed.Load() {
		return time.Now()
	}
	if last := t.lastProgress.Load(); last != 0 {
		return time.Unix(0, last)
	}
	return time.Time{}
}

// servesOthers reports whether the engine is working on requests besides the caller's. Such an
// engine's 503 means that it is full, and ejecting it would overload the rest.
func (t *Target) servesOthers() bool {
	return t.Inflight() > 1 && time.Since(t.LastProgress()) < 2*time.Second
}

// tick does a period's upkeep, and reports whether the endpoint has just been found frozen.
//
// Silence adds up across requests, so that clients who give up early can't hide a freeze, and
// only while some wait, so that an idle engine is never taken for a frozen one.
func (t *Target) tick(now time.Time, period time.Duration, timeouts *Timeouts) (froze bool) {
	t.pool.Prune(now.Add(-timeouts.KeepAlive))
	switch {
	case t.progressed.Load():
		t.lastProgress.Store(now.UnixNano())
		t.progressed.Store(false)
		t.silence = 0
		if t.stalled.Swap(false) {
			t.breaker.Success()
		}
	case t.waiting.Load() > 0:
		if t.silence += period; t.silence > timeouts.Stall {
			t.silence = 0
			froze = t.freeze()
		}
	}
	if weight := t.breaker.Weight(); weight != t.Weight() {
		t.SetWeight(weight)
	}
	return froze
}

func (t *Target) freeze() (newly bool) {
	cause := "no progress while requests waited"
	t.lastFault.Store(&cause)
	t.breaker.Trip()
	return !t.stalled.Swap(true)
}

// wantsTrial reports whether an ejected endpoint should get the next request. A frozen one that
// still holds requests is being tried already.
func (t *Target) wantsTrial() bool {
	return t.breaker.State() == breaker.HalfOpen && (!t.stalled.Load() || t.waiting.Load() == 0) && !t.full()
}

func (t *Target) full() bool {
	stats := t.Stats()
	return stats.Limit > 0 && stats.Inflight >= stats.Limit
}

// Health is what requests have shown of an endpoint.
type Health struct {
	Breaker breaker.State
	// Stalled is set while the endpoint is ejected for lack of progress.
	Stalled bool
	// Failures counts the attempts that failed through the endpoint's fault, and LastFault
	// describes the latest.
	Failures  uint64
	LastFault string
	// TTFT50 and TTFT90 are percentiles over recent streams, and zero before the first.
	TTFT50, TTFT90 time.Duration
}

// Health reads the target. Stats has its load and token counts.
func (t *Target) Health() Health {
	h := Health{Breaker: t.breaker.State(), Stalled: t.stalled.Load(), Failures: t.failures.Load()}
	if cause := t.lastFault.Load(); cause != nil {
		h.LastFault = *cause
	}
	var samples []time.Duration
	for i := range t.ttfts {
		if d := t.ttfts[i].Load(); d > 0 {
			samples = append(samples, time.Duration(d))
		}
	}
	if n := len(samples); n > 0 {
		slices.Sort(samples)
		h.TTFT50, h.TTFT90 = samples[n/2], samples[n*9/10]
	}
	return h
}
