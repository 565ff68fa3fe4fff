package peers

import (
	"bytes"
	"encoding/json"
	"slices"
	"time"

	"warmpath/daemon/peers/wire"
	"warmpath/scheduler"
)

const (
	// ByDeputy is the WithoutLeader of an Explanation whose Leader is the deputy, standing in.
	ByDeputy = "deputy"
	// explainWait is generous, since only an operator waits.
	explainWait = time.Second
)

// Explain is the Explain of the scheduler that would place the request now.
func (n *Node) Explain(req *scheduler.Request) scheduler.Explanation {
	if req.Unlimited || len(req.Candidates) == 0 {
		return n.opts.Scheduler.Explain(req)
	}
	r := newRequest(n, req, nil, nil)
	answers := make(chan []byte, 1)
	answer := func(text []byte) {
		select {
		case answers <- bytes.Clone(text):
		default:
		}
	}
	var (
		p    path
		line Line
	)
	n.do(func() {
		p, line = n.pathFor(r.findElection()), n.lines[r.findElection()]
		if p.link != nil {
			r.id, r.about.Candidates = n.newID(), usable(req)
			p.link.explains[r.id] = answer
			p.link.send(&wire.Explain{ID: r.id, Request: r.about})
		}
	})

	var x scheduler.Explanation
	if p.link != nil {
		stop := n.clock.AfterFunc(explainWait, func() { answer(nil) })
		text := <-answers
		inTime := stop()
		n.do(func() { delete(p.link.explains, r.id) })
		switch {
		case json.Unmarshal(text, &x) == nil:
			x.Index = slices.IndexFunc(req.Candidates, func(e *scheduler.Endpoint) bool { return e.ID() == x.Choice })
		case inTime:
			p = path{route: declined}
		default:
			p = path{route: slow}
		}
	}
	if p.link == nil {
		r.ask.Led = p.led
		x = n.opts.Scheduler.Explain(&r.ask)
	}
	x.Leader = line.Leader.Address
	switch {
	case p.toDeputy():
		x.Leader, x.WithoutLeader = line.Deputy.Address, ByDeputy
	case p.route > asLeader:
		x.WithoutLeader = routeNames[p.route]
	}
	return x
}

func (s *session) explain(m *wire.Explain) error {
	req, err := s.admit(m.ID, &m.Request)
	answer := &wire.Explained{ID: m.ID}
	if req != nil {
		x := s.node.opts.Scheduler.Explain(&req.Request)
		s.node.recycle(req)
		if text, err := json.Marshal(x); err == nil && len(text) <= wire.MaxDataBytes && (x.Index >= 0 || x.Waits) {
			answer.JSON = text
		}
	}
	s.out.send(answer)
	return err
}
