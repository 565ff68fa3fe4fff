package e2e

import (
	"fmt"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

func TestWhatVLLMCannotTransferGoesWholeToADecodeEngine(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "nixl", 1, engine.Options{}, "")
	for _, r := range []struct{ path, body string }{
		{completionsPath, `{"prompt":["first","second"]}`},
		{completionsPath, `{"prompt":[[1,2],[3,4]]}`},
		{chatPath, with(hello.JSON(), `"n":2`)},
		{chatPath, with(hello.JSON(), `"use_beam_search":true`)},
		{"/invocations", `{"prompt":["first","second"]}`},
		{"/inference/v1/generate", `{"token_ids":[1,2],"sampling_params":{"n":2}}`},
	} {
		wantFrom(t, h.Post(r.path, r.body), h.decode[0])
		if got := string(h.decode[0].Last().Body); got != r.body {
			t.Errorf("the decode engine got %s for %s", got, r.body)
		}
	}
	wantUntouched(t, h.prefill...)
	wantFrom(t, h.Post(completionsPath, `{"prompt":["only"],"n":1}`), h.decode[0])
	if !h.decode[0].Last().Transferred {
		t.Error("a list of one prompt was not split")
	}
}

func TestSGLangPrefillIsToldItsRank(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "sglang", 1, engine.Options{Ranks: 4}, inTurn)
	eventually(t, "the ranks", func() bool { return len(h.Status().Endpoints) == 8 })
	for range 8 {
		mustChat(t, h.balancer, hello)
	}
	for _, r := range h.prefill[0].Requests() {
		if got := fields(t, r.Body)["disagg_prefill_dp_rank"]; got != fmt.Sprint(r.Rank) {
			t.Errorf("rank %d was told %q", r.Rank, got)
		}
	}
}

func TestOverrideHeadersAreRemoved(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Flavor: engine.SGLang})
	d := front(t, "", e.URL)
	names := []string{"X-Override-Bootstrap-Host", "x-override-routed-dp-rank", "X-OVERRIDE-PRIORITY", "X-Sgl-Supernode-Peer"}
	for _, name := range names {
		mustChat(t, d, hello, name, "1", "X-Overrides", "kept")
		if got := e.Last().Header; got.Get(name) != "" || got.Get("X-Overrides") != "kept" {
			t.Errorf("the engine got %v", got)
		}
	}
}

func TestEveryNameOfASGLangAdapterReachesIt(t *testing.T) {
	t.Parallel()
	bare, holder := startEngine(t, engine.Options{Flavor: engine.SGLang}), startEngine(t, engine.Options{Flavor: engine.SGLang, Adapters: []string{"sql"}})
	d := front(t, "", bare.URL, holder.URL)
	const messages = `"messages":[{"role":"user","content":"a"}]`
	for _, naming := range []string{`"model":"sql"`, `"model":"demo:sql"`, `"model":"demo","lora_path":"sql"`, `"lora_path":"sql"`} {
		for path, prompt := range map[string]string{
			chatPath: messages, "/v1/messages": messages, completionsPath: `"prompt":"a"`, "/generate": `"text":"a"`, "/v1/embeddings": `"input":"a"`,
		} {
			wantFrom(t, d.Post(path, "{"+naming+","+prompt+"}"), holder)
			if got := holder.Last(); got.Model != "sql" {
				t.Errorf("%s with %s ran %q for %s", path, naming, got.Model, got.Body)
			}
		}
		wantRefusal(t, d.Post("/v1/responses", "{"+naming+`,"input":"a"}`), 400, "sql", "base model")
	}
	wantUntouched(t, bare)
}

func TestSGLangGenerateGetsItsRankInTheBody(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Flavor: engine.SGLang, Ranks: 4})
	d := front(t, "", e.URL)
	eventually(t, "the ranks", func() bool { return len(d.Status().Endpoints) == 4 })
	for range 4 {
		if a := d.Post("/generate", `{"text":"the same","routed_dp_rank":9}`); a.Endpoint() != fmt.Sprint(e.URL, "#", e.Last().Rank) || a.Status != 200 {
			t.Errorf("rank %d served what was meant for %s: %s", e.Last().Rank, a.Endpoint(), show(a))
		}
	}
}

func TestAnyModelLetsUnknownNamesThrough(t *testing.T) {
	t.Parallel()
	plain, resolver := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, rareProbes+fmt.Sprintf("endpoints: [%s, {url: %s, any_model: true}]", plain.URL, resolver.URL))
	want(t, d.Chat(forModel("late", hello)), 404, "does not exist")
	resolver.SetModels([]string{"demo"}, []string{"late"})
	wantFrom(t, d.Chat(forModel("late", hello)), resolver)
	wantUntouched(t, plain)
}

