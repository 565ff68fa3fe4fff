package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// change posts a URL to a route under /api/endpoints.
func change(d *daemontest.Daemon, route, url string) daemontest.Answer {
	return d.Do(http.MethodPost, d.AdminURL+"/api/endpoints"+route, fmt.Sprintf(`{"url": %q}`, url))
}

func TestDrainFinishesStreamsAndTakesNoNewWork(t *testing.T) {
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		a, b := engine.StartFor(t, engine.Options{Models: []string{"demo", "only-a"}}), engine.StartFor(t, engine.Options{})
		d := daemontest.Start(t, options{Endpoints: []string{a.URL, b.URL}, FastPath: fastPath, YAML: "policy: round-robin"})
		finish := holdStream(t, d, a, "only-a")
		want(t, change(d, "/drain", a.URL+"/v1/"), http.StatusOK, `"state":"draining"`, `"inflight":1`)
		reload(t, d, "policy: round-robin")
		for range 6 {
			want(t, d.Chat(hello), http.StatusOK)
		}
		finish()
		d.WaitState(a.URL, api.StateDrained)
		if a.Count() != 1 {
			t.Errorf("the drained engine got %d new requests", a.Count()-1)
		}

		want(t, change(d, "/drain", "127.0.0.1"), http.StatusOK, a.URL, b.URL)
		want(t, d.Get("/readyz"), http.StatusServiceUnavailable, "drained")
		want(t, d.Chat(hello), http.StatusServiceUnavailable)
		want(t, change(d, "/undrain", a.Addr), http.StatusOK, `"state":"healthy"`)
		if got := want(t, d.Chat(hello), http.StatusOK); got.Endpoint() != a.URL {
			t.Errorf("served by %s", got.Endpoint())
		}
	})
}

func TestChangesThroughTheAPIOutliveTheProcess(t *testing.T) {
	t.Parallel()
	_, urls := startFleet(t, 4, engine.Options{})
	configured, removed, added, passing := urls[0], urls[1], urls[2], urls[3]
	opts := options{Endpoints: []string{configured, removed}, StateDir: t.TempDir()}
	d := daemontest.Start(t, opts)
	want(t, change(d, "/drain", configured), http.StatusOK)
	want(t, change(d, "/remove", removed), http.StatusOK, `"state":"removed"`)
	want(t, change(d, "", passing), http.StatusOK)
	want(t, change(d, "/remove", passing), http.StatusOK)
	if _, err := d.Admin.Add(t.Context(), api.Target{URL: added + "/", Pool: "extra"}); err != nil {
		t.Fatal(err)
	}
	d.Stop()

	d = daemontest.Start(t, opts)
	if e := d.Endpoint(added); len(d.Status().Endpoints) != 2 || e.Source != "api" || e.Pool != "extra" || d.Endpoint(configured).State != api.StateDrained {
		t.Fatalf("got %+v", d.Status().Endpoints)
	}
	if got := want(t, d.Chat(hello), http.StatusOK); got.Endpoint() != added {
		t.Errorf("served by %s", got.Endpoint())
	}
	want(t, change(d, "", removed), http.StatusOK, `"source":"config"`)
}

func TestDrainOutlastsItsEndpointsAbsence(t *testing.T) {
	t.Parallel()
	_, urls := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{YAML: endpointsKey(urls...)})
	want(t, change(d, "/drain", urls[0]), http.StatusOK)
	reload(t, d, endpointsKey(urls[1]))
	reload(t, d, endpointsKey(urls...))
	if state := d.Endpoint(urls[0]).State; state != api.StateDrained {
		t.Errorf("it came back %s", state)
	}
	reload(t, d, endpointsKey(urls[1]))
	want(t, change(d, "/undrain", urls[0]), http.StatusOK)
	if drained := d.Status().Drained; len(drained) != 0 {
		t.Errorf("still drained: %v", drained)
	}
}

