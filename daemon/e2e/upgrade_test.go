package e2e

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// drainAllBut leaves one engine undrained, or all of them for -1.
func drainAllBut(t *testing.T, b *balancer, fleet hosts, keep int) {
	for i, e := range fleet {
		change := b.Admin.Drain
		if i == keep || keep < 0 {
			change = b.Admin.Undrain
		}
		_, err := change(t.Context(), e.URL)
		must(t, err)
	}
}

// seedConversations forces each conversation onto an engine, so that hashing alone would not find it
// again. hitRate takes another turn in each, and gives the percentage of prompt tokens that were cached.
func seedConversations(t *testing.T, b *balancer, fleet hosts) (hitRate func() float64) {
	client, random := load.NewClient(), rand.New(rand.NewPCG(1, 2))
	t.Cleanup(client.CloseIdleConnections)
	var chats []*load.Chat
	for i := range fleet {
		drainAllBut(t, b, fleet, i)
		for range 16 {
			chats = append(chats, &load.Chat{})
			nextTurn(t, client, b, chats[len(chats)-1], load.Prose(random, 16<<10))
		}
	}
	drainAllBut(t, b, fleet, -1)
	return func() float64 {
		var cached, prompt int
		for _, chat := range chats {
			sample := nextTurn(t, client, b, chat, "Go on.")
			cached, prompt = cached+sample.CachedTokens, prompt+sample.PromptTokens
		}
		return 100 * float64(cached) / float64(prompt)
	}
}

func inflightElsewhere(b *balancer) (requests int) {
	for _, e := range b.Status().Endpoints {
		requests += e.InflightElsewhere
	}
	return requests
}

func TestUpgradeUnderAThousandStreams(t *testing.T) {
	for _, fastPath := range []string{"auto", "off"} {
		t.Run("fast_path="+fastPath, func(t *testing.T) { upgradeUnderStreams(t, fastPath, 1000) })
	}
}

func upgradeUnderStreams(t *testing.T, fastPath string, streams int) {
	fleet, release := startHosts(t, 4)
	b := install(t, fleet.config()+"fast_path: "+fastPath)
	b.WaitStates(fleet.states())
	hitRate := seedConversations(t, b, fleet)

	finishStreams := openStreams(t, b, streams)
	eventually(t, "the loops to carry the streams", func() bool { return b.Metric("warmpath_loop_streams") == float64(streams) })
	arrivals := startTraffic(t, b)
	before, old := hitRate(), b.Status()
	b.Run("upgrade")
	after := hitRate()
	arrivals.flows()
	t.Logf("hit rate %.2f%% before, %.2f%% after; steering %v", before, after, old.FastPath.Steering)
	if before < 90 || math.Abs(before-after) > 2 {
		t.Errorf("the hit rate went from %.1f%% to %.1f%%", before, after)
	}
	if now := b.Status(); now.PID == old.PID || now.FastPath != old.FastPath || !daemontest.Running(old.PID) {
		t.Errorf("process %d with %+v was replaced by %d with %+v", old.PID, old.FastPath, now.PID, now.FastPath)
	}
	eventually(t, "the successor to count its predecessor's streams", func() bool { return inflightElsewhere(b) == streams })

	_, finishDrain := startDrain(t, b, fleet[0].URL, "streams open in other processes")
	release()
	finishDrain()
	finishStreams()
	eventually(t, "the old process to exit", func() bool { return !daemontest.Running(old.PID) })
	arrivals.flows()
	arrivals.stop()
	t.Logf("%d streams and %d other requests, without an error", streams, arrivals.answered.Load())
}

