package scheduler

import (
	"math"
	"sync/atomic"
	"time"

	"warmpath/scheduler/prefix"
)

const (
	// meanSamples is the memory of every moving mean.
	meanSamples = 16
	// minSampleTokens is the least prefill or reuse that teaches anything. Below it, fixed latency and
	// block rounding dominate.
	minSampleTokens = 256
	// A rate is used after minRateSamples. It lapses without new ones, so that an endpoint that once
	// looked slow is tried again.
	minRateSamples = 3
	rateLifetime   = time.Minute

	minCacheTokens = 1 << 15
)

// A meanPrefill is the moving mean of the size and duration of prefills, in one word.
type meanPrefill struct {
	word    atomic.Uint64
	samples atomic.Int32
}

func (m *meanPrefill) get() (tokens, seconds float64) {
	word := m.word.Load()
	return float64(math.Float32frombits(uint32(word >> 32))), float64(math.Float32frombits(uint32(word)))
}

// add may lose a sample to a race, which a mean can spare.
func (m *meanPrefill) add(tokens int, took time.Duration) {
	n := min(m.samples.Load()+1, meanSamples)
	meanTokens, meanSeconds := m.get()
	meanTokens += (float64(tokens) - meanTokens) / float64(n)
	meanSeconds += (max(seconds(took), 1e-6) - meanSeconds) / float64(n)
	m.word.Store(uint64(math.Float32bits(float32(meanTokens)))<<32 | uint64(math.Float32bits(float32(meanSeconds))))
	m.samples.Store(n)
}

// A prefillModel follows an engine's progress through its prompts. Times are from the Clock.
type prefillModel struct {
	busy      meanPrefill  // tokens finished per stretch of busy time
	alone     meanPrefill  // requests that found no other in prefill
	sampledAt atomic.Int64 // when busy was last added to
	// since is when the engine started on the streamed prompts now counted in its gauge: at the last
	// first token, or when it was last given one while idle.
	since atomic.Int64
	// sent counts the streamed tokens that it has been given, and passed those that it is known to be past.
	sent, passed atomic.Int64
	// silentUntil is when it should be through the prompts of non-streamed requests, which never say.
	silentUntil atomic.Int64
	// serial is positive when requests have been seen to wait behind one another. An engine that
	// prefills in parallel gains nothing from having requests held.
	serial atomic.Int32
}

// rate is the engine's prefill speed in tokens a second, or zero when unknown.
func (m *prefillModel) rate(now time.Duration) float64 {
	if m.busy.samples.Load() < minRateSamples || now-time.Duration(m.sampledAt.Load()) > rateLifetime {
		return 0
	}
	tokens, seconds := m.busy.get()
	return tokens / seconds
}

// streamedLeft is the time that the queued tokens should still take. It is negative when they are late.
func (m *prefillModel) streamedLeft(now time.Duration, queuedTokens int, secondsPerToken float64) float64 {
	if queuedTokens == 0 {
		return 0
	}
	return float64(queuedTokens)*secondsPerToken - max(seconds(now-time.Duration(m.since.Load())), 0)
}

// pending leaves out of the queued tokens those whose first token is only late in being reported.
func (m *prefillModel) pending(queuedTokens int) int {
	if queuedTokens == 0 {
		return 0
	}
	return min(queuedTokens, int(max(m.sent.Load()-m.passed.Load(), 0)))
}

func (m *prefillModel) silentLeft(now time.Duration) float64 {
	return max(seconds(time.Duration(m.silentUntil.Load())-now), 0)
}

// addSilent books a non-streamed prefill, and returns when it should end.
func (m *prefillModel) addSilent(now, takes time.Duration) time.Duration {
	for {
		until := m.silentUntil.Load()
		if end := max(time.Duration(until), now) + takes; m.silentUntil.CompareAndSwap(until, int64(end)) {
			return end
		}
	}
}

// A prefillStart is the state that a streamed request found its engine in.
type prefillStart struct {
	at          time.Duration
	tokens      int // its own, uncached
	aheadTokens int
	// passes is the model's sent, if its first token will show that the engine is past all those tokens.
	passes   int64
	aheadFor time.Duration // how long the engine had been working on them
}

