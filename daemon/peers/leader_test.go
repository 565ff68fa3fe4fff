package peers_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"warmpath/daemon/peers"
	"warmpath/daemon/peers/wire"
	"warmpath/guards/admission"
	"warmpath/guards/health"
	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
)

func TestAConversationFindsItsEngineThroughAnyBalancer(t *testing.T) {
	_, b := newCluster(t, setup{balancers: 4, engines: 8})
	b[3].seed(16)
	for _, through := range b {
		through.wantAffinity(16)
	}
	if leader, follower := b[0].Node.Status(), b[2].Node.Status(); leader.AsLeader != 16 || follower.ByLeader != 16 || leader.Followers != 3 {
		t.Errorf("the leader has %+v, and a follower %+v", leader, follower)
	}
}

func TestLimitsHoldForTheFleet(t *testing.T) {
	for name, s := range map[string]setup{
		"endpoint": {balancers: 3, engines: 2, limit: 1},
		"pool":     {balancers: 3, engines: 2, Options: scheduler.Options{PoolLimits: map[string]int{"": 2}}},
	} {
		t.Run(name, func(t *testing.T) {
			s.QueueSize, s.QueueTimeout = 2, 20*time.Second
			c, b := newCluster(t, s)
			running := []*attempt{b[1].send(b[1].chat(0), nil), b[2].send(b[2].chat(1), nil)}
			first, second := b[2].send(b[2].chat(2), errWaiting), b[0].send(b[0].chat(3), errWaiting)
			if a := b[1].send(b[1].chat(4), scheduler.ErrQueueFull); scheduler.RetryAfter(a.err) < time.Second {
				t.Errorf("the refusal %v lost its Retry-After", a.err)
			}
			hasty := b[1].chat(5)
			hasty.NoWait = true
			b[1].send(hasty, scheduler.ErrNoRoom)

			c.pass(5 * time.Second)
			running[0].Release()
			c.want(nil, first)
			if c.want(errWaiting, second); first.Queued < 5*time.Second {
				t.Errorf("a wait of 5 s at the leader is reported as %v", first.Queued)
			}
			third := b[2].send(b[2].chat(6), errWaiting)
			c.pass(time.Minute)
			if c.want(scheduler.ErrQueueTimeout, second, third); third.Queued < 20*time.Second {
				t.Errorf("it timed out after %v", third.Queued)
			}
		})
	}
}

func TestPrioritiesAndTenantsShareOneQueue(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 3, engines: 1, limit: 1, Options: scheduler.Options{QueueTimeout: time.Hour}})
	running := b[0].send(b[0].chat("running"), nil)
	queue := func(through *balancer, tenant string, priority admission.Priority) *attempt {
		req := through.chat(len(c.attempts))
		req.Tenant, req.Priority = tenant, priority
		return through.send(req, errWaiting)
	}
	low := queue(b[0], "quiet", admission.Low)
	var flood []*attempt
	for range 4 {
		flood = append(flood, queue(b[1], "flood", admission.Normal))
	}
	quiet, high := queue(b[2], "quiet", admission.Normal), queue(b[2], "flood", admission.High)

	var order []*attempt
	for range 7 {
		running.Release()
		c.pass(settle)
		running = c.attempts[1+slices.IndexFunc(c.attempts[1:], func(a *attempt) bool { return a.err == nil && !slices.Contains(order, a) })]
		order = append(order, running)
	}
	if order[0] != high || slices.Index(order, quiet) > slices.Index(order, flood[1]) || order[6] != low {
		t.Errorf("high was served at %d, the quiet tenant at %d and low at %d", slices.Index(order, high), slices.Index(order, quiet), slices.Index(order, low))
	}
}

func TestTheLeaderHoldsBehindAFollowersPrefill(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 3, engines: 1})
	var lessons []*attempt // from which the leader learns the engine's speed
	for i := range 5 {
		lessons = append(lessons, b[1].submit(b[1].chat(i)))
	}
	for _, a := range lessons {
		c.pass(200 * time.Millisecond)
		a.FirstToken()
		a.Release()
	}
	long := b[1].chat("long")
	long.PromptTokens = 100_000
	running := b[1].send(long, nil)
	held := b[2].send(b[2].chat("held"), errWaiting)
	running.FirstToken()
	c.want(nil, held)
}

