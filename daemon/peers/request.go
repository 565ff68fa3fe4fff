package peers

import (
	"errors"
	"slices"
	"time"

	"warmpath/daemon/peers/wire"
	"warmpath/guards/health"
	"warmpath/scheduler"
)

// A request is one of this balancer's own, from its arrival to the end of its place. Until it has one it
// waits either at the leader or in the scheduler here, and it keeps its age when it moves between them.
type request struct {
	node     *Node
	number   uint64
	arrived  time.Duration
	anchor   uint64 // the endpoint whose election it follows
	election string
	about    wire.Request

	// Until it is placed or refused. ask points into the caller's memory.
	ask    scheduler.Request
	ticket *scheduler.Ticket
	done   func(error)

	route route
	// id names it on links. It changes each time that it moves, so a late answer matches nothing.
	id uint64

	// While it waits at the leader.
	at     *link
	queued bool                // the leader has said so
	trial  *scheduler.Endpoint // whose trial it has claimed

	// While it waits here.
	leave  func(error)
	moving bool

	place *place
}

func newRequest(n *Node, req *scheduler.Request, t *scheduler.Ticket, done func(error)) *request {
	return &request{
		node: n, arrived: n.clock.Now() - req.Waited, anchor: req.Candidates[0].Hash(), about: describe(req),
		ask: *req, ticket: t, done: done,
	}
}

func (r *request) begin() {
	r.number = r.node.newID()
	r.node.requests[r.number] = r
	r.dispatch()
}

// findElection keeps the last answer once the anchor has left the fleet.
func (r *request) findElection() string {
	if m := r.node.fleet.members[r.anchor]; m != nil {
		r.election = m.election
	}
	return r.election
}

func (r *request) age() time.Duration { return r.node.clock.Now() - r.arrived }

func (r *request) noCacheWait() bool { return r.about.NoCacheWait || r.node.retired }

// dispatch gives the request to the leader if that answers, and otherwise to the scheduler here.
func (r *request) dispatch() {
	p := r.node.pathFor(r.findElection())
	if p.link == nil {
		r.waitHere(p)
		return
	}
	m := &wire.Ask{ID: r.node.newID(), Request: r.about}
	m.Waited, m.NoCacheWait = r.age(), r.noCacheWait()
	if r.claimTrial() {
		m.Candidates, m.NoCacheWait, m.ReadyOnly = appendEndpoint(nil, r.trial), true, false
	} else if m.Candidates = usable(&r.ask); len(m.Candidates) == 0 {
		r.finish(scheduler.ErrNoEndpoint)
		return
	}
	r.route, r.id, r.at, r.queued, r.ask.Led = p.route, m.ID, p.link, false, false
	p.link.ask(r, m)
}

// claimTrial takes the trial of a candidate that this balancer has ejected. The leader knows nothing of that.
func (r *request) claimTrial() bool {
	if !r.ask.MayTrial {
		return false
	}
	for _, e := range r.ask.Candidates {
		if e.Health().Status() == health.TrialDue && e.Health().ClaimTrial() {
			r.trial = e
			return true
		}
	}
	return false
}

func (r *request) waitHere(p path) {
	n := r.node
	r.route, r.id = p.route, n.newID()
	r.ask.Waited, r.ask.Led, r.ask.NoCacheWait = r.age(), p.led, r.noCacheWait()
	r.leave = n.opts.Scheduler.Submit(&r.ask, r.ticket, func(err error) { n.post(func() { r.decidedHere(err) }) })
}

func (r *request) decidedHere(err error) {
	moving := r.moving
	r.leave, r.moving = nil, false
	switch {
	case err == nil:
		r.settle(nil)
	case moving && errors.Is(err, scheduler.ErrRecalled):
		r.dispatch()
	default:
		r.finish(err)
	}
}

// granted takes the place that the leader has given, unless its endpoint has closed meanwhile.
func (r *request) granted(m *wire.Grant) error {
	find := func(hash uint64) int {
		return slices.IndexFunc(r.ask.Candidates, func(e *scheduler.Endpoint) bool { return e.Hash() == hash })
	}
	index := find(m.Endpoint)
	if index < 0 {
		return errors.New("the leader chose an endpoint that was no candidate")
	}
	r.ask.Waited = r.age()
	adoption := scheduler.Adoption{
		Index: index, Affinity: scheduler.Affinity(m.Affinity), PredictedTokens: m.PredictedTokens, BestTokens: m.BestTokens, CacheWait: m.CacheWait,
	}
	if i := find(m.Warmest); i >= 0 {
		adoption.Warmest = r.ask.Candidates[i]
	}
	if !r.mayUse(r.ask.Candidates[index]) || !r.node.opts.Scheduler.Adopt(&r.ask, adoption, r.ticket) {
		r.move()
		return nil
	}
	l := r.at
	r.ticket.Trial, r.trial = r.trial != nil, nil
	r.leaveLink()
	r.settle(l)
	return nil
}

func (r *request) mayUse(e *scheduler.Endpoint) bool {
	status := e.Health().Status()
	ready := func(e *scheduler.Endpoint) bool { return e.Health().Status() == health.Ready }
	return status == health.Ready || e == r.trial && status < health.Down ||
		status.LastResort() && !r.ask.ReadyOnly && !slices.ContainsFunc(r.ask.Candidates, ready)
}

func (r *request) refused(m *wire.Refuse) {
	wasTrial := r.trial != nil
	r.leaveLink()
	switch err := errorOf(m); {
	case wasTrial:
		r.ask.MayTrial = false
		r.dispatch()
	case err == nil:
		r.waitHere(path{route: declined})
	default:
		r.finish(err)
	}
}

func (r *request) leaveLink() {
	delete(r.at.waiting, r.id)
	if r.trial != nil {
		r.trial.Health().EndTrial()
	}
	r.at, r.trial = nil, nil
}

// followLeader moves a waiting request if it is not where a new one would go.
func (r *request) followLeader() {
	if r.done == nil || r.route == declined {
		return
	}
	if p := r.node.pathFor(r.findElection()); p.link == r.at && p.led == r.ask.Led {
		r.route = p.route
	} else {
		r.move()
	}
}

// move has a waiting request begin again, with its age.
func (r *request) move() {
	switch {
	case r.at != nil:
		r.at.send(&wire.Withdraw{ID: r.id})
		r.leaveLink()
		r.dispatch()
	case r.leave != nil:
		r.moving = true
		r.leave(scheduler.ErrRecalled)
	}
}

// withdraw ends a wait with an error, unless the request has just been placed.
func (r *request) withdraw(cause error) {
	switch {
	case r.at != nil:
		r.at.send(&wire.Withdraw{ID: r.id, ClientLeft: !errors.Is(cause, scheduler.ErrRecalled)})
		r.leaveLink()
		r.finish(cause)
	case r.leave != nil:
		r.moving = false
		r.leave(cause)
	}
}

// settle begins to follow the place in the ticket. The leader that gave it, which may be nil, knows of it.
func (r *request) settle(leader *link) {
	r.node.placed[r.route]++
	r.place = newPlace(r, leader)
	r.ticket.Observe(r.place)
	r.place.report()
	r.finish(nil)
}

// finish tells the caller, whose memory must not be touched again.
func (r *request) finish(err error) {
	n, done := r.node, r.done
	if err != nil {
		*r.ticket = scheduler.Ticket{Queued: r.age()}
		delete(n.requests, r.number)
	}
	r.ask, r.ticket, r.done = scheduler.Request{}, nil, nil
	n.after = append(n.after, func() { done(err) })
}
