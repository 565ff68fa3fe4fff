package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"warmpath/assets"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
	"warmpath/tokenpool"
)

// wantSticky takes conversations through some turns, each of which must find its engine's cache.
func wantSticky(t *testing.T, d *balancer, conversations int) (used map[string]bool) {
	t.Helper()
	used = map[string]bool{}
	for n := range conversations {
		c := unique(n)
		c.Stream = n%2 == 0
		first := mustChat(t, d, c)
		used[first.Endpoint()] = true
		for turn, last := 0, first; turn < 2; turn++ {
			c.Turns = append(c.Turns, last.Text(), "Go on.")
			last = mustChat(t, d, c)
			if route := last.Header.Get("X-Warmpath-Route"); last.Endpoint() != first.Endpoint() || strings.Contains(route, "cached_tokens=0") || strings.Contains(last.Body, `"cached_tokens":0`) {
				t.Fatalf("conversation %d went from %s to %s by %s: %s", n, first.Endpoint(), last.Endpoint(), route, last.Body)
			}
		}
	}
	return used
}

func TestPickerKeepsConversationsOnTheirEngines(t *testing.T) {
	inBothModes(t, func(t *testing.T, cheap bool) {
		_, fleet := startFleet(t, 3, engine.Options{})
		d := front(t, "listen: off\n"+picking, fleet...)
		behindGateway(t, d, cheap)
		if used := wantSticky(t, d, 12); len(used) < 2 {
			t.Errorf("all conversations went to %v", used)
		}
		eventually(t, "each request to be counted", func() bool { return d.Metric("warmpath_requests_total", `route="chat"`, `status="200"`) == 36 })
		if seen := d.Metric("warmpath_ttft_seconds_count"); seen != map[bool]float64{false: 18}[cheap] || d.Metric("warmpath_responses_cut_total") != 0 {
			t.Errorf("%v first tokens were seen, or some response counts as cut", seen)
		}
	})
}

func TestPickerAndProxyShareOneScheduler(t *testing.T) {
	t.Parallel()
	engines, fleet := startFleet(t, 3, engine.Options{})
	d := front(t, picking+"pools: {default: {max_requests: 1}}\nqueue: {timeout: 5m}", fleet...)
	proxy := d.URL
	behindGateway(t, d, false)
	for n := range 6 {
		c := unique(n)
		first := want(t, d.Do(http.MethodPost, proxy+chatPath, c.JSON()), http.StatusOK)
		c.Turns = append(c.Turns, first.Text(), "Go on.")
		if next := mustChat(t, d, c); next.Endpoint() != first.Endpoint() || strings.Contains(next.Header.Get("X-Warmpath-Route"), "cached_tokens=0") {
			t.Errorf("the proxy chose %s, and the picker %s", first.Endpoint(), next.Endpoint())
		}
	}

	g := &gate{t, d, engines}
	for _, e := range engines {
		e.Inject(engine.Fault{Hang: true})
	}
	picked := begin(t, d, chatPath, hello.JSON())
	g.await(1, 0)
	d.URL = proxy
	proxied := begin(t, d, chatPath, hello.JSON())
	g.await(1, 1)
	g.open()
	wantReply(t, picked.wait(), hello)
	wantReply(t, proxied.wait(), hello)
}

