package daemon

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/VictoriaMetrics/metrics"
	clientv3 "go.etcd.io/etcd/client/v3"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/daemon/fleet"
	"warmpath/daemon/peers"
	"warmpath/daemon/peers/election"
	"warmpath/daemon/peers/transport"
	"warmpath/l7/label"
	"warmpath/l7/router"
	"warmpath/scheduler"
)

// peersFiles is the name under which the peers' listener is lent, followed by its configured address.
const peersFiles = "peers "

const handOverWait = time.Second

// peering is the daemon's part in scheduling as one. It is nil without peers.listen, and its methods then do nothing.
type peering struct {
	node      *peers.Node
	transport *transport.Transport
	elections *election.Elections
	socket    *net.TCPListener
}

// openPeers returns what the router is to take for its scheduler.
func (d *Daemon) openPeers(c *config.Config) (router.Scheduler, error) {
	if c.Peers.Listen == "" {
		return d.scheduler, nil
	}
	socket, err := d.listenTCP(peersFiles, c.Peers.Listen)
	if err != nil {
		return nil, fmt.Errorf("listen for peers: %w", err)
	}
	host, _ := os.Hostname()
	self := peers.Peer{ID: fmt.Sprintf("%s-%d-%s", host, os.Getpid(), rand.Text()[:8]), Address: advertised(c.Peers, socket.Addr().(*net.TCPAddr), host)}

	p := &peering{socket: socket}
	p.transport = transport.New(func() transport.Credentials { return d.settings.Load().Peers.Credentials() })
	p.elections = election.New(election.Options{
		Client: func() (clientv3.Config, error) {
			return d.settings.Load().Discovery.Sources().Etcd.ClientConfig(d.logger)
		},
		Prefix: c.Discovery.Etcd.Prefix, Self: self, OnLines: func(lines map[string]peers.Line) { p.node.SetLines(lines) }, Logger: d.logger,
	})
	p.node = peers.New(peers.Options{
		Self: self, Scheduler: d.scheduler, Ledger: d.ledger, Dial: p.transport.Dial, Campaign: p.elections.Campaign, Budget: c.Peers.Budget, Logger: d.logger,
	})
	p.configure(c)
	d.peers = p
	d.metrics.RegisterMetricsWriter(p.writeMetrics)
	d.undo = append(d.undo, func() {
		p.node.Close()
		p.transport.Close()
		socket.Close()
	})
	return p.node, nil
}

// advertised is the listener's own address unless configured, with this machine's name if that is every address.
func advertised(c config.Peers, bound *net.TCPAddr, hostname string) string {
	host, _, _ := net.SplitHostPort(c.Listen)
	if bound.IP.IsUnspecified() {
		host = hostname
	}
	return cmp.Or(c.Advertise, net.JoinHostPort(host, strconv.Itoa(bound.Port)))
}

// joinPeers comes last in a start, so that a successor which may yet fail never leads.
func (d *Daemon) joinPeers(context.Context, *config.Config) error {
	if p := d.peers; p != nil {
		p.transport.Serve(p.socket, p.node.Accept)
		d.background.Go(func() { p.elections.Run(d.life) })
	}
	return nil
}

// quotas is nil for a balancer that keeps the tenants' limits alone.
func (p *peering) quotas() router.Quotas {
	if p == nil {
		return nil
	}
	return p.node
}

func (p *peering) configure(c *config.Config) {
	if p != nil {
		p.node.SetPoolLimits(c.SchedulerOptions().PoolLimits)
	}
}

// updateFleet comes before the router's update, so that no request names an endpoint which the node lacks.
func (p *peering) updateFleet(changed []router.Member, removed []*router.Target) {
	if p == nil {
		return
	}
	var members []peers.Member
	for _, m := range changed {
		// A request whose candidates share no pool counts against the default one.
		member := peers.Member{Endpoint: m.Target.Endpoint, Pools: append(slices.Clone(m.Pools), router.DefaultPool)}
		for _, model := range m.Models {
			member.Models = append(member.Models, cmp.Or(model.Parent, model.ID))
		}
		if m.Healthy && len(m.Models) == 0 {
			member.Models = []string{peers.AnyModel}
		}
		slices.Sort(member.Models)
		member.Models = slices.Compact(member.Models)
		members = append(members, member)
	}
	var gone []*scheduler.Endpoint
	for _, t := range removed {
		gone = append(gone, t.Endpoint)
	}
	p.node.UpdateFleet(members, gone)
}

