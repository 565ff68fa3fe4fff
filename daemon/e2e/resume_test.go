package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"warmpath/benchmarks/demo"
	"warmpath/benchmarks/engine"
)

const resuming = "streams: {resume: true}\nbreaker: {failures: 100}\n"

// stories holds a streamed request for each route that can be continued.
var stories = map[string]string{
	chatPath:        streamed(say("Tell a story.")).JSON(),
	completionsPath: `{"model":"demo","prompt":"Once upon a time","max_tokens":8,"stream":true,"stream_options":{"include_usage":true}}`,
}

func resumed(d *balancer, outcome string) int {
	return int(d.Metric("warmpath_streams_resumed_total", `outcome="`+outcome+`"`))
}

// varying is what two answers to one request may differ in.
var varying = regexp.MustCompile(`"created":\d+|"cached_tokens":\d+|,"timings":\{[^}]*\}`)

// wantSameStream compares a stream with the one that a sound engine gives the same request without a balancer.
func wantSameStream(t *testing.T, d *balancer, got answer, flavor engine.Flavor, path, body string) {
	t.Helper()
	direct := d.Do(http.MethodPost, startEngine(t, engine.Options{Flavor: flavor}).URL+path, body, "X-Request-Id", got.Header.Get("X-Request-Id"))
	text := strings.NewReplacer(`,"prompt_token_ids":null`, "", `,"token_ids":null`, "").Replace(got.Body)
	if got.Err != nil || varying.ReplaceAllString(text, "") != varying.ReplaceAllString(direct.Body, "") {
		t.Fatalf("the client got %v and\n%s\nwant\n%s", got.Err, got.Body, direct.Body)
	}
}

// addressesOf makes several endpoints of one engine, so that its faults hit them in whatever order they are tried.
func addressesOf(t *testing.T, e *engine.Server, n int) (addresses []string) {
	target, err := url.Parse(e.URL)
	must(t, err)
	relay := httputil.NewSingleHostReverseProxy(target)
	relay.ErrorLog = log.New(io.Discard, "", 0)
	for range n {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// Otherwise the response's head closes the request's body, which the relay may still be reading.
			_ = http.NewResponseController(w).EnableFullDuplex()
			relay.ServeHTTP(w, r)
		}))
		t.Cleanup(server.Close)
		addresses = append(addresses, server.URL)
	}
	return addresses
}

func TestAStreamOutlivesItsEngines(t *testing.T) {
	t.Parallel()
	for _, flavor := range []engine.Flavor{engine.VLLM, engine.SGLang, engine.LlamaCpp} {
		for name, fault := range map[string]engine.Fault{"cut": {Cut: true}, "error event": {ErrorEvent: true}, "silence": {Stall: true}} {
			if fault.Stall && flavor != engine.VLLM {
				continue
			}
			t.Run(fmt.Sprint(flavor, " ", name), func(t *testing.T) {
				t.Parallel()
				e := startEngine(t, engine.Options{Flavor: flavor})
				yaml := resuming + "log: {level: debug}\n"
				if fault.Stall {
					yaml += "timeouts: {idle: 2s}"
				}
				d := front(t, yaml, addressesOf(t, e, 3)...)
				for path, body := range stories {
					fault.Path, fault.AfterTokens, fault.Count = path, 3, 2
					e.Inject(fault)
					wantSameStream(t, d, d.Post(path, body), flavor, path, body)
				}
				if got := resumed(d, "resumed"); got != 4 {
					t.Errorf("%d streams were resumed, want two twice", got)
				}
			})
		}
	}
}

func TestACompletionThatOpensWithASpecialTokenGoesOn(t *testing.T) {
	t.Parallel()
	encoder := openDemoEncoder(t, t.TempDir())
	e := startEngine(t, engine.Options{Tokenize: demo.Tokenize(encoder), Detokenize: encoder.Decode})
	d := front(t, resuming, addressesOf(t, e, 2)...)
	e.Inject(engine.Fault{Path: completionsPath, Cut: true, AfterTokens: 3, Count: 1})
	if a := d.Post(completionsPath, stories[completionsPath]); a.Err != nil || resumed(d, "resumed") != 1 {
		t.Errorf("got %s", show(a))
	}
}

