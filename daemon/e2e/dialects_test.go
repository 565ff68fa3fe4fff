package e2e

import (
	"fmt"
	"testing"

	"warmpath/benchmarks/engine"
)

func TestWhatVLLMCannotTransferGoesWholeToADecodeEngine(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "nixl", 1, engine.Options{}, "")
	for _, r := range []struct{ path, body string }{
		{completionsPath, `{"prompt":["first","second"]}`},
		{completionsPath, `{"prompt":[[1,2],[3,4]]}`},
		{chatPath, with(hello.JSON(), `"n":2`)},
		{chatPath, with(hello.JSON(), `"use_beam_search":true`)},
		{"/invocations", `{"prompt":["first","second"]}`},
		{"/inference/v1/generate", `{"token_ids":[1,2],"sampling_params":{"n":2}}`},
	} {
		wantFrom(t, h.Post(r.path, r.body), h.decode[0])
		if got := string(h.decode[0].Last().Body); got != r.body {
			t.Errorf("the decode engine got %s for %s", got, r.body)
		}
	}
	wantUntouched(t, h.prefill...)
	wantFrom(t, h.Post(completionsPath, `{"prompt":["only"],"n":1}`), h.decode[0])
	if !h.decode[0].Last().Transferred {
		t.Error("a list of one prompt was not split")
	}
}

func TestSGLangPrefillIsToldItsRank(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "sglang", 1, engine.Options{Ranks: 4}, inTurn)
	eventually(t, "the ranks", func() bool { return len(h.Status().Endpoints) == 8 })
	for range 8 {
		mustChat(t, h.balancer, hello)
	}
	for _, r := range h.prefill[0].Requests() {
		if got := fields(t, r.Body)["disagg_prefill_dp_rank"]; got != fmt.Sprint(r.Rank) {
			t.Errorf("rank %d was told %q", r.Rank, got)
		}
	}
}

func TestOverrideHeadersAreRemoved(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Flavor: engine.SGLang})
	d := front(t, "", e.URL)
	names := []string{"X-Override-Bootstrap-Host", "x-override-routed-dp-rank", "X-OVERRIDE-PRIORITY", "X-Sgl-Supernode-Peer"}
	for _, name := range names {
		mustChat(t, d, hello, name, "1", "X-Overrides", "kept")
		if got := e.Last().Header; got.Get(name) != "" || got.Get("X-Overrides") != "kept" {
			t.Errorf("the engine got %v", got)
		}
	}
}
