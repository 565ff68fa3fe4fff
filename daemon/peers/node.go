// Package peers lets several balancers schedule as one. It has no sockets and reads no clock but the
// scheduler's: package transport carries its frames, and package election tells it who leads.
//
// A follower asks the leader for each request's place, and reports the first token and the end
// (request.go, link.go). The leader's own scheduler places these guests beside its own requests
// (session.go, guest.go). Whenever the leader doesn't answer within the budget, the follower uses its
// own scheduler, and tells the leader afterwards.
//
// Every place is also reported to the deputy, which is next in the election and has copied what the leader
// knew of the caches (copy.go). So it takes over with the load, the affinity and the engines' speeds,
// and it stands in for a leader that stays silent (route.go).
//
// One leader also keeps the tenants' limits (charges.go, keeper.go).
//
// Any node serves any follower, whatever it believes of the election, and a guest's place lasts no longer
// than the link that brought it. That is why two leaders at once can't leak a count.
package peers

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"warmpath/guards/quota"
	"warmpath/scheduler"
)

const (
	// DefaultBudget is how long a request waits for a silent leader.
	DefaultBudget = 50 * time.Millisecond

	// Each pingPeriod a follower renews its leases, or dials again. Silence is counted in these ticks, not
	// by the clock, so that a pause of this process is nobody's silence. expiryTicks of it end a link.
	pingPeriod  = 250 * time.Millisecond
	expiryTicks = 12
	// A link to a former leader lasts lingerTicks more. Balancers hear of an election at different times, and
	// that leader would give this one's places to those who have yet to.
	lingerTicks = 3
)

var errClosed = errors.New("this balancer has stopped")

// A Peer is one process. Its Address outlasts an upgrade, and its ID doesn't.
type Peer struct {
	ID      string `json:"id"`
	Address string `json:"address"`
}

// A Line is the head of one election. A missing Peer is the zero value.
type Line struct{ Leader, Deputy Peer }

// A Conn carries frames to a peer, in order. Its methods never block, and never call the Node.
type Conn interface {
	// Send must not keep the frame.
	Send(frame []byte)
	// Close tells the peer why, if cause isn't nil.
	Close(cause error)
}

// A Receiver takes what comes in on a Conn, one call at a time. It keeps no frame.
type Receiver interface {
	Receive(frame []byte)
	Closed(cause error)
}

// Options configure a Node.
type Options struct {
	Self      Peer
	Scheduler *scheduler.Scheduler
	// Ledger, which may be nil, has the tenants' accounts.
	Ledger *quota.Ledger
	// Dial begins to connect, and returns at once. A failure comes through Closed.
	Dial func(address string, r Receiver) Conn
	// Campaign, which may be nil, gets the names of the elections that the fleet needs, whenever they
	// change. It must not block.
	Campaign func(elections []string)
	// Budget is DefaultBudget if zero.
	Budget time.Duration
	// Clock must be the scheduler's.
	Clock  scheduler.Clock
	Logger *slog.Logger
}

// A Node is one balancer's part in a fleet, and stands in for its scheduler. It is safe for concurrent use.
type Node struct {
	serial
	opts Options

	fleet    fleet
	lines    map[string]Line
	links    []*link    // to the leaders and deputies
	sessions []*session // of the followers
	// requests are this balancer's own, waiting or placed, by their serial number.
	requests map[uint64]*request
	charges  charges
	lastID   uint64
	placed   [routes]uint64
	expired  uint64
	scratch  []*scratch

	retired, closed bool
	stopTimer       func() bool
}

// New returns a Node that places every request itself until SetLines names a leader. Close ends it.
func New(opts Options) *Node {
	opts.Budget = cmp.Or(opts.Budget, DefaultBudget)
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	opts.Clock = cmp.Or(opts.Clock, scheduler.SystemClock())
	opts.Ledger = cmp.Or(opts.Ledger, quota.NewLedger(opts.Clock.Now))
	n := &Node{serial: serial{clock: opts.Clock}, opts: opts, requests: map[uint64]*request{}}
	n.fleet.members = map[uint64]*member{}
	n.charges = charges{node: n, open: map[uint64]*charge{}}
	n.do(n.tick)
	return n
}

func (n *Node) tick() {
	if n.closed {
		return
	}
	n.links = slices.DeleteFunc(n.links, (*link).endLingering)
	for _, l := range n.links {
		l.tick()
	}
	for _, s := range slices.Clone(n.sessions) {
		s.tick()
	}
	n.tellBalances()
	n.stopTimer = n.clock.AfterFunc(pingPeriod, func() { n.do(n.tick) })
}

