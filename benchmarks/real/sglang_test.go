//go:build real

package real

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
	"warmpath/l7/router"
)

const (
	sglangCacheTokens = 16384
	// Each rank runs sglangRunning requests, queues one more, and refuses the rest.
	sglangRunning = 2
)

// launchSGLang starts the released SGLang with a scripted model: see python/echo_sglang.py.
func launchSGLang(t *testing.T, args ...string) *server {
	env := []string{"PYTHONPATH=" + installed(t, "WARMPATH_SGLANG"), "HOME=" + t.TempDir(), "SGLANG_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo",
		"SGLANG_USE_CPU_ENGINE=1", "SGLANG_CPU_OMP_THREADS_BIND=0|0", "TORCHDYNAMO_DISABLE=1"}
	return launch(t, env, installed(t, "WARMPATH_VLLM")+"/bin/python", append([]string{here(t, "python/echo_sglang.py"),
		"--model-path", installed(t, "WARMPATH_MODEL"), "--served-model-name", model, "--chat-template", here(t, "testdata/tools.jinja"),
		"--device=cpu", "--attention-backend=torch_native", `--json-model-override-args={"num_hidden_layers":1}`,
		"--disable-overlap-schedule", "--sleep-on-idle", "--enable-metrics", "--enable-cache-report",
		fmt.Sprint("--max-total-tokens=", sglangCacheTokens)}, args...)...)
}

