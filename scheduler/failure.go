package scheduler

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	// failureWeight is how many requests a failed attempt is priced as. One would not do: its retry
	// loads another endpoint, which would earn the failing one more first attempts.
	failureWeight = 2
	// defaultStay stands in until some candidate has finished a request.
	defaultStay = 10 * time.Second
	// Failed attempts are forgotten failureStays mean stays after the last of them.
	failureStays = 4
	// maxFailedBacklog bounds the prefill time that failed attempts are priced at.
	maxFailedBacklog = 30 * time.Second
	// After a failure an endpoint loses near-ties for tieRounds placements per candidate. They are
	// counted rather than timed, so that it holds at any request rate.
	tieRounds = 2
)

// failedLoad is the load that an endpoint would have if its failed attempts had succeeded. Without
// it, an engine that fails at once would look idle and draw traffic. Each failure replaces it.
type failedLoad struct {
	at           time.Duration // of the last failure
	requests     float64       // at that time; it decays over the mean stay
	prefillUntil time.Duration
	tiesToLose   atomic.Int32 // counted down by placements on other endpoints
}

func (f *failedLoad) requestsAt(now, stay time.Duration) float64 {
	return f.requests * math.Exp(-float64(max(now-f.at, 0))/float64(stay))
}

// addFailure prices a failed attempt that had the given prefill time left, and had been chosen from
// so many candidates. A successful one would have lasted for stay.
func (e *Endpoint) addFailure(now, prefill, stay time.Duration, candidates int) {
	for {
		last := e.failed.Load()
		next := &failedLoad{at: now, requests: failureWeight, prefillUntil: now}
		if last != nil {
			next.requests += last.requestsAt(now, stay)
			next.prefillUntil = max(last.prefillUntil, now)
		}
		next.prefillUntil = min(next.prefillUntil+failureWeight*prefill, now+maxFailedBacklog)
		next.tiesToLose.Store(int32(tieRounds * candidates))
		if e.failed.CompareAndSwap(last, next) {
			return
		}
	}
}

// A penalty is what a candidate's failed attempts add to its price.
type penalty struct {
	requests float64
	seconds  float64 // of prefill backlog
	ties     int32   // placements for which it still loses near-ties
}

// surveyFailures sets the candidates' penalties. A penalty raises a candidate only to the load of
// those that aren't failing, and by one request more. So a client whose requests fail everywhere
// neither pushes conversations off their engines nor hides an overloaded one.
func (p *pick) surveyFailures(now time.Duration, planned bool) {
	if stay := p.meanStay(); stay > 0 {
		p.stay = stay
	}
	var weights, batch, backlog float64
	for _, c := range p.usable {
		if f := c.failed; f != nil {
			c.penalty.ties = max(f.tiesToLose.Load(), 0)
			switch {
			case now-f.at < failureStays*p.stay:
				c.penalty.requests = f.requestsAt(now, p.stay)
				c.penalty.seconds = seconds(max(f.prefillUntil-now, 0))
			case c.penalty.ties == 0:
				c.endpoint.failed.CompareAndSwap(f, nil)
			}
		}
		weight := 1 / (1 + c.penalty.requests)
		weights += weight
		batch += weight * float64(c.batch())
		backlog += weight * c.queueSeconds(now, planned)
	}
	for _, c := range p.usable {
		if c.failed != nil {
			c.penalty.requests = min(c.penalty.requests, max(batch/weights-float64(c.batch()), 0)+1)
			c.penalty.seconds = min(c.penalty.seconds, max(backlog/weights-c.queueSeconds(now, planned), 0))
		}
	}
}

// countLostTies counts a placement against the candidates that have failed recently.
func (p *pick) countLostTies() {
	for _, c := range p.usable {
		if c.penalty.ties > 0 {
			c.failed.tiesToLose.Add(-1)
		}
	}
}

// meanStay is how long a successful request lasts on the usable candidates, or zero when unknown.
func (p *pick) meanStay() time.Duration {
	var sum, known int64
	for _, c := range p.usable {
		if stay := c.endpoint.stay.Load(); stay > 0 {
			sum += stay
			known++
		}
	}
	return time.Duration(sum / max(known, 1))
}
