package scheduler

import (
	"context"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

func TestConversationsStickAndSpread(t *testing.T) {
	for _, overlap := range []bool{false, true} {
		for _, systemTokens := range []int{0, 2000, 30_000} {
			withFleet(t, 4, Options{}, func(f *fixture) {
				histories, homes := make([][]string, 32), make([]int, 32)
				for turn := range 4 {
					counts := f.spread(32, func(i int) *attempt {
						if turn == 0 {
							histories[i] = []string{words("system", systemTokens)}
						}
						histories[i] = append(histories[i], words([]int{i, turn, systemTokens}, 5))
						a := f.start(f.chat(histories[i]...))
						if a.FirstToken(); !overlap {
							a.Release()
						}
						if turn > 0 && (a.Index != homes[i] || a.Affinity != AffinityText) {
							f.Errorf("turn %d of conversation %d left its engine", turn, i)
						}
						homes[i] = a.Index
						return a
					})
					if slices.Max(counts) > 12 {
						f.Errorf("overlap %v, system prompt of %d: spread %v", overlap, systemTokens, counts)
					}
				}
			})
		}
	}
}

func TestDocumentsKeepTheirEngines(t *testing.T) {
	withFleet(t, 4, Options{}, func(f *fixture) {
		misses := 0
		for question := range 10 {
			for document := range 40 {
				if a := f.serve(f.chat(words(document, 2000), words(-1-question, 20))); question > 0 && a.PredictedTokens < 2000 {
					if misses++; question < 3 {
						f.Errorf("document %d was taken for a popular one at its question %d", document, question)
					}
				}
			}
		}
		if misses > 10 {
			f.Errorf("%d of 360 repeated documents went to a cold engine", misses)
		}
	})
}

func TestOneBusyEngineEndsOnlyItsOwnAffinity(t *testing.T) {
	withFleet(t, 3, Options{}, func(f *fixture) {
		for i := range 3 {
			f.serve(f.on(i, f.chat("system", words(i, 3000))))
		}
		for range 100 {
			f.start(f.on(0, f.fresh(2000)))
		}
		followUp := func(i int) *attempt { return f.start(f.chat("system", words(i, 3000), "answer", "next")) }
		f.wantEndpoint(followUp(1), 1)
		f.wantEndpoint(followUp(2), 2)
		if followUp(0).Index == 0 {
			f.Error("it queued behind 200,000 tokens to save 3,000")
		}
	})
}

func TestIdenticalPromptsSpread(t *testing.T) {
	for _, streamed := range []bool{false, true} {
		withFleet(t, 8, Options{}, func(f *fixture) {
			req := f.chat("", words("same", 4000))
			req.Streamed = streamed
			if counts := f.spread(200, func(int) *attempt { return f.start(req) }); slices.Max(counts) > 37 {
				f.Errorf("streamed %v: spread %v", streamed, counts)
			}
		})
	}
}

func TestNewEndpointIsNotFlooded(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		for range 500 {
			f.serve(f.fresh(100))
		}
		f.addEndpoint()
		if counts := f.spread(60, func(int) *attempt { return f.serve(f.fresh(100)) }); slices.Min(counts) < 20 {
			f.Errorf("spread %v", counts)
		}
	})
}

func TestBaselines(t *testing.T) {
	withFleet(t, 4, Options{Policy: PolicyRoundRobin}, func(f *fixture) {
		// Two models take turns, which would pin each to one engine under a single counter.
		var order []string
		for i := range 8 {
			req := f.chat("system", "same")
			req.Candidates = f.endpoints[i%2*2:][:2]
			order = append(order, strings.TrimPrefix(f.serve(req).Endpoint.id, "engine-"))
		}
		if got := strings.Join(order, ""); got != "02130213" {
			f.Errorf("round robin went %s", got)
		}
	})
	withFleet(t, 3, Options{Policy: PolicyLeastLoad}, func(f *fixture) {
		f.start(f.on(0, f.chat("system", "same")))
		f.endpoints[1].Observe(ScrapedLoad{Running: 3})
		if got := f.spread(8, func(int) *attempt { return f.start(f.chat("system", "same")) }); !slices.Equal(got, []int{3, 1, 4}) {
			f.Errorf("least load spread %v", got)
		}
	})
	if _, err := ParsePolicy("random"); err == nil || !strings.Contains(err.Error(), "least-load") {
		t.Errorf("error %v", err)
	}
}

func TestClosedEndpointsTakeNothing(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		req := f.chat("system", words(1, 5000))
		f.serve(f.on(0, req))
		f.endpoints[0].Close()
		f.wantEndpoint(f.serve(req), 1)
		f.endpoints[1].Close()
		f.want(ErrNoEndpoint, f.submit(req), f.submit(&Request{}))
		f.endpoints[0].Open()
		f.wantEndpoint(f.serve(&Request{Candidates: f.endpoints}), 0)
	})
}

