package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// startProcess runs a binary without a state directory.
func startProcess(t *testing.T, program, yaml string) *balancer {
	t.Helper()
	return daemontest.Start(t, options{Program: program, YAML: yaml + defaultProbes})
}

// wantStates checks the endpoints at once, where WaitStates would allow them time.
func wantStates(t *testing.T, d *balancer, states map[string]string) {
	t.Helper()
	got := map[string]string{}
	for _, e := range d.Status().Endpoints {
		got[e.URL] = e.State
	}
	if fmt.Sprint(got) != fmt.Sprint(states) {
		t.Fatalf("the endpoints are %v, want %v", got, states)
	}
}

func TestUpgradeWithoutAStateDirectoryKeepsChanges(t *testing.T) {
	t.Parallel()
	engines, urls := startFleet(t, 5, engine.Options{})
	drained, removed, added, discovered, absent := urls[0], urls[1], urls[2], urls[3], urls[4]
	list := filepath.Join(t.TempDir(), "engines")
	must(t, os.WriteFile(list, []byte(discovered), 0o600))
	discovery := fmt.Sprintf("discovery: {files: [{path: %q}]}\n", list)
	d := startProcess(t, daemontest.Build(t), endpointsKey(drained, removed, absent)+discovery)
	want(t, change(d, "/drain", drained), http.StatusOK)
	want(t, change(d, "/drain", absent), http.StatusOK)
	want(t, change(d, "/remove", removed), http.StatusOK)
	_, err := d.Admin.Add(t.Context(), api.Target{URL: added, Pool: "extra"})
	must(t, err)
	must(t, os.Remove(list))
	d.WriteConfig(endpointsKey(drained, removed) + discovery)

	for range 2 {
		d.Run("upgrade")
		wantStates(t, d, map[string]string{drained: api.StateDrained, added: api.StateHealthy, discovered: api.StateHealthy})
		if pool := d.Endpoint(added).Pool; pool != "extra" {
			t.Errorf("the added endpoint is in the pool %q", pool)
		}
		for n := range 8 {
			mustChat(t, d, unique(n))
		}
	}
	reload(t, d, endpointsKey(drained, absent))
	d.WaitState(absent, api.StateDrained)
	wantUntouched(t, engines[0], engines[1], engines[4])
}

// beginChange sends the present process all of an admin request but its body. finish sends that, and reads the answer.
func beginChange(t *testing.T, d *balancer, route, url string) (finish func() answer) {
	t.Helper()
	body := fmt.Sprintf(`{"url": %q}`, url)
	conn := dial(t, &balancer{Addr: d.AdminAddr})
	conn.send(fmt.Sprintf("POST /api/endpoints%s HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"+
		"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n", route, len(body)))
	readExactly(t, conn.reader, "HTTP/1.1 100 Continue\r\n\r\n")
	return func() answer { return conn.send(body).answer() }
}

func TestChangesDuringAnUpgradeAreKept(t *testing.T) {
	t.Parallel()
	for _, stored := range []bool{false, true} {
		t.Run(fmt.Sprint("stored=", stored), func(t *testing.T) {
			engines, urls := startFleet(t, 5, engine.Options{})
			opts := options{Program: daemontest.Build(t), YAML: endpointsKey(urls[:4]...) + defaultProbes}
			if stored {
				opts.StateDir = t.TempDir()
			}
			d := daemontest.Start(t, opts)
			old := d.PID()

			// A new engine that is slow to answer holds the successor between its start and the hand-over.
			lift := engines[4].Inject(engine.Fault{Path: "*", Hang: true})
			d.WriteConfig(endpointsKey(urls...))
			d.Signal(syscall.SIGUSR2)
			eventually(t, "the successor's probe", func() bool { return len(engines[4].Seen("/v1/models")) > 0 })
			want(t, change(d, "/drain", urls[0]), http.StatusOK)
			lateDrain, lateRemoval := beginChange(t, d, "/drain", urls[1]), beginChange(t, d, "/remove", urls[2])
			lift()
			eventually(t, "the hand-over", func() bool { return d.PID() != old && d.Status().PID != old })

			// Both processes now take changes.
			want(t, change(d, "/drain", urls[3]), http.StatusOK)
			want(t, lateDrain(), http.StatusOK)
			want(t, lateRemoval(), http.StatusOK)
			wantStates(t, d, map[string]string{
				urls[0]: api.StateDrained, urls[1]: api.StateDrained, urls[3]: api.StateDrained, urls[4]: api.StateHealthy,
			})
		})
	}
}

func TestDrainReachesTheQueueOfAReplacedProcess(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := startProcess(t, daemontest.Build(t), "endpoint_defaults: {max_requests: 1}\n"+endpointsKey(e.URL))
	finish := holdStream(t, d, e, "")
	queued := begin(t, d, chatPath, hello.JSON())
	eventually(t, "the request to queue", func() bool { return d.Status().Queued == 1 })
	d.Run("upgrade")
	want(t, change(d, "/drain", e.URL), http.StatusOK)
	wantStatus(t, queued.wait(), http.StatusServiceUnavailable)
	finish()
}
