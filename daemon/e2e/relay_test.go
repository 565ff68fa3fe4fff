package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
)

func TestChatAndCompletionsStreamedOrNot(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		d := front(t, "", urls(startEngines(t, 2, engine.Options{})...)...)
		for _, c := range []chat{say("hello"), streamed(say("hello"))} {
			a := mustChat(t, d, c)
			for _, name := range []string{"X-Request-Id", "X-Warmpath-Endpoint", "X-Warmpath-Route"} {
				if a.Header.Get(name) == "" {
					t.Errorf("%s is missing from %v", name, a.Header)
				}
			}
			a = d.Post("/v1/completions", fmt.Sprintf(`{"model":"demo","prompt":"hello","max_tokens":1,"stream":%t}`, c.Stream))
			if wantStatus(t, a, 200); !strings.Contains(a.Body, engine.Reply("hello", 1)) || c.Stream != strings.HasSuffix(a.Body, "[DONE]\n\n") {
				t.Errorf("completion, streamed %t: %s", c.Stream, show(a))
			}
		}
	})
}

func TestConnectionsAreKeptOnBothSides(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{KeepAlive: time.Hour})
		client := dial(t, front(t, "timeouts: {keep_alive: 1h}", e.URL))
		for i := range 20 {
			c := say(fmt.Sprint("turn ", i))
			c.Stream = i%2 == 0
			wantReply(t, client.send(post(c.JSON())).answer(), c)
		}
		for i, r := range e.Requests() {
			if r.RemoteAddr != e.Last().RemoteAddr {
				t.Fatalf("request %d came from %s, and the last from %s", i, r.RemoteAddr, e.Last().RemoteAddr)
			}
		}
	})
}

func TestBodyArrivesByteForByte(t *testing.T) {
	const body = " {\n\t\"return_token_ids\" : true, \"reasoning_effort\":\"xhigh\", \"invented\":{\"b\":[1.0,1e3,-0,12345678901234567890123],\"a\":null}," +
		`"tools":[{"type":"function","function":{"name":"f","parameters":{"properties":{"z":{},"a":{},"m":{}}}}}],` +
		`"messages":[{"role":"user","content":"caf\u00e9 \/ 日本 <b> \ud83d\ude00"}],"model":"demo"}` + "\r\n"
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "aliases: {nickname: demo}", e.URL)
		for _, sent := range []string{body, strings.Replace(body, `"demo"`, `"nickname"`, 1)} {
			wantStatus(t, d.Post(chatPath+"?b=2&a=%31", sent), 200)
			if got := e.Last(); string(got.Body) != body || got.URI != chatPath+"?b=2&a=%31" {
				t.Errorf("the engine got %s with\n%s\nwant\n%s", got.URI, got.Body, body)
			}
		}
	})
}

func TestEndToEndHeadersPassAndOthersStop(t *testing.T) {
	const trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		e.Inject(engine.Fault{Header: http.Header{"X-Engine": {"a", "b"}, "Keep-Alive": {"timeout=5"}}})
		a := dial(t, front(t, "", e.URL)).send(post(say("hi").JSON(),
			"X-Team: red", "x-team: blue", "traceparent: "+trace, "Authorization: Bearer theirs", "X-Request-Id: mine",
			"Connection: keep-alive, X-Hop", "X-Hop: 1", "Keep-Alive: timeout=9", "Proxy-Authorization: Basic eDp5", "TE: trailers")).answer()
		wantStatus(t, a, 200)
		for name, want := range map[string][]string{
			"X-Team": {"red", "blue"}, "Traceparent": {trace}, "Authorization": {"Bearer theirs"}, "X-Request-Id": {"mine"},
			"X-Hop": nil, "Keep-Alive": nil, "Proxy-Authorization": nil, "Te": nil,
		} {
			if got := e.Last().Header[name]; !slices.Equal(got, want) {
				t.Errorf("the engine got %s: %q, want %q", name, got, want)
			}
		}
		for name, want := range map[string][]string{"X-Engine": {"a", "b"}, "X-Request-Id": {"mine"}, "Keep-Alive": nil} {
			if got := a.Header[name]; !slices.Equal(got, want) {
				t.Errorf("the client got %s: %q, want %q", name, got, want)
			}
		}
	})
}

// The engine sends an event only once the client has the one before, so any buffering deadlocks.
func TestEachEventArrivesAtOnce(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		const events = 20
		received := make(chan struct{}, events)
		defer close(received)
		d := front(t, "", onTheWire(t, func(conn net.Conn, _ *http.Request) {
			fmt.Fprint(conn, streamHead)
			for i := range events {
				fmt.Fprint(conn, chunk(event(fmt.Sprint(i))))
				<-received
			}
			fmt.Fprint(conn, chunk(""))
		}))
		response := dial(t, d).send(post(streamed(say("hi")).JSON())).head()
		for i := range events {
			readExactly(t, response.Body, event(fmt.Sprint(i)))
			received <- struct{}{}
		}
		if rest, err := io.ReadAll(response.Body); len(rest) > 0 || err != nil {
			t.Errorf("the stream ended with %q and %v", rest, err)
		}
	})
}

