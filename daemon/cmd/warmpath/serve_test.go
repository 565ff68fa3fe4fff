package main

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
	"warmpath/tokenpool"
)

// TestMain lets the test binary stand in for warmpath, which saves building it.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "serve" {
		main()
	}
	os.Exit(m.Run())
}

// expectOutput fails the test unless the command ended with that status, and printed a match of each pattern.
func expectOutput(t *testing.T, got result, status int, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if got.status != status || !regexp.MustCompile(pattern).MatchString(got.stdout+got.stderr) {
			t.Errorf("want status %d and %q; got %d and:\n%s%s", status, pattern, got.status, got.stdout, got.stderr)
		}
	}
}

func configFile(t *testing.T, format string, args ...any) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "c.yaml")
	if err := os.WriteFile(path, fmt.Appendf(nil, format, args...), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestServeRefusesWhatItCannotDo(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	f := func(status int, pattern string, args ...string) {
		t.Helper()
		expectOutput(t, runCommand(t, "", append([]string{"serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"}, args...)...), status, pattern)
	}
	f(exitUsage, "choose from prefix", "--policy", "fastest")
	f(exitUsage, "has no port", "--endpoint", "localhost")
	f(exitUsage, "once for each engine", "--endpoint", "127.0.0.1:1,127.0.0.1:2")
	f(exitUsage, "MODEL=DIR", "--tokenizer", "dir")
	f(exitUsage, "from 1 up", "--workers", "0")
	f(exitUsage, "needs a token", "--admin-listen", "0.0.0.0:0")
	f(exitFailure, "no such file", "--config", filepath.Join(t.TempDir(), "absent"))
	f(exitFailure, `c.yaml:2: unknown key "polcy"`, "--config", configFile(t, "workers: 1\npolcy: prefix"))
	f(exitFailure, "already in use", "--listen", taken.Addr().String())
	f(exitFailure, "admin listener.*already in use", "--admin-listen", taken.Addr().String())
}

func TestSignals(t *testing.T) {
	s := engine.StartFor(t, engine.Options{})
	opts := daemontest.Options{Program: os.Args[0], Endpoints: []string{s.URL}, StateDir: t.TempDir()}
	d := daemontest.Start(t, opts)
	d.WriteConfig("polcy: least-load")
	d.Signal(syscall.SIGHUP)
	daemontest.Eventually(t, "the refusal", func() bool { return strings.Contains(d.Log(), "warmpath.yaml:1: unknown key") })
	d.WriteConfig("policy: least-load")
	d.Signal(syscall.SIGHUP)
	daemontest.Eventually(t, "the reload", func() bool { return d.Status().Policy == "least-load" })

	added := engine.StartFor(t, engine.Options{})
	if _, err := d.Admin.Add(t.Context(), api.Target{URL: added.URL}); err != nil {
		t.Fatal(err)
	}
	if _, err := d.Admin.Drain(t.Context(), s.URL); err != nil {
		t.Fatal(err)
	}
	d.Kill()
	d = daemontest.Start(t, opts)
	if state := d.Endpoint(s.URL).State; state != api.StateDrained {
		t.Errorf("after kill -9 the drained endpoint is %s", state)
	}

	lift := added.Inject(engine.Fault{AfterTokens: 2, Stall: true})
	chat := daemontest.Chat{Turns: []string{"Hello"}, MaxTokens: 8, Stream: true}
	response, err := d.Open(t.Context(), http.MethodPost, d.URL+daemontest.ChatPath, chat.JSON()) //nolint:bodyclose // Read closes it.
	d.Shutdown()
	daemontest.Eventually(t, "the stop to begin", func() bool { return d.Get("/readyz").Status == http.StatusServiceUnavailable })
	lift()
	if got := daemontest.Read(response, err); got.Err != nil || got.Text() != engine.Reply("Hello", 8) {
		t.Errorf("across SIGTERM: %+v", got)
	}
}

func TestCheckReportsOnEachEndpoint(t *testing.T) {
	dir := t.TempDir()
	if err := demo.Write(dir); err != nil {
		t.Fatal(err)
	}
	encoder, err := tokenpool.OpenEncoder(tokenpool.Model{Path: dir})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(encoder.Close)
	good := engine.StartFor(t, engine.Options{
		Adapters: []string{"sql"}, MaxModelLen: 4096, Events: &publish.Options{Bind: "tcp://127.0.0.1:0"},
		Tokenize: func(body []byte, chat bool) ([]uint32, error) {
			if chat {
				return encoder.Encode(tokenpool.Chat, body)
			}
			return encoder.Encode(tokenpool.Completion, body)
		},
	})
	const head = "probes: {timeout: 20s}\nmodels: {demo: {tokenizer: %q}}\nendpoints:\n"
	expectOutput(t, runCommand(t, "", "check", "--config", configFile(t, head+"- {url: %s, kv_events: %q}", dir, good.URL, good.Publisher(0).Bind)), exitOK,
		`ok +health +/health answers \(vllm\)`, `ok +auth +no key`, `demo \(4096 tokens\), sql \(adapter on demo\)`, `ok +metrics`, `ok +kv_events`, `ok +agreement`)
	if good.Count() != 0 {
		t.Errorf("the check sent %+v", good.Requests())
	}

	other := engine.StartFor(t, engine.Options{Flavor: engine.SGLang, Unmounted: []string{"/metrics"}})
	keyed, dead := engine.StartFor(t, engine.Options{APIKey: "k"}), engine.StartFor(t, engine.Options{})
	dead.Close()
	file := configFile(t, head+"- {url: %s, kv_events: 'tcp://%s'}\n- %s\n- %s", dir, other.URL, dead.Addr, keyed.URL, dead.URL)
	expectOutput(t, runCommand(t, "", "check", "--config", file), exitFailure,
		`fail +agreement +demo: token 0`, `note +metrics .*--enable-metrics`, `fail +kv_events .*refused`, `fail +auth .*wants an API key`,
		`fail +health .*refused`, `4 of \d+ checks failed`)
	expectOutput(t, runCommand(t, "", "check", "--config", file, "--no-probe"), exitOK, "is valid")
}

func TestCheckReportsMistakes(t *testing.T) {
	file := configFile(t, "workers: 1\npolcy: prefix")
	expectOutput(t, runCommand(t, "", "check"), exitUsage, "--config")
	expectOutput(t, runCommand(t, "", "check", "--config", file), exitFailure, `c.yaml:2: .*did you mean "policy"`)
	expectOutput(t, runCommand(t, "", "check", "--config", configFile(t, "models: {m: {tokenizer: absent}}")), exitFailure,
		`fail +tokenizer +missing`, "no endpoint is configured")
	got := runCommand(t, "", "check", "--config", file, "--json")
	var report checkReport
	if err := json.Unmarshal([]byte(got.stdout), &report); err != nil || got.status != exitFailure || report.OK || report.Problems[0].Line != 2 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestExplainShowsTheCandidates(t *testing.T) {
	a, b := engine.StartFor(t, engine.Options{}), engine.StartFor(t, engine.Options{})
	other := engine.StartFor(t, engine.Options{Models: []string{"other"}})
	d := daemontest.Start(t, daemontest.Options{Endpoints: []string{a.URL, b.URL, other.URL}, YAML: "breaker: {slow_start: 1000h}\nrules: [{headers: {X-Team: b}, reject: not this team}]"})
	chat := daemontest.Chat{Turns: []string{strings.Repeat("A long question. ", 300)}}
	warm := d.Chat(chat).Endpoint()
	explain := func(args ...string) result {
		return runCommand(t, chat.JSON(), append([]string{"explain", "--admin", d.AdminAddr}, args...)...)
	}
	expectOutput(t, explain(), exitOK, `chat for demo, about \d+ prompt tokens`, "go to "+warm, `\* +`+warm+` +[1-9]\d+ +text`, other.URL+` +does not serve the model`)
	expectOutput(t, explain("--json"), exitOK, `"choice": "`+warm)
	expectOutput(t, explain("--header", "X-Team: b"), exitFailure, "not this team")

	a.Close()
	d.WaitState(a.URL, api.StateUnhealthy)
	if err := a.Restart(); err != nil {
		t.Fatal(err)
	}
	d.WaitHealthy()
	daemontest.Eventually(t, "slow start to be shown", func() bool {
		chat.Turns[0] += "?"
		return regexp.MustCompile(a.URL + ` \(slow start\) .*% +-?\d\.\d+s`).MatchString(explain().stdout)
	})
}
