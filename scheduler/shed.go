package scheduler

import (
	"cmp"
	"math"
	"time"

	"warmpath/guards/admission"
)

// refusal is the error for a waiter that the limits leave no room for.
func (r *waitingRoom) refusal(w *waiter, cause error) error {
	r.metrics.refused(cause)
	return admission.Refuse(cause, r.expectedWait(w))
}

// expectedWait estimates a waiter's time to get under the limits, from how fast places have been
// freed. It is zero when unknown.
func (r *waitingRoom) expectedWait(w *waiter) time.Duration {
	p := w.pick
	// With the limits reached, the requests in flight are as many as there can be.
	places, rivals := 0, 0
	for _, c := range p.fleet.usable {
		places += c.endpoint.gauge.Load().Requests()
		rivals = max(rivals, c.endpoint.Waiting()-1)
	}
	if p.poolRoom() == 0 {
		places = p.pool.Limit()
	}
	if places == 0 {
		return 0
	}
	ahead := float64(min(r.queue.Ahead(&w.Entry), rivals)) + 0.5
	return duration(ahead * seconds(p.fleet.meanStay()) / float64(places))
}

// oversubscribed reports whether more requests wait for the usable candidates than their limits have
// room for.
func (s *survey) oversubscribed() bool {
	places, waiters := 0, 0
	for _, c := range s.usable {
		e := c.endpoint
		places += s.job.roomOn(e, e.gauge.Load())
		waiters = max(waiters, e.Waiting())
	}
	return waiters > min(places, s.job.poolRoom())
}

// shouldShed reports whether the request's client would probably leave before it was answered.
func (s *survey) shouldShed(now time.Duration) bool {
	limit := s.job.maxWait(now)
	return limit > 0 && s.shortestWait(now) > limit
}

// shortestWait is how soon any usable candidate could begin on a newcomer, here and in the engine together.
//
// Held requests are counted evenly on their candidates, but the part that all of them share will go where
// the backlog is least.
func (s *survey) shortestWait(now time.Duration) time.Duration {
	if len(s.usable) == 0 {
		return 0
	}
	shared := int64(math.MaxInt64)
	for _, c := range s.usable {
		shared = min(shared, c.endpoint.heldTokens.Load())
	}
	for _, c := range s.usable {
		c.readLoad(now)
		c.secondsPerToken = cmp.Or(c.secondsPerToken, s.SecondsPerToken) // if it has only just become usable
		c.ownWait = c.engineWait(now) + float64(c.endpoint.heldTokens.Load()-shared)*c.secondsPerToken
	}
	return duration(waitAfter(s.usable, float64(shared)*float64(len(s.usable))))
}

// waitAfter is the shortest wait, in seconds, once so many tokens have gone to the shortest ownWaits and
// raised them to one level.
func waitAfter(candidates []*candidate, heldTokens float64) float64 {
	// Each round leaves out the candidates above the last level, which lowers it.
	for level := math.Inf(1); ; {
		tokens, rate := heldTokens, 0.0
		for _, c := range candidates {
			if c.ownWait < level {
				tokens += c.ownWait / c.secondsPerToken
				rate += 1 / c.secondsPerToken
			}
		}
		if rate == 0 || tokens/rate >= level {
			return max(level, 0)
		}
		level = tokens / rate
	}
}

// engineWait is the seconds until the engine could begin on a prompt that it was sent now.
func (c *candidate) engineWait(now time.Duration) float64 {
	wait := c.backlog(now)
	// The engine's own queue also shows what prefill can't: a full batch, and requests that aren't streamed.
	if o := c.scraped; o != nil && o.Waiting > 0 && c.batch() > o.Running {
		wait = max(wait, seconds(time.Duration(c.endpoint.stay.Load()))*float64(c.batch()-o.Running)/float64(c.batch()))
	}
	return wait
}

// shed counts a request that is shed, and returns its error.
func (p *pick) shed(now time.Duration) error {
	p.patience.Shed(now)
	p.scheduler.metrics.shed.Inc()
	return admission.Refuse(ErrOverloaded, p.fleet.shortestWait(now))
}

// trim shortens the queue that a newcomer has joined to what clients will bear. Those that have waited
// far too long go first. The rest are chosen as in a full queue, so that priorities and tenants' shares hold.
func (r *waitingRoom) trim(newcomer *waiter, now time.Duration) {
	for entry := range r.queue.All {
		p := entry.Value.pick
		// It may have arrived before the first client of its key gave up.
		if p.patience == nil {
			p.patience = r.patience.Find(p.shedKey())
		}
		if limit := p.maxWait(now); limit > 0 && now-p.arrived-p.gate.waited > 2*limit {
			r.finish(entry.Value, p.shed(now), now)
		}
	}
	for newcomer.inQueue() {
		victim := r.queue.Victim(&newcomer.Entry).Value
		if !victim.pick.fleet.shouldShed(now) {
			if !newcomer.pick.fleet.shouldShed(now) {
				return
			}
			victim = newcomer
		}
		r.finish(victim, victim.pick.shed(now), now)
	}
}
