//go:build ops

package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/etcdtest"
)

// peered is the configuration of a peer. Its budget is the longest, so that a busy machine is no slow leader.
func peered(etcd *etcdtest.Server, more string) string {
	return fmt.Sprintf("discovery: {etcd: {endpoints: ['%s']}}\npeers: {listen: '127.0.0.1:0', budget: 1s, %s}\n", etcd.URL, more)
}

// startPeers starts balancers that lead in the order of their starting.
func startPeers(t *testing.T, n int, opts options) (nodes []*balancer) {
	t.Helper()
	for range n {
		nodes = append(nodes, daemontest.Start(t, opts))
		daemontest.WaitLeader(t, nodes...)
	}
	for _, d := range nodes[:min(n, 2)] {
		eventually(t, "all to report to the leader and the deputy", func() bool { return d.Peers().Followers == n-1 })
	}
	return nodes
}

func wantNoneAlone(t *testing.T, nodes ...*balancer) {
	t.Helper()
	for i, d := range nodes {
		if peers := d.Peers(); peers.PlacedWithoutLeader != 0 {
			t.Errorf("balancer %d placed requests without a leader: %+v", i, peers)
		}
	}
}

func TestPeersKeepOneLimitAndOneQueue(t *testing.T) {
	t.Parallel()
	engines, endpoints := startFleet(t, 2, engine.Options{Timing: engine.Fast()})
	for _, e := range engines {
		e.Inject(engine.Fault{Hang: true})
	}
	nodes := startPeers(t, 3, options{
		Endpoints: endpoints, Files: map[string]string{"token": "new\nold\n"},
		YAML: peered(etcdtest.Start(t), "token: {file: token}") + "endpoint_defaults: {max_requests: 1}\nqueue: {size: 4, timeout: 5m}",
	})
	leader := nodes[0]
	var answers []<-chan answer
	for i := range 6 {
		answers = append(answers, (&gate{t, nodes[i%3], engines}).send(t.Context(), fmt.Sprint("request ", i)))
		eventually(t, "the request to start or queue", func() bool {
			return int(leader.Metric("warmpath_queue_requests"))+engines[0].Count()+engines[1].Count() == i+1
		})
	}
	if sent := engines[0].Count() + engines[1].Count(); sent != 2 || nodes[2].Peers().Waiting != 2 {
		t.Errorf("%d requests passed a limit of 2, and a follower has %+v", sent, nodes[2].Peers())
	}
	last := &gate{t, nodes[2], engines}
	last.wantRefusal(<-last.send(t.Context(), "one too many"), "queue is full")
	if own := leader.Metric("warmpath_endpoint_inflight"); own != 1 {
		t.Errorf("the leader counts %v requests as its own, want 1", own)
	}

	t.Log("the leader stops; the deputy takes over the load and the queue")
	leader.Shutdown()
	if next, _ := daemontest.WaitLeader(t, nodes[1:]...); next != nodes[1] {
		t.Error("the deputy did not take over")
	}
	eventually(t, "the queue to move", func() bool { return nodes[1].Metric("warmpath_queue_requests") == 4 })
	if sent := engines[0].Count() + engines[1].Count(); sent != 2 {
		t.Errorf("%d requests passed a limit of 2 in the hand-over", sent)
	}
	last.open()
	for _, a := range answers {
		wantStatus(t, <-a, http.StatusOK)
	}
	<-leader.Done()
	daemontest.WaitNoCounts(t, nodes[1:]...)
	wantNoneAlone(t, nodes[1:]...)
}

