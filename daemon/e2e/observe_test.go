package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"warmpath/benchmarks/demo"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

func TestLaterNodeOfADataParallelDeployment(t *testing.T) {
	t.Parallel()
	const first = 4
	f := func(name string, ranks int, settings string, portBelowFirst int) {
		t.Run(name, func(t *testing.T) {
			e := startEngine(t, engine.Options{Ranks: ranks, FirstRank: first, Events: &publish.Options{Bind: "tcp://" + ownAddress()}})
			address, err := engine.OffsetPort(e.Publisher(0).Bind, -portBelowFirst)
			must(t, err)
			d := front(t, inTurn+fmt.Sprintf("endpoints: [{url: %q, kv_events: %q%s}]", e.URL, address, settings))
			for position := range ranks {
				eventually(t, "a subscriber", func() bool { return e.Publisher(position).Subscribers() == 1 })
			}
			for range 2 * ranks {
				got, want := mustChat(t, d, hello).Endpoint(), e.URL
				if seen := e.Seen(chatPath); ranks > 1 {
					want = fmt.Sprint(e.URL, "#", first+seen[len(seen)-1].Rank)
				}
				if got != want {
					t.Errorf("the answer names %s, but came from %s", got, want)
				}
			}
			e.SetExtraLoad(3, 0)
			eventually(t, "the load of the last rank", func() bool {
				load := d.Status().Endpoints[ranks-1].Load
				return load != nil && load.Running == 3
			})
		})
	}
	f("hybrid", 2, "", first)
	f("hybrid with declared ranks", 2, ", ranks: 2", first)
	f("external", 1, "", first)
	f("external with the rank's own port", 1, "", 0)
}

func TestSleepingEngineIsOutUntilItWakes(t *testing.T) {
	t.Parallel()
	engines, endpoints := startFleet(t, 2, engine.Options{})
	d, sleeper := front(t, inTurn+"probes: {timeout: 20s, metrics_interval: 20ms}", endpoints...), engines[0]
	tell := func(path, state string) {
		t.Helper()
		wantStatus(t, daemontest.Read(d.Client.Post(sleeper.URL+path, "", nil)), http.StatusOK) //nolint:bodyclose // Read closes it.
		eventually(t, state, func() bool { return d.Endpoint(sleeper.URL).State == state })
	}
	tell("/sleep", api.StateUnhealthy)
	if reason := d.Endpoint(sleeper.URL).Reason; !strings.Contains(reason, "asleep") {
		t.Errorf("the reason is %q", reason)
	}
	for range 4 {
		if mustChat(t, d, hello).Endpoint() == sleeper.URL {
			t.Fatal("the sleeping engine answered")
		}
	}
	tell("/wake_up", api.StateHealthy)
	engines[1].Close()
	mustChat(t, d, hello)
}

func TestEnginesFolderBecomesItsTokenizer(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	same := startEngine(t, engine.Options{Root: dir, Tokenize: demo.Tokenize(openDemoEncoder(t, dir))})
	other := startEngine(t, engine.Options{Root: dir})
	d := front(t, fmt.Sprintf("tokenizer: {budget: 20s, asset_roots: [%q]}", dir), same.URL, other.URL)
	waitVerdict(t, d, same.URL, api.VerdictAgrees)
	waitVerdict(t, d, other.URL, api.VerdictDiffers)
	mustChat(t, d, hello)
	waitExact(t, d, 1)
}
