package peers

import (
	"errors"
	"math"

	"warmpath/daemon/peers/wire"
	"warmpath/scheduler"
)

// maxGuests bounds one follower's requests. It places further ones itself.
const maxGuests = 1 << 16

var (
	errClientLeft = errors.New("the client has gone")
	errReusedID   = errors.New("a request's id is in use")
)

// A guest is a follower's request in this balancer's scheduler. The methods that messages lead to do
// nothing on a nil guest, since a message may cross a Refuse.
type guest struct {
	session *session
	id      uint64
	pool    string
	ticket  scheduler.Ticket
	leave   func(error) // set if it had to queue
	// A guest is neither placed nor withdrawn while it waits.
	placed, withdrawn bool
}

// admit returns no request if this balancer can't take it.
func (s *session) admit(id uint64, d *wire.Request) (*scratch, error) {
	if s.guests[id] != nil {
		return nil, errReusedID
	}
	req, err := s.node.read(d)
	if err == nil && (len(req.Candidates) == 0 || len(s.guests) >= maxGuests) {
		s.node.recycle(req)
		return nil, nil
	}
	return req, err
}

func (s *session) ask(m *wire.Ask) error {
	n := s.node
	req, err := s.admit(m.ID, &m.Request)
	if req == nil {
		s.out.send(&wire.Refuse{ID: m.ID, Reason: wire.Declined})
		return err
	}
	g := &guest{session: s, id: m.ID, pool: m.Pool}
	s.guests[g.id] = g
	s.waiting++
	g.leave = n.opts.Scheduler.Submit(&req.Request, &g.ticket, func(err error) {
		n.post(func() {
			n.recycle(req)
			g.decided(err)
		})
	})
	if g.leave != nil {
		// This follows the callback, if the request has already left the queue.
		n.post(func() {
			if s.guests[g.id] == g && !g.placed {
				s.out.send(&wire.Queued{ID: g.id})
				s.armBeat()
			}
		})
	}
	return nil
}

func (g *guest) decided(err error) {
	s, t := g.session, &g.ticket
	g.leave = nil
	if g.withdrawn {
		if err == nil {
			g.release(scheduler.Unsent)
		}
		return
	}
	s.waiting--
	if err != nil {
		delete(s.guests, g.id)
		s.out.send(refusalOf(g.id, err))
		return
	}
	g.placed = true
	t.CountAsGuest()
	grant := &wire.Grant{
		ID: g.id, Endpoint: t.Endpoint.Hash(), Affinity: uint8(t.Affinity),
		PredictedTokens: t.PredictedTokens, BestTokens: t.BestTokens, CacheWait: t.CacheWait,
	}
	if t.Warmest != nil {
		grant.Warmest = t.Warmest.Hash()
	}
	s.out.send(grant)
}

func (s *session) hold(m *wire.Hold) error {
	req, err := s.admit(m.ID, &m.Request)
	if req == nil {
		return err
	}
	defer s.node.recycle(req)
	g := &guest{session: s, id: m.ID, pool: m.Pool, placed: true}
	adoption := scheduler.Adoption{PredictedTokens: m.PredictedTokens, Age: m.Age}
	if m.Prefilled {
		adoption.PredictedTokens = math.MaxInt // nothing is left to compute
	}
	if s.node.opts.Scheduler.Adopt(&req.Request, adoption, &g.ticket) {
		s.guests[g.id] = g
		if g.ticket.CountAsGuest(); m.Prefilled {
			g.ticket.EndPrefill()
		}
	}
	return nil
}

func (g *guest) withdraw(clientLeft bool) {
	if g == nil {
		return
	}
	delete(g.session.guests, g.id)
	if g.placed {
		g.release(scheduler.Unsent)
		return
	}
	g.withdrawn = true
	g.session.waiting--
	switch {
	case g.leave == nil: // its callback is on its way
	case clientLeft:
		g.leave(errClientLeft)
	default:
		g.leave(scheduler.ErrRecalled)
	}
}

func (g *guest) firstToken(late bool) {
	switch {
	case g == nil || !g.placed:
		return
	case late:
		g.ticket.EndPrefill()
	default:
		g.ticket.FirstToken()
	}
	g.endTrial(scheduler.Served)
}

func (g *guest) end(m *wire.End) {
	if g == nil || !g.placed {
		g.withdraw(false)
		return
	}
	delete(g.session.guests, g.id)
	g.ticket.Usage(m.PromptTokens, m.CachedTokens)
	g.ticket.Output(m.OutputTokens)
	how := scheduler.Dropped
	if int(m.How) < len(endings) {
		how = endings[m.How]
	}
	g.release(how)
}

func (g *guest) release(how scheduler.Ending) {
	g.endTrial(how)
	g.ticket.End(how)
}

// endTrial settles the trial of an endpoint that this balancer has ejected. Without guests' trials, a leader
// that has no clients of its own would keep it from the fleet for good.
func (g *guest) endTrial(how scheduler.Ending) {
	if !g.ticket.Trial {
		return
	}
	g.ticket.Trial = false
	state := g.ticket.Endpoint.Health()
	switch how {
	case scheduler.Served:
		state.Readmit()
		state.Succeeded()
	case scheduler.Failed:
		state.Fault("it failed a request of "+g.session.follower.Address, true)
	}
	state.EndTrial()
}
