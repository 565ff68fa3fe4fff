package router

import (
	"cmp"
	"slices"

	"warmpath/scheduler"
)

// Update is a change to the settings and the fleet, which takes effect as a whole.
type Update struct {
	// Settings is nil if they stay.
	Settings *Settings
	// Changed holds the members that are new or differ, and Removed the targets that leave.
	Changed []Member
	Removed []*Target
}

// Update makes a change the basis of every request that begins from now on, and of those that wait
// and can gain by it. Calls must not overlap.
//
// An endpoint closes only after its replacements are published, and the caller must retire targets in
// the same order. A request that finds all its candidates gone is then sure to find a newer view.
func (r *Router) Update(u Update) {
	before := r.view.Load()
	policy, members := before.policy, slices.Clone(before.members)
	find := func(t *Target) (int, bool) {
		return slices.BinarySearchFunc(members, t.ID(), func(m *member, id string) int { return cmp.Compare(m.Target.ID(), id) })
	}
	for _, t := range u.Removed {
		if i, found := find(t); found && members[i].Target == t {
			members = slices.Delete(members, i, i+1)
		}
	}
	if u.Settings != nil {
		policy = newPolicy(*u.Settings, r.opts.Ledger)
		for _, m := range members {
			m.Target.Health().Configure(policy.health())
		}
	}

	// gained holds the models that may have one more endpoint, and "" if that endpoint takes any.
	gained := map[string]bool{}
	for _, given := range u.Changed {
		i, found := find(given.Target)
		if !found {
			members = slices.Insert(members, i, nil)
		}
		old := members[i]
		m := newMember(given, old)
		members[i] = m
		isNew := old == nil || old.Target != m.Target
		if isNew {
			m.Target.Health().Configure(policy.health())
		}
		if isNew || m.open() {
			m.publishHealth()
		}
		if m.open() && (isNew || !old.open() || !m.servesAs(old)) {
			gained[m.base] = true
			for _, listed := range m.Models {
				gained[cmp.Or(listed.Parent, listed.ID)] = true
			}
		}
	}
	r.view.Store(newView(policy, members))
	for i := range u.Changed {
		u.Changed[i].publishHealth()
	}
	close(before.superseded)
	if len(gained) > 0 {
		r.opts.Scheduler.Recall(func(w *scheduler.Request) bool { return gained[""] || w.Model == "" || gained[w.Model] })
	}
}

func (m *Member) open() bool { return m.Healthy && !m.Drained }

// publishHealth closes before it opens, so that the endpoint is never Ready in between.
func (m *Member) publishHealth() {
	state := m.Target.Health()
	if m.Drained {
		state.SetDrained(true)
	}
	state.SetDown(!m.Healthy)
	state.SetDrained(m.Drained)
}

// servesAs reports whether m is a candidate for the same requests as old.
func (m *member) servesAs(old *member) bool {
	return m.Role == old.Role && m.AnyModel == old.AnyModel && m.obstacles == old.obstacles && slices.Equal(m.Models, old.Models) && slices.Equal(m.Pools, old.Pools)
}
