package main

import (
	"testing"

	"warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/tokenpool"
)

func TestCheckNamesASharedPublisher(t *testing.T) {
	a := engine.StartFor(t, engine.Options{Events: &publish.Options{Bind: "tcp://127.0.0.1:0"}})
	b := engine.StartFor(t, engine.Options{})
	file := configFile(t, "probes: {timeout: 20s}\nendpoint_defaults: {kv_events: %q}\nendpoints: [%q, %q]", a.Publisher(0).Bind, a.URL, b.URL)
	const shared = `fail +kv_events +not trusted: tcp://\S+ is also the kv_events address of `
	expectOutput(t, runCommand(t, "", "check", "--config", file), exitFailure, shared+a.URL, shared+b.URL, `2 of \d+ checks failed`)
}

func TestCheckNamesATokenizerThatNoModelUses(t *testing.T) {
	dir := t.TempDir()
	if err := demo.Write(dir); err != nil {
		t.Fatal(err)
	}
	s := engine.StartFor(t, engine.Options{Models: []string{"smol"}})
	expectOutput(t, runCommand(t, "", "check", "--endpoint", s.URL, "--tokenizer", "Smol="+dir), exitFailure,
		`fail +models +no engine serves "Smol", so this tokenizer is not used; did you mean "smol"\?`)
}

func TestCheckSuggestsOrTriesTheEnginesFolder(t *testing.T) {
	dir := t.TempDir()
	if err := demo.Write(dir); err != nil {
		t.Fatal(err)
	}
	encoder, err := tokenpool.OpenEncoder(tokenpool.Model{Path: dir})
	if err != nil {
		t.Fatal(err)
	}
	defer encoder.Close()
	same := engine.StartFor(t, engine.Options{Root: dir, Tokenize: func(body []byte, chat bool) ([]uint32, error) {
		return encoder.Encode(map[bool]tokenpool.Kind{true: tokenpool.Chat, false: tokenpool.Completion}[chat], body)
	}})
	other := engine.StartFor(t, engine.Options{Root: dir})
	f := func(root string, s *engine.Server, want ...string) {
		t.Helper()
		file := configFile(t, "probes: {timeout: 20s}\ntokenizer: {asset_roots: [%q]}\nendpoints: [%q]", root, s.URL)
		expectOutput(t, runCommand(t, "", "check", "--config", file), exitOK, want...)
	}
	f(t.TempDir(), same, `note +tokenizer +none, .* from "`+dir)
	f(dir, same, `ok +tokenizer +`+dir+", which the engine names", "ok +agreement")
	f(dir, other, `note +tokenizer +`+dir+" is not used", "note +agreement .* token 0")
}