// Submit is the scheduler's Submit, for the fleet. done may call the Node.
func (n *Node) Submit(req *scheduler.Request, t *scheduler.Ticket, done func(error)) (leave func(cause error)) {
	if req.Unlimited || len(req.Candidates) == 0 {
		return n.opts.Scheduler.Submit(req, t, done)
	}
	r := newRequest(n, req, t, done)
	n.do(r.begin)
	return func(cause error) { n.do(func() { r.withdraw(cause) }) }
}

// Acquire is the scheduler's Acquire, for the fleet.
func (n *Node) Acquire(ctx context.Context, req *scheduler.Request, t *scheduler.Ticket) error {
	outcome := make(chan error, 1)
	leave := n.Submit(req, t, func(err error) { outcome <- err })
	if leave == nil {
		return <-outcome
	}
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		leave(ctx.Err())
		if <-outcome == nil {
			t.Cancel()
			if t.Trial {
				t.Trial = false
				t.Endpoint.Health().EndTrial()
			}
		}
		return ctx.Err()
	}
}

// Recall is the scheduler's Recall, also for the requests that wait at a leader.
func (n *Node) Recall(wanted func(*scheduler.Request) bool) {
	n.opts.Scheduler.Recall(wanted)
	n.do(func() {
		for _, l := range n.links {
			for _, r := range inOrder(l.waiting) {
				if wanted(&r.ask) {
					r.withdraw(scheduler.ErrRecalled)
				}
			}
		}
	})
}

// SetLines says who leads, by election. The Node keeps the map.
func (n *Node) SetLines(lines map[string]Line) {
	n.do(func() {
		for _, name := range n.fleet.elections {
			if now := lines[name].Leader; now != n.lines[name].Leader {
				n.opts.Logger.Info("the leader has changed", "model", name, "leader", now.Address, "this_balancer", now == n.opts.Self)
			}
		}
		n.lines = lines
		n.relink()
	})
}

// relink keeps a link to each leader and deputy. The others linger, and then end.
func (n *Node) relink() {
	var wanted []Peer
	for _, name := range n.fleet.elections {
		for _, p := range []Peer{n.lines[name].Leader, n.lines[name].Deputy} {
			if p != (Peer{}) && p != n.opts.Self && !n.closed {
				wanted = append(wanted, p)
			}
		}
	}
	for _, l := range n.links {
		if slices.Contains(wanted, l.peer) {
			l.linger = 0
		} else {
			l.linger = cmp.Or(l.linger, lingerTicks)
		}
	}
	for _, p := range wanted {
		if n.linkTo(p) == nil {
			n.links = append(n.links, newLink(n, p))
		}
	}
	n.forgetCopies()
	n.reconcile()
}

func (n *Node) linkTo(p Peer) *link {
	for _, l := range n.links {
		if l.peer == p {
			return l
		}
	}
	return nil
}

// reconcile follows a change in who leads, or in who answers. Places are reported before the waiting
// requests move, so that a new leader knows the load that it adds them to.
func (n *Node) reconcile() {
	requests := inOrder(n.requests)
	for _, r := range requests {
		if r.place != nil {
			r.place.report()
		}
	}
	for _, r := range requests {
		r.followLeader()
	}
	n.charges.followKeeper()
	for _, l := range n.links {
		l.copyNext()
	}
}

// inOrder lists requests from the oldest.
func inOrder(requests map[uint64]*request) []*request {
	return slices.SortedFunc(maps.Values(requests), func(a, b *request) int { return cmp.Compare(a.number, b.number) })
}

func (n *Node) newID() uint64 {
	n.lastID++
	return n.lastID
}

// Retire is for a balancer that is on its way out. Its own requests no longer wait for room in a cache,
// which could outlast it. It serves its followers until they turn to another leader.
func (n *Node) Retire() {
	n.do(func() {
		n.retired = true
		for _, r := range inOrder(n.requests) {
			r.move()
		}
		for _, s := range slices.Clone(n.sessions) {
			if s.follower.ID != "" && s.wanted != n.opts.Self.ID {
				s.end(errReplaced)
			}
		}
	})
}

// Close ends every link. Requests are then placed here.
func (n *Node) Close() {
	n.do(func() {
		n.closed = true
		n.stopTimer()
		for _, l := range n.links {
			l.hangUp(nil)
		}
		n.links = nil
		n.reconcile()
		for _, s := range slices.Clone(n.sessions) {
			s.end(errClosed)
		}
	})
}
