package peers_test

import (
	"errors"
	"fmt"
	"slices"
	"sort"
	"strings"
	"testing"
	"time"

	"warmpath/daemon/peers"
	"warmpath/daemon/peers/peerstest"
	"warmpath/guards/quota"
	"warmpath/scheduler"
	"warmpath/scheduler/prefix"
)

const (
	model   = "demo"
	latency = time.Millisecond
	// settle is enough for any exchange of messages, and less than a budget.
	settle = 20 * latency
)

// A clock moves only in pass.
type clock struct {
	now time.Duration
	due []*alarm // in order
}

type alarm struct {
	at   time.Duration
	ring func()
}

func (c *clock) Now() time.Duration { return c.now }

func (c *clock) AfterFunc(d time.Duration, f func()) func() bool {
	a := &alarm{c.now + max(d, 0), f}
	c.due = slices.Insert(c.due, sort.Search(len(c.due), func(i int) bool { return c.due[i].at > a.at }), a)
	return func() bool {
		before := len(c.due)
		c.due = slices.DeleteFunc(c.due, func(other *alarm) bool { return other == a })
		return len(c.due) < before
	}
}

func (c *clock) pass(d time.Duration) {
	end := c.now + d
	for len(c.due) > 0 && c.due[0].at <= end {
		a := c.due[0]
		c.now, c.due = a.at, c.due[1:]
		a.ring()
	}
	c.now = end
}

// A cluster is balancers over the same engines, in virtual time.
type cluster struct {
	*testing.T
	clock
	network  peerstest.Network
	setup    setup
	all      []*balancer
	attempts []*attempt
	turns    map[any]int // by conversation
}

type setup struct {
	balancers, engines int
	limit, cacheTokens int // of each engine
	scheduler.Options
}

type balancer struct {
	*peerstest.Host
	cluster   *cluster
	scheduler *scheduler.Scheduler
	ledger    *quota.Ledger
	endpoints []*scheduler.Endpoint
	dead      bool
}

// newCluster has its first balancer lead, and its second for the deputy. At the test's end every request
// is ended, and no count may be left.
func newCluster(t *testing.T, s setup) (*cluster, []*balancer) {
	c := &cluster{T: t, setup: s, turns: map[any]int{}}
	c.network = peerstest.Network{Clock: &c.clock, Latency: latency}
	for i := range s.balancers {
		c.add(fmt.Sprint("node-", i))
	}
	c.elect(c.all...)
	c.pass(time.Second)
	t.Cleanup(c.wantNoCounts)
	return c, c.all
}

func (c *cluster) add(address string) *balancer {
	b := &balancer{cluster: c, Host: c.network.Add(peers.Peer{ID: fmt.Sprint("process-", len(c.all)), Address: address})}
	opts := c.setup.Options
	opts.Clock = b.Host
	b.scheduler, b.ledger = scheduler.New(opts), quota.NewLedger(b.Now)
	b.Node = peers.New(peers.Options{Self: b.Peer, Scheduler: b.scheduler, Ledger: b.ledger, Dial: b.Dial, Clock: b.Host})
	var members []peers.Member
	for i := range c.setup.engines {
		e := scheduler.NewEndpoint(fmt.Sprint("engine-", i), scheduler.EndpointOptions{Clock: b.Host, Limit: c.setup.limit, CacheTokens: c.setup.cacheTokens})
		b.endpoints, members = append(b.endpoints, e), append(members, peers.Member{Endpoint: e, Models: []string{model}})
	}
	b.Node.UpdateFleet(members, nil)
	c.all = append(c.all, b)
	return b
}

// elect tells the balancers that they stand in this order. It tells no others.
func (c *cluster) elect(order ...*balancer) {
	line := peers.Line{Leader: order[0].Peer}
	if len(order) > 1 {
		line.Deputy = order[1].Peer
	}
	for _, b := range order {
		b.Node.SetLines(map[string]peers.Line{model: line})
	}
}

func (b *balancer) kill() {
	b.Kill()
	b.dead = true
}

