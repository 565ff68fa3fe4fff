package tokenpool

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"warmpath/assets"
	"warmpath/assets/demo"
	"warmpath/tokenpool/native"
)

func statusOf(pool *Pool, model string) ModelStatus {
	for _, status := range pool.Status() {
		if status.Model == model {
			return status
		}
	}
	return ModelStatus{}
}

func wantState(t *testing.T, pool *Pool, model, state, reason string) {
	t.Helper()
	if got := statusOf(pool, model); got.State != state || !strings.Contains(got.Reason, reason) {
		t.Errorf("%s is %s (%s), want %s (%s)", model, got.State, got.Reason, state, reason)
	}
}

func seal(t *testing.T, dir string, manifest assets.Manifest) *assets.Asset {
	check(t, demo.Write(dir))
	return must(assets.At(dir).Seal(manifest))
}

func TestMendingAFolderNeedsNoRestart(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "model")
	config := one(dir)
	config.Models[0].Required = true
	pool := start(t, Options{}, config)
	becomes := func(state, reason string) {
		t.Helper()
		eventually(t, "the state is "+state+": "+reason, func() bool {
			status := statusOf(pool, "m")
			return status.State == state && strings.Contains(status.Reason, reason)
		})
		err := pool.Tokenize(t.Context(), Request{Model: "m", Body: chat("hi")}, &Result{})
		if !errors.Is(err, ErrUnavailable) || !errors.Is(pool.Ready(), ErrUnavailable) {
			t.Errorf("a request gets %v and readiness is %v", err, pool.Ready())
		}
	}
	becomes("missing", "no such file")
	check(t, os.Mkdir(dir, 0o755))
	write(t, dir, "tokenizer.json", `{"model":{"type":"BPE"}}`)
	becomes("invalid", "tokenizer.json: Missing vocab")
	write(t, dir, "chat_template.jinja", "{% if %}")
	becomes("invalid", "chat template: syntax error")
	write(t, dir, "tokenizer.json", string(demo.Files()["tokenizer.json"]))
	check(t, os.Remove(filepath.Join(dir, "chat_template.jinja")))
	becomes("available", "no chat template")
	if result := tokenize(t, pool, Request{Kind: Completion, Body: []byte(`{"prompt":"hi"}`)}); !result.Exact {
		t.Errorf("a completion needs no template, and is %s", result.Outcome)
	}
	write(t, dir, "chat_template.jinja", "{{ messages[0].content }}")
	eventually(t, "the pool is ready", func() bool { return pool.Ready() == nil })
	if result := tokenize(t, pool, Request{Body: chat("hi")}); !result.Exact || statusOf(pool, "m").Outcomes["unavailable"] != 3 {
		t.Errorf("got %s and %+v", result.Outcome, statusOf(pool, "m"))
	}
}