func TestAClientThatLeavesFreesItsPlaceInTheQueue(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 3, engines: 1, limit: 1})
	running := b[1].send(b[1].chat(0), nil)
	gone, crossed, next := b[2].send(b[2].chat(1), errWaiting), b[2].send(b[2].chat(2), errWaiting), b[1].send(b[1].chat(3), errWaiting)
	gone.giveUp()
	c.want(errGone, gone)

	t.Log("the next one leaves while its grant is on the way")
	running.Release()
	c.pass(latency * 3 / 2)
	crossed.giveUp()
	c.want(errGone, crossed)
	c.want(nil, next)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := b[2].Node.Acquire(ctx, b[2].chat(4), new(scheduler.Ticket)); !errors.Is(err, context.Canceled) {
		t.Errorf("Acquire gave %v", err)
	}
}

func TestARecallReachesRequestsThatWaitAtTheLeader(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 2, engines: 1, limit: 1})
	b[0].send(b[0].chat(0), nil)
	a := b[1].send(b[1].chat(1), errWaiting)
	c.pass(time.Second)
	b[1].Node.Recall(func(*scheduler.Request) bool { return true })
	if c.want(scheduler.ErrRecalled, a); a.Queued < time.Second || b[0].scheduler.Queued() != 0 {
		t.Errorf("it waited %v, and the leader has %d queued", a.Queued, b[0].scheduler.Queued())
	}
}

func TestAnExplanationCountsEveryBalancersOpenRequests(t *testing.T) {
	_, b := newCluster(t, setup{balancers: 3, engines: 1})
	for i, through := range b {
		through.send(through.chat(i), nil)
	}
	if x := b[0].Node.Explain(b[0].chat("next")); x.Candidates[0].Inflight != 3 {
		t.Errorf("got %+v", x.Candidates)
	}
}

func TestARequestThatMayNotWaitForCacheRoomSaysSoToTheLeader(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 2, engines: 1})
	var r recorder
	c.network.Tap = func(frame []byte) { r.Send(bytes.Clone(frame)) }
	for _, exempt := range []bool{false, true} {
		req := b[1].chat(exempt)
		req.NoCacheWait, r.got = exempt, nil
		b[1].serve(req)
		if !slices.ContainsFunc(r.got, func(m wire.Message) bool { ask, ok := m.(*wire.Ask); return ok && ask.NoCacheWait == exempt }) {
			t.Errorf("no Ask has NoCacheWait %t", exempt)
		}
	}
}

func TestAFailedAttemptLeavesNoCreditAtTheLeader(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 3, engines: 4})
	b[2].send(b[2].chat(0), nil).Fail()
	c.pass(settle)
	if a := b[1].serve(b[1].chat(0)); a.PredictedTokens != 0 {
		t.Errorf("%d tokens are believed cached", a.PredictedTokens)
	}
}

func TestEachBalancersHealthCounts(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 2, engines: 2, limit: 1})
	leader, follower := b[0], b[1]
	follower.seed(1)

	t.Log("the follower can't reach the warm engine")
	follower.endpoints[0].Health().SetDown(true)
	running := follower.send(follower.chat(0), nil)
	if running.Index != 1 {
		t.Errorf("it went to engine %d", running.Index)
	}

	t.Log("the follower drains an engine while a request waits for it")
	a := follower.send(follower.chat(1), errWaiting)
	follower.endpoints[1].Close()
	running.Release()
	c.want(scheduler.ErrNoEndpoint, a)
	follower.endpoints[1].Open()

	t.Log("the leader can reach none that the follower can")
	leader.endpoints[1].Health().SetDown(true)
	follower.send(follower.chat(2), nil)
	if s := follower.Node.Status(); s.WithoutLeader["declined"] != 1 {
		t.Errorf("got %+v", s)
	}
	leader.wantGuests(1)
}

