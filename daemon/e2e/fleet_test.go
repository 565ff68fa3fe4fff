package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/daemon/daemontest"
)

func TestEnginesOnOneHostDoNotShareTheDefaultPublisher(t *testing.T) {
	t.Parallel()
	warm := engine.StartFor(t, engine.Options{Events: &publish.Options{Bind: "tcp://127.0.0.1:0"}})
	cold := engine.StartFor(t, engine.Options{})
	_, port, _ := strings.Cut(strings.TrimPrefix(warm.Publisher(0).Bind, "tcp://"), ":")
	yaml := fmt.Sprintf("endpoint_defaults: {kv_events: \"tcp://:%s\"}\nendpoints: [%q]\ndiscovery: {files: [{path: more, interval: 100ms}]}\n", port, warm.URL)
	d := daemontest.Start(t, options{YAML: yaml, Files: map[string]string{"more": "# none\n"}})
	followed := func() bool {
		return warm.Publisher(0).Subscribers() == 1 && strings.HasPrefix(d.Endpoint(warm.URL).KVEvents, "connected")
	}
	eventually(t, "the subscription", followed)

	d.WriteFile("more", cold.URL)
	d.WaitState(cold.URL, "healthy")
	eventually(t, "the subscription to end", func() bool { return warm.Publisher(0).Subscribers() == 0 })
	for url, rival := range map[string]string{warm.URL: cold.URL, cold.URL: warm.URL} {
		cause := "is also the kv_events address of " + rival
		if status := d.Endpoint(url).KVEvents; !strings.Contains(status, cause) || strings.Count(d.Log(), cause) != 1 {
			t.Errorf("the status of %s, %q, and one line of the log should say %q", url, status, cause)
		}
	}

	d.WriteFile("more", "# none\n")
	eventually(t, "the subscription to come back", followed)
}

func TestIdleEngineIsScrapedAtFullPaceFromItsFirstRequest(t *testing.T) {
	t.Parallel()
	s := startEngine(t, engine.Options{})
	d := front(t, "probes: {interval: 20ms, timeout: 20s, metrics_interval: 10ms, idle_metrics_interval: 1h}", s.URL)
	eventually(t, "many health probes", func() bool { return len(s.Seen("/health")) > 10 })
	if n := len(s.Seen("/metrics")); n != 1 {
		t.Errorf("an idle engine was scraped %d times", n)
	}
	want(t, d.Chat(hello), http.StatusOK)
	eventually(t, "scrapes", func() bool { return len(s.Seen("/metrics")) > 10 })
}

func TestIdleEngineShowsOthersLoadAndItsRestart(t *testing.T) {
	t.Parallel()
	s := startEngine(t, engine.Options{})
	d := front(t, "probes: {timeout: 20s}", s.URL)
	s.Reboot()
	eventually(t, "the restart", func() bool { return d.Endpoint(s.URL).Restarts == 1 })
	s.SetExtraLoad(3, 0)
	eventually(t, "the load", func() bool {
		load := d.Endpoint(s.URL).Load
		return load != nil && load.Running == 3
	})
}