func TestRootsServeTheModelsThatTheirManifestsList(t *testing.T) {
	root := t.TempDir()
	chatOnly := assets.Capabilities{Chat: true}
	first := seal(t, filepath.Join(root, "v1"), assets.Manifest{ID: "a", Revision: "1", Models: []string{"x", "y", "z"}, Capabilities: chatOnly})
	seal(t, filepath.Join(root, "v2"), assets.Manifest{ID: "a", Revision: "2", Models: []string{"y", "z"}, Capabilities: assets.Capabilities{Chat: true, Tools: true}})
	seal(t, filepath.Join(root, "off"), assets.Manifest{ID: "off", Models: []string{"x", "off"}, Disabled: true})
	check(t, demo.Write(filepath.Join(root, "plain")))
	handles := native.OpenHandles() + 2 // the threads of the two lanes
	pool := start(t, Options{Threads: 1}, Config{Roots: []string{root}, Models: []Model{
		{Name: "y", Revision: "2"}, {Name: "p", Asset: "plain"}, {Name: "other", Asset: "a", Revision: "1"}, {Name: "absent"},
		{Name: "pinned", Path: filepath.Join(root, "v1"), Fingerprint: strings.Repeat("0", 64)},
		{Name: "old", Path: filepath.Join(root, "v1"), Revision: "0"},
	}})
	f := func(model, state, reason, allows string) {
		t.Helper()
		wantState(t, pool, model, state, reason)
		if got := fmt.Sprint(pool.Allows(model)); got != allows {
			t.Errorf("%s allows tools and thinking: %s", model, got)
		}
		if result := tokenize(t, pool, Request{Model: model, Body: chat("hi")}); result.Exact != (state == "available") {
			t.Errorf("%s is %s", model, result.Outcome)
		}
	}
	f("x", "available", "", "false false")
	f("y", "available", "", "true false")
	f("p", "available", "", "true true")
	f("z", "invalid", "configure an asset or a revision", "true true")
	f("off", "disabled", "disabled", "true true")
	f("other", "invalid", "doesn't list the model", "true true")
	f("absent", "missing", "no manifest", "true true")
	f("pinned", "invalid", "the fingerprint is "+first.Fingerprint, "false false")
	f("old", "invalid", `the revision is "1"`, "true true")
	if got := statusOf(pool, "x"); got.Fingerprint != first.Fingerprint || got.Revision != "1" || len(got.Cuts) != 3 {
		t.Errorf("x is %+v", got)
	}
	if got := native.OpenHandles() - handles; got != 3 {
		t.Errorf("models with the same files hold %d handles, want one tokenizer, one fast encoder and one renderer", got)
	}
	seal(t, filepath.Join(root, "new"), assets.Manifest{ID: "absent", Capabilities: chatOnly})
	eventually(t, "the new asset is found", func() bool { return statusOf(pool, "absent").State == "available" })
}

func TestCapabilitiesHoldBeforeTheTokenizerLoads(t *testing.T) {
	dir := t.TempDir()
	seal(t, dir, assets.Manifest{Capabilities: assets.Capabilities{Chat: true, Thinking: true}})
	pool := must(New(Options{}))
	check(t, pool.Configure(t.Context(), one(dir)))
	wantState(t, pool, "m", StateLoading, "")
	if tools, thinking := pool.Allows("m"); tools || !thinking || tokenize(t, pool, Request{Body: chat("hi")}).Outcome != OutcomeUnavailable {
		t.Errorf("allows tools %t and thinking %t", tools, thinking)
	}
}

func TestReloadKeepsAGoodTokenizerOnlyWhileItIsTheConfiguredOne(t *testing.T) {
	dir := demoFolder(t)
	pool := start(t, Options{}, one(dir))
	before := statusOf(pool, "m").Fingerprint
	write(t, dir, "tokenizer.json", "{")
	configure(t, pool, one(dir))
	wantState(t, pool, "m", "available", "keeping the version loaded earlier")
	if statusOf(pool, "m").Fingerprint != before || !tokenize(t, pool, Request{Body: chat("hi")}).Exact {
		t.Error("the loaded tokenizer was lost")
	}
	pinned := one(dir)
	pinned.Models[0].Fingerprint = strings.Repeat("0", 64)
	configure(t, pool, pinned)
	if result := tokenize(t, pool, Request{Body: chat("hi")}); result.Outcome != OutcomeUnavailable || pool.Fingerprint("m") != "" {
		t.Errorf("with another fingerprint configured, a request is %s", result.Outcome)
	}
}

// withTemplates configures a model for each template, all from one folder.
func withTemplates(t *testing.T, dir string, templates ...string) (config Config) {
	for i, template := range templates {
		config.Models = append(config.Models, Model{Name: fmt.Sprint(i), Path: dir, ChatTemplate: write(t, t.TempDir(), "t.jinja", template)})
	}
	return config
}

