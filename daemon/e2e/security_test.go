package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

func TestClientKeys(t *testing.T) {
	t.Parallel()
	credentials := t.TempDir()
	if err := os.WriteFile(filepath.Join(credentials, "team"), []byte("from-systemd"), 0o600); err != nil {
		t.Fatal(err)
	}
	e := startEngine(t, engine.Options{})
	const yaml = "clients: {api_keys: [{file: keys}, {credential: team}]}"
	d := daemontest.Start(t, daemontest.Options{YAML: yaml, Endpoints: urls(e),
		Files: map[string]string{"keys": "# ours\r\nfirst-key\r\nsecond-key\r\n"}, Env: map[string]string{"CREDENTIALS_DIRECTORY": credentials}})

	for _, wrong := range []string{"", "Bearer", "Bearer first-ke", "Bearer first-key2", "Bearer FIRST-KEY", "Bearer # ours", "Basic first-key", "first-key"} {
		a := d.Chat(say("hi"), "Authorization", wrong)
		if wantRefusal(t, a, 401, "Authorization"); a.Header.Get("WWW-Authenticate") == "" {
			t.Errorf("%q: no WWW-Authenticate", wrong)
		}
	}
	for _, path := range []string{"/v1/models", "/v1/responses/resp_1", "/v1/realtime", "/invocations", "/tokenize", "/unknown"} {
		wantRefusal(t, d.Do(http.MethodGet, d.URL+path, ""), 401)
	}
	// A stranger's upload is refused before any of it is sent.
	wantRefusal(t, dial(t, d).send(chatLine+"Expect: 100-continue\r\nContent-Length: 50000000\r\n\r\n").answer(), 401)
	wantUntouched(t, e)

	for _, header := range [][]string{{"Authorization", "Bearer first-key"}, {"Authorization", "bearer second-key"}, {"X-Api-Key", "from-systemd"}} {
		if mustChat(t, d, say("hi"), header...); e.Last().Header.Get(header[0]) != "" {
			t.Errorf("the client's key reached the engine in %s", header[0])
		}
	}

	d.WriteFile("keys", "second-key\n")
	if err := d.Reload(yaml); err != nil {
		t.Fatal(err)
	}
	wantRefusal(t, d.Chat(say("hi"), "Authorization", "Bearer first-key"), 401)
	mustChat(t, d, say("hi"), "Authorization", "Bearer second-key")
}

func TestEachEngineGetsItsOwnKeyOnProbesToo(t *testing.T) {
	t.Parallel()
	a, b := startEngine(t, engine.Options{APIKey: "key-a", KeyEverywhere: true}), startEngine(t, engine.Options{APIKey: "key-b", KeyEverywhere: true})
	d := daemontest.Start(t, daemontest.Options{Files: map[string]string{"a": "key-a\n", "b": "key-b\n"},
		YAML: inTurn + exactly + fmt.Sprintf("endpoints: [{url: %s, api_key: {file: a}}, {url: %s, api_key: {file: b}}]\n", a.URL, b.URL) +
			"rules: [{min_tokens: 100, reject: too long}]"})
	wantStatus(t, d.Get("/readyz"), 200)
	for range 4 {
		mustChat(t, d, say("hi"), "Authorization", "Bearer the-clients")
	}
	// These two make the daemon ask the engines on its own.
	wantRefusal(t, d.Post(completionsPath, sized(200, 1)), 400, "too long")
	wantStatus(t, d.Do(http.MethodGet, d.URL+"/v1/responses/resp_1", ""), 404)
	for key, e := range map[string]*engine.Server{"key-a": a, "key-b": b} {
		for _, path := range []string{chatPath, "/health", "/metrics", "/v1/models", "/openapi.json", "/v1/responses/resp_1"} {
			eventually(t, "a request for "+path, func() bool { return len(e.Seen(path)) > 0 })
			for _, r := range e.Seen(path) {
				if got := r.Header.Values("Authorization"); len(got) != 1 || got[0] != "Bearer "+key {
					t.Fatalf("%s came with %q, want %s", path, got, key)
				}
			}
		}
	}
}

