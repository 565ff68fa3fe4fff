// Package proxy runs one request's attempts against engines.
//
// A request reads top to bottom in exchange.go. The router plans it, and leases an endpoint for each
// attempt (attempt.go). An attempt holds one leg (leg.go), or two when prefill and decode are split
// (split.go), and its response goes to the client through package stream (delivery.go). Further legs may
// continue a stream that has begun (resume.go).
package proxy

import (
	"cmp"
	"log/slog"
	"sync"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/l7/edge"
	"warmpath/l7/record"
	"warmpath/l7/router"
	"warmpath/l7/tracing"
)

// Options configure a Proxy. Tracer, Logger and Metrics may be nil.
type Options struct {
	Router   *router.Router
	Engines  *Engines
	Recorder *record.Recorder
	Tracer   *tracing.Tracer
	// Healthy is the answer to GET /health.
	Healthy func() bool
	Logger  *slog.Logger
	Metrics *metrics.Set
}

// Proxy is an edge.Handler.
type Proxy struct {
	opts    Options
	panics  *metrics.Counter
	resumes resumeCounters

	// Plans are pooled apart from exchanges, so that a long stream doesn't hold one.
	exchanges, plans sync.Pool
}

// New returns a proxy.
func New(opts Options) *Proxy {
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	opts.Metrics = cmp.Or(opts.Metrics, metrics.NewSet())
	p := &Proxy{opts: opts, panics: opts.Metrics.GetOrCreateCounter("warmpath_panics_total")}
	p.resumes = newResumeCounters(opts.Metrics)
	p.exchanges.New = func() any { return new(exchange) }
	p.plans.New = func() any { return new(router.Plan) }
	return p
}

// Screen implements edge.Handler, so that no body is buffered for a request that will be refused.
func (p *Proxy) Screen(r *edge.Request) bool {
	_, err := p.opts.Router.Authorize(&r.Request)
	return err == nil
}
