package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"warmpath/assets"
	"warmpath/assets/demo"
	benchdemo "warmpath/benchmarks/demo"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
	"warmpath/tokenpool"
)

// unhurried lets the low-priority tokenizer threads finish on a busy machine.
const unhurried = "tokenizer: {budget: 20s}\n"

func writeFile(t *testing.T, dir, name, content string) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

func writeTokenizer(t *testing.T, dir string) string {
	t.Helper()
	if err := demo.Write(dir); err != nil {
		t.Fatal(err)
	}
	return dir
}

// openDemoEncoder writes the demo tokenizer into a folder, and loads it.
func openDemoEncoder(t *testing.T, dir string) *tokenpool.Encoder {
	t.Helper()
	encoder, err := tokenpool.OpenEncoder(tokenpool.Model{Path: writeTokenizer(t, dir)})
	must(t, err)
	t.Cleanup(encoder.Close)
	return encoder
}

// tokenizingEngine starts an engine with the demo tokenizer. While skewed is set, its second token is another.
func tokenizingEngine(t *testing.T, skewed *atomic.Bool) *engine.Server {
	t.Helper()
	tokenize := benchdemo.Tokenize(openDemoEncoder(t, t.TempDir()))
	return engine.StartFor(t, engine.Options{Tokenize: func(body []byte, chat bool) ([]uint32, error) {
		ids, err := tokenize(body, chat)
		if skewed != nil && skewed.Load() && len(ids) > 1 {
			ids[1]++
		}
		return ids, err
	}})
}

func waitVerdict(t *testing.T, d *daemontest.Daemon, url, verdict string) (a api.Agreement) {
	t.Helper()
	eventually(t, "the verdict "+verdict, func() bool { a = d.Endpoint(url).Tokenizers["demo"]; return a.Verdict == verdict })
	return a
}

func waitTokenizer(t *testing.T, d *daemontest.Daemon, state assets.State) (status api.Tokenizer) {
	t.Helper()
	eventually(t, "the tokenizer to be "+string(state), func() bool {
		var all []api.Tokenizer
		if d.Get("/api/tokenizers").Decode(&all); len(all) > 0 {
			status = all[0]
		}
		return status.State == string(state)
	})
	return status
}

// waitExact waits until so many requests have been counted, which may be after their answers.
func waitExact(t *testing.T, d *daemontest.Daemon, requests float64) {
	t.Helper()
	eventually(t, fmt.Sprint(requests, " exact counts"), func() bool { return d.Metric("warmpath_tokenize_total", `outcome="exact"`) == requests })
}

func TestTokenizerIsComparedAtStartAndAfterARestart(t *testing.T) {
	t.Parallel()
	var skewed atomic.Bool
	s := tokenizingEngine(t, &skewed)
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, Tokenizers: map[string]string{"demo": writeTokenizer(t, t.TempDir())}, YAML: unhurried})
	waitVerdict(t, d, s.URL, api.VerdictAgrees)
	want(t, d.Chat(hello), http.StatusOK)
	waitExact(t, d, 1)

	skewed.Store(true)
	s.Reboot()
	if a := waitVerdict(t, d, s.URL, api.VerdictDiffers); !strings.HasPrefix(a.Detail, "token 1 of") || !strings.Contains(d.Log(), "token 1 of") {
		t.Errorf("the first differing token is not shown: %+v", a)
	}
	want(t, d.Chat(hello), http.StatusOK)
	if d.Metric("warmpath_tokenize_total", `outcome="exact"`) != 1 || d.Metric("warmpath_endpoint_tokenizer_differs") != 1 {
		t.Error("local ids are still trusted")
	}

	skewed.Store(false)
	s.Reboot()
	waitVerdict(t, d, s.URL, api.VerdictAgrees)
}

