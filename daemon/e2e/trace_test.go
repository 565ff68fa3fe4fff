package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/replay"
	"warmpath/daemon/daemontest"
)

func TestATraceReplaysAsItsTrafficRan(t *testing.T) {
	t.Parallel()
	const conversations, turns = 3, 4
	e := startEngine(t, engine.Options{})
	d := front(t, "log: {trace_file: trace.jsonl}", e.URL)
	path := filepath.Join(d.Dir, "trace.jsonl")
	var prompt, cached int
	var histories [conversations][]string
	for turn := range turns {
		for i := range histories {
			histories[i] = append(histories[i], strings.Repeat(string(rune('a'+i))+" private matter. ", 1000))
			c := chat{Turns: histories[i], MaxTokens: 4}
			if i == 0 {
				c = streamed(c)
			}
			mustChat(t, d, c, "Authorization", "Bearer sk-client")
			prompt, cached = prompt+e.Last().PromptTokens, cached+e.Last().CachedTokens
			histories[i] = append(histories[i], "So it is.")
		}
		// The key outlasts the process, so conversations can be followed across a restart.
		if turn == 1 {
			d.Restart()
		}
	}
	want(t, d.Do(http.MethodGet, d.URL+"/v1/models", ""), http.StatusOK)
	d.Stop()

	text, _ := os.ReadFile(path)
	if lines := strings.Count(string(text), "\n"); lines != conversations*turns || strings.Contains(string(text), "private") || strings.Contains(string(text), "sk-client") {
		t.Fatalf("%d lines, which should hold no text:\n%s", lines, text)
	}
	trace, err := replay.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	played := 0
	for _, r := range trace.Requests {
		played += r.PromptTokens
	}
	got, real := replay.Virtual(trace, replay.Run{Fleet: replay.Fleet{Engines: 1}}).HitRate, float64(cached)/float64(prompt)
	if played != prompt || got > real || got < real-0.04 || real < 0.5 {
		t.Errorf("the engine had %d prompt tokens, %.3f of them cached; the replay has %d and %.3f", prompt, real, played, got)
	}
}

func TestATraceIsTurnedOnRotatedAndOffByReloads(t *testing.T) {
	t.Parallel()
	const yaml = "log: {trace_file: trace.jsonl}"
	d := daemontest.Start(t, options{Endpoints: []string{startEngine(t, engine.Options{}).URL}})
	path := filepath.Join(d.Dir, "trace.jsonl")
	for _, rotated := range []string{".1", ".2"} {
		reload(t, d, yaml)
		mustChat(t, d, hello)
		eventually(t, "a line", func() bool { text, _ := os.ReadFile(path); return strings.Count(string(text), "\n") == 1 })
		if err := os.Rename(path, path+rotated); err != nil {
			t.Fatal(err)
		}
	}
	for _, bad := range []string{"trace_file: '-'", "trace_file: no/such/dir", "trace_file: log, access_file: ./log"} {
		if err := d.Reload("log: {" + bad + "}"); err == nil || !strings.Contains(err.Error(), "log.trace_file") {
			t.Errorf("%s: %v", bad, err)
		}
	}
	reload(t, d, "")
	mustChat(t, d, hello)
	d.Stop()
	if text, _ := os.ReadFile(path + ".2"); strings.Count(string(text), "\n") != 1 {
		t.Errorf("with the trace off: %s", text)
	}
}
