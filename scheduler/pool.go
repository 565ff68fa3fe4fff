package scheduler

import (
	"maps"
	"sync"
	"sync/atomic"

	"warmpath/guards"
)

// maxPools bounds the pools that are counted while they have no limit.
const maxPools = 1024

// A pool counts the requests of one Request.Pool. It counts them without a limit too, so that a limit
// added later applies to those that are open.
type pool struct {
	guards.Gauge
	low     guards.Gauge
	waiters atomic.Int32 // written under the waiting room's mutex
	guests  guestCount
}

// contended reports whether requests may be waiting for the pool's limit.
func (p *pool) contended() bool { return p != nil && p.waiters.Load() > 0 && p.Limit() > 0 }

func (p *pool) demand() int { return p.Load().Requests() + int(p.waiters.Load()) }

func (p *pool) inflight() int { return p.guests.own(func() int { return p.Load().Requests() }) }

// A poolTable finds pools by name without a lock: its map is replaced, never changed.
type poolTable struct {
	mu     sync.Mutex // held by writers
	byName atomic.Pointer[map[string]*pool]
}

func (t *poolTable) all() map[string]*pool {
	if pools := t.byName.Load(); pools != nil {
		return *pools
	}
	return nil
}

// find adds the pool if it is new. It returns nil if maxPools others are in use.
func (t *poolTable) find(name string) *pool {
	if p := t.all()[name]; p != nil {
		return p
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.all()[name]; p != nil {
		return p
	}
	next := t.clone()
	if len(next) >= maxPools {
		maps.DeleteFunc(next, func(_ string, p *pool) bool { return p.Limit() == 0 && p.demand() == 0 })
	}
	if len(next) < maxPools {
		next[name] = new(pool)
		t.byName.Store(&next)
	}
	return next[name]
}

// set gives every pool its value, which is zero for those that are not named.
func (t *poolTable) set(values map[string]int, apply func(*pool, int)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	next := t.clone()
	for name := range values {
		if next[name] == nil {
			next[name] = new(pool)
		}
	}
	for name, p := range next {
		apply(p, values[name])
	}
	t.byName.Store(&next)
}

func (t *poolTable) clone() map[string]*pool {
	next := map[string]*pool{}
	maps.Copy(next, t.all())
	return next
}

// SetPoolsElsewhere says how many places under each pool's limit another process holds. Pools that
// are not named have none.
func (s *Scheduler) SetPoolsElsewhere(places map[string]int) {
	s.pools.set(places, (*pool).SetElsewhere)
	s.room.wake()
}

// PoolDemand is the number of requests in flight or waiting, for each pool that has any.
func (s *Scheduler) PoolDemand() map[string]int {
	demand := map[string]int{}
	for name, p := range s.pools.all() {
		if n := p.inflight() + int(p.waiters.Load()); n > 0 {
			demand[name] = n
		}
	}
	return demand
}

// PoolInflight is the number of requests in flight, for every pool.
func (s *Scheduler) PoolInflight() map[string]int {
	inflight := map[string]int{}
	for name, p := range s.pools.all() {
		inflight[name] = p.inflight()
	}
	return inflight
}