func TestChangeThatCannotBeStoredIsRefused(t *testing.T) {
	t.Parallel()
	s, dir := engine.StartFor(t, engine.Options{}), filepath.Join(t.TempDir(), "state")
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, StateDir: dir})
	if err := os.RemoveAll(dir); err != nil {
		t.Fatal(err)
	}
	want(t, change(d, "/drain", s.URL), http.StatusInternalServerError, "could not be stored")
	want(t, d.Chat(hello), http.StatusOK)
}

func TestDamagedStateIsSetAside(t *testing.T) {
	t.Parallel()
	s, dir := engine.StartFor(t, engine.Options{}), t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "state.json"), []byte(`{"vers`), 0o600); err != nil {
		t.Fatal(err)
	}
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, StateDir: dir})
	want(t, d.Chat(hello), http.StatusOK)
	if !strings.Contains(d.Log(), "state.json") {
		t.Error("no warning")
	}
}

func TestAdminRoutesAndTheirRefusals(t *testing.T) {
	t.Parallel()
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}})
	want(t, d.Chat(chat{Turns: hello.Turns, Stream: true}), http.StatusOK)
	eventually(t, "the decision", func() bool { return len(d.Status().Recent) == 1 })
	want(t, d.Get("/api/endpoints"), http.StatusOK, `[{`, `"url":"`+s.URL, `"state":"healthy"`, `"models":["demo"]`, `"inflight":0`, `"ttft"`)
	want(t, d.Get("/metrics"), http.StatusOK, "warmpath_requests_total", "warmpath_endpoint_inflight", "warmpath_tokenize_total{outcome=",
		"warmpath_fastpath_steered_total", "warmpath_fastpath_relayed_bytes_total", "warmpath_ready 1", "process_open_fds")
	want(t, d.Get("/"), http.StatusOK, "api/status")
	want(t, d.Get("/debug/pprof/goroutine?debug=1"), http.StatusOK, "goroutine profile")
	want(t, d.Do(http.MethodGet, d.URL+"/metrics", ""), http.StatusNotFound)

	post := func(path, body string) daemontest.Answer { return d.Do(http.MethodPost, d.AdminURL+path, body) }
	want(t, d.Get("/v1/models"), http.StatusNotFound, `{"error":{`, "admin listener")
	want(t, d.Get("/api/endpoints/drain"), http.StatusMethodNotAllowed, "use POST")
	want(t, post("/api/endpoints", `{"url":`), http.StatusBadRequest, "want a body like")
	want(t, post("/api/endpoints", `{"uri":"a"}`), http.StatusBadRequest, "uri")
	want(t, post("/api/endpoints", `{}`), http.StatusBadRequest, "url is missing")
	want(t, post("/api/endpoints", strings.Repeat(" ", 65<<10)), http.StatusRequestEntityTooLarge)
	want(t, post("/api/endpoints", fmt.Sprintf(`{"url":%q,"role":"boss"}`, s.URL)), http.StatusBadRequest, "prefill")
	want(t, post("/api/endpoints", fmt.Sprintf(`{"url":%q,"pool":"a"}`, s.URL)), http.StatusConflict, "in the configuration")
	want(t, change(d, "", "ftp://127.0.0.1:1"), http.StatusBadRequest, "scheme")
	want(t, change(d, "/drain", "http://127.0.0.1:1"), http.StatusNotFound, "no endpoint matches")
	want(t, change(d, "/remove", "http://127.0.0.1:1"), http.StatusNotFound)
	want(t, post("/api/explain", `{"model":`), http.StatusBadRequest)
	want(t, post("/api/explain", chat{Model: "absent", Turns: hello.Turns}.JSON()), http.StatusNotFound, "demo")
}

func TestExplainAgreesWithRoutingAndSendsNothing(t *testing.T) {
	t.Parallel()
	engines, urls := startFleet(t, 3, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: urls})
	warm := want(t, d.Chat(unique(1)), http.StatusOK).Endpoint()
	if x := explain(t, d, unique(1)); x.Choice != warm || len(x.Candidates) != 3 {
		t.Errorf("got %+v, where %s is warm", x, warm)
	}
	sent := 0
	for _, s := range engines {
		sent += s.Count() + len(s.Seen("/tokenize"))
	}
	if sent != 1 {
		t.Errorf("the engines got %d requests", sent)
	}
}
