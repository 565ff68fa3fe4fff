package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"warmpath/assets"
	"warmpath/assets/demo"
	"warmpath/assets/textfile"
	"warmpath/daemon/kvevents"
)

func write(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func loadIn(t *testing.T, dir, text string) (*Config, error) {
	t.Helper()
	return Source{File: write(t, dir, "c.yaml", text), Getenv: func(name string) string {
		return map[string]string{"CREDENTIALS_DIRECTORY": dir}[name]
	}}.Load()
}

func mustLoad(t *testing.T, dir, text string) *Config {
	t.Helper()
	c, err := loadIn(t, dir, text)
	if err != nil {
		t.Fatalf("%q: %v", text, err)
	}
	return c
}

func TestMistakesNameLineCauseAndFix(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "empty", "# none\n")
	write(t, dir, "one", "sk-one\n")
	write(t, dir, "two", "sk-one\nsk-two\n")
	write(t, dir, "spaced", "sk-one\nsk-two tenant\n")
	write(t, dir, "revoked", "#sk-one\n")
	f := func(text string, line int, want string) {
		t.Helper()
		_, err := loadIn(t, dir, text)
		place := fmt.Sprintf("c.yaml:%d: ", line)
		if err == nil || !strings.Contains(err.Error(), place) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%q\n got %v\nwant one problem with %s%s", text, err, place, want)
		}
		if err != nil && strings.Contains(err.Error(), "sk-") {
			t.Errorf("the error shows a key: %v", err)
		}
	}
	// Keys.
	f("policy: prefix\nendponts: [a:1]", 2, `did you mean "endpoints"?`)
	f("fast-path: off", 1, `did you mean "fast_path"?`)
	f("timeouts:\n  firstByte: 1s", 2, `did you mean "first_byte"?`)
	f("timeouts:\nfirst_byte: 1s", 2, "it belongs at timeouts.first_byte")
	f("admin_listen: 127.0.0.1:1", 1, "it belongs at admin.listen")
	f("log:\n  policy: prefix", 2, "top level")
	f("queue:\n  colour: red", 2, "the keys here are size, timeout")
	f("policy: prefix\n\npolicy: least-load", 3, "already set on line 1")
	// Syntax.
	f("log:\n  level: info\n\tformat: json", 3, "spaces, not tabs")
	f("workers: 1\nendpoints:\n  - a:1\n  - [::1]:8000\n  - b:1", 4, "IPv6 address in quotes")
	f("log:\n  level: info\n  format: json\n access_file: x", 4, "indentation")
	f("clients:\n  cors_origins: [*]", 2, "* in quotes")
	f("workers: 1\nlog: *nowhere\n", 2, "unknown anchor")
	f("log:\n\u00a0 level: info", 2, "no-break space")
	f("workers: 1\n# caf\xe9", 2, "save the file as UTF-8")
	f("workers: 1\n---\nworkers: 2", 2, "second document")
	f("log:\n  level:info", 2, "a space after the colon")
	f("endpoints:\n  url: a:1", 1, `start each item with "- "`)
	f("endpoints:\n  - a:1\n  -\n", 3, "the item is empty")
	f("log: &a\n  <<: *a", 1, "aliases repeat or nest too much")
	f("policy:\u00a0prefix", 1, "no-break space")
	f("```yaml\nworkers: 1\n```", 1, "Markdown fence")
	// Values.
	f("rules:\n  - pool: default\n    max_tokens:", 3, "has no value")
	f("timeouts: {idle: 30}", 1, "write 30s for seconds")
	f("timeouts: {idle: soon}", 1, "like 250ms")
	f("timeouts: {idle: 0s}", 1, "must be above 0")
	f("timeouts: {idle: -1s}", 1, "negative")
	f("limits:\n  body_bytes: 1,5GiB", 2, "not a size")
	f("workers: 2.5", 1, "not a whole number")
	f("workers: 1e30", 1, "too large")
	f("workers: 999", 1, "outside 1 to 256")
	f("rules: [{pool: default, max_tokens: 8k}]", 1, "plain digits")
	f("kernel_relay: maybe", 1, "neither true nor false")
	f("policy: round_robin", 1, `did you mean "round-robin"?`)
	f("policy: cache_aware", 1, "choose from prefix, round-robin, least-load")
	f("listen: 8080", 1, "127.0.0.1:8080 for this machine")
	f("listen: http://0.0.0.0:8080/", 1, "write 0.0.0.0:8080")
	f("retries: {statuses: [503, 400]}", 1, "400 is not an engine's failure")
	f("limits: {body_bytes: 1GiB, buffered_bytes: 1MiB}", 1, "could never be read")
	f("probes: {interval: 1ms}", 1, "10ms or more")
	// Endpoints.
	f("endpoints:\n  - a:1\n  - gpu1", 3, "gpu1:8000")
	f("endpoints:\n  - a:1\n  - http://A:1/v1/", 3, "already endpoints[0]")
	f("endpoints:\n  - pool: x", 2, "url is missing")
	f("endpoints:\n  - url: a:1\n    role: prefil", 3, `did you mean "prefill"?`)
	f("endpoints:\n  - url: a:1\n    pool: a, b", 3, "several pools as [a, b]")
	f("endpoints:\n  - url: a:1\n    routes:\n      completion: false", 4, `did you mean "completions"?`)
	f("endpoints:\n  - url: a:1\n    tls: {server_name: b}", 3, "use https")
	f("endpoints:\n  - url: https://a\n    tls: {ca_file: one}", 3, "holds no PEM certificate")
	f("endpoints:\n  - url: a:1\n    kv_events: 5557", 3, "tcp://")
	f("endpoints: ['http://me:sk-one@a:1']", 1, "credentials")
	f("discovery:\n  dns:\n    - name: a\n", 3, "set port")
	// Secrets.
	f("admin:\n  listen: 0.0.0.0:9190", 2, "needs a token")
	f("admin:\n  listen: :9190", 2, "needs a token")
	f("admin:\n  token: sk-one", 2, "{file: PATH} or {credential: NAME}")
	f("admin:\n  token:", 2, "would turn it off")
	f("admin:\n  token: {file: two}", 2, "holds 2 keys")
	f("admin:\n  token: {file: absent}", 2, "no such file")
	f("admin:\n  token: {credential: ../one}", 2, "for a path, use file")
	f("clients:\n  api_keys: []", 2, "would turn it off")
	f("clients:\n  api_keys: [sk-one]", 2, "secrets don't go in the configuration")
	f("endpoint_defaults:\n  api_key: {file: empty}", 2, "holds no key")
	f("clients:\n  api_keys: [{file: spaced}]", 2, "spaced:2: a key is one word")
	f("clients:\n  api_keys: [{file: revoked}]", 2, "can't start with #")
	f("clients:\n  api_keys:\n  - file: one\n  - file: two", 4, "shares a key")
	f("clients:\n  cors_origins: [chat.example.com]", 2, "not an origin")
	f("tls: {cert_file: one}", 1, "go together")
	// Routing and models.
	f("endpoints: [{url: a:1, pool: long}]\nrules:\n  - pool: lung", 3, `did you mean "long"?`)
	f("rules:\n  - max_tokens: 5", 2, "either pool, or reject")
	f("rules:\n  - reject: true", 2, "the message for the client")
	f("aliases: {a: b}\nrules:\n  - {models: a, pool: default}", 3, "write b")
	f("aliases:\n  a: b\n  b: c", 2, "itself an alias")
	f("aliases:\n  a: {b: 0}", 2, "weight above 0")
	f("extra_routes: [/tokenizer_info]", 1, "such as GET /tokenizer_info")
	f("extra_routes: [GET /v1/*]", 1, "exact path")
	f("models:\n  m.1: {required: true}", 2, "has no tokenizer")
	f("models:\n  m:\n    tokenizer: x\n    fingerprint: abc", 4, "fingerprint")
}

