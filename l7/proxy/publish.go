package proxy

import (
	"cmp"
	"slices"

	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// Publish makes s the basis of every request that begins from now on, and of those that wait and can
// gain by it. Calls must not overlap.
//
// An endpoint closes only after its replacements are published, and the caller must retire targets in
// the same order. A request that finds all its candidates gone is then sure to find a newer view.
func (p *Proxy) Publish(s *Snapshot) {
	before := map[*Target]*member{}
	for _, m := range p.view.Load().members {
		before[m.Target] = m
	}
	v := newView(s)
	// gained holds the models that may have one more endpoint, and "" if that endpoint takes any.
	gained := map[string]bool{}
	for _, m := range v.members {
		m.Target.breaker.Configure(v.Breaker)
		old := before[m.Target]
		switch {
		case m.Drained && old == nil:
			m.Target.Close()
		case !m.Drained && m.Target.Closed():
			m.Target.Open()
		}
		if m.Healthy && !m.Drained && (old == nil || !old.Healthy || old.Drained || !m.servesAs(old)) {
			gained[m.base] = true
			for _, listed := range m.Models {
				gained[cmp.Or(listed.Parent, listed.ID)] = true
			}
		}
	}
	p.view.Store(v)
	for _, m := range v.members {
		if m.Drained {
			m.Target.Close()
		}
	}
	if len(gained) > 0 {
		p.opts.Scheduler.Recall(func(r *scheduler.Request) bool { return gained[""] || r.Model == "" || gained[r.Model] })
	}
}

// servesAs reports whether m is a candidate for the same requests as old.
func (m *member) servesAs(old *member) bool {
	return m.Role == old.Role && m.obstacles == old.obstacles && slices.Equal(m.Models, old.Models) && slices.Equal(m.Pools, old.Pools)
}

// catchUp moves a request that has found no endpoint to the latest view, and reports whether that is
// worth planning again. It can't spin: each time takes another Publish, and the queue's deadline holds.
func (x *exchange) catchUp(err *openai.Error) bool {
	latest := x.proxy.view.Load()
	if err.Code != codeNoEndpoint || latest == x.view || x.ctx.Err() != nil || x.record.Attempts > 0 && latest.Retries.Attempts == 1 {
		return false
	}
	x.view, x.record.EndedBy, x.record.Rule = latest, EndedComplete, ""
	return true
}

// Update is a change to the settings and the fleet, which takes effect as a whole.
type Update struct {
	// Settings is nil if they stay.
	Settings *Settings
	// Changed holds the members that are new or differ, and Removed the targets that leave.
	Changed []Member
	Removed []*Target
}

// Update publishes the current snapshot with a change. Calls must not overlap.
func (p *Proxy) Update(u Update) {
	v := p.view.Load()
	s := &Snapshot{Settings: *cmp.Or(u.Settings, &v.Settings), Members: slices.Clone(u.Changed)}
	replaced := map[*Target]bool{}
	for _, t := range u.Removed {
		replaced[t] = true
	}
	for _, m := range u.Changed {
		replaced[m.Target] = true
	}
	for _, m := range v.members {
		if !replaced[m.Target] {
			s.Members = append(s.Members, m.Member)
		}
	}
	slices.SortFunc(s.Members, func(a, b Member) int { return cmp.Compare(a.Target.ID(), b.Target.ID()) })
	p.Publish(s)
}
