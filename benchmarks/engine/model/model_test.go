package model

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const ms = time.Millisecond

// request has full blocks of 100 tokens, named by conversation and position.
func request(conversation uint64, blocks, output int) *Request {
	r := &Request{PromptTokens: blocks * 100, OutputTokens: output}
	for i := range blocks {
		r.Blocks = append(r.Blocks, conversation<<32|uint64(i))
	}
	return r
}

func wantTimes(t *testing.T, r *Request, cached int, first, done time.Duration) {
	t.Helper()
	if r.CachedTokens != cached || r.FirstTokenAt != first || r.DoneAt != done {
		t.Errorf("cached %d, first token %v, done %v; want %d, %v, %v", r.CachedTokens, r.FirstTokenAt, r.DoneAt, cached, first, done)
	}
}

func TestPrefillIsSerialAndSkipsCachedTokens(t *testing.T) {
	e := New(Config{BlockTokens: 100})
	a, b, c := request(1, 10, 5), request(1, 15, 1), request(2, 10, 2)
	c.Prefilled = true
	e.Submit(0, a)
	e.Submit(10*ms, b)
	e.Submit(10*ms, c)
	if load := e.Load(); load.Waiting != 2 || load.Running != 1 || load.KVUsage != 0.001 {
		t.Errorf("load %+v", load)
	}
	e.Advance(Never)
	wantTimes(t, a, 0, 100*ms, 200*ms)
	wantTimes(t, b, 1000, 150*ms, 150*ms)
	wantTimes(t, c, 0, 150*ms, 175*ms)
}

func TestEvictionTakesTheOldestTail(t *testing.T) {
	e := New(Config{BlockTokens: 100, CacheTokens: 1000})
	for _, r := range []*Request{request(1, 4, 1), request(2, 4, 1), request(1, 2, 1), request(3, 5, 1)} {
		e.Submit(0, r)
	}
	e.Advance(Never)
	for conversation, want := range map[uint64]int{1: 2, 2: 3, 3: 5} {
		if got := e.Match(request(conversation, 9, 1).Blocks); got != want {
			t.Errorf("conversation %d keeps %d blocks, want %d", conversation, got, want)
		}
	}
	long := request(4, 25, 1)
	e.Submit(time.Hour, long)
	if got := e.Match(long.Blocks); got != 10 {
		t.Errorf("a chain longer than the cache keeps %d blocks, want its first 10", got)
	}
}

func TestRunningRequestsArePinnedAndAgeFromTheirEnd(t *testing.T) {
	for _, chunked := range []bool{false, true} {
		e := New(Config{BlockTokens: 100, CacheTokens: 1000, Chunked: chunked})
		long := request(1, 3, 101) // its output takes a fourth block
		e.Submit(0, long)
		e.Submit(100*ms, request(2, 6, 1))
		e.Submit(500*ms, request(3, 6, 1))
		e.Advance(time.Second)
		if got, other := e.Match(long.Blocks), e.Match(request(2, 6, 1).Blocks); got != 3 || other != 0 || e.Load().KVUsage != 0.4 {
			t.Errorf("chunked %v: the running request keeps %d blocks and a later one %d, with %+v", chunked, got, other, e.Load())
		}
		// It began first and ended last, so it outlasts the others, and its output goes before its prompt.
		e.Submit(time.Minute, request(4, 8, 1))
		if got, other := e.Match(long.Blocks), e.Match(request(3, 6, 1).Blocks); got != 2 || other != 0 {
			t.Errorf("chunked %v: the last to end keeps %d blocks and the other %d, want 2 and 0", chunked, got, other)
		}
	}
}

func TestChunkedPrefillSlowsDecode(t *testing.T) {
	e := New(Config{BlockTokens: 100, Chunked: true, ChunkTokens: 1000, DecodeStep: 8 * ms,
		StepPerRequest: ms, StepPerMillionTokens: time.Second})
	a, b := request(1, 10, 11), request(2, 20, 2)
	e.Submit(0, a)
	e.Submit(125*ms, b)
	e.Advance(Never)
	// a has three steps of 10 ms alone, two of 110 ms beside b's chunks, one of 13 ms with b, and four alone.
	wantTimes(t, b, 0, 350*ms, 363*ms)
	wantTimes(t, a, 0, 100*ms, 403*ms)
}

func TestChunkedWaitsForMemory(t *testing.T) {
	e := New(Config{BlockTokens: 100, CacheTokens: 1500, Chunked: true})
	a, b := request(1, 10, 20), request(2, 10, 1)
	e.Submit(0, a)
	e.Submit(0, b)
	e.Advance(Never)
	if b.StartedAt != a.DoneAt {
		t.Errorf("b started at %v, a finished at %v", b.StartedAt, a.DoneAt)
	}
}

// playRandom runs a seeded workload with cancellations, and checks the events against the engine's state.
func playRandom(t *testing.T, cfg Config) (done []time.Duration) {
	t.Helper()
	mirror, tokens := map[uint64]bool{}, map[*Request]int{}
	var last time.Duration
	cfg.BlockTokens, cfg.CacheTokens = 100, 20_000
	cfg.OnEvent = func(ev Event) {
		if ev.At < last {
			t.Fatalf("event at %v after one at %v", ev.At, last)
		}
		last = ev.At
		for _, hash := range ev.Blocks {
			if mirror[hash] == (ev.Kind == Stored) {
				t.Fatalf("event %d repeats the state of block %x", ev.Kind, hash)
			}
			mirror[hash] = ev.Kind == Stored
		}
		switch ev.Kind {
		case FirstToken, Token:
			tokens[ev.Request]++
		case Done:
			done = append(done, ev.At)
			if cfg.EveryToken && tokens[ev.Request] != ev.Request.OutputTokens {
				t.Fatalf("%d tokens, want %d", tokens[ev.Request], ev.Request.OutputTokens)
			}
		}
	}
	e, random := New(cfg), rand.New(rand.NewPCG(1, 2))
	var now time.Duration
	var sent []*Request
	for range 2000 {
		now += time.Duration(random.IntN(400_000_000))
		sent = append(sent, request(random.Uint64N(20), 1+random.IntN(40), 1+random.IntN(50)))
		e.Submit(now, sent[len(sent)-1])
		if random.IntN(5) == 0 {
			e.Cancel(now, sent[max(0, len(sent)-1-random.IntN(5))])
		}
	}
	e.Advance(Never)
	if load := e.Load(); load.Running+load.Waiting != 0 || load.KVUsage != 0 || load.CachedBlocks != 200 {
		t.Errorf("final load %+v", load)
	}
	for hash, present := range mirror {
		if present != (e.Match([]uint64{hash}) == 1) {
			t.Fatalf("events and cache disagree on block %x", hash)
		}
	}
	return done
}

func TestSkippingStepsChangesNothing(t *testing.T) {
	for _, chunked := range []bool{false, true} {
		fast, slow := playRandom(t, Config{Chunked: chunked}), playRandom(t, Config{Chunked: chunked, EveryToken: true})
		if len(fast) < 1500 || !slices.Equal(fast, slow) {
			t.Errorf("chunked %v: %d and %d completions differ", chunked, len(fast), len(slow))
		}
	}
}