func TestAllMistakesComeAtOnce(t *testing.T) {
	_, err := loadIn(t, t.TempDir(), "policy: x\nlisten: y\nendpoints: [z]")
	if invalid, ok := errors.AsType[*Error](err); !ok || len(invalid.Problems) != 3 || invalid.Problems[2].Line != 3 {
		t.Errorf("got %v", err)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const text = "# Modèles\nendpoints:\n  - url: http://a:8000\n    pool: [x]\n\t\nlimits:\n  body_bytes: 1MiB\n"
	dir := t.TempDir()
	want := mustLoad(t, dir, text)
	wide := func(first, second int) string {
		var b []byte
		for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
			b = append(b, byte(unit>>first), byte(unit>>second))
		}
		return string(b)
	}
	for _, variant := range []string{
		"\ufeff" + text, wide(0, 8), wide(8, 0), "---\n" + text + "---\n", strings.TrimSpace(text),
		strings.ReplaceAll(text, "\n", "\r\n"), strings.ReplaceAll(text, "\n", "\r"), strings.ReplaceAll(text, "\n", "  \n"),
		strings.Replace(text, "[x]", "x", 1), strings.Replace(text, "1MiB", "1 mib", 1), strings.Replace(text, "1MiB", "1_048_576", 1),
		`{"endpoints": [{"url": "a:8000", "pool": ["x"]}], "limits": {"body_bytes": 1048576}}`,
		"endpoints:\n- <<: [{pool: x, url: b:1}]\n  url: a:8000\nlimits: {body_bytes: '1MiB'}\nrules:\n",
	} {
		if got := mustLoad(t, dir, variant); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %+v", variant, got)
		}
	}
	if want.Limits.BodyBytes != 1<<20 || want.Endpoints[0].Pool[0] != "x" {
		t.Errorf("got %+v", want)
	}
}