func TestBrokenTokenizerBlocksOnlyARequiredModel(t *testing.T) {
	t.Parallel()
	for _, required := range []bool{false, true} {
		t.Run(fmt.Sprint("required ", required), func(t *testing.T) {
			t.Parallel()
			s := tokenizingEngine(t, nil)
			d := daemontest.Start(t, options{
				Endpoints: []string{s.URL}, Files: map[string]string{"model/tokenizer.json": `{"model":`},
				YAML: unhurried + fmt.Sprintf("models: {demo: {tokenizer: model, required: %v}}", required),
			})
			waitTokenizer(t, d, assets.Invalid)
			status := map[bool]int{false: http.StatusOK, true: http.StatusServiceUnavailable}[required]
			want(t, d.Chat(hello), status)
			want(t, d.Get("/readyz"), status)
			want(t, d.Get("/healthz"), http.StatusOK)
			want(t, d.Get("/api/tokenizers"), http.StatusOK, `"unavailable":1`, `"reason"`)

			writeTokenizer(t, filepath.Join(d.Dir, "model"))
			waitTokenizer(t, d, assets.Available)
			waitVerdict(t, d, s.URL, api.VerdictAgrees)
			want(t, d.Chat(hello), http.StatusOK)
			want(t, d.Get("/readyz"), http.StatusOK)
		})
	}
}

func TestFolderWithoutATemplate(t *testing.T) {
	t.Parallel()
	s, dir := tokenizingEngine(t, nil), writeTokenizer(t, t.TempDir())
	template := filepath.Join(t.TempDir(), "template.jinja")
	if err := os.Rename(filepath.Join(dir, "chat_template.jinja"), template); err != nil {
		t.Fatal(err)
	}
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, Tokenizers: map[string]string{"demo": dir}, YAML: unhurried})
	waitTokenizer(t, d, assets.Available)
	ends := func(outcome string) {
		t.Helper()
		eventually(t, "the outcome "+outcome, func() bool {
			want(t, d.Chat(hello), http.StatusOK)
			return d.Metric("warmpath_tokenize_total", `outcome="`+outcome+`"`) > 0
		})
	}
	ends("no_template")

	// A rule on tokens makes exact ids worth a call to the engine, though not for an explanation.
	reload(t, d, unhurried+"rules: [{min_tokens: 1000, reject: too long}]")
	ends("remote")
	explain(t, d, chat{Turns: []string{"Only explained"}})
	for _, seen := range s.Seen("/tokenize") {
		if strings.Contains(string(seen.Body), "Only explained") {
			t.Error("an explanation reached the engine")
		}
	}
	want(t, d.Chat(chat{Turns: []string{strings.Repeat("word ", 2000)}}), http.StatusBadRequest, "too long")

	reload(t, d, unhurried+fmt.Sprintf("models: {demo: {chat_template: %q}}", template))
	ends("exact")
}

func TestSealedAssetFromARoot(t *testing.T) {
	t.Parallel()
	s, root := tokenizingEngine(t, nil), t.TempDir()
	sealed, err := assets.At(writeTokenizer(t, filepath.Join(root, "demo"))).Seal(assets.Manifest{Models: []string{"demo"}, Capabilities: assets.Capabilities{Chat: true}})
	if err != nil {
		t.Fatal(err)
	}
	roots := fmt.Sprintf("tokenizer: {asset_roots: [%q]}\n", root)
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: roots})
	if got := waitTokenizer(t, d, assets.Available); got.Fingerprint != sealed.Fingerprint {
		t.Errorf("got %+v, want %s", got, sealed.Fingerprint)
	}
	with := func(field string) string { return "{" + field + "," + hello.JSON()[1:] }
	want(t, d.Post(daemontest.ChatPath, with(`"tools":[{"type":"function","function":{"name":"f"}}]`)), http.StatusBadRequest, "tools_not_allowed")
	want(t, d.Post(daemontest.ChatPath, with(`"chat_template_kwargs":{"enable_thinking":true}`)), http.StatusBadRequest, "thinking_not_allowed")
	if err := d.Reload(roots + "rules: [{tools: true, pool: default}]"); err == nil || !strings.Contains(err.Error(), "doesn't allow tools") {
		t.Errorf("a rule that needs tools gave %v", err)
	}

	reload(t, d, roots+"models: {demo: {revision: another}}")
	waitTokenizer(t, d, assets.Invalid)
	want(t, d.Chat(hello), http.StatusOK)
}
