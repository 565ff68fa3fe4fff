// Package scheduler chooses the endpoint for each request, weighing what engines have cached against
// their load, and makes requests wait when that is better or when limits are reached. It does no I/O.
//
// A request is matched against every candidate's indexes (match.go), their load is read (survey.go),
// each is given a cost in seconds (cost.go), and the cheapest is reserved by a compare-and-swap against
// the load that was costed (pick.go). That path takes no lock and allocates nothing. A request that
// cannot or should not start yet waits in one queue (wait.go, dispatch.go), unless its client would not
// wait that long (shed.go, patience.go). Its Ticket then reports what happened, from which the endpoint learns its
// engine's speed and cache size (learn.go).
package scheduler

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

	"warmpath/guards"
	"warmpath/guards/admission"
	"warmpath/scheduler/prefix"
)

// A Policy is a rule for choosing among endpoints.
type Policy string

// The policies. The last two are baselines, which ignore caches and never hold a request.
const (
	PolicyPrefix     Policy = "prefix"
	PolicyRoundRobin Policy = "round-robin"
	PolicyLeastLoad  Policy = "least-load"
)

// ParsePolicy reads a policy by its name. The empty string is PolicyPrefix.
func ParsePolicy(name string) (Policy, error) {
	switch policy := cmp.Or(Policy(name), PolicyPrefix); policy {
	case PolicyPrefix, PolicyRoundRobin, PolicyLeastLoad:
		return policy, nil
	default:
		return "", fmt.Errorf("unknown policy %q: use prefix, round-robin or least-load", name)
	}
}

// Errors from Acquire. RetryAfter gives the hint that comes with the last three.
var (
	ErrNoEndpoint   = errors.New("no endpoint is open to new requests")
	ErrRecalled     = errors.New("the fleet has changed while the request waited")
	ErrQueueFull    = admission.ErrQueueFull
	ErrQueueTimeout = admission.ErrQueueTimeout
	ErrOverloaded   = admission.ErrOverloaded
)

// RetryAfter is how long a refused client should wait, in whole seconds. It is zero for other errors.
func RetryAfter(err error) time.Duration {
	if refusal, ok := errors.AsType[*admission.Refusal](err); ok {
		return refusal.RetryAfter
	}
	return 0
}

// The values that zero Options stand for.
const (
	DefaultMaxHold      = 30 * time.Second
	DefaultQueueSize    = 1024
	DefaultQueueTimeout = 30 * time.Second
)

// Options configure a Scheduler. Zero values mean defaults.
type Options struct {
	Policy Policy
	// MaxHold is the longest that a request is held for an engine's prefill backlog to clear.
	// Negative turns late binding off.
	MaxHold time.Duration
	// Balancers is how many balancers share the endpoints. Zero infers from scraped load whether
	// there are others.
	Balancers int
	// QueueSize bounds the requests that wait. Negative refuses at once when limits are reached.
	QueueSize int
	// QueueTimeout is the longest that a request waits for room under the limits.
	QueueTimeout time.Duration
	// NeverShed keeps taking requests in an overload, even when clients give up before their turn.
	NeverShed bool
	// PoolLimits caps the requests in flight, by Request.Pool.
	PoolLimits map[string]int

	// Configure ignores the rest.
	Logger  *slog.Logger
	Metrics *metrics.Set
	Clock   Clock
}

// A Request is what the scheduler knows of one attempt. Nothing in it is used after Acquire returns.
type Request struct {
	Chain           *prefix.Chain // of the model, adapter, salt and prompt; nil when there is no prompt
	TokenIDs        []uint32      // an exact prefix of the prompt's ids; may be nil
	PromptTokens    int           // exact or estimated; zero estimates from Chain
	MaxOutputTokens int           // zero when unknown
	Streamed        bool          // the caller will report the first token
	// DecodeOnly marks the second leg of a split request. It is placed by decode load alone, goes
	// ahead of all that wait, and does not count against a pool's limit.
	DecodeOnly bool

	Model      string
	Adapter    string
	CacheSalt  string
	SessionKey string // requests that share one stay on one endpoint

	Priority admission.Priority
	Tenant   string
	Pool     string
	// Waited is the Queued of an earlier ticket that ended in an error. The request gets its place in
	// the queue back, and keeps its deadline.
	Waited time.Duration

	Candidates []*Endpoint
}