// lend adds the listener to the files for a successor. The caller closes them.
func (p *peering) lend(files map[string][]*os.File, c *config.Config) error {
	if p == nil {
		return nil
	}
	file, err := p.socket.File()
	if err == nil {
		files[peersFiles+c.Peers.Listen] = []*os.File{file}
	}
	return err
}

// retire hands the lead to the deputy, and leaves new followers to any successor.
func (p *peering) retire() {
	p.socket.Close()
	p.elections.Resign()
	p.node.Retire()
}

// awaitHandOver gives the followers a moment to turn to the deputy, so that they are never without a leader.
func (p *peering) awaitHandOver() {
	for deadline := time.Now().Add(handOverWait); p != nil && p.node.Status().Followers > 0 && time.Now().Before(deadline); {
		time.Sleep(handOverWait / 100)
	}
}

// lessGuests takes off an upgrade's places those that the scheduler already counts as a follower's.
func (p *peering) lessGuests(places map[string]int) map[string]int {
	if p == nil || len(places) == 0 {
		return places
	}
	places = maps.Clone(places)
	endpoints, pools := p.node.Predecessors()
	for kind, guests := range map[string]map[string]int{endpointLimit: endpoints, poolLimit: pools} {
		for name, n := range guests {
			places[kind+name] = max(places[kind+name]-n, 0)
		}
	}
	return places
}

func (p *peering) status() *api.Peers {
	if p == nil {
		return nil
	}
	s := p.node.Status()
	status := &api.Peers{
		Address: s.Self.Address, Elections: []api.Election{}, Followers: s.Followers, Guests: s.Guests, Waiting: s.Waiting,
		PlacedByLeader: s.ByLeader, PlacedAsLeader: s.AsLeader,
	}
	for _, n := range s.WithoutLeader {
		status.PlacedWithoutLeader += n
	}
	if err := p.elections.Err(); err != nil {
		status.Error = err.Error()
	}
	for _, e := range s.Elections {
		shown := api.Election{
			Model: e.Name, Models: e.Models, Leader: e.Leader.Address, Deputy: e.Deputy.Address, Leading: e.Leader == s.Self,
			WithoutLeader: e.WithoutLeader, DeputyStandsIn: e.DeputyStandsIn,
		}
		if e.Trouble != nil {
			shown.Error = e.Trouble.Error()
		}
		status.Elections = append(status.Elections, shown)
	}
	return status
}

func (p *peering) writeMetrics(w io.Writer) {
	s := p.node.Status()
	metrics.WriteCounterUint64(w, `warmpath_peer_placements_total{by="leader"}`, s.ByLeader)
	metrics.WriteCounterUint64(w, `warmpath_peer_placements_total{by="self"}`, s.AsLeader)
	for _, reason := range slices.Sorted(maps.Keys(s.WithoutLeader)) {
		metrics.WriteCounterUint64(w, `warmpath_placements_without_leader_total{reason="`+reason+`"}`, s.WithoutLeader[reason])
	}
	for _, e := range s.Elections {
		if e.Leader.ID != "" {
			name := "warmpath_peer_leader{" + label.Pair("model", e.Name) + "," + label.Pair("leader", e.Leader.Address) + "}"
			metrics.WriteGaugeFloat64(w, name, fleet.Flag(e.WithoutLeader == ""))
		}
	}
	for _, e := range s.Elections {
		metrics.WriteGaugeFloat64(w, "warmpath_peer_leading{"+label.Pair("model", e.Name)+"}", fleet.Flag(e.Leader == s.Self))
	}
	metrics.WriteCounterUint64(w, "warmpath_peer_limits_by_share_total", s.JudgedByShare)
	metrics.WriteGaugeUint64(w, "warmpath_peer_followers", uint64(s.Followers))
	metrics.WriteCounterUint64(w, "warmpath_peer_followers_expired_total", s.Expired)
	metrics.WriteGaugeUint64(w, "warmpath_peer_guest_requests", uint64(s.Guests))
	metrics.WriteGaugeUint64(w, "warmpath_peer_waiting_requests", uint64(s.Waiting))
	metrics.WriteGaugeFloat64(w, "warmpath_peer_elections_failing", fleet.Flag(p.elections.Err() != nil))
}
