package record

import (
	"fmt"
	"sync/atomic"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/l7/openai"
)

// requestMetrics count whole requests. No label's value comes from a client.
type requestMetrics struct {
	set *metrics.Set
	// requests caches counters by route and status. The last row is for unknown paths.
	requests [openai.RouteCount + 1][600]atomic.Pointer[metrics.Counter]

	ttft, duration *metrics.PrometheusHistogram
	streamErrors   *metrics.Counter
}

func newRequestMetrics(set *metrics.Set) *requestMetrics {
	seconds := []float64{0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600}
	m := &requestMetrics{
		set:          set,
		ttft:         set.GetOrCreatePrometheusHistogramExt("warmpath_ttft_seconds", seconds),
		duration:     set.GetOrCreatePrometheusHistogramExt("warmpath_request_duration_seconds", seconds),
		streamErrors: set.GetOrCreateCounter("warmpath_stream_errors_total"),
	}
	// Series that exist from the start let a rate see their first event.
	m.request(&openai.Routes()[0], 200)
	for _, by := range []EndedBy{EndedEngine, EndedTimeout, EndedClient, EndedBalancer} {
		m.cut(by)
	}
	return m
}

func (m *requestMetrics) cut(by EndedBy) *metrics.Counter {
	return m.set.GetOrCreateCounter(`warmpath_responses_cut_total{by="` + string(by) + `"}`)
}

func (m *requestMetrics) request(route *openai.Route, status int) *metrics.Counter {
	row, name := openai.RouteCount, "unknown"
	if route != nil {
		row, name = route.Index, route.Name
	}
	status = min(status, 599)
	slot := &m.requests[row][status]
	counter := slot.Load()
	if counter == nil {
		counter = m.set.GetOrCreateCounter(fmt.Sprintf(`warmpath_requests_total{route=%q,status="%d"}`, name, status))
		slot.Store(counter)
	}
	return counter
}

func (m *requestMetrics) add(r *Record) {
	m.request(r.Route, r.Status).Inc()
	if r.Attempts > 0 {
		m.duration.Update(r.Duration.Seconds())
	}
	switch {
	case r.Error != "":
		m.set.GetOrCreateCounter(`warmpath_refusals_total{code="` + r.Error + `"}`).Inc()
	case r.StreamError != 0:
		m.streamErrors.Inc()
	case r.EndedBy != EndedComplete && r.Status/100 == 2:
		m.cut(r.EndedBy).Inc()
	}
}
