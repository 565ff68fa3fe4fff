package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

func reload(t *testing.T, d *daemontest.Daemon, yaml string) {
	t.Helper()
	if err := d.Reload(yaml); err != nil {
		t.Fatal(err)
	}
}

func endpointsKey(urls ...string) string { return "endpoints: [" + strings.Join(urls, ", ") + "]\n" }

func TestBrokenReloadKeepsTheOldAndALaterOneApplies(t *testing.T) {
	daemontest.BothPaths(t, func(t *testing.T, fastPath string) {
		engines, urls := startFleet(t, 2, engine.Options{})
		d := daemontest.Start(t, options{YAML: endpointsKey(urls[0]), FastPath: fastPath})
		stop := keepBusy(t, d)
		for broken, cause := range map[string]string{
			"policy: [":                       "warmpath.yaml:",
			"polcy: least-load":               `warmpath.yaml:2: unknown key "polcy"`,
			"workers: 77":                     "workers can't change by a reload",
			"log: {access_file: no/such/dir}": "log.access_file",
			"discovery: {etcd: {endpoints: ['https://127.0.0.1:1'], ca_file: absent.pem}}": "absent.pem",
		} {
			if err := d.Reload(endpointsKey(urls[1]) + broken); err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("%q gave %v", broken, err)
			}
			if s := d.Status(); len(s.Endpoints) != 1 || s.Endpoints[0].URL != urls[0] || !strings.Contains(s.ReloadError, cause) {
				t.Errorf("after %q: %+v", broken, s)
			}
		}
		if d.Metric("warmpath_config_last_reload_successful") != 0 || engines[1].Count() != 0 {
			t.Error("a broken reload had an effect")
		}

		reload(t, d, endpointsKey(urls...))
		d.WaitHealthy()
		reload(t, d, endpointsKey(urls[1])+"policy: least-load")
		eventually(t, "traffic on the new engine", func() bool { return engines[1].Count() > 5 })
		stop()
		if s := d.Status(); s.Policy != "least-load" || s.ReloadError != "" || d.Metric("warmpath_config_last_reload_successful") != 1 {
			t.Errorf("got %+v", s)
		}
	})
}

func TestReloadProbesNewEnginesBeforeItSwaps(t *testing.T) {
	t.Parallel()
	engines, urls := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{YAML: endpointsKey(urls[0])})
	engines[1].Inject(engine.Fault{Path: "/v1/models", Delay: 100 * time.Millisecond, Count: 1})
	keepBusy(t, d)
	for swap := 1; swap <= 20; swap++ {
		next := engines[swap%2]
		before := next.Count()
		reload(t, d, endpointsKey(next.URL))
		eventually(t, "traffic on the new engine", func() bool { return next.Count() > before+5 })
	}
}

func TestReloadKeepsLeasesAndCaches(t *testing.T) {
	t.Parallel()
	engines, urls := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{YAML: endpointsKey(urls[0])})
	want(t, d.Chat(unique(1)), http.StatusOK)
	finish := holdStream(t, d, engines[0], "")

	reload(t, d, fmt.Sprintf("endpoints: [{url: %s/v1, pool: big, max_requests: 5}, %s]\naliases: {chat: demo}\nlimits: {body_bytes: 8KiB}", urls[0], urls[1]))
	d.WaitHealthy()
	eventually(t, "only the held stream to count", func() bool { return d.Endpoint(urls[0]).Inflight == 1 })
	if e := d.Endpoint(urls[0]); e.Pool != "big" || e.Requests != 2 {
		t.Errorf("got %+v", e)
	}
	for _, c := range explain(t, d, unique(1)).Candidates {
		if (c.Matched > 0) != (c.Endpoint == urls[0]) {
			t.Errorf("got %+v", c)
		}
	}
	want(t, d.Chat(chat{Model: "chat", Turns: hello.Turns}), http.StatusOK)
	want(t, d.Chat(chat{Turns: []string{strings.Repeat("a", 9<<10)}}), http.StatusRequestEntityTooLarge)
	finish()
}

