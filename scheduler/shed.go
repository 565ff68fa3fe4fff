package scheduler

import (
	"math"
	"time"

	"warmpath/guards/admission"
)

func (p *pick) audience() audience { return audience{p.req.Model, p.req.Pool} }

// bearable is the longest that the request should be left to wait, or zero if it is not to be shed.
func (p *pick) bearable(now time.Duration) time.Duration {
	if p.patience == nil || p.settings.NeverShed || p.req.DecodeOnly {
		return 0
	}
	limit := p.patience.bearable(now)
	switch {
	case p.req.Priority > admission.Normal:
		return 2 * limit
	case p.req.Priority < admission.Normal:
		return limit / 2
	}
	return limit
}

// hopeless reports whether the request's client would probably leave before it was answered.
func (p *pick) hopeless(now time.Duration) bool {
	limit := p.bearable(now)
	return limit > 0 && p.shortestWait(now) > limit
}

// shortestWait is how soon any candidate could begin on a newcomer, here and in the engine together.
func (p *pick) shortestWait(now time.Duration) time.Duration {
	p.read(now)
	shortest := math.Inf(1)
	for i, e := range p.req.Candidates {
		c := &p.candidates[i]
		if c.load.Closed() {
			continue
		}
		wait := c.backlog(e, now)
		// The engine's own queue also shows what prefill can't: a full batch, and requests that aren't streamed.
		if o := c.scraped; o != nil && o.Waiting > 0 && c.batch() > o.Running {
			wait = max(wait, seconds(time.Duration(e.stay.Load()))*float64(c.batch()-o.Running)/float64(c.batch()))
		}
		shortest = min(shortest, wait+float64(e.heldTokens.Load())*c.secondsPerToken)
	}
	if math.IsInf(shortest, 1) {
		return 0
	}
	return duration(shortest)
}

// shed is the error for a hopeless request.
func (p *pick) shed(now time.Duration) error {
	p.patience.lose(now)
	p.scheduler.metrics.shed.Inc()
	return admission.Refuse(ErrOverloaded, p.shortestWait(now))
}

// trim shortens the queue that a newcomer has joined to what clients will bear. Those that have waited
// far too long go first. The rest are chosen as in a full queue, so that priorities and tenants' shares hold.
func (s *Scheduler) trim(newcomer *waiter, now time.Duration) {
	for entry := range s.room.queue.All {
		w := entry.Value
		// It may have come before its audience's first deserter.
		if w.pick.patience == nil {
			w.pick.patience = s.audiences.find(w.pick.audience())
		}
		if limit := w.pick.bearable(now); limit > 0 && now-w.pick.arrived > 2*limit {
			s.finish(w, w.pick.shed(now), now)
		}
	}
	for newcomer.Queued() {
		victim := s.room.queue.Victim(&newcomer.Entry).Value
		if !victim.pick.hopeless(now) {
			if victim = newcomer; !victim.pick.hopeless(now) {
				return
			}
		}
		s.finish(victim, victim.pick.shed(now), now)
	}
}

// Abandon is Release for a request whose client has gone.
func (t *Ticket) Abandon() {
	if t.lease.Held() {
		now := t.Endpoint.clock.Now()
		arrived, first := t.start.at-t.Queued, time.Duration(t.firstTokenAt.Load())
		if first == 0 && now-arrived >= minWait {
			t.Endpoint.prefill.wasted(now, t.start.tokens)
		}
		// One that has mostly been reading has seen enough, which says nothing of load.
		if first == 0 || first-arrived > now-first {
			t.scheduler.audiences.deserted(t.audience, now, now-arrived)
		}
	}
	t.Release()
}
