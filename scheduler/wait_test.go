package scheduler

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"warmpath/guards/admission"
	"warmpath/scheduler/cost"
)

func TestHeldRequestsLeaveShortestFirstBeforeTheEngineRunsDry(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.teach(0, 10_000)
		first := f.start(f.fresh(30_000))
		long, short := f.submit(f.fresh(20_000)), f.submit(f.fresh(5000))
		time.Sleep(2800 * time.Millisecond)
		f.want(errWaiting, long, short)
		time.Sleep(150 * time.Millisecond)
		f.want(nil, short)
		f.want(errWaiting, long)
		first.Release()
		short.FirstToken() // sooner than expected
		if f.want(nil, long); long.Queued != 2950*time.Millisecond {
			f.Errorf("queued for %v", long.Queued)
		}
	})
}

func TestAgeingStopsOvertaking(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.teach(0, 10_000)
		first := f.start(f.fresh(200_000))
		long := f.submit(f.fresh(15_000))
		time.Sleep(duration(cost.Defaults().ShortestFirst + 1))
		short := f.submit(f.fresh(5000))
		first.Release()
		f.want(nil, long)
		f.want(errWaiting, short)
	})
}

func TestHoldIsBoundedAndNeverRefuses(t *testing.T) {
	for _, opts := range []Options{{MaxHold: 2 * time.Second}, {MaxHold: 2 * time.Second, QueueTimeout: 300 * time.Millisecond}} {
		opts.QueueSize = 1
		withFleet(t, 1, opts, func(f *fixture) {
			f.teach(0, 10_000)
			f.start(f.fresh(200_000))
			held := f.submit(f.fresh(5000))
			f.start(f.fresh(5000)) // the queue is full
			time.Sleep(2*time.Second - 1)
			f.want(errWaiting, held)
			time.Sleep(time.Nanosecond)
			f.want(nil, held)
		})
	}
}

func TestHeldRequestTakesAnEngineThatComesFree(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		f.teach(0, 10_000)
		f.teach(1, 10_000)
		f.start(f.on(0, f.fresh(50_000)))
		aborted := f.start(f.on(1, f.fresh(90_000)))
		held := f.submit(f.fresh(5000))
		f.want(errWaiting, held)
		aborted.Release()
		f.wantEndpoint(held, 1)
	})
}

func TestBacklogOfHeldRequestsSpillsToAnIdleEngine(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		f.teach(0, 10_000)
		f.teach(1, 10_000)
		for i := range 6 {
			f.serve(f.on(0, f.chat("", words(-1-i, 20_000))))
		}
		f.start(f.on(0, f.fresh(8000)))
		var followUps []*attempt
		for i := range 6 {
			followUps = append(followUps, f.submit(f.chat("", words(-1-i, 20_000), words(-9, 10_000))))
		}
		time.Sleep(2 * time.Millisecond) // for a sweep
		f.want(errWaiting, followUps[0])
		if f.endpoints[1].Inflight() == 0 {
			f.Error("an engine idles while six seconds of work are held")
		}
	})
}

func TestNothingIsHeldOnAGuess(t *testing.T) {
	burst := func(f *fixture, streamed bool) (attempts []*attempt) {
		for range 20 {
			req := f.fresh(5000)
			req.Streamed = streamed
			attempts = append(attempts, f.start(req))
		}
		return attempts
	}
	t.Run("no first tokens", func(t *testing.T) {
		withFleet(t, 1, Options{}, func(f *fixture) {
			f.teach(0, 10_000)
			burst(f, false)
			f.start(f.fresh(5000))
		})
	})
	t.Run("unknown or parallel engine", func(t *testing.T) {
		withFleet(t, 1, Options{}, func(f *fixture) {
			for range 3 {
				attempts := burst(f, true)
				time.Sleep(time.Second)
				for _, a := range attempts {
					a.FirstToken()
				}
			}
		})
	})
	t.Run("frozen engine", func(t *testing.T) {
		withFleet(t, 1, Options{}, func(f *fixture) {
			f.teach(0, 10_000)
			f.start(f.fresh(10_000))
			held := f.submit(f.fresh(5000))
			time.Sleep(time.Second)
			f.want(nil, held)
		})
	})
}

func TestHoldingDoesNotStarveAnEngineThatOverlapsPrefills(t *testing.T) {
	withFleet(t, 1, Options{MaxHold: time.Hour, QueueTimeout: time.Hour}, func(f *fixture) {
		f.teach(0, 10_000) // as if it had looked serial
		const lanes, each = 8, 60
		busy, start := make(chan struct{}, lanes), time.Now()
		var wg sync.WaitGroup
		for client := range 3 * lanes {
			wg.Go(func() {
				for i := range each / 3 {
					var ticket Ticket
					if err := f.Acquire(context.Background(), f.chat("", words([]int{client, i}, 10_000)), &ticket); err != nil {
						f.Error(err)
					}
					busy <- struct{}{}
					time.Sleep(time.Second)
					<-busy
					ticket.FirstToken()
					ticket.Release()
				}
			})
		}
		if wg.Wait(); time.Since(start) > 2*each*time.Second {
			f.Errorf("%d s of work took %v", each, time.Since(start))
		}
	})
}

