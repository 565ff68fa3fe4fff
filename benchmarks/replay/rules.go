package replay

import (
	"fmt"
	"slices"
	"sort"

	"warmpath/benchmarks/engine/model"
)

// A Rule is a way to choose an engine.
type Rule string

// The first three rules are warmpath's own policies, played by its scheduler. The others are published
// rules, rebuilt here from their descriptions and given perfect knowledge of the engines' caches.
const (
	Warmpath   Rule = "warmpath"
	RoundRobin Rule = "round-robin"
	LeastLoad  Rule = "least-load"
	// Threshold is cache_aware in vllm-router and SMG: the best prefix if it matches over 30%, and
	// otherwise, or when the fleet is out of balance, the engine with the fewest requests.
	Threshold Rule = "threshold"
	// LMetric takes the least (queued + uncached tokens) × (batch + 1).
	LMetric Rule = "lmetric"
	// Dynamo takes the least sum of the tokens that the engine would have to prefill and the tokens
	// of the prompts that it would be serving, which is that router's default weighting.
	Dynamo Rule = "dynamo"
	// LLMD is llm-d's rule: it stays with the engines that hold 80% of the prompt until their queued
	// prefill passes 14 s, and otherwise takes the fewest uncached tokens in flight.
	LLMD Rule = "llm-d"
)

// Rules lists every rule.
func Rules() []Rule { return []Rule{Warmpath, LMetric, Dynamo, LLMD, Threshold, LeastLoad, RoundRobin} }

// ParseRule reads a rule by its name.
func ParseRule(name string) (Rule, error) {
	if !slices.Contains(Rules(), Rule(name)) {
		return "", fmt.Errorf("unknown rule %q: use one of %v", name, Rules())
	}
	return Rule(name), nil
}

func newRouter(sim *simulation) router {
	if rule := sim.run.Rule; rule == Threshold || rule == LMetric || rule == Dynamo || rule == LLMD {
		b := &baseline{sim: sim}
		for _, e := range sim.engines {
			b.engines = append(b.engines, baselineEngine{prefillRate: e.Config().PrefillRate})
		}
		return b
	}
	return newBalancers(sim)
}

type baselineEngine struct {
	prefillRate  float64
	requests     int
	queuedTokens int // uncached, of requests without a first token
	// How many open requests use each block, so that a shared prefix counts once.
	activeBlocks map[uint64]int
	// The same for requests without a first token, whose blocks are as good as cached.
	comingBlocks map[uint64]int

	cachedTokens int // of the request being routed
}

type baseline struct {
	sim     *simulation
	engines []baselineEngine
	turn    int
}

func (b *baseline) route(f *flight) {
	blockTokens := b.sim.trace.BlockTokens
	for i := range b.engines {
		e := &b.engines[i]
		blocks := sort.Search(len(f.Blocks), func(n int) bool {
			return b.sim.engines[i].Match(f.Blocks[n:n+1]) == 0 && e.comingBlocks[f.Blocks[n]] == 0
		})
		e.cachedTokens = min(blocks*blockTokens, f.PromptTokens)
	}
	var chosen int
	switch b.sim.run.Rule {
	case LMetric:
		chosen = b.least(func(e *baselineEngine) int {
			return (e.queuedTokens + f.PromptTokens - e.cachedTokens) * (e.requests + 1)
		})
	case Dynamo:
		chosen = b.least(func(e *baselineEngine) int {
			active := sort.Search(len(f.Blocks), func(n int) bool { return e.activeBlocks[f.Blocks[n]] == 0 })
			return e.queuedTokens + f.PromptTokens - e.cachedTokens + (len(e.activeBlocks)+len(f.Blocks)-active)*blockTokens
		})
	case LLMD:
		chosen = b.llmd(f)
	default:
		chosen = b.threshold(f)
	}

	e := &b.engines[chosen]
	f.predicted = e.cachedTokens
	e.requests++
	e.queuedTokens += f.PromptTokens - f.predicted
	e.comingBlocks = count(e.comingBlocks, f.Blocks, 1)
	b.countActive(e, f, 1)
	b.turn++
	b.sim.send(f, chosen)
}

func (b *baseline) threshold(f *flight) int {
	idlest := b.least(func(e *baselineEngine) int { return e.requests })
	busiest := b.least(func(e *baselineEngine) int { return -e.requests })
	warmest := b.least(func(e *baselineEngine) int { return e.requests - e.cachedTokens<<20 })
	low, high := b.engines[idlest].requests, b.engines[busiest].requests
	if high-low > 64 && 2*high > 3*low || 10*b.engines[warmest].cachedTokens <= 3*f.PromptTokens {
		return idlest
	}
	return warmest
}

func (b *baseline) llmd(f *flight) int {
	const notSticky = 1 << 40
	return b.least(func(e *baselineEngine) int {
		if 5*e.cachedTokens >= 4*f.PromptTokens && float64(e.queuedTokens) <= 14*e.prefillRate {
			return e.queuedTokens
		}
		return notSticky + e.queuedTokens + f.PromptTokens - e.cachedTokens
	})
}

// least returns the engine with the lowest score. Ties rotate.
func (b *baseline) least(score func(*baselineEngine) int) int {
	best, lowest := -1, 0
	for n := range b.engines {
		i := (b.turn + n) % len(b.engines)
		if s := score(&b.engines[i]); best < 0 || s < lowest {
			best, lowest = i, s
		}
	}
	return best
}

func (b *baseline) firstToken(f *flight) {
	e := &b.engines[f.engine]
	e.queuedTokens -= f.PromptTokens - f.predicted
	count(e.comingBlocks, f.Blocks, -1)
}

func (b *baseline) done(f *flight) {
	b.engines[f.engine].requests--
	b.countActive(&b.engines[f.engine], f, -1)
}

func (b *baseline) abandoned(f *flight) {
	b.firstToken(f)
	b.done(f)
}

func (b *baseline) cacheChanged(int, model.Event) {}

func (b *baseline) countActive(e *baselineEngine, f *flight, by int) {
	if b.sim.run.Rule == Dynamo {
		e.activeBlocks = count(e.activeBlocks, f.Blocks, by)
	}
}

func count(users map[uint64]int, blocks []uint64, by int) map[uint64]int {
	if users == nil {
		users = map[uint64]int{}
	}
	for _, block := range blocks {
		if n := users[block] + by; n == 0 {
			delete(users, block)
		} else {
			users[block] = n
		}
	}
	return users
}
