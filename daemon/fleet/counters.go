package fleet

import (
	"errors"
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

// note keeps and counts a probe's outcome. The caller holds mu.
func (e *engine) note(kind probeKind, err error) {
	e.errors[kind] = err
	switch {
	case err == nil:
		e.lastAnswer = time.Now()
	case probe.Absent(err), errors.Is(err, probe.ErrNoMetrics), errors.Is(err, probe.ErrSleeping):
	case probe.Refused(err) && kind != probeHealth && e.metadataFresh:
		e.healthDue.fire()
		fallthrough
	default:
		e.fleet.counters.failures[kind].Inc()
		e.logger.Debug("probe failed", "probe", kind, "cause", err)
	}
}
