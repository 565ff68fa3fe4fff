package e2e

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"warmpath/benchmarks/engine"
)

// promptRoute is a route that carries a prompt. Its body has TEXT or IDS in the prompt's place,
// and TURNS where a conversation goes on.
type promptRoute struct{ path, members string }

const userMessage = `"messages":[{"role":"user","content":"TEXT"}TURNS],"max_tokens":2`

var promptRoutes = map[engine.Flavor][]promptRoute{
	engine.VLLM: {
		{chatPath, userMessage},
		{"/v1/completions", `"prompt":"TEXT"`},
		{"/v1/completions", `"prompt":[IDS]`},
		{"/v1/completions", `"prompt":["TEXT","second"]`},
		{"/v1/responses", `"instructions":"Be brief.","input":"TEXT"`},
		{"/v1/responses", `"input":[{"role":"user","content":[{"type":"input_text","text":"TEXT"}]}TURNS]`},
		{"/v1/messages", `"system":"Be brief.",` + userMessage},
		{"/v1/embeddings", `"input":["TEXT"]`},
		{"/v2/embed", `"texts":["TEXT"]`},
		{"/pooling", `"input":"TEXT"`},
		{"/classify", `"input":"TEXT"`},
		{"/rerank", `"query":"TEXT","documents":["a","b"]`},
		{"/v1/rerank", `"query":"TEXT","documents":["a","b"]`},
		{"/v2/rerank", `"query":"TEXT","documents":["a","b"]`},
		{"/score", `"text_1":"TEXT","text_2":["a"]`},
		{"/v1/score", `"text_1":"TEXT","text_2":["a"]`},
		{"/invocations", userMessage},
		{"/invocations", `"prompt":"TEXT"`},
		{"/invocations", `"input":"TEXT"`},
		{"/inference/v1/generate", `"token_ids":[IDS],"sampling_params":{"max_tokens":2}`},
	},
	engine.SGLang:   {{"/generate", `"text":"TEXT"`}, {"/generate", `"input_ids":[IDS]`}, {"/v1/classify", `"input":"TEXT"`}},
	engine.LlamaCpp: {{"/completion", `"prompt":"TEXT"`}, {"/completions", `"prompt":"TEXT"`}},
}

// body gives a prompt of its own for each seed. More of it shares the start and adds to the end.
func (r promptRoute) body(seed, more int) string {
	turns := strings.Repeat(`,{"role":"assistant","content":"Yes."},{"role":"user","content":"Go on."}`, more/20)
	if strings.Contains(r.members, "TURNS") {
		more = 0
	}
	text, ids := strings.Repeat(fmt.Sprintf("topic %d. ", seed), 400+more), strings.Repeat(fmt.Sprint(seed, ","), 1000+more)+"1"
	return `{"model":"demo",` + strings.NewReplacer("TEXT", text, "IDS", ids, "TURNS", turns).Replace(r.members) + "}"
}

func TestEveryPromptRouteIsForwardedWithAffinity(t *testing.T) {
	t.Parallel()
	for flavor, routes := range promptRoutes {
		engines := startEngines(t, 4, engine.Options{Flavor: flavor})
		d := front(t, rareProbes, urls(engines...)...)
		for i, route := range routes {
			t.Run(string(flavor)+route.path, func(t *testing.T) {
				first := d.Post(route.path, route.body(i, 0))
				wantStatus(t, first, 200)
				for more := 1; more < 4; more++ {
					a := d.Post(route.path, route.body(i, 20*more))
					if wantStatus(t, a, 200); a.Endpoint() != first.Endpoint() || strings.HasSuffix(a.Header.Get("X-Warmpath-Route"), "cached_tokens=0") {
						t.Fatalf("a longer prompt went to %s (%s), and the first to %s", a.Endpoint(), a.Header.Get("X-Warmpath-Route"), first.Endpoint())
					}
				}
				for _, e := range engines {
					if last := e.Last(); e.URL == first.Endpoint() && (last.Path != route.path || string(last.Body) != route.body(i, 60)) {
						t.Errorf("the engine got %s with %.100s", last.Path, last.Body)
					}
				}
			})
		}
	}
}

