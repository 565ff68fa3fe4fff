package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// impatient makes probes time out within a test. One that does so by chance is made up for by the next.
const impatient = "probes: {interval: 20ms, timeout: 300ms, failures: 6, models_interval: 50ms, metrics_interval: 50ms}\n"

// waitFailures waits until n more probes of a kind have failed.
func waitFailures(t *testing.T, d *daemontest.Daemon, probe string, n float64, meanwhile func()) {
	t.Helper()
	failures := func() float64 { return d.Metric("warmpath_probe_failures_total", `probe="`+probe+`"`) }
	goal := failures() + n
	eventually(t, probe+" probes to fail", func() bool { meanwhile(); return failures() >= goal })
}

func TestFailedDiscoveryIsRetried(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	lift := s.Inject(engine.Fault{Path: "/v1/models", Status: http.StatusInternalServerError})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, NoWait: true})
	waitFailures(t, d, "models", 5, func() { want(t, d.Chat(hello), http.StatusServiceUnavailable) })
	if e := d.Endpoint(s.URL); e.State != api.StateUnhealthy || e.Reason != "/v1/models answered 500" {
		t.Errorf("got %+v", e)
	}
	lift()
	d.WaitHealthy()
	want(t, d.Chat(hello), http.StatusOK)
}

func TestProbesCarryTheEnginesKey(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{APIKey: "sk-engine", KeyEverywhere: true})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, NoWait: true, Files: map[string]string{"key": "sk-wrong\n"}})
	because := func(reason string) {
		t.Helper()
		eventually(t, reason, func() bool { return strings.Contains(d.Endpoint(s.URL).Reason, reason) })
		want(t, d.Get("/readyz"), http.StatusServiceUnavailable)
	}
	because("wants an API key")
	const keyed = "endpoint_defaults: {api_key: {file: key}}"
	reload(t, d, keyed)
	because("refuses the configured API key")

	d.WriteFile("key", "sk-engine\n")
	reload(t, d, keyed)
	d.WaitHealthy()
	want(t, d.Get("/readyz"), http.StatusOK)
	want(t, d.Chat(hello, "Authorization", "Bearer sk-client"), http.StatusOK)
	eventually(t, "a scrape", func() bool { return d.Endpoint(s.URL).Load != nil })
	if shown := d.Log() + d.Get("/api/status").Body + d.Get("/metrics").Body; strings.Contains(shown, "sk-") {
		t.Errorf("a key is shown: %s", shown)
	}
}

func TestDeclaredModelsDoNotHideARefusedKey(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{APIKey: "sk-engine"})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: "endpoint_defaults: {models: demo}", Files: map[string]string{"key": "sk-wrong"}})
	want(t, d.Chat(hello, "Authorization", "Bearer sk-engine"), http.StatusOK)
	reload(t, d, "endpoint_defaults: {models: demo, api_key: {file: key}}")
	d.WaitState(s.URL, api.StateUnhealthy)
	waitFailures(t, d, "models", 5, func() { want(t, d.Get("/readyz"), http.StatusServiceUnavailable) })
}

func TestWorkingEngineWithSlowProbesStays(t *testing.T) {
	t.Parallel()
	for name, paths := range map[string][]string{"health": {"/health"}, "all": {"/health", "/v1/models", "/metrics"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := engine.StartFor(t, engine.Options{})
			d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: impatient})
			for _, path := range paths {
				s.Inject(engine.Fault{Path: path, Delay: 25 * time.Second})
			}
			waitFailures(t, d, "health", 8, func() { want(t, d.Chat(hello), http.StatusOK) })
		})
	}
}

func TestEngineThatAnswersNothingGoesAndComesBack(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: impatient})
	lift := s.Inject(engine.Fault{Path: "*", Hang: true})
	d.WaitState(s.URL, api.StateUnhealthy)
	want(t, d.Chat(hello), http.StatusServiceUnavailable)
	lift()
	d.WaitHealthy()
	if restarts := d.Endpoint(s.URL).Restarts; restarts != 0 {
		t.Errorf("a pause was taken for %d restarts", restarts)
	}
}

func TestEngineThatSaysItIsDeadGoesWithoutLosingItsLoad(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}})
	finish := holdStream(t, d, s, "")
	lift := s.Inject(engine.Fault{Path: "/health", Status: http.StatusServiceUnavailable})
	for _, state := range []string{api.StateUnhealthy, api.StateHealthy} {
		d.WaitState(s.URL, state)
		if inflight := d.Metric("warmpath_endpoint_inflight"); inflight != 1 {
			t.Errorf("%v in flight while %s", inflight, state)
		}
		lift()
	}
	finish()
}

