package scheduler

import (
	"sync/atomic"
	"time"

	"warmpath/guards"
	"warmpath/scheduler/prefix"
)

// An Affinity is the kind of evidence that placed a request.
type Affinity uint8

// The kinds of affinity.
const (
	AffinityNone    Affinity = iota // load alone
	AffinityText                    // earlier prompts sent there
	AffinityTokens                  // the engine's KV events
	AffinitySession                 // the session key
)

var affinityNames = [...]string{"none", "text", "tokens", "session"}

func (a Affinity) String() string { return affinityNames[a] }

// A Ticket holds one attempt's place on an endpoint. The caller owns it and must not copy it. Its
// methods do nothing on the zero value, and may be called from any goroutine once Acquire has returned.
// FirstToken and Release may place waiting requests, for which they briefly take a mutex.
type Ticket struct {
	Endpoint        *Endpoint
	Index           int // of Endpoint in Request.Candidates
	Affinity        Affinity
	PredictedTokens int           // believed cached on Endpoint
	BestTokens      int           // believed cached on the warmest candidate
	Queued          time.Duration // spent waiting

	lease        guards.Lease
	poolLease    guards.Lease
	awaitsUsage  atomic.Bool
	firstTokenAt atomic.Int64
	placement
}

type placement struct {
	scheduler    *Scheduler
	start        prefillStart
	audience     audience
	promptTokens int
	reuse        prefix.Reuse
	// The prefill booked for a non-streamed request, and when it should end.
	silentFor, silentUntil time.Duration
}

// FirstToken reports that the engine has finished the prefill. Only the first call counts. It must not
// be called for an error response, whose speed would be taken for the engine's.
func (t *Ticket) FirstToken() {
	if !t.lease.Held() {
		return
	}
	e, now := t.Endpoint, t.Endpoint.clock.Now()
	t.firstTokenAt.CompareAndSwap(0, int64(now))
	if tokens := t.lease.EndPrefill(); tokens > 0 {
		e.prefill.finished(now, tokens, t.start)
		e.wakeWaiters()
	}
}

// Usage reports the engine's count of prompt tokens, and how many it had cached. Call it only when the
// response gave both: missing usage is unknown, not zero. Only the first call counts, before or after
// Release.
func (t *Ticket) Usage(promptTokens, cachedTokens int) {
	if promptTokens <= 0 || promptTokens > maxPromptTokens || cachedTokens < 0 || !t.awaitsUsage.Swap(false) {
		return
	}
	cachedTokens = min(cachedTokens, promptTokens)
	e := t.Endpoint
	t.scheduler.metrics.confirmed(e, promptTokens, cachedTokens)
	e.cache.learn(e.text, t.reuse, cachedTokens*t.promptTokens/promptTokens)
}

// Release gives up the place. Only the first call counts.
func (t *Ticket) Release() {
	if t.lease.Release() == 0 {
		return
	}
	e, pooled := t.Endpoint, t.poolLease.Release() != 0
	now := e.clock.Now()
	if t.silentUntil > now {
		e.prefill.silentUntil.Add(-int64(min(t.silentFor, t.silentUntil-now)))
		if e.Inflight() == 0 {
			e.prefill.silentUntil.Store(int64(now))
		}
	}
	stay := int64(now - t.start.at)
	if mean := e.stay.Load(); mean > 0 {
		stay = mean + (stay-mean)/meanSamples
	}
	e.stay.Store(stay)

	if pooled && t.scheduler.Queued() > 0 {
		t.scheduler.dispatch()
	} else {
		e.wakeWaiters()
	}
}
