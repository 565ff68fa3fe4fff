package scheduler

import (
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"warmpath/guards/admission"
	"warmpath/scheduler/estimate"
)

const (
	// admitShare is how much of the queue timeout a newcomer's expected wait may be. One that would
	// probably time out is better refused now.
	admitShare = 0.8
	// A held waiter checks whether it is really waiting for room, four times in a queue timeout but
	// within these bounds.
	minCheckPeriod = 10 * time.Millisecond
	maxCheckPeriod = time.Second
	// headStart lets a short prompt reach the engine before a long one that is released with it.
	headStart = 5 * time.Millisecond
)

// A waiter is a request in the waiting room.
type waiter struct {
	admission.Entry[*waiter]
	pick      *pick
	positions *candidateIndex
	quote     quote
	stage     stage
	yields    int   // times that it let others go first, to wait for its cache
	share     int64 // of its uncached tokens, counted on each candidate

	holdUntil time.Duration
	deadline  time.Duration // of its wait for room; time for which it is only held moves it back
	checkedAt time.Duration // when its deadline was last moved back
	stopTimer func() bool

	cacheWait

	ticket  *Ticket
	done    func(error)
	err     error
	follows bool // it is told headStart after the others
}

// inQueue reports whether it is in the main queue.
func (w *waiter) inQueue() bool { return w.Queued() && w.line == nil }

// candidate returns nil for an endpoint that the request can't use.
func (w *waiter) candidate(e *Endpoint) *candidate {
	if i, ok := w.positions.of[e]; ok {
		return &w.pick.fleet.all[i]
	}
	return nil
}

// A candidateIndex finds an endpoint in a list of candidates. Waiters with equal lists share one.
type candidateIndex struct {
	endpoints []*Endpoint
	of        map[*Endpoint]int
}

// indexCandidates reuses the last index whose list began with the same endpoint.
func indexCandidates(endpoints []*Endpoint) *candidateIndex {
	first := endpoints[0]
	if x := first.positions; x != nil && slices.Equal(x.endpoints, endpoints) {
		return x
	}
	first.positions = &candidateIndex{endpoints: slices.Clone(endpoints), of: make(map[*Endpoint]int, len(endpoints))}
	for i, e := range endpoints {
		first.positions.of[e] = i
	}
	return first.positions
}

// The waitingRoom holds requests for two reasons. Admission: limits leave no room. Late binding: the
// best endpoint has a prefill backlog, and by waiting here rather than there the request can be passed
// by shorter ones, and can still go elsewhere.
//
// No wake-up is lost: a waiter is counted on its endpoints and its pool before they are read, and
// whatever frees one does so before it reads that count.
type waitingRoom struct {
	clock    Clock
	logger   *slog.Logger
	metrics  *schedulerMetrics
	settings *atomic.Pointer[Options]
	patience *admission.PatienceTable

	length       atomic.Int64 // of queue; written under mu
	inCacheLines atomic.Int64 // written under mu
	woken        atomic.Bool  // a pass is on its way; set by wake and cleared by dispatch

	mu        sync.Mutex
	queue     admission.Queue[*waiter]
	wanted    []*Endpoint   // the waiters' candidates
	overdue   int           // waiters at that stage
	quotes    int           // times that a waiter has priced all its candidates
	finished  []*waiter     // to be told once mu is unlocked
	sweepAt   time.Duration // from when a pass goes through the whole queue
	wakeAt    time.Duration
	stopTimer func() bool // of the timer for wakeAt; nil when there is none
}

func (r *waitingRoom) queued() int { return int(r.length.Load() + r.inCacheLines.Load()) }

// enqueue adds a request to the waiting room, which it may leave at once.
func (r *waitingRoom) enqueue(p *pick, t *Ticket, done func(error)) *waiter {
	r.mu.Lock()
	defer r.unlock()
	now := r.clock.Now()
	p.settings = r.settings.Load()
	w := &waiter{pick: p, ticket: t, done: done}
	if p.gate.needsRoom {
		// If it was recalled, this is what it had been waiting for, and none of that counts towards QueueTimeout.
		p.gate.waited = p.req.Waited
		line := &p.gate.workload.line
		line.add(w, now)
		line.settle(w, now)
	} else {
		r.joinQueue(w, now)
	}
	return w
}

