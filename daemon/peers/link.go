package peers

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"warmpath/daemon/peers/wire"
)

// watchTicks is how often, within the budget, a link with waiting requests looks for silence. Both the ticks
// and the time must have passed, so a pause of this process is not taken for the leader's.
const watchTicks = 5

var (
	errNoAnswer = errors.New("it has not answered for 3 s")
	errHungUp   = errors.New("it closed the connection")
)

// A link is this balancer's way to one leader or deputy. It dials again whenever its connection ends.
type link struct {
	node *Node
	peer Peer
	// trouble is why the last connection ended, until another is ready.
	trouble error
	absent  int // ping periods since it was last ready
	linger  int // ping periods left, once the peer is neither leader nor deputy

	waiting  map[uint64]*request // by id
	explains map[uint64]func(json []byte)
	connection

	// The watch for silence, which runs while requests wait.
	watching bool
	ticks    int
	heard    moment
	asks     []askedAt // in order, from the oldest that may be unanswered
}

// connection is what a link forgets when it hangs up.
type connection struct {
	out *outbox // nil until the next dial
	// welcomed is set once places can be reported, and answered once the peer has taken in the first of
	// them. ready is set while it answers within the budget.
	welcomed, answered, ready bool

	pinging bool
	pingAt  time.Duration
	quiet   int // ping periods since the dial or the last Pong
	copying copying
}

// A moment is a time by both the clock and the watch's ticks.
type moment struct {
	at   time.Duration
	tick int
}

type askedAt struct {
	id uint64
	moment
}

func newLink(n *Node, p Peer) *link {
	l := &link{node: n, peer: p, waiting: map[uint64]*request{}, explains: map[uint64]func([]byte){}}
	l.dial()
	return l
}

func (l *link) dial() {
	n, out := l.node, &outbox{serial: &l.node.serial}
	l.out, out.conn = out, n.opts.Dial(l.peer.Address, linkReceiver{l, out})
	l.send(&wire.Hello{Version: wire.Version, From: n.opts.Self.ID, To: l.peer.ID, Address: n.opts.Self.Address, Budget: n.opts.Budget})
}

func (l *link) send(m wire.Message) {
	if l.out != nil {
		l.out.send(m)
	}
}

// hangUp ends the connection, and with it all that the peer holds for this balancer.
func (l *link) hangUp(cause error) {
	if l.out != nil {
		l.out.close(cause)
	}
	l.connection = connection{}
}

func (l *link) fail(cause error) {
	if l.trouble == nil && l.linger == 0 {
		l.node.opts.Logger.Warn("a peer can't be reached", "peer", l.peer.Address, "cause", cause)
	}
	l.trouble = cause
	welcomed := l.welcomed
	l.hangUp(cause)
	if welcomed {
		l.node.reconcile()
	}
}

// endLingering counts a ping period, and reports whether the link is over.
func (l *link) endLingering() bool {
	if l.linger == 0 {
		return false
	}
	if l.linger--; l.linger > 0 && l.out != nil {
		return false
	}
	l.hangUp(nil)
	return true
}

// tick comes each pingPeriod.
func (l *link) tick() {
	l.quiet++
	if !l.ready {
		l.absent++
	}
	if l.absent == standInTicks {
		l.node.reconcile()
	}
	switch {
	case l.out == nil:
		l.quiet = 0
		l.dial()
	case l.quiet >= expiryTicks:
		l.fail(errNoAnswer)
	case l.pinging && l.quiet > 2:
		l.suspect()
	case l.welcomed:
		l.ping()
	}
}

func (l *link) ping() {
	if !l.pinging {
		l.pinging, l.pingAt = true, l.node.clock.Now()
		l.send(&wire.Ping{})
	}
}

// suspect stops asking a peer that is frozen, cut off or slow, until it answers a ping in time.
func (l *link) suspect() {
	if l.ready {
		l.ready = false
		l.node.reconcile()
		l.ping()
	}
}

func (l *link) now() moment { return moment{l.node.clock.Now(), l.ticks} }

func (l *link) overdue(since moment) bool {
	return l.ticks-since.tick >= watchTicks && l.node.clock.Now()-since.at >= l.node.opts.Budget
}

func (l *link) ask(r *request, m *wire.Ask) {
	if len(l.waiting) == 0 {
		l.heard, l.asks = l.now(), l.asks[:0]
	}
	l.waiting[m.ID], l.asks = r, append(l.asks, askedAt{m.ID, l.now()})
	l.send(m)
	l.armWatch()
}

func (l *link) armWatch() {
	if n := l.node; !l.watching && len(l.waiting) > 0 {
		l.watching = true
		n.clock.AfterFunc(n.opts.Budget/watchTicks, func() { n.do(l.watch) })
	}
}

func (l *link) watch() {
	l.watching = false
	l.ticks++
	for len(l.asks) > 0 {
		if r := l.waiting[l.asks[0].id]; r != nil && !r.queued {
			break
		}
		l.asks = l.asks[1:]
	}
	if len(l.waiting) > 0 && (l.overdue(l.heard) || len(l.asks) > 0 && l.overdue(l.asks[0].moment)) {
		l.suspect()
	}
	l.armWatch()
}

func (l *link) handle(m wire.Message) error {
	switch m := m.(type) {
	case *wire.Welcome:
		if m.Version != wire.Version {
			return fmt.Errorf("it speaks version %d of the protocol, and this balancer version %d", m.Version, wire.Version)
		}
		l.welcomed = true
		l.node.reconcile()
		l.ping()
	case *wire.Pong:
		l.pong()
	case *wire.Queued:
		if r := l.waiting[m.ID]; r != nil {
			r.queued = true
		}
	case *wire.Grant:
		// A request that no longer waits has been withdrawn, which returns the place.
		if r := l.waiting[m.ID]; r != nil {
			return r.granted(m)
		}
	case *wire.Refuse:
		if r := l.waiting[m.ID]; r != nil {
			r.refused(m)
		}
	case *wire.Explained:
		if answer := l.explains[m.ID]; answer != nil {
			answer(m.JSON)
		}
	case *wire.Affinity:
		return l.copied(m)
	default:
		l.node.charges.handle(l, m)
	}
	return nil
}

func (l *link) pong() {
	if !l.pinging {
		return
	}
	l.pinging, l.quiet, l.answered = false, 0, true
	switch n := l.node; {
	case l.ready:
	case n.clock.Now()-l.pingAt > n.opts.Budget:
		l.ping()
	default:
		if l.trouble != nil {
			n.opts.Logger.Info("a peer answers again", "peer", l.peer.Address)
		}
		l.ready, l.trouble, l.absent = true, nil, 0
		n.reconcile()
	}
}

// A linkReceiver ignores its connection once the link has hung up.
type linkReceiver struct {
	link *link
	out  *outbox
}

func (r linkReceiver) Receive(frame []byte) {
	l := r.link
	l.node.do(func() {
		if l.out != r.out {
			return
		}
		l.heard = l.now()
		if err := wire.Decode(frame, l.handle); err != nil {
			l.fail(err)
		}
	})
}

func (r linkReceiver) Closed(cause error) {
	r.link.node.do(func() {
		if r.link.out == r.out {
			r.link.fail(cmp.Or(cause, errHungUp))
		}
	})
}
