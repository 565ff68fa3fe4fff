package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

func gzipped(text string) string {
	var out bytes.Buffer
	w, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	fmt.Fprint(w, text)
	w.Close()
	return out.String()
}

const chunkedLine = chatLine + "Transfer-Encoding: chunked\r\n\r\n"

func TestWhatClientsReallySend(t *testing.T) {
	c := say("hello")
	body := c.JSON()
	requests := map[string]string{
		"chunked":                 chunkedLine + chunk(body[:5]) + chunk(body[5:]) + chunk(""),
		"chunked with trimmings":  chunkedLine + fmt.Sprintf("00%X;note=\"a b\"\r\n%s\r\n0;last\r\nX-Sum: 1\r\n\r\n", len(body), body),
		"any header case":         "POST " + chatPath + " HTTP/1.1\r\nhOST:x\r\nCONTENT-TYPE:\tapplication/json \r\ntransfer-ENCODING: Chunked\r\n\r\n" + chunk(body) + chunk(""),
		"a charset":               strings.Replace(post(body), "application/json", `Application/JSON; charset="UTF-8"`, 1),
		"curl's default type":     strings.Replace(post(body), "application/json", "application/x-www-form-urlencoded", 1),
		"a spare line break":      post(body) + "\r\n",
		"a whole URL":             strings.Replace(post(body), chatPath, "http://balancer"+chatPath, 1),
		"Java's offer of HTTP/2":  post(body, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAAB"),
		"empty and UTF-8 headers": post(body, "X-Empty:", "X-Title: café"),
		"a large cookie":          post(body, "Cookie: "+strings.Repeat("c", 16<<10)),
		"gzip":                    post(gzipped(body), "Content-Encoding: GZIP"),
		"gzip in two members":     post(gzipped(body[:9])+gzipped(body[9:]), "Content-Encoding: gzip"),
		"gzip in chunks":          chatLine + "Content-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk(gzipped(body)) + chunk(""),
		"identity":                post(body, "Content-Encoding: identity"),
	}
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		client := dial(t, front(t, "", e.URL))
		for name, request := range requests {
			for _, size := range []int{len(request), 1 + len(request)/300} {
				for rest := request; rest != ""; rest = rest[min(size, len(rest)):] {
					client.send(rest[:min(size, len(rest))])
				}
				a, got := client.answer(), e.Last()
				if a.Text() != engine.Reply("hello", 8) || string(got.Body) != body || strings.EqualFold(got.Header.Get("Content-Encoding"), "gzip") {
					t.Fatalf("%s, in pieces of %d: %s; the engine got %v with %.100q", name, size, show(a), got.Header, got.Body)
				}
			}
		}
	})
}

func TestExpectContinue(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		e := startEngine(t, engine.Options{})
		d := front(t, "", e.URL)
		c := say("hello")
		request := post(c.JSON(), "Expect: 100-Continue")
		client := dial(t, d)
		for range 2 {
			wantStatus(t, client.send(strings.TrimSuffix(request, c.JSON())).answer(), 100)
			wantReply(t, client.send(c.JSON()).answer(), c)
		}
		// A client need not wait.
		a := client.send(request).answer()
		if a.Status == 100 {
			a = client.answer()
		}
		if wantReply(t, a, c); e.Last().Header.Get("Expect") != "" {
			t.Error("Expect reached the engine")
		}
		wantRefusal(t, dial(t, d).send(chatLine+"Expect: 100-continue\r\nContent-Length: 999999999\r\n\r\n").answer(), 413)
	})
}

func TestHTTP10(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		d := front(t, "", startEngine(t, engine.Options{}).URL)
		old := func(c chat, lines ...string) string {
			return strings.Replace(post(c.JSON(), lines...), "HTTP/1.1\r\nHost: balancer", "HTTP/1.0", 1)
		}
		client := dial(t, d)
		wantReply(t, client.send(old(say("kept"), "Connection: Keep-Alive")).answer(), say("kept"))
		wantReply(t, client.send(old(say("closed"))).answer(), say("closed"))
		client.wantClosed()

		c := streamed(say("hello"))
		a := dial(t, d).send(old(c, "Connection: Keep-Alive")).answer()
		if wantReply(t, a, c); !strings.HasPrefix(a.Body, "data: ") {
			t.Errorf("a client that knows no chunks got %s", show(a))
		}
	})
}

