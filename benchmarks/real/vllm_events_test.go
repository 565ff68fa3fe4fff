//go:build real

package real

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"warmpath/benchmarks/load"
	"warmpath/daemon/daemontest"
	"warmpath/l7/router"
)

// events is a pair of sockets for KV events. vLLM binds its publisher only to every interface, or
// to a path. Given a loopback address, it connects there.
type events struct{ live, replay string }

func (e events) flag() string {
	return fmt.Sprintf(`--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":%q,"replay_endpoint":%q}`, e.live, e.replay)
}

func (e events) endpoint(url string) string {
	direction := "bind"
	if strings.HasPrefix(e.live, "ipc:") {
		direction = "connect"
	}
	return fmt.Sprintf("{url: %s, kv_events: {%s: %q, replay: %q}}", url, direction, e.live, e.replay)
}

func tcpEvents(t *testing.T) events {
	return events{fmt.Sprintf("tcp://127.0.0.1:%d", freePort(t)), fmt.Sprintf("tcp://127.0.0.1:%d", freePort(t))}
}

func ipcEvents(t *testing.T) events {
	dir := t.TempDir()
	return events{"ipc://" + dir + "/live", "ipc://" + dir + "/replay"}
}

// freshPrompt returns a request of several blocks that no cache holds.
func freshPrompt(model string) string {
	return daemontest.Chat{Model: model, Turns: []string{prose(2000)}, MaxTokens: 1}.JSON()
}

// cachedTokens sends a request, and returns the engine's own count.
func cachedTokens(t *testing.T, url, body string) int {
	t.Helper()
	sample := load.Send(t.Context(), load.NewClient(), url+daemontest.ChatPath, []byte(body))
	if sample.Err != nil || !sample.CachedKnown {
		t.Fatalf("%+v", sample)
	}
	return sample.CachedTokens
}

// warm sends a request past warmpath, which can then know of it only from events. It returns how
// much of a repeat the engine finds cached.
func warm(t *testing.T, vllm *server, body string) int {
	t.Helper()
	cachedTokens(t, vllm.URL, body)
	cached := cachedTokens(t, vllm.URL, body)
	if cached == 0 {
		t.Fatal("the engine cached nothing")
	}
	return cached
}

// expect waits until warmpath credits an endpoint with exactly so many tokens of a request.
func expect(t *testing.T, d *daemontest.Daemon, endpoint, body string, tokens int) {
	t.Helper()
	expectAt(t, d, endpoint, daemontest.ChatPath, body, tokens)
}

func expectAt(t *testing.T, d *daemontest.Daemon, endpoint, path, body string, tokens int) {
	t.Helper()
	var answer daemontest.Answer
	reached := false
	defer func() {
		if !reached {
			t.Logf("the last explanation: %s\nevents: %s", answer.Body, d.Endpoint(endpoint).KVEvents)
		}
	}()
	daemontest.Eventually(t, fmt.Sprintf("%s to be credited with %d tokens", endpoint, tokens), func() bool {
		var explanation router.Explanation
		answer = d.Do(http.MethodPost, d.AdminURL+"/api/explain?path="+path, body)
		answer.Decode(&explanation)
		for _, c := range explanation.Candidates {
			// vLLM computes the last token afresh, so a prompt of whole blocks gets one block less than it holds.
			whole := c.MatchedTokens >= explanation.PromptTokens-1 && explanation.PromptTokens == tokens+vllmBlockTokens
			reached = reached || explanation.Exact && c.Endpoint == endpoint && (c.MatchedTokens == tokens || whole)
		}
		return reached
	})
}

// checkEvents compares warmpath's picture of one engine's cache with the engine's own counts.
func checkEvents(t *testing.T, vllm, other *server, sockets events) {
	early := freshPrompt(model)
	earlyTokens := warm(t, vllm, early)
	d := balance(t, daemontest.Options{YAML: tokenizerYAML(t) + fmt.Sprintf("endpoints: [%s, %s]", sockets.endpoint(vllm.URL), other.URL)})

	t.Run("replay brings what was cached before warmpath started", func(t *testing.T) {
		expect(t, d, vllm.URL, early, earlyTokens)
	})
	t.Run("live events steer requests", func(t *testing.T) {
		for range 8 {
			body := freshPrompt(model)
			tokens := warm(t, vllm, body)
			expect(t, d, vllm.URL, body, tokens)
			if got := cachedTokens(t, d.URL, body); got != tokens {
				t.Errorf("through warmpath %d tokens were cached, want %d", got, tokens)
			}
		}
	})
	t.Run("salts and adapters have caches of their own", func(t *testing.T) {
		plain := freshPrompt(model)
		variants := []string{withField(plain, "cache_salt", "a"), withField(plain, "model", adapter), withField(plain, "cache_salt", "b"),
			withField(withField(plain, "model", adapter), "cache_salt", "a"), plain}
		for _, body := range variants {
			expect(t, d, vllm.URL, body, 0)
			if cached := cachedTokens(t, vllm.URL, body); cached != 0 {
				t.Fatalf("the engine shared %d tokens between variants", cached)
			}
			expect(t, d, vllm.URL, body, warm(t, vllm, body))
		}
	})
	t.Run("evictions are forgotten", func(t *testing.T) {
		body := freshPrompt(model)
		expect(t, d, vllm.URL, body, warm(t, vllm, body))
		for range 2 * vllmBlocks * vllmBlockTokens / 4000 {
			cachedTokens(t, vllm.URL, daemontest.Chat{Model: model, Turns: []string{prose(20_000)}, MaxTokens: 1}.JSON())
		}
		expect(t, d, vllm.URL, body, 0)
		if cached := cachedTokens(t, vllm.URL, body); cached != 0 {
			t.Errorf("the engine still had %d tokens", cached)
		}
	})
	t.Run("a reset is forgotten", func(t *testing.T) {
		body := freshPrompt(model)
		expect(t, d, vllm.URL, body, warm(t, vllm, body))
		ok(t, call(vllm.URL+"/reset_prefix_cache", "{}"))
		// The event waits for the scheduler's next step.
		cachedTokens(t, vllm.URL, freshPrompt(model))
		expect(t, d, vllm.URL, body, 0)
	})
	t.Run("a restart is forgotten, and the new process followed", func(t *testing.T) {
		body := freshPrompt(model)
		expect(t, d, vllm.URL, body, warm(t, vllm, body))
		vllm.stop()
		vllm.start()
		wait(t, vllm)
		daemontest.Eventually(t, "the restart to be seen", func() bool { return d.Endpoint(vllm.URL).Restarts > 0 })
		expect(t, d, vllm.URL, body, 0)
		expect(t, d, vllm.URL, body, warm(t, vllm, body))
	})
}
