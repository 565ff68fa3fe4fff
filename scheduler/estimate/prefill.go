package estimate

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	// RateLifetime is how long a rate is believed without a new sample, so that an endpoint that once
	// looked slow is tried again.
	RateLifetime   = time.Minute
	minRateSamples = 3

	// StepTokens is a backlog that fits in one engine step, where order makes no difference.
	StepTokens = 2048
	// An engine is sent more work once its backlog is down to leadTokens, so that it never runs dry.
	// However fast it is, that is at least minLeadSeconds, for timers and the network, and at least
	// leadShare of a typical prefill.
	leadTokens     = 1000
	minLeadSeconds = 0.005
	leadShare      = 0.1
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

func (m *meanPrefill) add(tokens int, took time.Duration) {
	n := min(m.samples.Load()+1, Samples)
	meanTokens, meanSeconds := m.get()
	meanTokens += (float64(tokens) - meanTokens) / float64(n)
	meanSeconds += (Seconds(max(took, time.Microsecond)) - meanSeconds) / float64(n)
	m.word.Store(uint64(math.Float32bits(float32(meanTokens)))<<32 | uint64(math.Float32bits(float32(meanSeconds))))
	m.samples.Store(n)
}

// A Prefill follows an engine's progress through its prompts. The caller counts the queued tokens:
// the uncached ones of streamed requests that have had no first token.
type Prefill struct {
	busy      meanPrefill  // tokens finished per stretch of busy time
	alone     meanPrefill  // requests that found no other in prefill
	sampledAt atomic.Int64 // when busy was last added to
	// since is when the engine started on the queued tokens: at the last first token, or when it was
	// last given a prompt while idle.
	since atomic.Int64
	// sent counts the streamed tokens that it has been given, and passed those that it is known to be past.
	sent, passed atomic.Int64
	// unstreamedUntil is when it should be through the prompts of non-streamed requests, which never say.
	unstreamedUntil atomic.Int64
	// serial is positive when requests have been seen to wait behind one another. An engine that
	// prefills in parallel gains nothing from having requests held.
	serial atomic.Int32
}

// Rate is the engine's prefill speed in tokens a second, or zero when unknown.
func (m *Prefill) Rate(now time.Duration) float64 {
	if m.busy.samples.Load() < minRateSamples || now-time.Duration(m.sampledAt.Load()) > RateLifetime {
		return 0
	}
	tokens, seconds := m.busy.get()
	return tokens / seconds
}

// Typical is the mean size and duration of the prefills that Rate comes from.
func (m *Prefill) Typical() (tokens, seconds float64) { return m.busy.get() }

// LastWork is the latest time at which the engine is known or expected to have been prefilling.
func (m *Prefill) LastWork() time.Duration {
	return time.Duration(max(m.since.Load(), m.unstreamedUntil.Load()))
}

// Backlog is the seconds until the engine has prefilled what it has been sent.
func (m *Prefill) Backlog(now time.Duration, queuedTokens int, secondsPerToken float64) float64 {
	left := 0.0
	if queuedTokens > 0 {
		// Tokens whose first token is only late in being reported are left out.
		pending := min(queuedTokens, int(max(m.sent.Load()-m.passed.Load(), 0)))
		// Work that is late by some time is expected to take as long again, or an engine that hangs would look idle.
		left = min(math.Abs(m.streamedLeft(now, pending, secondsPerToken)), float64(pending)*secondsPerToken)
	}
	return left + m.UnstreamedLeft(now)
}

// streamedLeft is the time that the queued tokens should still take. It is negative when they are late.
func (m *Prefill) streamedLeft(now time.Duration, queuedTokens int, secondsPerToken float64) float64 {
	return float64(queuedTokens)*secondsPerToken - max(Seconds(now-time.Duration(m.since.Load())), 0)
}

// HoldFor is how much longer the backlog is worth holding requests for. Only first tokens that are
// really awaited count, on an engine whose speed is known: a wrong guess must not stall traffic.
func (m *Prefill) HoldFor(now time.Duration, queuedTokens int) time.Duration {
	if queuedTokens < StepTokens || m.serial.Load() <= 0 {
		return 0
	}
	rate := m.Rate(now)
	if rate == 0 {
		return 0
	}
	return Duration(max(m.streamedLeft(now, queuedTokens, 1/rate)-m.lead(rate), 0))
}

// lead is the backlog, in seconds, at which the engine is sent more.
//
// An engine may be faster with several prompts than with one: it tokenizes one while it prefills
// another, or is several engines behind one address. Feeding it twice the overlap seen so far lets the
// overlap grow until the engine is really saturated. A fixed lead would starve it, and then learn the
// starved rate.
func (m *Prefill) lead(rate float64) float64 {
	lead := max(leadTokens/rate, minLeadSeconds)
	if tokens, alone := m.alone.get(); tokens > 0 {
		lead = max(lead, alone*leadShare) + 2*max(alone-tokens/rate, 0)
	}
	return lead
}

