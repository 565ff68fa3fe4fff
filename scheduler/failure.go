package scheduler

import (
	"cmp"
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
	// A failure is recent for tieRounds placements per candidate. They are counted rather than timed,
	// so that it holds at any request rate, and in an overload that the mean stay has yet to show.
	tieRounds = 2
	// recentWeight is how little the load of an endpoint with a recent failure says about the fleet's.
	recentWeight = 0.01
)

// failedLoad is the load that an endpoint would have if its failed attempts had succeeded. Without
// it, an engine that fails at once would look idle and draw traffic. Each failure replaces it.
type failedLoad struct {
	at           time.Duration // of the last failure
	requests     float64       // at that time; it decays over the mean stay
	prefillUntil time.Duration
	tiesToLose   atomic.Int32 // counted down by the placements that it was a candidate for
	servedSince  atomic.Bool  // the endpoint has served a request since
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

// weight is the candidate's part in the mean load that caps the others' penalties.
func (y *penalty) weight() float64 {
	if y.ties > 0 {
		return recentWeight / (1 + y.requests)
	}
	return 1 / (1 + y.requests)
}

// priceFailures sets the candidates' penalties. A penalty raises a candidate at most to the mean load
// of the others, and by one request more, so a flood of bad requests pushes no conversation off its
// engine. A recent failure raises it all the way to that mean.
func (s *survey) priceFailures(now time.Duration, planned bool) {
	s.stay = cmp.Or(s.meanStay(), defaultStay)
	var weights, batch, backlog float64
	for _, c := range s.usable {
		if c.failed != nil {
			c.penalty = c.endpoint.uncappedPenalty(c.failed, now, s.stay)
		}
		weight := c.penalty.weight()
		weights += weight
		batch += weight * float64(c.batch())
		backlog += weight * c.queueSeconds(now, planned)
	}
	for _, c := range s.usable {
		if c.failed == nil {
			continue
		}
		var batchGap, backlogGap float64
		if others := weights - c.penalty.weight(); others > 0 {
			batchGap = max(batch-weights*float64(c.batch()), 0) / others
			backlogGap = max(backlog-weights*c.queueSeconds(now, planned), 0) / others
		}
		y := &c.penalty
		if y.ties > 0 {
			y.requests, y.seconds = max(y.requests, batchGap), backlogGap
		}
		y.requests, y.seconds = min(y.requests, batchGap+1), min(y.seconds, backlogGap)
	}
}

// uncappedPenalty is what is left of f. Once nothing is, the endpoint forgets it.
func (e *Endpoint) uncappedPenalty(f *failedLoad, now, stay time.Duration) penalty {
	y := penalty{ties: max(f.tiesToLose.Load(), 0)}
	switch {
	case now-f.at < failureStays*stay:
		y.requests, y.seconds = f.requestsAt(now, stay), seconds(max(f.prefillUntil-now, 0))
	case y.ties == 0 && e.failed.CompareAndSwap(f, nil) && !f.servedSince.Load():
		e.openings.Store(-1) // it has missed its share of new conversations, so it starts as a newcomer
	}
	return y
}

// ageFailures counts a placement against the candidates' recent failures. One on an endpoint that has
// served nothing since it failed makes that failure recent again, or a whole queue could go there
// before the first of them had failed.
func (s *survey) ageFailures(chosen *candidate) {
	for _, c := range s.usable {
		switch {
		case c == chosen && c.failed != nil && !c.failed.servedSince.Load():
			c.failed.tiesToLose.Store(int32(tieRounds * len(s.usable)))
		case c.penalty.ties > 0:
			c.failed.tiesToLose.Add(-1)
		}
	}
}

// meanStay is how long a successful request lasts on the usable candidates, or zero when unknown.
func (s *survey) meanStay() time.Duration {
	var sum, known int64
	for _, c := range s.usable {
		if stay := c.endpoint.stay.Load(); stay > 0 {
			sum += stay
			known++
		}
	}
	return time.Duration(sum / max(known, 1))
}
