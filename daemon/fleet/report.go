package fleet

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/fleet/probe"
	"warmpath/guards/health"
	"warmpath/l7/label"
	"warmpath/scheduler"
)

// reading is one endpoint at one moment.
type reading struct {
	api.Endpoint
	stats   scheduler.Stats
	health  health.Report
	healthy bool
	drained bool
	// models is shared with the engine. Metrics need no copy of it.
	models []probe.Model
}

func (f *Fleet) read(urls []string) []reading {
	f.mu.Lock()
	defer f.mu.Unlock()
	var readings []reading
	for _, url := range urls {
		if e := f.engines[url]; e != nil {
			for _, r := range e.ranks {
				readings = append(readings, e.read(r))
			}
		}
	}
	return readings
}

func (e *engine) read(r *rank) reading {
	// The drain is read first: once an endpoint is closed, its count can only fall.
	now := reading{drained: r.target.Closed(), stats: r.target.Stats(), health: r.target.Health().Report()}
	now.Endpoint = api.Endpoint{
		ID: r.target.ID(), URL: e.url, Source: e.spec.Source, Engine: string(e.kind()),
		Pool: strings.Join(e.spec.Pool, ","), Role: e.spec.Role, Models: []string{},
		Inflight: now.stats.Inflight, CacheTokens: now.stats.CacheTokens, Restarts: e.restarts,
		Requests: now.stats.Requests, Failures: now.health.Failures, Reason: e.reason,
	}
	if r.number != whole {
		now.Rank = new(r.number)
	}
	now.healthy = e.serving()
	switch status := now.health.Status; {
	case !e.healthy:
	case e.sleep.asleep:
		now.Reason = AsleepReason
	case now.health.Stalled || status == health.Ejected:
		now.healthy, now.Reason = false, "ejected: "+now.health.Cause
	case status == health.BackingOff:
		now.Reason = "backing off: " + now.health.Cause
	case status == health.TrialDue:
		now.Reason = "on trial after: " + now.health.Cause
	case e.catalogue.Sleeping:
		now.Reason = probe.ErrSleeping.Error()
	}
	switch {
	case now.drained && now.Inflight > 0:
		now.State = api.StateDraining
	case now.drained:
		now.State = api.StateDrained
	case now.healthy:
		now.State = api.StateHealthy
	case e.starting():
		now.State = api.StateStarting
	default:
		now.State = api.StateUnhealthy
	}
	if load, found := r.loadIn(e.scrape); found && now.stats.Scraped {
		now.Load = &api.Load{Running: load.Running, Waiting: load.Waiting, KVUsage: load.KVUsage}
	}
	if prompt := now.stats.ConfirmedPromptTokens; prompt > 0 {
		now.HitRate = new(float64(now.stats.ConfirmedTokens) / float64(prompt))
	}
	if p50, p90 := r.target.TTFT(); p50 > 0 {
		now.TTFT = &api.Latency{P50Millis: Millis(p50), P90Millis: Millis(p90)}
	}
	now.KVEvents, now.Tokenizers, now.models = r.events.status(), e.verdicts(), e.models
	return now
}

func (e *engine) verdicts() map[string]api.Agreement {
	verdicts := make(map[string]api.Agreement, len(e.agreements))
	for model, a := range e.agreements {
		verdicts[model] = a.Agreement
	}
	return verdicts
}

// Millis is a duration as the API gives it.
func Millis(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// Endpoints describes the endpoints at these URLs, each engine's in order of rank.
func (f *Fleet) Endpoints(urls []string) []api.Endpoint {
	endpoints := []api.Endpoint{}
	for _, r := range f.read(urls) {
		for _, model := range r.models {
			if model.Parent == "" {
				r.Models = append(r.Models, model.ID)
			} else {
				r.Adapters = append(r.Adapters, model.ID)
			}
		}
		endpoints = append(endpoints, r.Endpoint)
	}
	return endpoints
}

// WriteMetrics writes each endpoint's series. None is registered anywhere, so they go with their endpoint.
func (f *Fleet) WriteMetrics(w io.Writer) {
	readings := f.read(f.URLs())
	// The lines of one metric must stand together. A value below 0 stands for no series.
	write := func(name string, value func(r *reading) float64) {
		for i := range readings {
			if v := value(&readings[i]); v >= 0 {
				metrics.WriteGaugeFloat64(w, fmt.Sprintf("warmpath_endpoint_%s{%s}", name, label.Pair("endpoint", readings[i].ID)), v)
			}
		}
	}
	load := func(r *reading) *api.Load { return cmp.Or(r.Load, &api.Load{Running: -1, Waiting: -1, KVUsage: -1}) }
	write("inflight", func(r *reading) float64 { return float64(r.Inflight) })
	write("healthy", func(r *reading) float64 { return Flag(r.healthy) })
	write("drained", func(r *reading) float64 { return Flag(r.drained) })
	write("requests_total", func(r *reading) float64 { return float64(r.Requests) })
	write("failures_total", func(r *reading) float64 { return float64(r.Failures) })
	write("prompt_tokens_total", func(r *reading) float64 { return float64(r.stats.ConfirmedPromptTokens) })
	write("cached_tokens_total", func(r *reading) float64 { return float64(r.stats.ConfirmedTokens) })
	write("queued_prefill_tokens", func(r *reading) float64 { return float64(r.stats.QueuedPrefillTokens) })
	write("prefill_tokens_per_second", func(r *reading) float64 { return cmp.Or(r.stats.PrefillRate, -1) })
	write("cache_capacity_tokens", func(r *reading) float64 { return float64(r.CacheTokens) })
	write("engine_running", func(r *reading) float64 { return float64(load(r).Running) })
	write("engine_waiting", func(r *reading) float64 { return float64(load(r).Waiting) })
	write("engine_kv_usage", func(r *reading) float64 { return load(r).KVUsage })
	write("tokenizer_differs", func(r *reading) float64 {
		for _, a := range r.Tokenizers {
			if a.Verdict == api.VerdictDiffers {
				return 1
			}
		}
		return 0
	})
}

// Flag is a truth as metrics give it.
func Flag(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}