func TestReloadsUnderTrafficSwapAllModelsAtOnce(t *testing.T) {
	dir, reference := demoFolder(t), demoEncoder(t, "")
	pool := start(t, Options{}, withTemplates(t, dir, "10 a", "10 b"))
	var traffic sync.WaitGroup
	var done atomic.Bool
	traffic.Go(func() {
		var result Result
		latest := ""
		for i := 0; !done.Load(); i++ {
			err := pool.Tokenize(t.Context(), Request{Model: fmt.Sprint(i % 2), Body: chat("hi")}, &result)
			generation, _, _ := strings.Cut(reference.Decode(result.IDs), " ")
			if err != nil || !result.Exact || generation < latest {
				t.Errorf("%v, %s: generation %s follows %s", err, result.Outcome, generation, latest)
				return
			}
			latest = generation
		}
	})
	for generation := 11; generation < 16; generation++ {
		before := pool.Fingerprint("0")
		configure(t, pool, withTemplates(t, dir, fmt.Sprint(generation, " a"), fmt.Sprint(generation, " b")))
		if pool.Fingerprint("0") == before {
			t.Error("another template has the same fingerprint")
		}
	}
	done.Store(true)
	traffic.Wait()
}

// endsAfter is a context that ends once some native handles have been opened.
type endsAfter struct {
	context.Context
	handles int
}

func (c endsAfter) Err() error {
	if native.OpenHandles() >= c.handles {
		return context.Canceled
	}
	return nil
}

func TestReloadCancelledHalfWayFreesWhatItMade(t *testing.T) {
	dir := demoFolder(t)
	pool := stalled(t, one(dir))
	handles, before := native.OpenHandles(), pool.table.Load()
	pool.rebuild(endsAfter{t.Context(), handles + 4}, withTemplates(t, dir, "a", "b", "c", "d"), true)
	if pool.table.Load() != before || native.OpenHandles() != handles {
		t.Errorf("the table changed, or %d handles are left", native.OpenHandles()-handles)
	}
}

func TestShutdownDuringAReloadFreesEverything(t *testing.T) {
	var templates []string
	for i := range 200 {
		templates = append(templates, fmt.Sprint(i))
	}
	config := withTemplates(t, demoFolder(t), templates...)
	handles := native.OpenHandles()
	pool := must(New(Options{Threads: 1}))
	stop := run(t, pool)
	check(t, pool.Configure(t.Context(), config))
	eventually(t, "loading has begun", func() bool { return native.OpenHandles() > handles+4 })
	stop()
	check(t, pool.Wait(t.Context()))
	if left := native.OpenHandles() - handles; left != 0 || pool.Configure(t.Context(), config) == nil {
		t.Errorf("%d handles are left, or a stopped pool took a configuration", left)
	}
	if result := tokenize(t, pool, Request{Model: "0", Body: chat("hi")}); result.Outcome != OutcomeUnavailable {
		t.Errorf("after shutdown a request is %s", result.Outcome)
	}
}

func TestBadConfigurationsAreRefused(t *testing.T) {
	for want, config := range map[string]Config{
		"negative":        {Budget: -1},
		"root is empty":   {Roots: []string{""}},
		"has no name":     {Models: []Model{{Path: "x"}}},
		"given twice":     {Models: []Model{{Name: "m", Path: "x"}, {Name: "m", Path: "y"}}},
		"not both":        {Models: []Model{{Name: "m", Path: "x", Asset: "a"}}},
		"no asset root":   {Models: []Model{{Name: "m", Asset: "a"}}},
		"content format":  {Models: []Model{{Name: "m", Path: "x", ContentFormat: "list"}}},
		"64 hex digits":   {Models: []Model{{Name: "m", Path: "x", Fingerprint: "sha256:abc"}}},
		"template argume": {Models: []Model{{Name: "m", Path: "x", TemplateKwargs: map[string]any{"k": map[any]any{}}}}},
	} {
		if err := config.Validate(); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
