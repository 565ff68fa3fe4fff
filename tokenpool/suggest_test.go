package tokenpool

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"warmpath/assets/demo"
)

// demoEngine tokenizes as the demo tokenizer does, with skew added to its first id.
type demoEngine struct {
	encoder *Encoder
	skew    uint32
}

func (e demoEngine) Tokenize(_ context.Context, body []byte) ([]byte, error) {
	var request struct{ Messages []any }
	kind := Completion
	if json.Unmarshal(body, &request) == nil && request.Messages != nil {
		kind = Chat
	}
	ids, err := e.encoder.Encode(kind, body)
	if err != nil {
		return nil, err
	}
	ids[0] += e.skew
	return json.Marshal(map[string]any{"tokens": ids})
}

func writeDemo(t *testing.T, path ...string) string {
	dir := filepath.Join(path...)
	check(t, os.MkdirAll(dir, 0o755))
	check(t, demo.Write(dir))
	return dir
}

func TestOnlyFoldersUnderARootAreTakenFromEngines(t *testing.T) {
	top := t.TempDir()
	root := filepath.Join(top, "root")
	inside, outside := writeDemo(t, root, "org/m"), writeDemo(t, top, "root-other")
	deep, sealed := writeDemo(t, root, "a/b/c/d/e"), writeDemo(t, root, "sealed")
	write(t, sealed, "warmpath-asset.json", "{}")
	check(t, os.Symlink(outside, filepath.Join(root, "out")))
	check(t, os.Symlink(inside, filepath.Join(top, "in")))
	pool := start(t, Options{}, Config{Roots: []string{root}})
	for source, want := range map[string]string{
		inside: inside, deep: deep, top + "/in": inside, root + "/a/../org/m/": inside, "org/m": inside,
		outside: "", root + "/../root-other": "", root + "/out": "", root + "/out/../org/m": "", "../root-other": "", "out": "",
		root: "", root + "/absent": "", sealed: "", "sealed": "", inside + "\x00": "",
	} {
		pool.Suggest([]Suggestion{{"m", source}})
		configure(t, pool, Config{Roots: []string{root}})
		var got string
		for _, status := range pool.Status() {
			got = status.Path
		}
		if got != want {
			t.Errorf("%q gave the folder %q, want %q", source, got, want)
		}
	}
}

func TestSuggestedTokenizerIsUsedOnceAnEngineAgrees(t *testing.T) {
	root, encoder := t.TempDir(), demoEncoder(t, "")
	dir, config := writeDemo(t, root, "m"), Config{Roots: []string{root}}
	pool := start(t, Options{}, config)
	wantUsed := func(when string, want bool) {
		t.Helper()
		if result := tokenize(t, pool, Request{Body: chat("Hi")}); pool.Has("m") != want || result.Exact != want {
			t.Fatalf("%s: Has is %v and the outcome %v", when, pool.Has("m"), result.Outcome)
		}
	}
	pool.Suggest([]Suggestion{{"m", "/absent"}, {"m", dir}})
	eventually(t, "a load without a reload", func() bool { return pool.Fingerprint("m") != "" })
	wantUsed("before the probes", false)
	must(pool.Verify(t.Context(), "m", demoEngine{encoder, 1}))
	wantUsed("after a mismatch", false)
	must(pool.Verify(t.Context(), "m", demoEngine{encoder, 0}))
	wantUsed("after agreement", true)
	configure(t, pool, config)
	wantUsed("after a reload", true)

	configure(t, pool, Config{Roots: config.Roots, Models: []Model{{Name: "m", Path: root + "/absent"}}})
	if status := pool.Status()[0]; status.State != "missing" {
		t.Errorf("the configured folder gave way: %+v", status)
	}
	configure(t, pool, config)
	pool.Suggest(nil)
	eventually(t, "the tokenizer to go with its engine", func() bool { return pool.Fingerprint("m") == "" })
}

func TestSuggestedTokenizersAreBounded(t *testing.T) {
	root := writeDemo(t, t.TempDir())
	pool := start(t, Options{}, Config{})
	var all []Suggestion
	for i := range 1000 {
		all = append(all, Suggestion{fmt.Sprint("m", i), root})
	}
	pool.Suggest(all)
	configure(t, pool, Config{Roots: []string{root}})
	if n := len(pool.Status()); n != maxSuggested {
		t.Errorf("%d tokenizers", n)
	}
}
