package peers

// Status is a Node as operators see it.
type Status struct {
	Self      Peer
	Elections []Election
	// Followers are connected to this balancer, as their leader or deputy. Guests are their requests that
	// hold a place or wait here, and Expired counts the followers that have gone silent.
	Followers, Guests int
	Expired           uint64
	// Waiting counts this balancer's requests that wait at a leader.
	Waiting int
	// This balancer's requests so far, by who placed them. WithoutLeader goes by the reason.
	ByLeader, AsLeader uint64
	WithoutLeader      map[string]uint64
	// JudgedByShare counts the requests that met this balancer's share of their tenant's limits, for lack of a leader.
	JudgedByShare uint64
}

// An Election is who schedules some models.
type Election struct {
	Name   string
	Models []string
	Line
	// WithoutLeader is why the leader doesn't place this balancer's requests, or empty. The balancer then
	// places them itself, unless DeputyStandsIn.
	WithoutLeader  string
	DeputyStandsIn bool
	// Trouble is why the leader can't be reached, or nil.
	Trouble error
}

// Status reads the node.
func (n *Node) Status() (s Status) {
	n.do(func() {
		s = Status{Self: n.opts.Self, Expired: n.expired, ByLeader: n.placed[byLeader], AsLeader: n.placed[asLeader], WithoutLeader: map[string]uint64{}}
		s.JudgedByShare = n.charges.shared
		for route := noLeader; route < routes; route++ {
			s.WithoutLeader[routeNames[route]] = n.placed[route]
		}
		for _, name := range n.fleet.elections {
			e := Election{Name: name, Models: n.fleet.models[name], Line: n.lines[name]}
			if p := n.pathFor(name); p.route > asLeader {
				e.WithoutLeader, e.DeputyStandsIn = routeNames[p.route], p.toDeputy()
			}
			if l := n.linkTo(e.Leader); l != nil {
				e.Trouble = l.trouble
			}
			s.Elections = append(s.Elections, e)
		}
		for _, l := range n.links {
			s.Waiting += len(l.waiting)
		}
		for _, session := range n.sessions {
			s.Followers++
			s.Guests += len(session.guests)
		}
	})
	return s
}

// Predecessors counts, by endpoint and by pool, the places of the other processes at this balancer's
// address. The scheduler counts them as guests, so an upgrade must not set them aside a second time.
func (n *Node) Predecessors() (endpoints, pools map[string]int) {
	endpoints, pools = map[string]int{}, map[string]int{}
	n.do(func() {
		for _, s := range n.sessions {
			if s.follower.Address != n.opts.Self.Address {
				continue
			}
			for _, g := range s.guests {
				if g.placed {
					endpoints[g.ticket.Endpoint.ID()]++
					pools[g.pool]++
				}
			}
		}
	})
	return endpoints, pools
}
