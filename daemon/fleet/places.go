package fleet

import "warmpath/scheduler"

// Limited is an endpoint, as the processes of an upgrade see it when they divide its limit.
type Limited struct {
	*scheduler.Endpoint
	URL   string
	Pools []string
	// MaxRequests is zero for no limit.
	MaxRequests int
	// Removed marks one that only finishes its requests. Another may have taken its id.
	Removed bool
}

// Limits lists every endpoint, and the removed ones that still have requests. An engine's ranks are in order.
func (f *Fleet) Limits() (all []Limited) {
	f.mu.Lock()
	defer f.mu.Unlock()
	add := func(ranks []*rank, removed bool) {
		for _, r := range ranks {
			spec := &r.engine.spec
			all = append(all, Limited{r.target.Endpoint, r.engine.url, spec.Pool, spec.MaxRequests, removed})
		}
	}
	add(f.retired, true)
	for _, e := range f.engines {
		add(e.ranks, false)
	}
	return all
}
