package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
)

// listed returns the context length of each model in /v1/models.
func listed(t *testing.T, d *balancer) map[string]int {
	t.Helper()
	var list struct {
		Object string
		Data   []struct {
			ID, Object  string
			MaxModelLen int `json:"max_model_len"`
		}
	}
	a := d.Do(http.MethodGet, d.URL+"/v1/models", "")
	if a.Status != 200 || !a.Decode(&list) || list.Object != "list" || strings.Contains(a.Body, "/models/") {
		t.Fatalf("want a list that shows no path on an engine's disk, got %s", show(a))
	}
	models := map[string]int{}
	for _, m := range list.Data {
		if _, twice := models[m.ID]; twice || m.Object != "model" {
			t.Fatalf("bad or repeated card for %s in %s", m.ID, a.Body)
		}
		models[m.ID] = m.MaxModelLen
	}
	return models
}

func TestModelListIsMergedAndKeepsContextLengths(t *testing.T) {
	t.Parallel()
	d := front(t, "aliases: {nickname: org/y}", urls(
		startEngine(t, engine.Options{Models: []string{"x"}, Adapters: []string{"x-lora"}, MaxModelLen: 4096}),
		startEngine(t, engine.Options{Models: []string{"x"}, MaxModelLen: 8192}),
		startEngine(t, engine.Options{Models: []string{"org/y", "y"}, MaxModelLen: 2048}))...)
	want := map[string]int{"x": 8192, "x-lora": 4096, "org/y": 2048, "y": 2048, "nickname": 2048}
	if got := listed(t, d); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	for _, id := range []string{"org/y", "org%2Fy"} {
		a := d.Do(http.MethodGet, d.URL+"/v1/models/"+id, "")
		if wantStatus(t, a, 200); fields(t, []byte(a.Body))["id"] != `"org/y"` {
			t.Errorf("%s: %s", id, a.Body)
		}
	}
	wantRefusal(t, d.Do(http.MethodGet, d.URL+"/v1/models/z", ""), 404, "x-lora")
}

func TestEachModelGoesToItsEnginesAcrossARestart(t *testing.T) {
	t.Parallel()
	a, b := startEngine(t, engine.Options{Models: []string{"model-x"}}), startEngine(t, engine.Options{Models: []string{"model-y"}})
	for range 2 {
		d := front(t, inTurn, a.URL, b.URL)
		for range 3 {
			wantFrom(t, d.Chat(forModel("model-x", say("hi"))), a)
			wantFrom(t, d.Chat(forModel("model-y", say("hi"))), b)
		}
		for _, unknown := range []string{"model-z", "MODEL-X"} {
			wantRefusal(t, d.Chat(forModel(unknown, say("hi"))), 404, unknown, "model-x", "model-y")
		}
		wantRefusal(t, d.Post("/v1/completions", `{"prompt":"hi"}`), 400, "model-x", "model-y")
		d.Stop()
	}
	if a.Count() != 6 || b.Count() != 6 {
		t.Errorf("the engines got %d and %d requests, want 6 each", a.Count(), b.Count())
	}
}

func TestModelWhoseEngineIsDownGets503(t *testing.T) {
	t.Parallel()
	a, b := startEngine(t, engine.Options{Models: []string{"x"}}), startEngine(t, engine.Options{Models: []string{"y"}})
	d := front(t, "", a.URL, b.URL)
	a.Close()
	d.WaitState(a.URL, "unhealthy")
	wantRefusal(t, d.Chat(forModel("x", say("hi"))), 503)
	wantUntouched(t, b)
}

func TestModelsAreDiscoveredAgain(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Models: []string{"old"}})
	d := front(t, "", e.URL)
	e.SetModels([]string{"old"}, []string{"loaded"})
	eventually(t, "the new adapter", func() bool { return listed(t, d)["loaded"] > 0 })
	mustChat(t, d, forModel("loaded", say("hi")))

	// With the periodic refresh out of the way, only the restart can bring the news.
	d = front(t, "probes: {interval: 50ms, timeout: 20s, metrics_interval: 50ms, models_interval: 1h}", e.URL)
	e.SetModels([]string{"new"}, nil)
	if err := e.Restart(); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the new model", func() bool { return d.Chat(forModel("new", say("hi"))).Status == 200 })
	wantRefusal(t, d.Chat(forModel("old", say("hi"))), 404, "new")
}

func TestAdapterGoesOnlyWhereItIsLoaded(t *testing.T) {
	t.Parallel()
	plain, loaded := startEngine(t, engine.Options{}), startEngine(t, engine.Options{Adapters: []string{"sql"}})
	d := front(t, inTurn, plain.URL, loaded.URL)
	for i := range 6 {
		wantFrom(t, mustChat(t, d, forModel("sql", say(fmt.Sprint(i)))), loaded)
	}
	for i := range 6 {
		mustChat(t, d, say(fmt.Sprint(i)))
	}
	if plain.Count() == 0 || loaded.Count() == 6 {
		t.Errorf("the base model went %d and %d times, want both engines used", plain.Count(), loaded.Count()-6)
	}
	loaded.Close()
	wantRefusal(t, d.Chat(forModel("sql", say("hi"))), 503)
}

func TestCanarySplitsByWeightAndKeepsAConversationOnOneSide(t *testing.T) {
	t.Parallel()
	stable, canary := startEngine(t, engine.Options{Models: []string{"v1"}}), startEngine(t, engine.Options{Models: []string{"v2"}})
	const yaml = "aliases: {prod: {v1: 3, v2: 1}}"
	balancers := []*balancer{front(t, yaml, stable.URL, canary.URL), front(t, yaml, canary.URL, stable.URL)}
	const conversations = 80
	onCanary := 0
	for i := range conversations {
		c := chat{Model: "prod", System: "One prompt for all.", Turns: []string{fmt.Sprint("question ", i)}, MaxTokens: 2}
		first := mustChat(t, balancers[0], c)
		if first.Endpoint() == canary.URL {
			onCanary++
		}
		c.Turns = append(c.Turns, first.Text(), "and then?")
		if next := mustChat(t, balancers[i%2], c); next.Endpoint() != first.Endpoint() {
			t.Fatalf("conversation %d changed sides", i)
		}
	}
	if onCanary < conversations/8 || onCanary > conversations*3/8 {
		t.Errorf("%d of %d conversations went to the canary, want about a quarter", onCanary, conversations)
	}
	canary.Close()
	balancers[0].WaitState(canary.URL, "unhealthy")
	for i := range 20 {
		wantFrom(t, balancers[0].Chat(forModel("prod", say(fmt.Sprint(i)))), stable)
	}
}

func TestRequestThatNamesNoModelTakesTheOnlyOne(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Adapters: []string{"sql"}})
	const body = `{"messages":[{"role":"user","content":"hi"}],"max_tokens":8}`
	if wantReply(t, front(t, "", e.URL).Post(chatPath, body), say("hi")); string(e.Last().Body) != body {
		t.Errorf("the engine got %s", e.Last().Body)
	}
}