func TestPickerRefusesAsTheProxyDoes(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: urls(e), Files: map[string]string{"keys": "right"}, YAML: picking + `
clients: {api_keys: [{file: keys}], cors_origins: ["https://app.example"]}
limits: {body_bytes: 64KiB}
rules: [{headers: {x-banned: "yes"}, reject: not here}]`})
	proxy := d.URL
	behindGateway(t, d, false)
	for _, test := range []struct {
		status             int
		method, path, body string
		header             []string
	}{
		{400, "POST", chatPath, `{"model": `, nil},
		{400, "POST", chatPath, "", nil},
		{400, "POST", "/v1/messages", "[", nil},
		{400, "POST", chatPath, hello.JSON(), []string{"X-Banned", "yes"}},
		{400, "POST", chatPath, hello.JSON(), []string{"Content-Encoding", "gzip"}},
		{401, "POST", chatPath, hello.JSON(), []string{"Authorization", "Bearer wrong"}},
		{404, "POST", chatPath, forModel("other", hello).JSON(), nil},
		{404, "POST", "/reset_prefix_cache", "", nil},
		{404, "GET", "/metrics", "", nil},
		{405, "GET", chatPath, "", nil},
		{413, "POST", chatPath, say(strings.Repeat("x", 70<<10)).JSON(), nil},
		{415, "POST", chatPath, hello.JSON(), []string{"Content-Encoding", "br"}},
		{200, "GET", "/v1/models", "", nil},
		{204, "OPTIONS", chatPath, "", []string{"Access-Control-Request-Method", "POST", "Authorization", ""}},
	} {
		header := append([]string{"Authorization", "Bearer right", "Origin", "https://app.example", "X-Request-Id", "mine"}, test.header...)
		proxied, picked := d.Do(test.method, proxy+test.path, test.body, header...), d.Do(test.method, d.URL+test.path, test.body, header...)
		if picked.Status != test.status || proxied.Status != test.status || picked.Body != proxied.Body {
			t.Errorf("%s %s: the picker gave %s, and the proxy %s; want %d", test.method, test.path, show(picked), show(proxied), test.status)
		}
		for _, name := range []string{"Content-Type", "X-Request-Id", "Allow", "Www-Authenticate", "Access-Control-Allow-Origin", "Access-Control-Allow-Methods"} {
			if got, want := picked.Header.Get(name), proxied.Header.Get(name); got != want {
				t.Errorf("%s %s: %s is %q, want %q", test.method, test.path, name, got, want)
			}
		}
	}
	wantUntouched(t, e)
	if held := d.Metric("warmpath_buffered_request_bytes"); held != 0 {
		t.Errorf("%v bytes are still held", held)
	}
}

func TestPickerEditsARequestAsTheProxyDoes(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Ranks: 2, APIKey: "engine"})
	d := daemontest.Start(t, options{Files: map[string]string{"keys": "client", "key": "engine"}, YAML: "listen: off\n" + picking +
		"clients: {api_keys: [{file: keys, priority: low}]}\naliases: {fast: demo}\nendpoints: [{url: " + e.URL + ", api_key: {file: key}}]"})
	behindGateway(t, d, false)
	c := forModel("fast", say(strings.Repeat("Far more than one piece. ", 20_000)))
	var zipped bytes.Buffer
	zip := gzip.NewWriter(&zipped)
	_, _ = zip.Write([]byte(with(c.JSON(), `"kv_transfer_params":{"remote_host":"elsewhere"}`)))
	must(t, zip.Close())
	a := d.Post(chatPath+"?trace=1", zipped.String(), "Content-Encoding", "gzip", "X-Api-Key", "client", "X-data-parallel-rank", "7",
		"X-Prefiller-Host-Port", "elsewhere:1", "X-Vllm-Priority", "-5", "X-Gateway-Inference-Objective", "high", "X-Mine", "kept")
	wantReply(t, a, c)
	got := e.Last()
	for name, want := range map[string]string{
		"Authorization": "Bearer engine", "X-Api-Key": "", "Content-Encoding": "", "X-Prefiller-Host-Port": "", "X-Vllm-Priority": "1", "X-Mine": "kept",
		"X-Data-Parallel-Rank": strings.TrimPrefix(a.Endpoint(), e.URL+"#"), "X-Request-Id": a.Header.Get("X-Request-Id"),
	} {
		if values := got.Header.Values(name); strings.Join(values, ",") != want {
			t.Errorf("the engine got %s: %q, want %q", name, values, want)
		}
	}
	if body := fields(t, got.Body); got.URI != chatPath+"?trace=1" || len(body) != 3 || body["model"] != `"demo"` || body["messages"] != fields(t, []byte(c.JSON()))["messages"] {
		t.Errorf("the engine got %s with %.200s", got.URI, got.Body)
	}
}