func TestNonStreamedPrefillCountsForItsEstimatedTime(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		backlog := func() float64 { return f.Explain(f.fresh(1)).Candidates[0].Costs.Queue }
		req := f.fresh(30_000)
		req.Streamed = false
		a := f.start(req)
		if time.Sleep(time.Second); backlog() < 1.99 || backlog() > 2.01 {
			f.Errorf("backlog %v s, want 2", backlog())
		}
		if a.Release(); backlog() != 0 {
			f.Errorf("backlog %v s after the release", backlog())
		}
	})
}

// full gives every endpoint a limit of one, and fills it.
func (f *fixture) full() (holders []*attempt) {
	for i, e := range f.endpoints {
		e.SetLimit(1)
		holders = append(holders, f.start(f.on(i, f.fresh(10))))
	}
	return holders
}

func (f *fixture) from(tenant string, priority admission.Priority) *attempt {
	time.Sleep(time.Millisecond)
	req := f.fresh(10)
	req.Tenant, req.Priority = tenant, priority
	return f.submit(req)
}

func TestQueueServesByPriorityAndTenant(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		holder := f.full()[0]
		low := f.from("a", admission.Low)
		a1, a2, a3 := f.from("a", 0), f.from("a", 0), f.from("a", 0)
		b1, b2 := f.from("b", 0), f.from("b", 0)
		high := f.from("a", admission.High)
		decode := f.submit(&Request{DecodeOnly: true, Priority: admission.Low, Tenant: "c", Candidates: f.endpoints})
		f.want(ErrNoRoom, f.submit(&Request{NoWait: true, Candidates: f.endpoints}))
		order := []*attempt{high, a1, b1, a2, b2, a3, decode, low}
		for i, next := range order {
			holder.Release()
			f.want(nil, next)
			f.want(errWaiting, order[i+1:]...)
			holder = next
		}
	})
}

func TestFullQueueShedsTheHeaviestTenant(t *testing.T) {
	withFleet(t, 1, Options{QueueSize: 3}, func(f *fixture) {
		f.full()
		a1, a2, a3, a4 := f.from("a", 0), f.from("a", 0), f.from("a", 0), f.from("a", 0)
		f.want(ErrQueueFull, a4)
		b1, high := f.from("b", 0), f.from("c", admission.High)
		f.want(ErrQueueFull, a2, a3)
		f.want(errWaiting, a1, b1, high)
		if RetryAfter(a4.outcome()) != time.Second || RetryAfter(ErrNoEndpoint) != 0 {
			f.Errorf("Retry-After %v", RetryAfter(a4.outcome()))
		}
	})
	withFleet(t, 1, Options{QueueSize: -1}, func(f *fixture) {
		f.full()
		f.want(ErrQueueFull, f.from("a", 0))
	})
}

func TestDeadlineAndHopelessWaits(t *testing.T) {
	withFleet(t, 1, Options{QueueTimeout: 10 * time.Second}, func(f *fixture) {
		holder := f.full()[0]
		time.Sleep(3 * time.Second)
		holder.Release() // places come free every 3 s
		f.full()
		waiting := []*attempt{f.from("a", 0), f.from("a", 0), f.from("a", 0)}
		hopeless := f.from("a", 0)
		if f.want(ErrQueueFull, hopeless); RetryAfter(hopeless.outcome()) != 11*time.Second {
			f.Errorf("Retry-After %v", RetryAfter(hopeless.outcome()))
		}
		waiting = append(waiting, f.from("b", 0))
		time.Sleep(9 * time.Second)
		f.want(errWaiting, waiting...)
		time.Sleep(time.Second)
		f.want(ErrQueueTimeout, waiting...)
	})
}

func TestLeaverFreesItsPlace(t *testing.T) {
	withFleet(t, 1, Options{QueueSize: 1}, func(f *fixture) {
		holder := f.full()[0]
		ctx, leave := context.WithCancel(context.Background())
		var err error
		req := f.chat("", "leaver")
		go func() { err = f.Acquire(ctx, req, new(Ticket)) }()
		synctest.Wait()
		f.want(ErrQueueFull, f.from("", 0))
		leave()
		if synctest.Wait(); !errors.Is(err, context.Canceled) {
			f.Errorf("error %v", err)
		}
		next := f.from("", 0)
		holder.Release()
		f.want(nil, next)
	})
}

