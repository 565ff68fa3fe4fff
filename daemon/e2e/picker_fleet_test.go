package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
	"warmpath/daemon/daemontest"
)

// serveBelow mounts an engine below a path, and returns its URL.
func serveBelow(t *testing.T, prefix string, e *engine.Engine) string {
	server := httptest.NewServer(http.StripPrefix(prefix, e))
	t.Cleanup(server.Close)
	return server.URL + prefix
}

// awaitTraffic waits until the daemon has answered n more requests.
func awaitTraffic(t *testing.T, d *balancer, n float64) {
	t.Helper()
	before := d.Metric("warmpath_requests_total")
	eventually(t, fmt.Sprint(n, " more requests"), func() bool { return d.Metric("warmpath_requests_total") >= before+n })
}

func TestPickerPlacesANewLongPromptByKVEvents(t *testing.T) {
	t.Parallel()
	f := startEventFleet(t, 3, engine.Options{}, "tcp://127.0.0.1:0", "listen: off\n"+picking)
	behindGateway(t, f.Daemon, false)
	for i, e := range f.engines[1:] {
		c := say(load.Prose(rand.New(rand.NewPCG(uint64(i), 0)), 400<<10))
		f.behind(e, c.JSON())
		tokens := e.Last().PromptTokens
		if tokens < 100_000 {
			t.Fatalf("the prompt has only %d tokens", tokens)
		}
		// Asking explain would tokenize the prompt beforehand. A short one behind it shows that the events have come.
		marker := unique(i)
		f.behind(e, marker.JSON())
		f.awaitExactCredit(marker.JSON())
		c.Turns = append(c.Turns, "It is.", "Is it?")
		a := mustChat(t, f.Daemon, c)
		if route := a.Header.Get("X-Warmpath-Route"); a.Endpoint() != e.URL || !strings.Contains(route, "affinity=tokens") || e.Last().CachedTokens < tokens-100 {
			t.Errorf("the prompt went to %s by %s, and not to the cache of %s", a.Endpoint(), route, e.URL)
		}
	}
}

func TestPickerIsUpgradedUnderLoad(t *testing.T) {
	t.Parallel()
	engines, fleet := startFleet(t, 3, engine.Options{})
	alone := startEngine(t, engine.Options{Models: []string{"long"}})
	d := daemontest.Start(t, options{Program: daemontest.Build(t), Endpoints: append(fleet, alone.URL), YAML: "listen: off\n" + picking})
	behindGateway(t, d, false)
	sockets := *d.Status().Picker
	// Each conversation is forced onto an engine, so that only the affinity that is handed over finds it again.
	const conversations = 9
	for n := range conversations {
		mustChat(t, d, unique(n), subsetHeader, engines[n%3].Addr)
	}
	stop := keepBusy(t, d)
	for range 2 {
		finish, old := holdStream(t, d, alone, "long"), d.PID()
		d.Run("upgrade")
		awaitTraffic(t, d, 20)
		if now := *d.Status().Picker; now != sockets || d.PID() == old || !daemontest.Running(old) || checkHealth(t, d, "readiness") != serving {
			t.Fatalf("process %d left its stream, or %d is not ready on %v but has %v", old, d.PID(), sockets, now)
		}
		finish()
		eventually(t, "the old process to leave", func() bool { return !daemontest.Running(old) })
	}
	stop()
	for n := range conversations {
		wantFrom(t, d.Chat(unique(n)), engines[n%3])
	}
}

func TestPickerAnswersALoadBalancersHealthCheck(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := frontTeams(t, "listen: off\n"+picking, e.URL)
	behindGateway(t, d, false)
	wantStatus(t, d.Do(http.MethodGet, d.URL+"/health", ""), http.StatusOK)
	_, err := d.Admin.Drain(t.Context(), e.URL)
	must(t, err)
	wantStatus(t, d.Do(http.MethodGet, d.URL+"/health", ""), http.StatusServiceUnavailable)
	if wantUntouched(t, e); d.Metric("warmpath_requests_total") != 0 {
		t.Error("a health check was counted as a request")
	}
}
