// Package scheduler chooses the endpoint for each request, weighing what engines have cached against
// their load, and makes requests wait when that is better or when limits are reached. It does no I/O.
//
// A request is matched against the indexes of the candidates that health allows (match.go), their load
// is read (survey.go, failure.go), each is given a cost in seconds (package cost), and the cheapest is reserved
// by a compare-and-swap against the load that was costed (pick.go). That path allocates nothing, and locks
// only to claim a trial or to add a pool. A request that cannot or should not start yet waits in one queue
// (wait.go, dispatch.go), unless it is refused (shed.go). When conversations outgrow the caches, an uncached
// prompt first waits for room in one (workingset.go, cachewait.go). Its Ticket then reports what happened, from
// which the endpoint learns its engine's speed and cache size (package estimate).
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

	"warmpath/guards/admission"
	"warmpath/scheduler/cost"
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
	ErrNoRoom       = errors.New("the request would have had to wait")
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
	DefaultMaxCacheWait = 5 * time.Minute
	DefaultQueueSize    = 1024
	DefaultQueueTimeout = 30 * time.Second
)

// Options configure a Scheduler. Zero values mean defaults.
type Options struct {
	Policy Policy
	// MaxHold is the longest that a request is held for an engine's prefill backlog to clear.
	// Negative turns late binding off.
	MaxHold time.Duration
	// MaxCacheWait is the longest that a request waits for room in a cache. Zero is MaxHold if that is
	// set, and negative turns working-set admission off.
	MaxCacheWait time.Duration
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
	// LowShare is the part of each endpoint's and pool's limit that low requests may hold. Zero is all of it.
	LowShare float64
	// Cost replaces the weights of the cost, for replays that measure what each is worth.
	Cost *cost.Params

	// Configure ignores the rest.
	Logger  *slog.Logger
	Metrics *metrics.Set
	Clock   Clock
}

// A Request is what the scheduler knows of one attempt. Nothing in it is used after Acquire returns.
type Request struct {
	Chain           *prefix.Chain // of the model, adapter, salt and prompt; nil when there is no prompt
	TokenIDs        []uint32      // an exact prefix of the prompt's ids; may be nil
	HasMedia        bool          // the engine keys its blocks by more than TokenIDs
	PromptTokens    int           // exact or estimated; zero estimates from Chain
	MaxOutputTokens int           // zero when unknown
	Streamed        bool          // the caller will report the first token
	// DecodeOnly marks the decode leg of a split request. It is placed by decode load alone, and does
	// not count against a pool's limit.
	DecodeOnly bool
	// NoWait fails the request with ErrNoRoom rather than queue it.
	NoWait bool
	// NoCacheWait keeps the request from waiting for room in a cache.
	NoCacheWait bool
	// Unlimited marks a request that runs no model. It is placed at once by load, takes no place under
	// any limit and teaches nothing.
	Unlimited bool
	// ByLoad marks work that is not a prefill and a decode, such as an image. It goes to the endpoint
	// with the fewest requests, unless the policy is round-robin.
	ByLoad bool
	// MayTrial sends the request to a candidate that is due for a trial and has room, whatever the cost.
	MayTrial bool
	// ReadyOnly fails the request with ErrNoEndpoint rather than use a last resort.
	ReadyOnly bool

	Model      string
	Adapter    string
	CacheSalt  string
	SessionKey string // requests that share one stay on one endpoint
	// Conversation is a hash of the client's own name for the conversation, or zero. It names the home,
	// and pins nothing. SharedName is set if a client may give many conversations that name.
	Conversation uint64
	SharedName   bool

	Priority admission.Priority
	Tenant   string
	Pool     string
	// Waited is the Queued of an earlier ticket that ended in an error. The request gets its place in
	// the queue back, and keeps its deadline.
	Waited time.Duration

	// Candidates may be in any health. The ready ones are used, or the last resorts if none is ready.
	Candidates []*Endpoint

	Sharing
}

// A Scheduler places requests. It is safe for concurrent use. Passes over its queue run on the
// goroutines of arriving requests and of the Clock's timers.
type Scheduler struct {
	clock    Clock
	metrics  *schedulerMetrics
	settings atomic.Pointer[Options] // with the defaults filled in; written by Configure
	picks    sync.Pool               // of *pick
	undos    sync.Pool               // of *prefix.Undo
	turns    atomic.Uint64           // numbers the choices of the baseline policies
	pools    poolTable
	room     waitingRoom
	patience admission.PatienceTable

	firstTurns firstTurns
	workloads  workloadTable
	returns    prefix.Returns
}

