package scheduler

import (
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

// Sharing is the part of a Request that is set only when several balancers schedule as one.
type Sharing struct {
	// Led means that this scheduler places the whole fleet's requests, whatever Options.Balancers says.
	Led bool
	// Guest marks another balancer's request, which that balancer counts in its own metrics.
	Guest bool
	// A guest brings hashes in the place of its session's key and its token ids. Its SessionKey says
	// only whether it has one.
	SessionHash uint64
	TokenChain  *prefix.TokenChain
}

// HashSession is the hash of SessionKey on which all balancers agree.
func (r *Request) HashSession() uint64 {
	if r.Guest {
		return r.SessionHash
	}
	return xxh3.HashString(r.SessionKey)
}

// HashTokens sets c to the chain of the request's token ids.
func (r *Request) HashTokens(c *prefix.TokenChain) {
	if r.TokenChain != nil {
		c.Copy(r.TokenChain)
	} else {
		c.Set(r.TokenIDs, r.Adapter, r.CacheSalt)
	}
}

// knownIDs is the number of token ids that the request has, or has the hashes of.
func (r *Request) knownIDs() int {
	if r.TokenChain != nil {
		return r.TokenChain.Len() * prefix.StrideTokens
	}
	return len(r.TokenIDs)
}

// balancers is Options.Balancers for this request. A leader knows of its followers' load, so it infers
// from the rest whether there are balancers that don't follow it.
func (j *job) balancers() int {
	if j.req.Led && j.settings.Balancers > 1 {
		return 0
	}
	return j.settings.Balancers
}

// An Observer hears what is reported to a Ticket, on the reporter's goroutine. It must not block.
type Observer interface {
	FirstToken()
	Usage(promptTokens, cachedTokens int)
	Ended(how Ending, outputTokens int)
}

// Observe sets the ticket's observer. It must come before any other use of the ticket.
func (t *Ticket) Observe(o Observer) { t.observer = o }

// End is Release, Abandon, Fail or Cancel, as the ending says.
func (t *Ticket) End(how Ending) {
	if t.counted {
		t.counted = false
		t.Endpoint.guests.left.Add(1)
		if t.pool != nil {
			t.pool.guests.left.Add(1)
		}
	}
	t.end(how)
}

// CountAsGuest leaves a held ticket out of Inflight and PoolInflight, which count this balancer's own
// requests. It must then be ended by End, from one goroutine at a time.
func (t *Ticket) CountAsGuest() {
	t.counted = true
	t.Endpoint.guests.came.Add(1)
	if t.pool != nil {
		t.pool.guests.came.Add(1)
	}
}

// EndPrefill is FirstToken for a report that comes too late to show the engine's speed.
func (t *Ticket) EndPrefill() {
	if !t.lease.Held() {
		return
	}
	e, now := t.Endpoint, t.Endpoint.clock.Now()
	t.firstTokenAt.CompareAndSwap(0, int64(now))
	if tokens := t.lease.EndPrefill(); tokens > 0 {
		t.noteServed()
		e.prefill.Credit(now, tokens)
		e.signal(changedLoad)
	}
}

// A guestCount follows the leases on a gauge that other balancers hold. A guest comes after its lease
// is taken, and leaves before that is returned.
type guestCount struct{ came, left atomic.Int64 }

// own takes the guests off a count. The order of its reads can only make the result too high, and
// for a moment, so a drain never ends early.
func (g *guestCount) own(count func() int) int {
	came := g.came.Load()
	all := count()
	return all - int(max(came-g.left.Load(), 0))
}

// An Adoption is a placement that another scheduler has made.
type Adoption struct {
	Index                       int // in Request.Candidates
	Affinity                    Affinity
	PredictedTokens, BestTokens int
	Warmest                     *Endpoint
	CacheWait                   time.Duration
	// Age is how long ago it was made.
	Age time.Duration
}

// Adopt fills in t as if this scheduler had made the placement, whatever the limits. The request has
// waited for its Waited. Adopt fails if the endpoint is closed, except for a guest, which runs there anyway.
func (s *Scheduler) Adopt(req *Request, a Adoption, t *Ticket) bool {
	if t.lease.Held() {
		panic("scheduler: ticket reused before Release")
	}
	only := *req
	only.Candidates = req.Candidates[a.Index : a.Index+1]
	p := s.newPick(&only)
	defer p.free()
	now, c := s.clock.Now(), &p.fleet.all[0]
	*t = Ticket{Queued: req.Waited}

	c.index, c.usable = a.Index, true
	p.fleet.usable, p.fleet.trial, p.chosen = append(p.fleet.usable[:0], c), nil, c
	p.fleet.read(now, false)
	c.tokens, p.fleet.conversation.opening = min(a.PredictedTokens, p.promptTokens), false

	e, start := c.endpoint, estimate.Start{At: max(now-a.Age, 0)}
	if req.Streamed && p.prefills() {
		start = e.prefill.Begin(start.At, max(p.promptTokens-c.tokens, 1), 0, c.load.PrefillTokens())
	}
	// The lease comes before the check, so that a drain either stops the request or sees it.
	if !t.lease.Force(&e.gauge, start.Tokens) || e.Closed() && !req.Guest {
		t.lease.Release()
		return false
	}
	// Its client may yet count as one that left, which is a share of all that came.
	s.patience.Find(p.shedKey()).Arrived()
	if p.pool != nil {
		t.poolLease.Force(&p.pool.Gauge, 0)
	}
	if p.isLow() {
		t.lowLease.Force(&e.low, 0)
		if p.pool != nil {
			t.lowPoolLease.Force(&p.pool.low, 0)
		}
	}
	t.Endpoint, t.Index, t.Affinity, t.Warmest = e, a.Index, min(a.Affinity, AffinitySession), a.Warmest
	t.PredictedTokens, t.BestTokens, t.CacheWait = c.tokens, min(max(a.BestTokens, c.tokens), p.promptTokens), a.CacheWait
	t.placement = placement{
		scheduler: s, pool: p.pool, start: start, shedKey: p.shedKey(), guest: req.Guest,
		candidates: len(req.Candidates), expectedStay: p.fleet.stay, workload: p.gate.workload,
	}
	if n := int32(c.load.Requests() + 1); n > e.peak.Load() {
		e.peak.Store(n)
	}
	if p.prefills() {
		p.recordPrompt(t, now)
	}
	e.signal(changedLoad)
	return true
}

// Hash names the endpoint to other balancers.
func (e *Endpoint) Hash() uint64 { return e.idHash }

// ForgetAffinity forgets which prompts the engine has cached, ahead of importing a better account.
func (e *Endpoint) ForgetAffinity() {
	e.text.Clear()
	e.version.Add(1)
}

// SystemClock is the Clock of a Scheduler that was given none.
func SystemClock() Clock { return systemClock{} }
