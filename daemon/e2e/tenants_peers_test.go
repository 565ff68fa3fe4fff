//go:build ops

package e2e

import (
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/etcdtest"
)

func TestPeersKeepTenantsLimitsForTheFleet(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Timing: engine.Fast()})
	limits := "tenants: {product: {max_requests: 2}, research: {requests_per_minute: 1}, batch: {tokens_per_minute: 60}}\n"
	nodes := startPeers(t, 3, teamOptions(limits+peered(etcdtest.Start(t), ""), e.URL))

	lift := e.Inject(engine.Fault{Hang: true, Count: 2})
	open := []pending{begin(t, nodes[2], chatPath, hello.JSON(), product...), begin(t, nodes[2], chatPath, hello.JSON(), product...)}
	eventually(t, "both requests to hang", func() bool { return e.Count() == 2 })
	mustChat(t, nodes[1], hello, research...)
	mustChat(t, nodes[2], chat{Turns: []string{"Hello"}, MaxTokens: 1000}, batch...)
	wantAllLimited := func(nodes []*balancer) {
		t.Helper()
		// The last balancer goes first, so that the leader has heard of the end of its request.
		for i := range nodes {
			d := nodes[len(nodes)-1-i]
			wantLimited(t, d.Chat(hello, product...), "open")
			wantLimited(t, d.Chat(hello, research...), "requests a minute")
			wantLimited(t, d.Chat(hello, batch...), "tokens a minute")
		}
	}
	wantAllLimited(nodes)

	nodes[0].Stop()
	daemontest.WaitLeader(t, nodes[1:]...)
	wantAllLimited(nodes[1:])
	lift()
	for _, request := range open {
		wantReply(t, request.wait(), hello)
	}
	mustChat(t, nodes[2], hello, product...)
	for _, d := range nodes[1:] {
		if n := d.Metric("warmpath_peer_limits_by_share_total"); n != 0 {
			t.Errorf("%v requests were judged without the leader", n)
		}
	}
}