// settings is an immutable snapshot of Options with the defaults filled in.
type settings struct {
	Options
	pools map[string]*guards.Gauge
}

// A Scheduler places requests. It is safe for concurrent use and has no goroutine of its own.
type Scheduler struct {
	clock     Clock
	logger    *slog.Logger
	metrics   *schedulerMetrics
	settings  atomic.Pointer[settings] // written by Configure
	picks     sync.Pool                // of *pick
	turns     atomic.Uint64            // numbers the choices of the baseline policies
	room      waitingRoom
	audiences audiences
}

// New returns a Scheduler.
func New(opts Options) *Scheduler {
	s := &Scheduler{clock: orSystemClock(opts.Clock), logger: cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))}
	s.picks.New = func() any { return &pick{scheduler: s} }
	s.metrics = newSchedulerMetrics(opts.Metrics, s)
	s.settings.Store(&settings{})
	s.Configure(opts)
	return s
}

// Configure applies new options. Leases, learnt values and waiting requests are kept; those that wait
// keep their deadlines.
func (s *Scheduler) Configure(opts Options) {
	next := &settings{Options: opts, pools: map[string]*guards.Gauge{}}
	next.Policy = cmp.Or(opts.Policy, PolicyPrefix)
	next.MaxHold = max(cmp.Or(opts.MaxHold, DefaultMaxHold), 0)
	next.QueueSize = max(cmp.Or(opts.QueueSize, DefaultQueueSize), 0)
	next.QueueTimeout = cmp.Or(max(opts.QueueTimeout, 0), DefaultQueueTimeout)

	s.room.mu.Lock()
	previous := s.settings.Load().pools
	for name, limit := range opts.PoolLimits {
		next.pools[name] = cmp.Or(previous[name], new(guards.Gauge))
		next.pools[name].SetLimit(limit)
	}
	s.settings.Store(next)
	s.room.mu.Unlock()
	s.dispatch()
}

// Queued is the number of requests that are waiting.
func (s *Scheduler) Queued() int { return int(s.room.length.Load()) }

// Acquire chooses one of the request's candidates and reserves it in t, waiting first if it must.
// On success the caller must Release t; on an error t holds nothing. A released ticket can be reused.
// The context is consulted only when the request waits.
func (s *Scheduler) Acquire(ctx context.Context, req *Request, t *Ticket) error {
	p, err := s.tryAcquire(req, t)
	if p == nil {
		return err
	}
	outcome := make(chan error, 1)
	w := s.enqueue(p, t, func(err error) { outcome <- err })
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		s.leave(w, ctx.Err())
		if <-outcome == nil {
			t.Release()
		}
		return ctx.Err()
	}
}

// Submit is Acquire for callers that cannot block. It calls done exactly once with Acquire's result,
// perhaps before returning, and perhaps from within another call on the scheduler or a ticket.
func (s *Scheduler) Submit(req *Request, t *Ticket, done func(error)) {
	if p, err := s.tryAcquire(req, t); p == nil {
		done(err)
	} else {
		s.enqueue(p, t, done)
	}
}

// tryAcquire is the lock-free path. It returns a pick only if the request has to queue.
func (s *Scheduler) tryAcquire(req *Request, t *Ticket) (*pick, error) {
	if t.lease.Held() {
		panic("scheduler: ticket reused before Release")
	}
	p := s.newPick(req)
	now := p.arrived + req.Waited
	t.Queued = req.Waited
	if p.patience = s.audiences.find(p.audience()); p.patience != nil {
		p.patience.arrived()
	}
	result := p.place(t, now, arriving)
	s.metrics.scheduling.observe(s.clock.Now() - now)
	switch result {
	case placed:
		s.metrics.queueing.observe(req.Waited)
		p.free()
		return nil, nil
	case allClosed:
		p.free()
		return nil, ErrNoEndpoint
	case tooLate:
		defer p.free()
		return nil, p.shed(now)
	default:
		return p, nil
	}
}