func TestSlowReaderSlowsTheEngine(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		e.Inject(engine.Fault{FloodBytes: 1 << 30})
		d := front(t, "limits: {write_timeout: 1500ms}", e.URL)
		client := dial(t, d).send(post(streamed(say("hi")).JSON()))
		eventually(t, "the stalled stream to be closed", func() bool { return e.Last().Aborted })
		// The four socket buffers on the way can hold about 20 MiB.
		if flooded := e.FloodedBytes(); flooded == 0 || flooded > 48<<20 {
			t.Errorf("the engine wrote %d bytes to a client that read none", flooded)
		}
		if a := client.answer(); a.Err == nil {
			t.Errorf("the cut stream looks whole: %d bytes", len(a.Body))
		}
		wantBlameless(t, d, e.URL)
	})
}

func TestSlowReaderStillGetsEveryByte(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		e.Inject(engine.Fault{FloodBytes: 24 << 20, AfterTokens: 2})
		client := dial(t, front(t, "", e.URL)).send(post(streamed(say("hi")).JSON()))
		eventually(t, "the flood", func() bool { return e.FloodedBytes() > 0 })
		time.Sleep(200 * time.Millisecond)
		a := client.answer()
		wantStatus(t, a, 200)
		flood := event(strings.Repeat("x", 16<<10))
		size := int64(len(flood) + len(`"index":0,`))
		if got := strings.Count(a.Body, strings.Repeat("x", 16<<10)); int64(got)*size != e.FloodedBytes() || !strings.HasSuffix(a.Body, "[DONE]\n\n") {
			t.Errorf("got %d events of %d", got, e.FloodedBytes()/size)
		}
	})
}

func TestClientThatLeavesClosesTheEnginesConnection(t *testing.T) {
	ways := map[string]func(*wire){
		"close":      func(w *wire) { w.Close() },
		"half-close": func(w *wire) { _ = w.CloseWrite() },
		"reset":      func(w *wire) { _ = w.SetLinger(0); w.Close() },
	}
	moments := []struct {
		name  string
		chat  chat
		fault engine.Fault
	}{
		{"before the head", streamed(say("hi")), engine.Fault{Hang: true}},
		{"before the first token", streamed(say("hi")), engine.Fault{Stall: true}},
		{"mid-stream", streamed(say("hi")), engine.Fault{Stall: true, AfterTokens: 3}},
		{"not streamed", say("hi"), engine.Fault{Hang: true}},
		{"mid-body", say("hi"), engine.Fault{Stall: true}},
	}
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "", e.URL)
		for way, leave := range ways {
			for _, moment := range moments {
				lift, before := e.Inject(moment.fault), e.Count()
				client := dial(t, d).send(post(moment.chat.JSON()))
				eventually(t, "the request", func() bool { return e.Count() == before+1 })
				if moment.fault.AfterTokens > 0 {
					readExactly(t, client.head().Body, "data: ")
				}
				leave(client)
				eventually(t, "the engine to see a "+way+" "+moment.name, func() bool { return e.Last().Aborted })
				waitLoad(t, d, e.URL, 0)
				lift()
			}
		}
		if want := len(ways) * len(moments); e.Count() != want {
			t.Errorf("the engine got %d requests for the %d sent", e.Count(), want)
		}
		wantBlameless(t, d, e.URL)
	})
}

func TestCutResponseNeverLooksWhole(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		engines := startEngines(t, 2, engine.Options{})
		for _, e := range engines {
			e.Inject(engine.Fault{Cut: true, AfterTokens: 3})
		}
		d := front(t, "breaker: {failures: 100}", urls(engines...)...)
		sent := 0
		for _, version := range []string{"HTTP/1.1", "HTTP/1.0"} {
			for _, c := range []chat{streamed(say("hi")), say("hi")} {
				a := dial(t, d).send(strings.Replace(post(c.JSON()), "HTTP/1.1", version, 1)).answer()
				if sent++; a.Err == nil || isTimeout(a.Err) || strings.Contains(a.Body, "[DONE]") {
					t.Errorf("%s, streamed %t: %s", version, c.Stream, show(a))
				}
				if c.Stream && version == "HTTP/1.1" && a.Text() != engine.Reply("hi", 3) {
					t.Errorf("the events before the cut were lost: %s", show(a))
				}
			}
		}
		if got := engines[0].Count() + engines[1].Count(); got != sent {
			t.Errorf("the engines got %d requests for %d: some were replayed", got, sent)
		}
		eventually(t, "the failures to be counted", func() bool {
			return d.Metric("warmpath_responses_cut_total", `by="engine"`) == float64(sent) &&
				d.Metric("warmpath_endpoint_failures_total") == float64(sent)
		})
	})
}

