package scheduler

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/guards/health"
)

// become puts a ready endpoint in a status.
func become(e *Endpoint, status health.Status) {
	h := e.Health()
	switch status {
	case health.BackingOff:
		h.BackOff("test", false)
	case health.Ejected:
		h.Fault("test", true)
	case health.TrialDue:
		h.Fault("test", true)
		h.Tick(time.Hour)
	case health.Down:
		h.SetDown(true)
	case health.Drained:
		e.Close()
	}
	if h.Status() != status {
		panic("the endpoint is " + h.Status().String())
	}
}

func TestHealthDecidesWhichCandidatesAreUsed(t *testing.T) {
	const none = -1
	for name, c := range map[string]struct {
		statuses    [2]health.Status
		req         Request
		want        int
		trial       bool
		unavailable string // of the first
	}{
		"both ready":                {want: 0},
		"ready over a last resort":  {statuses: [2]health.Status{health.Ejected}, want: 1, unavailable: "ejected"},
		"a last resort over none":   {statuses: [2]health.Status{health.Down, health.BackingOff}, want: 1, unavailable: "down"},
		"the better last resort":    {statuses: [2]health.Status{health.Ejected, health.BackingOff}, want: 0},
		"neither":                   {statuses: [2]health.Status{health.Drained, health.Down}, want: none, unavailable: "closed"},
		"ready only":                {statuses: [2]health.Status{health.Ejected, health.TrialDue}, req: Request{ReadyOnly: true}, want: none, unavailable: "ejected"},
		"a trial whatever the cost": {statuses: [2]health.Status{health.Ready, health.TrialDue}, req: Request{MayTrial: true}, want: 1, trial: true},
		"a trial for ready only":    {statuses: [2]health.Status{health.Down, health.TrialDue}, req: Request{MayTrial: true, ReadyOnly: true}, want: 1, trial: true, unavailable: "down"},
		"no trial unasked":          {statuses: [2]health.Status{health.TrialDue}, want: 1, unavailable: "trial due"},
		"unlimited heeds health":    {statuses: [2]health.Status{health.Ejected}, req: Request{Unlimited: true}, want: 1, unavailable: "ejected"},
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 2, Options{}, func(f *fixture) {
				req := &c.req
				req.Chain, req.Candidates = chatChain("", words(1, 9000)), f.endpoints
				f.serve(f.on(0, f.chat("", words(1, 9000))))
				for i, status := range c.statuses {
					become(f.endpoints[i], status)
				}
				if x := f.Explain(req); x.Index != c.want || x.Candidates[0].Unavailable != c.unavailable {
					f.Errorf("explained as %+v", x)
				}
				a := f.submit(req)
				if c.want == none {
					f.want(ErrNoEndpoint, a)
					return
				}
				if f.wantEndpoint(a, c.want); a.Trial != c.trial {
					f.Errorf("trial is %v", a.Trial)
				}
			})
		})
	}
}

func TestWaitersFollowHealth(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		holders := f.full()
		strict := f.fresh(10)
		strict.ReadyOnly = true
		first, second, readyOnly := f.from("", 0), f.from("", 0), f.submit(strict)
		become(f.endpoints[0], health.Ejected)
		holders[0].Fail()
		f.want(errWaiting, first, second, readyOnly) // for the ready endpoint, full though it is
		become(f.endpoints[1], health.Down)
		f.wantEndpoint(first, 0)
		f.want(ErrNoEndpoint, readyOnly)
		holders[1].Release()
		f.want(errWaiting, second)
		f.endpoints[1].Health().SetDown(false)
		f.wantEndpoint(second, 1)

		last := f.from("", 0)
		become(f.endpoints[0], health.Down)
		become(f.endpoints[1], health.Drained)
		f.want(ErrNoEndpoint, last)
	})
}

func TestOneWaiterIsTheTrialOnceThePoolHasRoom(t *testing.T) {
	withFleet(t, 2, Options{PoolLimits: map[string]int{"": 1}}, func(f *fixture) {
		holder := f.start(f.on(1, f.fresh(10)))
		become(f.endpoints[0], health.TrialDue)
		var burst []*attempt
		for range 30 {
			req := f.fresh(10)
			req.MayTrial = true
			burst = append(burst, f.submit(req))
		}
		if f.want(errWaiting, burst...); f.endpoints[0].Health().Status() != health.TrialDue {
			f.Error("the trial was claimed by a request that waits")
		}
		for i, a := range burst {
			holder.Release()
			if f.wantEndpoint(a, min(i, 1)); a.Trial != (i == 0) {
				f.Errorf("request %d: trial is %v", i, a.Trial)
			}
			holder = a
		}
	})
}

