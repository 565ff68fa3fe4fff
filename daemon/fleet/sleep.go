package fleet

import (
	"time"

	"warmpath/daemon/fleet/probe"
	"warmpath/scheduler"
)

// AsleepReason says why a sleeping vLLM gets no requests.
const AsleepReason = "asleep, and would hold requests until POST /wake_up"

// sleep follows whether an engine was put to sleep, which its health route doesn't show.
type sleep struct {
	asleep bool
	// seen is when a scrape last told.
	seen time.Time
}

// note takes a scrape, or nil for one that failed, and reports whether the state has changed.
// Metrics that keep failing don't keep an engine out.
func (s *sleep) note(now time.Time, scrape *probe.Scrape) (changed bool) {
	before := s.asleep
	if scrape != nil {
		s.asleep, s.seen = scrape.Asleep, now
	} else if now.Sub(s.seen) > scheduler.DefaultStaleAfter {
		s.asleep = false
	}
	return s.asleep != before
}

// noteSleep takes a scrape, or nil for one that failed. The caller holds mu.
func (e *engine) noteSleep(scrape *probe.Scrape) {
	if !e.sleep.note(time.Now(), scrape) {
		return
	}
	if !e.sleep.asleep {
		e.logger.Info("endpoint is awake")
		for _, r := range e.ranks {
			r.target.Health().Recovered()
		}
		return
	}
	e.logger.Warn("endpoint is asleep")
	if scrape.MemoryFreed {
		for _, r := range e.ranks {
			r.target.Endpoint.Restarted()
		}
	}
}

// serving reports whether the engine passes its probes and is awake.
func (e *engine) serving() bool { return e.healthy && !e.sleep.asleep }

// noteUnloading takes llama.cpp's word on whether it sleeps. A request wakes it, so it stays in use, but
// its cache has gone. The caller holds mu, and has yet to replace the catalogue.
func (e *engine) noteUnloading(sleeping bool) {
	switch {
	case sleeping && !e.catalogue.Sleeping:
		for _, r := range e.ranks {
			r.target.Endpoint.Restarted()
		}
	case !sleeping && e.catalogue.Sleeping:
		e.usage.lastUsed = time.Now()
	}
}