// New returns a Scheduler.
func New(opts Options) *Scheduler {
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	s := &Scheduler{clock: orSystemClock(opts.Clock)}
	s.picks.New = func() any { return new(pick) }
	s.undos.New = func() any { return new(prefix.Undo) }
	s.metrics = newSchedulerMetrics(opts.Metrics, s)
	s.room = waitingRoom{clock: s.clock, logger: opts.Logger, metrics: s.metrics, settings: &s.settings, patience: &s.patience}
	s.workloads.room = &s.room
	s.Configure(opts)
	return s
}

// Configure applies new options. Leases, learnt values and waiting requests are kept; those that wait
// keep their deadlines.
func (s *Scheduler) Configure(opts Options) {
	opts.Policy = cmp.Or(opts.Policy, PolicyPrefix)
	opts.MaxCacheWait = max(cmp.Or(opts.MaxCacheWait, opts.MaxHold, DefaultMaxCacheWait), 0)
	opts.MaxHold = max(cmp.Or(opts.MaxHold, DefaultMaxHold), 0)
	opts.Cost = cmp.Or(opts.Cost, new(cost.Defaults()))
	opts.QueueSize = max(cmp.Or(opts.QueueSize, DefaultQueueSize), 0)
	opts.QueueTimeout = cmp.Or(max(opts.QueueTimeout, 0), DefaultQueueTimeout)

	s.room.mu.Lock()
	defer s.room.unlock()
	s.pools.set(opts.PoolLimits, (*pool).SetLimit)
	s.settings.Store(&opts)
	for entry := range s.room.queue.All {
		w := entry.Value
		w.pick.settings = &opts
		s.room.voidQuote(w)
		if !w.pick.mayHold() {
			s.room.markOverdue(w)
		}
	}
	s.room.pass(s.clock.Now(), nil)
}

// Queued is the number of requests that are waiting.
func (s *Scheduler) Queued() int { return s.room.queued() }

// Acquire chooses one of the request's candidates and reserves it in t, waiting first if it must.
// On success the caller must Release, Fail or Abandon t; on an error t holds nothing. A released ticket can be reused.
// The context is consulted only when the request waits.
func (s *Scheduler) Acquire(ctx context.Context, req *Request, t *Ticket) error {
	p, err := s.tryAcquire(req, t)
	if p == nil {
		return err
	}
	outcome := make(chan error, 1)
	w := s.room.enqueue(p, t, func(err error) { outcome <- err })
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		s.room.leave(w, ctx.Err())
		if <-outcome == nil {
			t.Cancel()
			if t.Trial {
				t.Trial = false
				t.Endpoint.health.EndTrial()
			}
		}
		return ctx.Err()
	}
}

// Submit is Acquire for callers that cannot block. It calls done exactly once with Acquire's result,
// perhaps before returning, and perhaps from within another call on the scheduler or a timer.
// If the request has had to queue it returns leave, which ends the wait as a client's going does.
func (s *Scheduler) Submit(req *Request, t *Ticket, done func(error)) (leave func(cause error)) {
	p, err := s.tryAcquire(req, t)
	if p == nil {
		done(err)
		return nil
	}
	w := s.room.enqueue(p, t, done)
	return func(cause error) { s.room.leave(w, cause) }
}

// tryAcquire places a request without the queue. It returns a pick only if the request has to queue.
func (s *Scheduler) tryAcquire(req *Request, t *Ticket) (*pick, error) {
	if t.lease.Held() {
		panic("scheduler: ticket reused before Release")
	}
	p := s.newPick(req)
	now := p.arrived + req.Waited
	*t = Ticket{Queued: req.Waited}
	if !req.Unlimited {
		p.patience = s.patience.Find(p.shedKey())
		p.patience.Arrived()
	}
	result := p.place(t, now, arriving, false)
	s.metrics.scheduling.observe(s.clock.Now() - now)
	switch result {
	case placed:
		s.metrics.queueing.observe(req.Waited)
		p.free()
		return nil, nil
	case noneUsable:
		p.free()
		return nil, ErrNoEndpoint
	case tooLate:
		defer p.free()
		return nil, p.shed(now)
	}
	if req.NoWait {
		p.free()
		return nil, ErrNoRoom
	}
	return p, nil
}

// Recall ends the wait of some requests with ErrRecalled, so that they can ask again with better
// candidates. A decode leg is never recalled, since its prefill is done. wanted runs under a mutex.
func (s *Scheduler) Recall(wanted func(*Request) bool) {
	s.room.mu.Lock()
	defer s.room.unlock()
	for entry := range s.room.queue.All {
		if wanted(&entry.Value.pick.req) {
			s.room.finish(entry.Value, ErrRecalled, s.clock.Now())
		}
	}
	for _, load := range s.workloads.all() {
		for entry := range load.line.queue.All {
			if wanted(&entry.Value.pick.req) {
				load.line.drop(entry.Value, ErrRecalled, s.clock.Now())
			}
		}
	}
}
