package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
)

// accessLines waits for n lines in access.log, and returns them by request id.
func accessLines(t *testing.T, d *balancer, n int) map[string]map[string]any {
	t.Helper()
	var text []byte
	eventually(t, fmt.Sprint(n, " lines in the access log"), func() bool {
		text, _ = os.ReadFile(filepath.Join(d.Dir, "access.log"))
		return strings.Count(string(text), "\n") >= n
	})
	lines := map[string]map[string]any{}
	for line := range strings.Lines(string(text)) {
		var entry map[string]any
		if err := json.Unmarshal([]byte(line), &entry); err != nil {
			t.Fatalf("%v in %s", err, line)
		}
		lines[fmt.Sprint(entry["request_id"])] = entry
	}
	if len(lines) != n {
		t.Fatalf("want one line for each of %d requests, got\n%s", n, text)
	}
	return lines
}

func TestAccessLogTellsWhatBecameOfEachRequest(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "log: {access_file: access.log}\nclients: {tenant_header: X-Team}\ntimeouts: {idle: 1s}", e.URL)
	c := streamed(say(strings.Repeat("a long prompt. ", 200)))
	mustChat(t, d, c, "X-Request-Id", "cold")
	mustChat(t, d, c, "X-Request-Id", "warm", "X-Team", `"red"`)
	warm := e.Last()
	d.Chat(forModel("z", c), "X-Request-Id", "refused")
	for id, fault := range map[string]engine.Fault{"cut": {Cut: true, AfterTokens: 2}, "silent": {Stall: true, AfterTokens: 2}, "passed": {Status: 400}} {
		fault.Count = 1
		e.Inject(fault)
		d.Chat(c, "X-Request-Id", id)
	}
	e.Inject(engine.Fault{Hang: true})
	before := e.Count()
	request := begin(t, d, chatPath, c.JSON(), "X-Request-Id", "left")
	eventually(t, "the request", func() bool { return e.Count() > before })
	request.leave()

	lines := accessLines(t, d, 7)
	for id, want := range map[string]map[string]any{
		"cold": {"status": 200, "ended_by": "complete", "affinity": "none", "cached_tokens": 0, "predicted_cached_tokens": 0},
		"warm": {"route": "chat", "model": "demo", "stream": true, "tenant": `"red"`, "pool": "default", "endpoint": e.URL, "attempts": 1,
			"affinity": "text", "prompt_tokens": warm.PromptTokens, "cached_tokens": warm.CachedTokens},
		"refused": {"status": 404, "error": "model_not_found", "endpoint": nil},
		"passed":  {"status": 400, "ended_by": "complete", "error": nil},
		"cut":     {"status": 200, "ended_by": "engine"},
		"silent":  {"status": 200, "ended_by": "timeout"},
		"left":    {"status": 499, "ended_by": "client"},
	} {
		for key, value := range want {
			if got := lines[id][key]; fmt.Sprint(got) != fmt.Sprint(value) {
				t.Errorf("%s: %s is %v, want %v", id, key, got, value)
			}
		}
	}
	ttft, _ := lines["silent"]["ttft_ms"].(float64)
	if duration, _ := lines["silent"]["duration_ms"].(float64); ttft <= 0 || duration < ttft+900 {
		t.Errorf("a stream that idled for a second after its first token: %v", lines["silent"])
	}
}
