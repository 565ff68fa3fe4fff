package tokenpool

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const (
	// blockBytes of sourceCode make about the 64 tokens of a trace's block.
	blockBytes = 216
	// startGap separates the starts of conversations, which the traces don't give.
	startGap = 15 * time.Second
)

type tracedRequest struct {
	Seconds float64 `json:"t"`
	Tokens  int     `json:"in"`
	Blocks  []int   `json:"hash_ids"`

	at       time.Duration
	followUp bool
	// text gives each block's place in sourceCode, and opens marks those that begin a message.
	text  map[int]int
	opens map[int]bool
}

func (r *tracedRequest) body() []byte {
	var messages []string
	var message []byte
	for i, block := range r.Blocks {
		if i > 0 && r.opens[block] {
			messages, message = append(messages, string(message)), nil
		}
		message = append(message, sourceCode()[r.text[block]:][:blockBytes]...)
	}
	return chat(append(messages, string(message))...)
}

// readTraces gives every block of every conversation a text of its own.
func readTraces(b *testing.B, paths []string) (requests []*tracedRequest) {
	used := 0
	for n, path := range paths {
		var trace struct{ Requests []*tracedRequest }
		check(b, json.Unmarshal(must(os.ReadFile(path)), &trace))
		text, opens := map[int]int{}, map[int]bool{}
		for turn, r := range trace.Requests {
			r.at = time.Duration(n)*startGap + time.Duration(r.Seconds*float64(time.Second))
			r.followUp, r.text, r.opens = turn > 0, text, opens
			first := true
			for _, block := range r.Blocks {
				if _, ok := text[block]; !ok {
					text[block], opens[block], first = used, first, false
					used += blockBytes
				}
			}
		}
		requests = append(requests, trace.Requests...)
	}
	if used > len(sourceCode()) {
		b.Fatalf("the traces need %d bytes of text", used)
	}
	slices.SortStableFunc(requests, func(x, y *tracedRequest) int { return cmp.Compare(x.at, y.at) })
	return requests
}

// BenchmarkAgentReplay plays the agent traces at their own pace against one tokenizer CPU with
// the default budgets. To take seconds instead of hours, it skips the time when the pool is idle.
func BenchmarkAgentReplay(b *testing.B) {
	corpus := os.Getenv("WARMPATH_CORPUS")
	if corpus == "" {
		b.Skip("WARMPATH_CORPUS is not set")
	}
	requests := readTraces(b, must(filepath.Glob(filepath.Join(corpus, "traces", "agent", "*.json"))))
	config := one(llamaFolder(b))
	config.Budget = DefaultBudget
	for b.Loop() {
		pool := start(b, Options{CPUs: []int{runtime.NumCPU() - 1}, Nice: defaultNice}, config)
		var followUps, exact, tokens, tracedTokens, waiting atomic.Int64
		var all sync.WaitGroup
		origin := time.Now()
		for _, r := range requests {
			body := r.body()
			for time.Since(origin) < r.at {
				if waiting.Load() == 0 && pool.queue.size() == 0 {
					origin = time.Now().Add(-r.at)
					break
				}
				time.Sleep(time.Millisecond)
			}
			waiting.Add(1)
			all.Go(func() {
				defer waiting.Add(-1)
				result := tokenize(b, pool, Request{Body: body})
				if r.followUp {
					followUps.Add(1)
				}
				if r.followUp && result.Exact {
					exact.Add(1)
					tokens.Add(int64(result.Count))
					tracedTokens.Add(int64(r.Tokens))
				}
			})
		}
		all.Wait()
		b.ReportMetric(100*float64(exact.Load())/float64(followUps.Load()), "%-follow-ups-exact")
		b.ReportMetric(float64(followUps.Load()), "follow-ups")
		b.ReportMetric(float64(tokens.Load())/float64(tracedTokens.Load()), "tokens/traced")
	}
	b.ReportMetric(0, "ns/op")
}
