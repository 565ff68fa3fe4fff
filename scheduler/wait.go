package scheduler

import (
	"sync"
	"sync/atomic"
	"time"

	"warmpath/guards/admission"
)

const (
	// ageingFactor bounds overtaking: a request is passed only by those that arrive within this many
	// times the difference between their prefill times.
	ageingFactor = 8
	// admitShare is how much of the queue timeout a newcomer's expected wait may be. One that would
	// probably time out is better refused now.
	admitShare = 0.8
	// When desertedShare of recent waiters have given up, the last within desertedFor, the wait is longer
	// than clients will bear.
	desertedShare = 0.25
	desertedFor   = 5 * time.Second
)

// A waiter is a request in the waiting room.
type waiter struct {
	admission.Entry[*waiter]
	pick      *pick
	ticket    *Ticket
	done      func(error)
	err       error
	deadline  time.Duration
	stage     stage
	share     int64 // of its uncached tokens, counted on each candidate
	yields    int   // times that it let others go first, to wait for its cache
	stopTimer func() bool
}

// The waitingRoom holds requests for two reasons. Admission: limits leave no room. Late binding: the
// best endpoint has a prefill backlog, and by waiting here rather than there the request can be passed
// by shorter ones, and can still go elsewhere.
//
// No wake-up is lost: a waiter is counted on its endpoints before they are read, and whatever frees an
// endpoint does so before it reads that count.
type waitingRoom struct {
	length atomic.Int64 // of queue; written under mu

	mu         sync.Mutex
	queue      admission.Queue[*waiter]
	wanted     map[*Endpoint]struct{} // the waiters' candidates
	overdue    int                    // waiters at that stage
	finished   []*waiter              // to be told once mu is unlocked
	deserted   float64                // the moving share of waiters that gave up rather than were placed
	desertedAt time.Duration
	wakeAt     time.Duration
	stopTimer  func() bool // of the timer for wakeAt; nil when there is none
}

// enqueue adds a request to the waiting room, which it may leave at once.
func (s *Scheduler) enqueue(p *pick, t *Ticket, done func(error)) *waiter {
	w := &waiter{pick: p, ticket: t, done: done, deadline: p.arrived + p.settings.QueueTimeout, stage: waiting}
	w.Value, w.Priority, w.Rank = w, p.req.Priority, p.arrived
	w.Flow = admission.Flow{Tenant: p.req.Tenant, Pool: p.req.Pool, Model: p.req.Model}
	switch {
	case p.mayHold():
		w.Rank += duration(ageingFactor * float64(p.promptTokens-p.bestTokens) * p.secondsPerToken)
	case p.req.DecodeOnly:
		w.Priority, w.Flow = admission.High, admission.Flow{Pool: p.req.Pool, Model: p.req.Model}
		w.Rank -= p.settings.QueueTimeout
	}

	r := &s.room
	r.mu.Lock()
	defer s.unlockRoom()
	if r.deserted > desertedShare && p.arrived-r.desertedAt < desertedFor {
		// Oldest first would spend the engines on requests that are about to be abandoned, and answer
		// none. Newest first answers as many as they can serve.
		w.Rank -= 2 * p.arrived
	}
	if r.wanted == nil {
		r.wanted = map[*Endpoint]struct{}{}
	}
	w.share = int64((p.promptTokens-p.bestTokens)/len(p.req.Candidates) + 1)
	for _, e := range p.req.Candidates {
		e.scheduler.Store(s)
		e.heldTokens.Add(w.share)
		if e.waiters.Add(1) == 1 {
			r.wanted[e] = struct{}{}
		}
	}
	r.queue.Push(&w.Entry)
	r.length.Add(1)
	if !p.mayHold() {
		r.markOverdue(w)
	}
	now := s.clock.Now()
	s.pass(now)
	if w.Queued() && !p.anyOpen() {
		s.finish(w, ErrNoEndpoint, now)
	}
	if w.Queued() && p.oversubscribed() && r.queue.Ahead(&w.Entry) > 0 &&
		seconds(s.expectedWait(w)) > admitShare*seconds(p.settings.QueueTimeout) {
		last := w.Last().Value
		s.finish(last, s.refusal(last, ErrQueueFull), now)
	}
	if w.Queued() && p.bearable(now) > 0 {
		s.trim(w, now)
	}
	if w.Queued() && r.queue.Len() > p.settings.QueueSize {
		s.placeOrRefuse(r.queue.Victim(&w.Entry).Value, ErrQueueFull, now)
	}
	if w.Queued() {
		until := w.deadline
		if w.stage == waiting {
			until = min(until, p.arrived+p.settings.MaxHold)
		}
		w.stopTimer = s.clock.AfterFunc(until-now, func() { s.expire(w) })
	}
	return w
}

func (r *waitingRoom) markOverdue(w *waiter) {
	if w.stage != overdue {
		w.stage = overdue
		r.overdue++
	}
}

// expire ends a waiter's hold, and at its deadline ends its wait.
func (s *Scheduler) expire(w *waiter) {
	s.room.mu.Lock()
	defer s.unlockRoom()
	if !w.Queued() {
		return
	}
	now := s.clock.Now()
	// In an overload the places that look free are being kept for those ahead. Giving them to whoever
	// has waited longest would fill the engines with the costliest requests.
	if !w.pick.oversubscribed() {
		s.room.markOverdue(w)
	}
	s.pass(now)
	switch {
	case !w.Queued():
	case now >= w.deadline:
		s.placeOrRefuse(w, ErrQueueTimeout, now)
	default:
		w.stopTimer = s.clock.AfterFunc(w.deadline-now, func() { s.expire(w) })
	}
}

