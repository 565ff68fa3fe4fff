package e2e

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/publish"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/kubetest"
)

var engineLabels = kubetest.Labels{"app": "engine"}

func addressOf(e *engine.Server) (ip string, port int) {
	address, _ := net.ResolveTCPAddr("tcp", e.Addr)
	return address.IP.String(), address.Port
}

// startCluster starts a simulated API server, or a real one under `make test-picker`.
var startCluster = kubetest.Simulate

func TestPodsAreReplacedUnderLoad(t *testing.T) {
	t.Parallel()
	replacePodsUnderLoad(t, "", func(*balancer) {})
}

func TestPickerFollowsPodsUnderLoad(t *testing.T) {
	t.Parallel()
	replacePodsUnderLoad(t, "listen: off\n"+picking, func(d *balancer) { behindGateway(t, d, false) })
}

// replacePodsUnderLoad calls connect after each start of the daemon.
func replacePodsUnderLoad(t *testing.T, yaml string, connect func(*balancer)) {
	old := startEngine(t, engine.Options{})
	oldIP, port := addressOf(old)
	next := startEngine(t, engine.Options{Listen: fmt.Sprint(strings.TrimSuffix(ownAddress(), "0"), port)})
	nextIP, _ := addressOf(next)
	cluster := startCluster(t)
	cluster.PutPool("chat", engineLabels, port)
	cluster.PutPod(kubetest.Pod{Name: "old", IP: oldIP, Labels: engineLabels})
	d := daemontest.Start(t, options{
		YAML: yaml + fmt.Sprintf("discovery: {kubernetes: [{inference_pool: chat, kubeconfig: %q}]}", cluster.Kubeconfig), StateDir: t.TempDir(),
	})
	d.WaitStates(map[string]string{old.URL: "healthy"})
	connect(d)
	finish := holdStream(t, d, old, "demo")
	stop := keepBusy(t, d)

	cluster.PutPod(kubetest.Pod{Name: "next", IP: nextIP, Labels: engineLabels})
	d.WaitState(next.URL, "healthy")
	cluster.TerminatePod("old")
	d.WaitState(old.URL, "draining")
	finish()
	d.WaitState(old.URL, "drained")
	served := old.Count()
	cluster.RemovePod("old")
	d.WaitStates(map[string]string{next.URL: "healthy"})

	cluster.Kill()
	eventually(t, "the failure in the metrics", func() bool { return d.Metric("warmpath_discovery_failing_sources", `kind="kubernetes"`) == 1 })
	before := next.Count()
	eventually(t, "traffic without the API server", func() bool { return next.Count() > before+10 })
	stop()
	if old.Count() != served || strings.Contains(d.Log(), "endpoint undrained") {
		t.Errorf("the terminated pod was opened again, and got %d requests", old.Count()-served)
	}

	d.Restart()
	d.WaitStates(map[string]string{next.URL: "healthy"})
	connect(d)
	wantFrom(t, mustChat(t, d, hello), next)
	if s := d.Status().Discovery[0]; s.Kind != "kubernetes" || s.Endpoints != 1 || !strings.Contains(s.Error, "connection refused") {
		t.Errorf("the source is %+v", s)
	}
}

func TestAReloadGivesPodsRanksAndKVEvents(t *testing.T) {
	t.Parallel()
	address := ownAddress()
	e := startEngine(t, engine.Options{Listen: address, Ranks: 2, Events: &publish.Options{Bind: "tcp://" + strings.TrimSuffix(address, "0") + "5557"}})
	ip, port := addressOf(e)
	cluster := kubetest.Simulate(t)
	cluster.PutPod(kubetest.Pod{Name: "engine", IP: ip, Labels: engineLabels})
	config := func(more string) string {
		return fmt.Sprintf("discovery: {kubernetes: [{selector: app=engine, port: %d, kubeconfig: %q, %s}]}", port, cluster.Kubeconfig, more)
	}
	d := daemontest.Start(t, options{YAML: config("ranks: 1")})
	d.WaitState(e.URL, "healthy")

	must(t, d.Reload(config(`ranks: 2, pool: long, kv_events: "tcp://:5557"`)))
	for _, id := range []string{e.URL + "#0", e.URL + "#1"} {
		eventually(t, "the subscription of "+id, func() bool { return d.Endpoint(id).KVEvents == "connected, no events yet" })
		if got := d.Endpoint(id); got.Pool != "long" || got.Source != "kubernetes" {
			t.Errorf("got %+v", got)
		}
	}
	if strings.Contains(d.Log(), "endpoint removed") {
		t.Error("the pod left the fleet during the reload")
	}
}
