package replay

import (
	"math"
	"slices"
	"time"
)

// A Result is what one replay measured. Times are in the trace's seconds, however it was compressed.
type Result struct {
	Rule        string  `json:"rule"`
	Pace        float64 `json:"pace"`
	Requests    int     `json:"requests"` // that succeeded; the other figures cover only these
	Failed      int     `json:"failed"`
	FirstError  string  `json:"first_error,omitempty"`
	FailedAfter float64 `json:"failed_after_seconds"` // the mean time that a failure took
	Seconds     float64 `json:"seconds"`              // until the last answer ended, less a closed loop's warm-up

	ClosedLoop     float64 `json:"closed_loop,omitempty"` // the load, as a multiple of the fleet's cache
	TurnsPerSecond float64 `json:"turns_per_second"`
	Retries        int     `json:"retries,omitempty"` // attempts of a closed loop that were refused or given up

	HitRate float64 `json:"hit_rate"` // cached tokens over prompt tokens
	TTFTP50 float64 `json:"ttft_p50_seconds"`
	TTFTP90 float64 `json:"ttft_p90_seconds"`
	TTFTP99 float64 `json:"ttft_p99_seconds"`
	TTFTMax float64 `json:"ttft_max_seconds"`
	// The share of requests that waited for room in a cache, and their median wait. They are measured only in virtual time.
	CacheWaitShare float64 `json:"cache_wait_share"`
	CacheWaitP50   float64 `json:"cache_wait_p50_seconds"`
	// InterToken is the mean gap between output tokens, over all tokens.
	InterToken float64 `json:"inter_token_seconds"`
	// PerEngine counts the requests that each engine served.
	PerEngine []int `json:"per_engine"`
	// Overestimate is the share of prompt tokens that the rule expected to be cached, and were not.
	// It is measured only in virtual time.
	Overestimate float64 `json:"overestimate"`
}

type tally struct {
	ttft, cacheWaits                    []float64
	prompt, cached, gaps, overestimated int
	decoding, failing                   time.Duration
	perEngine                           []int
	failed, retries                     int
	firstError                          string
}

func (t *tally) add(ttft, decoding time.Duration, promptTokens, cachedTokens, outputTokens int) {
	t.ttft = append(t.ttft, ttft.Seconds())
	t.prompt += promptTokens
	t.cached += cachedTokens
	t.gaps += max(outputTokens-1, 0)
	t.decoding += decoding
}

func (t *tally) fail(err error, after time.Duration) {
	t.failing += after
	if t.failed++; t.failed == 1 {
		t.firstError = err.Error()
	}
}

func (t *tally) result(rule string, pace float64, took time.Duration) Result {
	r := Result{Rule: rule, Pace: pace, Requests: len(t.ttft), Failed: t.failed, FirstError: t.firstError, PerEngine: t.perEngine}
	r.Seconds, r.FailedAfter = took.Seconds(), t.failing.Seconds()/float64(max(t.failed, 1))
	r.Retries = t.retries
	if len(t.ttft) == 0 {
		return r
	}
	slices.Sort(t.ttft)
	rank := func(p float64) float64 { return t.ttft[int(math.Ceil(p*float64(len(t.ttft))))-1] }
	r.TTFTP50, r.TTFTP90, r.TTFTP99 = rank(0.5), rank(0.9), rank(0.99)
	r.TTFTMax, r.TurnsPerSecond = rank(1), float64(r.Requests)/r.Seconds
	if n := len(t.cacheWaits); n > 0 {
		slices.Sort(t.cacheWaits)
		r.CacheWaitShare, r.CacheWaitP50 = float64(n)/float64(r.Requests), t.cacheWaits[n/2]
	}
	r.HitRate = float64(t.cached) / float64(max(t.prompt, 1))
	r.Overestimate = float64(t.overestimated) / float64(max(t.prompt, 1))
	r.InterToken = t.decoding.Seconds() / float64(max(t.gaps, 1))
	return r
}
