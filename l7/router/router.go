// Package router turns a request into a leased endpoint, and learns from its outcome. It has no sockets.
//
// A caller takes a request through four steps:
//
//   - Router.Authorize judges its head (access.go).
//   - Router.Plan decodes it, chooses its model, hashes and counts its prompt, and narrows the fleet
//     to the endpoints that could serve it (plan.go, model.go, tokens.go, narrow.go). It applies the policy
//     of the key's tenant, and charges its limits (tenant.go, isolation.go, admission.go).
//   - Plan.Reserve takes a Lease on one of them, waiting if it must (reserve.go).
//   - Lease.Finish takes the attempt's Outcome, which drives release, health and learning (lease.go,
//     judge.go). Plan.Retry then says whether to reserve again (retry.go).
//
// The caller owns the Plan and the Lease, and may reuse them. A Lease outlives its Plan, so that a
// long stream holds nothing of its prompt.
package router

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/guards/quota"
	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// A Scheduler chooses among a request's candidates. *scheduler.Scheduler describes the methods.
type Scheduler interface {
	Acquire(ctx context.Context, request *scheduler.Request, ticket *scheduler.Ticket) error
	Recall(wanted func(*scheduler.Request) bool)
	Explain(request *scheduler.Request) scheduler.Explanation
}

// A Caller makes the router's own requests to engines. They run no model, so they take no lease,
// and their failures are not held against the endpoint.
type Caller interface {
	Call(ctx context.Context, to *Member, call Call) (status int, answer []byte, err error)
}

// A Call is one such request.
type Call struct {
	Method, Path string
	Body         []byte
	// Authorization is the client's, for engines that check clients themselves.
	Authorization string
	Timeouts      *Timeouts
}

// Options configure a Router. Scheduler, Tokenizer and Caller are required.
type Options struct {
	Scheduler Scheduler
	Tokenizer Tokenizer
	Caller    Caller
	// Ledger has the tenants' accounts, which Update configures. Quotas, if set, judges in its place.
	Ledger  *quota.Ledger
	Quotas  Quotas
	Logger  *slog.Logger
	Metrics *metrics.Set
}

// Router is safe for concurrent use. Run must be running for cooldowns, stalls and slow start.
type Router struct {
	opts Options
	// view is written by Update.
	view atomic.Pointer[view]

	// avoiding is set by a lease once some endpoint has been avoided for the route.
	avoiding [openai.RouteCount]atomic.Bool

	retries  retryBudget
	owners   owners
	makers   makers
	loads    modelLoads
	counters counters
}

// New returns a router that has no endpoints until Update.
func New(opts Options) *Router {
	opts.Logger, opts.Ledger = cmp.Or(opts.Logger, slog.Default()), cmp.Or(opts.Ledger, quota.NewLedger(nil))
	r := &Router{opts: opts, counters: newCounters(cmp.Or(opts.Metrics, metrics.NewSet()))}
	r.view.Store(newView(newPolicy(Settings{}, opts.Ledger), nil))
	// sonic compiles an encoder on first use, which no request should wait for.
	openai.Quote("")
	return r
}

// Ready returns nil if some endpoint can take a request, and otherwise the reason. A request that would
// wait for an engine must be let in, since it is what brings one.
func (r *Router) Ready() error { return r.ReadyFor(nil) }

// ReadyFor is Ready for the requests of a gateway, unless that is nil.
func (r *Router) ReadyFor(g *Gateway) error {
	v := r.view.Load()
	for _, policy := range v.Models {
		if policy.WaitForEngine > 0 {
			return nil
		}
	}
	return v.usable(g)
}

// usable returns nil if some endpoint can take a request now.
func (v *view) usable(g *Gateway) error {
	var excluded exclusions
	for _, m := range v.members {
		switch status := m.status(); {
		case !status.Usable():
			excluded.add(m, unhealthy(status))
		case m.Role == RolePrefill:
			excluded.add(m, noPartner)
		case g.excludes(m) != kept:
			excluded.add(m, g.excludes(m))
		default:
			return nil
		}
	}
	return errors.New(excluded.summary())
}

// Run does the periodic work until ctx ends. It should outlast the last request.
func (r *Router) Run(ctx context.Context) {
	for {
		period := r.view.Load().health().TickPeriod()
		select {
		case <-ctx.Done():
			return
		case now := <-time.After(period):
			r.tick(now, period)
		}
	}
}

func (r *Router) tick(now time.Time, period time.Duration) {
	v := r.view.Load()
	for _, m := range v.members {
		if m.Target.Connections != nil {
			m.Target.Connections.Prune(now.Add(-v.Timeouts.KeepAlive))
		}
		if m.Target.Health().Tick(period) {
			r.ejected(m.Target, "stall", "it produced nothing for "+v.Timeouts.Stall.String()+" while requests waited")
		}
	}
}

func (r *Router) ejected(t *Target, reason, cause string) {
	r.counters.ejections(reason).Inc()
	r.opts.Logger.Warn("endpoint ejected", "endpoint", t.ID(), "cause", cause)
}

// counters are the router's metrics. No label's value comes from a client.
type counters struct {
	set                                     *metrics.Set
	backoffs, retriesRefused, ownerSearches *metrics.Counter
}

func newCounters(set *metrics.Set) counters {
	c := counters{
		set:            set,
		backoffs:       set.GetOrCreateCounter("warmpath_backoffs_total"),
		retriesRefused: set.GetOrCreateCounter("warmpath_retry_budget_exhausted_total"),
		ownerSearches:  set.GetOrCreateCounter("warmpath_response_owner_searches_total"),
	}
	// Series that exist from the start let a rate see their first event.
	for _, end := range []End{Unreachable, Broken, TimedOut, Answered} {
		c.retries(end.Label())
		c.failures(end.Label())
	}
	c.retries(contextRetry)
	c.ejections("stall")
	c.ejections("failures")
	return c
}

func (c counters) retries(reason string) *metrics.Counter {
	return c.set.GetOrCreateCounter(`warmpath_retries_total{reason="` + reason + `"}`)
}

func (c counters) failures(reason string) *metrics.Counter {
	return c.set.GetOrCreateCounter(`warmpath_attempt_failures_total{reason="` + reason + `"}`)
}

func (c counters) ejections(reason string) *metrics.Counter {
	return c.set.GetOrCreateCounter(`warmpath_ejections_total{reason="` + reason + `"}`)
}
