//go:build ops

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"warmpath/daemon/discovery/etcdtest"
)

func TestThreeBalancersShareOneFleet(t *testing.T) {
	etcd := etcdtest.Start(t)
	fleet, release := startHosts(t, 3)
	var nodes []*balancer
	for _, e := range fleet {
		nodes = append(nodes, install(t, fmt.Sprintf("discovery: {etcd: {endpoints: ['%s'], lease_ttl: 8s, register: [{url: '%s'}]}}", etcd.URL, e.URL)))
	}
	a, b, c := nodes[0], nodes[1], nodes[2]
	for _, node := range nodes {
		node.WaitStates(fleet.states())
	}

	t.Log("one command drains a node everywhere, and waits for another balancer's streams")
	drainAllBut(t, b, fleet, 0)
	finishStreams := openStreams(t, b, 5)
	drainAllBut(t, b, fleet, -1)
	for _, node := range nodes {
		node.WaitStates(fleet.states())
	}
	throughA, throughB, throughC := startTraffic(t, a), startTraffic(t, b), startTraffic(t, c)
	_, finishDrain := startDrain(t, a, host(fleet[0]), "5 streams open in other processes")
	release()
	finishDrain()
	sentToDrained := fleet[0].Count()
	finishStreams()
	flows := func() { throughA.flows(); throughB.flows() }
	flows()
	throughC.flows()

	t.Log("a balancer dies, and its engine leaves with its lease")
	throughC.stop()
	c.Kill()
	a.WaitStates(fleet[:2].states(0))
	b.WaitStates(fleet[:2].states(0))
	flows()

	t.Log("etcd dies; routing, an upgrade and a restart go on with the last known fleet")
	etcd.Kill()
	eventually(t, "the outage to show", func() bool { return a.Status().Discovery[0].Error != "" })
	if output, err := a.Command("undrain", fleet[0].URL).CombinedOutput(); err == nil || !strings.Contains(string(output), "etcd") {
		t.Errorf("undraining without etcd gave %v: %s", err, output)
	}
	a.Run("upgrade")
	throughB.stop()
	b.Kill()
	b.Restart()
	b.WaitStates(fleet[:2].states(0))
	throughB = startTraffic(t, b)
	flows()

	t.Log("etcd and the balancer return")
	etcd.Restart()
	c.Restart()
	for _, node := range nodes {
		node.WaitStates(fleet.states(0))
	}
	c.Run("drain", fleet[0].URL, "--wait")
	if got := fleet[0].Count() - sentToDrained; got != 0 {
		t.Errorf("the drained engine got %d requests", got)
	}
	c.Run("undrain", host(fleet[0]))
	a.WaitStates(fleet.states())
	b.WaitStates(fleet.states())
	flows()
	throughA.stop()
	throughB.stop()
}
