package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"warmpath/daemon/fleet/probe"
	"warmpath/l7/dialect"
	"warmpath/l7/rawio"
)

// healthPaths lists the routes that tell an engine's health, of which the first that it has counts.
func healthPaths(configured string, kind dialect.Make) []string {
	if configured != "" {
		return []string{configured}
	}
	return []string{cmp.Or(kind.Dialect().Probes.HealthPath, "/health"), "/v1/models"}
}

// checkHealth probes the engine, after reading its metadata if that is out of date.
func (e *engine) checkHealth(in probeInput) time.Duration {
	if in.metadataFresh || e.readMetadata(in) {
		e.readHealth(e.probeInput())
	}
	e.fleet.mu.Lock()
	defer e.fleet.mu.Unlock()
	if e.kind().Dialect().Probes.LogsRequests && !e.metadataFresh && probe.Answered(e.errors[probeModels]) {
		// It is up, and has no model yet.
		return in.probes.ModelsInterval
	}
	return in.probes.Interval
}

// connectionSuffices reports whether to spare an engine's log a health probe. While it answers the readings
// of its models, it is enough that its port stays open. The caller holds mu.
func (e *engine) connectionSuffices() bool {
	return e.kind().Dialect().Probes.LogsRequests && e.spec.HealthPath == "" && !strings.HasPrefix(e.url, "https:") &&
		e.healthy && e.failures == 0 && e.errors[probeModels] == nil
}

func (e *engine) readHealth(in probeInput) {
	e.fleet.mu.Lock()
	paths := healthPaths(e.spec.HealthPath, e.kind())
	i := min(e.absentHealthPaths, len(paths)-1)
	quiet := e.connectionSuffices()
	e.fleet.mu.Unlock()

	asked := time.Now()
	ctx, cancel := context.WithTimeout(e.ctx, in.probes.Timeout)
	defer cancel()
	if quiet && in.client.Connect(ctx) == nil {
		return
	}
	err := in.client.Health(ctx, paths[i])
	for ; probe.Absent(err) && i+1 < len(paths); i++ {
		err = in.client.Health(ctx, paths[i+1])
	}
	e.record(func() {
		if err == nil {
			e.absentHealthPaths = i
		}
		e.note(probeHealth, err)
		e.judge(err, asked)
	})
}

// judge updates the engine's health from a probe that began at asked. The caller holds mu.
func (e *engine) judge(err error, asked time.Time) {
	switch {
	case probe.OurFault(err):
	case errors.Is(err, context.DeadlineExceeded) && time.Since(asked) > e.probes.Timeout+rawio.PauseThreshold && !e.starting():
		// A timeout that is noticed this late was this process's own pause.
	case err == nil:
		e.failures = 0
		e.setHealth(e.metadataFresh, e.reason)
	case probe.Refused(err):
		e.portClosed = !e.lastAnswer.IsZero()
		e.metadataFresh = false
		e.setHealth(false, "nothing listens at its address")
	case !probe.Answered(err) && e.metadataFresh && e.aliveSince(asked.Add(-e.probes.Interval)):
		// Long prefills starve an engine's HTTP server. One that is frozen is left to routing,
		// which sees that its requests get nowhere.
		e.failures = 0
		e.setHealth(true, "")
	default:
		if errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("no answer to probes within %s, and no progress", e.probes.Timeout)
		}
		e.failures++
		if e.failures >= e.probes.Failures || !e.healthy {
			e.metadataFresh = e.metadataFresh && !probe.Answered(err)
			e.setHealth(false, err.Error())
		}
	}
}

// refusesKey reports whether every request would be refused too. vLLM's /health takes no key, so it can't tell.
func (e *engine) refusesKey(err error) bool { return probe.Unauthorized(err) && e.spec.APIKey != nil }

func (e *engine) aliveSince(t time.Time) bool {
	return e.lastAnswer.After(t) || slices.ContainsFunc(e.ranks, func(r *rank) bool { return r.target.Health().Quiet() < time.Since(t) })
}

func (e *engine) setHealth(healthy bool, reason string) {
	first := e.starting()
	if first {
		close(e.judged)
	}
	switch {
	case healthy && !e.healthy:
		e.logger.Info("endpoint is healthy", "engine", e.kind(), "models", len(e.models))
		// Slow start is for an engine that failed, not for one that merely came up after the balancer.
		if e.wasHealthy {
			for _, r := range e.ranks {
				r.target.Health().Recovered()
			}
			e.modelsDue.fire()
		}
		e.wasHealthy = true
	case !healthy && (e.healthy || first):
		e.logger.Warn("endpoint is unhealthy", "cause", reason)
	}
	e.healthy, e.reason = healthy, reason
	if healthy {
		e.reason = ""
	}
}

func (e *engine) starting() bool {
	select {
	case <-e.judged:
		return false
	default:
		return true
	}
}

// restarted forgets all that belonged to the engine's previous process. The caller holds mu.
func (e *engine) restarted() {
	e.logger.Info("endpoint restarted; forgetting its cache")
	e.fleet.counters.restarts.Inc()
	e.restarts++
	e.portClosed, e.routesKnown, e.absentHealthPaths = false, false, 0
	for _, r := range e.ranks {
		r.target.Restarted()
	}
	e.modelsDue.fire()
	e.agreementDue.fire()
}