func TestOneOfABurstIsTheTrial(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		become(f.endpoints[0], health.TrialDue)
		var trials atomic.Int32
		var wg sync.WaitGroup
		for range 30 {
			wg.Go(func() {
				var ticket Ticket
				err := f.Acquire(context.Background(), &Request{MayTrial: true, Candidates: f.endpoints}, &ticket)
				if err != nil || ticket.Trial != (ticket.Index == 0) {
					f.Errorf("error %v, endpoint %d, trial %v", err, ticket.Index, ticket.Trial)
				}
				trials.Add(int32(1 - ticket.Index))
				ticket.Release()
			})
		}
		if wg.Wait(); trials.Load() != 1 {
			f.Errorf("%d trials", trials.Load())
		}
	})
}

// The router sees only an error when a client leaves just as its request is placed.
func TestTrialOfAClientThatHasGoneIsGivenBack(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		f.endpoints[1].SetLimit(1)
		f.start(f.on(1, f.fresh(10)))
		become(f.endpoints[0], health.TrialDue)
		f.want(errWaiting, f.submit(f.fresh(10))) // so that the next goes through the queue
		gone, cancel := context.WithCancel(context.Background())
		cancel()
		// Acquire may report either the placement or the departure.
		for i := range 50 {
			var ticket Ticket
			req := f.chat("", words(-1-i, 500))
			req.MayTrial = true
			switch err := f.Acquire(gone, req, &ticket); {
			case err == nil:
				ticket.Release()
				f.endpoints[0].Health().EndTrial()
			case !errors.Is(err, context.Canceled) || ticket.Trial || f.Explain(req).Candidates[0].MatchedTokens > 0:
				f.Fatalf("error %v, trial %v, %+v", err, ticket.Trial, f.Explain(req))
			}
			if status := f.endpoints[0].Health().Status(); status != health.TrialDue {
				f.Fatalf("the endpoint is left %v", status)
			}
		}
	})
}

func TestUnusableCandidatesChangeNothing(t *testing.T) {
	play := func(unusable ...health.Status) (places []int, retryAfter time.Duration) {
		withFleet(t, 3, Options{QueueTimeout: 10 * time.Second}, func(f *fixture) {
			for _, status := range unusable {
				e := f.addEndpoint()
				e.Observe(ScrapedLoad{Running: 50})
				become(e, status)
			}
			for i := range 60 {
				a := f.start(f.chat(words("system", 2000), words(i/2, 300)))
				time.Sleep(3 * time.Second)
				a.Release()
				places = append(places, a.Index)
			}
			for i, e := range f.endpoints[:3] {
				e.SetLimit(1)
				f.start(f.on(i, f.fresh(10)))
			}
			for i := 0; i < 100 && retryAfter == 0; i++ {
				retryAfter = RetryAfter(f.from("", 0).outcome())
			}
		})
		return places, retryAfter
	}
	want, wantRetry := play()
	got, gotRetry := play(health.Down, health.Ejected, health.Drained, health.Down)
	if !slices.Equal(got, want) || gotRetry != wantRetry || wantRetry == 0 {
		t.Errorf("placed on\n%v with Retry-After %v, want\n%v with %v", got, gotRetry, want, wantRetry)
	}
}

func TestUnlimitedRequestsPassEveryLimitAndTeachNothing(t *testing.T) {
	withFleet(t, 2, Options{PoolLimits: map[string]int{"": 2}}, func(f *fixture) {
		holders := f.full()
		waiter := f.from("", 0)
		req := f.chat("", words("counted", 5000))
		req.Unlimited = true
		if counts := f.spread(6, func(int) *attempt { return f.start(req) }); counts[0] != 3 || f.endpoints[0].Inflight() != 4 {
			f.Errorf("spread %v, and %d in flight", counts, f.endpoints[0].Inflight())
		}
		time.Sleep(2 * time.Second)
		for _, a := range f.attempts[3:7] {
			a.Abandon()
		}
		if f.endpoints[0].stay.Load() != 0 || f.patience.Find(holders[0].shedKey) != nil ||
			f.Explain(f.chat("", words("counted", 5000))).Candidates[0].MatchedTokens != 0 {
			f.Error("something was learnt")
		}
		holders[0].Release()
		f.wantEndpoint(waiter, 0)
	})
}
