package replay

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"warmpath/scheduler/prefix"
)

const (
	syntheticBlockTokens = 128
	syntheticLength      = 20 * time.Minute
)

// A workload describes sessions that arrive at random. Each starts from one of some shared prefixes,
// and grows by a message and an answer at each turn. Sizes are medians of log-normal distributions.
type workload struct {
	sessionsPerSecond float64
	prefixes          int     // chosen with Zipf's law, so the first is hot
	prefixTokens      float64 // zero for none
	firstTokens       float64
	turnTokens        float64
	outputTokens      float64
	meanTurns         float64
	thinkSeconds      float64
}

// At pace 1 each keeps the reference fleet about half busy, if routed well.
var workloads = map[string]workload{
	"chat":      {sessionsPerSecond: 3.5, prefixes: 3, prefixTokens: 2000, firstTokens: 1500, turnTokens: 600, outputTokens: 200, meanTurns: 6, thinkSeconds: 20},
	"documents": {sessionsPerSecond: 6, prefixes: 1000, prefixTokens: 16000, firstTokens: 200, outputTokens: 150, meanTurns: 1},
	"hot":       {sessionsPerSecond: 14, prefixes: 1, prefixTokens: 30000, firstTokens: 1500, outputTokens: 50, meanTurns: 1},
	"unique":    {sessionsPerSecond: 7, firstTokens: 4000, outputTokens: 200, meanTurns: 1},
}

// SyntheticNames lists the synthetic traces.
func SyntheticNames() []string { return slices.Sorted(maps.Keys(workloads)) }

// Synthetic generates a trace, the same one every time. These check that the scheduler's defaults hold
// on traffic unlike the recorded traces.
func Synthetic(name string) (*Trace, error) {
	w, ok := workloads[name]
	if !ok {
		return nil, fmt.Errorf("unknown synthetic trace %q: use %s", name, strings.Join(SyntheticNames(), ", "))
	}
	random := rand.New(rand.NewPCG(1, 2))
	size := func(median float64) int { return int(median * math.Exp(0.8*min(random.NormFloat64(), 2.5))) }
	extend := func(blocks []uint64, tokens int) []uint64 {
		blocks = slices.Clone(blocks)
		for len(blocks) < tokens/syntheticBlockTokens {
			blocks = append(blocks, prefix.Mix(random.Uint64(), 0))
		}
		return blocks
	}
	prefixes := make([][]uint64, max(w.prefixes, 1))
	for i := range prefixes {
		prefixes[i] = extend(nil, int(w.prefixTokens*(0.5+random.Float64())))
	}

	t := &Trace{Name: name, BlockTokens: syntheticBlockTokens}
	for start := 0.0; start < syntheticLength.Seconds(); start += random.ExpFloat64() / w.sessionsPerSecond {
		blocks := prefixes[int(math.Pow(float64(len(prefixes)+1), random.Float64()))-1]
		tokens := len(blocks)*syntheticBlockTokens + 1 + size(w.firstTokens)
		for at := start; at < syntheticLength.Seconds(); {
			output := 1 + size(w.outputTokens)
			blocks = extend(blocks, tokens)
			t.Requests = append(t.Requests, Request{At: time.Duration(at * 1e9), PromptTokens: tokens, OutputTokens: output, Blocks: blocks})
			if random.Float64() < 1/w.meanTurns {
				break
			}
			tokens += output + size(w.turnTokens)
			at += w.thinkSeconds * (0.5 + random.ExpFloat64())
		}
	}
	t.sort()
	return t, nil
}