// launchSGLangRanks starts one with two ranks, a short queue and an adapter.
func launchSGLangRanks(t *testing.T, sockets events) *server {
	weights := t.TempDir()
	for name, content := range map[string]string{
		"adapter_config.json":       `{"peft_type":"LORA","r":1,"lora_alpha":1,"target_modules":["o_proj"]}`,
		"adapter_model.safetensors": "\x02\x00\x00\x00\x00\x00\x00\x00{}",
	} {
		if err := os.WriteFile(filepath.Join(weights, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return launchSGLang(t, "--dp-size=2", fmt.Sprint("--max-running-requests=", sglangRunning), "--max-queued-requests=1",
		sockets.flag(), "--enable-response-store", "--enable-lora", "--lora-backend=torch_native", "--lora-paths", adapter+"="+weights)
}

func TestSGLang(t *testing.T) {
	sockets := tcpEvents(t)
	sglang := launchSGLangRanks(t, sockets)
	wait(t, sglang)
	start := func(t *testing.T, yaml string) *daemontest.Daemon {
		d := balance(t, daemontest.Options{Endpoints: []string{sglang.URL}, YAML: yaml})
		daemontest.Eventually(t, "two ranks", func() bool { return len(d.Status().Endpoints) == 2 })
		d.WaitHealthy()
		return d
	}
	t.Run("discovery", func(t *testing.T) {
		d := start(t, "")
		for _, e := range d.Status().Endpoints {
			daemontest.Eventually(t, "a scrape", func() bool { return d.Endpoint(e.ID).Load != nil })
			e = d.Endpoint(e.ID)
			if e.Engine != "sglang" || !slices.Equal(e.Models, []string{model}) || !slices.Equal(e.Adapters, []string{adapter}) || e.CacheTokens != sglangCacheTokens {
				t.Errorf("discovered %+v", e)
			}
		}
	})
	t.Run("tokens", func(t *testing.T) {
		checkSGLangTokens(t, start(t, folderYAML(t, plainTokenizer(t))+"rules: [{min_tokens: 8000, reject: too long}]"))
	})
	t.Run("limits", func(t *testing.T) {
		// The rule makes warmpath ask the engine for exact counts.
		compareLimits(t, start(t, "rules: [{min_tokens: 1000000, reject: too long}]"), sglang.URL)
	})
	t.Run("events", func(t *testing.T) { checkSGLangEvents(t, sglang, sockets) })
	t.Run("ranks", func(t *testing.T) { checkSGLangRanks(t, start(t, "policy: round-robin"), sglang) })
	t.Run("adapters", func(t *testing.T) { checkSGLangAdapters(t, start(t, "aliases: {tuned: "+adapter+"}")) })
	t.Run("usage", func(t *testing.T) {
		// A session stays on one rank, so that every repeat finds its prompt cached.
		d := start(t, "clients: {session_header: User-Agent}")
		checkUsage(t, d)
		checkSGLangHitRate(t, d, sglang)
	})
	t.Run("stored responses", func(t *testing.T) {
		d := start(t, "")
		var first struct{ ID string }
		ok(t, d.Post("/v1/responses", generation("/v1/responses", model, "«apple»", ""))).Decode(&first)
		next := generation("/v1/responses", model, "Again.", fmt.Sprintf(`,"previous_response_id":%q`, first.ID))
		for _, answer := range []daemontest.Answer{d.Post("/v1/responses", next), call(d.URL+"/v1/responses/"+first.ID, "")} {
			if !strings.Contains(answer.Body, `"apple"`) {
				t.Errorf("%d %.400s", answer.Status, answer.Body)
			}
		}
	})
	t.Run("cancellation", func(t *testing.T) { checkCancellation(t, start(t, ""), "sglang:num_running_reqs", []*server{sglang}) })
	t.Run("simulator", func(t *testing.T) { checkSimulator(t, engine.SGLang, sglang.URL) })
	t.Run("an error after the first token is passed on and counted", func(t *testing.T) {
		for _, path := range sglangPaths {
			d := start(t, "")
			answer := ok(t, d.Post(path, generation(path, model, "FAIL", `,"stream":true`)))
			if strings.Count(answer.Body, "Scripted failure.") != 1 {
				t.Errorf("%s: the stream ends %s", path, tail(answer.Body))
			}
			daemontest.Eventually(t, path+" to be counted", func() bool { return d.Metric("warmpath_stream_errors_total") == 1 })
			if failures, retries := d.Endpoint(answer.Endpoint()).Failures, d.Metric("warmpath_retries_total"); failures != 1 || retries != 0 {
				t.Errorf("%s: %d failures and %.0f retries, want 1 and 0", path, failures, retries)
			}
			d.Stop()
		}
	})
	t.Run("a refusal inside a 200 is retried", func(t *testing.T) {
		fillRank(t, sglang, 0)
		for _, path := range sglangPaths {
			// Of two requests in turn, one meets the full rank.
			d := start(t, "policy: round-robin")
			for range 2 {
				answer := ok(t, d.Post(path, generation(path, model, "«RANK»", `,"stream":true`)))
				if strings.Contains(answer.Body, "queue is full") || answer.Endpoint() != sglang.URL+"#1" {
					t.Errorf("%s: %s answered %s", path, answer.Endpoint(), tail(answer.Body))
				}
			}
			if d.Metric("warmpath_retries_total") == 0 {
				t.Errorf("%s: nothing was retried", path)
			}
			d.Stop()
		}
	})
	t.Run("a restart is seen", func(t *testing.T) {
		d := balance(t, daemontest.Options{Endpoints: []string{sglang.URL}})
		ok(t, d.Post(daemontest.ChatPath, freshPrompt(model)))
		sglang.stop()
		daemontest.Eventually(t, "its absence", func() bool { return d.Status().Endpoints[0].State == api.StateUnhealthy })
		sglang.start()
		wait(t, sglang)
		d.WaitHealthy()
		daemontest.Eventually(t, "the restart to be seen", func() bool { return d.Status().Endpoints[0].Restarts == 1 })
		ok(t, d.Post(daemontest.ChatPath, freshPrompt(model)))
	})
}

var sglangPaths = []string{daemontest.ChatPath, "/v1/completions", "/v1/messages", "/v1/responses", "/generate"}

// generation returns a request for up to 40 tokens in a route's own form. More is further members, each after a comma.
func generation(path, model, text, more string) string {
	form := `"max_tokens":40,"messages":[{"role":"user","content":%q}]`
	switch path {
	case "/v1/completions":
		form = `"max_tokens":40,"prompt":%q`
	case "/v1/responses":
		form = `"max_output_tokens":40,"input":%q`
	case "/generate":
		form = `"sampling_params":{"max_new_tokens":40},"text":%q`
	}
	return fmt.Sprintf(`{"model":%q,`+form+"%s}", model, text, more)
}

// checkSGLangTokens covers the one probe on which SGLang differs from vLLM for this template: it joins a
// message's text parts with a space. Local ids must then be set aside, and the engine's own used.
func checkSGLangTokens(t *testing.T, d *daemontest.Daemon) {
	var agreement api.Agreement
	daemontest.Eventually(t, "the verdict", func() bool {
		agreement = d.Status().Endpoints[0].Tokenizers[model]
		return agreement.Verdict == api.VerdictDiffers || agreement.Verdict == api.VerdictAgrees
	})
	if !strings.Contains(agreement.Detail, `conversation probe is 198 "\n" here and 827 " two"`) {
		t.Errorf("the probes gave %+v", agreement)
	}
	daemontest.Eventually(t, "local ids to be set aside", func() bool {
		var explanation router.Explanation
		d.Do(http.MethodPost, d.AdminURL+"/api/explain", freshPrompt(model)).Decode(&explanation)
		return explanation.Tokenized == "untrusted"
	})
	ok(t, d.Post(daemontest.ChatPath, `{"model":"smol","max_tokens":1,"messages":[{"role":"user","content":"Hello"}]}`))
	if refused := d.Post(daemontest.ChatPath, generation(daemontest.ChatPath, model, strings.Repeat("a ", 8000), "")); !strings.Contains(refused.Body, "too long") {
		t.Errorf("a rule on tokens was not applied: %d %.300s", refused.Status, refused.Body)
	}
	ok(t, d.Post("/tokenize", `{"model":"smol","prompt":"Hello"}`))
	ok(t, d.Post("/detokenize", `{"model":"smol","tokens":[33]}`))
	if remote := d.Metric("warmpath_tokenize_total", `outcome="remote"`); remote != 2 {
		t.Errorf("%.0f of 2 prompts were counted by the engine", remote)
	}
}

// checkSGLangEvents warms each rank past warmpath, with and without the adapter. Only the replayed
// events can then tell warmpath where each prompt is.
func checkSGLangEvents(t *testing.T, sglang *server, sockets events) {
	type warmed struct {
		rank int
		body string
	}
	var prompts []warmed
	for rank := range 2 {
		for _, name := range []string{model, model + ":" + adapter} {
			body := freshPrompt(name)
			ok(t, call(sglang.URL+daemontest.ChatPath, withField(body, "routed_dp_rank", rank)))
			prompts = append(prompts, warmed{rank, body})
		}
		// The events wait for the scheduler's next step.
		ok(t, call(sglang.URL+daemontest.ChatPath, withField(freshPrompt(model), "routed_dp_rank", rank)))
	}
	d := balance(t, daemontest.Options{YAML: "endpoints: [" + sockets.endpoint(sglang.URL) + "]"})
	daemontest.Eventually(t, "both ranks' replays", func() bool {
		ranks := d.Status().Endpoints
		return len(ranks) == 2 && strings.HasPrefix(ranks[0].KVEvents, "complete") && strings.HasPrefix(ranks[1].KVEvents, "complete")
	})
	for _, p := range prompts {
		got := decisionOf(t, d, ok(t, d.Post(daemontest.ChatPath, p.body)))
		// SGLang computes the last token afresh, and warmpath indexes its single tokens in runs.
		const run = 64
		hit := got.CachedTokens != nil && *got.CachedTokens == got.PromptTokens-1
		if got.Endpoint != fmt.Sprint(sglang.URL, "#", p.rank) || !hit || got.PredictedTokens < got.PromptTokens-run {
			t.Errorf("a prompt on rank %d: %+v", p.rank, got)
		}
	}
}

// checkSGLangRanks has each scheduler say which rank it is. Every other request goes past warmpath,
// so that SGLang's own round-robin can't agree with ours by chance.
func checkSGLangRanks(t *testing.T, d *daemontest.Daemon, sglang *server) {
	for _, path := range sglangPaths {
		seen := map[string]bool{}
		for _, more := range []string{"", "", `,"routed_dp_rank":0`, `,"routed_dp_rank":0`} {
			answer := ok(t, d.Post(path, generation(path, model, "«rank RANK»", more)))
			_, rank, _ := strings.Cut(answer.Endpoint(), "#")
			if !strings.Contains(answer.Body, `"rank `+rank+`"`) {
				t.Errorf("%s%s was meant for rank %s: %.400s", path, more, rank, answer.Body)
			}
			seen[rank] = true
			ok(t, call(sglang.URL+"/generate", generation("/generate", model, "«»", "")))
		}
		if len(seen) != 2 {
			t.Errorf("%s went only to %v", path, seen)
		}
	}
}

// checkSGLangAdapters has the scheduler say which adapter it ran.
func checkSGLangAdapters(t *testing.T, d *daemontest.Daemon) {
	for _, path := range sglangPaths {
		for _, name := range []struct{ model, more, want string }{
			{model, "", "none"},
			{adapter, "", adapter},
			{model + ":" + adapter, "", adapter},
			{"tuned", "", adapter},
			{model, `,"lora_path":"` + adapter + `"`, adapter},
		} {
			answer := d.Post(path, generation(path, name.model, "«with ADAPTER»", name.more))
			switch {
			case path == "/v1/messages" && name.more != "":
				// That API has no such member.
			case path == "/v1/responses" && name.want == adapter:
				// SGLang would accept the name there, and answer with the base model.
				if answer.Status < http.StatusBadRequest || answer.Status >= http.StatusInternalServerError {
					t.Errorf("%s, %s%s was not refused: %d %.400s", path, name.model, name.more, answer.Status, answer.Body)
				}
			case !strings.Contains(answer.Body, `"with `+name.want+`"`):
				t.Errorf("%s, %s%s did not run with %s: %d %.400s", path, name.model, name.more, name.want, answer.Status, answer.Body)
			}
		}
	}
	if answer := d.Post(daemontest.ChatPath, generation(daemontest.ChatPath, model+":absent", "«ADAPTER»", "")); !strings.Contains(answer.Body, "never been loaded") {
		t.Errorf("an unknown adapter: %d %.400s", answer.Status, answer.Body)
	}
}

// checkSGLangHitRate follows a hit with the forms of usage that only SGLang has: /generate's, and Messages' silence at zero.
func checkSGLangHitRate(t *testing.T, d *daemontest.Daemon, sglang *server) {
	for _, stream := range []string{"", `,"stream":true`} {
		body := generation("/generate", model, prose(700)+"«»", "")
		ok(t, d.Post("/generate", body))
		var reply struct {
			Meta struct {
				Prompt int `json:"prompt_tokens"`
				Cached int `json:"cached_tokens"`
			} `json:"meta_info"`
		}
		ok(t, d.Post("/generate", body)).Decode(&reply)
		got := decisionOf(t, d, ok(t, d.Post("/generate", strings.TrimSuffix(body, "}")+stream+"}")))
		if reply.Meta.Cached == 0 || got.CachedTokens == nil || *got.CachedTokens != reply.Meta.Cached || got.PromptTokens != reply.Meta.Prompt {
			t.Errorf("/generate%s: read %+v, want %+v", stream, got, reply.Meta)
		}

		body = generation("/v1/messages", model, prose(700)+"«»", stream)
		ok(t, d.Post("/v1/messages", body))
		ok(t, d.Post("/v1/messages", body))
		// After a flush, not even the template's opening is cached.
		ok(t, call(sglang.URL+"/flush_cache?timeout=30", "{}"))
		miss := ok(t, d.Post("/v1/messages", body))
		if got := decisionOf(t, d, miss); strings.Contains(miss.Body, "cache_read_input_tokens") || got.CachedTokens == nil || *got.CachedTokens != 0 {
			t.Errorf("/v1/messages%s: read %+v from %s", stream, got, miss.Body)
		}
	}
}

// fillRank keeps a rank's batch and queue full until the test ends.
func fillRank(t *testing.T, sglang *server, rank int) {
	body := fmt.Sprintf(`{"text":"Count.","routed_dp_rank":%d,"stream":true,"sampling_params":{"max_new_tokens":7000}}`, rank)
	ctx, hangUp := context.WithCancel(context.Background())
	t.Cleanup(hangUp)
	for sent := 1; sent <= sglangRunning+1; sent++ {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, sglang.URL+"/generate", strings.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		request.Header.Set("Content-Type", "application/json")
		go func() { daemontest.Read(http.DefaultClient.Do(request)) }() //nolint:bodyclose // Read closes it.
		daemontest.Eventually(t, "SGLang to take the request", func() bool {
			return metric(t, "sglang:num_running_reqs", sglang) == min(sent, sglangRunning) &&
				metric(t, "sglang:num_queue_reqs", sglang) == max(0, sent-sglangRunning)
		})
	}
}