// placeOrRefuse ends a wait. A request that is held only for a better placement is never refused.
func (s *Scheduler) placeOrRefuse(w *waiter, cause error, now time.Duration) {
	stage := overdue
	if w.pick.oversubscribed() {
		stage = w.stage
	}
	switch w.pick.place(w.ticket, now, stage) {
	case placed:
		s.finish(w, nil, now)
	case allClosed:
		s.finish(w, ErrNoEndpoint, now)
	default:
		s.finish(w, s.refusal(w, cause), now)
	}
}

// leave frees the place of a waiter whose client has gone.
func (s *Scheduler) leave(w *waiter, cause error) {
	s.room.mu.Lock()
	defer s.unlockRoom()
	if w.Queued() {
		now := s.clock.Now()
		s.metrics.abandoned.Inc()
		s.room.deserted += (1 - s.room.deserted) / meanSamples
		s.room.desertedAt = now
		s.audiences.deserted(w.pick.audience(), now, now-w.pick.arrived)
		s.finish(w, cause, now)
		s.pass(now)
	}
}

// refuseStranded fails the waiters whose candidates have all closed.
func (s *Scheduler) refuseStranded() {
	s.room.mu.Lock()
	defer s.unlockRoom()
	for entry := range s.room.queue.All {
		if !entry.Value.pick.anyOpen() {
			s.finish(entry.Value, ErrNoEndpoint, s.clock.Now())
		}
	}
}

// Recall ends the wait of some requests with ErrRecalled, so that they can ask again with better
// candidates. A decode leg is never recalled, since its prefill is done. wanted runs under a mutex.
func (s *Scheduler) Recall(wanted func(*Request) bool) {
	s.room.mu.Lock()
	defer s.unlockRoom()
	for entry := range s.room.queue.All {
		if req := &entry.Value.pick.req; !req.DecodeOnly && wanted(req) {
			s.finish(entry.Value, ErrRecalled, s.clock.Now())
		}
	}
}

// dispatch places the waiters that can now start.
func (s *Scheduler) dispatch() {
	s.room.mu.Lock()
	defer s.unlockRoom()
	s.pass(s.clock.Now())
}

// finish takes a waiter out of the room, placed if err is nil.
func (s *Scheduler) finish(w *waiter, err error, now time.Duration) {
	r := &s.room
	if err == nil {
		r.queue.Serve(&w.Entry)
		r.deserted -= r.deserted / meanSamples
		s.metrics.queueing.observe(now - w.pick.arrived)
	} else {
		r.queue.Remove(&w.Entry)
		w.ticket.Queued = now - w.pick.arrived
	}
	r.length.Add(-1)
	if w.stage == overdue {
		r.overdue--
	}
	if w.stopTimer != nil {
		w.stopTimer()
	}
	for _, e := range w.pick.req.Candidates {
		e.heldTokens.Add(-w.share)
		if e.waiters.Add(-1) == 0 {
			delete(r.wanted, e)
		}
	}
	w.err = err
	r.finished = append(r.finished, w)
}

// unlockRoom unlocks the mutex and then tells the finished waiters, whose callbacks may call back in.
func (s *Scheduler) unlockRoom() {
	finished := s.room.finished
	s.room.finished = nil
	s.room.mu.Unlock()
	for _, w := range finished {
		w.pick.free()
		w.done(w.err)
	}
}

func (s *Scheduler) refusal(w *waiter, cause error) error {
	s.metrics.refused(cause)
	return admission.Refuse(cause, s.expectedWait(w))
}

// expectedWait estimates a waiter's time to get under the limits, from how fast places have been
// freed. It is zero when unknown.
func (s *Scheduler) expectedWait(w *waiter) time.Duration {
	var perSecond, stays float64
	rivals, known := 0, 0
	for _, e := range w.pick.req.Candidates {
		rivals = max(rivals, int(e.waiters.Load())-1)
		if stay := seconds(time.Duration(e.stay.Load())); stay > 0 && !e.Closed() {
			stays += stay
			known++
		}
	}
	if known == 0 {
		return 0
	}
	// With the limits reached, the requests in flight are as many as there can be.
	for _, e := range w.pick.req.Candidates {
		if !e.Closed() {
			perSecond += float64(e.Inflight()) * float64(known) / stays
		}
	}
	if pool := w.pick.pool(); pool != nil && !pool.Admits(pool.Load()) {
		perSecond = float64(pool.Limit()) * float64(known) / stays
	}
	if perSecond == 0 {
		return 0
	}
	return duration((float64(min(s.room.queue.Ahead(&w.Entry), rivals)) + 0.5) / perSecond)
}

func (p *pick) anyOpen() bool {
	for _, e := range p.req.Candidates {
		if !e.Closed() {
			return true
		}
	}
	return false
}

// oversubscribed reports whether more requests wait for the candidates than their limits have room for.
func (p *pick) oversubscribed() bool {
	places, waiters := 0, 0
	for _, e := range p.req.Candidates {
		if load := e.gauge.Load(); !load.Closed() {
			places += e.gauge.Room(load)
			waiters = max(waiters, int(e.waiters.Load()))
		}
	}
	if pool := p.pool(); pool != nil {
		places = min(places, pool.Room(pool.Load()))
	}
	return waiters > places
}

// hasRoom reports whether the limits would let the request start.
func (p *pick) hasRoom() bool {
	if pool := p.pool(); pool != nil && !pool.Admits(pool.Load()) {
		return false
	}
	for _, e := range p.req.Candidates {
		if e.gauge.Admits(e.gauge.Load()) {
			return true
		}
	}
	return false
}