func TestPipelinedRequestsAreAnsweredInOrder(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		engines := startEngines(t, 2, engine.Options{})
		engines[0].Inject(engine.Fault{Delay: 5 * time.Millisecond})
		client := dial(t, front(t, inTurn, urls(engines...)...))
		var chats []chat
		var all strings.Builder
		for i := range 30 {
			chats = append(chats, chat{Turns: []string{strings.Repeat(fmt.Sprint(i), 1+i*500)}, MaxTokens: 1 + i, Stream: i%3 == 0})
			all.WriteString(post(chats[i].JSON()) + post("{") + "GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n")
		}
		client.send(all.String() + post(say("last").JSON(), "Connection: close") + post(say("too late").JSON()))
		for _, c := range chats {
			wantReply(t, client.answer(), c)
			wantRefusal(t, client.answer(), 400)
			wantStatus(t, client.answer(), 200)
		}
		wantReply(t, client.answer(), say("last"))
		if client.wantClosed(); engines[0].Count()+engines[1].Count() != 31 {
			t.Error("a request behind Connection: close was served")
		}
	})
}

func TestJSONIsReadAsTheEngineReadsIt(t *testing.T) {
	t.Parallel()
	x, y := startEngine(t, engine.Options{Models: []string{"x"}}), startEngine(t, engine.Options{Models: []string{"org/y"}})
	d := front(t, "", x.URL, y.URL)
	for _, body := range []string{
		"\ufeff" + `{"model":"org/y"}`,
		`{"model":"x","model":"org/y"}`,
		`{"model":"x","mod\u0065l":"org/y"}`,
		`{"model":"org\/\u0079"}`,
		`{"model":"org/y","Model":"x","MODEL":"x"}`,
		`{"metadata":{"model":"x"},"model":"org/y","more":[{"model":"x"}]}`,
		`{"user":"\",\"model\":\"x\\","model":"org/y","note":"\\\",\"model\":\"x"}`,
		`{"model":"org/y","temperature":NaN,"a":Infinity,"b":-Infinity,"c":1e999}`,
		`{"model":"org/y","messages":[{"role":"user","content":"\ud800 \u0000"}]}`,
		`{"model":"org/y","messages":null,"max_tokens":"many","stream":{},"tools":7}`,
		`{"model":"org/y","max_tokens":-99999999999999999999,"prompt":[[],{},null]}`,
	} {
		if a := d.Post(chatPath, body); a.Endpoint() != y.URL || string(y.Last().Body) != body {
			t.Errorf("%s: got %s, and the engine %s", body, show(a), y.Last().Body)
		}
	}
	wantUntouched(t, x)
}

func TestAliasIsReplacedWhereTheEngineWillLook(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "aliases: {nickname: demo}", e.URL)
	for _, members := range []string{`"model":"nickname"`, `"mod\u0065l":"nick\u006eame"`, `"model":"other","model":"nickname"`} {
		wantReply(t, d.Post(chatPath, "\ufeff"+with(say(`"model":"nickname"`).JSON(), members)), say(`"model":"nickname"`))
	}
}

func TestBadEncodingsAreNamed(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	body := say("hi").JSON()
	zipped := gzipped(body)
	for _, broken := range []string{body, "", zipped[:len(zipped)-4], zipped[:len(zipped)-8] + "12345678"} {
		wantRefusal(t, d.Post(chatPath, broken, "Content-Encoding", "gzip"), 400, "gzip")
	}
	wantRefusal(t, d.Post(chatPath, body, "Content-Encoding", "br"), 415, "br")
	wantUntouched(t, e)
}