func TestFrozenEngineWithGoodProbesGoes(t *testing.T) {
	t.Parallel()
	engines, urls := startFleet(t, 2, engine.Options{})
	// A shorter cooldown would shorten the tick, and a busy machine drops so many of those that the stall goes uncounted.
	d := daemontest.Start(t, options{Endpoints: urls, YAML: "policy: round-robin\ntimeouts: {stall: 500ms}\nbreaker: {cooldown: 500ms}"})
	lift := engines[0].Inject(engine.Fault{Hang: true})
	answers := make(chan daemontest.Answer)
	for n := range 2 {
		go func() { answers <- d.Chat(chat{Turns: unique(n).Turns, Stream: true}) }()
		eventually(t, "the request to arrive", func() bool { return engines[0].Count()+engines[1].Count() > n })
	}
	d.WaitState(urls[0], api.StateUnhealthy)
	if reason := d.Endpoint(urls[0]).Reason; !strings.Contains(reason, "no progress") {
		t.Errorf("the reason is %q", reason)
	}
	for n := range 4 {
		if got := want(t, d.Chat(unique(n)), http.StatusOK); got.Endpoint() != urls[1] {
			t.Errorf("served by %s", got.Endpoint())
		}
	}
	lift()
	for range 2 {
		want(t, <-answers, http.StatusOK)
	}
	eventually(t, "its return", func() bool { return d.Chat(hello).Endpoint() == urls[0] })
}

// explanation is the part of /api/explain that these tests read.
type explanation struct {
	Choice     string
	Exact      bool
	Candidates []struct {
		Endpoint string
		Matched  int `json:"matched_tokens"`
		Foreign  int `json:"foreign_requests"`
	}
}

func explain(t *testing.T, d *daemontest.Daemon, request chat) (x explanation) {
	t.Helper()
	want(t, d.Do(http.MethodPost, d.AdminURL+"/api/explain", request.JSON()), http.StatusOK).Decode(&x)
	return x
}

func TestRestartedEngineLosesItsCredit(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string]engine.Options{
		"vllm": {}, "sglang": {Flavor: engine.SGLang}, "llamacpp": {Flavor: engine.LlamaCpp}, "no metrics": {Unmounted: []string{"/metrics"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := engine.StartFor(t, opts)
			d := daemontest.Start(t, options{Endpoints: []string{s.URL}})
			want(t, d.Chat(unique(1)), http.StatusOK)
			if explain(t, d, unique(1)).Candidates[0].Matched == 0 {
				t.Fatal("the prompt earned no credit")
			}
			if opts.Unmounted == nil {
				scrapes := len(s.Seen("/metrics"))
				eventually(t, "a scrape", func() bool { return len(s.Seen("/metrics")) > scrapes+1 })
				s.Reboot() // Its port never closes.
			} else {
				s.Close()
				d.WaitState(s.URL, api.StateUnhealthy)
				if err := s.Restart(); err != nil {
					t.Fatal(err)
				}
			}
			eventually(t, "the restart to be seen", func() bool { return d.Endpoint(s.URL).Restarts == 1 })
			d.WaitHealthy()
			if matched := explain(t, d, unique(1)).Candidates[0].Matched; matched != 0 {
				t.Errorf("%d tokens are still believed cached", matched)
			}
		})
	}
}

func TestEachEnginesLoadIsScraped(t *testing.T) {
	t.Parallel()
	for _, flavor := range []engine.Flavor{engine.VLLM, engine.SGLang, engine.LlamaCpp} {
		t.Run(string(flavor), func(t *testing.T) {
			t.Parallel()
			engines, urls := startFleet(t, 2, engine.Options{Flavor: flavor})
			d := daemontest.Start(t, options{Endpoints: urls})
			engines[0].SetExtraLoad(40, 30)
			eventually(t, "the load", func() bool {
				load := d.Endpoint(urls[0]).Load
				return load != nil && load.Running == 40 && load.Waiting == 30
			})
			for n := range 8 {
				if got := want(t, d.Chat(unique(n)), http.StatusOK); got.Endpoint() != urls[1] {
					t.Errorf("request %d went to the engine that others keep busy", n)
				}
			}
			if kind := d.Endpoint(urls[0]).Engine; kind != string(flavor) || engines[0].Count() != 0 {
				t.Errorf("taken for %q, and sent %d requests", kind, engines[0].Count())
			}
			if flavor == engine.LlamaCpp {
				eventually(t, "three scrapes", func() bool { return len(engines[0].Seen("/metrics")) >= 3 })
				if scrapes := engines[0].Seen("/metrics"); scrapes[2].At.Sub(scrapes[1].At) <= time.Second {
					t.Error("it was left no quiet second in which to cancel requests")
				}
			}
			if probed := len(engines[0].Seen("/health")) > 0; probed == (flavor == engine.SGLang) {
				t.Errorf("/health probed is %v; SGLang's alone generates", probed)
			}
		})
	}
}

