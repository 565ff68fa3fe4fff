package discovery

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/daemon/discovery/kube"
	"warmpath/daemon/discovery/kubetest"
	"warmpath/daemon/kvevents"
)

// kubernetesCases run against the simulated API server and the real one. Each has names and labels of its own.
var kubernetesCases = map[string]func(*testing.T, *kubetest.Cluster){
	"selector": podsOfASelectorComeAndGo, "pool": poolChangesAndVanishes, "credentials": renewedKubeconfigIsRead, "outage": fleetOutlivesTheAPIServer,
}

func TestKubernetes(t *testing.T) {
	t.Parallel()
	for name, test := range kubernetesCases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, kubetest.Simulate(t))
		})
	}
}

func watchPods(q kube.Query) Config { return Config{Kubernetes: []Kubernetes{{Query: q}}} }

func podsOfASelectorComeAndGo(t *testing.T, c *kubetest.Cluster) {
	app := kubetest.Labels{"app": "chat"}
	for _, p := range []kubetest.Pod{
		{Name: "a", IP: "127.0.1.1", Labels: app},
		{Name: "b", IP: "127.0.1.2", Labels: app, NotReady: true},
		{Name: "pending", Labels: app, NotReady: true, Phase: "Pending"},
		{Name: "canary", IP: "127.0.1.3", Labels: kubetest.Labels{"app": "chat", "track": "canary"}},
		{Name: "database", IP: "127.0.1.4", Labels: kubetest.Labels{"app": "database"}},
		{Name: "v6", IP: "::1", Labels: app},
	} {
		c.PutPod(p)
	}
	n := startNode(t, "", watchPods(kube.Query{Kubeconfig: c.Kubeconfig, Selector: "app in (chat), track!=canary", Port: 80}))
	n.awaitFleet("127.0.1.1:80, [::1]:80")

	c.PutPod(kubetest.Pod{Name: "v6", IP: "::1", Labels: kubetest.Labels{"app": "debug"}})
	n.awaitFleet("127.0.1.1:80")
	c.PutPod(kubetest.Pod{Name: "b", IP: "127.0.1.2", Labels: app})
	n.awaitFleet("127.0.1.1:80, 127.0.1.2:80")

	// A terminating pod is still Ready until its kubelet says otherwise.
	c.TerminatePod("a")
	n.awaitFleet("127.0.1.1:80, 127.0.1.2:80, drained 127.0.1.1:80")
	c.PutPod(kubetest.Pod{Name: "a", IP: "127.0.1.1", Labels: app, NotReady: true})
	c.PutPod(kubetest.Pod{Name: "b", IP: "127.0.1.2", Labels: app, NotReady: true})
	n.awaitFleet("127.0.1.1:80, drained 127.0.1.1:80")
	c.RemovePod("a")
	n.awaitFleet("")
}

func poolChangesAndVanishes(t *testing.T, c *kubetest.Cluster) {
	blue, green := kubetest.Labels{"model": "m", "side": "blue"}, kubetest.Labels{"model": "m", "side": "green"}
	c.PutPod(kubetest.Pod{Name: "blue", IP: "127.0.2.1", Labels: blue})
	c.PutPod(kubetest.Pod{Name: "green", IP: "127.0.2.2", Labels: green, Annotations: map[string]string{kubetest.ActivePorts: "81, 99"}})
	c.PutPool("another", green, 70)
	n := startNode(t, "", watchPods(kube.Query{Kubeconfig: c.Kubeconfig, Namespace: kubetest.Namespace, InferencePool: "engines"}))
	n.awaitFailure("no such InferencePool: engines in the namespace default", "")

	c.PutPool("engines", blue, 80)
	n.awaitFleet("127.0.2.1:80")
	c.PutPool("engines", blue, 80, 81)
	n.awaitFleet("127.0.2.1:80, 127.0.2.1:81")
	c.PutPool("engines", green, 80, 81)
	n.awaitFleet("127.0.2.2:81")
	if got := n.history(); len(got) != 3 {
		t.Errorf("the fleet passed through %q", got)
	}

	c.RemovePool("engines")
	n.await("an empty fleet", func() bool { return n.fleet() == "" })
	n.awaitFailure("no such InferencePool", "")
	c.PutPool("engines", green, 80, 81)
	n.awaitFleet("127.0.2.2:81")
}

