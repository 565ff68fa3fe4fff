package peers

import (
	"maps"
	"slices"

	"warmpath/scheduler"
)

const (
	// AnyModel names the election of engines that list no model.
	AnyModel = "*"
	// maxElections bounds those that a balancer takes part in. It places the other models' requests itself.
	maxElections = 256
)

// A Member is one endpoint of the fleet.
type Member struct {
	Endpoint *scheduler.Endpoint
	// Models are the base models that it lists, or AnyModel alone if it takes any. It is empty while unknown.
	Models []string
	// Pools are those whose limits its requests may count against.
	Pools []string
}

type member struct {
	Member
	election string
	// copiedFrom is the leader whose affinity this balancer has copied as its deputy.
	copiedFrom Peer
	// lastRead keeps a request from naming it twice.
	lastRead uint64
}

// A fleet knows which election decides each endpoint's leader.
//
// Each model has its own. But one limit can't be kept by two schedulers, so models that share an engine or
// a limited pool go together, under the first of their names.
type fleet struct {
	members   map[uint64]*member  // by Endpoint.Hash
	limited   map[string]int      // pools
	elections []string            // in order
	models    map[string][]string // by election
	reads     uint64              // of guests' requests
}

// UpdateFleet takes the endpoints that are new or differ, and those that leave.
func (n *Node) UpdateFleet(changed []Member, removed []*scheduler.Endpoint) {
	n.do(func() {
		if n.fleet.update(changed, removed) {
			n.regroup()
		}
	})
}

// SetPoolLimits takes the scheduler's Options.PoolLimits.
func (n *Node) SetPoolLimits(limits map[string]int) {
	n.do(func() {
		n.fleet.limited = limits
		n.regroup()
	})
}

func (n *Node) regroup() {
	before := n.fleet.elections
	if n.fleet.group(); n.opts.Campaign != nil && !slices.Equal(before, n.fleet.elections) {
		n.opts.Campaign(n.fleet.elections)
	}
	n.relink()
}

// update reports whether the groups may have changed.
func (f *fleet) update(changed []Member, removed []*scheduler.Endpoint) (regroup bool) {
	for _, e := range removed {
		if m := f.members[e.Hash()]; m != nil && m.Endpoint == e {
			delete(f.members, e.Hash())
			regroup = true
		}
	}
	for _, given := range changed {
		m := f.members[given.Endpoint.Hash()]
		if m == nil || m.Endpoint != given.Endpoint {
			m, regroup = new(member), true
			f.members[given.Endpoint.Hash()] = m
		}
		regroup = regroup || !slices.Equal(m.Models, given.Models) || !slices.Equal(m.Pools, given.Pools)
		m.Member = given
	}
	return regroup
}

func (f *fleet) group() {
	groups, inPool := unions{}, map[string]string{}
	for _, m := range f.members {
		for _, model := range m.Models {
			groups.join(model, m.Models[0])
		}
		for _, pool := range m.Pools {
			if f.limited[pool] == 0 || len(m.Models) == 0 {
				continue
			}
			if other, seen := inPool[pool]; seen {
				groups.join(other, m.Models[0])
			}
			inPool[pool] = m.Models[0]
		}
	}
	models := slices.Sorted(maps.Keys(groups))
	if slices.Contains(models, AnyModel) {
		for _, model := range models {
			groups.join(model, AnyModel)
		}
	}
	f.models = map[string][]string{}
	for _, model := range models {
		f.models[groups.first(model)] = append(f.models[groups.first(model)], model)
	}
	f.elections = slices.Sorted(maps.Keys(f.models))
	f.elections = f.elections[:min(len(f.elections), maxElections)]
	for _, m := range f.members {
		if m.election = ""; len(m.Models) > 0 {
			m.election = groups.first(m.Models[0])
		}
	}
}

// unions is a disjoint-set forest, whose roots are the first names of their sets.
type unions map[string]string

func (u unions) first(name string) string {
	parent, known := u[name]
	if known && parent != name {
		parent = u.first(parent)
	} else {
		parent = name
	}
	u[name] = parent
	return parent
}

// join puts AnyModel last, so that an engine which lists nothing for a moment renames no election.
func (u unions) join(a, b string) {
	a, b = u.first(a), u.first(b)
	if a == AnyModel || b != AnyModel && b < a {
		a, b = b, a
	}
	u[b] = a
}