// joinQueue adds a request to the main queue, and refuses what that leaves no room for.
func (r *waitingRoom) joinQueue(w *waiter, now time.Duration) {
	p := w.pick
	w.takePlace(now)
	r.add(w)

	r.pass(now, w)
	if w.inQueue() && !p.fleet.findUsable() {
		r.finish(w, ErrNoEndpoint, now)
	}
	if w.inQueue() && p.fleet.oversubscribed() && r.queue.Ahead(&w.Entry) > 0 &&
		seconds(r.expectedWait(w)) > admitShare*seconds(p.settings.QueueTimeout) {
		last := w.Last().Value
		r.finish(last, r.refusal(last, ErrQueueFull), now)
	}
	if w.inQueue() && p.maxWait(now) > 0 {
		r.trim(w, now)
	}
	if w.inQueue() && r.queue.Len() > p.settings.QueueSize {
		r.placeOrRefuse(r.queue.Victim(&w.Entry).Value, ErrQueueFull, now)
	}
	if w.inQueue() {
		r.armCheck(w, now)
	}
}

// takePlace gives a request its deadlines and its place in the order.
func (w *waiter) takePlace(now time.Duration) {
	p := w.pick
	since := p.arrived + p.gate.waited
	w.stage, w.share = waiting, int64(p.fleet.uncached()/len(p.fleet.usable)+1)
	w.holdUntil, w.deadline, w.checkedAt = since+p.settings.MaxHold, since+p.settings.QueueTimeout, since
	w.Value, w.Priority, w.Rank = w, p.req.Priority, p.arrived
	w.Flow = admission.Flow{Tenant: p.req.Tenant, Pool: p.req.Pool, Model: p.req.Model}
	if p.mayHold() {
		w.Rank += duration(p.settings.Cost.ShortestFirst * float64(p.fleet.uncached()) * p.fleet.SecondsPerToken)
	}
	if p.patience.NewestFirst(now) {
		w.Rank -= 2 * p.arrived
	}
}

// add counts a waiter in. countOut undoes it.
func (r *waitingRoom) add(w *waiter) {
	p := w.pick
	w.positions = indexCandidates(p.req.Candidates)
	for _, e := range p.req.Candidates {
		e.heldTokens.Add(w.share)
		if e.waiters.Load() == 0 {
			e.room.Store(r)
			e.changes.Or(changedLoad) // nothing is signalled while nobody waits
			r.wanted = append(r.wanted, e)
		}
		e.waiters.Add(1)
	}
	if p.pool != nil {
		p.pool.waiters.Add(1)
	}
	r.queue.Push(&w.Entry)
	r.length.Add(1)
	if !p.mayHold() {
		w.stage = overdue
		r.overdue++
	}
}

// finish takes a waiter out of the room, placed if err is nil.
func (r *waitingRoom) finish(w *waiter, err error, now time.Duration) {
	p := w.pick
	if err == nil {
		r.queue.Serve(&w.Entry)
		r.patience.Find(p.shedKey()).Served()
		r.metrics.queueing.observe(now - p.arrived)
	} else {
		r.queue.Remove(&w.Entry)
		w.ticket.Queued = now - p.arrived
	}
	r.countOut(w)
	w.err = err
	r.finished = append(r.finished, w)
}

// countOut follows a waiter's removal from the queue.
func (r *waitingRoom) countOut(w *waiter) {
	p := w.pick
	r.length.Add(-1)
	if w.stage == overdue {
		r.overdue--
	}
	if w.stopTimer != nil {
		w.stopTimer()
	}
	if p.pool != nil {
		p.pool.waiters.Add(-1)
	}
	for _, e := range p.req.Candidates {
		e.heldTokens.Add(-w.share)
		if e.waiters.Add(-1) == 0 {
			e.positions = nil
		}
	}
	r.wanted = slices.DeleteFunc(r.wanted, func(e *Endpoint) bool { return e.waiters.Load() == 0 })
	if w.promised > 0 {
		p.gate.granted.endpoint.promised.Add(-w.promised)
	}
}

