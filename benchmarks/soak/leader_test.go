//go:build soak

package soak

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/model"
	"warmpath/bpf/netnstest"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/etcdtest"
)

var budget = flag.Duration("budget", 250*time.Millisecond, "peers.budget; it is long, so that a busy machine is no slow leader")

const (
	nodes = 4
	// hub has the clients, the engines and etcd, and a bridge to the nodes, which are 10.0.1.1 and up.
	hub = "10.0.0.1"
	// A fault has its harm for this long, and its hit rate is that of the last two fifths.
	faultLength = 10 * time.Second
	// fleetLimit is about as many requests as are open, so that some always wait at the leader.
	fleetLimit = 20
)

// A node is a balancer in a network namespace of its own.
type node struct {
	*daemontest.Daemon
	host netnstest.Host
	addr string
	// out keeps new requests from it, as an outer load balancer's health check would.
	out atomic.Bool
	// kills is odd while it is dead.
	kills atomic.Int32
}

type cluster struct {
	t        testing.TB
	nodes    []*node
	etcdPort string
}

// A leaderFault returns the way to undo it, and is given faultLength in between.
type leaderFault struct {
	name  string
	cause func(*cluster, *node) (mend func())
	// keepsPost is set if etcd has no reason to replace the leader.
	keepsPost bool
}

var leaderFaults = []leaderFault{
	{name: "killed", cause: (*cluster).kill},
	{name: "frozen", cause: (*cluster).freeze},
	{name: "upgraded", cause: (*cluster).upgrade},
	{name: "cut off from its peers and etcd", cause: (*cluster).isolate},
	{name: "cut off from its peers alone", cause: (*cluster).cutFromPeers, keepsPost: true},
}

func TestLeaderFaults(test *testing.T) {
	home, isolated := netnstest.Isolate(test)
	if !isolated {
		return
	}
	t, seed, end := withRecap(test), cmp.Or(*seed, rand.Uint64()), time.Now().Add(*duration/2)
	t.Logf("seed %d, a budget of %s", seed, *budget)
	c := startCluster(t, home)
	talk := startTalk(t, c.nodes, seed)
	baseline := talk.hitRate(3 * time.Second)
	if t.Logf("before any fault: a hit rate of %.1f%%", baseline); baseline < 90 {
		t.Fatalf("the conversations don't find their engines")
	}
	for random := rand.New(rand.NewPCG(seed, 0)); !t.Failed(); {
		for _, i := range random.Perm(len(leaderFaults)) {
			if !t.Failed() { // The clients stop at a failure, so every later hit rate would be zero.
				c.suffer(leaderFaults[i], talk, baseline)
			}
		}
		if time.Now().After(end) {
			break
		}
	}
	talk.stop()
	t.Logf("under faults:\n%s", talk.tally.table())
	daemontest.WaitNoCounts(t, c.daemons(nil)...)
}

func (c *cluster) suffer(fault leaderFault, talk *talk, baseline float64) {
	first, _ := daemontest.WaitLeader(c.t, c.daemons(nil)...)
	leader := c.nodes[slices.Index(c.daemons(nil), first)]
	others, address := c.daemons(leader), leader.Peers().Address
	withoutLeader := func() (n uint64) {
		for _, d := range others {
			n += d.Peers().PlacedWithoutLeader
		}
		return n
	}
	before, start := withoutLeader(), time.Now()
	talk.slowest.Store(0)
	talk.victim.Store(leader)
	mend := fault.cause(c, leader)
	time.Sleep(time.Until(start.Add(faultLength * 3 / 5)))
	hitRate := talk.hitRate(faultLength * 2 / 5)

	c.t.Logf("the leader %-32s a hit rate of %.1f%%; %4d placed without it; the slowest answer of another balancer took %s",
		fault.name+":", hitRate, withoutLeader()-before, time.Duration(talk.slowest.Load()).Round(time.Millisecond))
	if hitRate < baseline-2 {
		c.t.Errorf("with the leader %s, the hit rate went from %.1f%% to %.1f%%", fault.name, baseline, hitRate)
	}
	if e := others[0].Peers().Elections[0]; (e.Leader == address) != fault.keepsPost || fault.keepsPost && !e.DeputyStandsIn {
		c.t.Errorf("with the leader at %s %s, another has %+v", address, fault.name, e)
	}
	mend()
	leader.out.Store(false)
	talk.tally.note("leader " + fault.name)
}

