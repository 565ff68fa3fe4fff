package scheduler

import (
	"bytes"
	"context"
	"strings"
	"testing"
	"time"

	"warmpath/guards/admission"
)

// The tests' caches hold 1M tokens, so 900,000 may be protected, each for a minute after its answer.
const agentTokens = 100_000

// converse plays conversations of so many turns, and waits until they are no longer protected.
func (f *fixture) converse(turns int) {
	for _, e := range f.endpoints {
		e.SetCacheTokens(1_000_000)
	}
	for c := range 40 {
		messages := []string{""}
		for turn := range turns {
			messages = append(messages, words([2]int{c, turn}, 2000))
			f.serve(f.chat(messages...))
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
		"high priority":          {Options{}, 4, func(_ *fixture, r *Request) { r.Priority = admission.High }, 0},
		"another model":          {Options{}, 4, func(_ *fixture, r *Request) { r.Model = "other" }, 0},
		"one that fits":          {Options{}, 4, func(f *fixture, r *Request) { *r = *f.fresh(20_000) }, 0},
		"a follow-up": {Options{}, 4, func(f *fixture, r *Request) {
			*r = *f.chat("", words(-1, agentTokens+5000), words("more", agentTokens))
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 1, c.opts, func(f *fixture) {
				f.converse(c.turns)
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
		f.converse(4)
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
		f.converse(4)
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
				f.converse(4)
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
