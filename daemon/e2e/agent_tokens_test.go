package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// agentRoutes makes each API's request for one user message and a tool loop.
var agentRoutes = map[string]func(text string) string{
	"/v1/messages": func(text string) string {
		return fmt.Sprintf(`{"model":"demo","max_tokens":4,"system":[{"type":"text","text":"x-anthropic-billing-header: cch=1;"}],
			"tools":[{"name":"ls","input_schema":{}}],"messages":[{"role":"user","content":%q},
			{"role":"assistant","content":[{"type":"thinking","thinking":"Look."},{"type":"tool_use","id":"c","name":"ls","input":{}}]},
			{"role":"user","content":[{"type":"tool_result","tool_use_id":"c","content":"a.go"}]}]}`, text)
	},
	"/v1/responses": func(text string) string {
		return fmt.Sprintf(`{"model":"demo","max_output_tokens":4,"instructions":"Be brief.","tools":[{"type":"function","name":"ls"}],
			"input":[{"role":"user","content":%q},{"type":"function_call","call_id":"c","name":"ls","arguments":"{}"},
			{"type":"function_call_output","call_id":"c","output":"a.go"}]}`, text)
	},
}

func TestEventsLeadAgentsToCachesThatTheDaemonNeverFilled(t *testing.T) {
	t.Parallel()
	f := startEventFleet(t, 3, engine.Options{}, "")
	for path, request := range agentRoutes {
		for i, s := range f.engines {
			body := request(strings.Repeat(fmt.Sprint(path, i, " "), 150))
			want(t, f.Do(http.MethodPost, s.URL+path, body, "Connection", "close"), http.StatusOK)
			f.awaitExactCredit(body)
			wantFrom(t, f.Post(path, body), s)
			if cached := s.Last().CachedTokens; cached < 500 {
				t.Errorf("%s: only %d tokens were cached", path, cached)
			}
		}
	}
}

func TestAgentsAreRefusedOnlyOnVLLMsOwnCount(t *testing.T) {
	t.Parallel()
	// Each of these characters is a token or more, which no estimate would expect.
	dense := func(tokens int) string { return strings.Repeat("~", tokens) }
	start := func(flavor engine.Flavor) (*engine.Server, *balancer) {
		s := startEngine(t, engine.Options{Flavor: flavor, MaxModelLen: 2000, Unmounted: []string{"/tokenize"}})
		d := daemontest.Start(t, options{
			Endpoints: urls(s), Tokenizers: map[string]string{"demo": writeTokenizer(t, t.TempDir())},
			YAML: unhurried + "rules: [{min_tokens: 1000, max_tokens: 1500, reject: over the limit}]",
		})
		eventually(t, "exact tokens", func() bool { return explain(t, d, hello).Exact })
		return s, d
	}
	vllm, d := start(engine.VLLM)
	for path, request := range agentRoutes {
		want(t, d.Post(path, request(dense(1100))), http.StatusBadRequest, "over the limit")
		want(t, d.Post(path, request(dense(2100))), http.StatusBadRequest, "context_length_exceeded")
		if seen := vllm.Seen(path); len(seen) != 0 {
			t.Errorf("%d refused requests reached the engine", len(seen))
		}
		want(t, d.Post(path, request(dense(500))), http.StatusOK)
	}
	_, d = start(engine.SGLang)
	for path, request := range agentRoutes {
		want(t, d.Post(path, request(dense(1100))), http.StatusOK)
		want(t, d.Post(path, request(dense(2100))), http.StatusOK)
	}
}

func TestEstimatesUseEveryReplicaAndSurviveAWrongGuess(t *testing.T) {
	t.Parallel()
	// The engines take a prompt of tildes for a token a byte, and any other for a token in four.
	tokenize := func(body []byte, _ bool) ([]uint32, error) {
		if strings.Contains(string(body), "~") {
			return make([]uint32, len(body)), nil
		}
		return make([]uint32, len(body)/4), nil
	}
	short := startEngines(t, 3, engine.Options{MaxModelLen: 65536, Tokenize: tokenize})
	long := startEngine(t, engine.Options{MaxModelLen: 131072, Tokenize: tokenize})
	d := front(t, "", append(urls(short...), long.URL)...)
	request := func(i int, filler string) string {
		return agentRoutes["/v1/messages"](fmt.Sprint(i, strings.Repeat(filler, 70<<10)))
	}
	// The replicas' ports decide which one a conversation starts on, so this goes on until each has had its turn.
	used := map[string]bool{}
	for i := 0; len(used) < 4 && i < 200; i++ {
		a := d.Post("/v1/messages", request(i, "a"))
		wantStatus(t, a, http.StatusOK)
		used[a.Endpoint()] = true
	}
	const climbs = 12
	for i := 0; d.Metric("warmpath_retries_total", `reason="context"`) < climbs && i < 200; i++ {
		wantFrom(t, d.Post("/v1/messages", with(request(i, "~"), fmt.Sprint(`"stream":`, i%2 == 0))), long)
	}
	if retries := d.Metric("warmpath_retries_total", `reason="context"`); len(used) != 4 || retries != climbs {
		t.Errorf("%d replicas were used, and %v requests went on to the long one", len(used), retries)
	}
	for _, s := range short {
		wantBlameless(t, d, s.URL)
	}
}