func TestAnEjectedEngineGetsItsTrialWhoeverEjectedIt(t *testing.T) {
	for ejector, name := range []string{"leader", "follower"} {
		t.Run(name, func(t *testing.T) {
			_, b := newCluster(t, setup{balancers: 2, engines: 2})
			state := b[ejector].endpoints[1].Health()
			for state.Status() == health.Ready {
				state.Fault("refused", false)
			}
			state.Tick(time.Minute)
			req := b[1].chat(0)
			req.MayTrial = true
			a := b[1].serve(req)
			if a.Index != 1 || a.Trial != (ejector == 1) || ejector == 0 && state.Status() != health.Ready {
				t.Errorf("it went to engine %d with trial %t, which is %v", a.Index, a.Trial, state.Status())
			}
		})
	}
}

func TestNothingOfAPromptReachesAPeer(t *testing.T) {
	c, b := newCluster(t, setup{balancers: 3, engines: 2})
	var sent []byte
	c.network.Tap = func(frame []byte) { sent = append(sent, frame...) }
	req := b[2].chat("confidential")
	req.SessionKey, req.CacheSalt, req.TokenIDs = "confidential-session", "confidential-salt", slices.Repeat([]uint32{0x1ABCD}, 1024)
	for _, each := range b {
		index := each.endpoints[1].Tokens()
		index.Follow(true)
		if err := index.Store(prefix.Stored{BlockSize: 1024, Hashes: []uint64{1}, Tokens: req.TokenIDs}); err != nil {
			t.Fatal(err)
		}
	}
	b[2].serve(req)
	req.SessionKey, req.CacheSalt, req.Chain = "", "", b[2].chat("also confidential").Chain
	if a := b[2].serve(req); a.Index != 1 || a.Affinity != scheduler.AffinityTokens {
		t.Errorf("the token ids' hashes led to engine %d by %v", a.Index, a.Affinity)
	}
	for _, secret := range [][]byte{[]byte("confidential"), binary.LittleEndian.AppendUint32(nil, 0x1ABCD), bytes.Repeat(binary.AppendUvarint(nil, 0x1ABCD), 2)} {
		if len(sent) == 0 || bytes.Contains(sent, secret) {
			t.Errorf("%q is among the %d bytes sent", secret, len(sent))
		}
	}
}

func TestElectionsFollowWhatModelsShare(t *testing.T) {
	for _, c := range []struct {
		name    string
		engines []string // each one's models, and after a colon its pool
		want    string
	}{
		{"a model each", []string{"b", "a", "a"}, "a=a b=b"},
		{"a shared engine", []string{"a", "c,b", "c,d"}, "a=a b=b,c,d"},
		{"a limited pool", []string{"a:limited", "b:limited", "c:free", "d:free"}, "a=a,b c=c d=d"},
		{"an engine for any model", []string{"a", "*", "b"}, "a=*,a,b"},
		{"nothing known yet", []string{""}, ""},
	} {
		var campaigns []string
		n := peers.New(peers.Options{Clock: new(clock), Campaign: func(names []string) { campaigns = names }})
		n.SetPoolLimits(map[string]int{"limited": 1})
		for i, engine := range c.engines {
			models, pool, _ := strings.Cut(engine, ":")
			e := scheduler.NewEndpoint(strings.Repeat("e", i+1), scheduler.EndpointOptions{})
			n.UpdateFleet([]peers.Member{{Endpoint: e, Models: strings.FieldsFunc(models, func(r rune) bool { return r == ',' }), Pools: []string{pool}}}, nil)
		}
		var got, names []string
		for _, e := range n.Status().Elections {
			got, names = append(got, e.Name+"="+strings.Join(e.Models, ",")), append(names, e.Name)
		}
		if strings.Join(got, " ") != c.want || !slices.Equal(campaigns, names) {
			t.Errorf("%s: got %q with campaigns in %q, want %q", c.name, got, campaigns, c.want)
		}
	}
}
