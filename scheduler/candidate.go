package scheduler

import (
	"time"

	"warmpath/guards"
	"warmpath/guards/health"
)

// foreignTokens is the least size assumed for another client's waiting request.
const foreignTokens = 1000

// A candidate is one endpoint as a request saw it.
type candidate struct {
	endpoint *Endpoint
	index    int // in Request.Candidates
	match
	load            guards.Load
	scraped         *observation // nil when stale
	failed          *failedLoad  // nil without recent failures
	penalty         penalty
	secondsPerToken float64
	hashOrder       uint64 // its place in the rendezvous order, highest first
	status          health.Status
	usable          bool
	learnt          bool // secondsPerToken is its own
	crowded         bool

	// Set by working-set admission.
	cacheRoom     int  // tokens
	cacheIdle     bool // nothing is protected
	evictedTokens int  // protected ones that the request would push out
	ruledOut      bool

	// ownWait is set by shortestWait: the seconds of work ahead of a newcomer that can't go to any other candidate.
	ownWait float64
}

func (c *candidate) readLoad(now time.Duration) {
	c.load, c.scraped = c.endpoint.gauge.Load(), c.endpoint.observed(now)
}

// batch is the number of requests on the engine.
func (c *candidate) batch() int {
	if c.scraped != nil {
		return c.load.Requests() + c.scraped.foreign
	}
	return c.load.Requests()
}

// pricedBatch is batch with the attempts that have failed.
func (c *candidate) pricedBatch() float64 { return float64(c.batch()) + c.penalty.requests }

// queueSeconds is the backlog and, when planned, what waiters ahead have booked.
func (c *candidate) queueSeconds(now time.Duration, planned bool) float64 {
	if planned {
		return c.backlog(now) + c.endpoint.plan.booked
	}
	return c.backlog(now)
}

// backlog is the time until the engine has prefilled what it has been sent, by any client.
func (c *candidate) backlog(now time.Duration) float64 {
	prefill := &c.endpoint.prefill
	left := prefill.Backlog(now, c.load.PrefillTokens(), c.secondsPerToken)
	if o := c.scraped; o != nil && o.foreignWaiting > 0 {
		each, _ := prefill.Typical()
		if o.WaitingTokens > 0 {
			each = float64(o.WaitingTokens) / float64(o.Waiting)
		}
		left += float64(o.foreignWaiting) * max(each, foreignTokens) * c.secondsPerToken
	}
	return left
}