func TestSlowStartTakesItsFraction(t *testing.T) {
	for _, policy := range []Policy{PolicyPrefix, PolicyRoundRobin, PolicyLeastLoad} {
		withFleet(t, 2, Options{Policy: policy}, func(f *fixture) {
			f.endpoints[1].Health().Recovered() // it starts at a tenth
			if counts := f.spread(400, func(int) *attempt { return f.start(f.fresh(50)) }); counts[1] < 20 || counts[1] > 60 {
				f.Errorf("%s: spread %v", policy, counts)
			}
			keptOff := f.fresh(50)
			for i := 0; f.Explain(keptOff).Candidates[1].Costs.Balance < SlowStartSeconds; i++ {
				keptOff = f.chat("", words(-1-i, 50))
			}
			if x := f.Explain(keptOff); x.Index != 0 || !strings.Contains(x.Reason, "slow start") {
				f.Errorf("%+v", x)
			}
			f.endpoints[0].SetLimit(1)
			f.wantEndpoint(f.start(keptOff), 1)
		})
	}
}

func TestSessionsStickAcrossBalancers(t *testing.T) {
	var homes [2][]int
	for balancer := range homes {
		withFleet(t, 4, Options{}, func(f *fixture) {
			for i := range 40 {
				req := f.chat(words("system", 2000), words([]int{balancer, i}, 500))
				req.SessionKey = string(rune('a' + i%20))
				a := f.start(req)
				if homes[balancer] = append(homes[balancer], a.Index); a.Affinity != AffinitySession {
					f.Errorf("affinity %v", a.Affinity)
				}
			}
		})
	}
	if !slices.Equal(homes[0], homes[1]) || !slices.Equal(homes[0][:20], homes[0][20:]) || slices.Max(homes[0]) == slices.Min(homes[0]) {
		t.Errorf("sessions went to %v", homes)
	}
}

func TestBalancersAgreeWithoutTalking(t *testing.T) {
	for name, prepare := range map[string]func(*fixture){
		"configured": func(f *fixture) { f.Configure(Options{Balancers: 2}) },
		"inferred": func(f *fixture) {
			for _, e := range f.endpoints {
				e.Observe(ScrapedLoad{Running: 3})
			}
		},
	} {
		var homes [2][]int
		for balancer := range homes {
			withFleet(t, 4, Options{}, func(f *fixture) {
				prepare(f)
				for i := range 60 {
					turns := []string{words("system", 2000), words(i, 50), "answer", "next"}
					homes[balancer] = append(homes[balancer], f.serve(f.chat(turns[:2+2*balancer]...)).Index)
				}
			})
		}
		if !slices.Equal(homes[0], homes[1]) {
			t.Errorf("%s: conversations went to\n%v and\n%v", name, homes[0], homes[1])
		}
	}
}

func TestActiveAdapterIsPreferred(t *testing.T) {
	withFleet(t, 4, Options{}, func(f *fixture) {
		f.endpoints[1].Observe(ScrapedLoad{ActiveAdapters: []string{"other"}})
		f.endpoints[2].Observe(ScrapedLoad{ActiveAdapters: []string{"other", "sql"}})
		for range 10 {
			req := f.fresh(200)
			req.Adapter = "sql"
			f.wantEndpoint(f.serve(req), 2)
		}
	})
}

func TestScrapedLoadCountsUntilStale(t *testing.T) {
	for name, load := range map[string]ScrapedLoad{"queue": {Waiting: 4}, "batch": {Running: 40}, "memory": {KVUsage: 0.97}} {
		withFleet(t, 2, Options{}, func(f *fixture) {
			spread := func() []int { return f.spread(20, func(int) *attempt { return f.serve(f.fresh(100)) }) }
			f.endpoints[0].Observe(load)
			if counts := spread(); counts[0] > 0 {
				f.Errorf("%s: spread %v", name, counts)
			}
			time.Sleep(DefaultStaleAfter)
			if counts := spread(); counts[0] < 8 || f.endpoints[0].Stats().Scraped {
				f.Errorf("%s, once stale: spread %v", name, counts)
			}
		})
	}
}

func TestOwnLeasesAreNotCountedTwice(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		for range 5 {
			f.start(f.fresh(10))
		}
		e := f.endpoints[0]
		if e.Observe(ScrapedLoad{Running: 6, Waiting: 1}); e.Stats().ForeignRequests != 2 {
			f.Errorf("%+v", e.Stats())
		}
		e.Observe(ScrapedLoad{Running: -3, Waiting: math.MaxInt, WaitingTokens: math.MaxInt, KVUsage: math.NaN()})
		if _, err := json.Marshal(f.Explain(f.fresh(10))); err != nil || e.Inflight() != 5 {
			f.Errorf("after an absurd scrape: %v, and %d in flight", err, e.Inflight())
		}
	})
}

