package peers_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"warmpath/daemon/peers"
	"warmpath/scheduler"
)

// longestWait is the budget, and the fifth of it by which it is checked.
const longestWait = peers.DefaultBudget * 6 / 5

var leaderFaults = []struct {
	name, reason string
	cause        func(*balancer)
}{
	{"dead", "unreachable", (*balancer).kill},
	{"frozen", "slow", func(b *balancer) { b.Freeze() }},
	{"cut off", "slow", func(b *balancer) { b.Cut() }},
	{"slow", "slow", func(b *balancer) { b.Lag = 4 * peers.DefaultBudget }},
}

func TestNoRequestWaitsLongForABrokenLeader(t *testing.T) {
	for _, fault := range leaderFaults {
		t.Run(fault.name, func(t *testing.T) {
			c, b := newCluster(t, setup{balancers: 3, engines: 4})
			fault.cause(b[0])
			first := b[2].submit(b[2].chat(0))
			c.pass(longestWait)
			later := b[2].submit(b[2].chat(1))
			if c.want(nil, first, later); first.took > longestWait || later.took != 0 {
				t.Errorf("the first request waited %v, and the next %v", first.took, later.took)
			}
			if s := b[2].Node.Status(); s.WithoutLeader[fault.reason] != 2 || s.Elections[0].WithoutLeader != fault.reason {
				t.Errorf("got %+v", s)
			}
			b[1].wantGuests(2)
			if b[0].dead {
				return
			}

			b[0].Lag = 0
			b[0].Mend()
			c.pass(time.Second)
			b[0].wantGuests(2)
			if b[2].serve(b[2].chat(2)); b[2].Node.Status().ByLeader != 1 {
				t.Errorf("the mended leader is not used: %+v", b[2].Node.Status())
			}
		})
	}
}

func TestWaitingRequestsKeepTheirAgeWithoutTheLeader(t *testing.T) {
	for _, fault := range leaderFaults {
		t.Run(fault.name, func(t *testing.T) {
			c, b := newCluster(t, setup{balancers: 3, engines: 1, limit: 1, Options: scheduler.Options{QueueTimeout: 10 * time.Second}})
			b[2].send(b[2].chat(0), nil)
			a := b[2].send(b[2].chat(1), errWaiting)
			c.pass(6 * time.Second)
			fault.cause(b[0])
			if fault.name != "slow" { // A slow leader's beats still come, so there the next ping tells.
				if c.pass(longestWait + peers.DefaultBudget/4); b[2].scheduler.Queued() != 1 {
					t.Error("the request still waits at the leader")
				}
			}
			c.pass(5 * time.Second)
			if c.want(scheduler.ErrQueueTimeout, a); (a.took - 10*time.Second).Abs() > settle {
				t.Errorf("a timeout of 10 s came after %v", a.took)
			}
		})
	}
}

func TestAFollowersOwnPauseIsNotTheLeadersSilence(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 2, engines: 1})
	a := b[1].submit(b[1].chat(0))
	b[1].Freeze()
	c.pass(time.Second)
	b[1].Mend()
	if c.want(nil, a); b[1].Node.Status().ByLeader != 1 {
		t.Errorf("got %+v", b[1].Node.Status())
	}
}

func TestALostFollowersLeasesExpire(t *testing.T) {
	for _, fault := range leaderFaults[:3] {
		t.Run(fault.name, func(t *testing.T) {
			c, b := newCluster(t, setup{balancers: 3, engines: 1, limit: 1})
			b[2].send(b[2].chat(0), nil)
			b[2].send(b[2].chat(1), errWaiting)
			next := b[1].send(b[1].chat(2), errWaiting)
			if fault.cause(b[2]); !b[2].dead {
				c.pass(2 * time.Second)
				c.want(errWaiting, next)
				c.pass(1250 * time.Millisecond)
			}
			c.want(nil, next)
			if s := b[0].Node.Status(); s.Guests != 1 || s.Followers != 1 || (s.Expired == 1) == b[2].dead {
				t.Errorf("got %+v", s)
			}
			if !b[2].dead {
				t.Log("it returns, and its requests count again")
				b[2].Mend()
				c.pass(time.Second)
				b[0].wantGuests(3)
			}
		})
	}
}