func TestProperEndIsRelayedUnchanged(t *testing.T) {
	streams := []string{
		event("a") + event("b") + "data: [DONE]\n\n",
		event("a") + event("b"),
		event("a") + "data: {\"error\":{\"message\":\"out of memory\"}}\n\n",
		": ping\r\n\r\nevent: x\r\nid: 7\r\ndata: no blank line at the end",
	}
	onBothPaths(t, func(t *testing.T, front fronter) {
		url := onTheWire(t, func(conn net.Conn, r *http.Request) {
			fmt.Fprint(conn, streamHead, chunk(streams[len(r.URL.RawQuery)]), chunk(""))
		})
		d := front(t, "", url)
		for i, want := range streams {
			if a := d.Post(chatPath+"?"+strings.Repeat("i", i), streamed(say("hi")).JSON()); a.Err != nil || a.Body != want {
				t.Errorf("got %s, want %q", show(a), want)
			}
		}
		wantBlameless(t, d, url)
	})
}

func TestMalformedRequestsGet400AndTheDaemonCarriesOn(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "", e.URL)
		for request, cause := range map[string]string{
			"hello there\r\n\r\n":                          "request line",
			"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03": "TLS",
			"POST " + chatPath + " HTTP/2.0\r\n\r\n":       "version",
			"POST " + chatPath + " HTTP/1.1\r\n\r\n":       "Host",
			chatLine + "no colon\r\n\r\n":                  "colon",
			chatLine + "Content-Length: ten\r\n\r\n":       "Content-Length",
		} {
			client := dial(t, d).send(request)
			wantRefusal(t, client.answer(), 400, cause)
			client.wantClosed()
		}
		client := dial(t, d)
		for body, cause := range map[string]string{
			``:                                  "empty",
			`[]`:                                "object",
			`model=demo`:                        "object",
			`{"model":"demo"`:                   "JSON",
			`{"model":"demo",}`:                 "JSON",
			`{'model':'demo'}`:                  "JSON",
			`{"model":"demo"} {}`:               "follows",
			`{"model":"demo","messages":[1 2]}`: "JSON",
			`{"model":"demo","a":"\q"}`:         "JSON",
			"{\"model\":\"demo\",\"a\":\"\n\"}": "JSON",
			`{"model":"demo","a":tru}`:          "JSON",
			`{"model":7}`:                       "model",
		} {
			wantRefusal(t, client.send(post(body)).answer(), 400, cause)
		}
		wantUntouched(t, e)
		wantReply(t, client.send(post(say("hi").JSON())).answer(), say("hi"))
	})
}

func withImage(bytes int) string {
	return `{"model":"demo","max_tokens":8,"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:image/png;base64,` +
		strings.Repeat("A", bytes) + `"}}]},{"role":"user","content":"hi"}]}`
}

func TestLargeBodyPassesAndOneOverTheLimitGets413(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "", e.URL)
		wantRefusal(t, dial(t, d).send(chatLine+"Content-Length: 67108865\r\n\r\n").answer(), 413, "67108864")
		large := withImage(9 << 20)
		if wantReply(t, d.Post(chatPath, large), say("hi")); string(e.Last().Body) != large {
			t.Error("the large body changed on its way")
		}

		if err := d.Reload("limits: {body_bytes: 1MiB}"); err != nil {
			t.Fatal(err)
		}
		// These clients write everything before they read, as Python's do.
		wantRefusal(t, dial(t, d).send(post(large)).answer(), 413, "1048576")
		wantRefusal(t, dial(t, d).send(chatLine+"Transfer-Encoding: chunked\r\n\r\n"+chunk(large)+chunk("")).answer(), 413, "1048576")
		wantReply(t, d.Post(chatPath, withImage(1<<20-len(withImage(0)))), say("hi"))
		if e.Count() != 2 {
			t.Errorf("the engine got %d requests, want 2", e.Count())
		}
	})
}

func TestNoUsableEndpointGets503(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "queue: {timeout: 1h}", e.URL)
		e.Close()
		wantRefusal(t, d.Chat(say("before the probes know")), 503)
		d.WaitState(e.URL, "unhealthy")
		wantRefusal(t, d.Chat(streamed(say("after"))), 503, "down")
		wantStatus(t, d.Get("/readyz"), 503)
		wantStatus(t, d.Get("/healthz"), 200)
		if err := e.Restart(); err != nil {
			t.Fatal(err)
		}
		d.WaitState(e.URL, "healthy")
		mustChat(t, d, say("back"))
	})
}

func TestFailedConnectionIsRetriedElsewhere(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		engines := startEngines(t, 5, engine.Options{})
		d := front(t, inTurn+rareProbes, urls(engines...)...)
		for _, e := range engines[1:] {
			e.Close()
		}
		for i := range 10 {
			c := say(fmt.Sprint("request ", i))
			c.Stream = i%2 == 0
			wantFrom(t, mustChat(t, d, c), engines[0])
		}
		if d.Metric("warmpath_retries_total", `reason="connect"`) == 0 {
			t.Error("no retry was counted")
		}
		if !slices.ContainsFunc(engines[1:], func(e *engine.Server) bool { return d.Endpoint(e.URL).Failures > 0 }) {
			t.Error("no dead engine has a failure to its name")
		}
	})
}