func TestURLForms(t *testing.T) {
	for text, want := range map[string]string{
		"http://a:8000/": "http://a:8000", "http://a:8000/v1": "http://a:8000", "HTTP://A:8000/v1/": "http://a:8000",
		"a:8000": "http://a:8000", "10.0.0.1:80": "http://10.0.0.1:80", "https://a": "https://a:443",
		`"[::1]:8000"`: "http://[::1]:8000", "http://[::1]:8000/v1": "http://[::1]:8000",
		"unix:///run/a.sock": "unix:///run/a.sock", "unix:/run/a.sock": "unix:///run/a.sock", "http://a:1/llm/v1": "http://a:1/llm",
	} {
		if got := mustLoad(t, t.TempDir(), "endpoints:\n  - "+text).Endpoints[0].URL; got != want {
			t.Errorf("%s gave %s, want %s", text, got, want)
		}
	}
}

func TestValues(t *testing.T) {
	dir := t.TempDir()
	c := mustLoad(t, dir, `
workers: 010
fast_path: off
breaker: {slow_start: 0s}
scheduler: {max_hold: 0}
queue: {size: 0, timeout: 1m 30s}
log: {access_file: "-"}
clients: {hide_routing: yes, cors_origins: "https://Chat.example.com/"}
models: {m: {tokenizer: tok, revision: 0123, chat_template_kwargs: {enable_thinking: false}}}
discovery: {files: [{path: fleet.txt}]}
endpoint_defaults: {max_requests: 8, pool: big, kv_events: "tcp://*:5557"}
endpoints: [a:1, {url: b:1, max_requests: 0, pool: small, kv_events: null}]
`)
	got := []any{
		c.Workers, c.FastPath, c.Breaker.SlowStart < 0, c.Scheduler.MaxHold < 0, c.Queue, c.Log.AccessFile,
		c.Clients.HideRouting, c.Clients.CORSOrigins, c.Models["m"], c.Discovery.Sources().Files[0].Path,
		c.Endpoints[0].MaxRequests, c.Endpoints[0].KVEvents.Options("::1").Connect, c.Endpoints[1].EndpointOptions,
		c.Discovered("http://c:1", "", "decode", kvevents.Source{}).Pool,
	}
	want := []any{
		10, "off", true, true, Queue{Size: -1, Timeout: 90 * time.Second}, Stdout,
		true, []string{"https://chat.example.com"},
		Model{Tokenizer: Path(dir + "/tok"), Revision: "0123", ChatTemplateKwargs: map[string]any{"enable_thinking": false}}, dir + "/fleet.txt",
		8, "tcp://[::1]:5557", EndpointOptions{Pool: []string{"small"}},
		[]string{"big"},
	}
	for i := range want {
		if !reflect.DeepEqual(got[i], want[i]) {
			t.Errorf("value %d is %+v, want %+v", i, got[i], want[i])
		}
	}
}

func TestSecrets(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "keys", "\ufeff# Team A\r\nsk-one \r\n\r\nsk-two")
	write(t, dir, "token", "sk-admin\n")
	const text = "admin: {listen: ':9190', token: {credential: token}}\nclients: {api_keys: [{file: keys, tenant: a}]}"
	c := mustLoad(t, dir, text)
	keys := c.RouterSettings().APIKeys
	if c.Admin.Token.Value() != "sk-admin" || len(keys) != 2 || keys[0].Secret != "sk-one" || keys[1].Secret != "sk-two" || keys[1].Tenant != "a" {
		t.Errorf("got %q and %+v", c.Admin.Token.Value(), keys)
	}
	if printed := fmt.Sprintf("%+v %+v", c, *c.Admin.Token); strings.Contains(printed, "sk-") {
		t.Errorf("printing shows a key: %s", printed)
	}
	if _, err := (Source{File: filepath.Join(dir, "c.yaml")}).Load(); err == nil || !strings.Contains(err.Error(), "LoadCredential=token:PATH") {
		t.Errorf("outside systemd: %v", err)
	}
}

