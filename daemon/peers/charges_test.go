package peers_test

import (
	"testing"
	"time"

	"warmpath/daemon/peers"
	"warmpath/guards/quota"
)

// limited is a cluster of three with one tenant.
func limited(t *testing.T, limits quota.Limits) (*cluster, []*balancer) {
	c, nodes := newCluster(t, setup{balancers: 3, engines: 1})
	for _, b := range nodes {
		b.ledger.Configure(map[string]quota.Limits{"a": limits}, 0)
	}
	return c, nodes
}

// charge sends n requests at once, and returns the passes of those that were admitted within a time.
func (b *balancer) charge(n int, within time.Duration) (admitted []*quota.Pass) {
	b.cluster.Helper()
	answers := 0
	for range n {
		pass := new(quota.Pass)
		b.Node.Charge(b.ledger.Account("a"), quota.Demand{PromptTokens: 100}, pass, func(v quota.Verdict) {
			if answers++; v.Refused == quota.None {
				admitted = append(admitted, pass)
			}
		})
	}
	if b.cluster.pass(within); answers != n {
		b.cluster.Fatalf("%d of %d requests were answered within %v", answers, n, within)
	}
	return admitted
}

func (b *balancer) wantAdmitted(want int) []*quota.Pass {
	b.cluster.Helper()
	admitted := b.charge(20, settle)
	if len(admitted) != want {
		b.cluster.Fatalf("%s admitted %d, want %d", b.Peer.Address, len(admitted), want)
	}
	return admitted
}

func (c *cluster) end(tokens int, passes ...*quota.Pass) {
	for _, p := range passes {
		p.Settle(tokens)
	}
	c.pass(settle)
}

func TestAnyBalancerMayUseAllOfALimitAndNoMore(t *testing.T) {
	for _, limits := range []quota.Limits{{OpenRequests: 6}, {RequestsPerMinute: 6}, {TokensPerMinute: 600}} {
		for first := range 3 {
			_, nodes := limited(t, limits)
			nodes[first].wantAdmitted(6)
			for _, b := range nodes {
				b.wantAdmitted(0)
			}
		}
	}
}

func TestEndsFreePlacesAndSettleTokensEverywhere(t *testing.T) {
	c, nodes := limited(t, quota.Limits{OpenRequests: 4, TokensPerMinute: 1000})
	c.end(10, nodes[2].wantAdmitted(4)...)
	c.end(200, nodes[1].wantAdmitted(4)...)
	nodes[0].wantAdmitted(1)
	c.pass(time.Second)
	for _, b := range nodes {
		if used := b.ledger.Account("a").Check(quota.Demand{}).Used.Tokens; used < 900 || used > 940 {
			t.Errorf("%s knows of %v tokens, want 940 less a second's worth", b.Peer.Address, used)
		}
	}
}

func TestLimitsOutlastTheLeader(t *testing.T) {
	c, nodes := limited(t, quota.Limits{OpenRequests: 6, RequestsPerMinute: 9})
	open := nodes[2].charge(4, settle)
	nodes[0].charge(2, time.Second)
	nodes[0].kill()
	c.elect(nodes[1:]...)
	c.pass(time.Second)
	// The dead leader's own places are free again, but its requests stay charged.
	nodes[1].wantAdmitted(2)
	c.end(0, open...)
	nodes[2].wantAdmitted(1)
}

func TestWithoutALeaderEachTakesItsShare(t *testing.T) {
	for _, limits := range []quota.Limits{{OpenRequests: 6}, {RequestsPerMinute: 6}, {TokensPerMinute: 600}} {
		c, nodes := limited(t, limits)
		nodes[0].Freeze()
		for _, b := range nodes[1:] {
			if admitted := b.charge(20, peers.DefaultBudget+settle); len(admitted) != 2 || b.Node.Status().JudgedByShare != 20 {
				t.Fatalf("%s admitted %d under %+v, want 2", b.Peer.Address, len(admitted), limits)
			}
		}
		// The leader takes back what it was asked too late, and hears of what was admitted without it.
		nodes[0].Mend()
		c.pass(time.Second)
		nodes[1].wantAdmitted(2)
	}
}

func TestADeadFollowersPlacesComeBack(t *testing.T) {
	c, nodes := limited(t, quota.Limits{OpenRequests: 3})
	nodes[2].wantAdmitted(3)
	nodes[2].kill()
	c.pass(settle)
	nodes[1].wantAdmitted(3)
}

func TestATenantThatTheLeaderLacksGetsAShare(t *testing.T) {
	_, nodes := limited(t, quota.Limits{OpenRequests: 6})
	nodes[0].ledger.Configure(nil, 0)
	nodes[1].wantAdmitted(2)
}
