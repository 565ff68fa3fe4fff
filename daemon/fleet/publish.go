package fleet

import (
	"slices"

	"warmpath/daemon/admin/api"
	"warmpath/l7/dialect"
	"warmpath/l7/router"
)

// summary changes whenever an engine's member does, and costs the same to compare however many models that lists.
type summary struct {
	revision                       int
	kind                           dialect.Make
	healthy, drained, countsTokens bool
}

// refresh brings the engine's ranks and member up to date with what is known. The caller holds mu, and flushes.
func (e *engine) refresh() {
	e.arrangeRanks()
	now := summary{
		revision: e.revision, kind: e.kind(), healthy: e.serving(), drained: e.fleet.drained[e.url],
		countsTokens: e.kind().Dialect().Probes.CountsTokens && !e.scraped.IsZero() && e.scrape.Tokens >= 0,
	}
	if now == e.summary {
		return
	}
	if now.revision != e.summary.revision || now.kind != e.summary.kind {
		e.member, e.fleet.modelsChanged = e.describe(), true
	}
	e.member.Healthy, e.member.Drained, e.member.CountsTokens = now.healthy, now.drained, now.countsTokens
	for _, r := range e.ranks {
		switch {
		case now.drained && !e.summary.drained:
			e.logger.Info("endpoint drained", "open", r.target.Inflight())
		case !now.drained && e.summary.drained:
			e.logger.Info("endpoint undrained")
		}
	}
	e.summary = now
	e.fleet.touch(e.ranks...)
}

// touch has the next flush look at these ranks. The caller holds mu.
func (f *Fleet) touch(ranks ...*rank) {
	for _, r := range ranks {
		if !r.touched {
			r.touched = true
			f.touched = append(f.touched, r)
		}
	}
}

// describe builds the part of the engine's member that follows its revision and kind. An engine that has
// never listed its models has none unless they are declared, which tells routing that they are unknown.
func (e *engine) describe() router.Member {
	m := router.Member{
		Make: e.kind(), Pools: e.spec.Pool, APIKey: e.spec.APIKey.Value(), Protocol: router.Protocol(e.spec.Protocol), BootstrapPort: e.spec.BootstrapPort,
		Models: make([]router.Model, len(e.models)), Mounted: e.kind().Dialect().Mounted(e.mounted),
		Declared: make(map[string]router.Declaration, len(e.spec.Routes)), Distrusted: map[string]bool{},
	}
	m.AnyModel, m.Flags = e.spec.AnyModel, e.flags
	if e.spec.Role != "both" {
		m.Role = router.Role(e.spec.Role)
	}
	if m.Protocol == "" && e.kind() == dialect.SGLang {
		m.Protocol = router.ProtocolSGLang
	}
	for i, model := range e.models {
		m.Models[i] = router.Model{ID: model.ID, Parent: model.Parent, ContextTokens: model.ContextTokens}
	}
	for name, route := range e.spec.Routes {
		m.Declared[name] = router.Declaration(route)
	}
	for model, a := range e.agreements {
		if a.Verdict == api.VerdictDiffers {
			m.Distrusted[model] = true
		}
	}
	return m
}

// flush publishes the ranks that have changed or left since the last flush. The caller holds mu.
//
// Subscriptions are settled here, once all of a change is known, so that engines which swap addresses see no conflict.
func (f *Fleet) flush(publish Publish) {
	var changed []router.Member
	for _, r := range f.touched {
		r.touched = false
		if r.dropped {
			continue
		}
		r.syncEvents()
		now := publication{r.engine.summary, r.events.subscriber != nil}
		if now != r.published {
			r.published = now
			member := r.engine.member
			member.Target, member.KVEvents = r.target, now.kvEvents
			changed = append(changed, member)
		}
	}
	f.touched = nil
	var removed []*router.Target
	for _, r := range f.leaving {
		removed = append(removed, r.target)
	}
	publish(changed, removed)
	if len(removed) > 0 {
		f.retireLeaving()
	}
}

// publication is what a rank's member is made from.
type publication struct {
	summary
	kvEvents bool
}

// retireLeaving closes the ranks that routing no longer has. The caller holds mu.
func (f *Fleet) retireLeaving() {
	for _, r := range f.leaving {
		r.target.Retire()
	}
	f.retired, f.leaving = append(f.retired, f.leaving...), nil
	f.pruneRetired()
}

func (f *Fleet) pruneRetired() {
	f.retired = slices.DeleteFunc(f.retired, func(r *rank) bool { return r.target.Inflight() == 0 })
}
