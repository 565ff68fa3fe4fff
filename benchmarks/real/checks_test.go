//go:build real

package real

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"warmpath/benchmarks/load"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// This file holds the checks that every engine gets.

// tokenizerYAML gives warmpath the tokenizer and template that the engines have.
func tokenizerYAML(t *testing.T) string { return folderYAML(t, installed(t, "WARMPATH_MODEL")) }

func folderYAML(t *testing.T, folder string) string {
	return fmt.Sprintf("models: {%s: {tokenizer: %q, chat_template: %q}}\n", model, folder, here(t, "testdata/tools.jinja"))
}

// plainTokenizer copies the model's tokenizer and names no class for it. warmpath then takes
// tokenizer.json as it is written, as llama.cpp and SGLang do.
func plainTokenizer(t *testing.T) string {
	folder := t.TempDir()
	for _, name := range []string{"tokenizer.json", "tokenizer_config.json"} {
		content, err := os.ReadFile(filepath.Join(installed(t, "WARMPATH_MODEL"), name))
		content = bytes.Replace(content, []byte(`"GPT2Tokenizer"`), []byte("null"), 1)
		if err := errors.Join(err, os.WriteFile(filepath.Join(folder, name), content, 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return folder
}

// prose returns text that no other test sends.
func prose(bytes int) string { return load.Prose(rand.New(rand.NewPCG(rand.Uint64(), 0)), bytes) }

func checkDiscovery(t *testing.T, d *daemontest.Daemon, kind string, cacheTokens int) {
	for _, e := range d.Status().Endpoints {
		daemontest.Eventually(t, "a scrape and the tokenizer's probes", func() bool {
			e = d.Endpoint(e.ID)
			verdict := e.Tokenizers[model].Verdict
			return e.Load != nil && (verdict == api.VerdictAgrees || verdict == api.VerdictDiffers)
		})
		if e.Engine != kind || !slices.Equal(e.Models, []string{model}) || e.CacheTokens != cacheTokens || e.Tokenizers[model].Verdict != api.VerdictAgrees {
			t.Errorf("want %s serving %s from %d tokens of cache, with our tokenizer; got %+v", kind, model, cacheTokens, e)
		}
	}
	if list := ok(t, call(d.URL+"/v1/models", "")).Body; !strings.Contains(list, model) || strings.Contains(list, installed(t, "WARMPATH_MODEL")) {
		t.Errorf("the list must name the model and not its folder: %s", list)
	}
}

// decisionOf returns warmpath's record of the request that got an answer.
func decisionOf(t *testing.T, d *daemontest.Daemon, answer daemontest.Answer) (decision api.Decision) {
	t.Helper()
	daemontest.Eventually(t, "the request's record", func() bool {
		recent := d.Status().Recent
		at := slices.IndexFunc(recent, func(r api.Decision) bool { return r.RequestID == answer.Header.Get("X-Request-Id") })
		if at >= 0 {
			decision = recent[at]
		}
		return at >= 0
	})
	return decision
}

// checkUsage sends one prompt to one engine by each API. However an API spells and splits the
// counts, warmpath must read what a plain chat completion reports.
func checkUsage(t *testing.T, d *daemontest.Daemon) {
	text := prose(700)
	chat := load.Chat{Model: model, MaxTokens: 2}
	chat.Say("user", text)
	var want load.Sample
	for range 2 {
		want = load.Send(t.Context(), d.Client, d.URL+daemontest.ChatPath, chat.Body())
	}
	if want.Err != nil || want.CachedTokens < want.PromptTokens/2 {
		t.Fatalf("a repeated prompt was not cached: %+v", want)
	}
	messages := fmt.Sprintf(`"max_tokens":2,"messages":[{"role":"user","content":%q}]`, text)
	for path, fields := range map[string]string{
		daemontest.ChatPath: messages,
		"/v1/messages":      messages,
		"/v1/responses":     fmt.Sprintf(`"max_output_tokens":2,"input":%q`, text),
	} {
		for _, stream := range []string{"", `,"stream":true,"stream_options":{"include_usage":true}`} {
			got := decisionOf(t, d, ok(t, d.Post(path, `{"model":"smol",`+fields+stream+"}")))
			if got.CachedTokens == nil {
				t.Errorf("%s %s: no cached tokens were read", path, stream)
			} else if got.PromptTokens != want.PromptTokens || *got.CachedTokens != want.CachedTokens {
				t.Errorf("%s %s: read %d of %d cached, want %d of %d", path, stream, *got.CachedTokens, got.PromptTokens, want.CachedTokens, want.PromptTokens)
			}
		}
	}
}

// checkLimits sends requests near the context length. warmpath must not refuse one that the engine would serve.
func checkLimits(t *testing.T, d *daemontest.Daemon, url string) {
	daemontest.Eventually(t, "exact token counts", func() bool { return d.Endpoint(url).Tokenizers[model].Verdict == api.VerdictAgrees })
	compareLimits(t, d, url)
}

func compareLimits(t *testing.T, d *daemontest.Daemon, url string) {
	const messages = `"messages":[{"role":"user","content":"What is the capital of France? «Paris»"}],"stop":[" "],"stop_sequences":[" "]`
	long := fmt.Sprintf(`"max_tokens":1,"prompt":%q`, strings.Repeat("word ", 9000))
	for _, r := range []struct{ path, fields string }{
		{daemontest.ChatPath, messages + `,"max_tokens":8190`},
		{daemontest.ChatPath, messages + `,"max_completion_tokens":32000`},
		{daemontest.ChatPath, messages + `,"max_tokens":32000,"max_completion_tokens":4`},
		{daemontest.ChatPath, messages + `,"max_tokens":-1`},
		{daemontest.ChatPath, messages + `,"max_tokens":8190,"truncate_prompt_tokens":1`},
		{"/v1/messages", messages + `,"max_tokens":32000`},
		{"/v1/messages/count_tokens", messages + `,"max_tokens":32000`},
		{"/v1/completions", long},
		{"/v1/completions", long + `,"truncate_prompt_tokens":8`},
		{"/tokenize", long},
	} {
		body := `{"model":"smol",` + r.fields + "}"
		if direct, through := call(url+r.path, body), d.Post(r.path, body); direct.Status != through.Status {
			t.Errorf("%s ...%s: the engine answers %d, and warmpath %d %.200s", r.path, body[len(body)-min(len(body), 60):], direct.Status, through.Status, through.Body)
		}
	}
}

// endless is a request that would run for longer than daemontest.Patience.
func endless(stream bool) string {
	return fmt.Sprintf(`{"model":"smol","messages":[{"role":"user","content":"Count."}],"max_tokens":8000,"ignore_eos":true,"stream":%t}`, stream)
}

// occupy starts an endless request, and returns the way to hang up.
func occupy(t *testing.T, d *daemontest.Daemon, stream bool) (hangUp func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan daemontest.Answer)
	go func() {
		done <- daemontest.Read(d.Open(ctx, http.MethodPost, d.URL+daemontest.ChatPath, endless(stream))) //nolint:bodyclose // Read closes it.
		close(done)
	}()
	return func() {
		cancel()
		if answer := <-done; answer.Err == nil {
			t.Errorf("the request ended by itself: %d %.300s", answer.Status, answer.Body)
		}
	}
}

// checkCancellation hangs up on warmpath, and watches the engines' own gauge of running requests.
// It reads that through warmpath, because more scrapes would keep llama.cpp from noticing.
func checkCancellation(t *testing.T, d *daemontest.Daemon, gauge string, engines []*server) {
	running := func() bool {
		return slices.ContainsFunc(d.Status().Endpoints, func(e api.Endpoint) bool { return e.Load != nil && e.Load.Running > 0 })
	}
	for _, stream := range []bool{true, false} {
		hangUp := occupy(t, d, stream)
		daemontest.Eventually(t, "an engine to generate", running)
		hangUp()
		daemontest.Eventually(t, "the engine to stop", func() bool { return !running() })
		if left := metric(t, gauge, engines...); left != 0 {
			t.Errorf("%d requests still run", left)
		}
	}
}
