package scheduler

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"
)

func (f *fixture) matched(req *Request) int { return f.Explain(req).Candidates[0].MatchedTokens }

func TestFailureLeavesNoCredit(t *testing.T) {
	const old, shared, own = 1000, 2000, 500
	for name, c := range map[string]struct {
		end          func(a, b *attempt)
		wantA, wantB int // tokens believed cached
	}{
		"both fail":                 {func(a, b *attempt) { a.Fail(); b.Fail() }, old, old},
		"both fail, in reverse":     {func(a, b *attempt) { b.Fail(); a.Fail() }, old, old},
		"both fail, after a token":  {func(a, b *attempt) { a.FirstToken(); a.Fail(); b.Fail() }, old, old},
		"the second fails":          {func(a, b *attempt) { b.Fail(); a.Release() }, old + shared + own, old + shared},
		"the second succeeds later": {func(a, b *attempt) { a.Fail(); b.Release() }, old + shared, old + shared + own},
		"the second has succeeded":  {func(a, b *attempt) { b.Release(); a.Fail() }, old + shared, old + shared + own},
		"the second is streaming":   {func(a, b *attempt) { b.FirstToken(); a.Fail() }, old + shared, old + shared + own},
		"only the first end counts": {func(a, b *attempt) { a.Release(); a.Fail(); b.Fail(); b.Release() }, old + shared + own, old + shared},
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 1, Options{}, func(f *fixture) {
				f.serve(f.chat("", words("old", old)))
				reqA := f.chat("", words("old", old), words("shared", shared), words("a", own))
				reqB := f.chat("", words("old", old), words("shared", shared), words("b", own))
				c.end(f.start(reqA), f.start(reqB))
				if a, b := f.matched(reqA), f.matched(reqB); a != c.wantA || b != c.wantB {
					f.Errorf("%d and %d tokens are believed cached, want %d and %d", a, b, c.wantA, c.wantB)
				}
			})
		})
	}
}

func TestFailuresTeachNothingAndEvictNothing(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		e, warm := f.endpoints[0], f.chat("", words("warm", 3000))
		a := f.start(warm)
		time.Sleep(time.Second)
		a.Release()
		for range 1000 { // twenty times the cache
			a := f.start(f.fresh(20_000))
			time.Sleep(time.Millisecond)
			a.Fail()
			a.Usage(20_000, 0)
		}
		stats := e.Stats()
		if f.matched(warm) != 3000 || e.stay.Load() != int64(time.Second) || e.openings.Load() != 1 || stats.PrefillRate != 0 || stats.ConfirmedPromptTokens != 0 {
			f.Errorf("%d tokens matched, a stay of %v, %d openings, %+v", f.matched(warm), time.Duration(e.stay.Load()), e.openings.Load(), stats)
		}
	})
}

var policies = []Policy{PolicyPrefix, PolicyRoundRobin, PolicyLeastLoad}

func TestFailingRequestsSpreadOverAnIdleFleet(t *testing.T) {
	for _, policy := range policies {
		for _, pause := range []time.Duration{0, time.Second, time.Hour} {
			withFleet(t, 4, Options{Policy: policy}, func(f *fixture) {
				counts := f.spread(40, func(int) *attempt {
					a := f.start(f.chat("system", words("same", 3000)))
					a.Fail()
					time.Sleep(pause)
					return a
				})
				if slices.Max(counts) > 11 {
					f.Errorf("%s, %v apart: spread %v", policy, pause, counts)
				}
			})
		}
	}
}

// failingShare plays requests on engines that prefill 10,000 tokens a second in turn. The first engine
// fails the given share at once, and those are retried on the others. It returns its share of first attempts.
func (f *fixture) failingShare(perSecond, failing float64) float64 {
	const requests, tokens = 400, 3000
	random := rand.New(rand.NewPCG(1, 2))
	engines := make([]chan struct{}, len(f.endpoints))
	for i := range engines {
		engines[i] = make(chan struct{}, 1)
	}
	first := make([]int, requests)
	var wg sync.WaitGroup
	for i := range requests {
		time.Sleep(duration(random.ExpFloat64() / perSecond))
		fails := random.Float64() < failing
		wg.Go(func() {
			var ticket Ticket
			req := f.chat(words("system", 5), words(i, 30))
			req.PromptTokens = tokens
			err := f.Acquire(context.Background(), req, &ticket)
			first[i] = ticket.Index
			if err == nil && ticket.Index == 0 && fails {
				time.Sleep(time.Millisecond)
				ticket.Fail()
				req.Candidates = f.endpoints[1:]
				err = f.Acquire(context.Background(), req, &ticket)
			}
			if err != nil {
				f.Error(err)
				return
			}
			engine := engines[slices.Index(f.endpoints, ticket.Endpoint)]
			engine <- struct{}{}
			time.Sleep(tokens * time.Second / 10_000)
			<-engine
			ticket.FirstToken()
			time.Sleep(3 * time.Second)
			ticket.Release()
		})
	}
	wg.Wait()
	return float64(len(slices.DeleteFunc(first, func(i int) bool { return i != 0 }))) / requests
}

func TestFailingFastEarnsNoTraffic(t *testing.T) {
	for _, policy := range policies {
		for _, size := range []int{2, 4} {
			for _, load := range []float64{0.005, 0.3, 0.9, 1.2} { // of what the sound engines can prefill
				for _, failing := range []float64{0.5, 1} {
					t.Run(fmt.Sprintf("%s/%d engines/load %v/failing %v", policy, size, load, failing), func(t *testing.T) {
						withFleet(t, size, Options{Policy: policy}, func(f *fixture) {
							share := f.failingShare(load*float64(size-1)/0.3, failing)
							f.Logf("its share was %.3f", share)
							if share > 1/float64(size) || share < 0.02 {
								f.Errorf("it got %.0f%% of first attempts", 100*share)
							}
						})
					})
				}
			}
		}
	}
}

func TestFloodOfBadRequestsMovesNoConversationAndHidesNoLoad(t *testing.T) {
	flood := func(f *fixture, i int) {
		for range 200 {
			f.start(f.on(i, f.fresh(5000))).Fail()
		}
	}
	withFleet(t, 3, Options{}, func(f *fixture) {
		for i := range 3 {
			f.serve(f.on(i, f.chat("", words(-1-i, 600))))
			for range 5 {
				f.start(f.on(i, f.fresh(10))).FirstToken()
			}
		}
		flood(f, 0)
		f.wantEndpoint(f.serve(f.chat("", words(-1, 600), "answer", "next")), 0)

		flood(f, 1)
		flood(f, 2)
		f.start(f.on(1, f.fresh(100_000)))
		if counts := f.spread(30, func(int) *attempt { return f.serve(f.fresh(100)) }); counts[1] > 0 {
			f.Errorf("spread %v, though the second has a backlog of 10 s", counts)
		}
	})
}

func TestOneFailureIsForgotten(t *testing.T) {
	for _, policy := range policies {
		withFleet(t, 2, Options{Policy: policy}, func(f *fixture) {
			f.start(f.on(0, f.fresh(100))).Fail()
			time.Sleep(failureStays * defaultStay)
			if counts := f.spread(40, func(int) *attempt { return f.serve(f.fresh(100)) }); counts[0] < 14 || f.endpoints[0].failed.Load() != nil {
				f.Errorf("%s: spread %v", policy, counts)
			}
		})
	}
}
