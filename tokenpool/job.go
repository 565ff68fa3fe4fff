package tokenpool

import (
	"context"
	"sync/atomic"
	"time"

	"warmpath/tokenpool/native"
)

const (
	// A native call can't be interrupted. One that would take more than a few milliseconds runs
	// on the slow lane's thread, where the kernel can preempt it.
	quickBodyBytes  = 2 << 20
	quickSliceBytes = 8 << 10
	// The library needs over 100 bytes of memory for each byte of a slice.
	maxSliceBytes = 1 << 20
	maxBodyBytes  = 16 << 20
	// maxPooledBytes bounds the buffers that a job keeps for the next request.
	maxPooledBytes = 2 << 20
)

// job is one request in the queue. Whoever took it from the queue owns it, except for the
// atomics, and the timer, which is the waiting request's.
type job struct {
	encoding
	pool *Pool
	kind Kind
	body []byte
	// chargedBytes is the job's share of the queue's limit, and steps how many turns it has had.
	chargedBytes int
	steps        int

	// due is the end of the budget, and streak is told whether it was met.
	due    time.Time
	streak *streak
	// late is set if the request never waits. The job then counts its own outcome in tally.
	late  *Late
	tally *tally
	// tokensWhenDue is how many tokens such a job had counted at its last step within the budget.
	tokensWhenDue int

	timer *time.Timer
	// abandoned is set once the rest is work for idle time: by the request when it stops waiting,
	// or else by expire.
	abandoned atomic.Bool
	// published is written by the worker before each slow step. The request reads it at its
	// deadline, whatever the worker is doing.
	published atomic.Pointer[progress]

	// done gets a value when the fields below are final and the job holds nothing native.
	done      chan struct{}
	outcome   Outcome
	result    progress
	hasResult bool
}

func newJob(pool *Pool) *job {
	timer := time.NewTimer(time.Hour)
	timer.Stop()
	return &job{pool: pool, timer: timer, done: make(chan struct{}, 1)}
}

func (j *job) start(entry *entry, request Request, late *Late, budget time.Duration) {
	j.due, j.streak = time.Now().Add(budget), entry.encoder.pace.of(len(request.Body))
	j.late, j.tally, j.tokensWhenDue = late, entry.tally, 0
	j.encoding = encoding{encoder: entry.encoder, countOnly: late != nil, ids: j.ids[:0], ends: j.ends[:0]}
	j.kind, j.body = request.Kind, append(j.body[:0], request.Body...)
	j.steps, j.result, j.hasResult = 0, progress{}, false
	j.published.Store(nil)
	j.abandoned.Store(false)
}

// postpone moves the budget of a job that no request waits for.
func (j *job) postpone(by time.Duration) {
	j.due, j.late.awaitUntil = j.due.Add(by), j.late.awaitUntil.Add(by)
}

// wait returns when the job is done or due, with what there is by then.
func (j *job) wait(ctx context.Context, result *Result, done *progress) Outcome {
	j.timer.Reset(time.Until(j.due))
	outcome, streak := OutcomeDeadline, j.streak
	select {
	case <-j.done:
		j.timer.Stop()
		outcome = j.outcome
		if outcome != OutcomeQueueFull {
			streak.met()
		}
		if j.hasResult {
			// The prefix starts the job's buffer, so the two can swap instead of copying.
			*done = j.result
			result.IDs, j.ids = j.ids[:len(done.prefix)], result.IDs
		}
		j.recycle()
		return outcome
	case <-ctx.Done():
		j.timer.Stop()
		outcome = OutcomeCancelled
	case <-j.timer.C:
	}
	// The job now belongs to the workers alone, who finish it when they are idle.
	j.abandoned.Store(true)
	if published := j.published.Load(); published != nil {
		*done = *published
		result.IDs = append(result.IDs, done.prefix...)
	}
	if outcome == OutcomeDeadline {
		streak.missed(len(result.IDs))
	}
	return outcome
}

func (j *job) recycle() {
	if cap(j.body) <= maxPooledBytes && 4*cap(j.ids) <= maxPooledBytes {
		j.streak, j.late, j.tally = nil, nil, nil
		j.pool.jobs.Put(j)
	}
}

// An urgency orders jobs, the lowest first.
type urgency uint8

const (
	awaited urgency = iota
	withinBudget
	idleWork
)

func (j *job) urgency() urgency {
	switch {
	case j.abandoned.Load():
		return idleWork
	case j.late != nil:
		return withinBudget
	}
	return awaited
}

// expire does for a job that nobody waits for what a waiting request does at its deadline.
func (j *job) expire(now time.Time) {
	if j.urgency() == withinBudget && now.After(j.due) {
		j.abandoned.Store(true)
		j.streak.missed(j.tokensWhenDue)
		j.report(OutcomeDeadline)
	}
}

// report gives a request that didn't wait its outcome, unless it has one.
func (j *job) report(outcome Outcome) {
	if Outcome(j.late.outcome.Load()) == OutcomePending {
		j.late.outcome.Store(uint32(outcome))
		j.pool.count(j.tally, outcome)
	}
}

// heldBytes is about how much memory the job holds.
func (j *job) heldBytes() int {
	if j.prompt == nil {
		return len(j.body)
	}
	return len(j.body) + len(j.prompt.Text)
}

// verdict is what becomes of a job after a step.
type verdict uint8

const (
	finished verdict = iota // j.outcome is set
	continueQuickly
	continueSlowly
)

// step takes all that it can from the cache, and calls an encoder once at most.
func (j *job) step(on *native.Thread, onSlowLane bool) verdict {
	j.steps++
	if j.prompt == nil {
		var err error
		if j.prompt, err = j.encoder.read(on, j.kind, j.body); err != nil {
			j.outcome = outcomeOf(err)
			return finished
		}
	}
	slice, ok := j.nextUncached()
	if !ok {
		return j.completed()
	}
	if j.late == nil {
		soFar := j.progress()
		j.published.Store(&soFar)
	} else if time.Now().Before(j.due) {
		j.tokensWhenDue = j.progress().tokens
	}
	switch size := slice.End - slice.Start; {
	case size > maxSliceBytes:
		j.outcome = OutcomeTooLarge
		return finished
	case size > quickSliceBytes && !onSlowLane:
		return continueSlowly
	}
	before := j.offset
	fast, err := j.encode(on, slice)
	if err != nil {
		j.outcome = OutcomeTokenizerError
		return finished
	}
	j.pool.fast.encoded(j.offset-before, fast)
	if j.offset == len(j.prompt.Text) {
		j.nextUncached() // only adds the closing tokens
		return j.completed()
	}
	return continueQuickly
}

func (j *job) completed() verdict {
	if j.outcome = OutcomeExact; j.prompt.Media > 0 {
		j.outcome = OutcomeMedia
	}
	return finished
}

// finish frees what the job holds and wakes its request, which may reuse the job at once.
func (j *job) finish(outcome Outcome) {
	if j.prompt != nil {
		j.result, j.hasResult = j.progress(), true
		j.prompt.Close()
	}
	j.encoder.Close()
	j.prompt, j.encoder, j.outcome = nil, nil, outcome
	if j.late == nil {
		j.done <- struct{}{}
		return
	}
	j.expire(time.Now())
	if outcome == OutcomeExact {
		j.tally.learn(j.result.tokens, j.result.doneBytes)
	}
	if outcome == OutcomeExact || outcome == OutcomeMedia {
		j.late.tokens.Store(int64(j.result.tokens))
	}
	if j.urgency() == withinBudget && outcome != OutcomeQueueFull {
		j.streak.met()
	}
	j.report(outcome)
	j.recycle()
}
