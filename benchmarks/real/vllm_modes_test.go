//go:build real

package real

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// forked spares an engine's processes from each importing everything again.
const forked = "VLLM_WORKER_MULTIPROC_METHOD=fork"

// TestVLLMHybridRanks runs one deployment of four ranks as two nodes, each with its own API server.
func TestVLLMHybridRanks(t *testing.T) {
	t.Parallel()
	meeting := fmt.Sprint("--data-parallel-rpc-port=", freePort(t))
	sockets := []events{tcpEvents(t), tcpEvents(t)}
	var nodes []*server
	for i := range sockets {
		nodes = append(nodes, launchEcho(t, []string{forked}, installed(t, "WARMPATH_MODEL"), "--chat-template", here(t, "testdata/tools.jinja"),
			"--data-parallel-hybrid-lb", "--data-parallel-size=4", "--data-parallel-size-local=2",
			fmt.Sprint("--data-parallel-start-rank=", 2*i), "--data-parallel-address=127.0.0.1", meeting, "--api-server-count=1", sockets[i].flag()))
	}
	wait(t, nodes...)
	d := balance(t, daemontest.Options{YAML: tokenizerYAML(t) +
		fmt.Sprintf("endpoints: [%s, %s]", sockets[0].endpoint(nodes[0].URL), sockets[1].endpoint(nodes[1].URL))})
	daemontest.Eventually(t, "four ranks", func() bool { return len(d.Status().Endpoints) == 4 })
	checkDiscovery(t, d, "vllm", vllmBlocks*vllmBlockTokens)
	for rank := range 4 {
		checkRank(t, d, nodes[rank/2], rank, rank%2)
	}
	checkCancellation(t, d, "vllm:num_requests_running", nodes)
}

// TestVLLMSplit runs vLLM's NIXL connector with a scripted transfer: see python/echo_worker.py.
func TestVLLMSplit(t *testing.T) {
	t.Parallel()
	transfers := t.TempDir()
	launchRole := func(role string) *server {
		env := []string{forked, "ECHO_TRANSFERS=" + transfers, "VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1", fmt.Sprint("VLLM_NIXL_SIDE_CHANNEL_PORT=", freePort(t))}
		return launchEcho(t, env, installed(t, "WARMPATH_MODEL"), fmt.Sprintf(`--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":%q}`, role))
	}
	prefill, decode := launchRole("kv_producer"), launchRole("kv_consumer")
	wait(t, prefill, decode)
	d := balance(t, daemontest.Options{YAML: fmt.Sprintf("endpoints: [{url: %s, role: prefill}, {url: %s, role: decode}]", prefill.URL, decode.URL)})
	const completions = "/v1/completions"
	asks := func(word string) string { return prose(700) + "«" + word + "»" }
	type request struct {
		name, path, body string
		// split says whether the prefill engine takes part.
		split bool
		// want is the answer's words, in order.
		want []string
	}
	requests := []request{
		{"a list of one prompt", completions, fmt.Sprintf(`{"model":"smol","prompt":[%q]}`, asks("apple")), true, []string{"apple"}},
		{"a batch", completions, fmt.Sprintf(`{"model":"smol","prompt":[%q,%q]}`, asks("apple"), asks("river")), false, []string{"apple", "river"}},
		{"two completions", completions, generation(completions, model, asks("apple"), `,"n":2`), false, []string{"apple", "apple"}},
		{"two chat answers", daemontest.ChatPath, generation(daemontest.ChatPath, model, asks("apple"), `,"n":2`), false, []string{"apple", "apple"}},
	}
	for _, path := range []string{daemontest.ChatPath, completions, "/v1/messages", "/v1/responses"} {
		requests = append(requests,
			request{path, path, generation(path, model, asks("apple"), ""), true, []string{"apple"}},
			request{path + " streamed", path, generation(path, model, asks("apple"), `,"stream":true`), true, []string{"apple"}})
	}
	for _, r := range requests {
		t.Run(r.name, func(t *testing.T) {
			prefilled, pulled := metric(t, "vllm:prompt_tokens_total", prefill), metric(t, "vllm:external_prefix_cache_hits_total", decode)
			answer := ok(t, d.Post(r.path, r.body))
			got := slices.DeleteFunc(strings.Split(answer.Body, `"`), func(word string) bool { return word != "apple" && word != "river" })
			if r.path == "/v1/responses" {
				// Its closing events repeat the text.
				got = slices.Compact(got)
			}
			if !slices.Equal(got, r.want) || answer.Endpoint() != decode.URL {
				t.Errorf("%s answered %v, want %v: %.600s", answer.Endpoint(), got, r.want, answer.Body)
			}
			prefilled = metric(t, "vllm:prompt_tokens_total", prefill) - prefilled
			pulled = metric(t, "vllm:external_prefix_cache_hits_total", decode) - pulled
			if prefilled != pulled || (pulled > 0) != r.split {
				t.Errorf("%d tokens were prefilled and %d pulled, want split=%t", prefilled, pulled, r.split)
			}
		})
	}
	if left, err := os.ReadDir(transfers); err != nil || len(left) > 0 {
		t.Errorf("prefilled and never pulled: %v (%v)", left, err)
	}
}

// checkSleep puts one of two engines to sleep. It still passes its health check, and would hold a request until it woke.
func checkSleep(t *testing.T, sleeper, other *server) {
	d := balance(t, daemontest.Options{Endpoints: []string{sleeper.URL, other.URL}, YAML: "policy: round-robin"})
	served := func() []string {
		var by []string
		for range 4 {
			by = append(by, ok(t, d.Post(daemontest.ChatPath, freshPrompt(model))).Endpoint())
		}
		return by
	}
	for level := range 3 {
		t.Run(fmt.Sprint("level ", level), func(t *testing.T) {
			ok(t, call(fmt.Sprint(sleeper.URL, "/sleep?level=", level), "{}"))
			defer call(sleeper.URL+"/wake_up", "{}")
			if health := call(sleeper.URL+"/health", ""); health.Status != http.StatusOK {
				t.Fatalf("a sleeping engine's health is %d", health.Status)
			}
			d.WaitState(sleeper.URL, api.StateUnhealthy)
			if by := served(); slices.Contains(by, sleeper.URL) {
				t.Errorf("served by %v", by)
			}
			ok(t, call(sleeper.URL+"/wake_up", "{}"))
			daemontest.Eventually(t, "the engine to serve again", func() bool { return slices.Contains(served(), sleeper.URL) })
		})
	}
}
