package daemontest

import (
	"slices"
	"testing"

	"warmpath/daemon/admin/api"
)

// Peers is the daemon's part in scheduling as one. It needs peers.listen.
func (d *Daemon) Peers() api.Peers {
	d.t.Helper()
	peers := d.Status().Peers
	if peers == nil {
		d.t.Fatal("the daemon has no peers.listen")
	}
	return *peers
}

// WaitLeader waits until the daemons agree on a leader and a deputy among them, and each is in touch with
// that leader. It is for a fleet with one election. The deputy is nil for one daemon alone.
func WaitLeader(t testing.TB, daemons ...*Daemon) (leader, deputy *Daemon) {
	t.Helper()
	Eventually(t, "the balancers to follow one leader", func() bool {
		leader, deputy = nil, nil
		var seen []api.Election
		for _, d := range daemons {
			peers := d.Peers()
			if len(peers.Elections) != 1 || peers.Elections[0].WithoutLeader != "" {
				return false
			}
			e := peers.Elections[0]
			if seen = append(seen, e); e.Leading {
				leader = d
			} else if e.Deputy == peers.Address {
				deputy = d
			}
		}
		differs := func(e api.Election) bool { return e.Leader != seen[0].Leader || e.Deputy != seen[0].Deputy }
		return leader != nil && (deputy != nil || len(daemons) == 1) && !slices.ContainsFunc(seen, differs)
	})
	return leader, deputy
}

// WaitNoCounts waits until no daemon counts a request, its own or a peer's, as open or waiting.
func WaitNoCounts(t testing.TB, daemons ...*Daemon) {
	t.Helper()
	for _, d := range daemons {
		for _, name := range []string{"endpoint_inflight", "endpoint_queued_prefill_tokens", "queue_requests", "peer_guest_requests", "peer_waiting_requests"} {
			Eventually(t, name+" to return to zero", func() bool { return d.Metric("warmpath_"+name) == 0 })
		}
	}
}