func TestEveryRouteCountsAsLoad(t *testing.T) {
	t.Parallel()
	for flavor, routes := range promptRoutes {
		e := startEngine(t, engine.Options{Flavor: flavor})
		d := front(t, "scheduler: {max_hold: 0}", e.URL)
		routes = append(routes[:len(routes):len(routes)], promptRoute{"/v1/messages/count_tokens", userMessage},
			promptRoute{"/tokenize", `"prompt":"TEXT"`}, promptRoute{"/detokenize", `"tokens":[IDS]`})
		e.Inject(engine.Fault{Hang: true})
		e.Inject(engine.Fault{Hang: true, Path: "/tokenize"})
		form, contentType := audioForm(t, "demo", "sound")
		held := []pending{begin(t, d, "/v1/audio/transcriptions", form, "Content-Type", contentType)}
		for i, route := range routes {
			held = append(held, begin(t, d, route.path, route.body(i, 0)))
		}
		waitLoad(t, d, e.URL, len(held))
		e.ClearFaults()
		for _, request := range held {
			wantStatus(t, request.wait(), 200)
		}
	}
}

func audioForm(t *testing.T, model, audio string) (body, contentType string) {
	var out bytes.Buffer
	form := multipart.NewWriter(&out)
	// The model comes after the file, as some clients send it.
	file, _ := form.CreateFormFile("file", "speech.wav")
	fmt.Fprint(file, audio)
	if form.WriteField("model", model) != nil || form.Close() != nil {
		t.Fatal("can't build the form")
	}
	return out.String(), form.FormDataContentType()
}

func TestMultipartAudioIsRoutedByItsModel(t *testing.T) {
	t.Parallel()
	text, speech := startEngine(t, engine.Options{}), startEngine(t, engine.Options{Models: []string{"whisper"}})
	d := front(t, inTurn+"aliases: {whisper-1: whisper}", text.URL, speech.URL)
	noise := make([]byte, 2<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	audio := string(noise) + "\r\n--\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\ndemo\r\n"

	var transcript string
	for _, path := range []string{"/v1/audio/transcriptions", "/v1/audio/translations"} {
		body, contentType := audioForm(t, "whisper", audio)
		a := d.Post(path, body, "Content-Type", contentType)
		if wantFrom(t, a, speech); string(speech.Last().Body) != body {
			t.Errorf("%s: the form changed on its way", path)
		}
		transcript = a.Body
	}
	body, contentType := audioForm(t, "whisper-1", audio)
	if a := d.Post("/v1/audio/transcriptions", body, "Content-Type", contentType); a.Body != transcript {
		t.Errorf("through an alias: got %s, want %s", show(a), transcript)
	}
	wantRefusal(t, d.Post("/v1/audio/transcriptions", body[:len(body)/2], "Content-Type", contentType), 400, "multipart")
	wantRefusal(t, d.Post("/v1/audio/transcriptions", `{"model":"whisper"}`), 400, "multipart/form-data")
	body, contentType = audioForm(t, "unheard-of", "sound")
	wantRefusal(t, d.Post("/v1/audio/transcriptions", body, "Content-Type", contentType), 404, "whisper")
	wantUntouched(t, text)
}

func openRealtime(t *testing.T, d *balancer, query string) *websocket.Conn {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	conn, _, err := websocket.Dial(ctx, d.URL+"/v1/realtime"+query, &websocket.DialOptions{HTTPClient: d.Client}) //nolint:bodyclose // Dial owns it.
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.CloseNow() })
	conn.SetReadLimit(-1)
	if _, greeting, err := conn.Read(ctx); err != nil || !bytes.Contains(greeting, []byte("session.created")) {
		t.Fatalf("got %q and %v, want the engine's greeting", greeting, err)
	}
	return conn
}

func wantEcho(t *testing.T, conn *websocket.Conn, size int) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	message := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(message)
	if err := conn.Write(ctx, websocket.MessageBinary, message); err != nil {
		t.Fatal(err)
	}
	if _, echo, err := conn.Read(ctx); err != nil || !bytes.Equal(echo, message) {
		t.Fatalf("sent %d bytes, got %d and %v", size, len(echo), err)
	}
}

