package proxy

import (
	"fmt"
	"sync/atomic"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/l7/openai"
)

// statusClientLeft stands in the log and the metrics for a client that left before its response.
const statusClientLeft = 499

// meters are the proxy's metrics. No label's value comes from a client.
type meters struct {
	set *metrics.Set
	// requests caches counters by route and status. The last row is for unknown paths.
	requests [openai.RouteCount + 1][600]atomic.Pointer[metrics.Counter]

	ttft, duration                                          *metrics.PrometheusHistogram
	panics, staleConnections, retriesRefused, ownerSearches *metrics.Counter
}

func newMeters(set *metrics.Set) *meters {
	seconds := []float64{0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600}
	m := &meters{
		set:              set,
		ttft:             set.GetOrCreatePrometheusHistogramExt("warmpath_ttft_seconds", seconds),
		duration:         set.GetOrCreatePrometheusHistogramExt("warmpath_request_duration_seconds", seconds),
		panics:           set.GetOrCreateCounter("warmpath_panics_total"),
		staleConnections: set.GetOrCreateCounter("warmpath_stale_connections_total"),
		retriesRefused:   set.GetOrCreateCounter("warmpath_retry_budget_exhausted_total"),
		ownerSearches:    set.GetOrCreateCounter("warmpath_response_owner_searches_total"),
	}
	// Series that exist from the start let a rate see their first event.
	m.request(&openai.Routes()[0], 200)
	for _, by := range []EndedBy{EndedEngine, EndedTimeout, EndedClient, EndedBalancer} {
		m.counter("warmpath_responses_cut_total", "by", string(by))
	}
	for _, kind := range []faultKind{faultConnect, faultBroken, faultTimeout, faultStatus} {
		m.counter("warmpath_retries_total", "reason", string(kind))
		m.counter("warmpath_attempt_failures_total", "reason", string(kind))
	}
	m.counter("warmpath_ejections_total", "reason", "stall")
	m.counter("warmpath_ejections_total", "reason", "failures")
	return m
}

func (m *meters) counter(name, label, value string) *metrics.Counter {
	return m.set.GetOrCreateCounter(name + "{" + label + `="` + value + `"}`)
}

// count is for events that are rare enough for a lookup by name.
func (m *meters) count(name, label, value string) { m.counter(name, label, value).Inc() }

func (m *meters) request(route *openai.Route, status int) *metrics.Counter {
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

// observe accounts for a request that has ended.
func (x *exchange) observe() {
	r, m := &x.record, x.proxy.meters
	r.Duration = x.elapsed()
	r.Peer = x.client.Peer()
	r.idLength = uint8(copy(r.id[:], x.id))
	if x.route != nil {
		r.Route = x.route.Name
	}
	if r.CachedTokens = -1; x.usage.CachedKnown {
		r.CachedTokens = x.usage.CachedTokens
	}
	if x.usage.PromptTokens > 0 {
		r.PromptTokens = x.usage.PromptTokens
	}
	m.request(x.route, r.Status).Inc()
	if r.Attempts > 0 {
		m.duration.Update(r.Duration.Seconds())
	}
	switch {
	case r.Error != "":
		m.count("warmpath_refusals_total", "code", r.Error)
	case r.EndedBy != EndedComplete && x.started && r.Status/100 == 2:
		m.count("warmpath_responses_cut_total", "by", string(r.EndedBy))
	}
	x.proxy.journal.add(r)
}
