//go:build ops

package e2e

import (
	"crypto/tls"
	"fmt"
	"maps"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// released is the binary of the last release.
func released(t *testing.T) string {
	t.Helper()
	path := os.Getenv("WARMPATH_RELEASED")
	if path == "" {
		t.Fatal("WARMPATH_RELEASED is not set: run `make test-upgrade`")
	}
	return path
}

// upgradeTo installs a binary and upgrades to it, with the new binary's command as a package would.
func upgradeTo(t *testing.T, d *balancer, program string) {
	t.Helper()
	d.Install(program)
	d.Run("upgrade")
	running, err := os.Stat(fmt.Sprintf("/proc/%d/exe", d.Status().PID))
	must(t, err)
	installed, err := os.Stat(program)
	must(t, err)
	if !os.SameFile(running, installed) {
		t.Fatalf("%s is not what serves", program)
	}
}

func TestReleaseUpgradesToThisBuildAndBack(t *testing.T) {
	for _, stored := range []bool{true, false} {
		t.Run(fmt.Sprint("stored=", stored), func(t *testing.T) {
			t.Parallel()
			fleet, release := startHosts(t, 7)
			working, drained, removed, added := fleet[:4], fleet[4], fleet[5], fleet[6]
			opts := options{Program: released(t), YAML: fleet[:6].config() + defaultProbes}
			if stored {
				opts.StateDir = t.TempDir()
			}
			d := daemontest.Start(t, opts)
			d.Run("drain", drained.URL)
			want(t, change(d, "/remove", removed.URL), http.StatusOK)
			hitRate := seedConversations(t, d, working)
			owners := map[string]string{}
			for i := range 12 {
				id, owner := respond(t, d, "demo", fmt.Sprint(i, " begins"), "", i%2 == 0)
				owners[id] = owner
			}
			want(t, change(d, "", added.URL), http.StatusOK)
			states := working.states()
			states[drained.URL], states[added.URL] = api.StateDrained, api.StateHealthy
			d.WaitStates(states)

			arrivals := startTraffic(t, d)
			var streams []func()
			for _, program := range []string{daemontest.Build(t), released(t)} {
				streams = append(streams, openStreams(t, d, 100))
				before, strays := hitRate(), drained.Count()+removed.Count()
				upgradeTo(t, d, program)
				if !stored && program == released(t) {
					// The release is told of these through its admin API, once it serves.
					waitLoad(t, d, drained.URL, 0)
					arrivals.flows()
					strays = drained.Count() + removed.Count()
				}
				d.WaitStates(states)

				if after := hitRate(); before < 90 || after < before-2 {
					t.Errorf("with %s the hit rate went from %.1f%% to %.1f%%", program, before, after)
				}
				for id, owner := range maps.Clone(owners) {
					next, endpoint := respond(t, d, "demo", "go on", id, false)
					if endpoint != owner {
						t.Errorf("with %s, %s belongs to %s but went to %s", program, id, owner, endpoint)
					}
					owners[next] = endpoint
				}
				if searches := d.Metric("warmpath_response_owner_searches_total"); searches != 0 {
					t.Errorf("%s had to search for %v owners", program, searches)
				}
				arrivals.flows()
				if sent := drained.Count() + removed.Count() - strays; sent != 0 {
					t.Errorf("with %s the drained and the removed engine got %d requests", program, sent)
				}
			}
			eventually(t, "both earlier processes' streams to be counted", func() bool { return inflightElsewhere(d) == 200 })
			release()
			for _, finish := range streams {
				finish()
			}
			arrivals.flows()
			arrivals.stop()
		})
	}
}

func TestReleaseKeepsItsPlacesUnderALimit(t *testing.T) {
	t.Parallel()
	for name, yaml := range map[string]string{"endpoint": "endpoint_defaults: {max_requests: 4}\n", "pool": "pools: {default: {max_requests: 4}}\n"} {
		t.Run(name, func(t *testing.T) {
			s := startTurnstile(t)
			d := startProcess(t, released(t), yaml+longQueue+endpointsKey(s.url))
			chats := beginChats(t, d, 3)
			s.waitOpen(t, 3)
			for range 2 {
				upgradeTo(t, d, daemontest.Build(t))
				chats = append(chats, beginChats(t, d, 8)...)
				waitTaken(t, d, 8)
			}
			s.serve(t, len(chats), 4, 4)
			wantAllServed(t, chats)
		})
	}
}

// The release grants no places, so its predecessor must not wait for any.
func TestReleaseAsASuccessorStrandsNoRequest(t *testing.T) {
	t.Parallel()
	s := startTurnstile(t)
	d := startProcess(t, daemontest.Build(t), "endpoint_defaults: {max_requests: 4}\n"+longQueue+endpointsKey(s.url))
	sendLate := beginLateChat(t, d)
	upgradeTo(t, d, released(t))
	wait := sendLate()
	s.serve(t, 1, 1, 1)
	wantStatus(t, wait(), http.StatusOK)
	if strings.Contains(d.Log(), "not taken over") {
		t.Error("the release complained of what it was handed")
	}
}

func TestReleaseGivesItsDrainsBehindATokenAndTLS(t *testing.T) {
	t.Parallel()
	const adminToken = "0123456789abcdef0123456789abcdef"
	id, e := daemontest.NewIdentity(t), startEngine(t, engine.Options{})
	d := daemontest.Start(t, options{
		Program: released(t), Endpoints: []string{e.URL}, NoWait: true, AdminToken: adminToken,
		YAML:  "admin: {token: {file: token}, tls: {cert_file: cert, key_file: key}}",
		Files: map[string]string{"cert": id.Cert, "key": id.Key, "token": adminToken},
	})
	d.AdminURL = "https://" + d.AdminAddr
	d.Client.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: id.Roots}, DisableKeepAlives: true}
	want(t, d.Do(http.MethodPost, d.AdminURL+"/api/endpoints/drain", fmt.Sprintf(`{"url": %q}`, e.URL), "Authorization", "Bearer "+adminToken), http.StatusOK)
	for _, program := range []string{daemontest.Build(t), released(t)} {
		old := d.PID()
		d.Install(program)
		d.Signal(syscall.SIGUSR2)
		eventually(t, "the old process to exit", func() bool { return !daemontest.Running(old) })
		wantStates(t, d, map[string]string{e.URL: api.StateDrained})
	}
}