// unlock unlocks the mutex and then tells the finished waiters, whose callbacks may call back in.
func (r *waitingRoom) unlock() {
	finished := r.finished
	r.finished = nil
	r.mu.Unlock()
	// A ticket belongs to its caller once that is told, so all are read first.
	for i, w := range finished {
		w.follows = w.err == nil && w.ticket.start.Tokens >= estimate.StepTokens && slices.ContainsFunc(finished[:i], w.outweighs)
	}
	for _, w := range finished {
		w.pick.free()
		if w.follows {
			r.clock.AfterFunc(headStart, func() { w.done(nil) })
		} else {
			w.done(w.err)
		}
	}
}

// outweighs reports whether other has been placed on the same endpoint with a prefill that fits in one step.
func (w *waiter) outweighs(other *waiter) bool {
	return other.err == nil && other.ticket.Endpoint == w.ticket.Endpoint && other.ticket.start.Tokens < estimate.StepTokens
}

func (r *waitingRoom) markOverdue(w *waiter) {
	if w.stage != overdue {
		w.stage = overdue
		r.overdue++
		r.voidQuote(w)
	}
}

// voidQuote makes the next pass price all of a waiter's candidates.
func (r *waitingRoom) voidQuote(w *waiter) { w.quote, r.sweepAt = quote{}, 0 }

// armCheck sets the timer for a waiter's next check.
func (r *waitingRoom) armCheck(w *waiter, now time.Duration) {
	next := w.deadline
	if w.stage == waiting {
		next = min(next, now+min(max(w.pick.settings.QueueTimeout/4, minCheckPeriod), maxCheckPeriod))
		if w.checkedAt < w.holdUntil {
			next = min(next, w.holdUntil)
		}
	}
	w.stopTimer = r.clock.AfterFunc(next-now, func() { r.check(w) })
}

// check ends a waiter's hold at MaxHold, and its wait for room at QueueTimeout.
//
// While limits are oversubscribed the wait is for room, whatever the backlogs. The places that look
// free are being kept for those ahead, and giving them to whoever has waited longest would fill the
// engines with the costliest requests.
func (r *waitingRoom) check(w *waiter) {
	r.mu.Lock()
	defer r.unlock()
	if !w.inQueue() {
		return
	}
	now := r.clock.Now()
	if w.stage == waiting && !w.pick.fleet.oversubscribed() {
		w.deadline += now - w.checkedAt
		if now >= w.holdUntil {
			r.markOverdue(w)
			r.pass(now, nil)
		}
	}
	w.checkedAt = now
	if w.inQueue() && now >= w.deadline {
		r.pass(now, nil) // a place that has just come free goes to the head of the queue
	}
	switch {
	case !w.inQueue():
	case now >= w.deadline:
		r.placeOrRefuse(w, ErrQueueTimeout, now)
	default:
		r.armCheck(w, now)
	}
}

// placeOrRefuse ends a wait. A request that is held only for a better placement is never refused.
func (r *waitingRoom) placeOrRefuse(w *waiter, cause error, now time.Duration) {
	w.pick.gate.passed = true
	stage := overdue
	if w.pick.fleet.oversubscribed() {
		stage = w.stage
	}
	switch w.pick.place(w.ticket, now, stage, false) {
	case placed:
		r.finish(w, nil, now)
	case noneUsable:
		r.finish(w, ErrNoEndpoint, now)
	default:
		r.finish(w, r.refusal(w, cause), now)
	}
}

// leave frees the place of a waiter whose client has gone.
func (r *waitingRoom) leave(w *waiter, cause error) {
	r.mu.Lock()
	defer r.unlock()
	if w.Queued() {
		now := r.clock.Now()
		if !errors.Is(cause, ErrRecalled) { // a recalled request goes on waiting elsewhere
			r.metrics.abandoned.Inc()
			r.patience.Abandoned(w.pick.shedKey(), now, now-w.pick.arrived, true)
		}
		if w.line != nil {
			w.line.drop(w, cause, now)
			return
		}
		r.finish(w, cause, now)
		r.wake()
	}
}
