//go:build real

package real

import (
	"encoding/json"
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
)

const (
	// vllmBlockTokens is vLLM's default.
	vllmBlockTokens = 64
	vllmBlocks      = 256
	adapter         = "smol-lora"
)

// launchVLLM starts the released vLLM on the echo device: see python/echo_device.py.
func launchVLLM(t *testing.T, args ...string) *server {
	return launchEcho(t, nil, installed(t, "WARMPATH_MODEL"), append(args, "--chat-template", here(t, "testdata/tools.jinja"))...)
}

func launchEcho(t *testing.T, env []string, folder string, args ...string) *server {
	plugins := t.TempDir()
	info := filepath.Join(plugins, "echo_device-1.dist-info")
	for _, err := range []error{
		os.Mkdir(info, 0o700),
		os.WriteFile(info+"/METADATA", []byte("Name: echo-device\nVersion: 1\n"), 0o600),
		os.WriteFile(info+"/entry_points.txt", []byte("[vllm.platform_plugins]\necho = echo_device:register\n"), 0o600),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	env = append(env, "PYTHONPATH="+plugins+":"+here(t, "python"), "VLLM_CACHE_ROOT="+installed(t, "WARMPATH_VLLM")+"/cache",
		"VLLM_ENABLE_RESPONSES_API_STORE=1", "VLLM_SERVER_DEV_MODE=1")
	return launch(t, env, installed(t, "WARMPATH_VLLM")+"/bin/vllm", append([]string{"serve", folder,
		"--served-model-name", model, "--enable-prompt-tokens-details",
		"--log-error-stack", "--enforce-eager", "--no-async-scheduling", "--num-gpu-blocks-override", fmt.Sprint(vllmBlocks)}, args...)...)
}

func TestVLLM(t *testing.T) {
	const queueLimit = 8
	flags := []string{"--enable-auto-tool-choice", "--tool-call-parser=hermes", "--trust-request-chat-template", "--enable-scale-out",
		fmt.Sprint("--max-num-queued-reqs=", queueLimit), "--enable-lora", "--lora-modules", adapter + "=" + t.TempDir()}
	sockets := []events{ipcEvents(t), tcpEvents(t)}
	engines := []*server{launchVLLM(t, append(flags, sockets[0].flag())...), launchVLLM(t, append(flags, sockets[1].flag())...)}
	urls := wait(t, engines...)
	start := func(t *testing.T) *daemontest.Daemon {
		return balance(t, daemontest.Options{Endpoints: urls, YAML: tokenizerYAML(t)})
	}

	t.Run("discovery", func(t *testing.T) {
		d := start(t)
		checkDiscovery(t, d, "vllm", vllmBlocks*vllmBlockTokens)
		if got := d.Endpoint(urls[0]).Adapters; !slices.Equal(got, []string{adapter}) {
			t.Errorf("adapters: %v", got)
		}
	})
	t.Run("routes", func(t *testing.T) { checkRoutes(t, start(t), engines[0]) })
	t.Run("warmpath tokenize", func(t *testing.T) { checkTokenizeCommand(t, engines[0]) })
	t.Run("corpus templates", func(t *testing.T) { checkCorpusTemplates(t, engines[0]) })
	t.Run("agents' tokens", func(t *testing.T) { checkAgentTokens(t, engines[0]) })
	t.Run("usage", func(t *testing.T) { checkUsage(t, balance(t, daemontest.Options{Endpoints: urls[:1]})) })
	t.Run("limits", func(t *testing.T) {
		checkLimits(t, balance(t, daemontest.Options{Endpoints: urls, YAML: tokenizerYAML(t)}), urls[0])
	})
	t.Run("cancellation", func(t *testing.T) { checkCancellation(t, start(t), "vllm:num_requests_running", engines) })
	t.Run("simulator", func(t *testing.T) { checkSimulator(t, engine.VLLM, urls[0]) })
	t.Run("python clients", func(t *testing.T) { runClients(t, start(t), "vllm") })
	t.Run("curl", func(t *testing.T) { checkCurl(t, start(t)) })
	t.Run("aiperf", func(t *testing.T) { checkAIPerf(t, start(t)) })

	t.Run("its 503s for a full queue eject no one", func(t *testing.T) {
		d := balance(t, daemontest.Options{Endpoints: urls[:1]})
		hello := daemontest.Chat{Model: model, Turns: []string{"Hello"}, MaxTokens: 1}
		ok(t, d.Chat(hello))
		for range queueLimit {
			defer occupy(t, d, true)()
		}
		daemontest.Eventually(t, "a full engine", func() bool { return metric(t, "vllm:num_requests_running", engines[0]) == queueLimit })
		for i := range 20 {
			if answer := d.Chat(hello); answer.Status != http.StatusServiceUnavailable || !strings.Contains(answer.Body, "currently busy") {
				t.Fatalf("request %d did not get the engine's refusal: %d %s", i, answer.Status, answer.Body)
			}
		}
	})

	t.Run("agents' events", func(t *testing.T) { checkAgentEvents(t, engines[0], sockets[0]) })
	t.Run("sleep", func(t *testing.T) { checkSleep(t, engines[0], engines[1]) })
	t.Run("events from a publisher that binds", func(t *testing.T) { checkEvents(t, engines[0], engines[1], sockets[0]) })
	t.Run("events from a publisher that connects", func(t *testing.T) { checkEvents(t, engines[1], engines[0], sockets[1]) })
}

func checkAIPerf(t *testing.T, d *daemontest.Daemon) {
	const conversations, turns, outputTokens = 12, 4, 16
	dir := t.TempDir()
	// Offline, it takes the tokenizer's folder for a name on the hub.
	run(t, []string{"HOME=" + dir, "HF_HUB_OFFLINE="}, installed(t, "WARMPATH_AIPERF")+"/bin/aiperf", append([]string{"profile", "--url", d.URL, "--model", model,
		"--tokenizer", installed(t, "WARMPATH_MODEL"), "--artifact-dir", dir}, strings.Fields(fmt.Sprintf(
		`--endpoint-type chat --streaming --use-server-token-count --concurrency 4 --isl 200 --random-seed 1
		--conversation-num %d --conversation-turn-mean %d --osl %d
		--workers-max 1 --record-processors 1 --ui-type none --no-gpu-telemetry --no-server-metrics`, conversations, turns, outputTokens))...)...)

	type figure struct{ Avg, P50 float64 }
	var report struct {
		Requests figure `json:"request_count"`
		Output   figure `json:"output_sequence_length"`
		TTFT     figure `json:"time_to_first_token"`
		Errors   []any  `json:"error_summary"`
	}
	text, err := os.ReadFile(filepath.Join(dir, "profile_export_aiperf.json"))
	if err != nil || json.Unmarshal(text, &report) != nil {
		t.Fatalf("read aiperf's report: %v", err)
	}
	if report.Requests.Avg != conversations*turns || report.Output.Avg != outputTokens || len(report.Errors) > 0 {
		t.Errorf("aiperf reports %+v", report)
	}
	cached, prompt := d.Metric("warmpath_endpoint_cached_tokens_total"), d.Metric("warmpath_endpoint_prompt_tokens_total")
	t.Logf("%.0f requests, %d errors, %.0f of %.0f prompt tokens cached", report.Requests.Avg, len(report.Errors), cached, prompt)
	if cached < prompt/2 {
		t.Error("conversations of four turns should find over half their tokens cached")
	}
}

// TestVLLMRanks checks that warmpath's ranks are vLLM's: in metrics, in the header that picks one, and in events.
func TestVLLMRanks(t *testing.T) {
	t.Parallel()
	sockets := tcpEvents(t)
	vllm := launchVLLM(t, "--data-parallel-size=2", sockets.flag())
	wait(t, vllm)
	d := balance(t, daemontest.Options{YAML: tokenizerYAML(t) + "endpoints: [" + sockets.endpoint(vllm.URL) + "]"})
	daemontest.Eventually(t, "two ranks", func() bool { return len(d.Status().Endpoints) == 2 })
	checkDiscovery(t, d, "vllm", vllmBlocks*vllmBlockTokens)

	for rank := range 2 {
		checkRank(t, d, vllm, rank, rank)
	}
	checkCancellation(t, d, "vllm:num_requests_running", []*server{vllm})
	if slices.ContainsFunc(d.Status().Endpoints, func(e api.Endpoint) bool { return e.Restarts > 0 }) {
		t.Errorf("scrapes of several API servers were taken for a restart: %+v", d.Status().Endpoints)
	}
}

// checkRank warms a rank past warmpath, by its position among the node's. Its events must then be credited
// to that rank, and bring a repeat back to it.
func checkRank(t *testing.T, d *daemontest.Daemon, node *server, rank, position int) {
	for range 4 {
		body := freshPrompt(model)
		var reply struct {
			Usage struct {
				Prompt int `json:"prompt_tokens"`
			}
		}
		ok(t, d.Do(http.MethodPost, node.URL+daemontest.ChatPath, body, "X-data-parallel-rank", fmt.Sprint(position))).Decode(&reply)
		tokens := (reply.Usage.Prompt - 1) / vllmBlockTokens * vllmBlockTokens
		expect(t, d, fmt.Sprint(node.URL, "#", rank), body, tokens)
		if got := cachedTokens(t, d.URL, body); got != tokens {
			t.Errorf("rank %d: %d tokens were cached, want %d", rank, got, tokens)
		}
	}
}

// TestVLLMEmbeddings checks that an engine's tasks are learnt from the routes that it mounts.
func TestVLLMEmbeddings(t *testing.T) {
	t.Parallel()
	d := balance(t, daemontest.Options{Endpoints: wait(t, launchVLLM(t, "--runner=pooling", "--convert=embed"))})
	for path, body := range map[string]string{
		"/v1/embeddings": `"input":["a b c d e","f g h i j"]`,
		"/invocations":   `"input":"a b c d e"`,
		"/pooling":       `"input":"a b c d e"`,
		"/v2/embed":      `"texts":["a b c d e"]`,
		"/v1/rerank":     `"query":"a b c d e","documents":["f g h i j"]`,
		"/v1/score":      `"text_1":"a b c d e","text_2":"f g h i j"`,
	} {
		if answer := d.Post(path, `{"model":"smol",`+body+"}"); answer.Status != http.StatusOK {
			t.Errorf("%s: %d %s", path, answer.Status, answer.Body)
		}
	}
	if answer := d.Chat(daemontest.Chat{Model: model, Turns: []string{"Hello"}}); !strings.Contains(answer.Body, "route_not_found") {
		t.Errorf("chat was not refused by warmpath: %d %s", answer.Status, answer.Body)
	}
}

// TestVLLMAudio sends multipart forms to a Whisper server, which reads the audio's length from them.
func TestVLLMAudio(t *testing.T) {
	t.Parallel()
	d := balance(t, daemontest.Options{Endpoints: wait(t, launchEcho(t, nil, installed(t, "WARMPATH_WHISPER")))})
	runClients(t, d, "whisper")
}

// TestCPUBuildOfVLLM runs the real model on a vLLM that has no part of ours in it.
func TestCPUBuildOfVLLM(t *testing.T) {
	sockets := ipcEvents(t)
	env := []string{"PYTHONPATH=" + installed(t, "WARMPATH_VLLM_CPU"), "VLLM_CACHE_ROOT=" + installed(t, "WARMPATH_VLLM_CPU") + "/cache",
		"VLLM_TARGET_DEVICE=cpu", "VLLM_CPU_OMP_THREADS_BIND=nobind", "GLOO_SOCKET_IFNAME=lo", "TORCHDYNAMO_DISABLE=1"}
	vllm := launch(t, env, installed(t, "WARMPATH_VLLM")+"/bin/vllm", "serve", installed(t, "WARMPATH_MODEL"), sockets.flag(),
		"--served-model-name", model, "--chat-template", here(t, "testdata/tools.jinja"), "--enable-prompt-tokens-details", "--enforce-eager",
		`--override-generation-config={"temperature":0}`, "--kv-cache-memory-bytes=1G", "--gpu-memory-utilization=0.1",
		"--block-size", fmt.Sprint(vllmBlockTokens), "--num-gpu-blocks-override", fmt.Sprint(vllmBlocks))
	wait(t, vllm)
	early := freshPrompt(model)
	earlyTokens := warm(t, vllm, early)
	d := balance(t, daemontest.Options{YAML: tokenizerYAML(t) + "endpoints: [" + sockets.endpoint(vllm.URL) + "]"})

	t.Run("discovery", func(t *testing.T) { checkDiscovery(t, d, "vllm", vllmBlocks*vllmBlockTokens) })
	t.Run("events", func(t *testing.T) {
		expect(t, d, vllm.URL, early, earlyTokens)
		late := freshPrompt(model)
		expect(t, d, vllm.URL, late, warm(t, vllm, late))
	})
	t.Run("usage", func(t *testing.T) { checkUsage(t, d) })
	t.Run("cancellation", func(t *testing.T) { checkCancellation(t, d, "vllm:num_requests_running", []*server{vllm}) })
	t.Run("curl", func(t *testing.T) { checkCurl(t, d) })
}
