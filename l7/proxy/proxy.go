// Package proxy carries one request from a client to the right engine, and its response back.
//
// A request reads top to bottom in exchange.go: it is screened (access.go), decoded and given a
// model (choose.go), counted (tokens.go) and narrowed to the endpoints that may take it
// (candidates.go). Each attempt (attempt.go) holds one leg (leg.go), or two when prefill and decode
// are split (split.go), and ends by relaying the response (relay.go).
package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/bpf/relay"
	"warmpath/l7/openai"
	"warmpath/scheduler"
	"warmpath/tokenpool"
)

// Options configure a Proxy. Only Scheduler is required.
type Options struct {
	Scheduler *scheduler.Scheduler
	Tokens    *tokenpool.Pool
	// Relay, if set, carries the events of the streams that it can take.
	Relay   *relay.Relay
	Logger  *slog.Logger
	Metrics *metrics.Set
}

// Proxy is an edge.Handler. Run must be running for stalls, slow start and the access log.
type Proxy struct {
	opts Options
	// view is written by Publish.
	view atomic.Pointer[view]

	retries retryBudget
	owners  owners
	meters  *meters
	journal *journal

	exchanges, plans sync.Pool

	// beforeSend lets tests fail an attempt between its reservation and its first byte.
	beforeSend func(*Target) error
}

// New returns a proxy that has no endpoints until Publish.
func New(opts Options) *Proxy {
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	opts.Metrics = cmp.Or(opts.Metrics, metrics.NewSet())
	p := &Proxy{opts: opts, meters: newMeters(opts.Metrics), journal: newJournal(opts.Metrics)}
	p.exchanges.New = func() any { return &exchange{proxy: p} }
	p.plans.New = func() any { return new(plan) }
	p.view.Store(newView(&Snapshot{}))
	// sonic compiles an encoder on first use, which no request should wait for.
	openai.Quote("")
	return p
}

// Ready returns nil if some endpoint can take a request, and otherwise the reason.
func (p *Proxy) Ready() error {
	v := p.view.Load()
	for _, o := range v.everyone {
		if o.usable() && o.Role != RolePrefill {
			return nil
		}
	}
	return errors.New(whyNone(v.everyone))
}

// Run does the periodic work until ctx ends. It should outlast the last request.
func (p *Proxy) Run(ctx context.Context) {
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() { p.journal.run(ctx) })
	for {
		period := min(250*time.Millisecond, max(p.view.Load().Timeouts.Stall/4, time.Millisecond))
		select {
		case <-ctx.Done():
			return
		case now := <-time.After(period):
			v := p.view.Load()
			for _, m := range v.members {
				if m.Target.tick(now, period, &v.Timeouts) {
					p.ejected(m.Target, "stall", fmt.Errorf("it produced nothing for %s while requests waited", v.Timeouts.Stall))
				}
			}
		}
	}
}

func (p *Proxy) ejected(t *Target, reason string, cause error) {
	p.meters.count("warmpath_ejections_total", "reason", reason)
	p.opts.Logger.Warn("endpoint ejected", "endpoint", t.ID(), "cause", cause)
}
