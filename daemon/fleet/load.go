package fleet

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"warmpath/daemon/fleet/probe"
	"warmpath/scheduler"
)

const (
	// batchTimeout is how long to wait for a scrape that is answered between batches. On slow hardware a
	// batch takes longer, and the next scrape then hears its end.
	batchTimeout = time.Minute
	// idleAfter is how long an engine must have done no work, for anyone, to be scraped less often.
	idleAfter = 30 * time.Second
)

// checkLoad scrapes the engine if that is due. It keeps the pace of metrics_interval even for an idle
// engine, whose scrapes it mostly skips, so that the first request ends the skipping in time.
func (e *engine) checkLoad(in probeInput) time.Duration {
	rules := in.kind.Dialect().Probes
	pause := max(in.probes.MetricsInterval, rules.MinScrapePause)
	// Any other answer that took longer would be stale on arrival.
	timeout := min(in.probes.Timeout, scheduler.DefaultStaleAfter)
	if rules.ScrapeIsTask {
		timeout = batchTimeout
	}
	if in.metadataFresh && e.scrapeDue(time.Now(), pause) {
		e.readLoad(in, timeout)
	}
	return pause
}

// scrapeDue reports whether the engine is in use, or this is the turn nearest to the end of idle_metrics_interval.
func (e *engine) scrapeDue(now time.Time, pause time.Duration) bool {
	e.fleet.mu.Lock()
	defer e.fleet.mu.Unlock()
	if errors.Is(e.errors[probeMetrics], probe.ErrNoMetrics) {
		return false
	}
	var requests uint64
	inflight := 0
	for _, r := range e.ranks {
		stats := r.target.Stats()
		requests += stats.Requests
		inflight += stats.Inflight
	}
	e.usage.noteOwn(now, inflight, requests)
	if e.kind().Dialect().Probes.ScrapeIsTask && e.usage.backsOff(now) {
		return false
	}
	idlePause := e.probes.IdleMetricsInterval
	return !e.usage.idle(now) || idlePause <= pause || now.Sub(e.scraped) >= idlePause-pause/2
}

// readLoad scrapes the engine. When scrapes stop, the scheduler soon goes by its own leases alone.
func (e *engine) readLoad(in probeInput, timeout time.Duration) {
	e.scraping.Lock()
	defer e.scraping.Unlock()
	ctx, cancel := context.WithTimeout(e.ctx, timeout)
	defer cancel()
	scrape, err := in.client.Metrics(ctx, in.catalogue)
	e.record(func() {
		e.note(probeMetrics, err)
		e.noteSleep(scrape)
		e.usage.noteAsked(time.Now())
		if err != nil {
			e.scraped = time.Time{}
			return
		}
		previous := e.scrape
		e.scrape, e.scraped = scrape, time.Now()
		e.usage.noteScrape(e.scraped, scrape, previous)
		switch {
		case previous == nil:
		case scrape.RestartedSince(previous):
			e.restarted()
			previous = nil
		case scrape.Started != 0 && previous.Started != 0:
			e.portClosed = false
		}
		for _, r := range e.ranks {
			r.observe(scrape, previous)
		}
	})
}

// usage tells whether anyone uses an engine. The zero value is idle.
type usage struct {
	lastUsed time.Time
	// requests is this balancer's total when it was last noted.
	requests uint64
	// firstAsked and lastAsked are the times of scrapes, whatever came of them.
	firstAsked, lastAsked time.Time
}

func (u *usage) noteAsked(now time.Time) {
	u.firstAsked, u.lastAsked = cmp.Or(u.firstAsked, now), now
}

// backsOff reports whether to leave alone an engine that scrapes would keep awake. Nothing tells how long
// it must be idle to fall asleep, so the pauses double for as long as it is idle.
func (u *usage) backsOff(now time.Time) bool {
	since := u.lastUsed
	if since.Before(u.firstAsked) {
		since = u.firstAsked
	}
	idle := u.lastAsked.Sub(since)
	return idle >= idleAfter && now.Sub(u.lastAsked) < idle
}

// noteOwn takes this balancer's open and total requests. The total shows those that came and went between calls.
func (u *usage) noteOwn(now time.Time, inflight int, requests uint64) {
	if inflight > 0 || requests != u.requests {
		u.lastUsed, u.requests = now, requests
	}
}

// noteScrape takes the engine's account of all its clients. previous may be nil.
func (u *usage) noteScrape(now time.Time, scrape, previous *probe.Scrape) {
	loaded := slices.ContainsFunc(scrape.Ranks, func(r probe.Rank) bool { return r.Running+r.Waiting > 0 })
	if loaded || previous != nil && scrape.Tokens != previous.Tokens {
		u.lastUsed = now
	}
}

func (u *usage) idle(now time.Time) bool { return now.Sub(u.lastUsed) >= idleAfter }