func TestPickerReachesAnEngineBelowAPath(t *testing.T) {
	t.Parallel()
	e := engine.New(engine.Options{Timing: engine.Fast()})
	d := frontPicker(t, "", serveBelow(t, "/mounted", e))
	mustChat(t, d, hello)
}

func TestPickerLetsNoClientChooseItsDestination(t *testing.T) {
	t.Parallel()
	e, outsider := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := frontPicker(t, "", e.URL)
	id, _ := respond(t, d, "demo", "Hello", "", false)
	for _, request := range [][3]string{{"POST", chatPath, hello.JSON()}, {"GET", "/v1/responses/" + id, ""}} {
		r, err := http.NewRequestWithContext(t.Context(), request[0], d.URL+request[1], strings.NewReader(request[2]))
		must(t, err)
		r.Header = http.Header{"Content-Type": {"application/json"}, destinationHeader: {outsider.Addr, outsider.Addr}, "X-Envoy-Original-Dst-Host": {outsider.Addr}}
		wantFrom(t, daemontest.Read(d.Client.Do(r)), e) //nolint:bodyclose // Read closes it.
		if got := e.Last().Header.Values(destinationHeader); len(got) != 1 || got[0] != e.Addr {
			t.Errorf("%s went on with the destinations %q", request[1], got)
		}
	}
	wantUntouched(t, outsider)
}

func TestPickerKeepsToASubset(t *testing.T) {
	t.Parallel()
	engines, fleet := startFleet(t, 3, engine.Options{})
	canary := startEngine(t, engine.Options{Models: []string{"next"}})
	d := frontPicker(t, "aliases: {mix: {demo: 999, next: 1}}", append(fleet, canary.URL)...)
	for _, e := range engines {
		ip, _, _ := strings.Cut(e.Addr, ":")
		for _, subset := range []string{e.Addr, ip, "no address, 127.0.0.1:1, " + e.Addr} {
			wantFrom(t, d.Chat(unique(0), subsetHeader, subset), e)
		}
		wantRefusal(t, d.Chat(hello, subsetHeader, ip+":1"), http.StatusServiceUnavailable, "3 outside the gateway's subset")
	}
	wantFrom(t, d.Chat(forModel("mix", hello), subsetHeader, canary.Addr), canary)
}

func TestPickerRewritesTheModel(t *testing.T) {
	t.Parallel()
	demo, other := startEngine(t, engine.Options{}), startEngine(t, engine.Options{Models: []string{"other"}})
	d := frontPicker(t, "aliases: {second: other}", demo.URL, other.URL)
	nameless := `{"messages":[{"role":"user","content":"Hello"}]}`
	for _, test := range [][3]string{
		{"X-Gateway-Model-Name-Rewrite", "other", hello.JSON()}, {"X-Llm-D-Model-Name-Rewrite", "second", forModel("unknown", hello).JSON()},
		{"X-Gateway-Model-Name-Rewrite", "other", nameless},
	} {
		wantFrom(t, d.Post(chatPath, test[2], test[0], test[1]), other)
		if got := fields(t, other.Last().Body)["model"]; got != `"other"` {
			t.Errorf("with %q the engine was asked for %s", test, got)
		}
		want(t, d.Do(http.MethodPost, d.AdminURL+"/api/explain", test[2], test[0], test[1]), http.StatusOK, `"other"`, "does not serve the model")
	}
	wantRefusal(t, d.Chat(hello, "X-Gateway-Model-Name-Rewrite", "absent"), http.StatusNotFound, "absent")
	wantUntouched(t, demo)
}

