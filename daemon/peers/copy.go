package peers

import (
	"errors"

	"warmpath/daemon/peers/wire"
)

const (
	// A copy goes in pieces, one at a time, so that no answer to a request waits behind much of it.
	pieceBytes = 64 << 10
	// maxCopyBytes holds the index of a cache of about 250 million tokens.
	maxCopyBytes = 256 << 20
)

// copying is a new deputy's progress in learning which prompts the engines have cached. From then on the
// followers' reports keep it up to date.
type copying struct {
	of   *member // nil between endpoints
	data []byte
}

// copyNext begins on an endpoint that the link's peer leads, and this balancer is the deputy for.
func (l *link) copyNext() {
	n := l.node
	if !l.ready || l.copying.of != nil {
		return
	}
	var next *member
	for hash, m := range n.fleet.members {
		if n.lines[m.election] == (Line{l.peer, n.opts.Self}) && m.copiedFrom != l.peer && (next == nil || hash < next.Endpoint.Hash()) {
			next = m
		}
	}
	if next != nil {
		l.copying.of = next
		l.send(&wire.Fetch{Endpoint: next.Endpoint.Hash()})
	}
}

func (l *link) copied(m *wire.Affinity) error {
	n, c := l.node, &l.copying
	if c.of == nil || len(c.data)+len(m.Data) > maxCopyBytes {
		return errors.New("it sent an index that is too large, or was not asked for")
	}
	c.data = append(c.data, m.Data...)
	if m.More {
		l.send(&wire.Fetch{Endpoint: c.of.Endpoint.Hash(), Offset: len(c.data)})
		return nil
	}
	if e := c.of.Endpoint; len(c.data) > 0 {
		// A follower's index has seen only a part of the traffic, so it keeps what the engine has long evicted.
		e.ForgetAffinity()
		if err := e.ImportAffinity(c.data); err != nil {
			n.opts.Logger.Warn("the leader's affinity was not copied", "peer", l.peer.Address, "cause", err)
		}
	}
	c.of.copiedFrom = l.peer
	*c = copying{}
	l.copyNext()
	return nil
}

// forgetCopies is for the endpoints that this balancer is no longer the deputy for.
func (n *Node) forgetCopies() {
	for _, m := range n.fleet.members {
		if n.lines[m.election].Deputy != n.opts.Self {
			m.copiedFrom = Peer{}
		}
	}
}

// fetch answers with nothing for an endpoint that this balancer doesn't know.
func (s *session) fetch(m *wire.Fetch) {
	if m.Offset == 0 {
		s.export = nil
		if known := s.node.fleet.members[m.Endpoint]; known != nil {
			s.export = known.Endpoint.ExportAffinity()
		}
	}
	rest := s.export[min(m.Offset, len(s.export)):]
	more := len(rest) > pieceBytes
	s.out.send(&wire.Affinity{Data: rest[:min(len(rest), pieceBytes)], More: more})
	if !more {
		s.export = nil
	}
}