func TestRealtimeWebSocket(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		text, voice := startEngine(t, engine.Options{}), startEngine(t, engine.Options{Models: []string{"voice"}})
		d := front(t, "aliases: {speaker: voice}", text.URL, voice.URL)
		conn := openRealtime(t, d, "?model=voice")
		for _, size := range []int{1, 200, 70_000, 2 << 20} {
			wantEcho(t, conn, size)
		}
		waitLoad(t, d, voice.URL, 1)
		if err := conn.Close(websocket.StatusNormalClosure, ""); err != nil {
			t.Errorf("the closing handshake: %v", err)
		}
		waitLoad(t, d, voice.URL, 0)

		_ = openRealtime(t, d, "?model=speaker").CloseNow()
		eventually(t, "the engine to see the client go", func() bool { return voice.Inflight() == 0 })
		if uri := voice.Last().URI; uri != "/v1/realtime?model=voice" {
			t.Errorf("through an alias the engine was asked for %s", uri)
		}
		wantRefusal(t, d.Do(http.MethodGet, d.URL+"/v1/realtime?model=voice", ""), 400, "WebSocket")
		wantUntouched(t, text)

		conn = openRealtime(t, d, "?model=voice")
		voice.Close()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		if _, _, err := conn.Read(ctx); err == nil || ctx.Err() != nil {
			t.Errorf("the session outlived its engine: %v", err)
		}
	})
}

// An engine that declines a handshake must not leave a tunnel through which any route could be asked for.
func TestDeclinedUpgradeOpensNoTunnel(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	const upgrade, control = "Connection: Upgrade\r\nUpgrade: websocket", "POST /reset_prefix_cache HTTP/1.1\r\nHost: x\r\n\r\n"
	for _, request := range []string{"GET /v1/realtime HTTP/1.1\r\nHost: x\r\n" + upgrade + "\r\n\r\n", post(say("hi").JSON(), upgrade)} {
		client := dial(t, d).send(request + control)
		if a := client.answer(); a.Err != nil || a.Status == http.StatusSwitchingProtocols {
			t.Fatalf("got %s", show(a))
		}
		wantRefusal(t, client.answer(), 404)
	}
	if seen := e.Seen("/reset_prefix_cache"); len(seen) > 0 || e.Last().Header.Get("Upgrade") != "" {
		t.Errorf("the engine got %d control requests, and a chat with %v", len(seen), e.Last().Header)
	}
}

func TestControlRoutesAreUnreachableHoweverSpelt(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "extra_routes: [GET /tokenizer_info]", e.URL)
	targets := strings.Fields(`/collective_rpc /sleep /wake_up /pause /abort_requests /inference/v1/abort_requests /start_profile
		/v1/load_lora_adapter /v1/unload_lora_adapter /update_weights /server_info /flush_cache /update_weights_from_disk
		/slots /slots/0 /props /lora-adapters /metrics /openapi.json /docs /sim/reboot /api/endpoints /
		/v1/responses/ /v1/responses/.. /v1/responses/../cancel /v1/responses/%2e%2e/cancel /v1/responses/a/b /v1/responses/a%2Fb`)
	for _, spelling := range strings.Fields(`/X //X /X/ /./X /X?/v1/chat/completions /X#/v1/chat/completions /X;/v1/completions /%2FX
		/v1/../X /v1/chat/completions/../../../X /v1/chat/completions/%2e%2e/%2e%2e/%2e%2e/X /v1/chat/completions%2f..%2f..%2f..%2fX
		/v1/responses/../../X /v1/responses/..%2f..%2fX /v1/responses/..%252f..%252fX /v1/responses/..\..\X /v1/responses/../../X?/cancel
		/v1/responses/id%3F/../../../X/cancel /v1/models/../../X /tokenizer_info/../X /v1/completions%00/../../X /v1/completions/..;/..;/X`) {
		targets = append(targets, strings.ReplaceAll(spelling, "X", "reset_prefix_cache"))
	}
	targets = append(targets, "/RESET_PREFIX_CACHE", "/%72eset_prefix_cache", e.URL+"/reset_prefix_cache", e.URL+"/v1/completions/../../reset_prefix_cache")
	client := dial(t, d)
	for _, target := range targets {
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			a := client.send(method + " " + target + " HTTP/1.1\r\nHost: x\r\n\r\n").answer()
			if a.Status != 404 && (a.Status != 405 || !strings.HasPrefix(target, "/v1/models/")) {
				t.Errorf("%s %s: %s", method, target, show(a))
			}
		}
	}
	// The id of a stored response also becomes a path, when its owner is searched for.
	other := startEngine(t, engine.Options{})
	front(t, "", e.URL, other.URL).Post("/v1/responses", `{"model":"demo","input":"hi","previous_response_id":"../../reset_prefix_cache"}`)
	for _, r := range append(e.Requests(), other.Requests()...) {
		if r.URI != "/v1/responses" {
			t.Errorf("an engine was sent %s %s", r.Method, r.URI)
		}
	}
}

