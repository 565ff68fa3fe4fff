package scheduler

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// A manualClock keeps its timers until they are asked for.
type manualClock struct{ timers []func() }

func (*manualClock) Now() time.Duration { return time.Second }

func (c *manualClock) AfterFunc(d time.Duration, f func()) func() bool {
	if d == 0 {
		c.timers = append(c.timers, f)
	}
	return func() bool { return false }
}

func TestResponsesOnlySignalTheQueue(t *testing.T) {
	clock := new(manualClock)
	s, e := New(Options{Clock: clock, PoolLimits: map[string]int{"": 3}}), NewEndpoint("a", EndpointOptions{Clock: clock, Limit: 3})
	var tickets [6]Ticket
	started := 0
	for i := range tickets {
		s.Submit(&Request{Chain: chatChain("", words(i, 100)), Streamed: true, Candidates: []*Endpoint{e}}, &tickets[i], func(err error) {
			if err == nil {
				started++
			}
		})
	}
	s.room.mu.Lock() // anything below that took it would never return
	tickets[0].FirstToken()
	tickets[0].Release()
	tickets[1].Fail()
	tickets[2].Abandon()
	e.Observe(ScrapedLoad{})
	e.Close()
	e.Open()
	s.room.mu.Unlock()
	if started != 3 || len(clock.timers) != 1 {
		t.Fatalf("%d started and %d passes are due, want 3 and 1", started, len(clock.timers))
	}
	if clock.timers[0](); started != 6 {
		t.Errorf("%d started after the pass", started)
	}
}

// quotesIn counts how often waiters price all their candidates during an action.
func (f *fixture) quotesIn(action func()) int {
	count := func() int {
		synctest.Wait()
		f.room.mu.Lock()
		defer f.room.mu.Unlock()
		return f.room.quotes
	}
	before := count()
	action()
	return count() - before
}

func TestEventsRepriceFewWaiters(t *testing.T) {
	const busy, held = 8, 200
	withFleet(t, busy+1, Options{}, func(f *fixture) {
		var running []*attempt
		for i := range busy {
			f.teach(i, 10_000)
		}
		for i := range busy {
			running = append(running, f.start(f.on(i, f.fresh(5000))))
		}
		unwanted := f.endpoints[busy]
		overwhelmed := ScrapedLoad{Waiting: 1000, WaitingTokens: 1e8}
		unwanted.Observe(overwhelmed)
		for range held {
			f.want(errWaiting, f.submit(f.fresh(3000)))
		}
		const untilSwept = 2 * held * sweepPerWaiter
		time.Sleep(untilSwept)
		for _, event := range []struct {
			name   string
			action func()
			queued int
		}{
			{"a short arrival", func() { f.submit(f.fresh(2500)) }, held + 1},
			{"a scrape of the unwanted engine", func() { unwanted.Observe(overwhelmed) }, held + 1},
			{"a scrape of a busy engine", func() { f.endpoints[0].Observe(ScrapedLoad{}) }, held + 1},
			{"a first token", running[0].FirstToken, held},
			{"a release", running[0].Release, held},
			{"an abort", running[1].Abandon, held - 1},
		} {
			if n := f.quotesIn(func() { event.action(); time.Sleep(untilSwept) }); n > 2 || f.Queued() != event.queued {
				f.Errorf("after %s, %d waiters were priced again and %d wait", event.name, n, f.Queued())
			}
		}
		f.start(f.on(busy, f.fresh(10))).Release() // it needn't wait for a sweep
		unwanted.Observe(ScrapedLoad{})
		if synctest.Wait(); unwanted.Inflight() == 0 {
			f.Error("nobody noticed that the engine became idle")
		}
	})
}

func TestFreePlaceRepricesFewOfThoseThatYield(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		for i := range 2 {
			f.serve(f.on(i, f.chat("", words(-1-i, 8000))))
		}
		holders := f.full()
		for i := range 50 {
			f.submit(f.chat("", words(-1, 8000), words(i, 10)))
		}
		var last *attempt
		for round := range 3 {
			time.Sleep(time.Millisecond)
			last = f.submit(f.chat("", words(-2, 8000), words(round, 10)))
			n := f.quotesIn(holders[1].Release)
			if f.wantEndpoint(last, 1); round > 0 && n > 1 {
				f.Errorf("%d waiters were priced again", n)
			}
			holders[1] = last
		}
	})
}

func TestHoldAndTimeoutEachBoundTheirOwnWait(t *testing.T) {
	const never = time.Hour
	for name, c := range map[string]struct {
		maxHold, timeout    time.Duration
		fullFrom, fullUntil time.Duration // when the limit leaves no room
		want                error
		queued              time.Duration
	}{
		"only held":           {20 * time.Second, time.Second, never, never, nil, 20 * time.Second},
		"only without room":   {20 * time.Second, time.Second, 0, never, ErrQueueTimeout, time.Second},
		"held, then no room":  {20 * time.Second, time.Second, 5100 * time.Millisecond, never, ErrQueueTimeout, 6 * time.Second},
		"no room, then held":  {20 * time.Second, time.Second, 0, 600 * time.Millisecond, nil, 20 * time.Second},
		"room after max_hold": {time.Second, 20 * time.Second, 0, 4500 * time.Millisecond, nil, 5 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 1, Options{MaxHold: c.maxHold, QueueTimeout: c.timeout}, func(f *fixture) {
				f.teach(0, 10_000)
				f.start(f.fresh(500_000))
				defer time.AfterFunc(c.fullFrom, func() { f.endpoints[0].SetLimit(1) }).Stop()
				defer time.AfterFunc(c.fullUntil, func() { f.endpoints[0].SetLimit(0) }).Stop()
				synctest.Wait()
				a := f.submit(f.fresh(5000))
				time.Sleep(30 * time.Second)
				if f.want(c.want, a); a.Queued != c.queued {
					f.Errorf("queued for %v, want %v", a.Queued, c.queued)
				}
			})
		})
	}
}