func TestPrefillWaitsForDecodeRoom(t *testing.T) {
	underBothProtocols(t, func(t *testing.T, protocol string) {
		opts := engine.Options{Link: new(engine.Link), Role: engine.Prefill}
		if protocol == "sglang" {
			opts.Flavor = engine.SGLang
		}
		prefill := startEngine(t, opts)
		opts.Role = engine.Decode
		decode := startEngine(t, opts)
		d := front(t, fmt.Sprintf("endpoints: [{url: %s, role: prefill}, {url: %s, role: decode, max_requests: 1}]", prefill.URL, decode.URL))
		finish := holdStream(t, d, decode, "")
		second := begin(t, d, chatPath, hello.JSON())
		eventually(t, "the second request to wait", func() bool { return d.Status().Queued == 1 })
		waitLoad(t, d, prefill.URL, 0)
		if n := prefill.Count(); n != 1 {
			t.Errorf("%d requests were prefilled while the decode engine had room for one", n)
		}
		finish()
		if wantReply(t, second.wait(), hello); !decode.Last().Transferred {
			t.Error("the request that waited was not split")
		}
	})
}

func TestSGLangsMissesAreCounted(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Flavor: engine.SGLang})
	d := front(t, "", e.URL)
	var prompt, cached int
	for _, route := range []promptRoute{{"/v1/messages", userMessage}, {chatPath, userMessage}, {"/generate", `"text":"TEXT"`}} {
		for _, topic := range []int{1, 1, 2, 3} {
			wantStatus(t, d.Post(route.path, route.body(len(route.path)*10+topic, 0)), 200)
			// Until its first hit, the engine may be one that never tells.
			if last := e.Last(); cached+last.CachedTokens > 0 {
				prompt, cached = prompt+last.PromptTokens, cached+last.CachedTokens
			}
		}
	}
	gotPrompt, gotCached := d.Metric("warmpath_cache_confirmed_prompt_tokens_total"), d.Metric("warmpath_cache_confirmed_tokens_total")
	if cached == 0 || int(gotPrompt) != prompt || int(gotCached) != cached {
		t.Errorf("counted %v of %v, want %d of %d", gotCached, gotPrompt, cached, prompt)
	}
}

func TestClientCannotOutrankItsClassInTheEngine(t *testing.T) {
	t.Parallel()
	keyed := func(e *engine.Server) *balancer {
		return daemontest.Start(t, options{
			Endpoints: urls(e), YAML: "clients: {api_keys: [{file: batch, priority: low}, {file: chat, priority: high}, {file: plain}]}",
			Files: map[string]string{"batch": "batch-secret", "chat": "chat-secret", "plain": "plain-secret"},
		})
	}
	send := func(d *balancer, key string, asked int) {
		wantReply(t, d.Post(chatPath, with(hello.JSON(), fmt.Sprint(`"priority":`, asked)), "X-Api-Key", key, "X-Vllm-Priority", fmt.Sprint(asked)), hello)
	}
	vllm := startEngine(t, engine.Options{})
	d := keyed(vllm)
	for key, want := range map[string]string{"batch-secret": "[1] ", "chat-secret": "[-1] ", "plain-secret": "[-9] -9"} {
		send(d, key, -9)
		if got := fmt.Sprint(vllm.Last().Header.Values("X-Vllm-Priority"), " ", fields(t, vllm.Last().Body)["priority"]); got != want {
			t.Errorf("vLLM got %q for %s, want %q", got, key, want)
		}
	}
	for priorities, want := range map[bool]string{true: "2", false: ""} {
		sglang := startEngine(t, engine.Options{Flavor: engine.SGLang, Priorities: priorities})
		send(keyed(sglang), "chat-secret", 99)
		if got := sglang.Last(); fields(t, got.Body)["priority"] != want || got.Header.Get("X-Vllm-Priority") != "" {
			t.Errorf("SGLang got %s with %v, want the priority %q", got.Body, got.Header, want)
		}
	}
}

func TestSGLangThatTruncatesIsNotSecondGuessed(t *testing.T) {
	t.Parallel()
	for truncates, status := range map[bool]int{true: 200, false: 400} {
		e := startEngine(t, engine.Options{Flavor: engine.SGLang, MaxModelLen: 100, AutoTruncate: truncates})
		d := front(t, "", e.URL)
		wantStatus(t, d.Post("/generate", `{"input_ids":[`+strings.Repeat("7,", 200)+`7]}`), status)
		if !truncates {
			wantUntouched(t, e)
		}
	}
}
