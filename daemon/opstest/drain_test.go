package opstest

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"warmpath/daemon/admin/api"
)

func TestDrainsAndAddedEndpointsSurviveKill(t *testing.T) {
	t.Parallel()
	fleet, _ := startEngines(t, 3)
	b := builder.Start(t, fleet[:2].config())
	_, err := b.Admin.Add(t.Context(), api.Target{URL: fleet[2].URL})
	b.check(err)
	b.Run("drain", host(fleet[0]), "--wait")
	b.Kill()

	b.Start()
	startTraffic(t, b).stop()
	b.AwaitStates(fleet.states(0))
	if fleet[0].Count() != 0 || fleet[2].Count() == 0 {
		t.Errorf("the drained engine got %d requests, and the added one %d", fleet[0].Count(), fleet[2].Count())
	}
	b.Run("undrain", fleet[0].URL+"/v1/")
	b.Kill()
	b.Start()
	b.AwaitStates(fleet.states())

	b.Kill()
	b.check(os.Truncate(b.Path("state/state.json"), 30))
	b.Start()
	b.AwaitStates(fleet[:2].states())
	if kept, _ := filepath.Glob(b.Path("state/state.json.damaged-*")); len(kept) != 1 || !strings.Contains(b.Log(), "state file set aside") {
		t.Errorf("set aside: %v", kept)
	}
}

func TestDrainWaitsForStreams(t *testing.T) {
	t.Parallel()
	fleet, release := startEngines(t, 2)
	b := builder.Start(t, fleet.config())
	b.AwaitStates(fleet.states())
	b.Run("drain", fleet[1].URL)
	finishStreams := openStreams(t, b, 3)
	b.Run("undrain", fleet[1].URL)

	waiting, finishDrain := startDrain(t, b, host(fleet[0]), "3 streams open")
	startTraffic(t, b).stop()
	if status := b.Run("status"); !waiting() || fleet[0].Count() != 3 || !strings.Contains(status, "draining") {
		t.Errorf("waiting: %v; the engine got %d requests\n%s", waiting(), fleet[0].Count(), status)
	}
	release()
	finishDrain()
	finishStreams()
}

func TestTerminationFinishesStreams(t *testing.T) {
	t.Parallel()
	fleet, release := startEngines(t, 1)
	b := builder.Start(t, fleet.config())
	b.AwaitStates(fleet.states())
	finishStreams := openStreams(t, b, 3)
	b.Signal(syscall.SIGTERM)
	Await(t, "the stop to begin", func() bool { return !b.Status().Ready })
	release()
	finishStreams()
	b.check(b.first.Wait())
	b.first = nil
}