func TestASplitsStreamGoesOnFromAnotherDecodeEngine(t *testing.T) {
	t.Parallel()
	link := new(engine.Link)
	prefill, decode := startEngine(t, engine.Options{Link: link, Role: engine.Prefill}), startEngine(t, engine.Options{Link: link, Role: engine.Decode})
	yaml := fmt.Sprintf("%sendpoints:\n  - {url: %s, role: prefill}\n", resuming, prefill.URL)
	decodes := addressesOf(t, decode, 2)
	for _, address := range decodes {
		yaml += fmt.Sprintf("  - {url: %s, role: decode}\n", address)
	}
	d := front(t, yaml)
	for path, body := range stories {
		decode.Inject(engine.Fault{Path: path, AfterTokens: 3, Cut: true, Count: 1})
		wantSameStream(t, d, d.Post(path, body), engine.VLLM, path, body)
		// The prefill's blocks can be fetched only once.
		if seen := decode.Seen(path); len(prefill.Seen(path)) != 1 || len(seen) != 2 || !seen[0].Transferred || strings.Contains(string(seen[1].Body), "remote") {
			t.Errorf("%s: the prefill had %d requests, and the decodes %+v", path, len(prefill.Seen(path)), seen)
		}
	}
	for _, address := range append(decodes, prefill.URL) {
		waitLoad(t, d, address, 0)
	}
	wantBlameless(t, d, prefill.URL)
}

func TestSGLangsSplitIsNotFollowed(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "sglang", 2, engine.Options{}, resuming)
	for _, e := range h.decode {
		e.Inject(engine.Fault{Path: chatPath, AfterTokens: 3, Cut: true})
	}
	got := h.Post(chatPath, stories[chatPath])
	if got.Err == nil || got.Text() != engine.Reply("Tell a story.", 3) || resumed(h.balancer, "not_resumable") != 1 {
		t.Errorf("the client got %s", show(got))
	}
}

func TestAContinuationStaysItsTenants(t *testing.T) {
	t.Parallel()
	const policy = resuming + "aliases: {assistant: demo}\nmodels: {demo: {fallback: [other]}}\n" +
		"tenants: {product: {models: [assistant], isolate: true, max_requests: 1, requests_per_minute: 1}}\n"
	for _, flavor := range []engine.Flavor{engine.VLLM, engine.SGLang, engine.LlamaCpp} {
		t.Run(string(flavor), func(t *testing.T) {
			t.Parallel()
			e, other := startEngine(t, engine.Options{Flavor: flavor}), startEngine(t, engine.Options{Flavor: flavor, Models: []string{"other"}})
			d := frontTeams(t, policy, append(addressesOf(t, e, 2), other.URL)...)
			if flavor == engine.VLLM {
				d = speakHTTP2(d)
			}
			c := forModel("assistant", streamed(say("Tell a story.")))
			lift := e.Inject(engine.Fault{Path: chatPath, AfterTokens: 3, Stall: true, Cut: true, Count: 1})
			finish := startStream(t, d, c.JSON(), product...)
			// After any change of the fleet, the continuation is planned anew.
			_, err := d.Admin.Drain(t.Context(), other.URL)
			must(t, err)
			_, err = d.Admin.Undrain(t.Context(), other.URL)
			must(t, err)
			lift()
			wantReply(t, finish(), c)

			seen := e.Seen(chatPath)
			if len(seen) != 2 {
				t.Fatalf("the engine had %d requests", len(seen))
			}
			first, second := fields(t, seen[0].Body), fields(t, seen[1].Body)
			if first["cache_salt"] == "" || second["cache_salt"] != first["cache_salt"] || second["model"] != `"demo"` || seen[1].Header.Get("Authorization") != "" {
				t.Errorf("after %s the engine got %s with %v", seen[0].Body, seen[1].Body, seen[1].Header)
			}
			wantUntouched(t, other)
			waitOpen(t, d, "product", 0)
			for kind, tokens := range map[string]int{"prompt": seen[0].PromptTokens, "output": c.MaxTokens} {
				eventually(t, fmt.Sprint(tokens, " ", kind, " tokens"), func() bool {
					return int(d.Metric("warmpath_tenant_tokens_total", `{tenant="product",model="demo",kind="`+kind+`"}`)) == tokens
				})
			}
		})
	}
}