func (c *cluster) kill(n *node) func() {
	n.out.Store(true)
	n.kills.Add(1)
	n.Kill()
	return func() {
		n.Restart()
		n.kills.Add(1)
	}
}

func (c *cluster) freeze(n *node) func() {
	n.out.Store(true)
	n.Signal(syscall.SIGSTOP)
	return func() { n.Signal(syscall.SIGCONT) }
}

func (c *cluster) upgrade(n *node) func() {
	old := n.PID()
	n.Signal(syscall.SIGUSR2)
	return func() {
		daemontest.Eventually(c.t, "the old process to exit", func() bool { return !daemontest.Running(old) })
		n.Client.CloseIdleConnections()
	}
}

func (c *cluster) cutFromPeers(n *node) func() { return c.cut(n) }

func (c *cluster) isolate(n *node) func() {
	return c.cut(n, "arriving tcp sport "+c.etcdPort+" drop", "leaving tcp dport "+c.etcdPort+" drop")
}

// cut leaves the node its engines, and its clients for half of the fault. So there are two leaders.
func (c *cluster) cut(n *node, more ...string) func() {
	c.must(n.host.Filter(append(more, "arriving ip saddr 10.0.1.0/24 drop", "leaving ip daddr 10.0.1.0/24 drop")...))
	time.Sleep(faultLength / 2)
	n.out.Store(true)
	return func() { c.must(n.host.Filter()) }
}

func (c *cluster) must(err error) {
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *cluster) daemons(except *node) (all []*daemontest.Daemon) {
	for _, n := range c.nodes {
		if n != except {
			all = append(all, n.Daemon)
		}
	}
	return all
}

func startCluster(t testing.TB, home netnstest.Host) *cluster {
	c := &cluster{t: t}
	c.must(home.IP("link set lo up\nlink add hub address 02:00:00:00:00:01 type bridge\naddress add %s/16 dev hub\nlink set hub up\n", hub))
	etcd, err := url.Parse(etcdtest.StartAt(t, hub).URL)
	c.must(err)
	c.etcdPort = etcd.Port()

	var endpoints, rules strings.Builder
	for i := range engines {
		timing := model.Config{PrefillRate: 500_000, DecodeStep: 10 * time.Millisecond, CacheTokens: 8_000_000}
		e := engine.StartFor(t, engine.Options{Listen: hub + ":0", Timing: timing, NoRecords: true})
		fmt.Fprintf(&endpoints, "  - {url: %s, pool: [default, only%d]}\n", e.URL, i)
		fmt.Fprintf(&rules, "  - {headers: {%s: '%d'}, pool: only%[2]d}\n", engineHeader, i)
	}
	for i := range nodes {
		ip := fmt.Sprint("10.0.1.", i+1)
		n := &node{host: netnstest.NewHost(t), addr: ip + ":8080"}
		c.must(home.IP("link add node%d master hub type veth peer name eth0 netns %s\nlink set node%[1]d up\n", i, n.host.Path()))
		c.must(n.host.IP("link set lo up\naddress add %s/16 dev eth0\nlink set eth0 up\n", ip))
		n.Daemon = daemontest.Start(t, daemontest.Options{
			Program: program(t), Host: &n.host, Files: map[string]string{"token": "shared"},
			YAML: fmt.Sprintf("listen: %s\nprobes: {}\npeers: {listen: '%s:9191', token: {file: token}, budget: %s}\n", n.addr, ip, *budget) +
				fmt.Sprintf("discovery: {etcd: {endpoints: ['%s']}}\npools: {default: {max_requests: %d}}\n", etcd, fleetLimit) +
				"endpoints:\n" + endpoints.String() + "rules:\n" + rules.String(),
		})
		c.nodes = append(c.nodes, n)
	}
	daemontest.WaitLeader(t, c.daemons(nil)...)
	return c
}