func TestNoPromptOrKeyInAnyLog(t *testing.T) {
	t.Parallel()
	// Each prompt and key below holds this word.
	const secret = "zebrafish"
	tokenizer := t.TempDir()
	if err := demo.Write(tokenizer); err != nil {
		t.Fatal(err)
	}
	engines := startEngines(t, 2, engine.Options{APIKey: "engine-" + secret})
	d := daemontest.Start(t, daemontest.Options{Endpoints: urls(engines...), Tokenizers: map[string]string{"demo": tokenizer}, AdminToken: "admin-" + secret,
		Files: map[string]string{"clients": "client-" + secret, "engine": "engine-" + secret, "admin": "admin-" + secret},
		YAML: exactly + `
log: {level: debug, access_file: access.log}
admin: {token: {file: admin}}
clients: {api_keys: [{file: clients}], session_header: X-Session}
endpoint_defaults: {api_key: {file: engine}}
breaker: {failures: 1}
rules: [{min_tokens: 100000, reject: too long}]`})
	// The faults below stand for engines that echo a prompt. A probe sends none, so it must not meet them.
	for _, e := range engines {
		eventually(t, "the tokenizers to be compared", func() bool { return d.Endpoint(e.URL).Tokenizers["demo"].Verdict != "" })
	}

	sent := 0
	send := func(path, body string, header ...string) {
		d.Post(path+"?key="+secret, body, append([]string{"Authorization", "Bearer client-" + secret, "X-Session", secret}, header...)...)
		sent++
	}
	prompt := chat{System: secret, Turns: []string{secret}, MaxTokens: 8, Stream: true}.JSON()
	for _, body := range []string{
		prompt, prompt[:len(prompt)-1], with(prompt, secret), with(prompt, `"cache_salt":"`+secret+`"`), with(prompt, `"model":"`+secret+`"`),
		`{"model":"demo","messages":"` + secret + `"}`, `{"model":"demo","messages":[{"role":"` + secret + `","content":{"` + secret + `":1}}]}`,
		`{"model":"demo","messages":[{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":"` + secret + `"}}]}]}`,
	} {
		send(chatPath, body)
	}
	send("/"+secret, prompt)
	send(chatPath, prompt, "Authorization", "Bearer wrong-"+secret)
	send(chatPath, prompt, "Content-Encoding", "gzip")
	send("/v1/audio/transcriptions", "--b\r\n"+secret+"\r\n\r\n", "Content-Type", "multipart/form-data; boundary=b")
	for _, fault := range []engine.Fault{
		{Status: 400, Body: secret}, {Status: 500, Body: secret}, {Status: 503, Body: secret}, {Cut: true, AfterTokens: 2},
		{Raw: secret + "\r\n\r\n"}, {Raw: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + secret},
	} {
		for _, e := range engines {
			e.Inject(fault)
			fault.Path = "/tokenize"
			e.Inject(fault)
			fault.Path = ""
		}
		send(chatPath, prompt)
		for _, e := range engines {
			e.ClearFaults()
		}
	}
	dial(t, d).send(chatLine + "Authorization Bearer client-" + secret + "\r\n\r\n").answer()
	d.Do(http.MethodGet, d.AdminURL+"/api/status", "", "Authorization", "Bearer wrong-"+secret)
	d.WriteFile("clients", "two words "+secret)
	if err := d.Admin.Call(t.Context(), http.MethodPost, "/api/reload", nil, new(any)); err == nil || strings.Contains(err.Error(), secret) {
		t.Errorf("a broken key file gave %v", err)
	}

	lines := accessLines(t, d, sent+1)
	for name, text := range map[string]string{
		"log": d.Log(), "access log": fmt.Sprint(lines), "metrics": d.Get("/metrics").Body, "status": d.Get("/api/status").Body,
	} {
		if at := strings.Index(text, secret); at >= 0 || len(text) == 0 {
			t.Errorf("the %s is empty or holds a secret: %s", name, text[max(at-300, 0):min(at+100, len(text))])
		}
	}
}
