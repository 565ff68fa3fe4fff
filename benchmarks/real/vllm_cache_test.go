//go:build real

package real

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	simulated "warmpath/benchmarks/engine/model"
	"warmpath/benchmarks/replay"
	"warmpath/daemon/daemontest"
	"warmpath/scheduler/prefix"
)

const completionsPath = "/v1/completions"

// idsBody is a completion whose prompt has perBlock token ids for each of blocks.
func idsBody(blocks []uint64, perBlock, outputTokens int, stream bool) []byte {
	var ids []uint64
	for _, hash := range blocks {
		for i := range perBlock {
			ids = append(ids, 1000+prefix.Mix(hash, uint64(i))%40_000)
		}
	}
	request := map[string]any{"model": model, "prompt": append(ids, 1000), "max_tokens": outputTokens, "ignore_eos": true}
	if stream {
		request["stream"], request["stream_options"] = true, map[string]bool{"include_usage": true}
	}
	body, _ := json.Marshal(request)
	return body
}

// TestVLLMPinsRunningRequests gives vLLM and the engine model the same requests, of which the first outlasts
// a whole turnover of the cache. Both must keep its prompt, and age it from its end.
func TestVLLMPinsRunningRequests(t *testing.T) {
	t.Parallel()
	vllm := launchVLLM(t)
	wait(t, vllm)
	// vLLM keeps one block for itself.
	ours := simulated.New(simulated.Config{BlockTokens: vllmBlockTokens, CacheTokens: (vllmBlocks - 1) * vllmBlockTokens, Chunked: true})
	var now time.Duration
	submit := func(name uint64, blocks, outputTokens int) *simulated.Request {
		r := &simulated.Request{PromptTokens: blocks*vllmBlockTokens + 1, OutputTokens: outputTokens}
		for i := range blocks {
			r.Blocks = append(r.Blocks, prefix.Mix(name, uint64(i)))
		}
		ours.Submit(now, r)
		now += time.Second
		ours.Advance(now)
		return r
	}
	cachedBlocks := func(name uint64, blocks int) (real, model int) {
		r := submit(name, blocks, 1)
		var reply struct {
			Usage struct {
				Details struct {
					Cached int `json:"cached_tokens"`
				} `json:"prompt_tokens_details"`
			}
		}
		ok(t, call(vllm.URL+completionsPath, string(idsBody(r.Blocks, vllmBlockTokens, 1, false)))).Decode(&reply)
		return reply.Usage.Details.Cached / vllmBlockTokens, r.CachedTokens / vllmBlockTokens
	}

	const outputTokens = 20 * vllmBlockTokens
	long := submit(1, 40, outputTokens)
	response, err := http.Post(vllm.URL+completionsPath, "application/json", strings.NewReader(string(idsBody(long.Blocks, vllmBlockTokens, outputTokens, true))))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if _, err := response.Body.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	for name := range uint64(4) {
		cachedBlocks(10+name, 100)
	}
	if metric(t, "vllm:num_requests_running", vllm) == 0 || ours.Load().Running != 1 {
		t.Fatal("the long answer ended before the others")
	}
	if _, err := io.Copy(io.Discard, response.Body); err != nil {
		t.Fatal(err)
	}
	now += time.Hour
	cachedBlocks(20, 75)
	cachedBlocks(21, 75)

	if real, model := cachedBlocks(1, 40); real != 40 || model != 40 {
		t.Errorf("of the long request's 40 blocks, vLLM kept %d and the model %d", real, model)
	}
	// The model gives no room to a block that is partly filled, of which each request since has had one.
	real, model := cachedBlocks(13, 100)
	t.Logf("of 100 blocks that came later but ended sooner, vLLM kept the first %d and the model %d", real, model)
	if real > model || real < model-5 || model > 50 {
		t.Error("they should lose the same tail")
	}
}

// TestVLLMAgentsBeyondTheCache plays agents at 1.2 times the cache of four real schedulers, with and without
// working-set admission. Prompts, answers, caches and time are all 32 times smaller than the reference fleet's.
func TestVLLMAgentsBeyondTheCache(t *testing.T) {
	const scale, cacheTokens, contextTokens = 32, 1 << 20, 8192
	corpus := os.Getenv("WARMPATH_CORPUS")
	if corpus == "" {
		t.Skip("set WARMPATH_CORPUS to the folder that holds traces/")
	}
	trace, err := replay.Load(filepath.Join(corpus, "traces", "agent-sessions.jsonl"))
	if err != nil {
		t.Fatal(err)
	}
	var engines []*server
	for range 4 {
		engines = append(engines, launchEcho(t, []string{"ECHO_STEP_SECONDS=0.025", "ECHO_TOKEN_SECONDS=0.0001"}, installed(t, "WARMPATH_MODEL"),
			"--block-size=16", fmt.Sprint("--num-gpu-blocks-override=", cacheTokens/scale/16), "--max-num-batched-tokens=2048"))
	}
	urls := wait(t, engines...)
	shape := replay.Run{Fleet: replay.Fleet{Engines: len(engines), CacheTokens: cacheTokens}, ClosedLoop: 1.2, Duration: 80 * time.Minute}
	perBlock := trace.BlockTokens / scale
	body := func(r *replay.Request, outputTokens int) (string, []byte) {
		return completionsPath, idsBody(r.Blocks, perBlock, min(outputTokens, contextTokens-len(r.Blocks)*perBlock-1), true)
	}
	play := func(maxCacheWait time.Duration) replay.Result {
		for _, url := range urls {
			ok(t, call(url+"/reset_prefix_cache", "{}"))
		}
		d := balance(t, daemontest.Options{Endpoints: urls, YAML: fmt.Sprintf("scheduler: {max_cache_wait: %v}", maxCacheWait/scale)})
		defer d.Stop()
		result, err := replay.ClosedOverSockets(t.Context(), trace, shape, replay.SocketRun{URL: d.URL, Speedup: scale, Body: body})
		if err != nil || result.Failed > 0 {
			t.Fatalf("%v; %d turns failed: %s", err, result.Failed, result.FirstError)
		}
		virtual := shape
		if maxCacheWait == 0 {
			virtual.MaxCacheWait = -1
		}
		for name, r := range map[string]replay.Result{"vLLM": result, "the model": replay.Virtual(trace, virtual)} {
			t.Logf("max_cache_wait %v on %s: %.2f turns a second, %.1f%% cached, median TTFT %.1f s, p90 %.1f s",
				maxCacheWait, name, r.TurnsPerSecond, 100*r.HitRate, r.TTFTP50, r.TTFTP90)
		}
		daemontest.Eventually(t, "idle engines", func() bool { return metric(t, "vllm:num_requests_running", engines...) == 0 })
		return result
	}
	if without, with := play(0), play(5*time.Minute); with.HitRate < without.HitRate+0.15 {
		t.Error("admission should keep at least 15 points more of the prompts cached")
	}
}