func TestPickerOrdersItsQueueByObjectiveAndFairnessID(t *testing.T) {
	t.Parallel()
	const yaml = "endpoint_defaults: {max_requests: 1}\nqueue: {size: 6, timeout: 5m, never_shed: true}\npicker:\n  listen: 127.0.0.1:0\n  objectives: "
	g := startGate(t, 1, yaml+"{chat: low}")
	reload(t, g.Daemon, yaml+"{chat: high, batch: low}")
	behindGateway(t, g.Daemon, false)
	const objective, fairness = "X-Gateway-Inference-Objective", "X-Gateway-Inference-Fairness-Id"
	var answers []<-chan answer
	for queued, request := range [][]string{
		{"first"}, {"batch", objective, "batch"}, {"a1", fairness, "a"}, {"a2", "X-Llm-D-Inference-Fairness-Id", "a", objective, "unheard-of"},
		{"b1", fairness, "b"}, {"chat", objective, "chat"}, {"high", "X-Llm-D-Inference-Objective", "high"},
	} {
		answers = append(answers, g.send(t.Context(), request[0], request[1:]...))
		g.await(1, queued)
	}
	g.wantRefusal(g.Chat(hello, objective, "batch"), "full")
	g.open()
	for _, a := range answers {
		wantStatus(t, <-a, http.StatusOK)
	}
	if got, want := g.order(), "first chat high a1 b1 a2 batch"; got != want {
		t.Errorf("the order was %q, want %q", got, want)
	}
}

func TestPickerReleasesALeaseHoweverItsResponseEnds(t *testing.T) {
	inBothModes(t, func(t *testing.T, cheap bool) {
		e := startEngine(t, engine.Options{})
		d := front(t, "listen: off\n"+picking+"endpoint_defaults: {max_requests: 2}\nqueue: {timeout: 5m}", e.URL)
		envoy, g := behindGateway(t, d, cheap), &gate{t, d, []*engine.Server{e}}
		finish := holdStream(t, d, e, "demo")
		g.await(1, 0)
		if held := d.Metric("warmpath_buffered_request_bytes"); held != 0 {
			t.Errorf("a stream holds %v bytes of its request", held)
		}

		// These clients leave in the queue, before the response's head and in its body.
		for _, fault := range []engine.Fault{{Hang: true}, {AfterTokens: 2, Stall: true}} {
			lift := e.Inject(fault)
			sent := begin(t, d, chatPath, streamed(hello).JSON())
			eventually(t, "the engine to have both", func() bool { return e.Inflight() == 2 })
			queued := begin(t, d, chatPath, hello.JSON())
			g.await(2, 1)
			queued.leave()
			g.await(2, 0)
			sent.leave()
			g.await(1, 0)
			eventually(t, "the engine to be told", func() bool { return e.Inflight() == 1 })
			lift()
		}
		e.Inject(engine.Fault{AfterTokens: 2, Cut: true, Count: 1})
		if cut := d.Chat(streamed(hello)); cut.Err == nil && cut.Status == http.StatusOK {
			t.Errorf("a cut stream seemed whole: %s", show(cut))
		}
		g.await(1, 0)
		finish()
		g.await(0, 0)

		e.Inject(engine.Fault{AfterTokens: 2, Stall: true})
		for range 3 {
			begin(t, d, chatPath, streamed(hello).JSON())
		}
		g.await(2, 1)
		envoy.kill()
		g.await(0, 0)
		eventually(t, "every stream to end", func() bool { return d.Metric("warmpath_picker_streams") == 0 })
		if counted := d.Metric("warmpath_requests_total"); counted != 9 || d.Endpoint(e.URL).State != "healthy" {
			t.Errorf("%v of 9 requests were counted, and the engine is %+v", counted, d.Endpoint(e.URL))
		}
	})
}

