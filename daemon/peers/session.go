package peers

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"warmpath/daemon/peers/wire"
	"warmpath/guards/quota"
)

const (
	maxSessions = 1024
	// A follower whose requests wait hears from the leader beatsPerBudget times within its budget.
	beatsPerBudget = 4
	minBeatPeriod  = time.Millisecond
)

var (
	errExpired  = errors.New("this balancer was silent for 3 s, so its leases have expired")
	errReplaced = errors.New("another process now serves this address")
)

// A session is what this balancer keeps for one follower's connection. Its guests end with it.
type session struct {
	node     *Node
	out      *outbox
	follower Peer   // zero until its Hello
	wanted   string // the id of the process that it meant to reach
	beat     time.Duration

	guests  map[uint64]*guest // by id
	waiting int               // of those
	beating bool
	quiet   int    // ping periods since its last frame
	export  []byte // being fetched
	tab     tab
}

// Accept serves a follower. The caller has checked that it may be one.
func (n *Node) Accept(conn Conn) Receiver {
	s := &session{node: n, out: &outbox{serial: &n.serial, conn: conn}, guests: map[uint64]*guest{}}
	s.tab = tab{out: s.out, passes: map[uint64]*quota.Pass{}}
	n.do(func() {
		switch {
		case n.closed:
			s.out.close(errClosed)
		case len(n.sessions) >= maxSessions:
			s.out.close(fmt.Errorf("the leader has %d followers already", maxSessions))
		default:
			n.sessions = append(n.sessions, s)
		}
	})
	return s
}

func (s *session) Receive(frame []byte) {
	s.node.do(func() {
		if s.out.conn == nil {
			return
		}
		s.quiet = 0
		if err := wire.Decode(frame, s.handle); err != nil {
			s.end(err)
		}
	})
}

func (s *session) Closed(error) { s.node.do(func() { s.end(nil) }) }

func (s *session) handle(m wire.Message) error {
	if hello, ok := m.(*wire.Hello); ok {
		return s.greet(hello)
	}
	if s.follower.ID == "" {
		return errors.New("the first message must be a Hello")
	}
	switch m := m.(type) {
	case *wire.Ping:
		s.out.send(&wire.Pong{})
	case *wire.Ask:
		return s.ask(m)
	case *wire.Hold:
		return s.hold(m)
	case *wire.Withdraw:
		s.guests[m.ID].withdraw(m.ClientLeft)
	case *wire.FirstToken:
		s.guests[m.ID].firstToken(m.Late)
	case *wire.End:
		s.guests[m.ID].end(m)
	case *wire.Explain:
		return s.explain(m)
	case *wire.Fetch:
		s.fetch(m)
	case *wire.Charge:
		return s.tab.charge(s.node.opts.Ledger, m)
	case *wire.Settle:
		s.tab.settle(m)
	}
	return nil
}

// greet also serves a follower that meant to reach an earlier process at this address. While etcd is
// down, that is how a leader outlasts its own restart.
func (s *session) greet(m *wire.Hello) error {
	n := s.node
	switch {
	case m.Version != wire.Version:
		return fmt.Errorf("the leader speaks version %d of the protocol, and the follower version %d", wire.Version, m.Version)
	case m.From == "" || s.follower.ID != "":
		return errors.New("a Hello must come once, and name its sender")
	case m.From == n.opts.Self.ID:
		return errors.New("the address is this balancer's own; each needs a peers.advertise that leads to it alone")
	case n.retired && m.To != n.opts.Self.ID:
		return errReplaced
	}
	s.follower, s.wanted, s.beat = Peer{m.From, m.Address}, m.To, max(m.Budget/beatsPerBudget, minBeatPeriod)
	s.out.send(&wire.Welcome{Version: wire.Version})
	return nil
}

// tick comes each pingPeriod.
func (s *session) tick() {
	if s.quiet++; s.quiet < expiryTicks {
		return
	}
	s.node.expired++
	s.node.opts.Logger.Warn("a follower has gone silent, so its leases expire", "peer", s.follower.Address, "requests", len(s.guests))
	s.end(errExpired)
}

func (s *session) armBeat() {
	if s.beating || s.waiting == 0 {
		return
	}
	s.beating = true
	s.node.clock.AfterFunc(s.beat, func() {
		s.node.do(func() {
			if s.beating = false; s.waiting > 0 {
				s.out.send(&wire.Beat{})
				s.armBeat()
			}
		})
	})
}

// end takes the waiting guests out first, or they would be given the places of the others.
func (s *session) end(cause error) {
	s.out.close(cause)
	s.tab.close()
	s.node.sessions = slices.DeleteFunc(s.node.sessions, func(other *session) bool { return other == s })
	ids := slices.Sorted(maps.Keys(s.guests))
	for _, id := range ids {
		if g := s.guests[id]; !g.placed {
			g.withdraw(false)
		}
	}
	for _, id := range ids {
		s.guests[id].end(&wire.End{How: wire.Dropped})
	}
}
