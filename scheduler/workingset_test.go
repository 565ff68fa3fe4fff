package scheduler

import (
	"bytes"
	"context"
	"log/slog"
	"math"
	"regexp"
	"strings"
	"testing"
	"time"

	"warmpath/guards/admission"
)

// The tests' caches hold 1M tokens, so 900,000 may be protected, each for a minute after its answer.
const agentTokens = 100_000

// converse plays conversations of so many turns, and waits until they are no longer protected. If the caches
// thrash, each turn finds that the last has been evicted.
func (f *fixture) converse(turns int, thrash bool) {
	for _, e := range f.endpoints {
		e.SetCacheTokens(1_000_000)
	}
	for c := range 40 {
		messages := []string{""}
		for turn := range turns {
			messages = append(messages, words([2]int{c, turn}, 8000))
			if a := f.serve(f.chat(messages...)); thrash {
				a.Endpoint.text.Clear()
			}
		}
	}
	time.Sleep(2 * time.Minute)
}

// fill leaves eight requests decoding on each endpoint, with no room for a ninth.
func (f *fixture) fill() (running []*attempt) {
	for i := range 8 * len(f.endpoints) {
		req := f.on(i%len(f.endpoints), f.chat("", words(-i-1, agentTokens+5000)))
		req.Streamed = false // so that it teaches no rate
		running = append(running, f.start(req))
	}
	time.Sleep(2 * time.Minute)
	return running
}

func TestWhoWaitsForCacheRoom(t *testing.T) {
	const cachesHold = "while the caches lose nothing"
	cold := func(*fixture, *Request) {}
	for name, c := range map[string]struct {
		opts   Options
		turns  int
		change func(*fixture, *Request)
		waits  time.Duration
	}{
		"an uncached agent":      {Options{}, 4, cold, DefaultMaxCacheWait},
		"with a limit":           {Options{MaxCacheWait: 40 * time.Second}, 4, cold, 40 * time.Second},
		"with only max_hold set": {Options{MaxHold: 7 * time.Second}, 4, cold, 7 * time.Second},
		"turned off":             {Options{MaxCacheWait: -1}, 4, cold, 0},
		"with no queue":          {Options{QueueSize: -1}, 4, cold, 0},
		"with peers":             {Options{Balancers: 2}, 4, cold, 0},
		"among one-off prompts":  {Options{}, 1, cold, 0},
		cachesHold:               {Options{}, 4, cold, 0},
		"high priority":          {Options{}, 4, func(_ *fixture, r *Request) { r.Priority = admission.High }, 0},
		"one that may not wait":  {Options{}, 4, func(_ *fixture, r *Request) { r.NoCacheWait = true }, 0},
		"another model":          {Options{}, 4, func(_ *fixture, r *Request) { r.Model = "other" }, 0},
		"one that fits":          {Options{}, 4, func(f *fixture, r *Request) { *r = *f.fresh(20_000) }, 0},
		"a follow-up": {Options{}, 4, func(f *fixture, r *Request) {
			*r = *f.chat("", words(-1, agentTokens+5000), words("more", agentTokens))
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 1, c.opts, func(f *fixture) {
				f.converse(c.turns, name != cachesHold)
				f.fill()
				req := f.fresh(agentTokens)
				c.change(f, req)
				if x := f.Explain(req); x.Waits != (c.waits > 0) {
					f.Errorf("explained as %+v", x)
				}
				a := f.submit(req)
				time.Sleep(time.Hour)
				if f.want(nil, a); a.CacheWait != c.waits {
					f.Errorf("waited %v, want %v", a.CacheWait, c.waits)
				}
			})
		})
	}
}

func TestCacheRoomGoesByPriorityThenTenantsTurns(t *testing.T) {
	withFleet(t, 1, Options{MaxCacheWait: time.Hour}, func(f *fixture) {
		f.converse(4, true)
		running := f.fill()
		ask := func(tenant string, priority admission.Priority) *attempt {
			req := f.fresh(agentTokens)
			req.Tenant, req.Priority, req.Streamed = tenant, priority, false
			time.Sleep(time.Second)
			return f.submit(req)
		}
		low, a1, a2, b := ask("c", admission.Low), ask("a", admission.Normal), ask("a", admission.Normal), ask("b", admission.Normal)
		time.Sleep(time.Second)
		var metrics bytes.Buffer
		f.set.WritePrometheus(&metrics)
		// 840,000 tokens are protected and 400,000 wait, which takes a cache of 1,378,000.
		s := f.CacheShortages()
		if len(s) != 1 || s[0].Waiting != 4 || s[0].MissingTokens/1000 != 377 || !strings.Contains(metrics.String(), "warmpath_cache_wait_requests 4") {
			f.Errorf("got %+v and\n%s", s, &metrics)
		}
		order := []*attempt{a1, b, a2, low}
		for i, next := range order {
			running[i].Release()
			time.Sleep(59 * time.Second)
			f.want(errWaiting, order[i:]...)
			time.Sleep(2 * time.Second)
			f.want(nil, next)
		}
	})
}

func TestCacheWaitEndsWithinShownPatience(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.converse(4, true)
		f.fill()
		for i := range 3 {
			ctx, cancel := context.WithTimeout(f.Context(), time.Minute)
			if err := f.Acquire(ctx, f.chat("", words(i, agentTokens)), new(Ticket)); err == nil {
				f.Fatal("it found room")
			}
			cancel()
		}
		a := f.submit(f.fresh(agentTokens))
		time.Sleep(time.Minute)
		// Three quarters of a minute, less two prefills of 10 s.
		if f.want(nil, a); a.CacheWait.Round(time.Second) != 25*time.Second {
			f.Errorf("waited %v", a.CacheWait)
		}
	})
}

