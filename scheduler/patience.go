package scheduler

import (
	"maps"
	"sync/atomic"
	"time"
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
	// Past maxAudiences, all are forgotten and learnt again.
	maxAudiences = 1024
)

// patience learns how long one audience waits before it gives up.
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

// deserted starts the mean afresh after a long calm. A race may lose a sample of it.
func (p *patience) deserted(now, stayed time.Duration) {
	if mean := time.Duration(p.mean.Load()); p.lost.Load() >= lossSamples {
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

// An audience is the clients of one model in one pool. Another's may be a batch job that never leaves.
type audience struct{ model, pool string }

// audiences holds the patience of those that have had a deserter. The map is replaced, never changed.
type audiences struct {
	known atomic.Pointer[map[audience]*patience]
}

// find returns nil for an audience that has had no deserter.
func (a *audiences) find(who audience) *patience {
	if known := a.known.Load(); known != nil {
		return (*known)[who]
	}
	return nil
}

// deserted counts a client that left after it had mostly waited.
func (a *audiences) deserted(who audience, now, stayed time.Duration) {
	for stayed >= minWait {
		if p := a.find(who); p != nil {
			p.deserted(now, stayed)
			return
		}
		old, next := a.known.Load(), map[audience]*patience{}
		if old != nil && len(*old) < maxAudiences {
			next = maps.Clone(*old)
		}
		next[who] = new(patience)
		a.known.CompareAndSwap(old, &next)
	}
}