// giveUp sends a request whose client leaves after the given wait, and returns its Queued.
func (f *fixture) giveUp(req *Request, after time.Duration) time.Duration {
	ctx, cancel := context.WithTimeout(context.Background(), after)
	defer cancel()
	var ticket Ticket
	if err := f.Acquire(ctx, req, &ticket); !errors.Is(err, context.DeadlineExceeded) {
		f.Fatalf("error %v", err)
	}
	return ticket.Queued
}

func TestQueuedIsTheRealWaitAfterAnError(t *testing.T) {
	withFleet(t, 1, Options{QueueTimeout: 5 * time.Second}, func(f *fixture) {
		f.full()
		if queued := f.giveUp(f.fresh(10), 2*time.Second); queued != 2*time.Second {
			f.Errorf("a client that left had queued for %v", queued)
		}
		timedOut := f.submit(f.fresh(10))
		time.Sleep(3 * time.Second)
		stranded := f.submit(f.fresh(10))
		time.Sleep(3 * time.Second)
		f.endpoints[0].Close()
		f.want(ErrQueueTimeout, timedOut)
		if f.want(ErrNoEndpoint, stranded); timedOut.Queued != 5*time.Second || stranded.Queued != 3*time.Second {
			f.Errorf("queued for %v and %v", timedOut.Queued, stranded.Queued)
		}
	})
}

func TestNewestFirstIsPerModelAndPool(t *testing.T) {
	for _, c := range []struct {
		model, pool string
		newestFirst bool
	}{{"a", "", true}, {"b", "", false}, {"a", "batch", false}} {
		withFleet(t, 1, Options{}, func(f *fixture) {
			holder := f.full()[0]
			request := func(model, pool string) *Request {
				time.Sleep(time.Millisecond)
				return &Request{Model: model, Pool: pool, Candidates: f.endpoints}
			}
			for range 5 {
				f.giveUp(request("a", ""), 100*time.Millisecond)
			}
			first, second := f.submit(request(c.model, c.pool)), f.submit(request(c.model, c.pool))
			if c.newestFirst {
				first, second = second, first
			}
			holder.Release()
			f.want(nil, first)
			f.want(errWaiting, second)
		})
	}
}

func TestPoolLimitAddedByAReloadCountsOpenRequests(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		req := &Request{Pool: "chat", Candidates: f.endpoints}
		first, second := f.start(req), f.start(req)
		f.Configure(Options{PoolLimits: map[string]int{"chat": 1}})
		third := f.submit(req)
		first.Release()
		f.want(errWaiting, third)
		second.Release()
		f.want(nil, third)
	})
}

func TestPoolsAreBounded(t *testing.T) {
	withFleet(t, 1, Options{PoolLimits: map[string]int{"limited": 1}}, func(f *fixture) {
		in := func(pool any) *Request { return &Request{Pool: fmt.Sprint(pool), Candidates: f.endpoints} }
		for i := range maxPools + 10 {
			f.start(in(i))
		}
		if n := len(f.pools.all()); n != maxPools {
			f.Errorf("%d pools are counted", n)
		}
		for _, a := range f.attempts {
			a.Release()
		}
		f.start(in("new"))
		f.start(in("limited"))
		f.want(errWaiting, f.submit(in("limited")))
		if got := f.PoolDemand(); !maps.Equal(got, map[string]int{"new": 1, "limited": 2}) {
			f.Errorf("demand %v", got)
		}
	})
}

func TestPlacesHeldElsewhereCountUnderLimits(t *testing.T) {
	for name, hold := range map[string]func(*fixture, int){
		"endpoint": func(f *fixture, n int) { f.endpoints[0].SetElsewhere(n) },
		"pool":     func(f *fixture, n int) { f.SetPoolsElsewhere(map[string]int{"": n}) },
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 1, Options{}, func(f *fixture) {
				e := f.endpoints[0]
				hold(f, 9)
				f.start(f.fresh(10)) // there is no limit yet
				e.SetLimit(4)
				f.Configure(Options{PoolLimits: map[string]int{"": 4}})
				for range 9 {
					f.submit(f.fresh(10))
				}
				for elsewhere := 3; elsewhere >= 0; elsewhere-- {
					hold(f, elsewhere)
					if synctest.Wait(); e.Inflight() != 4-elsewhere || e.Waiting() != 6+elsewhere {
						f.Errorf("with %d elsewhere, %d are in flight and %d wait", elsewhere, e.Inflight(), e.Waiting())
					}
				}
			})
		})
	}
}

func TestArrivalDoesNotTakeAPoolsPlaceFromAWaiter(t *testing.T) {
	clock := new(manualClock)
	s := New(Options{Clock: clock, PoolLimits: map[string]int{"": 1}})
	var tickets [3]Ticket
	var started atomic.Int32
	submit := func(i int) {
		e := NewEndpoint(fmt.Sprint(i), EndpointOptions{Clock: clock})
		s.Submit(&Request{Candidates: []*Endpoint{e}}, &tickets[i], func(error) { started.Store(int32(i)) })
	}
	submit(0)
	submit(1)
	tickets[0].Release() // the pass that it asks for has yet to run
	if submit(2); started.Load() != 1 {
		t.Errorf("request %d got the place", started.Load())
	}
}
