package scheduler

import (
	"cmp"
	"slices"
	"time"

	"warmpath/guards/admission"
)

const (
	// Room opens as protection lapses, which nothing signals. So the first in line looks for it
	// looksPerProtect times in a protection period, within these bounds.
	looksPerProtect = 256
	minLookPeriod   = 5 * time.Millisecond
	maxLookPeriod   = 250 * time.Millisecond
	// A shortage is logged once a request has waited reportAfter, and then once in reportPeriod.
	reportAfter  = 5 * time.Second
	reportPeriod = time.Minute
)

// A cacheLine holds one workload's requests that wait for room in a cache: by priority, by turns between
// tenants, and then by arrival. It stands apart from the main queue, so it costs that queue's passes
// nothing, and only its head is ever priced. The waiting room's mutex guards it.
type cacheLine struct {
	queue    admission.Queue[*waiter]
	tokens   int  // uncached, of all that wait
	looking  bool // a timer will call lookForRoom
	reportAt time.Duration
}

// A CacheShortage describes the requests of one model and pool that are waiting for room in a cache.
type CacheShortage struct {
	Model   string `json:"model"`
	Pool    string `json:"pool,omitempty"`
	Waiting int    `json:"waiting"`
	// MissingTokens is how much more cache the endpoints need between them for none to wait.
	MissingTokens int `json:"missing_tokens"`
}

func (w *workload) shortage() CacheShortage {
	return CacheShortage{Model: w.key.Model, Pool: w.key.Pool, Waiting: int(w.waiting.Load()), MissingTokens: int(w.missing.Load())}
}

// CacheShortages lists the models and pools that have requests waiting for room in a cache.
func (s *Scheduler) CacheShortages() []CacheShortage {
	var all []CacheShortage
	for _, w := range s.workloads.all() {
		if shortage := w.shortage(); shortage.Waiting > 0 {
			all = append(all, shortage)
		}
	}
	slices.SortFunc(all, func(a, b CacheShortage) int {
		return cmp.Or(cmp.Compare(a.Model, b.Model), cmp.Compare(a.Pool, b.Pool))
	})
	return all
}

// joinCacheLine makes a request wait for room, which it may find at once.
func (s *Scheduler) joinCacheLine(w *waiter, now time.Duration) {
	p, load := w.pick, w.pick.workload
	w.Value, w.Priority, w.Rank, w.Flow = w, p.req.Priority, p.arrived, admission.Flow{Tenant: p.req.Tenant}
	w.inCacheLine, w.share, w.checkedAt = true, int64(p.promptTokens-p.bestTokens), now
	load.line.queue.Push(&w.Entry)
	load.line.tokens += int(w.share)
	load.waiting.Add(1)
	s.room.inCacheLines.Add(1)

	s.advanceCacheLine(load, now)
	if w.inCacheLine && s.Queued() > p.settings.QueueSize {
		s.endCacheWait(load.line.queue.Victim(&w.Entry).Value, now)
	}
	if w.inCacheLine {
		s.armCacheCheck(w, now)
	}
}

// quitCacheLine undoes joinCacheLine's counting.
func (s *Scheduler) quitCacheLine(w *waiter, now time.Duration) {
	p, load := w.pick, w.pick.workload
	load.line.queue.Remove(&w.Entry)
	load.line.tokens -= int(w.share)
	load.waiting.Add(-1)
	s.room.inCacheLines.Add(-1)
	if w.stopTimer != nil {
		w.stopTimer()
	}
	w.inCacheLine, w.stopTimer, p.cacheWait = false, nil, now-w.checkedAt
	s.metrics.cacheWait.observe(p.cacheWait)
}

// dropFromCacheLine ends a request's wait with an error.
func (s *Scheduler) dropFromCacheLine(w *waiter, err error, now time.Duration) {
	s.quitCacheLine(w, now)
	w.ticket.Queued, w.err = now-w.pick.arrived, err
	s.room.finished = append(s.room.finished, w)
}

