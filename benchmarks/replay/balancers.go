package replay

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"time"

	"warmpath/benchmarks/engine/model"
	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
)

const scrapeInterval = time.Second

// balancers drives real schedulers with only what they would see in production: prompts, first tokens,
// usage at the end of a response, a scrape every second and, if asked for, KV events.
type balancers struct {
	sim        *simulation
	schedulers []placer
	first      int                     // of those that still take clients
	endpoints  [][]*scheduler.Endpoint // by scheduler, then engine
	random     *rand.Rand
	partial    map[uint64]bool // blocks that the model caches but a real engine would not announce
}

func newBalancers(sim *simulation) *balancers {
	b := &balancers{sim: sim, random: rand.New(rand.NewPCG(5, 6)), partial: map[uint64]bool{}}
	opts := scheduler.Options{Clock: &sim.clock, MaxHold: sim.run.MaxHold, MaxCacheWait: sim.run.MaxCacheWait, QueueTimeout: sim.run.QueueTimeout}
	opts.Cost = sim.run.Cost
	if sim.run.Rule != Warmpath {
		opts.Policy = scheduler.Policy(sim.run.Rule)
	}
	count := max(sim.run.Balancers, 1)
	for n := range count {
		var endpoints []*scheduler.Endpoint
		for i, engine := range sim.engines {
			e := scheduler.NewEndpoint(fmt.Sprintf("http://engine-%d:8000", i), scheduler.EndpointOptions{Clock: &sim.clock, Limit: sim.run.Limit})
			if sim.run.KVEvents {
				e.Tokens().Follow(true)
			}
			if !sim.run.Blind {
				e.SetCacheTokens(int(float64(engine.Config().CacheTokens) * cmp.Or(sim.run.CacheError, 1)))
				phase := scrapeInterval * time.Duration(i*count+n) / time.Duration(count*len(sim.engines))
				b.scrapeAfter(phase, engine, e)
			}
			endpoints = append(endpoints, e)
		}
		b.schedulers, b.endpoints = append(b.schedulers, scheduler.New(opts)), append(b.endpoints, endpoints)
	}
	if sim.run.Leader {
		b.shareLeader()
	}
	return b
}

func (b *balancers) scrapeAfter(d time.Duration, engine *model.Engine, e *scheduler.Endpoint) {
	b.sim.clock.AfterFunc(d, func() {
		load := engine.Load()
		e.Observe(scheduler.ScrapedLoad{Running: load.Running, Waiting: load.Waiting, KVUsage: load.KVUsage})
		b.scrapeAfter(scrapeInterval, engine, e)
	})
}

func (b *balancers) route(f *flight) {
	n := b.first + b.random.IntN(len(b.schedulers)-b.first)
	req := scheduler.Request{Chain: f.chain(), Streamed: !b.sim.run.Silent, Candidates: b.endpoints[n]}
	req.PromptTokens = int(float64(f.PromptTokens) * b.sim.run.TokenError) // zero leaves it to the text
	if b.sim.run.KVEvents {
		f.ids = b.sim.trace.tokenIDs(f.source)
		req.TokenIDs, req.PromptTokens = f.ids, len(f.ids)
	}
	f.leave = b.schedulers[n].Submit(&req, &f.ticket, func(err error) {
		if err != nil {
			f.ended(err)
			return
		}
		f.predicted = f.ticket.PredictedTokens
		b.sim.send(f, f.ticket.Index)
	})
}

func (b *balancers) firstToken(f *flight) {
	f.ids = nil
	if !b.sim.run.Silent {
		f.ticket.FirstToken()
	}
}

func (b *balancers) done(f *flight) {
	f.ticket.Usage(f.PromptTokens, f.CachedTokens)
	f.ticket.Output(f.OutputTokens)
	f.ticket.Release()
}

func (b *balancers) abandoned(f *flight) { f.ticket.Abandon() }

func (b *balancers) cacheChanged(engine int, event model.Event) {
	if !b.sim.run.KVEvents {
		return
	}
	size := b.sim.trace.BlockTokens
	stored := prefix.Stored{BlockSize: size}
	if event.Kind == model.Stored {
		f := event.Request.Tag.(*flight)
		if len(f.Blocks)*size > f.PromptTokens {
			b.partial[f.Blocks[len(f.Blocks)-1]] = true
		}
		stored.Tokens = f.ids[event.Offset*size:]
		if stored.HasParent = event.Offset > 0; stored.HasParent {
			stored.Parent = f.Blocks[event.Offset-1]
		}
	}
	for _, block := range event.Blocks {
		if !b.partial[block] {
			stored.Hashes = append(stored.Hashes, block)
		}
	}
	for _, endpoints := range b.endpoints {
		if index := endpoints[engine].Tokens(); event.Kind == model.Removed {
			index.Remove(stored.Hashes, prefix.TierGPU)
		} else {
			stored.Tokens = stored.Tokens[:len(stored.Hashes)*size]
			_ = index.Store(stored) // as in production, a refused event only makes the index less sure
		}
	}
}
