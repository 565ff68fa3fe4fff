package tokenpool

import (
	"slices"
	"sync"
	"time"
)

// maxJobs bounds the queue's length, and so the time that choosing the next job takes.
const maxJobs = 1024

// queue holds the jobs that no worker is running, in two lanes with their own workers.
type queue struct {
	mu          sync.Mutex
	quick, slow lane
	// jobs and bytes also count the jobs that are running.
	jobs, bytes int
	// peak is the most bytes since takePeak was last called.
	peak   int
	closed bool
	// wakeAt is the latest wake-up for gathered jobs. If it has yet to come, alarm brings it.
	wakeAt time.Time
	alarm  *time.Timer
}

type lane struct {
	waiting []*job // oldest first
	ready   sync.Cond
	// recheck asks the worker to check the fast encoders when it has no job.
	recheck bool
	// warmUps counts the times that each worker was asked to warm them up.
	warmUps int
}

// A chore is what a worker does when it has no job.
type chore uint8

const (
	noChore chore = iota
	recheck
	warmUp
)

func newQueue() *queue {
	q := &queue{}
	q.quick.ready.L, q.slow.ready.L = &q.mu, &q.mu
	q.alarm = time.AfterFunc(time.Hour, q.hurry)
	q.alarm.Stop()
	return q
}

func (q *queue) size() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.bytes
}

// takePeak returns the most bytes held since its last call.
func (q *queue) takePeak() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	peak := q.peak
	q.peak = q.bytes
	return peak
}

// charge sets a job's share of the limit. The caller holds mu.
func (q *queue) charge(j *job, bytes int) {
	q.bytes += bytes - j.chargedBytes
	j.chargedBytes, q.peak = bytes, max(q.peak, q.bytes)
}

// add queues a new job. To make room it drops jobs that nobody waits for, the largest first.
func (q *queue) add(j *job, limitBytes int) bool {
	var dropped []*job
	defer func() {
		for _, each := range dropped {
			each.finish(OutcomeQueueFull)
		}
	}()
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return false
	}
	for q.jobs >= maxJobs || q.bytes+len(j.body) > limitBytes {
		victim := q.slow.takeLargestUnawaited()
		if victim == nil {
			victim = q.quick.takeLargestUnawaited()
		}
		if victim == nil {
			return false
		}
		q.discharge(victim)
		dropped = append(dropped, victim)
	}
	q.jobs++
	q.charge(j, len(j.body))
	switch {
	case len(j.body) > quickBodyBytes:
		q.slow.push(j)
	case j.late != nil && j.late.queue != nil:
		q.gather(j, limitBytes)
	default:
		q.quick.push(j)
	}
	return true
}

func (q *queue) discharge(j *job) {
	q.jobs--
	q.charge(j, 0)
}

// take waits for the lane's next job, or for a chore. It returns neither once the queue is closed.
// warmUps is the worker's own count of those that it has had.
func (q *queue) take(from *lane, warmUps *int) (*job, chore) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(from.waiting) == 0 {
		if q.closed {
			return nil, noChore
		}
		if *warmUps < from.warmUps {
			*warmUps = from.warmUps
			return nil, warmUp
		}
		if from.recheck {
			from.recheck = false
			return nil, recheck
		}
		from.ready.Wait()
	}
	return from.takeNext(), noChore
}

func (q *queue) askWarmUp() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.quick.warmUps++
	q.quick.ready.Broadcast()
}

// askRecheck leaves the recheck to the slow lane, which is nearly always idle.
func (q *queue) askRecheck() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.slow.recheck = true
	q.slow.ready.Signal()
}

// settle puts a job back after a step on the lane from, or ends it.
func (q *queue) settle(j *job, from *lane, next verdict) {
	q.mu.Lock()
	q.charge(j, j.heldBytes())
	switch {
	case next == finished || q.closed:
		q.discharge(j)
		q.mu.Unlock()
		if next != finished {
			j.outcome = OutcomeCancelled
		}
		j.finish(j.outcome)
		return
	case next == continueSlowly:
		q.slow.push(j)
	case from == &q.quick && len(from.waiting) == 0:
		// This worker takes the job next, so there is no need to wake another.
		from.waiting = append(from.waiting, j)
	default:
		q.quick.push(j)
	}
	q.mu.Unlock()
}

// close ends the waiting jobs and lets the workers go.
func (q *queue) close() {
	q.mu.Lock()
	q.closed = true
	q.alarm.Stop()
	left := slices.Concat(q.quick.waiting, q.slow.waiting)
	q.quick.waiting, q.slow.waiting = nil, nil
	for _, j := range left {
		q.discharge(j)
		j.finish(OutcomeCancelled)
	}
	q.mu.Unlock()
	q.quick.ready.Broadcast()
	q.slow.ready.Broadcast()
}

func (l *lane) push(j *job) {
	l.waiting = append(l.waiting, j)
	l.ready.Signal()
}

// takeNext takes the most urgent job, and among those the one that has had the fewest steps, so
// that a huge prompt delays a small one by one step at most. Idle work takes turns.
func (l *lane) takeNext() *job {
	now := time.Now()
	best, most := 0, idleWork
	for i, j := range l.waiting {
		j.expire(now)
		urgency := j.urgency()
		if urgency < most || urgency == most && urgency != idleWork && j.steps < l.waiting[best].steps {
			best, most = i, urgency
		}
	}
	return l.remove(best)
}

func (l *lane) takeLargestUnawaited() *job {
	best := -1
	for i, j := range l.waiting {
		if j.urgency() != awaited && (best < 0 || j.chargedBytes > l.waiting[best].chargedBytes) {
			best = i
		}
	}
	if best < 0 {
		return nil
	}
	return l.remove(best)
}

func (l *lane) remove(i int) *job {
	j := l.waiting[i]
	l.waiting = slices.Delete(l.waiting, i, i+1)
	return j
}