func TestImpatientClientsStillGetAnswersInAnOverloadWithNoLimits(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.teach(0, 10_000) // two of these prompts a second, and six arrive
		const rounds = 60
		prefill := make(chan struct{}, 1)
		var answered atomic.Int32
		var wg sync.WaitGroup
		for i := range 6 * rounds {
			time.Sleep(time.Second / 6)
			wg.Go(func() {
				ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
				defer cancel()
				var ticket Ticket
				if f.Acquire(ctx, f.chat("", words(-1-i, 5000)), &ticket) != nil {
					return
				}
				defer ticket.Release()
				prefill <- struct{}{}
				time.Sleep(time.Second / 2)
				<-prefill
				ticket.FirstToken()
				if time.Sleep(time.Second); ctx.Err() == nil {
					answered.Add(1)
				}
			})
		}
		if wg.Wait(); answered.Load() < 2*rounds*9/10 {
			f.Errorf("%d answered in time, of a possible %d", answered.Load(), 2*rounds)
		}
	})
}

func TestPoolLimitSpansEndpointsAndReloads(t *testing.T) {
	withFleet(t, 3, Options{PoolLimits: map[string]int{"short": 2}}, func(f *fixture) {
		in := func(pool string, i int) *attempt {
			req := f.on(i, f.fresh(10))
			req.Pool = pool
			return f.submit(req)
		}
		first, second, third := in("short", 0), in("short", 1), in("short", 2)
		f.want(nil, first, second, in("long", 2), f.submit(&Request{Pool: "short", DecodeOnly: true, Candidates: f.endpoints}))
		f.want(errWaiting, third)
		first.Release()
		f.want(nil, third)

		fourth, fifth := in("short", 0), in("short", 1)
		f.Configure(Options{PoolLimits: map[string]int{"short": 3}})
		f.want(nil, fourth)
		f.want(errWaiting, fifth)
		f.Configure(Options{})
		f.want(nil, fifth)
	})
}

func TestWaitersFollowChangesToEndpoints(t *testing.T) {
	withFleet(t, 3, Options{}, func(f *fixture) {
		f.full()
		stranded, lifted := f.submit(f.on(0, f.fresh(10))), f.submit(f.on(1, f.fresh(10)))
		f.endpoints[2].SetLimit(0)
		f.start(f.on(2, f.fresh(10))) // another model's queue is no obstacle
		f.endpoints[0].Close()
		f.want(ErrNoEndpoint, stranded)
		f.endpoints[1].SetLimit(2)
		f.want(nil, lifted)
	})
}

func TestFreePlacesGoToRequestsCachedThere(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		for i := range 2 {
			f.serve(f.on(i, f.chat("", words(-1-i, 8000))))
		}
		holders := f.full()
		first := f.submit(f.chat("", words(-1, 8000), "next"))
		time.Sleep(time.Millisecond)
		second := f.submit(f.chat("", words(-2, 8000), "next"))
		holders[1].Release()
		f.wantEndpoint(second, 1)
		f.want(errWaiting, first)
		low := f.from("", admission.Low)
		second.Release() // nobody of its class wants the place, so it takes it
		f.wantEndpoint(first, 1)
		f.want(errWaiting, low)
	})
}

// A lost wake-up would leave a request to time out, and a race on a limit would let too many in.
func TestLimitsHoldUnderContention(t *testing.T) {
	s := New(Options{PoolLimits: map[string]int{"": 3}, QueueTimeout: time.Minute})
	endpoints := []*Endpoint{NewEndpoint("a", EndpointOptions{Limit: 2}), NewEndpoint("b", EndpointOptions{Limit: 2})}
	var inside [3]atomic.Int32
	var wg sync.WaitGroup
	for client := range 12 {
		wg.Go(func() {
			var ticket Ticket
			req := &Request{Chain: chatChain("", words(client, 3000)), Streamed: client%2 == 0, Tenant: words(client%3, 1), Candidates: endpoints[client%4/3:]}
			for range 300 {
				ctx, cancel := context.WithCancel(context.Background())
				if rand.IntN(4) == 0 {
					go cancel()
				}
				err := s.Acquire(ctx, req, &ticket)
				if cancel(); errors.Is(err, context.Canceled) {
					continue
				} else if err != nil {
					t.Error(err)
					return
				}
				own := &inside[ticket.Index+client%4/3]
				if onEndpoint, inPool := own.Add(1), inside[2].Add(1); onEndpoint > 2 || inPool > 3 {
					t.Errorf("%d on an endpoint and %d in the pool", onEndpoint, inPool)
				}
				ticket.FirstToken()
				ticket.Usage(3000, rand.IntN(3000))
				ticket.Endpoint.Observe(ScrapedLoad{Running: 2})
				own.Add(-1)
				inside[2].Add(-1)
				ticket.Release()
			}
		})
	}
	wg.Wait()
	if pool := s.pools.find("").Load(); endpoints[0].gauge.Load()|endpoints[1].gauge.Load()|pool != 0 || s.Queued() != 0 {
		t.Error("load is still held")
	}
}