// credit puts the engine's recent time down to a prefill that gives no sample. Otherwise it would count as
// progress on those behind, and an engine whose clients all leave would seem to have no backlog.
func (m *prefillModel) credit(now time.Duration, tokens int) {
	if rate, since := m.rate(now), m.since.Load(); rate > 0 {
		m.since.CompareAndSwap(since, min(since+int64(duration(float64(tokens)/rate)), int64(now)))
	}
}

// finished learns from a first token that ended a prefill of the given size, and left queuedTokens.
func (m *prefillModel) finished(now time.Duration, tokens, queuedTokens int, start prefillStart) {
	if tokens < minSampleTokens && start.aheadTokens > 0 && queuedTokens >= minSampleTokens {
		// It may have shared a step with a long prompt whose first token is yet to be reported. The time is that one's.
		m.credit(now, tokens)
	} else {
		m.sample(now, tokens, start)
	}
	if start.passes > m.passed.Load() {
		m.passed.Store(start.passes)
	}
	m.voteSerial(now, tokens, start)
}

func (m *prefillModel) sample(now time.Duration, tokens int, start prefillStart) {
	began := max(time.Duration(m.since.Swap(int64(now))), start.at)
	if tokens >= minSampleTokens && time.Duration(m.silentUntil.Load()) <= began {
		if now-time.Duration(m.sampledAt.Swap(int64(now))) > rateLifetime {
			m.busy.samples.Store(min(m.busy.samples.Load(), minRateSamples))
		}
		m.busy.add(tokens, now-began)
		if start.aheadTokens == 0 {
			m.alone.add(tokens, now-start.at)
		}
	}
}

func (m *prefillModel) voteSerial(now time.Duration, tokens int, start prefillStart) {
	// Behind three typical prompts, a request on a serial engine waits for about that long.
	typicalTokens, typicalSeconds := m.alone.get()
	if typicalTokens == 0 || float64(start.aheadTokens)/typicalTokens-seconds(start.aheadFor)/typicalSeconds < 3 {
		return
	}
	vote := int32(-1)
	if seconds(now-start.at)/typicalSeconds-float64(tokens)/typicalTokens > 1.5 {
		vote = 1
	}
	m.serial.Store(min(max(m.serial.Load()+vote, -2), 8))
}

// A cacheModel adjusts a text index's capacity to the hits that its engine confirms. What it learns is
// the part of the cache that this balancer's prompts get, in this balancer's estimate of tokens.
type cacheModel struct {
	declared  atomic.Int64 // written by SetCacheTokens
	confirmed atomic.Bool  // the engine has reported a hit, so its zeroes mean something
	missed    atomic.Bool  // it has lost a prompt that was thought cached
}

// sized reports whether the index's capacity is more than a default.
func (m *cacheModel) sized() bool { return m.declared.Load() > 0 || m.missed.Load() }

// learn takes the number of a prompt's tokens that the engine had cached, in the index's units.
func (m *cacheModel) learn(index *prefix.TextIndex, reuse prefix.Reuse, cachedTokens int) {
	if cachedTokens > 0 && !m.confirmed.Load() {
		m.confirmed.Store(true)
	}
	if reuse.ToTokens-reuse.FromTokens < prefix.MinReuseTokens || !m.confirmed.Load() {
		return
	}
	capacity, declared := index.Capacity(), int(m.declared.Load())
	least, most := minCacheTokens, 64*DefaultCacheTokens
	if declared > 0 {
		// Other clients may take most of the cache, and offloading may extend it.
		least, most = declared/16, min(8*declared, prefix.MaxCapacityTokens)
	}
	// Each surprise moves the estimate a bounded step, since a hit can be another client's doing and a
	// miss can be a changed template's.
	switch hit := cachedTokens >= (reuse.FromTokens+reuse.ToTokens)/2; {
	case hit && reuse.DepthTokens > capacity:
		index.SetCapacity(min(capacity+min(reuse.DepthTokens-capacity, capacity/2)/4, max(most, capacity)))
	case !hit && reuse.DepthTokens < capacity:
		m.missed.Store(true)
		index.SetCapacity(max(capacity-min(capacity-reuse.DepthTokens, capacity/2)/8, min(least, capacity)))
	}
}
