package tokenpool

import (
	"sync/atomic"
	"time"
)

// maxAwait bounds how far a long budget can make the log fall behind.
const maxAwait = 250 * time.Millisecond

// Late is the count of a request that didn't wait for it.
type Late struct {
	// outcome and tokens are written by whoever holds the request's job.
	outcome atomic.Uint32
	tokens  atomic.Int64
	// Both are zero unless the count is expected soon. Its job is then gathered in queue.
	awaitUntil time.Time
	queue      *queue
}

func newLate(outcome Outcome) *Late {
	late := &Late{}
	late.outcome.Store(uint32(outcome))
	return late
}

// Count returns the request's outcome so far, and its tokens, media aside, or 0 until they have
// all been counted. It never waits.
func (l *Late) Count() (tokens int, outcome string) {
	// Reading in the opposite order of the writes gives no final outcome without its tokens.
	outcome = Outcome(l.outcome.Load()).String()
	return int(l.tokens.Load()), outcome
}

// Await returns once the request has an outcome, or its budget is over, and reports whether it had
// to wait. Few do, so it polls, and the others pay for no channel.
func (l *Late) Await() (waited bool) {
	for Outcome(l.outcome.Load()) == OutcomePending && time.Now().Before(l.awaitUntil) {
		if !waited {
			l.queue.hurry()
		}
		time.Sleep(time.Millisecond)
		waited = true
	}
	return waited
}