func TestRemovedEndpointFinishesItsStreamsAndItsSeriesGo(t *testing.T) {
	t.Parallel()
	engines, urls := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{YAML: endpointsKey(urls[0])})
	finish := holdStream(t, d, engines[0], "")
	want(t, d.Get("/metrics"), http.StatusOK, fmt.Sprintf("warmpath_endpoint_inflight{endpoint=%q} 1\n", urls[0]))
	reload(t, d, endpointsKey(urls[1]))
	finish()
	if metrics := want(t, d.Get("/metrics"), http.StatusOK, urls[1]).Body; strings.Contains(metrics, urls[0]+`"`) {
		t.Errorf("its series stay:\n%s", metrics)
	}
}

func TestRulesAndPoolsFromTheConfiguration(t *testing.T) {
	t.Parallel()
	engines, urls := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{YAML: fmt.Sprintf(`
endpoints: [{url: %s, pool: batch}, {url: %s, pool: live}]
pools: {live: {max_requests: 1}}
queue: {size: 0}
rules:
  - {headers: {X-Team: banned}, reject: ask the operators}
  - {stream: true, pool: live}
  - {pool: batch}`, urls[0], urls[1])})
	finish := holdStream(t, d, engines[1], "")
	if got := want(t, d.Chat(chat{Turns: hello.Turns, Stream: true}), http.StatusTooManyRequests); got.Header.Get("Retry-After") == "" {
		t.Error("no Retry-After")
	}
	if got := want(t, d.Chat(hello), http.StatusOK); got.Endpoint() != urls[0] {
		t.Errorf("served by %s", got.Endpoint())
	}
	want(t, d.Chat(hello, "X-Team", "banned"), http.StatusBadRequest, "ask the operators")
	finish()
}

func TestEndpointsFromAWatchedFile(t *testing.T) {
	t.Parallel()
	_, urls := startFleet(t, 2, engine.Options{APIKey: "sk-engine"})
	d := daemontest.Start(t, options{
		YAML:  "discovery: {files: [{path: fleet, interval: 20ms}]}\nendpoint_defaults: {api_key: {file: key}}",
		Files: map[string]string{"fleet": urls[0] + "/v1 pool=a\n", "key": "sk-engine"},
	})
	if e := d.Endpoint(urls[0]); e.Source != "file" || e.Pool != "a" {
		t.Errorf("got %+v", e)
	}
	d.WriteFile("fleet", urls[1])
	d.WaitState(urls[0], "")
	d.WaitState(urls[1], api.StateHealthy)
	want(t, d.Chat(hello), http.StatusOK)
}

func TestAccessLogIsReopenedByAReload(t *testing.T) {
	t.Parallel()
	const yaml = "log: {access_file: access.log, level: debug}"
	s := engine.StartFor(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: []string{s.URL}, YAML: yaml})
	path := filepath.Join(d.Dir, "access.log")
	for _, id := range []string{"before", "after"} {
		want(t, d.Chat(chat{Turns: []string{"a private matter"}}, "X-Request-Id", id, "Authorization", "Bearer sk-client"), http.StatusOK)
		var text []byte
		eventually(t, "a line", func() bool { text, _ = os.ReadFile(path); return len(text) > 0 })
		var line map[string]any
		if err := json.Unmarshal(text, &line); err != nil || line["request_id"] != id || line["endpoint"] != s.URL {
			t.Errorf("got %s, %v", text, err)
		}
		if all := string(text) + d.Log(); strings.Contains(all, "private") || strings.Contains(all, "sk-client") {
			t.Errorf("a prompt or a key was logged: %s", all)
		}
		if err := os.Rename(path, path+".1"); err != nil {
			t.Fatal(err)
		}
		reload(t, d, yaml)
	}
}

func TestDrainDoesNotWaitForAReload(t *testing.T) {
	t.Parallel()
	engines, urls := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{YAML: endpointsKey(urls[0])})
	lift := engines[1].Inject(engine.Fault{Path: "*", Hang: true})
	reloaded := make(chan error)
	go func() { reloaded <- d.Reload(endpointsKey(urls...)) }()
	eventually(t, "the first probe", func() bool { return len(engines[1].Seen("/v1/models")) > 0 })
	want(t, change(d, "/drain", urls[0]), http.StatusOK, `"state":"drained"`)
	if state := d.Endpoint(urls[1]).State; state != "" {
		t.Errorf("the reload was over first, with the new endpoint %s", state)
	}
	lift()
	if err := <-reloaded; err != nil || d.Endpoint(urls[0]).State != api.StateDrained {
		t.Errorf("after the reload: %+v, %v", d.Status().Endpoints, err)
	}
}
