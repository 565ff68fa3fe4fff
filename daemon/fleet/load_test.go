package fleet

import (
	"slices"
	"testing"
	"time"

	"warmpath/daemon/config"
	"warmpath/daemon/fleet/probe"
)

func TestWhatCountsAsUse(t *testing.T) {
	now := time.Now()
	f := func(what string, note func(*usage), wantUsed bool) {
		t.Helper()
		u := usage{requests: 7}
		note(&u)
		if u.idle(now.Add(idleAfter-time.Second)) == wantUsed || !u.idle(now.Add(idleAfter)) {
			t.Errorf("%s: got %+v, want used to be %v for %v", what, u, wantUsed, idleAfter)
		}
	}
	own := func(inflight int, requests uint64) func(*usage) {
		return func(u *usage) { u.noteOwn(now, inflight, requests) }
	}
	scraped := func(tokens float64, ranks ...probe.Rank) func(*usage) {
		return func(u *usage) {
			u.noteScrape(now, &probe.Scrape{Tokens: tokens, Ranks: ranks}, &probe.Scrape{Tokens: 100})
		}
	}
	f("no request", own(0, 7), false)
	f("an open request", own(1, 7), true)
	f("a request that has ended", own(0, 8), true)
	f("a quiet scrape", scraped(100, probe.Rank{KVUsage: 0.1}), false)
	f("another's running request", scraped(100, probe.Rank{}, probe.Rank{Running: 1}), true)
	f("another's waiting request", scraped(100, probe.Rank{Waiting: 1}), true)
	f("another's request between scrapes", scraped(101), true)
	f("a first scrape", func(u *usage) { u.noteScrape(now, &probe.Scrape{Tokens: 100}, nil) }, false)
}

func TestScrapesInTwelveSeconds(t *testing.T) {
	const ms = time.Millisecond
	f := func(pause, idlePause time.Duration, used bool, want int) {
		t.Helper()
		start := time.Now()
		e := &engine{fleet: new(Fleet), probes: config.Probes{IdleMetricsInterval: idlePause}, scraped: start}
		if used {
			e.usage.lastUsed = start
		}
		got := 0
		for now := start.Add(pause); now.Sub(start) <= 12*time.Second; now = now.Add(pause) {
			if e.scrapeDue(now, pause) {
				e.scraped = now.Add(ms)
				got++
			}
		}
		if got != want {
			t.Errorf("every %v, or %v when idle, with used %v: %d scrapes, want %d", pause, idlePause, used, got, want)
		}
	}
	f(500*ms, 2000*ms, true, 24)
	f(500*ms, 2000*ms, false, 6)
	f(500*ms, 500*ms, false, 24)
	f(4000*ms, 4000*ms, false, 3)
	f(1500*ms, 2000*ms, false, 8)
}

func TestScrapesThatKeepAnEngineAwakeGrowRare(t *testing.T) {
	var u usage
	var got []int
	start := time.Now()
	for second := 0; second <= 600; second += 10 {
		now := start.Add(time.Duration(second) * time.Second)
		if second == 500 {
			u.noteOwn(now, 1, 1)
		}
		if !u.backsOff(now) {
			u.noteAsked(now)
			got = append(got, second)
		}
	}
	if want := []int{0, 10, 20, 30, 60, 120, 240, 480, 500, 510, 520, 530, 560}; !slices.Equal(got, want) {
		t.Errorf("scraped at %v s, want %v", got, want)
	}
}
