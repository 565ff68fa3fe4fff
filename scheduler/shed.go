package scheduler

import (
	"math"
	"sync/atomic"
	"time"

	"warmpath/guards/admission"
)

const (
	// lossSamples is the memory, in arrivals, of the share of requests that are lost.
	lossSamples = 64
	lossUnit    = 1 << 20
	// Shedding begins when clients desert shedFrom of their requests. It lasts until shedFor after the
	// deserted and the shed together were last over shedWhile.
	shedFrom  = lossUnit / 4
	shedWhile = lossUnit / 10
	shedFor   = 10 * time.Second
	// A client that leaves within minWait has changed its mind, and no wait that short is refused.
	minWait = time.Second
	// patienceShare is how much of a client's patience may go on waiting. The answer needs the rest.
	patienceShare = 0.25
)

// patience learns how long clients wait before they give up.
//
// Engines that are sent more than they can serve spend their time on requests that are then abandoned,
// and finish none. Nothing says beforehand how long a client will wait, and a batch job will wait for
// hours, so requests are shed only once clients have shown that they leave.
type patience struct {
	lost  atomic.Int64 // the moving share of requests deserted or shed, in lossUnits
	mean  atomic.Int64 // how long deserters had stayed
	until atomic.Int64 // when shedding ends
}

// arrived counts a request. It writes nothing while none are being lost.
func (p *patience) arrived() {
	if lost := p.lost.Load(); lost >= lossSamples {
		p.lost.CompareAndSwap(lost, lost-lost/lossSamples)
	}
}

// deserted counts a client that left after it had mostly waited. A race may lose a sample of the mean.
func (p *patience) deserted(now, stayed time.Duration) {
	if stayed < minWait {
		return
	}
	if mean := time.Duration(p.mean.Load()); mean > 0 {
		stayed = mean + (stayed-mean)/meanSamples
	}
	p.mean.Store(int64(stayed))
	p.lose(now)
}

func (p *patience) lose(now time.Duration) {
	lost := p.lost.Load()
	if lost < lossUnit {
		lost = p.lost.Add(lossUnit / lossSamples)
	}
	if lost > shedFrom || lost > shedWhile && p.bearable(now) > 0 {
		p.until.Store(int64(now + shedFor))
	}
}

// bearable is the longest wait that is worth beginning, or zero while nothing is shed.
func (p *patience) bearable(now time.Duration) time.Duration {
	if int64(now) >= p.until.Load() {
		return 0
	}
	return max(time.Duration(patienceShare*float64(p.mean.Load())), minWait)
}

// bearable is the longest that the request should be left to wait, or zero if it is not to be shed.
func (p *pick) bearable(now time.Duration) time.Duration {
	if p.settings.NeverShed || p.req.DecodeOnly {
		return 0
	}
	limit := p.scheduler.patience.bearable(now)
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
	s := p.scheduler
	s.patience.lose(now)
	s.metrics.shed.Inc()
	return admission.Refuse(ErrOverloaded, p.shortestWait(now))
}

// trim shortens the queue that a newcomer has joined to what clients will bear. Those that have waited
// far too long go first. The rest are chosen as in a full queue, so that priorities and tenants' shares hold.
func (s *Scheduler) trim(newcomer *waiter, now time.Duration) {
	for entry := range s.room.queue.All {
		w := entry.Value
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
			t.scheduler.patience.deserted(now, now-arrived)
		}
	}
	t.Release()
}
