package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/daemon/daemontest"
)

func TestAFileAndTheAPICarryKVEventsAcrossARestart(t *testing.T) {
	t.Parallel()
	engines := startEngines(t, 3, engine.Options{Events: &publish.Options{Bind: "tcp://127.0.0.1:0"}})
	listed, short, long := engines[0], engines[1], engines[2]
	opts := options{
		YAML: "discovery: {files: [{path: engines.txt}]}", StateDir: t.TempDir(),
		Files: map[string]string{"engines.txt": listed.URL + " kv_events=" + listed.Publisher(0).Bind},
	}
	d := daemontest.Start(t, opts)
	add := func(e *engine.Server, events string) answer {
		return d.Do(http.MethodPost, d.AdminURL+"/api/endpoints", fmt.Sprintf(`{"url":%q,"kv_events":%s}`, e.URL, events), "Content-Type", "application/json")
	}
	want(t, add(short, `{"bind":"tcp://*:5557"}`), 400, "connect, replay and topic")
	want(t, add(short, `"5557"`), 400, "kv_events")
	want(t, add(short, fmt.Sprintf("%q", short.Publisher(0).Bind)), 200)
	want(t, add(long, fmt.Sprintf(`{"connect":%q}`, long.Publisher(0).Bind)), 200)
	followed := func() {
		for _, e := range engines {
			eventually(t, "the subscription", func() bool { return d.Endpoint(e.URL).KVEvents == "connected, no events yet" })
		}
	}
	followed()
	d.Stop()
	d = daemontest.Start(t, opts)
	followed()
}

func TestWildcardAliases(t *testing.T) {
	t.Parallel()
	big, small := startEngine(t, engine.Options{Models: []string{"big", "claude-own"}}), startEngine(t, engine.Options{Models: []string{"small"}})
	d := front(t, `aliases: {"*": big, "claude-*": big, "claude-haiku-*": small, claude-haiku-0: big}`, big.URL, small.URL)
	for asked, served := range map[string]string{
		"gpt-5": "big", "claude-opus-5": "big", "claude-haiku-5": "small", "claude-haiku-0": "big", "small": "small", "claude-own": "claude-own",
	} {
		if a := mustChat(t, d, forModel(asked, hello)); fields(t, []byte(a.Body))["model"] != fmt.Sprintf("%q", served) {
			t.Errorf("%s was answered with %s", asked, a.Body)
		}
	}
	if models := listed(t, d); len(models) != 4 {
		t.Errorf("the list is %v", models)
	}
	want(t, d.Do(http.MethodGet, d.URL+"/v1/models/claude-opus-5", ""), 200, `"claude-opus-5"`)

	// A model whose engine is down is not replaced by another.
	small.Close()
	d.WaitState(small.URL, "unhealthy")
	wantRefusal(t, d.Chat(forModel("small", hello)), 503)
}
