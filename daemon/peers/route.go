package peers

// standInTicks is how many ping periods a leader may fail to answer before its deputy is asked instead.
// etcd would replace a dead leader, but not one that only its peers can't reach, nor any while it is down itself.
const standInTicks = 4

// A route says that the leader places a request, or else why it doesn't.
type route int

const (
	byLeader route = iota
	asLeader
	noLeader
	unreachable
	slow
	declined
	routes
)

var routeNames = [routes]string{"leader", "self", "no_leader", "unreachable", "slow", "declined"}

// A path leads to the scheduler that places a request.
type path struct {
	route route
	link  *link // nil for the scheduler here
	led   bool  // the scheduler here places the whole fleet's requests
}

// toDeputy reports whether the deputy stands in for the leader.
func (p path) toDeputy() bool { return p.route > asLeader && (p.link != nil || p.led) }

func (n *Node) pathFor(election string) path {
	line := n.lines[election]
	leader := n.linkTo(line.Leader)
	switch {
	case line.Leader == n.opts.Self:
		return path{route: asLeader, led: true}
	case leader == nil:
		return path{route: noLeader}
	case leader.ready:
		return path{route: byLeader, link: leader}
	}
	p := path{route: unreachable}
	if leader.answered {
		p.route = slow
	}
	if leader.absent >= standInTicks {
		p.led = line.Deputy == n.opts.Self
		if deputy := n.linkTo(line.Deputy); deputy != nil && deputy.ready {
			p.link = deputy
		}
	}
	return p
}