func TestBurstBetweenScrapesIsNotTakenForAnotherClient(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		f.spread(8, func(int) *attempt { return f.start(f.fresh(10)) })
		for _, a := range f.attempts {
			a.Release()
		}
		for _, want := range []int{0, 8} { // the first scrape was answered during the burst
			if f.endpoints[0].Observe(ScrapedLoad{Running: 8}); f.endpoints[0].Stats().ForeignRequests != want {
				f.Errorf("%d foreign requests, want %d", f.endpoints[0].Stats().ForeignRequests, want)
			}
		}
	})
}

func TestDecodeLegGoesByLoadAndLeavesNoAffinity(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		req := f.chat("system", words(1, 9000))
		req.DecodeOnly = true
		if counts := f.spread(6, func(int) *attempt { return f.start(req) }); counts[0] != 3 {
			f.Errorf("spread %v", counts)
		}
		if req.DecodeOnly = false; f.endpoints[0].Stats().QueuedPrefillTokens != 0 || f.serve(req).BestTokens != 0 {
			f.Error("a decode leg counted as prefill")
		}
	})
}

func TestAffinitySurvivesExportButNotRestart(t *testing.T) {
	var exported []byte
	withFleet(t, 1, Options{}, func(f *fixture) {
		req := f.chat("system", words(1, 3000))
		f.serve(req)
		exported = f.endpoints[0].ExportAffinity()
		if f.endpoints[0].Restarted(); f.serve(req).PredictedTokens != 0 {
			f.Error("a restarted engine kept its credit")
		}
	})
	withFleet(t, 4, Options{}, func(f *fixture) {
		if err := f.endpoints[3].ImportAffinity(exported); err != nil {
			f.Fatal(err)
		}
		a := f.serve(f.chat("system", words(1, 3000), "answer", "next"))
		if f.wantEndpoint(a, 3); a.PredictedTokens < 3000 {
			f.Errorf("predicted %d", a.PredictedTokens)
		}
	})
}

func TestExplainAgreesWithAcquireAndChangesNothing(t *testing.T) {
	withFleet(t, 3, Options{}, func(f *fixture) {
		f.serve(f.on(1, f.chat("", words(1, 6000))))
		f.endpoints[2].Close()
		req := f.chat("", words(1, 6000), words(2, 1000))
		f.Explain(req)
		x := f.Explain(req)
		cold, warm := x.Candidates[0], x.Candidates[1]
		if x.Choice != "engine-1" || !warm.Chosen || warm.MatchedTokens != 6000 || warm.Inflight != 0 || warm.Cost >= cold.Cost ||
			math.Abs(cold.Costs.Prefill-0.7) > 1e-9 || x.Candidates[2].Unavailable != "closed" || !strings.Contains(x.Reason, "6000 more tokens cached") {
			f.Errorf("%+v", x)
		}
		f.wantEndpoint(f.start(req), x.Index)
		f.start(f.on(1, f.fresh(90_000)))
		if x := f.Explain(req); x.Choice != "engine-0" || !strings.Contains(x.Reason, "backlog") {
			f.Errorf("%+v", x)
		}
		if x := f.Explain(f.on(2, req)); x.Index != -1 || x.Reason != ErrNoEndpoint.Error() {
			f.Errorf("%+v", x)
		}
	})
}

func TestHitAccounting(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		f.serve(f.on(0, f.chat("", words(1, 1000)))) // its usage is unknown
		f.endpoints[0].SetLimit(1)
		blocker := f.start(f.chat("", words(1, 1000), words(2, 500)))
		blocker.Usage(1600, 900)
		blocker.Usage(1600, 900)
		f.serve(f.chat("", words(1, 1000), words(3, 100))).Usage(1200, 0)

		var text strings.Builder
		f.set.WritePrometheus(&text)
		for _, line := range []string{
			"warmpath_prompt_tokens_total 3600", "warmpath_cache_best_tokens_total 2000", "warmpath_cache_predicted_tokens_total 1000",
			"warmpath_cache_confirmed_prompt_tokens_total 2800", "warmpath_cache_confirmed_tokens_total 900",
			`warmpath_placements_total{affinity="text"} 1`, `warmpath_queue_duration_seconds_bucket{le="0.001"} 3`,
			"warmpath_schedule_duration_seconds_count 3",
		} {
			if !strings.Contains(text.String(), line+"\n") {
				f.Errorf("no %q in\n%s", line, &text)
			}
		}
	})
}

func TestSimultaneousBurstDoesNotHerd(t *testing.T) {
	withFleet(t, 8, Options{}, func(f *fixture) {
		tickets := make([]Ticket, 64)
		var wg sync.WaitGroup
		for i := range tickets {
			req := f.chat("", words(i, 4000))
			wg.Go(func() {
				if err := f.Acquire(context.Background(), req, &tickets[i]); err != nil {
					f.Error(err)
				}
			})
		}
		wg.Wait()
		for _, e := range f.endpoints {
			if e.Inflight() != 8 {
				f.Errorf("%s has %d of 64", e.id, e.Inflight())
			}
		}
		for i := range tickets {
			tickets[i].Release()
		}
	})
}
