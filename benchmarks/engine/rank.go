package engine

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"warmpath/benchmarks/engine/model"
)

// rank runs one model.Engine against the wall clock.
type rank struct {
	origin      time.Time
	seed        uint64 // block hashes differ between processes, as in vLLM
	blockTokens int
	onCache     func(model.Event)
	generated   atomic.Int64 // output tokens; written under mu

	mu       sync.Mutex
	core     *model.Engine
	timer    *time.Timer
	adapters map[string]int // open requests by adapter
}

// job is a request inside a rank.
type job struct {
	request  model.Request
	tokens   []uint32
	adapter  string
	salt     string
	produced atomic.Int64 // written by the rank; request.CachedTokens may be read once it is positive
	wake     chan struct{}
}

func newRank(cfg model.Config, onCache func(model.Event)) *rank {
	r := &rank{onCache: onCache, origin: time.Now(), seed: rand.Uint64(), blockTokens: cfg.BlockTokens, adapters: map[string]int{}}
	cfg.EveryToken, cfg.OnEvent = true, r.onEvent
	r.core = model.New(cfg)
	return r
}

func (r *rank) onEvent(event model.Event) {
	switch event.Kind {
	case model.Stored, model.Removed, model.Cleared:
		r.onCache(event)
	case model.FirstToken, model.Token:
		j := event.Request.Tag.(*job)
		r.generated.Add(1)
		j.produced.Add(1)
		select {
		case j.wake <- struct{}{}:
		default:
		}
	}
}

// do runs change on the core at the present time, and sets the timer for what is due next.
func (r *rank) do(change func(now time.Duration)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Since(r.origin)
	change(now)
	switch next := r.core.Next(); {
	case next == model.Never:
	case r.timer == nil:
		r.timer = time.AfterFunc(next-now, func() { r.do(r.core.Advance) })
	default:
		r.timer.Reset(next - now)
	}
}

// submit queues j. The caller must call finish, however the request ends.
func (r *rank) submit(j *job) {
	j.wake = make(chan struct{}, 1)
	j.request.Tag, j.request.PromptTokens, j.request.Blocks = j, len(j.tokens), r.hashBlocks(j)
	r.do(func(now time.Duration) {
		r.adapters[j.adapter]++
		r.core.Submit(now, &j.request)
	})
}

func (r *rank) finish(j *job) {
	r.do(func(now time.Duration) {
		if r.adapters[j.adapter]--; r.adapters[j.adapter] == 0 {
			delete(r.adapters, j.adapter)
		}
		r.core.Cancel(now, &j.request)
	})
}

// hashBlocks chains the full blocks. A partial block is never cached.
func (r *rank) hashBlocks(j *job) []uint64 {
	hash := xxh3.HashStringSeed(j.adapter+"\x00"+j.salt, r.seed)
	blocks := make([]uint64, len(j.tokens)/r.blockTokens)
	buffer := make([]byte, 4*r.blockTokens)
	for i := range blocks {
		for k, id := range j.tokens[i*r.blockTokens:][:r.blockTokens] {
			binary.LittleEndian.PutUint32(buffer[4*k:], id)
		}
		hash = xxh3.HashSeed(buffer, hash)
		blocks[i] = hash
	}
	return blocks
}

// cachedTokens is the hit as vLLM reports it: the last token is always computed, and with it its block.
func (r *rank) cachedTokens(j *job) int {
	return min(j.request.CachedTokens, (len(j.tokens)-1)/r.blockTokens*r.blockTokens)
}

func (r *rank) clearCache() { r.do(r.core.ClearCache) }

func (r *rank) load() (load model.Load) {
	r.do(func(now time.Duration) {
		r.core.Advance(now)
		load = r.core.Load()
	})
	return load
}

func (r *rank) runsAdapter(name string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.adapters[name] > 0
}

// await blocks until j has produced that many tokens.
func (j *job) await(ctx context.Context, tokens int) error {
	for j.produced.Load() < int64(tokens) {
		select {
		case <-j.wake:
		case <-ctx.Done():
			return errGone
		}
	}
	return nil
}
