package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"warmpath/assets"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

func TestConversationsStayWarmWhateverAilsTheTokenizer(t *testing.T) {
	t.Parallel()
	const spin = `{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}`
	put := func(name, content string) func(string) error {
		return func(dir string) error { return os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600) }
	}
	for name, test := range map[string]struct {
		damage  func(dir string) error
		yaml    string
		state   assets.State
		outcome string
	}{
		"missing": {os.RemoveAll, "", assets.Missing, "unavailable"},
		"panics the library": {put("tokenizer.json", `{"normalizer":{"type":"Precompiled","precompiled_charsmap":"AA=="},"model":{}}`),
			"", assets.Invalid, "unavailable"},
		"a pipe": {func(dir string) error { return syscall.Mkfifo(filepath.Join(dir, "config.json"), 0o600) },
			"", assets.Invalid, "unavailable"},
		"no template":      {func(dir string) error { return os.Remove(filepath.Join(dir, "chat_template.jinja")) }, "", assets.Available, "no_template"},
		"endless template": {put("chat_template.jinja", `{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}`), unhurried, assets.Available, "template_error"},
		"slow":             {put("chat_template.jinja", spin), "tokenizer: {budget: 1ms}\n", assets.Available, "deadline"},
		"no room":          {func(string) error { return nil }, "tokenizer: {queue_bytes: 1KiB}\n", assets.Available, "too_large"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := writeTokenizer(t, filepath.Join(t.TempDir(), "model"))
			if err := test.damage(dir); err != nil {
				t.Fatal(err)
			}
			_, urls := startFleet(t, 3, engine.Options{Unmounted: []string{"/tokenize"}})
			d := daemontest.Start(t, options{Endpoints: urls, Tokenizers: map[string]string{"demo": dir}, YAML: test.yaml})
			waitTokenizer(t, d, test.state)
			const conversations = 4
			for n := range conversations {
				conversation := unique(n)
				first := want(t, d.Chat(conversation), http.StatusOK)
				conversation.Turns = append(conversation.Turns, first.Text(), "Go on.")
				next := want(t, d.Chat(conversation), http.StatusOK)
				if route := next.Header.Get("X-Warmpath-Route"); next.Endpoint() != first.Endpoint() || !strings.Contains(route, "text") {
					t.Errorf("a follow-up went from %s to %s by %s", first.Endpoint(), next.Endpoint(), route)
				}
			}
			want(t, d.Get("/healthz"), http.StatusOK)
			want(t, d.Get("/readyz"), http.StatusOK)
			eventually(t, "every request is counted", func() bool { return d.Metric("warmpath_tokenize_total") >= 2*conversations })
			want(t, d.Get("/api/tokenizers"), http.StatusOK, fmt.Sprintf("%q:", test.outcome))
			if counted := d.Metric("warmpath_tokenize_total"); counted != 2*conversations || d.Metric("warmpath_tokenize_total", `outcome="exact"`) != 0 {
				t.Errorf("%v requests were counted, or some as exact", counted)
			}
		})
	}
}

func TestLogHasTheCountOfARequestThatDidNotWait(t *testing.T) {
	t.Parallel()
	s, log := tokenizingEngine(t, nil), filepath.Join(t.TempDir(), "access.log")
	d := daemontest.Start(t, options{
		Endpoints: []string{s.URL}, Tokenizers: map[string]string{"demo": writeTokenizer(t, t.TempDir())},
		YAML: unhurried + fmt.Sprintf("log: {access_file: %q}", log),
	})
	waitVerdict(t, d, s.URL, api.VerdictAgrees)
	request := chat{Turns: []string{"Count these words, please."}}
	var x struct {
		Tokens int `json:"prompt_tokens"`
	}
	want(t, d.Do(http.MethodPost, d.AdminURL+"/api/explain", request.JSON()), http.StatusOK).Decode(&x)

	// The engine gives no usage, and answers only once the count is there.
	lift := s.Inject(engine.Fault{Path: daemontest.ChatPath, Hang: true, Status: http.StatusOK, Body: "{}"})
	answer := make(chan daemontest.Answer)
	go func() { answer <- d.Chat(request) }()
	waitExact(t, d, 2)
	lift()
	want(t, <-answer, http.StatusOK)
	eventually(t, "the count in the log", func() bool {
		lines, _ := os.ReadFile(log)
		return strings.Contains(string(lines), fmt.Sprintf(`"tokenized":"exact","prompt_tokens":%d,`, x.Tokens))
	})
}

func TestHungTokenizeRouteDoesNotHoldRequests(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	defer s.Inject(engine.Fault{Path: "/tokenize", Hang: true})()
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: "rules: [{min_tokens: 100000, reject: too long}]\n"})
	want(t, d.Chat(hello), http.StatusOK)
	want(t, d.Get("/api/tokenizers"), http.StatusOK, `"remote_deadline":1`)
}

func TestDeclaredCapabilitiesAreEnforcedBeforeTokenizing(t *testing.T) {
	t.Parallel()
	s := tokenizingEngine(t, nil)
	sealed, open := writeTokenizer(t, t.TempDir()), writeTokenizer(t, t.TempDir())
	if _, err := assets.At(sealed).Seal(assets.Manifest{Capabilities: assets.Capabilities{Chat: true}}); err != nil {
		t.Fatal(err)
	}
	use := func(dir string) string { return unhurried + fmt.Sprintf("models: {demo: {tokenizer: %q}}\n", dir) }
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: use(sealed)})
	post := func(field string) daemontest.Answer {
		return d.Post(daemontest.ChatPath, "{"+field+","+hello.JSON()[1:])
	}
	const tools = `"tools":[{"type":"function","function":{"name":"f"}}]`

	want(t, post(tools), http.StatusBadRequest, "tools_not_allowed")
	for _, field := range []string{
		`"enable_thinking":true`, `"reasoning_effort":"low"`, `"thinking":{"type":"enabled"}`,
		`"extra_body":{"enable_thinking":true}`, `"extra_body":{"chat_template_kwargs":{"thinking":true}}`,
		`"chat_template_kwargs":{"enable_thinking":true}`, `"chat_template_kwargs":"{\"enable_thinking\": true}"`,
	} {
		want(t, post(field), http.StatusBadRequest, "thinking_not_allowed")
	}
	if d.Metric("warmpath_tokenize_total") != 0 || len(s.Seen(daemontest.ChatPath)) != 0 {
		t.Error("a refused request was tokenized or forwarded")
	}
	for _, field := range []string{`"tools":[]`, `"reasoning_effort":"none"`, `"chat_template_kwargs":{"enable_thinking":false}`} {
		want(t, post(field), http.StatusOK)
	}

	reload(t, d, use(open))
	eventually(t, "a folder with no manifest to allow everything", func() bool {
		return post(tools+`,"enable_thinking":true`).Status == http.StatusOK
	})
}