func TestPeersOutlastEtcdAnUpgradeAndTheirLeader(t *testing.T) {
	t.Parallel()
	etcd, id := etcdtest.Start(t), daemontest.NewIdentity(t)
	_, endpoints := startFleet(t, 6, engine.Options{Timing: engine.Fast(), NoRecords: true})
	nodes := startPeers(t, 3, options{
		Program: daemontest.Build(t), Endpoints: endpoints, Files: map[string]string{"crt": id.Cert, "key": id.Key},
		YAML: peered(etcd, "tls: {cert_file: crt, key_file: key, ca_file: crt}") + defaultProbes,
	})
	a, b, c := nodes[0], nodes[1], nodes[2]

	// Each round sends every conversation through another balancer, which must know where it is cached.
	homes, round := map[int]string{}, 0
	converse := func(through ...*balancer) {
		t.Helper()
		round++
		for i := range 12 {
			turn := unique(i)
			turn.Turns = append(turn.Turns, slices.Repeat([]string{"I see.", "Go on."}, round-1)...)
			got := mustChat(t, through[(i+round)%len(through)], turn)
			if home, known := homes[i]; known && (got.Endpoint() != home || !strings.Contains(got.Header.Get("X-Warmpath-Route"), "affinity=text")) {
				t.Errorf("round %d: conversation %d went to %s, not %s: %v", round, i, got.Endpoint(), home, got.Header)
			}
			homes[i] = got.Endpoint()
		}
	}
	converse(c)
	converse(nodes...)
	address := a.Peers().Address
	if out := c.Run("status"); !strings.Contains(out, address) || !strings.Contains(out, "following") || !strings.Contains(out, "without one 0") {
		t.Errorf("status says:\n%s", out)
	}
	if out := b.Run("explain", b.WriteFile("request.json", unique(0).JSON())); !strings.Contains(out, "The leader, "+address) || !strings.Contains(out, "go to "+homes[0]) {
		t.Errorf("explain says:\n%s", out)
	}
	if c.Metric("warmpath_peer_leader", `leader="`+address+`"`) != 1 || a.Metric("warmpath_peer_leading") != 1 || c.Metric("warmpath_peer_leading") != 0 {
		t.Errorf("the metrics don't show who leads:\n%s", c.Get("/metrics").Body)
	}

	t.Log("etcd dies until no lease has been renewed in time, and returns")
	etcd.Kill()
	for _, d := range nodes {
		eventually(t, "the outage to show", func() bool { return d.Peers().Error != "" })
	}
	converse(nodes...)
	etcd.Restart()
	for _, d := range nodes {
		eventually(t, "etcd's return to show", func() bool { return d.Peers().Error == "" })
	}
	if leader, deputy := daemontest.WaitLeader(t, nodes...); leader != a || deputy != b {
		t.Fatal("the outage changed who leads")
	}

	t.Log("the leader is upgraded under load")
	load := startTraffic(t, c)
	a.Run("upgrade")
	if leader, deputy := daemontest.WaitLeader(t, nodes...); leader != b || deputy != c {
		t.Fatal("the deputy did not take over")
	}
	load.flows()
	load.stop()
	converse(nodes...)
	wantNoneAlone(t, b, c)

	t.Log("the new leader is killed under load")
	load = startTraffic(t, c)
	b.Kill()
	load.flows()
	if leader, _ := daemontest.WaitLeader(t, a, c); leader != c {
		t.Fatal("the deputy did not take over")
	}
	load.stop()
	converse(a)
	if c.Peers().PlacedWithoutLeader == 0 {
		t.Error("no request was counted as placed without a leader")
	}
	daemontest.WaitNoCounts(t, a, c)
}

func TestReleaseSharesTheFleetWhileItIsUpgradedToPeers(t *testing.T) {
	t.Parallel()
	etcd := etcdtest.Start(t)
	fleet, _ := startHosts(t, 3)
	alone := fmt.Sprintf("discovery: {etcd: {endpoints: ['%s']}}\n", etcd.URL) + fleet.config() + defaultProbes
	var nodes []*balancer
	var loads []*traffic
	for i := range 3 {
		nodes = append(nodes, daemontest.Start(t, options{Program: released(t), YAML: alone}))
		loads = append(loads, startTraffic(t, nodes[i]))
	}
	for i, d := range nodes[:2] {
		d.WriteConfig(peered(etcd, "") + fleet.config() + defaultProbes)
		upgradeTo(t, d, daemontest.Build(t))
		daemontest.WaitLeader(t, nodes[:i+1]...)
	}
	nodes[2].Run("drain", fleet[0].URL)
	for i, d := range nodes {
		loads[i].flows()
		d.WaitStates(fleet.states(0))
	}
	if source := nodes[2].Status().Discovery[0]; source.Error != "" || nodes[1].Peers().PlacedByLeader == 0 {
		t.Errorf("the release has %+v, and the follower %+v", source, nodes[1].Peers())
	}

	t.Log("the leader goes back to the release")
	nodes[0].WriteConfig(alone)
	upgradeTo(t, nodes[0], released(t))
	daemontest.WaitLeader(t, nodes[1])
	for _, load := range loads {
		load.flows()
		load.stop()
	}
	daemontest.WaitNoCounts(t, nodes[1])
}

func TestPeersThatDoNotAuthenticateServeAlone(t *testing.T) {
	t.Parallel()
	etcd := etcdtest.Start(t)
	_, endpoints := startFleet(t, 1, engine.Options{Timing: engine.Fast()})
	opts := options{Endpoints: endpoints, YAML: peered(etcd, "token: {file: token}"), Files: map[string]string{"token": "right"}}
	leader := startPeers(t, 1, opts)[0]
	opts.Files = map[string]string{"token": "wrong"}
	stranger := daemontest.Start(t, opts)
	eventually(t, "the refusal to show", func() bool { return strings.Contains(fmt.Sprint(stranger.Peers().Elections), "peers.token") })
	mustChat(t, stranger, hello)
	if stranger.Metric("warmpath_placements_without_leader_total", `reason="unreachable"`) != 1 || leader.Peers().Followers != 0 {
		t.Errorf("got %+v, and the leader has %+v", stranger.Peers(), leader.Peers())
	}

	stranger.WriteFile("token", "\ufeffright\r\n")
	must(t, stranger.Reload(opts.YAML))
	daemontest.WaitLeader(t, leader, stranger)
	if models := stranger.Peers().Elections[0].Models; !slices.Equal(models, []string{"demo"}) {
		t.Errorf("the election is for %q", models)
	}
}