func TestHungScrapeFallsBackToLocalCounts(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	s.SetExtraLoad(40, 0)
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}})
	foreign := func() int { return explain(t, d, hello).Candidates[0].Foreign }
	eventually(t, "the load", func() bool { return foreign() == 40 })
	s.Inject(engine.Fault{Path: "/metrics", Hang: true})
	eventually(t, "the load to be dropped", func() bool { return foreign() == 0 && d.Endpoint(s.URL).Load == nil })
	want(t, d.Chat(hello), http.StatusOK)
}

func TestRanksAreSeparateEndpoints(t *testing.T) {
	t.Parallel()
	timing := engine.Fast()
	timing.CacheTokens = 1 << 16
	s := engine.StartFor(t, engine.Options{Ranks: 3, Timing: timing})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}})
	eventually(t, "three endpoints", func() bool { return len(d.Status().Endpoints) == 3 })
	if cache := d.Endpoint(s.URL + "#2").CacheTokens; cache != timing.CacheTokens {
		t.Errorf("a rank's cache is taken as %d tokens", cache)
	}
	used := map[int]bool{}
	for n := range 40 {
		first := want(t, d.Chat(unique(n), "X-data-parallel-rank", "0"), http.StatusOK).Endpoint()
		again := want(t, d.Chat(unique(n)), http.StatusOK).Endpoint()
		if last := s.Last(); again != first || again != fmt.Sprint(s.URL, "#", last.Rank) || last.CachedTokens == 0 {
			t.Errorf("first %s, then %s: rank %d, with %d tokens cached", first, again, last.Rank, last.CachedTokens)
		}
		used[s.Last().Rank] = true
	}
	if len(used) != 3 {
		t.Errorf("only ranks %v were used", used)
	}
	if drained, err := d.Admin.Drain(t.Context(), s.URL); err != nil || len(drained) != 3 {
		t.Errorf("the drain gave %+v, %v", drained, err)
	}
	if _, err := d.Admin.Undrain(t.Context(), s.URL); err != nil {
		t.Fatal(err)
	}

	reload(t, d, "endpoint_defaults: {ranks: 1}")
	want(t, d.Chat(hello), http.StatusOK)
	if endpoints := d.Status().Endpoints; len(endpoints) != 1 || endpoints[0].CacheTokens != 3*timing.CacheTokens || s.Last().Header.Get("X-data-parallel-rank") != "" {
		t.Errorf("as one endpoint: %+v", endpoints)
	}
}

func TestEngineWithoutMetadataRoutes(t *testing.T) {
	t.Parallel()
	noHealth := engine.StartFor(t, engine.Options{Models: []string{"x"}, Unmounted: []string{"/health", "/metrics", "/openapi.json"}})
	noModels := engine.StartFor(t, engine.Options{Models: []string{"y"}, Unmounted: []string{"/v1/models"}})
	d := daemontest.Start(t, options{YAML: fmt.Sprintf("endpoints: [%s, {url: %s, models: y}]", noHealth.URL, noModels.URL)})
	for model, s := range map[string]*engine.Server{"x": noHealth, "y": noModels} {
		if got := want(t, d.Chat(chat{Model: model, Turns: hello.Turns}), http.StatusOK); got.Endpoint() != s.URL {
			t.Errorf("%s went to %s", model, got.Endpoint())
		}
	}
}

func TestRoutesComeFromOpenAPIAndTheConfiguration(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{Unmounted: []string{"/v1/embeddings"}})
	d := daemontest.Start(t, options{
		Endpoints: []string{s.URL},
		YAML:      "endpoint_defaults: {routes: {completions: {serves: false, reason: it is a diffusion model}}}\nextra_routes: [GET /version]",
	})
	want(t, d.Post("/v1/completions", `{"model":"demo","prompt":"a"}`), http.StatusBadRequest, "it is a diffusion model")
	eventually(t, "the OpenAPI document", func() bool {
		return strings.Contains(d.Do(http.MethodPost, d.AdminURL+"/api/explain?path=/v1/embeddings", `{"input":"a"}`).Body, `"error"`)
	})
	want(t, d.Post("/v1/embeddings", `{"model":"demo","input":"a"}`), http.StatusNotFound)
	if s.Count() != 0 {
		t.Errorf("the engine was sent %+v", s.Requests())
	}
	want(t, d.Chat(hello), http.StatusOK)
	d.Do(http.MethodGet, d.URL+"/version", "")
	if !slices.ContainsFunc(s.Seen("/version"), func(r engine.Record) bool { return r.Header.Get("X-Request-Id") != "" }) {
		t.Error("the extra route did not reach the engine")
	}
}
