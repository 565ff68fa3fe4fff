package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

func wantWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("no %q in\n%s", word, text)
		}
	}
}

func TestModelsThatAreDown(t *testing.T) {
	t.Parallel()
	small, rare := startEngine(t, engine.Options{Models: []string{"small"}}), startEngine(t, engine.Options{Models: []string{"rare"}})
	d := front(t, "log: {access_file: access.log}\nmodels: {big: {fallback: [small]}, rare: {wait_for_engine: 1m}}", small.URL)
	wantWords(t, d.Do(http.MethodGet, d.URL+"/v1/models", "").Body, `"big"`, `"rare"`, `"small"`)
	if tokenizers := d.Status().Tokenizers; len(tokenizers) > 0 {
		t.Errorf("the models got tokenizers: %+v", tokenizers)
	}

	if a := mustChat(t, d, forModel("big", hello)); a.Header.Get("X-Warmpath-Fallback") != "small" {
		t.Errorf("the head is %v", a.Header)
	}
	if a := mustChat(t, d, forModel("small", hello)); a.Header.Get("X-Warmpath-Fallback") != "" {
		t.Errorf("the head is %v", a.Header)
	}
	eventually(t, "the log's line", func() bool { return strings.Contains(readAccessLog(d), `"fallback_for":"big"`) })

	answered := make(chan answer)
	go func() { answered <- d.Chat(forModel("rare", hello)) }()
	eventually(t, "a request that waits", func() bool { return d.Metric("warmpath_model_waiting_for_engine", `model="rare"`) == 1 })
	_, err := d.Admin.Add(t.Context(), api.Target{URL: rare.URL})
	must(t, err)
	wantReply(t, <-answered, hello)
}

func readAccessLog(d *balancer) string {
	content, _ := os.ReadFile(filepath.Join(d.Dir, "access.log"))
	return string(content)
}

func TestOperatorsCommands(t *testing.T) {
	t.Parallel()
	engines, endpoints := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{Program: daemontest.Build(t), YAML: "log: {access_file: access.log}", Endpoints: endpoints})
	fails := func(args ...string) string {
		output, err := d.Command(args...).CombinedOutput()
		if err == nil {
			t.Errorf("%v succeeded: %s", args, output)
		}
		return string(output)
	}

	long := say(prose(1, 8000))
	warm := mustChat(t, d, long).Endpoint()
	mustChat(t, d, long, "X-Request-Id", "second", "X-Claude-Code-Session-Id", "talk")
	d.Chat(forModel("unknown", hello), "X-Request-Id", "refused")
	eventually(t, "the requests' ends", func() bool { return strings.Count(readAccessLog(d), "\n") == 3 })
	wantWords(t, d.Run("explain", "--request-id", "second"), "went to "+warm+" because no endpoint had more", "conversation is talk", "The engine had")
	wantWords(t, d.Run("explain", "--request-id", "refused"), "model_not_found", "sent to no endpoint")
	wantWords(t, fails("explain", "--request-id", "never"), "access log")
	wantWords(t, readAccessLog(d), `"reason":"uncached"`, `"reason":"cache"`, `"best_cached_tokens"`)

	d.WriteConfig("polcy: prefix")
	wantWords(t, fails("reload"), "polcy")
	d.WriteConfig("policy: least-load")
	if d.Run("reload"); d.Status().Policy != "least-load" {
		t.Error("the policy is as it was")
	}

	d.Run("drain", endpoints[0])
	lift := engines[0].Inject(engine.Fault{Path: "*", Status: http.StatusServiceUnavailable})
	eventually(t, "failed probes", func() bool { return d.Metric("warmpath_endpoint_healthy") == 1 })
	wantWords(t, fails("undrain", endpoints[0], "--wait", "--timeout", "300ms"), "unhealthy", "stays undrained")
	lift()
	if d.Run("undrain", endpoints[0], "--wait"); d.Endpoint(endpoints[0]).State != api.StateHealthy {
		t.Error("it returned before the endpoint was healthy")
	}
}

func TestPredictionStaysWithinThePrompt(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Tokenize: func([]byte, bool) ([]uint32, error) { return make([]uint32, 100), nil }})
	d := front(t, "", e.URL)
	for range 2 {
		mustChat(t, d, say(prose(1, 8000)))
	}
	eventually(t, "both records", func() bool { return len(d.Status().Recent) == 2 })
	if last := d.Status().Recent[0]; last.PromptTokens != 100 || last.PredictedTokens != 100 || last.BestTokens != 100 {
		t.Errorf("%+v", last)
	}
}

func TestReadTokenOnlyReads(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := daemontest.Start(t, options{
		YAML: "admin: {token: {file: full}, read_token: {file: read}}", Files: map[string]string{"full": "may-change", "read": "may-look"},
		AdminToken: "may-change", Endpoints: urls(e),
	})
	as := func(token, method, path string) answer {
		return d.Do(method, d.AdminURL+path, "", "Authorization", "Bearer "+token)
	}
	for _, path := range []string{"/metrics", "/api/status"} {
		wantStatus(t, as("may-look", http.MethodGet, path), http.StatusOK)
		wantStatus(t, as("", http.MethodGet, path), http.StatusUnauthorized)
	}
	for _, path := range []string{"/api/reload", "/api/upgrade", "/api/explain", "/api/endpoints/drain"} {
		wantStatus(t, as("may-look", http.MethodPost, path), http.StatusForbidden)
	}
	d.WriteFile("read", "# revoked\n")
	wantStatus(t, as("may-change", http.MethodPost, "/api/reload"), http.StatusOK)
	for _, token := range []string{"may-look", ""} {
		wantStatus(t, as(token, http.MethodGet, "/metrics"), http.StatusUnauthorized)
	}
}

func TestEveryMetricHasHelpAndType(t *testing.T) {
	t.Parallel()
	_, endpoints := startFleet(t, 2, engine.Options{Models: []string{"demo", "other"}})
	d := frontOn(t, "auto", "", endpoints)
	mustChat(t, d, streamed(hello))
	page := d.Get("/metrics").Body
	wantWords(t, page, "# TYPE warmpath_requests_total counter\n", "# TYPE warmpath_model_ttft_seconds histogram\n", "# TYPE warmpath_ready gauge\n")
	var family string
	seen, name := map[string]bool{}, regexp.MustCompile(`^(# HELP )?(warmpath_\w+?)(_bucket|_sum|_count)?[ {]`)
	for line := range strings.Lines(page) {
		switch match := name.FindStringSubmatch(line); {
		case match == nil:
		case match[1] != "" && !seen[match[2]]:
			family, seen[match[2]] = match[2], true
		case match[1] != "" || match[2] != family:
			t.Errorf("this is not under its own HELP line: %s", line)
		}
	}
}