func renewedKubeconfigIsRead(t *testing.T, c *kubetest.Cluster) {
	c.PutPod(kubetest.Pod{Name: "guarded", IP: "127.0.3.1", Labels: kubetest.Labels{"app": "guarded"}})
	path := c.KubeconfigFor("revoked")
	n := startNode(t, "", watchPods(kube.Query{Kubeconfig: path, Selector: "app=guarded", Port: 80}))
	n.awaitFailure("401 Unauthorized", "")
	renewed, err := os.ReadFile(c.Kubeconfig)
	if err != nil {
		t.Fatal(err)
	}
	save(t, path, string(renewed))
	n.awaitFleet("127.0.3.1:80")
}

func fleetOutlivesTheAPIServer(t *testing.T, c *kubetest.Cluster) {
	app := kubetest.Labels{"app": "lasting"}
	c.PutPod(kubetest.Pod{Name: "stays", IP: "127.0.4.1", Labels: app})
	c.PutPod(kubetest.Pod{Name: "goes", IP: "127.0.4.2", Labels: app})
	c.TerminatePod("goes")
	c.PutPool("lasting", app, 80)
	dir, config := t.TempDir(), watchPods(kube.Query{Kubeconfig: c.Kubeconfig, InferencePool: "lasting"})
	config.Kubernetes[0].Ranks = 2
	const fleet = "127.0.4.1:80, 127.0.4.2:80, drained 127.0.4.2:80"
	n := startNode(t, dir, config)
	n.awaitFleet(fleet)

	c.Kill()
	n.awaitFailure("connection refused", fleet)
	var exposed bytes.Buffer
	n.metrics.WritePrometheus(&exposed)
	if !strings.Contains(exposed.String(), `warmpath_discovery_failing_sources{kind="kubernetes"} 1`) {
		t.Errorf("metrics:\n%s", &exposed)
	}
	n.Close()
	n = startNode(t, dir, config)
	n.awaitFailure("connection refused", fleet)
	if got := n.View().Endpoints[0]; got.Ranks != 2 || got.Source != "kubernetes" {
		t.Errorf("remembered %+v", got)
	}

	c.Restart()
	c.RemovePod("goes")
	n.awaitFleet("127.0.4.1:80")
	if got := n.history(); len(got) != 2 {
		t.Errorf("the fleet passed through %q", got)
	}
}

func TestUnreadableKubeconfigChangesNothing(t *testing.T) {
	n := startNode(t, "", Config{Files: []File{watchFile(t, "a:1")}})
	n.awaitFleet("a:1")
	err := n.Configure(t.Context(), watchPods(kube.Query{Kubeconfig: filepath.Join(t.TempDir(), "absent"), InferencePool: "p"}))
	if err == nil || !strings.Contains(err.Error(), "discovery.kubernetes[0]: kubeconfig: open ") || n.fleet() != "a:1" {
		t.Errorf("the fleet is %q after %v", n.fleet(), err)
	}
}

// Release c948fc8 opens only format 1, and sets a later one aside.
func TestStoredFormatIsTheOldestThatFits(t *testing.T) {
	plain, events := Endpoint{URL: "http://a:1"}, Endpoint{URL: "http://b:1", KVEvents: kvevents.Source{Connect: "tcp://:5557"}}
	for want, endpoints := range map[int][]Endpoint{1: {plain}, 2: {events, plain}, 3: {events, {URL: "http://c:1", Ranks: 2}, events}} {
		if got := (known{map[string]answer{"kubernetes p": {Endpoints: endpoints}}}).Format(); got != want {
			t.Errorf("%v has format %d", endpoints, got)
		}
	}
}