func TestResponsesKeepTheirOwnerOverAnUpgrade(t *testing.T) {
	t.Parallel()
	fleet, _ := startHosts(t, 4)
	b := install(t, fleet.config())
	b.WaitStates(fleet.states())
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	// respond returns the new response's id, and the endpoint that made it.
	respond := func(input, previous string) (id, endpoint string) {
		request := map[string]any{"model": "demo", "input": input}
		if previous != "" {
			request["previous_response_id"] = previous
		}
		body, _ := json.Marshal(request)
		response, err := client.Post(b.URL+"/v1/responses", "application/json", strings.NewReader(string(body)))
		if err != nil {
			t.Error(err)
			return "", ""
		}
		defer response.Body.Close()
		var answer struct{ ID string }
		if err := json.NewDecoder(response.Body).Decode(&answer); err != nil || response.StatusCode != http.StatusOK {
			t.Errorf("%s after %q: %s, %v", input, previous, response.Status, err)
		}
		return answer.ID, response.Header.Get("X-Warmpath-Endpoint")
	}
	owners := map[string]string{}
	for i := range 12 {
		id, endpoint := respond(fmt.Sprint(i, " begins"), "")
		owners[id] = endpoint
	}

	// This one's id reaches the old process only after the hand-over.
	drainAllBut(t, b, fleet, 3)
	lift, late := fleet[3].Inject(engine.Fault{Path: "/v1/responses", Hang: true, Count: 1}), make(chan [2]string, 1)
	go func() {
		id, endpoint := respond("late", "")
		late <- [2]string{id, endpoint}
	}()
	eventually(t, "the late request", func() bool { return fleet[3].Inflight() == 1 })
	drainAllBut(t, b, fleet, -1)
	old := b.PID()
	b.Signal(syscall.SIGUSR2)
	eventually(t, "the hand-over", func() bool { return strings.Count(b.Log(), "msg=serving") == 2 })
	lift()
	answer := <-late
	owners[answer[0]] = answer[1]
	eventually(t, "the old process to exit", func() bool {
		return !daemontest.Running(old) && strings.Contains(b.Log(), "previous process has finished")
	})

	sent := func() (n int) {
		for _, e := range fleet {
			n += e.Count()
		}
		return n
	}
	before := sent()
	for id, owner := range owners {
		if _, endpoint := respond("go on", id); endpoint != owner {
			t.Errorf("%s belongs to %s, but went to %s", id, owner, endpoint)
		}
	}
	if got := sent() - before; got != 13 {
		t.Errorf("13 follow-ups took %d requests to engines", got)
	}
}

func TestFailedSuccessorLeavesTheOldProcessServing(t *testing.T) {
	t.Parallel()
	fleet, _ := startHosts(t, 2)
	config := "listen: 127.0.0.1:0\n" + fleet.config()
	b := install(t, config)
	b.WaitStates(fleet.states())
	old, arrivals := b.Status(), startTraffic(t, b)
	fails := func(cause string) {
		t.Helper()
		if _, err := b.Admin.Upgrade(t.Context()); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
		arrivals.flows()
		if now := b.Status(); now.PID != old.PID || now.FastPath != old.FastPath {
			t.Fatalf("after %q: %+v", cause, now)
		}
	}

	b.WriteConfig(config + "polcy: prefix")
	fails("polcy")

	// This one fails as late as it can, with the admin listener and the affinity already taken.
	b.WriteConfig("listen: " + fleet[0].Addr + "\n" + fleet.config())
	fails("address already in use")

	b.WriteConfig(config + "workers: 3" + defaultProbes)
	b.Install(b.ConfigFile)
	fails("permission denied")
	must(t, os.WriteFile(filepath.Join(b.Dir, "broken"), []byte("#!/bin/sh\nexit 1\n"), 0o700))
	b.Install(filepath.Join(b.Dir, "broken"))
	fails("exited")

	b.Install(daemontest.Build(t))
	var done api.Upgraded
	for range 2 {
		var err error
		done, err = b.Admin.Upgrade(t.Context())
		must(t, err)
		arrivals.flows()
	}
	eventually(t, "both earlier processes to exit", func() bool { return !daemontest.Running(old.PID) && !daemontest.Running(done.PreviousPID) })
	arrivals.flows()
	arrivals.stop()
}