func TestANewLeaderHasTheLoadAndTheAffinity(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 4, engines: 4, limit: 1, Options: scheduler.Options{QueueTimeout: time.Hour}})
	b[0].seed(12)
	t.Log("the second leader was the deputy from the start, and the third has copied from the second")
	for lost := range 2 {
		var running []*attempt
		for i := range 4 {
			running = append(running, b[2+i%2].send(b[2+i%2].chat(fmt.Sprint(lost, "runs", i)), nil))
		}
		b[lost].kill()
		c.elect(b[lost+1:]...)
		c.pass(time.Second)
		extra := b[3].send(b[3].chat(fmt.Sprint(lost, "extra")), errWaiting)
		for _, a := range running {
			a.Release()
		}
		c.want(nil, extra)
		extra.Release()
		if lost == 1 {
			b[3].wantAffinity(12)
		}
	}
}

func TestALeaderThatWasNeverTheDeputyRebuildsTheLoad(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 4, engines: 2, limit: 1})
	prefilling, decoding := b[3].send(b[3].chat(0), nil), b[3].send(b[3].chat(1), nil)
	decoding.FirstToken()
	b[0].kill()
	b[1].kill()
	c.elect(b[2:]...)
	c.pass(settle)
	queued := func(a *attempt) int { return b[2].endpoints[a.Index].Stats().QueuedPrefillTokens }
	if queued(prefilling) != 2000 || queued(decoding) != 0 {
		t.Errorf("%d tokens are to be prefilled, and %d where the prefill is over", queued(prefilling), queued(decoding))
	}
	a := b[2].send(b[2].chat(1), errWaiting)
	decoding.Release()
	if c.want(nil, a); a.PredictedTokens < 1900 {
		t.Errorf("%d tokens of an open request's prompt are believed cached", a.PredictedTokens)
	}
}

func TestTheDeputyStandsInForALeaderThatKeepsItsPost(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 4, engines: 4, Options: scheduler.Options{PoolLimits: map[string]int{"": 1}}})
	b[0].seed(8)
	b[0].Cut()
	c.pass(2 * time.Second)
	for _, through := range b[1:] {
		if through.wantAffinity(8); !through.election().DeputyStandsIn || through.Node.Status().WithoutLeader["slow"] == 0 {
			t.Errorf("got %+v", through.Node.Status())
		}
	}
	if x := b[1].Node.Explain(b[1].chat(0)); x.Leader != b[1].Peer.Address || x.WithoutLeader != peers.ByDeputy {
		t.Errorf("the explanation names %q and %q", x.Leader, x.WithoutLeader)
	}
	running, next := b[2].send(b[2].chat(0), nil), b[3].send(b[3].chat(1), errWaiting)

	b[0].Mend()
	c.pass(time.Second)
	if c.want(errWaiting, next); b[3].election().WithoutLeader != "" || b[0].scheduler.Queued() != 1 || b[1].scheduler.Queued() != 0 {
		t.Errorf("the queue has not gone back to the leader: %+v", b[3].election())
	}
	running.Release()
	c.want(nil, next)
}

