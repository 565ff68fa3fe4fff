//go:build real

package real

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zeebo/xxh3"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// runClients runs the tests of the official clients that are marked for an engine.
func runClients(t *testing.T, d *daemontest.Daemon, mark string) {
	env := []string{"WARMPATH_URL=" + d.URL, "WARMPATH_ADMIN_URL=" + d.AdminURL, "WARMPATH_ENGINE=" + mark}
	report := run(t, env, installed(t, "WARMPATH_CLIENTS")+"/bin/python", "-m", "pytest", "-q", "--tb=short", "-m", mark, "python")
	t.Log(report)
}

func curl(t *testing.T, args ...string) string {
	t.Helper()
	return run(t, nil, "curl", append([]string{"--disable", "--silent", "--show-error", "--max-time", "120"}, args...)...)
}

// curlStatus returns curl's exit status.
func curlStatus(t *testing.T, args ...string) int {
	err := command(t.Context(), nil, "curl", append([]string{"--disable", "--silent"}, args...)...).Run()
	if exit, failed := errors.AsType[*exec.ExitError](err); failed {
		return exit.ExitCode()
	} else if err != nil {
		t.Fatal(err)
	}
	return 0
}

func writeFile(t *testing.T, name string, content []byte) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func checkCurl(t *testing.T, d *daemontest.Daemon) {
	url := d.URL + daemontest.ChatPath
	chat := daemontest.Chat{Model: model, Turns: []string{"What is the capital of France? «Paris»"}, MaxTokens: 12}
	plain := chat.JSON()
	chat.Stream = true
	// Above a megabyte, curl asks before it sends.
	large := writeFile(t, "large.json", []byte(strings.Repeat(" ", 2<<20)+plain))
	for name, args := range map[string][]string{
		"plain":               {"--json", plain},
		"streamed":            {"--json", chat.JSON(), "--no-buffer"},
		"streamed, HTTP/1.0":  {"--json", chat.JSON(), "--http1.0"},
		"chunked upload":      {"--json", plain, "--header", "Transfer-Encoding: chunked"},
		"100-continue":        {"--json", "@" + large, "--expect100-timeout", "600"},
		"offer of HTTP/2":     {"--json", plain, "--http2"},
		"offer of gzip, zstd": {"--json", chat.JSON(), "--compressed"},
	} {
		if body := curl(t, append(args, "--fail-with-body", url)...); !strings.Contains(daemontest.Answer{Body: body}.Text(), "Paris") {
			t.Errorf("%s: %s", name, body)
		}
	}
	if got := curl(t, "--json", plain, "--write-out", "%{num_connects}", "-o", os.DevNull, url, "-o", os.DevNull, url); got != "10" {
		t.Errorf("two requests made %s connections, want 1 and 0", got)
	}
	if got := curl(t, "--json", `{"model":"absent","messages":[]}`, "--write-out", "%{http_code}", url); !strings.HasPrefix(got, `{"error":`) || !strings.HasSuffix(got, "404") {
		t.Errorf("an unknown model: %s", got)
	}
	const timedOut = 28
	if status := curlStatus(t, "--json", endless(true), "--max-time", "1", url); status != timedOut {
		t.Errorf("curl ended with %d before it could hang up", status)
	}
}

// TestClientsOverSimulator covers what a real engine won't do on demand: audio from a chat model, cut streams, and limits.
func TestClientsOverSimulator(t *testing.T) {
	start := func(name string) *engine.Server { return engine.StartFor(t, engine.Options{Models: []string{name}}) }
	cut, busy := start("cut"), start("busy")
	for _, path := range []string{daemontest.ChatPath, "/v1/messages", "/v1/responses"} {
		cut.Inject(engine.Fault{Path: path, AfterTokens: 3, Cut: true})
		busy.Inject(engine.Fault{Path: path, AfterTokens: 1, Stall: true})
	}
	d := balance(t, daemontest.Options{YAML: fmt.Sprintf(`
endpoints: [%s, %s, %s, {url: %s, max_requests: 1}]
queue: {timeout: 50ms}
breaker: {failures: 100}
clients: {api_keys: [{file: key}]}
`, start(model).URL, start(model).URL, cut.URL, busy.URL), Files: map[string]string{"key": "test-key"}})

	t.Run("python", func(t *testing.T) { runClients(t, d, "simulator") })

	t.Run("curl", func(t *testing.T) {
		const key = "Authorization: Bearer test-key"
		audio := bytes.Repeat([]byte("\r\n--\x00\xff"), 500_000)
		// The model comes after the file, as it does in OpenAI's own example.
		got := curl(t, "-H", key, "--form", "file=@"+writeFile(t, "a.wav", audio), "--form", "model="+model, d.URL+"/v1/audio/transcriptions")
		if want := fmt.Sprintf("%d bytes, xxh3 %016x", len(audio), xxh3.Hash(audio)); !strings.Contains(got, want) {
			t.Errorf("multipart: got %s, want %s", got, want)
		}
		stream := daemontest.Chat{Model: "cut", Turns: []string{"hi"}, Stream: true}.JSON()
		const partial, reset = 18, 56
		if status := curlStatus(t, "-H", key, "--json", stream, d.URL+daemontest.ChatPath); status != partial && status != reset {
			t.Errorf("a cut stream made curl end with %d", status)
		}
	})
}
