package fleet

import (
	"context"
	"log/slog"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"golang.org/x/sync/errgroup"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/fleet/probe"
	"warmpath/daemon/membership"
	"warmpath/l7/dialect"
	"warmpath/l7/router"
)

// inspectAtOnce bounds how many engines Inspect probes at a time.
const inspectAtOnce = 32

// Inspection is what one round of probes found of an engine.
type Inspection struct {
	membership.Endpoint
	Kind dialect.Make
	// Models is what the engine serves. If ModelsErr is no answer at all, nothing else was asked.
	Models    []probe.Model
	ModelsErr error
	// HealthPath is the route that tells its health.
	HealthPath string
	HealthErr  error
	// Scrape is nil after ScrapeErr.
	Scrape    *probe.Scrape
	ScrapeErr error
	// CacheTokens is the size of the first rank's cache as the engine tells it, or 0.
	CacheTokens int
	// Events has one entry for each rank, if KV events are configured.
	Events     []EventsInspection
	Agreements map[string]api.Agreement
}

// EventsInspection is the state of one rank's KV events.
type EventsInspection struct {
	Address string
	// Problem is empty if the publisher accepted a subscription, or if it is the one that connects. That
	// is not tried, because listening would take the events from a running balancer.
	Problem string
}

// Inspect puts a fleet's engines once through the probes that a Fleet repeats, and leaves nothing running.
func Inspect(ctx context.Context, wanted membership.Change, tokenizers Tokenizers) ([]Inspection, error) {
	f := New(Options{
		Publish: func([]router.Member, []*router.Target) {}, Tokenizers: tokenizers, Logger: slog.New(slog.DiscardHandler), Metrics: metrics.NewSet(),
	})
	defer f.Close()
	defer context.AfterFunc(ctx, f.cancel)()
	var engines []*engine
	for _, spec := range wanted.Endpoints {
		engines = append(engines, f.newEngine(spec, wanted.Probes))
	}
	each := func(step func(*engine)) {
		var group errgroup.Group
		group.SetLimit(inspectAtOnce)
		for _, e := range engines {
			group.Go(func() error { step(e); return nil })
		}
		_ = group.Wait() // No step fails.
	}
	each((*engine).probeOnce)

	// Shared sockets show only when the ranks of all engines are known.
	f.mu.Lock()
	for _, e := range engines {
		f.engines[e.url] = e
		e.arrangeRanks()
	}
	f.mu.Unlock()
	each((*engine).tryEvents)

	f.mu.Lock()
	defer f.mu.Unlock()
	inspections := make([]Inspection, len(engines))
	for i, e := range engines {
		inspections[i] = e.inspection()
	}
	return inspections, ctx.Err()
}

// probeOnce goes on after an error status from /v1/models, so that one check shows all that is wrong.
func (e *engine) probeOnce() {
	defer e.client.Close()
	e.resolveEventHosts(e.probeInput())
	if !e.readMetadata(e.probeInput()) {
		if !probe.Answered(e.errors[probeModels]) {
			return
		}
		e.readLoad(e.probeInput(), e.probes.Timeout)
	}
	e.readHealth(e.probeInput())
	e.checkAgreement(e.probeInput())
}

// tryEvents subscribes each rank to its publisher until the first attempt has ended, and notes any problem.
func (e *engine) tryEvents() {
	e.fleet.mu.Lock()
	for _, r := range e.ranks {
		r.events.problem = r.eventsProblem()
		if r.events.problem == "" && r.events.wanted.Connect != "" && (e.metadataFresh || probe.Answered(e.errors[probeModels])) {
			r.subscribe()
		}
	}
	e.fleet.mu.Unlock()
	ctx, cancel := context.WithTimeout(e.ctx, e.probes.Timeout)
	defer cancel()
	for _, r := range e.ranks {
		s := r.events.subscriber
		if s == nil {
			continue
		}
		for s.Connecting() && ctx.Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		if !s.Connected() {
			r.events.problem = r.eventOptions().Address() + ": " + s.Status()
		}
		r.events.stop()
	}
}

func (e *engine) inspection() Inspection {
	paths := healthPaths(e.spec.HealthPath, e.kind())
	found := Inspection{
		Endpoint: e.spec, Kind: e.kind(), Models: e.models, ModelsErr: e.errors[probeModels],
		HealthPath: paths[min(e.absentHealthPaths, len(paths)-1)], HealthErr: e.errors[probeHealth],
		Scrape: e.scrape, ScrapeErr: e.errors[probeMetrics], CacheTokens: e.reportedCacheTokens(e.ranks[0]), Agreements: e.verdicts(),
	}
	for _, r := range e.ranks {
		if e.spec.KVEvents != nil {
			found.Events = append(found.Events, EventsInspection{r.eventOptions().Address(), r.events.problem})
		}
	}
	return found
}
