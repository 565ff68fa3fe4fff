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
	room     *waitingRoom
	load     *workload
	queue    admission.Queue[*waiter]
	tokens   int  // uncached, of all that wait
	looking  bool // a timer will call look
	reportAt time.Duration
}

// A cacheWait is a waiter's part in a cacheLine.
type cacheWait struct {
	line       *cacheLine // nil unless the waiter's Entry is in one
	joinedAt   time.Duration
	lineTokens int   // its part of the line's tokens
	promised   int64 // tokens of room on the candidate that it was granted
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

// add puts a request in line. settle must follow.
func (l *cacheLine) add(w *waiter, now time.Duration) {
	p, r := w.pick, l.room
	w.Value, w.Priority, w.Rank, w.Flow = w, p.req.Priority, p.arrived, admission.Flow{Tenant: p.req.Tenant}
	w.cacheWait = cacheWait{line: l, joinedAt: now, lineTokens: p.fleet.uncached()}
	l.queue.Push(&w.Entry)
	l.tokens += w.lineTokens
	l.load.waiting.Add(1)
	r.inCacheLines.Add(1)
}

// settle lets a newcomer go if there is room for it, and otherwise bounds its wait.
func (l *cacheLine) settle(w *waiter, now time.Duration) {
	l.advance(now)
	if w.line != nil && l.room.queued() > w.pick.settings.QueueSize {
		l.endWait(l.queue.Victim(&w.Entry).Value, now)
	}
	if w.line != nil {
		l.armCheck(w, now)
	}
}

// takeOver moves a request out of the main queue, where its prompt was evicted while it was held. Sent on,
// it would evict another's, and caches that have begun to thrash would never stop.
func (l *cacheLine) takeOver(w *waiter, now time.Duration) {
	l.room.queue.Remove(&w.Entry)
	l.room.countOut(w)
	w.quote = quote{}
	l.add(w, now)
	l.after(minLookPeriod, w, l.settle) // not within the pass that found it, since settling may begin one
}

// quit undoes add's counting.
func (l *cacheLine) quit(w *waiter, now time.Duration) {
	l.queue.Remove(&w.Entry)
	l.tokens -= w.lineTokens
	l.load.waiting.Add(-1)
	l.room.inCacheLines.Add(-1)
	if w.stopTimer != nil {
		w.stopTimer()
	}
	w.line, w.stopTimer = nil, nil
	w.pick.gate.waited += now - w.joinedAt
	l.room.metrics.cacheWait.observe(now - w.joinedAt)
}

// drop ends a request's wait with an error.
func (l *cacheLine) drop(w *waiter, err error, now time.Duration) {
	l.quit(w, now)
	w.ticket.Queued, w.err = now-w.pick.arrived, err
	l.room.finished = append(l.room.finished, w)
}

// grant moves a request on to the main queue, with room promised to it on c unless that is nil.
func (l *cacheLine) grant(w *waiter, c *candidate, now time.Duration) {
	p := w.pick
	l.queue.Serve(&w.Entry)
	l.quit(w, now)
	p.gate.granted, p.gate.passed = c, true
	if c != nil {
		w.promised = int64(p.promptTokens - c.tokens)
		c.endpoint.promised.Add(w.promised)
	}
	l.room.joinQueue(w, now)
}

// resurvey brings a waiting request's view of its candidates up to date. It fails the request if none is usable.
func (l *cacheLine) resurvey(w *waiter, now time.Duration) bool {
	if !w.pick.fleet.take(now, false) {
		l.drop(w, ErrNoEndpoint, now)
		return false
	}
	for _, c := range w.pick.fleet.usable {
		c.readRoom(now)
	}
	return true
}

// endWait sends a request on although it has found no room.
func (l *cacheLine) endWait(w *waiter, now time.Duration) {
	if l.resurvey(w, now) {
		l.grant(w, nil, now)
	}
}

// advance lets requests go from the head of the line, until one finds no room.
func (l *cacheLine) advance(now time.Duration) {
	for l.queue.Len() > 0 {
		w := l.queue.First().Value
		gate := &w.pick.gate
		if !l.resurvey(w, now) {
			continue
		}
		if gate.warm() || !l.load.gains() || !gate.on() {
			l.grant(w, nil, now)
			continue
		}
		c := gate.findRoom(now, l.tokens)
		if c == nil {
			l.keepWaiting(w.pick, now)
			return
		}
		l.grant(w, c, now)
	}
}

// keepWaiting notes the shortage that the head of the line has found, and arranges its next look.
func (l *cacheLine) keepWaiting(head *pick, now time.Duration) {
	r, missing := l.room, l.tokens
	for _, c := range head.fleet.usable {
		missing -= c.cacheRoom
	}
	l.load.missing.Store(int64(float64(max(missing, 0)) / usableShare))
	if missing > 0 && now-head.arrived >= reportAfter && now >= l.reportAt {
		l.reportAt = now + reportPeriod
		shortage := l.load.shortage()
		r.clock.AfterFunc(0, func() {
			r.logger.Warn("conversations have outgrown the cache, so uncached prompts wait for room", "model", shortage.Model,
				"pool", shortage.Pool, "waiting", shortage.Waiting, "missing_tokens", shortage.MissingTokens)
		})
	}
	if !l.looking {
		l.looking = true
		r.clock.AfterFunc(min(max(head.fleet.usable[0].protectFor()/looksPerProtect, minLookPeriod), maxLookPeriod), l.look)
	}
}

func (l *cacheLine) look() {
	l.room.mu.Lock()
	defer l.room.unlock()
	l.looking = false
	l.advance(l.room.clock.Now())
}

// armCheck ends the request's wait at its limit. That is read again every second, since clients may
// meanwhile show less patience.
func (l *cacheLine) armCheck(w *waiter, now time.Duration) {
	p, r := w.pick, l.room
	p.settings, p.patience = r.settings.Load(), r.patience.Find(p.shedKey())
	left := p.arrived + p.gate.maxWait(now) - now
	if left <= 0 || !p.byPrefix() {
		l.endWait(w, now)
		return
	}
	l.after(min(left, maxCheckPeriod), w, l.armCheck)
}

// after calls step once d has passed, if the request is still in line.
func (l *cacheLine) after(d time.Duration, w *waiter, step func(*waiter, time.Duration)) {
	r := l.room
	w.stopTimer = r.clock.AfterFunc(d, func() {
		r.mu.Lock()
		defer r.unlock()
		if w.line != nil {
			step(w, r.clock.Now())
		}
	})
}