// grant moves a request on to the main queue, with room promised to it on c unless that is nil.
func (s *Scheduler) grant(w *waiter, c *candidate, now time.Duration) {
	p := w.pick
	p.workload.line.queue.Serve(&w.Entry)
	s.quitCacheLine(w, now)
	p.granted, p.pastCacheLine = c, true
	if c != nil {
		w.promised = int64(p.promptTokens - c.tokens)
		c.endpoint.promised.Add(w.promised)
	}
	s.joinQueue(w, now)
}

// surveyRoom brings a waiting request's view of its candidates up to date. It fails the request if none is usable.
func (s *Scheduler) surveyRoom(w *waiter, now time.Duration) bool {
	p := w.pick
	if !p.findUsable() {
		s.dropFromCacheLine(w, ErrNoEndpoint, now)
		return false
	}
	p.matchAll(p.usable, now)
	p.read(now, false)
	for _, c := range p.usable {
		c.readRoom(now)
	}
	return true
}

// endCacheWait sends a request on although it has found no room.
func (s *Scheduler) endCacheWait(w *waiter, now time.Duration) {
	switch p := w.pick; {
	case !s.surveyRoom(w, now):
	case p.warm():
		s.grant(w, nil, now)
	default:
		s.grant(w, p.roomiest(), now)
	}
}

// advanceCacheLine lets requests go from the head of the line, until one finds no room.
func (s *Scheduler) advanceCacheLine(load *workload, now time.Duration) {
	for load.line.queue.Len() > 0 {
		w := load.line.queue.First().Value
		p := w.pick
		if !s.surveyRoom(w, now) {
			continue
		}
		if p.warm() || !load.returning.Load() || !p.guardsWorkingSet() {
			s.grant(w, nil, now)
			continue
		}
		c := p.findRoom(now, load.line.tokens)
		if c == nil {
			s.keepWaiting(load, p, now)
			return
		}
		s.grant(w, c, now)
	}
}

// keepWaiting notes the shortage that the head of the line has found, and arranges its next look.
func (s *Scheduler) keepWaiting(load *workload, head *pick, now time.Duration) {
	line, missing := &load.line, load.line.tokens
	for _, c := range head.usable {
		missing -= c.cacheRoom
	}
	load.missing.Store(int64(float64(max(missing, 0)) / usableShare))
	if missing > 0 && now-head.arrived >= reportAfter && now >= line.reportAt {
		line.reportAt = now + reportPeriod
		shortage := load.shortage()
		s.clock.AfterFunc(0, func() {
			s.logger.Warn("conversations have outgrown the cache, so uncached prompts wait for room", "model", shortage.Model,
				"pool", shortage.Pool, "waiting", shortage.Waiting, "missing_tokens", shortage.MissingTokens)
		})
	}
	if !line.looking {
		line.looking = true
		period := min(max(head.usable[0].protectFor()/looksPerProtect, minLookPeriod), maxLookPeriod)
		s.clock.AfterFunc(period, func() { s.lookForRoom(load) })
	}
}

func (s *Scheduler) lookForRoom(load *workload) {
	s.room.mu.Lock()
	defer s.unlockRoom()
	load.line.looking = false
	s.advanceCacheLine(load, s.clock.Now())
}

// armCacheCheck ends the request's wait at its limit. That is read again every second, since clients
// may meanwhile show less patience.
func (s *Scheduler) armCacheCheck(w *waiter, now time.Duration) {
	p := w.pick
	p.settings, p.patience = s.settings.Load(), s.patience.Find(p.shedKey())
	left := p.arrived + p.maxCacheWait(now) - now
	if left <= 0 || !p.byPrefix() {
		s.endCacheWait(w, now)
		return
	}
	w.stopTimer = s.clock.AfterFunc(min(left, maxCheckPeriod), func() {
		s.room.mu.Lock()
		defer s.unlockRoom()
		if w.inCacheLine {
			s.armCacheCheck(w, s.clock.Now())
		}
	})
}
