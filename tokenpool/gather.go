package tokenpool

import "time"

// A worker that has slept finds the CPU's caches cold, which costs more than counting a warm prompt does.
// So it is woken once in gatherPeriod for the jobs that no request waits for, unless they pile up.
const (
	gatherPeriod = 50 * time.Millisecond
	maxGathered  = 16
	// They may fill one part in gatheredShare of the queue.
	gatheredShare = 4
)

// gather queues a job in the quick lane, for the next of those wake-ups. Its budget starts then.
// The caller holds mu.
func (q *queue) gather(j *job, limitBytes int) {
	now := time.Now()
	switch next := q.wakeAt.Add(gatherPeriod); {
	case len(q.quick.waiting)+1 >= maxGathered || q.bytes > limitBytes/gatheredShare:
		q.quick.ready.Signal()
	case !now.Before(next):
		q.wakeAt = now
		q.quick.ready.Signal()
	case !now.Before(q.wakeAt):
		q.wakeAt = next
		q.alarm.Reset(next.Sub(now))
	}
	j.postpone(max(q.wakeAt.Sub(now), 0))
	q.quick.waiting = append(q.quick.waiting, j)
}

// hurry wakes a worker for the jobs that have been gathered.
func (q *queue) hurry() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.quick.waiting) > 0 {
		q.quick.ready.Signal()
	}
}
