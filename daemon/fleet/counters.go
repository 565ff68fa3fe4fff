package fleet

import (
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/daemon/fleet/probe"
)

// probeKind is a question that engines are asked, and its label in metrics.
type probeKind string

const (
	probeHealth    probeKind = "health"
	probeModels    probeKind = "models"
	probeRoutes    probeKind = "routes"
	probeMetrics   probeKind = "metrics"
	probeTokenizer probeKind = "tokenizer"
)

// llamaCppScrapePause leaves llama.cpp the quiet second that it needs to notice that the client of a
// request without streaming has gone. Each scrape is a task to it, and restarts that second.
const llamaCppScrapePause = 1500 * time.Millisecond

func (k probeKind) interval(v view) time.Duration {
	switch {
	case k == probeModels:
		return v.probes.ModelsInterval
	case k == probeMetrics && v.kind == probe.LlamaCpp:
		return max(v.probes.MetricsInterval, llamaCppScrapePause)
	case k == probeMetrics:
		return v.probes.MetricsInterval
	}
	return v.probes.Interval
}

// counters are the whole fleet's.
type counters struct {
	failures map[probeKind]*metrics.Counter
	restarts *metrics.Counter
}

func newCounters(set *metrics.Set) counters {
	c := counters{map[probeKind]*metrics.Counter{}, set.GetOrCreateCounter("warmpath_engine_restarts_total")}
	for _, kind := range []probeKind{probeHealth, probeModels, probeRoutes, probeMetrics, probeTokenizer} {
		c.failures[kind] = set.GetOrCreateCounter(`warmpath_probe_failures_total{probe="` + string(kind) + `"}`)
	}
	return c
}

// note counts a probe's outcome. The caller holds mu.
func (e *engine) note(kind probeKind, err error) {
	switch {
	case err == nil:
		e.heard = time.Now()
	case probe.Absent(err):
	case probe.Refused(err) && kind != probeHealth && e.met:
		e.healthDue.ring()
		fallthrough
	default:
		e.fleet.counters.failures[kind].Inc()
		e.logger.Debug("probe failed", "probe", kind, "cause", err)
	}
}