func TestCORSWhereConfigured(t *testing.T) {
	t.Parallel()
	const origin, allow = "https://chat.example.com", "Access-Control-Allow-Origin"
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	preflight := func(from string) answer {
		return d.Do(http.MethodOptions, d.URL+chatPath, "", "Origin", from,
			"Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "authorization, x-stainless-os")
	}
	if a := preflight(origin); a.Header.Get(allow) != "" {
		t.Errorf("without configuration: %v", a.Header)
	}
	d.WriteFile("keys", "key")
	if err := d.Reload("clients: {api_keys: [{file: keys}], cors_origins: [" + origin + "]}"); err != nil {
		t.Fatal(err)
	}
	if a := preflight(origin); a.Status/100 != 2 || a.Header.Get(allow) != origin || !strings.Contains(a.Header.Get("Access-Control-Allow-Headers"), "authorization") {
		t.Errorf("a preflight, which carries no key, got %d with %v", a.Status, a.Header)
	}
	if a := preflight(origin + ".evil.example"); a.Header.Get(allow) != "" {
		t.Errorf("another origin got %v", a.Header)
	}
	wantUntouched(t, e)

	// vLLM allows every origin by default, which must not widen ours.
	e.Inject(engine.Fault{Header: http.Header{allow: {"*"}}})
	for _, key := range []string{"key", "wrong"} {
		if got := d.Chat(streamed(say("hi")), "Origin", origin, "X-Api-Key", key).Header.Values(allow); len(got) != 1 || got[0] != origin {
			t.Errorf("with the key %q the page is allowed as %q", key, got)
		}
	}
	if a := d.Chat(say("hi"), "Origin", "https://other.example", "X-Api-Key", "key"); a.Header.Get(allow) != "" {
		t.Errorf("another origin got %v", a.Header)
	}
}

// A crash in the native library would take the test's process with it.
func TestOddBodiesPassThroughTheTokenizer(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	if err := demo.Write(dir); err != nil {
		t.Fatal(err)
	}
	// Without /tokenize the engine can't disagree with the local tokenizer.
	url := startEngine(t, engine.Options{Unmounted: []string{"/tokenize"}}).URL
	d := daemontest.Start(t, daemontest.Options{YAML: exactly, Endpoints: []string{url}, Tokenizers: map[string]string{"demo": dir}})
	eventually(t, "an exact count", func() bool {
		return d.Chat(say("hi")).Status == 200 && d.Metric("warmpath_tokenize_total", `outcome="exact"`) > 0
	})
	nested := func(depth int) string { return strings.Repeat(`[`, depth) + strings.Repeat(`]`, depth) }
	message := func(members string) string { return `"messages":[{` + members + `}]` }
	for _, members := range []string{
		`"tools":[{"type":"function","function":{"name":"f","parameters":{"a":` + nested(4000) + `}}}]`,
		`"chat_template_kwargs":{"a":` + nested(4000) + `,"messages":7,"range":null}`,
		message(`"role":"user","content":` + nested(4000)),
		message(`"role":"assistant","tool_calls":[{"type":"function","function":{"name":"f","arguments":"` + nested(200_000) + `"}}]`),
		message(`"role":"user","content":"\u0000\ud800\udc00\udc00\ud800` + "\xff\xc0" + `"`),
		message(`"role":"user","content":"` + strings.Repeat("a", 200_000) + `"`),
		message(`"role":null,"content":1e999`),
		`"messages":[],"continue_final_message":true,"truncate_prompt_tokens":-9223372036854775808`,
		`"chat_template":"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}{{ 'a' * 99999999999 }}"`,
	} {
		if a := d.Post(chatPath, with(say("hi").JSON(), members)); a.Status != 200 && a.Status != 400 {
			t.Errorf("%.80s: %s", members, show(a))
		}
	}
	if x := explain(t, d, say("still counted")); !x.Exact || d.Metric("warmpath_panics_total") != 0 {
		t.Errorf("the tokenizer no longer works: %+v", d.Status().Tokenizers)
	}
}
