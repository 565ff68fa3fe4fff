package scheduler

import (
	"math"
	"testing"
	"time"

	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

func TestFasterEngineGetsItsShare(t *testing.T) {
	withFleet(t, 2, Options{MaxHold: -1}, func(f *fixture) {
		f.teach(0, 30_000)
		f.teach(1, 10_000)
		if rate := f.endpoints[0].Stats().PrefillRate; math.Abs(rate-30_000) > 1 {
			f.Errorf("learnt %v tokens a second", rate)
		}
		if counts := f.spread(80, func(int) *attempt { return f.start(f.fresh(5000)) }); counts[0] < 57 || counts[0] > 63 {
			f.Errorf("spread %v, want 3 to 1", counts)
		}
		if time.Sleep(2 * estimate.RateLifetime); f.endpoints[1].Stats().PrefillRate != 0 {
			f.Error("an old rate is still believed")
		}
	})
}

func TestEngineThatLookedSlowIsStillTried(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		f.teach(0, 50_000)
		f.teach(1, 5000)
		if counts := f.spread(60, func(int) *attempt { return f.serve(f.fresh(1000)) }); counts[0] > 45 || counts[0] < 35 {
			f.Errorf("spread %v, want most but at most 1.5 times the mean on the faster", counts)
		}
	})
}

func TestCacheSizeIsLearnt(t *testing.T) {
	const promptTokens = 2000
	for _, truth := range []int{60_000, 400_000} {
		withFleet(t, 1, Options{}, func(f *fixture) {
			e := f.endpoints[0]
			e.SetCacheTokens(150_000)
			var recent []int // the engine's LRU order, newest first
			for i := range 1500 {
				id, cached := int(prefix.Mix(uint64(i), 0)%250), 0
				for depth, other := range recent {
					if other == id {
						if recent = append(recent[:depth], recent[depth+1:]...); depth*promptTokens < truth {
							cached = promptTokens
						}
						break
					}
				}
				recent = append([]int{id}, recent...)
				f.serve(f.chat("", words(id, promptTokens))).Usage(promptTokens, cached)
				e.SetCacheTokens(150_000) // as every scrape does
			}
			if got := e.Stats().CacheTokens; math.Abs(float64(got-truth)) > 0.15*float64(truth) {
				f.Errorf("learnt %d tokens, want %d", got, truth)
			}
		})
	}
}

func TestEngineThatAlwaysReportsZeroKeepsAffinity(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		for range 100 {
			f.serve(f.chat("", words(1, 2000))).Usage(2000, 0)
		}
		if got := f.endpoints[0].Stats().CacheTokens; got != DefaultCacheTokens {
			f.Errorf("the cache shrank to %d", got)
		}
	})
}

// exact is a request with token ids, and the event that announces it in blocks of 16.
func (f *fixture) exact(name, tokens int) (*Request, prefix.Stored) {
	req := f.chat("", words(name, tokens))
	stored := prefix.Stored{BlockSize: 16}
	for i := range tokens {
		if req.TokenIDs = append(req.TokenIDs, uint32(name*tokens+i)); i%16 == 0 {
			stored.Hashes = append(stored.Hashes, uint64(name*tokens+i))
		}
	}
	req.PromptTokens, stored.Tokens = tokens, req.TokenIDs
	return req, stored
}

func (f *fixture) wantMatch(req *Request, tokens int, by string) {
	f.Helper()
	if c := f.Explain(req).Candidates[0]; c.MatchedTokens != tokens || c.MatchedBy != by {
		f.Errorf("matched %d tokens by %s, want %d by %s", c.MatchedTokens, c.MatchedBy, tokens, by)
	}
}

func (f *fixture) announce(i int, stored prefix.Stored) {
	f.Helper()
	if err := f.endpoints[i].Tokens().Store(stored); err != nil {
		f.Fatal(err)
	}
}

func TestEventsFindWhatOthersCached(t *testing.T) {
	withFleet(t, 4, Options{}, func(f *fixture) {
		for i, e := range f.endpoints {
			e.Tokens().Follow(true)
			req, stored := f.exact(i, 6400)
			f.announce(i, stored)
			salted := *req
			if salted.CacheSalt = "other"; f.Explain(&salted).Candidates[i].MatchedTokens != 0 {
				f.Error("another salt got credit")
			}
			a := f.serve(req)
			if f.wantEndpoint(a, i); a.Affinity != AffinityTokens || a.PredictedTokens != 6400 {
				f.Errorf("%v affinity for %d tokens", a.Affinity, a.PredictedTokens)
			}
		}
	})
}

func TestHintsBridgeTheGapUntilEventsRefuteThem(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		index := f.endpoints[0].Tokens()
		index.Follow(true)
		req, stored := f.exact(1, 6400)
		a := f.start(req)
		time.Sleep(10 * time.Second)
		f.wantMatch(req, 6400, "text") // still queued in the engine

		f.announce(0, stored)
		a.FirstToken()
		f.wantMatch(req, 6400, "tokens")
		time.Sleep(hintLifetime)

		short := *req // the tokenizer ran out of budget
		short.TokenIDs = req.TokenIDs[:640]
		f.wantMatch(&short, 6400, "text")

		stored.Tokens, stored.Hashes, stored.Tier = nil, stored.Hashes[:200], prefix.TierOffload
		f.announce(0, stored)
		_, all := f.exact(1, 6400)
		index.Remove(all.Hashes[100:], prefix.TierGPU)
		f.wantMatch(req, 1600+1200, "tokens")

		index.Follow(false)
		f.wantMatch(req, 6400, "text")
		index.Unfollow()
		f.wantMatch(req, 6400, "text")
	})
}
