package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/daemon/admin/api"
)

func TestDrainsAndAddedEndpointsSurviveKill(t *testing.T) {
	t.Parallel()
	fleet, _ := startHosts(t, 3)
	b := install(t, fleet[:2].config())
	_, err := b.Admin.Add(t.Context(), api.Target{URL: fleet[2].URL})
	must(t, err)
	b.Run("drain", host(fleet[0]), "--wait")
	b.Kill()

	b.Restart()
	startTraffic(t, b).stop()
	b.WaitStates(fleet.states(0))
	if fleet[0].Count() != 0 || fleet[2].Count() == 0 {
		t.Errorf("the drained engine got %d requests, and the added one %d", fleet[0].Count(), fleet[2].Count())
	}
	b.Run("undrain", fleet[0].URL+"/v1/")
	b.Kill()
	b.Restart()
	b.WaitStates(fleet.states())

	b.Kill()
	must(t, os.Truncate(filepath.Join(b.StateDir, "state.json"), 30))
	b.Restart()
	b.WaitStates(fleet[:2].states())
	if kept, _ := filepath.Glob(filepath.Join(b.StateDir, "state.json.damaged-*")); len(kept) != 1 || !strings.Contains(b.Log(), "state file set aside") {
		t.Errorf("set aside: %v", kept)
	}
}

func TestDrainWaitsForStreams(t *testing.T) {
	t.Parallel()
	fleet, release := startHosts(t, 2)
	b := install(t, fleet.config())
	b.WaitStates(fleet.states())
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
	fleet, release := startHosts(t, 1)
	b := install(t, fleet.config())
	b.WaitStates(fleet.states())
	finishStreams := openStreams(t, b, 3)
	b.Shutdown()
	eventually(t, "the stop to begin", func() bool { return !b.Status().Ready })
	release()
	finishStreams()
	b.Stop()
}
