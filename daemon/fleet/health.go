package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"warmpath/daemon/fleet/probe"
)

// extrasTimeout bounds how long an engine's metrics or OpenAPI document can delay its first request.
const extrasTimeout = 2 * time.Second

// HealthPaths lists the routes that tell an engine's health, of which the first that it has counts.
// SGLang's /health would make it generate.
func HealthPaths(configured string, kind probe.Kind) []string {
	switch {
	case configured != "":
		return []string{configured}
	case kind == probe.SGLang:
		return []string{"/ready", "/v1/models"}
	}
	return []string{"/health", "/v1/models"}
}

func (e *engine) checkHealth(v view) {
	if !v.met && !e.meet(v) {
		return
	}
	e.fleet.mu.Lock()
	paths, i := HealthPaths(e.spec.HealthPath, e.kind()), e.healthRoutes
	e.fleet.mu.Unlock()

	asked := time.Now()
	ctx, cancel := context.WithTimeout(e.ctx, v.probes.Timeout)
	defer cancel()
	i = min(i, len(paths)-1)
	err := v.client.Health(ctx, paths[i])
	for ; probe.Absent(err) && i+1 < len(paths); i++ {
		err = v.client.Health(ctx, paths[i+1])
	}
	e.record(func() {
		if err == nil {
			e.healthRoutes = i
		}
		e.note(probeHealth, err)
		e.judge(err, asked)
	})
}

// meet reads all the metadata of an engine that is new or was down, and reports whether it could.
func (e *engine) meet(v view) (met bool) {
	asked := time.Now()
	ctx, cancel := context.WithTimeout(e.ctx, v.probes.Timeout)
	defer cancel()
	catalogue, err := v.client.Models(ctx)
	e.record(func() {
		e.note(probeModels, err)
		// An engine need not list its models: it then takes the declared ones, or any.
		met = err == nil || probe.Absent(err) || len(e.spec.Models) > 0 && probe.Answered(err) && !e.refusesKey(err)
		if met {
			e.catalogue, e.routesKnown, e.healthRoutes = catalogue, false, 0
		} else {
			e.judge(err, asked)
		}
	})
	if !met {
		return false
	}
	v.probes.Timeout = min(v.probes.Timeout, extrasTimeout)
	var extras sync.WaitGroup
	extras.Go(func() { e.checkRoutes(v) })
	e.checkLoad(v)
	extras.Wait()
	e.record(func() {
		if e.vanished {
			// Its metrics didn't settle the matter, and a closed port nearly always means a new process.
			e.restarted()
		}
		e.met = true
	})
	e.agreementDue.ring()
	return true
}

// judge updates the engine's health from a probe that began at asked. The caller holds mu.
func (e *engine) judge(err error, asked time.Time) {
	switch {
	case probe.OurFault(err):
	case err == nil:
		e.strikes = 0
		e.setHealth(e.met, e.reason)
	case probe.Refused(err):
		e.vanished = !e.heard.IsZero()
		e.met = false
		e.setHealth(false, "nothing listens at its address")
	case !probe.Answered(err) && e.met && e.aliveSince(asked.Add(-e.probes.Interval)):
		// Long prefills starve an engine's HTTP server. One that is frozen is left to the proxy,
		// which sees that its requests get nowhere.
		e.strikes = 0
		e.setHealth(true, "")
	default:
		if errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("no answer to probes within %s, and no progress", e.probes.Timeout)
		}
		if e.strikes++; e.strikes >= e.probes.Failures || !e.healthy {
			e.met = e.met && !probe.Answered(err)
			e.setHealth(false, err.Error())
		}
	}
}

// refusesKey reports whether every request would be refused too. vLLM's /health takes no key, so it can't tell.
func (e *engine) refusesKey(err error) bool { return probe.Unauthorized(err) && e.spec.APIKey != nil }

func (e *engine) aliveSince(t time.Time) bool {
	return e.heard.After(t) || slices.ContainsFunc(e.ranks, func(r *rank) bool { return r.target.LastProgress().After(t) })
}

func (e *engine) setHealth(healthy bool, reason string) {
	first := e.starting()
	if first {
		close(e.judged)
	}
	switch {
	case healthy && !e.healthy:
		e.logger.Info("endpoint is healthy", "engine", e.kind(), "models", len(e.models()))
		// Slow start is for an engine that failed, not for one that merely came up after the balancer.
		if e.served {
			for _, r := range e.ranks {
				r.target.Recovered()
			}
			e.modelsDue.ring()
		}
		e.served = true
	case !healthy && (e.healthy || first):
		e.logger.Warn("endpoint is unhealthy", "cause", reason)
	}
	if e.healthy, e.reason = healthy, reason; healthy {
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
	e.vanished, e.routesKnown, e.healthRoutes = false, false, 0
	for _, r := range e.ranks {
		r.target.Restarted()
	}
	e.modelsDue.ring()
	e.agreementDue.ring()
}