func TestAStreamThatCannotGoOnIsCutAsEver(t *testing.T) {
	t.Parallel()
	story := streamed(chat{Turns: []string{"Tell a story."}, MaxTokens: 20}).JSON()
	cut := engine.Fault{AfterTokens: 3, Cut: true}
	for name, c := range map[string]struct {
		yaml, path, body, outcome string
		tokens                    int
	}{
		"several samples":   {resuming, chatPath, with(story, `"n":2`), "not_resumable", 3},
		"structured output": {resuming, chatPath, with(story, `"response_format":{"type":"json_object"}`), "not_resumable", 3},
		"Messages":          {resuming, "/v1/messages", story, "not_resumable", 0},
		"no more attempts":  {resuming + "retries: {attempts: 2}", chatPath, story, "no_endpoint", 6},
		"no room":           {resuming + "limits: {body_bytes: 64KiB, buffered_bytes: 64KiB}", chatPath, story + strings.Repeat(" ", 20<<10), "no_room", 3},
		"no setting":        {"", chatPath, story, "", 3},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			engines := startEngines(t, 3, engine.Options{})
			for _, e := range engines {
				cut := cut
				cut.Path = c.path
				e.Inject(cut)
			}
			d := front(t, c.yaml, urls(engines...)...)
			got := d.Post(c.path, c.body)
			if got.Status != http.StatusOK || got.Err == nil || got.Text() != engine.Reply("Tell a story.", c.tokens) || strings.Contains(got.Body, `_ids":[`) {
				t.Errorf("the client got %s", show(got))
			}
			if c.outcome != "" && resumed(d, c.outcome) != 1 {
				t.Errorf("it was not counted as %s", c.outcome)
			}
			for _, e := range engines {
				if c.yaml == "" && e.Count() > 0 && string(e.Last().Body) != c.body {
					t.Errorf("the engine got %s", e.Last().Body)
				}
			}
		})
	}
}

func TestAnErrorEventReachesTheClientIfNoEngineGoesOn(t *testing.T) {
	t.Parallel()
	failing, other := startEngine(t, engine.Options{}), startEngine(t, engine.Options{Models: []string{"other"}})
	llama := startEngine(t, engine.Options{Flavor: engine.LlamaCpp})
	failing.Inject(engine.Fault{AfterTokens: 3, ErrorEvent: true, Pause: patience})
	// Neither another make nor another model can continue it.
	d := front(t, resuming+"models: {demo: {fallback: [other]}}", urls(failing, other, llama)...)
	_, err := d.Admin.Drain(t.Context(), llama.URL)
	must(t, err)
	finish := startStream(t, d, streamed(say("Hi")).JSON())
	_, err = d.Admin.Undrain(t.Context(), llama.URL)
	must(t, err)
	failing.ClearFaults()
	if got := finish(); got.Err != nil || !strings.Contains(got.Body, "Injected fault") || !strings.HasSuffix(got.Body, "data: [DONE]\n\n") || got.Text() != engine.Reply("Hi", 3) {
		t.Errorf("the client got %s", show(got))
	}
	wantUntouched(t, other, llama)
}

// startStream returns once a chat has its first event.
func startStream(t *testing.T, d *balancer, body string, header ...string) (finish func() answer) {
	response, err := d.Open(t.Context(), http.MethodPost, d.URL+chatPath, body, header...)
	must(t, err)
	t.Cleanup(func() { response.Body.Close() })
	events := bufio.NewReader(response.Body)
	_, err = events.Peek(1)
	must(t, err)
	return func() answer {
		rest, err := io.ReadAll(events)
		return answer{Status: response.StatusCode, Header: response.Header, Body: string(rest), Err: err}
	}
}

func TestDrainMovesStreams(t *testing.T) {
	t.Parallel()
	fleet := startEngines(t, 2, engine.Options{})
	fleet[0].Inject(engine.Fault{Path: chatPath, AfterTokens: 3, Stall: true})
	b := install(t, fmt.Sprintf("endpoints: [%s, %s]\n", fleet[0].URL, fleet[1].URL))
	if output, err := b.Command("drain", fleet[0].URL, "--move").CombinedOutput(); err == nil || !strings.Contains(string(output), "needs streams.resume") {
		t.Fatalf("without the setting: %v: %s", err, output)
	}
	must(t, b.Reload(resuming+fmt.Sprintf("endpoints: [%s, %s]\n", fleet[0].URL, fleet[1].URL)))
	b.Run("drain", fleet[1].URL)
	body := streamed(say("Tell a story.")).JSON()
	finish := startStream(t, b, body)
	b.Run("undrain", fleet[1].URL)

	// The process that an upgrade replaced moves its streams too.
	b.Run("upgrade")
	b.Run("drain", fleet[0].URL, "--move", "--wait")
	wantSameStream(t, b, finish(), engine.VLLM, chatPath, body)
	eventually(t, "the drained engine to stop generating", func() bool { return fleet[0].Inflight() == 0 })
}

