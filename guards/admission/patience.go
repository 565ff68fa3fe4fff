package admission

import (
	"maps"
	"sync/atomic"
	"time"
)

const (
	// MinWait is the shortest wait that is ever shed. A client that leaves sooner has changed its
	// mind, and does not count towards shedding.
	MinWait = time.Second

	// Adaptive LIFO is on while over lifoFrom of the last lifoSamples or so waiters left the queue
	// unserved, the latest within lifoFor.
	lifoSamples = 16
	lifoFrom    = whole / 4
	lifoFor     = 5 * time.Second

	// Shedding begins when over shedFrom of the last shedSamples or so requests were abandoned. It
	// lasts until shedFor after the abandoned and the shed together were last over shedWhile.
	shedSamples = 64
	shedFrom    = whole / 4
	shedWhile   = whole / 10
	shedFor     = 10 * time.Second

	// waitShare is how much of a client's patience may go on waiting. The answer needs the rest.
	waitShare       = 0.25
	patienceSamples = 16

	// Clients have shown their patience once shownAfter have given up, and none has since waited
	// longer than they did. It is believed until shownFor after the last of them.
	shownAfter = 3
	shownFor   = 30 * time.Minute

	// Past maxShedKeys, all keys are forgotten and learnt again.
	maxShedKeys = 1024

	// whole is 100% in a share.
	whole = 1 << 20
)

// A share is an EWMA of how often something happens, in fixed point.
type share struct{ atomic.Int64 }

// decay ages the share by one sample. It writes nothing once the share is about zero.
func (s *share) decay(samples int64) {
	if v := s.Load(); v >= samples {
		s.CompareAndSwap(v, v-v/samples)
	}
}

// raise turns one sample into a hit, and returns the new share.
func (s *share) raise(samples int64) int64 {
	if v := s.Load(); v >= whole {
		return v
	}
	return s.Add(whole / samples)
}

// Patience follows the clients of one ShedKey that give up, and decides how the queue answers: first
// with adaptive LIFO, then by shedding. A nil Patience stands for clients that have never given up.
// It takes no lock, and a race may lose a sample.
//
// Engines that are sent more than they can serve spend their time on requests that are then abandoned,
// and finish none. Nothing says beforehand how long a client will wait, and a batch job will wait for
// hours, so nothing changes until clients have shown that they leave.
type Patience struct {
	leftQueue share        // of waiters
	lost      share        // of requests: those abandoned after MinWait, or shed
	mean      atomic.Int64 // how long those clients had waited
	lifoUntil atomic.Int64
	shedUntil atomic.Int64

	// The clients that have given up since one outwaited them all.
	gaveUp     atomic.Int32
	longest    atomic.Int64
	shownUntil atomic.Int64
}

// Arrived counts a request.
func (p *Patience) Arrived() {
	if p != nil {
		p.lost.decay(shedSamples)
	}
}

// Served counts a waiter that got its place.
func (p *Patience) Served() {
	if p != nil {
		p.leftQueue.decay(lifoSamples)
	}
}

// Shed counts a request that was refused because of MaxWait.
func (p *Patience) Shed(now time.Duration) {
	lost := p.lost.raise(shedSamples)
	if lost > shedFrom || lost > shedWhile && p.shedding(now) {
		p.shedUntil.Store(int64(now + shedFor))
	}
}

func (p *Patience) abandoned(now, waited time.Duration, inQueue bool) {
	if inQueue {
		p.leftQueue.decay(lifoSamples)
		p.leftQueue.raise(lifoSamples)
		p.lifoUntil.Store(int64(now + lifoFor))
	}
	if waited < MinWait {
		return
	}
	if int64(now) >= p.shownUntil.Swap(int64(now+shownFor)) {
		p.forgetShown()
	}
	p.gaveUp.Store(min(p.gaveUp.Load()+1, shownAfter))
	p.longest.Store(max(p.longest.Load(), int64(waited)))
	// After a long calm the mean starts afresh.
	if p.lost.Load() >= shedSamples {
		mean := time.Duration(p.mean.Load())
		waited = mean + (waited-mean)/patienceSamples
	}
	p.mean.Store(int64(waited))
	p.Shed(now)
}

// Answered counts a client that waited so long for its answer to begin.
func (p *Patience) Answered(waited time.Duration) {
	if p != nil && p.gaveUp.Load() > 0 && int64(waited) > p.longest.Load() {
		p.forgetShown()
	}
}

func (p *Patience) forgetShown() {
	p.gaveUp.Store(0)
	p.longest.Store(0)
}

// Shown is the time after which clients have been seen to give up, or zero. A few that cancel early
// show nothing while others wait for longer.
func (p *Patience) Shown(now time.Duration) time.Duration {
	if p == nil || p.gaveUp.Load() < shownAfter || int64(now) >= p.shownUntil.Load() {
		return 0
	}
	return time.Duration(p.longest.Load())
}

func (p *Patience) shedding(now time.Duration) bool {
	return p != nil && int64(now) < p.shedUntil.Load()
}

// NewestFirst reports whether adaptive LIFO is on. Oldest first would then spend the engines on
// requests that are about to be abandoned.
func (p *Patience) NewestFirst(now time.Duration) bool {
	return p != nil && int64(now) < p.lifoUntil.Load() && p.leftQueue.Load() > lifoFrom
}

// MaxWait is the longest wait that is worth beginning, or zero while nothing is shed.
func (p *Patience) MaxWait(now time.Duration, priority Priority) time.Duration {
	if !p.shedding(now) {
		return 0
	}
	limit := max(time.Duration(waitShare*float64(p.mean.Load())), MinWait)
	switch {
	case priority > Normal:
		return 2 * limit
	case priority < Normal:
		return limit / 2
	default:
		return limit
	}
}

// A ShedKey names the clients of one model in one pool. Those of another may be a batch job that
// never gives up.
type ShedKey struct{ Model, Pool string }

// A PatienceTable holds the Patience of each key that has had a client give up. The zero value is
// empty. It takes no lock: its map is replaced, never changed.
type PatienceTable struct {
	known atomic.Pointer[map[ShedKey]*Patience]
}

// Find returns nil for a key whose clients have never given up.
func (t *PatienceTable) Find(key ShedKey) *Patience {
	if known := t.known.Load(); known != nil {
		return (*known)[key]
	}
	return nil
}

// Abandoned counts a client that gave up waiting, in the queue or on an engine.
func (t *PatienceTable) Abandoned(key ShedKey, now, waited time.Duration, inQueue bool) {
	for {
		old := t.known.Load()
		if p := t.Find(key); p != nil {
			p.abandoned(now, waited, inQueue)
			return
		}
		next := map[ShedKey]*Patience{}
		if old != nil && len(*old) < maxShedKeys {
			next = maps.Clone(*old)
		}
		next[key] = new(Patience)
		t.known.CompareAndSwap(old, &next)
	}
}
