package scheduler

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
)

type schedulerMetrics struct {
	scheduling, queueing, cacheWait *histogram

	decisions                       [len(affinityNames)]*metrics.Counter
	prompt, best, predicted         *metrics.Counter
	confirmedPrompt, confirmedCache *metrics.Counter
	full, timedOut, abandoned, shed *metrics.Counter
}

func newSchedulerMetrics(set *metrics.Set, s *Scheduler) *schedulerMetrics {
	if set == nil {
		set = metrics.NewSet()
	}
	const us, ms = time.Microsecond, time.Millisecond
	m := &schedulerMetrics{
		scheduling: newHistogram(set, "warmpath_schedule_duration_seconds",
			2*us, 5*us, 10*us, 20*us, 50*us, 100*us, 250*us, ms, 10*ms),
		queueing: newHistogram(set, "warmpath_queue_duration_seconds",
			ms, 10*ms, 50*ms, 100*ms, 250*ms, 500*ms, 1000*ms, 2500*ms, 5000*ms, 10000*ms, 30000*ms, time.Minute),
		cacheWait: newHistogram(set, "warmpath_cache_wait_duration_seconds",
			100*ms, time.Second, 5*time.Second, 15*time.Second, 30*time.Second, time.Minute, 2*time.Minute, 5*time.Minute),
		prompt:          set.NewCounter("warmpath_prompt_tokens_total"),
		best:            set.NewCounter("warmpath_cache_best_tokens_total"),
		predicted:       set.NewCounter("warmpath_cache_predicted_tokens_total"),
		confirmedPrompt: set.NewCounter("warmpath_cache_confirmed_prompt_tokens_total"),
		confirmedCache:  set.NewCounter("warmpath_cache_confirmed_tokens_total"),
		full:            set.NewCounter(`warmpath_queue_dropped_total{reason="full"}`),
		timedOut:        set.NewCounter(`warmpath_queue_dropped_total{reason="timeout"}`),
		abandoned:       set.NewCounter(`warmpath_queue_dropped_total{reason="client_gone"}`),
		shed:            set.NewCounter(`warmpath_queue_dropped_total{reason="shed"}`),
	}
	for affinity, name := range affinityNames {
		m.decisions[affinity] = set.NewCounter(fmt.Sprintf("warmpath_placements_total{affinity=%q}", name))
	}
	set.NewGauge("warmpath_queue_requests", func() float64 { return float64(s.Queued()) })
	set.NewGauge("warmpath_cache_wait_requests", func() float64 { return float64(s.room.inCacheLines.Load()) })
	set.NewGauge("warmpath_cache_missing_tokens", func() (tokens float64) {
		for _, shortage := range s.CacheShortages() {
			tokens += float64(shortage.MissingTokens)
		}
		return tokens
	})
	return m
}

func (m *schedulerMetrics) placed(t *Ticket) {
	if t.guest {
		return
	}
	totals := &t.Endpoint.totals
	m.decisions[t.Affinity].Inc()
	totals.requests.Add(1)
	countTokens(m.prompt, &totals.prompt, t.promptTokens)
	countTokens(m.best, &totals.best, t.BestTokens)
	countTokens(m.predicted, &totals.predicted, t.PredictedTokens)
}

func (m *schedulerMetrics) confirmed(e *Endpoint, promptTokens, cachedTokens int) {
	countTokens(m.confirmedPrompt, &e.totals.confirmedPrompt, promptTokens)
	countTokens(m.confirmedCache, &e.totals.confirmed, cachedTokens)
}

func countTokens(fleet *metrics.Counter, endpoint *atomic.Uint64, tokens int) {
	if tokens > 0 {
		fleet.Add(tokens)
		endpoint.Add(uint64(tokens))
	}
}

func (m *schedulerMetrics) refused(cause error) {
	if errors.Is(cause, ErrQueueTimeout) {
		m.timedOut.Inc()
	} else {
		m.full.Inc()
	}
}

// A histogram is a Prometheus histogram of durations. The library's own take a mutex on every update.
type histogram struct {
	name   string
	bounds []time.Duration
	counts []atomic.Uint64 // one per bound, and one for the rest
	sum    atomic.Int64
}

func newHistogram(set *metrics.Set, name string, bounds ...time.Duration) *histogram {
	h := &histogram{name: name, bounds: bounds, counts: make([]atomic.Uint64, len(bounds)+1)}
	set.RegisterMetricsWriter(h.write)
	return h
}

func (h *histogram) observe(d time.Duration) {
	i := 0
	for i < len(h.bounds) && d > h.bounds[i] {
		i++
	}
	h.counts[i].Add(1)
	if d > 0 {
		h.sum.Add(int64(d))
	}
}

func (h *histogram) write(w io.Writer) {
	metrics.WriteMetadataIfNeeded(w, h.name, "histogram")
	var count uint64
	for i, bound := range h.bounds {
		count += h.counts[i].Load()
		fmt.Fprintf(w, "%s_bucket{le=\"%g\"} %d\n", h.name, bound.Seconds(), count)
	}
	count += h.counts[len(h.bounds)].Load()
	fmt.Fprintf(w, "%s_bucket{le=\"+Inf\"} %d\n", h.name, count)
	fmt.Fprintf(w, "%s_sum %g\n%s_count %d\n", h.name, time.Duration(h.sum.Load()).Seconds(), h.name, count)
}