func TestFilesWithoutKeysWarnAndStayClosed(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "one", "sk-one")
	f := func(text string, requireKey bool, keys int, warned ...string) {
		t.Helper()
		c := mustLoad(t, dir, text)
		var got []string
		for _, w := range c.Warnings() {
			got = append(got, w.Key)
		}
		if s := c.RouterSettings(); s.RequireKey != requireKey || len(s.APIKeys) != keys || !slices.Equal(got, warned) {
			t.Errorf("%s: a key is required: %v; %d keys; warnings for %q", text, s.RequireKey, len(s.APIKeys), got)
		}
	}
	f("", false, 0)
	f("clients: {api_keys: [{file: one}]}", true, 1)
	for _, content := range []string{"", " \r\n\n", "# sk-one\n", "\ufeff", "\xff\xfe\r\x00\n\x00"} {
		write(t, dir, "none", content)
		f("clients: {api_keys: [{file: none}]}", true, 0, "clients.api_keys[0]", "clients.api_keys")
		f("clients: {api_keys: [{file: one}, {credential: none}]}", true, 1, "clients.api_keys[1]")
		f("admin: {token: {file: none}}", false, 0, "admin.token")
	}
}

func TestCheckReload(t *testing.T) {
	dir := t.TempDir()
	f := func(running, next, want string) {
		t.Helper()
		err := mustLoad(t, dir, running).CheckReload(mustLoad(t, dir, next))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("from %q to %q: got %v, want %q", running, next, err, want)
		}
	}
	f("policy: least-load", "policy: prefix", "")
	f("workers: 1", "workers: 2\nfast_path: off", "fast_path, workers can't change")
	f("policy: least-load", "", "now empty")
	f("policy: least-load", "\ufeff\r\n", "now empty")
	f("policy: least-load", "# the defaults", "")
	f("", "", "")
}

func TestFlagsOverrideTheFile(t *testing.T) {
	off := false
	c, err := Source{
		File: write(t, t.TempDir(), "c.yaml", "policy: least-load\nworkers: 3\nkernel_relay: true\nendpoints: [a:1]\nmodels: {m: {required: true}}"),
		Flags: Flags{
			Policy: "round-robin", KernelRelay: &off, Endpoints: []string{"b:2/"}, Tokenizers: map[string]string{"m": "dir"},
		},
	}.Load()
	if err != nil {
		t.Fatal(err)
	}
	got := []any{c.Policy, c.Workers, c.KernelRelay, c.Endpoints, c.Models["m"]}
	if want := []any{"round-robin", 3, false, []Endpoint{{URL: "http://b:2"}}, Model{Tokenizer: "dir", Required: true}}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestRulesNeedTheirAssetsCapabilities(t *testing.T) {
	dir := t.TempDir()
	for name, tools := range map[string]bool{"plain": false, "agent": true} {
		folder := filepath.Join(dir, "assets", name)
		if err := demo.Write(folder); err != nil {
			t.Fatal(err)
		}
		if _, err := assets.At(folder).Seal(assets.Manifest{Models: []string{name}, Capabilities: assets.Capabilities{Chat: true, Tools: tools}}); err != nil {
			t.Fatal(err)
		}
	}
	f := func(rule, want string) {
		t.Helper()
		_, err := loadIn(t, dir, "tokenizer: {asset_roots: assets}\nrules:\n  - "+rule)
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", rule, err, want)
		}
	}
	f("{models: [agent, plain], tools: true, pool: default}", "c.yaml:3: rules[0].tools: the asset of plain doesn't allow tools")
	f("{thinking: true, pool: default}", "the asset of agent, plain doesn't allow thinking")
	f("{models: agent, tools: true, pool: default}", "")
	f("{tools: true, pool: default}", "")
	f("{models: plain, tools: false, pool: default}", "")
	f("{models: unsealed, thinking: true, pool: default}", "")
}

func FuzzDecode(f *testing.F) {
	examples, _ := filepath.Glob("../../docs/examples/*.yaml")
	for _, path := range examples {
		content, _ := os.ReadFile(path)
		f.Add(content)
	}
	f.Add([]byte("a: &a [*a]\nlog: &b {<<: *b}\nendpoints: [{url: [::1]:1}]"))
	f.Add([]byte("\xff\xfea\x00:"))
	// Validation is left out: it would open whatever files the fuzzer names.
	f.Fuzz(func(t *testing.T, content []byte) {
		text, r := textfile.Decode(content), &report{lines: map[string]int{}}
		decode(text, r)
		for _, p := range r.problems {
			if p.Message == "" || p.Line < 0 {
				t.Fatalf("a problem without a cause or place: %+v", p)
			}
		}
	})
}