func TestAnUpgradeHandsOverWithoutAGap(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 3, engines: 1, limit: 2})
	own, other := b[0].send(b[0].chat(0), nil), b[1].send(b[1].chat(1), nil)
	first, second := b[2].send(b[2].chat(2), errWaiting), b[0].send(b[0].chat(3), errWaiting)
	successor := c.add(b[0].Peer.Address)
	b[0].Node.Retire()
	t.Log("the old leader is the last to hear, and must not give away the place that the next one holds")
	for _, each := range []*balancer{b[1], successor, b[2], b[0]} {
		each.Node.SetLines(map[string]peers.Line{model: {Leader: b[1].Peer, Deputy: b[2].Peer}})
		c.want(errWaiting, first, second)
	}
	c.pass(time.Second)
	if c.want(errWaiting, first, second); b[0].Node.Status().Followers != 0 {
		t.Errorf("the old process has %+v", b[0].Node.Status())
	}
	own.Release()
	c.want(nil, first)
	c.want(errWaiting, second)
	other.Release()
	c.want(nil, second)
}

func TestASuccessorThatLeadsKnowsItsPredecessorsPlaces(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 1, engines: 1})
	req := b[0].chat(0)
	req.Pool = "long"
	b[0].send(req, nil)
	successor := c.add(b[0].Peer.Address)
	b[0].Node.Retire()
	c.elect(successor, b[0])
	c.pass(settle)
	if endpoints, pools := successor.Node.Predecessors(); endpoints["engine-0"] != 1 || pools["long"] != 1 {
		t.Errorf("got %v and %v", endpoints, pools)
	}
}

// The balancers hear of different leaders, and are frozen, cut off, slowed and restarted, while requests
// come, end and leave. Each must get one answer, and the cluster's last check finds any leaked count.
func TestTwoLeadersAndRandomFaultsLoseNothing(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			c, b := newCluster(t, setup{balancers: 4, engines: 3, limit: 4, cacheTokens: 1 << 17, Options: scheduler.Options{PoolLimits: map[string]int{"": 10}}})
			b, random := slices.Clone(b), rand.New(rand.NewPCG(seed, 0))
			frozen := map[*balancer]bool{}
			for range 3000 {
				i := random.IntN(len(b))
				switch lot, one := random.IntN(200), b[i]; {
				case lot < 12:
					one.Lag, frozen[one] = 0, false
					one.Mend()
				case frozen[one]:
				case lot < 13:
					frozen[one] = true
					one.Freeze()
				case lot < 14:
					one.Cut()
				case lot < 15:
					one.Lag = time.Duration(random.IntN(100)) * time.Millisecond
				case lot < 16:
					one.kill()
					b[i] = c.add(one.Peer.Address)
				case lot < 24:
					order := random.Perm(len(b))
					one.Node.SetLines(map[string]peers.Line{model: {Leader: b[order[0]].Peer, Deputy: b[order[1]].Peer}})
				case lot < 70:
					one.submit(one.chat(random.IntN(20)))
				case len(c.attempts) > 0:
					if a := c.attempts[max(len(c.attempts)-1-random.IntN(20), 0)]; !frozen[a.through] && !a.through.dead {
						[]func(){a.giveUp, a.FirstToken, a.FirstToken, a.Release, a.Release, a.Fail, a.Abandon}[random.IntN(7)]()
					}
				}
				c.pass(time.Duration(random.IntN(40)) * time.Millisecond >> random.IntN(6))
			}
		})
	}
}

func TestAFewClientsThatLeftShedNothingOnceTheLeaderIsLost(t *testing.T) {
	for name, lost := range map[string]int{"at the deputy": 1, "at the follower": 2} {
		t.Run(name, func(t *testing.T) {
			c, b := newCluster(t, setup{balancers: 3, engines: 1})
			for i := range 400 {
				if i%20 != 19 {
					b[2].serve(b[2].chat(i))
					continue
				}
				a := b[2].send(b[2].chat(i), nil)
				c.pass(2 * time.Second)
				a.Abandon()
			}
			c.pass(settle)
			for _, each := range b[:lost] {
				each.kill()
			}
			c.elect(b[lost:]...)
			c.pass(settle)
			long := b[2].chat("long")
			long.PromptTokens = 1_000_000
			b[2].send(long, nil)
			b[2].send(b[2].chat("behind it"), nil)
		})
	}
}