func TestWrongMethodReachesNoEngine(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	for _, method := range []string{http.MethodGet, http.MethodPut, http.MethodDelete, http.MethodOptions} {
		a := d.Do(method, d.URL+chatPath, "")
		if wantRefusal(t, a, 405, "POST"); a.Header.Get("Allow") != "POST" {
			t.Errorf("%s: Allow is %q", method, a.Header.Get("Allow"))
		}
	}
	wantStatus(t, d.Do(http.MethodHead, d.URL+chatPath, ""), 405)
	mustChat(t, d, say("the connection is still in step"))
	if e.Count() != 1 {
		t.Errorf("the engine got %d requests, want 1", e.Count())
	}
}

func TestConfigAllowsMoreRoutes(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	wantRefusal(t, d.Do(http.MethodGet, d.URL+"/tokenizer_info", ""), 404, "/tokenizer_info")
	if err := d.Reload("extra_routes: [GET /tokenizer_info]"); err != nil {
		t.Fatal(err)
	}
	wantRefusal(t, d.Post("/tokenizer_info", "{}"), 404)
	wantUntouched(t, e)
	if a := d.Do(http.MethodGet, d.URL+"/tokenizer_info", ""); !strings.Contains(a.Body, "SimulatedTokenizer") {
		t.Errorf("got %s", show(a))
	}
}

func TestMessagesErrorsUseAnthropicsEnvelope(t *testing.T) {
	t.Parallel()
	d := front(t, "", startEngine(t, engine.Options{}).URL)
	for _, path := range []string{"/v1/messages", "/v1/messages/count_tokens"} {
		for body, kind := range map[string]string{`{"model":"z"}`: "not_found_error", `{`: "invalid_request_error"} {
			var got struct {
				Type  string
				Error struct{ Type, Message string }
			}
			if a := d.Post(path, body); !a.Decode(&got) || got.Type != "error" || got.Error.Type != kind || got.Error.Message == "" {
				t.Errorf("%s with %s: got %s, want a %s", path, body, show(a), kind)
			}
		}
	}
}

func TestOneSettingHidesTheRoutingHeaders(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "clients: {hide_routing: true}\n"+rareProbes, e.URL)
	served := mustChat(t, d, say("hi"))
	e.Close()
	for _, a := range []answer{served, d.Chat(say("hi"))} {
		if all := fmt.Sprint(a.Header, a.Body); strings.Contains(all, "X-Warmpath") || strings.Contains(all, e.Addr) || a.Header.Get("X-Request-Id") == "" {
			t.Errorf("got %s", all)
		}
	}
}

func TestQuestionsAboutOneDocumentFindItsCache(t *testing.T) {
	t.Parallel()
	d := front(t, rareProbes, urls(startEngines(t, 4, engine.Options{})...)...)
	for document := range 8 {
		text := strings.Repeat(fmt.Sprintf("Document %d. ", document), 4000)
		first := mustChat(t, d, say(text+"Who wrote it?"))
		second := say(text + "When?")
		if a := mustChat(t, d, second); a.Endpoint() != first.Endpoint() {
			t.Errorf("on an idle fleet, the second question about document %d went to a cold engine", document)
		}
	}
}