// UnstreamedLeft is the seconds that the prompts of non-streamed requests should still take.
func (m *Prefill) UnstreamedLeft(now time.Duration) float64 {
	return max(Seconds(time.Duration(m.unstreamedUntil.Load())-now), 0)
}

// AddUnstreamed books a non-streamed prefill, and returns when it should end.
func (m *Prefill) AddUnstreamed(now, takes time.Duration) time.Duration {
	for {
		until := m.unstreamedUntil.Load()
		end := max(time.Duration(until), now) + takes
		if m.unstreamedUntil.CompareAndSwap(until, int64(end)) {
			return end
		}
	}
}

// EndUnstreamed takes back the unused time of a non-streamed request that ended early, and all the
// time that is booked if it left the engine idle.
func (m *Prefill) EndUnstreamed(now, unused time.Duration, idle bool) {
	m.unstreamedUntil.Add(-int64(unused))
	if idle {
		m.unstreamedUntil.Store(int64(now))
	}
}

// A Start is the state that a streamed request found its engine in.
type Start struct {
	At     time.Duration
	Tokens int // its own, uncached

	aheadTokens int
	aheadFor    time.Duration // how long the engine had been working on them
	// passes is the Prefill's sent, if its first token will show that the engine is past all those tokens.
	passes int64
}

// Begin notes a streamed prompt that is about to join the queued tokens.
func (m *Prefill) Begin(now time.Duration, uncachedTokens, cachedTokens, queuedTokens int) Start {
	if queuedTokens == 0 {
		m.since.Store(int64(now))
	}
	start := Start{At: now, Tokens: uncachedTokens, aheadTokens: queuedTokens, aheadFor: max(now-time.Duration(m.since.Load()), 0)}
	sent := m.sent.Add(int64(uncachedTokens))
	// A prompt that is mostly cached may share the prefix that those ahead are computing, and can't end before that.
	if 2*cachedTokens > queuedTokens && cachedTokens > uncachedTokens {
		start.passes = sent
	}
	return start
}

// Credit puts the engine's recent time down to a prefill that gives no sample. Otherwise it would count as
// progress on those behind, and an engine whose clients all leave would seem to have no backlog.
func (m *Prefill) Credit(now time.Duration, tokens int) {
	if rate, since := m.Rate(now), m.since.Load(); rate > 0 {
		m.since.CompareAndSwap(since, min(since+int64(Duration(float64(tokens)/rate)), int64(now)))
	}
}

// Finish learns from a first token that ended a prefill of the given size, and left queuedTokens.
func (m *Prefill) Finish(now time.Duration, tokens, queuedTokens int, start Start) {
	if tokens < MinTokens && start.aheadTokens > 0 && queuedTokens >= MinTokens {
		// It may have shared a step with a long prompt whose first token is yet to be reported. The time is that one's.
		m.Credit(now, tokens)
	} else {
		m.sample(now, tokens, start)
	}
	if start.passes > m.passed.Load() {
		m.passed.Store(start.passes)
	}
	m.voteSerial(now, tokens, start)
}

func (m *Prefill) sample(now time.Duration, tokens int, start Start) {
	began := max(time.Duration(m.since.Swap(int64(now))), start.At)
	if tokens >= MinTokens && time.Duration(m.unstreamedUntil.Load()) <= began {
		if now-time.Duration(m.sampledAt.Swap(int64(now))) > RateLifetime {
			m.busy.samples.Store(min(m.busy.samples.Load(), minRateSamples))
		}
		m.busy.add(tokens, now-began)
		if start.aheadTokens == 0 {
			m.alone.add(tokens, now-start.At)
		}
	}
}

// voteSerial judges a request that had serialDepth typical prompts ahead of it. On a serial engine it
// waits for about that long, and on a parallel one for under half of it.
func (m *Prefill) voteSerial(now time.Duration, tokens int, start Start) {
	const serialDepth, leastVotes, mostVotes = 3.0, -2, 8
	typicalTokens, typicalSeconds := m.alone.get()
	if typicalTokens == 0 || float64(start.aheadTokens)/typicalTokens-Seconds(start.aheadFor)/typicalSeconds < serialDepth {
		return
	}
	vote := int32(-1)
	if Seconds(now-start.At)/typicalSeconds-float64(tokens)/typicalTokens > serialDepth/2 {
		vote = 1
	}
	m.serial.Store(min(max(m.serial.Load()+vote, leastVotes), mostVotes))
}
