package replay

import (
	"cmp"
	"fmt"
	"time"

	"warmpath/daemon/peers"
	"warmpath/daemon/peers/peerstest"
	"warmpath/scheduler"
)

const (
	// DefaultPeerLatency is the time from one balancer to another.
	DefaultPeerLatency = 10 * time.Millisecond
	// electionTime is how long etcd takes to find that a leader has gone.
	electionTime = 3 * time.Second
	replayModel  = "replay"
)

// A placer is a scheduler, or the peers.Node that stands in for it.
type placer interface {
	Submit(req *scheduler.Request, t *scheduler.Ticket, done func(error)) (leave func(error))
}

// shareLeader has the balancers schedule as one, through the daemon's own protocol. The first leads.
func (b *balancers) shareLeader() {
	run, clock := b.sim.run, &b.sim.clock
	network := &peerstest.Network{Clock: clock, Latency: cmp.Or(run.PeerLatency, DefaultPeerLatency)}
	var hosts []*peerstest.Host
	for i, s := range b.schedulers {
		h := network.Add(peers.Peer{ID: fmt.Sprint(i), Address: fmt.Sprint("balancer-", i)})
		// The budget is the default, unless a round trip alone would use up half of that.
		budget := max(peers.DefaultBudget, 4*network.Latency)
		h.Node = peers.New(peers.Options{Self: h.Peer, Scheduler: s.(*scheduler.Scheduler), Dial: h.Dial, Clock: clock, Budget: budget})
		var members []peers.Member
		for _, e := range b.endpoints[i] {
			members = append(members, peers.Member{Endpoint: e, Models: []string{replayModel}})
		}
		h.Node.UpdateFleet(members, nil)
		b.schedulers[i], hosts = h.Node, append(hosts, h)
	}
	elect := func(running []*peerstest.Host) {
		line := peers.Line{Leader: running[0].Peer}
		if len(running) > 1 {
			line.Deputy = running[1].Peer
		}
		for _, h := range running {
			h.Node.SetLines(map[string]peers.Line{replayModel: line})
		}
	}
	elect(hosts)
	if run.LoseLeaderAt > 0 && len(hosts) > 1 {
		clock.AfterFunc(run.LoseLeaderAt, func() {
			// It takes no more clients. Those that it has are served, so that every run has the same requests.
			hosts[0].Cut()
			b.first = 1
			clock.AfterFunc(electionTime, func() { elect(hosts[1:]) })
		})
	}
}
