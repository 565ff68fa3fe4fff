//go:build soak

package soak

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/benchmarks/replay"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/etcdtest"
)

var traceRequests = flag.Int("trace-requests", 4000, "how much of the conversation trace the benchmark plays")

// BenchmarkTraceThroughPeers plays the conversation trace over sockets at twice its pace, and spreads its
// requests at random over real daemons. Its seconds are the trace's.
func BenchmarkTraceThroughPeers(b *testing.B) {
	corpus := os.Getenv("WARMPATH_CORPUS")
	if corpus == "" {
		b.Skip("WARMPATH_CORPUS is not set, so there is no trace to play")
	}
	trace, err := replay.Load(filepath.Join(corpus, "traces/mooncake-conversation.jsonl"))
	if err != nil {
		b.Fatal(err)
	}
	for _, c := range []struct {
		daemons int
		peers   bool
	}{{1, false}, {4, true}, {4, false}} {
		b.Run(fmt.Sprintf("daemons=%d/peers=%t", c.daemons, c.peers), func(b *testing.B) {
			daemons := startForTrace(b, c.daemons, c.peers)
			var routers []string
			for _, d := range daemons {
				routers = append(routers, d.URL)
			}
			r, err := replay.OverSockets(b.Context(), trace.Head(*traceRequests), replay.SocketRun{URL: strings.Join(routers, ","), Pace: 2})
			if err != nil || r.Failed > 0 {
				b.Fatalf("%v: %+v", err, r)
			}
			alone := 0.0
			for _, d := range daemons {
				alone += d.Metric("warmpath_placements_without_leader_total")
			}
			for unit, value := range map[string]float64{"hit-%": 100 * r.HitRate, "p50-s": r.TTFTP50, "p90-s": r.TTFTP90, "p99-s": r.TTFTP99, "without-leader": alone} {
				b.ReportMetric(value, unit)
			}
		})
	}
}

func startForTrace(b *testing.B, count int, peers bool) (daemons []*daemontest.Daemon) {
	servers, err := replay.StartFleet(replay.Fleet{}, replay.DefaultSpeedup, "")
	if err != nil {
		b.Fatal(err)
	}
	opts := daemontest.Options{Program: program(b), YAML: "probes: {}\n"}
	for _, server := range servers {
		b.Cleanup(server.Close)
		opts.Endpoints = append(opts.Endpoints, server.URL)
	}
	if peers {
		opts.YAML += fmt.Sprintf("peers: {listen: '127.0.0.1:0'}\ndiscovery: {etcd: {endpoints: ['%s']}}\n", etcdtest.Start(b).URL)
	}
	for range count {
		daemons = append(daemons, daemontest.Start(b, opts))
	}
	if peers {
		daemontest.WaitLeader(b, daemons...)
	}
	return daemons
}