func TestCacheWaitEndsEarly(t *testing.T) {
	for name, c := range map[string]struct {
		event func(*fixture)
		want  error
	}{
		"drained":    {func(f *fixture) { f.endpoints[0].Close() }, ErrNoEndpoint},
		"recalled":   {func(f *fixture) { f.Recall(func(*Request) bool { return true }) }, ErrRecalled},
		"turned off": {func(f *fixture) { f.Configure(Options{MaxCacheWait: -1}) }, nil},
		"restarted":  {func(f *fixture) { f.endpoints[0].Restarted() }, nil},
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 1, Options{}, func(f *fixture) {
				f.converse(4, true)
				f.fill()
				a := f.submit(f.fresh(agentTokens))
				f.want(errWaiting, a)
				c.event(f)
				time.Sleep(time.Second)
				f.want(c.want, a)
			})
		})
	}
}

func TestCacheWaitBeforeARecallIsNotTakenForAWaitUnderLimits(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.converse(4, true)
		running := f.fill()
		f.endpoints[0].SetLimit(len(running))
		req := f.fresh(agentTokens)
		recalled := f.submit(req)
		time.Sleep(2 * time.Minute)
		f.Recall(func(*Request) bool { return true })
		f.want(ErrRecalled, recalled)

		req.Waited = recalled.Queued
		a := f.submit(req)
		time.Sleep(DefaultMaxCacheWait - req.Waited + DefaultQueueTimeout/2)
		f.want(errWaiting, a)
		running[0].Release()
		if f.want(nil, a); a.CacheWait != DefaultMaxCacheWait {
			f.Errorf("it waited %v for room", a.CacheWait)
		}
	})
}

func TestUncachedPromptGoesWhereItEvictsLeast(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		f.converse(4, false)
		for i := range 8 {
			f.serve(f.on(0, f.fresh(agentTokens+5000)))
			if i%2 == 0 {
				f.serve(f.on(1, f.fresh(agentTokens)))
			}
		}
		x := f.Explain(f.fresh(agentTokens))
		// Engine 0 protects 840,000 tokens, so 40,000 of them would go, of which 0.3 are computed again.
		if math.Abs(x.Candidates[0].Costs.Memory-1.2) > 0.01 || x.Candidates[1].Costs.Memory != 0 || x.Index != 1 || x.Waits ||
			!strings.Contains(x.Reason, "more room") {
			f.Errorf("%+v", x)
		}
	})
}

func TestRequestEvictedWhileHeldWaitsForRoom(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.converse(4, true)
		first := words("agent", agentTokens)
		f.serve(f.chat("", first))
		f.teach(0, 10_000)
		urgent := f.fresh(50_000)
		urgent.Priority = admission.High
		ahead := f.start(urgent)
		followUp := f.submit(f.chat("", first, "answer", "next"))
		for i := range 12 {
			req := f.chat("", words(-i-1, agentTokens))
			req.Streamed, req.Priority = false, admission.High
			f.submit(req)
		}
		f.want(errWaiting, followUp)
		time.Sleep(5 * time.Second)
		ahead.FirstToken()
		time.Sleep(time.Hour)
		if f.want(nil, followUp); followUp.Queued != DefaultMaxCacheWait || followUp.CacheWait < DefaultMaxCacheWait-10*time.Second {
			f.Errorf("it waited %v, of which %v for room", followUp.Queued, followUp.CacheWait)
		}
	})
}

func TestCacheShortageIsLoggedOnceAMinute(t *testing.T) {
	var log bytes.Buffer
	withFleet(t, 1, Options{Logger: slog.New(slog.NewTextHandler(&log, nil))}, func(f *fixture) {
		f.converse(4, true)
		f.fill()
		f.submit(f.fresh(agentTokens))
		time.Sleep(time.Hour)
	})
	// 840,000 tokens are protected and 100,000 wait, which takes a cache of 1,044,000.
	if lines := regexp.MustCompile(`outgrown the cache.* waiting=1 missing_tokens=44\d{3}\n`).FindAll(log.Bytes(), -1); len(lines) != int(DefaultMaxCacheWait/time.Minute) {
		t.Errorf("the log is\n%s", &log)
	}
}

func TestTinyPromptDoesNotTakeALongOnesTime(t *testing.T) {
	withFleet(t, 1, Options{MaxHold: -1}, func(f *fixture) {
		for range 20 {
			long := f.start(f.fresh(5000))
			time.Sleep(300 * time.Millisecond)
			tiny := f.start(f.fresh(10))
			time.Sleep(200 * time.Millisecond)
			tiny.FirstToken()
			long.FirstToken()
		}
		if rate := f.endpoints[0].Stats().PrefillRate; rate < 9500 || rate > 10_500 {
			f.Errorf("learnt %.0f tokens a second, want 10,000", rate)
		}
	})
}

func TestShortPromptIsReleasedAheadOfALongOne(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.teach(0, 10_000)
		ahead := f.start(f.fresh(50_000))
		long, short := f.submit(f.fresh(20_000)), f.submit(f.fresh(100))
		time.Sleep(4 * time.Second)
		ahead.FirstToken()
		f.want(nil, short)
		f.want(errWaiting, long)
		time.Sleep(headStart)
		f.want(nil, long)
	})
}