func TestPickerRecordsWhatTheProxyWould(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, picking+"log: {access_file: access.log}\nretries: {attempts: 1}\nclients: {tenant_header: X-Team}", e.URL)
	ways := map[string]string{"proxy": d.URL, "picker": behindGateway(t, d, false).url}
	c := streamed(unique(0))
	mustChat(t, d, c, "X-Request-Id", "cold")
	cases := map[string]engine.Fault{"stream": {}, "whole": {}, "status": {Status: 400}, "event": {AfterTokens: 2, ErrorEvent: true}}
	for name, fault := range cases {
		lift := e.Inject(fault)
		c.Stream = name != "whole"
		for way, url := range ways {
			d.Do(http.MethodPost, url+chatPath, c.JSON(), "X-Request-Id", name+"-"+way, "X-Team", "red")
		}
		lift()
	}
	lines := accessLines(t, d, 1+2*len(cases))
	for name := range cases {
		proxied, picked := lines[name+"-proxy"], lines[name+"-picker"]
		for key, want := range proxied {
			varies := strings.HasSuffix(key, "_ms") || strings.Contains(" time request_id client affinity predicted_cached_tokens ", " "+key+" ")
			if got, present := picked[key]; !present || !varies && got != want {
				t.Errorf("%s: %s is %v, and the proxy's %v", name, key, got, want)
			}
		}
		if len(picked) != len(proxied) || !strings.HasPrefix(fmt.Sprint(picked["client"]), "127.") {
			t.Errorf("%s: got %v, and from the proxy %v", name, picked, proxied)
		}
	}
	if warm := lines["stream-picker"]; warm["cached_tokens"].(float64) < 500 || warm["ttft_ms"] == nil || warm["output_tokens"] != 4.0 || lines["event-picker"]["stream_error"] != 500.0 {
		t.Errorf("usage, the first token or an error is missing from %v", lines)
	}
	if recent := d.Status().Recent; len(recent) != len(lines) {
		t.Errorf("%d of %d requests are among the recent ones", len(recent), len(lines))
	}
}

func TestPickerLearnsOfFailingEngines(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(*engine.Server){
		"dead":           (*engine.Server).Close,
		"errors":         func(e *engine.Server) { e.Inject(engine.Fault{Status: 502}) },
		"error in a 200": func(e *engine.Server) { e.Inject(engine.Fault{ErrorEvent: true}) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			engines, fleet := startFleet(t, 2, engine.Options{})
			d := frontPicker(t, inTurn+rareProbes+"breaker: {failures: 3, cooldown: 1h, max_cooldown: 1h}", fleet...)
			for range 2 {
				mustChat(t, d, streamed(hello))
			}
			harm(engines[0])
			failed := 0
			for n := range 30 {
				if c := streamed(unique(n)); d.Chat(c).Text() == "" {
					failed++
				}
			}
			if failed == 0 || failed > 3 || d.Metric("warmpath_ejections_total") != 1 {
				t.Errorf("%d requests failed, and the engine is %+v", failed, d.Endpoint(fleet[0]))
			}
		})
	}
}

func TestPickerGivesUpOnASilentEngine(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := frontPicker(t, "timeouts: {first_byte: 200ms}", e.URL)
	lift := e.Inject(engine.Fault{Hang: true})
	wantRefusal(t, d.Chat(hello), http.StatusGatewayTimeout, "did not answer in time")
	eventually(t, "the engine to be told", func() bool { return e.Inflight() == 0 })
	lift()

	reload(t, d, "listen: off\n"+picking+"timeouts: {idle: 500ms}")
	e.Inject(engine.Fault{AfterTokens: 2, Stall: true})
	if cut := d.Chat(streamed(say("Hello"))); cut.Status != http.StatusOK || cut.Err == nil {
		t.Errorf("got %s, want a cut", show(cut))
	}
	if d.Metric("warmpath_responses_cut_total", `by="timeout"`) != 1 || d.Metric("warmpath_attempt_failures_total", `reason="timeout"`) != 1 {
		t.Error("want one response cut by a timeout, and only the first silence held against the engine")
	}
}

func TestPickerSendsFollowUpsToTheirOwner(t *testing.T) {
	inBothModes(t, func(t *testing.T, cheap bool) {
		_, fleet := startFleet(t, 3, engine.Options{})
		d := front(t, picking+inTurn, fleet...)
		behindGateway(t, d, cheap)
		id, owner := respond(t, d, "demo", "Hello", "", true)
		for range 3 {
			var endpoint string
			if id, endpoint = respond(t, d, "demo", "Go on.", id, false); endpoint != owner {
				t.Fatalf("a follow-up went to %s, and not to %s", endpoint, owner)
			}
		}
		if searched := d.Metric("warmpath_response_owner_searches_total") > 0; searched != cheap {
			t.Errorf("the engines were searched for the owner: %v", searched)
		}
	})
}

