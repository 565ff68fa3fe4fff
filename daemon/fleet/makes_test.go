package fleet

import (
	"testing"

	sim "warmpath/benchmarks/engine"
	"warmpath/daemon/config"
	"warmpath/daemon/membership"
	"warmpath/guards/polltest"
	"warmpath/l7/dialect"
)

func wantAsked(t *testing.T, s *sim.Server, times int, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if n := len(s.Seen(path)); n != times {
			t.Errorf("%s was asked %d times, want %d", path, n, times)
		}
	}
}

func TestOllamaIsAskedLittle(t *testing.T) {
	s := sim.StartFor(t, sim.Options{Flavor: sim.Ollama, MaxModelLen: 4096})
	r := newRig(t)
	r.locked(func() { r.fingerprint = "local" })
	r.add(s)
	if m := r.member(s.URL); !m.Healthy || m.Make != dialect.Ollama || m.Models[0].ContextTokens != 4096 {
		t.Fatalf("it joined as %+v", m)
	}
	awaitProbes(t, s, "/v1/models", "/api/ps")
	wantAsked(t, s, 0, "/health", "/metrics")
	wantAsked(t, s, 1, "/api/show", "/openapi.json")
	// Once to know it, and once for the first verdict.
	wantAsked(t, s, 2, "/")
	r.locked(func() {
		if r.verified > 0 {
			t.Error("it was asked to tokenize")
		}
	})

	// Its port stays open.
	lift := s.Inject(sim.Fault{Path: "*", Status: 500})
	polltest.Eventually(t, "the loss of health", func() bool { return !r.member(s.URL).Healthy })
	lift()
	polltest.Eventually(t, "health", func() bool { return r.member(s.URL).Healthy })
	s.Close()
	polltest.Eventually(t, "the closed port", func() bool { return !r.member(s.URL).Healthy })
}

func TestTensorRTLLMKeepsItsStatistics(t *testing.T) {
	known := sim.StartFor(t, sim.Options{Flavor: sim.TensorRTLLM})
	unlisted := sim.StartFor(t, sim.Options{Flavor: sim.TensorRTLLM, Unmounted: []string{"/v1/models"}})
	r := newRig(t)
	r.add(known, unlisted)
	awaitProbes(t, known, "/health", "/v1/models")
	awaitProbes(t, unlisted, "/health")
	if m := r.member(known.URL); !m.Healthy || m.Make != dialect.TensorRTLLM {
		t.Errorf("it is %+v", m)
	}
	wantAsked(t, known, 0, "/metrics")
	wantAsked(t, unlisted, 1, "/metrics")
}

func TestSleepingLlamaCppIsLeftAsleepAndInUse(t *testing.T) {
	s := sim.StartFor(t, sim.Options{Flavor: sim.LlamaCpp})
	s.Unload()
	r := newRig(t)
	r.locked(func() { r.fingerprint = "local" })
	r.add(s)
	awaitProbes(t, s, "/health", "/v1/models")
	verified := func() (n int) {
		r.locked(func() { n = r.verified })
		return n
	}
	if e := r.Endpoints(r.URLs())[0]; !s.Unloaded() || verified() > 0 || !r.member(s.URL).Healthy || e.Reason == "" {
		t.Fatalf("asleep is %v after %d comparisons, and its status %+v", s.Unloaded(), verified(), e)
	}
	s.Reboot()
	polltest.Eventually(t, "a comparison once it is awake", func() bool { return verified() > 0 })
}

func TestOnlyLlamaCppShowsProgressByAnsweringAScrape(t *testing.T) {
	f := func(opts sim.Options, running int, want bool) {
		t.Helper()
		s := sim.StartFor(t, opts)
		s.SetExtraLoad(running, 0)
		r := newRig(t)
		r.add(s)
		if got := r.member(s.URL).Target.Health().Quiet() == 0; got != want {
			t.Errorf("%+v with %d running: progress is %v", opts, running, got)
		}
	}
	f(sim.Options{Flavor: sim.LlamaCpp}, 1, true)
	f(sim.Options{Flavor: sim.LlamaCpp, Unmounted: []string{"/metrics"}}, 1, true)
	f(sim.Options{Flavor: sim.LlamaCpp}, 0, false)
	f(sim.Options{}, 1, false)
}

func TestDeclaredNameTakesLlamaCppsOneContext(t *testing.T) {
	s := sim.StartFor(t, sim.Options{Flavor: sim.LlamaCpp, Models: []string{"a", "b"}, MaxModelLen: 2048})
	r := newRig(t)
	r.set([]membership.Endpoint{endpoint(s.URL, config.EndpointOptions{Models: []string{"other"}})})
	if m := r.member(s.URL).Models; len(m) != 1 || m[0].ID != "other" || m[0].ContextTokens != 2048 {
		t.Errorf("it serves %+v", m)
	}
}
