package tokenpool

import (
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
	kind Kind
	body []byte
	// chargedBytes is the job's share of the queue's limit, and steps how many turns it has had.
	chargedBytes int
	steps        int

	timer *time.Timer
	// abandoned is set by the request when it stops waiting.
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

func newJob() *job {
	timer := time.NewTimer(time.Hour)
	timer.Stop()
	return &job{timer: timer, done: make(chan struct{}, 1)}
}

func (j *job) start(encoder *Encoder, request Request, budget time.Duration) {
	j.timer.Reset(budget)
	j.encoding = encoding{encoder: encoder, ids: j.ids[:0], ends: j.ends[:0]}
	j.kind, j.body = request.Kind, append(j.body[:0], request.Body...)
	j.steps, j.result, j.hasResult = 0, progress{}, false
	j.published.Store(nil)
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

// step takes all that it can from the cache, and encodes one slice at most.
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
		if j.outcome = OutcomeExact; j.prompt.Media > 0 {
			j.outcome = OutcomeMedia
		}
		return finished
	}
	soFar := j.progress()
	j.published.Store(&soFar)
	switch size := slice.End - slice.Start; {
	case size > maxSliceBytes:
		j.outcome = OutcomeTooLarge
		return finished
	case size > quickSliceBytes && !onSlowLane:
		return continueSlowly
	}
	if err := j.encode(on, slice); err != nil {
		j.outcome = OutcomeTokenizerError
		return finished
	}
	return continueQuickly
}

// finish frees what the job holds and wakes its request, which may reuse the job at once.
func (j *job) finish(outcome Outcome) {
	if j.prompt != nil {
		j.result, j.hasResult = j.progress(), true
		j.prompt.Close()
	}
	j.encoder.Close()
	j.prompt, j.encoder, j.outcome = nil, nil, outcome
	j.done <- struct{}{}
}