func TestPickerAnswersWhateverAilsTheTokenizer(t *testing.T) {
	t.Parallel()
	const spin = `{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}`
	template := func(dir string) string { return filepath.Join(dir, "chat_template.jinja") }
	for name, test := range map[string]struct {
		damage func(dir string) error
		state  assets.State
	}{
		"missing":     {os.RemoveAll, assets.Missing},
		"no template": {func(dir string) error { return os.Remove(template(dir)) }, assets.Available},
		"slow":        {func(dir string) error { return os.WriteFile(template(dir), []byte(spin), 0o600) }, assets.Available},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := writeTokenizer(t, filepath.Join(t.TempDir(), "model"))
			must(t, test.damage(dir))
			_, fleet := startFleet(t, 3, engine.Options{Unmounted: []string{"/tokenize"}})
			d := daemontest.Start(t, options{Endpoints: fleet, Tokenizers: map[string]string{"demo": dir}, YAML: "listen: off\n" + picking})
			behindGateway(t, d, false)
			wantSticky(t, d, 1)
			waitTokenizer(t, d, test.state)
			wantSticky(t, d, 4)
			if ready, live := checkHealth(t, d, "readiness"), checkHealth(t, d, "liveness"); ready != serving || live != serving {
				t.Errorf("readiness is %v and liveness %v", ready, live)
			}
		})
	}
}

// A logGate holds up whoever logs its words, until it is opened.
type logGate struct {
	words  string
	opened chan struct{}
}

func (g logGate) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte(g.words)) {
		<-g.opened
	}
	return len(line), nil
}

func TestPickerAnswersWhileTheTokenizerLoads(t *testing.T) {
	t.Parallel()
	_, fleet := startFleet(t, 3, engine.Options{Unmounted: []string{"/tokenize"}})
	// The loader warns of the absent root before it opens any folder. The rule needs a count, for which a pick may wait an hour.
	loader := logGate{"asset root", make(chan struct{})}
	load := sync.OnceFunc(func() { close(loader.opened) })
	defer load()
	d := daemontest.Start(t, options{
		Endpoints: fleet, Tokenizers: map[string]string{"demo": writeTokenizer(t, t.TempDir())}, Log: loader,
		YAML: "listen: off\n" + picking + "log: {level: warn}\ntokenizer: {asset_roots: [absent], budget: 1h}\nrules: [{max_tokens: 1000, pool: default}]",
	})
	behindGateway(t, d, false)
	wantSticky(t, d, 4)
	if ready, live := checkHealth(t, d, "readiness"), checkHealth(t, d, "liveness"); ready != serving || live != serving {
		t.Errorf("readiness is %v and liveness %v", ready, live)
	}
	waitTokenizer(t, d, tokenpool.StateLoading)
	load()
	waitTokenizer(t, d, assets.Available)
	wantSticky(t, d, 4)
}

func TestPickerUsesOnlyEndpointsThatAGatewayCanReach(t *testing.T) {
	t.Parallel()
	named, prefill := engine.StartFor(t, engine.Options{}), startEngine(t, engine.Options{})
	list := strings.Replace(named.URL, "127.0.0.1", "localhost", 1) + "\n" + prefill.URL + " role=prefill\n"
	d := daemontest.Start(t, options{YAML: picking + "discovery: {files: [{path: list, interval: 20ms}]}", Files: map[string]string{"list": list}})
	mustChat(t, d, say("through the proxy"))
	behindGateway(t, d, false)
	wantRefusal(t, d.Chat(hello), http.StatusServiceUnavailable, "1 without an IP address", "1 lacking a prefill or decode partner")
	if ready := checkHealth(t, d, "readiness"); ready == serving {
		t.Error("the picker says that it is ready")
	}
	plain := startEngine(t, engine.Options{})
	d.WriteFile("list", list+plain.URL+"\n")
	d.WaitState(plain.URL, "healthy")
	wantFrom(t, d.Chat(hello), plain)
}