func (c *cluster) wantNoCounts() {
	living := slices.DeleteFunc(slices.Clone(c.all), func(b *balancer) bool { return b.dead })
	for _, b := range living {
		b.Lag = 0
		b.Mend()
	}
	for _, a := range c.attempts {
		a.giveUp()
	}
	c.pass(settle)
	for _, a := range c.attempts {
		if a.Release(); a.answers != 1 && !a.through.dead {
			c.Errorf("a request through %s was answered %d times", a.through.Peer.Address, a.answers)
		}
	}
	c.pass(10 * time.Second)
	for _, b := range living {
		if s := b.Node.Status(); s.Guests != 0 || s.Waiting != 0 || b.scheduler.Queued() != 0 || len(b.scheduler.PoolDemand()) != 0 {
			c.Errorf("%s is left with %+v, %d queued and pools %v", b.Peer.Address, s, b.scheduler.Queued(), b.scheduler.PoolDemand())
		}
		for _, e := range b.endpoints {
			if s := e.Stats(); s.Inflight != 0 || s.QueuedPrefillTokens != 0 || e.Waiting() != 0 {
				c.Errorf("%s is left with %+v on %s", b.Peer.Address, s, e.ID())
			}
		}
	}
}

// chat is the next turn of a conversation, which begins with 2,000 tokens and shares nothing with another.
func (b *balancer) chat(name any) *scheduler.Request {
	text := new(prefix.Builder)
	_, _ = text.WriteString(strings.Repeat(fmt.Sprintf("%16v", name), 500))
	text.EndMessage()
	text.MarkAnchor()
	for range 2 * b.cluster.turns[name] {
		_, _ = text.WriteString("and so on")
		text.EndMessage()
	}
	b.cluster.turns[name]++
	return &scheduler.Request{Chain: text.Chain(), Streamed: true, Model: model, Candidates: b.endpoints}
}

var (
	errWaiting = errors.New("still waiting")
	errGone    = errors.New("the client has gone")
)

type attempt struct {
	scheduler.Ticket
	through *balancer
	err     error
	answers int
	took    time.Duration
	leave   func(error)
}

// submit lets no time pass.
func (b *balancer) submit(req *scheduler.Request) *attempt {
	c := b.cluster
	a, start := &attempt{through: b, err: errWaiting}, c.now
	c.attempts = append(c.attempts, a)
	a.leave = b.Node.Submit(req, &a.Ticket, func(err error) { a.err, a.answers, a.took = err, a.answers+1, c.now-start })
	return a
}

func (a *attempt) giveUp() {
	if a.leave != nil && !a.through.dead {
		a.leave(errGone)
	}
}

// send submits a request, and checks what has become of it a moment later.
func (b *balancer) send(req *scheduler.Request, want error) *attempt {
	b.cluster.Helper()
	a := b.submit(req)
	b.cluster.want(want, a)
	return a
}

// serve places a request, and has the engine answer it at once.
func (b *balancer) serve(req *scheduler.Request) *attempt {
	b.cluster.Helper()
	a := b.send(req, nil)
	a.FirstToken()
	a.Release()
	b.cluster.pass(settle)
	return a
}

func (c *cluster) want(want error, attempts ...*attempt) {
	c.Helper()
	c.pass(settle)
	for i, a := range attempts {
		if !errors.Is(a.err, want) {
			c.Fatalf("attempt %d: got %v, want %v", i, a.err, want)
		}
	}
}

// seed has conversation i cached on engine i mod their number, which no hash would tell.
func (b *balancer) seed(conversations int) {
	for i := range conversations {
		req := b.chat(i)
		req.Candidates = req.Candidates[i%len(b.endpoints):][:1]
		b.serve(req)
	}
}

func (b *balancer) wantAffinity(conversations int) {
	b.cluster.Helper()
	for i := range conversations {
		if a := b.serve(b.chat(i)); a.Index != i%len(b.endpoints) || a.Affinity != scheduler.AffinityText || a.PredictedTokens < 1900 {
			b.cluster.Errorf("conversation %d went to engine %d by %v, with %d tokens cached", i, a.Index, a.Affinity, a.PredictedTokens)
		}
	}
}

func (b *balancer) election() peers.Election { return b.Node.Status().Elections[0] }

func (b *balancer) wantGuests(want int) {
	b.cluster.Helper()
	if got := b.Node.Status().Guests; got != want {
		b.cluster.Errorf("%s has %d guests, want %d", b.Peer.Address, got, want)
	}
}