func TestAStreamThatCannotMoveFinishesWhereItIs(t *testing.T) {
	t.Parallel()
	engines := startEngines(t, 2, engine.Options{})
	release := engines[0].Inject(engine.Fault{Path: chatPath, AfterTokens: 3, Stall: true})
	// This engine begins the answer again, as one would that ignores the ids.
	again, err := json.Marshal(map[string]any{"prompt_token_ids": []int{1}, "choices": []any{map[string]any{"delta": map[string]string{"content": "wrong"}}}})
	must(t, err)
	engines[1].Inject(engine.Fault{Path: chatPath, Raw: "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: " + string(again) + "\n\n"})
	d := front(t, resuming, urls(engines...)...)
	_, err = d.Admin.Drain(t.Context(), engines[1].URL)
	must(t, err)
	body := streamed(say("Tell a story.")).JSON()
	finish := startStream(t, d, body)
	_, err = d.Admin.Undrain(t.Context(), engines[1].URL)
	must(t, err)
	_, err = d.Admin.DrainAndMove(t.Context(), engines[0].URL)
	must(t, err)
	eventually(t, "the move to be tried", func() bool { return len(engines[1].Seen(chatPath)) == 1 })
	release()
	wantSameStream(t, d, finish(), engine.VLLM, chatPath, body)
	if d.Metric("warmpath_streams_resumed_total") != 0 {
		t.Error("a stream that stayed was counted")
	}
}

func TestAStreamDoesNotQueueToMove(t *testing.T) {
	t.Parallel()
	engines := startEngines(t, 2, engine.Options{Timing: engine.Paced(20 * time.Millisecond)})
	d := front(t, resuming+"endpoint_defaults: {max_requests: 1}\nqueue: {timeout: 1h}", urls(engines...)...)
	_, err := d.Admin.Drain(t.Context(), engines[0].URL)
	must(t, err)
	defer holdStream(t, d, engines[1], "demo")()
	_, err = d.Admin.Undrain(t.Context(), engines[0].URL)
	must(t, err)
	lift := engines[0].Inject(engine.Fault{Path: chatPath, AfterTokens: 3, Stall: true})
	finish := startStream(t, d, stories[chatPath])
	_, err = d.Admin.DrainAndMove(t.Context(), engines[0].URL)
	must(t, err)
	lift()
	waitLoad(t, d, engines[0].URL, 0)
	wantSameStream(t, d, finish(), engine.VLLM, chatPath, stories[chatPath])
}

func TestASilentStreamWithNowhereToMoveTimesOut(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	e.Inject(engine.Fault{Path: chatPath, AfterTokens: 3, Stall: true})
	// The move is tried each second.
	d := front(t, resuming+"timeouts: {idle: 2500ms}", e.URL)
	finish := startStream(t, d, stories[chatPath])
	_, err := d.Admin.DrainAndMove(t.Context(), e.URL)
	must(t, err)
	eventually(t, "the stream to be given up", func() bool { return resumed(d, "no_endpoint") == 1 })
	if got := finish(); got.Err == nil || got.Text() != engine.Reply("Tell a story.", 3) {
		t.Errorf("the client got %s", show(got))
	}
}

func TestAClientCanLeaveWhileItsStreamIsResumed(t *testing.T) {
	t.Parallel()
	engines := startEngines(t, 2, engine.Options{})
	engines[0].Inject(engine.Fault{Path: chatPath, AfterTokens: 3, Stall: true, Cut: true})
	engines[1].Inject(engine.Fault{Path: chatPath, Stall: true})
	d := front(t, resuming, urls(engines...)...)
	_, err := d.Admin.Drain(t.Context(), engines[1].URL)
	must(t, err)
	request := begin(t, d, chatPath, streamed(say("Hi")).JSON())
	eventually(t, "the answer to begin", func() bool { return d.Metric("warmpath_loop_streams") == 1 })
	_, err = d.Admin.Undrain(t.Context(), engines[1].URL)
	must(t, err)
	engines[0].ClearFaults()
	eventually(t, "the second engine to have it", func() bool { return len(engines[1].Seen(chatPath)) == 1 })
	request.leave()
	eventually(t, "it to stop generating", func() bool { return engines[1].Inflight() == 0 })
	waitLoad(t, d, engines[1].URL, 0)
	wantBlameless(t, d, engines[1].URL)
}
