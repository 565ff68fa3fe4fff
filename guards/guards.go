// Package guards counts load exactly: one atomic word per endpoint, changed only through leases.
package guards

import "sync/atomic"

// A Load is one reading of a Gauge: a closed flag, a count of requests and their queued prefill tokens.
type Load uint64

const (
	prefillBits      = 40
	prefillMask Load = 1<<prefillBits - 1
	oneRequest  Load = 1 << prefillBits
	closedBit   Load = 1 << 63

	// MaxRequests is the most leases that one gauge holds, whatever its limit.
	MaxRequests = 1<<23 - 1
)

// Closed reports whether the gauge refuses new leases.
func (l Load) Closed() bool { return l&closedBit != 0 }

// Requests is the number of leases held.
func (l Load) Requests() int { return int(l &^ closedBit >> prefillBits) }

// PrefillTokens is the prefill work of the leases that still await their first token.
func (l Load) PrefillTokens() int { return int(l & prefillMask) }

// A Gauge holds the load of one endpoint or pool. The zero value is open, empty and unlimited.
type Gauge struct {
	word      atomic.Uint64 // a Load; leases write the counts, Close and Open the flag
	limit     atomic.Int64  // written by SetLimit
	elsewhere atomic.Int64  // written by SetElsewhere
}

// Load reads the gauge.
func (g *Gauge) Load() Load { return Load(g.word.Load()) }

// Close refuses new leases. Those already held are untouched.
func (g *Gauge) Close() { g.word.Or(uint64(closedBit)) }

// Open undoes Close.
func (g *Gauge) Open() { g.word.And(^uint64(closedBit)) }

// SetLimit caps the number of leases. Zero or less removes the cap.
func (g *Gauge) SetLimit(requests int) { g.limit.Store(int64(max(requests, 0))) }

// Limit is the cap on leases, or zero when there is none.
func (g *Gauge) Limit() int { return int(g.limit.Load()) }

// SetElsewhere says how many places under the limit another process holds.
func (g *Gauge) SetElsewhere(requests int) {
	g.elsewhere.Store(int64(min(max(requests, 0), MaxRequests)))
}

// Room is how many more leases fit on top of the given reading.
func (g *Gauge) Room(seen Load) int {
	if seen.Closed() {
		return 0
	}
	limit := g.Limit()
	if limit == 0 || limit > MaxRequests {
		return MaxRequests - seen.Requests()
	}
	return max(limit-int(g.elsewhere.Load())-seen.Requests(), 0)
}

// Admits reports whether one more lease fits on top of the given reading.
func (g *Gauge) Admits(seen Load) bool { return g.Room(seen) > 0 }

// A Lease is one request's share of a Gauge. The zero value holds nothing.
//
// Reserving must not overlap any other call on the same lease. EndPrefill and Release may be called
// from any goroutine, in any order, any number of times.
type Lease struct {
	gauge *Gauge
	held  atomic.Uint64 // the Load that this lease added and has not yet returned
}

// ReserveIfUnchanged takes a lease only if the gauge still reads seen and admits it. A caller that
// chose the gauge because of that reading therefore never acts on a stale one.
//
// It panics if the lease is already held, since overwriting it would leak load for good.
func (l *Lease) ReserveIfUnchanged(g *Gauge, seen Load, prefillTokens int) bool {
	if l.Held() {
		panic("guards: lease reserved while still held")
	}
	elsewhere := g.elsewhere.Load()
	if !g.Admits(seen) {
		return false
	}
	// The lease records what it really added, so a saturated prefill field still returns to zero.
	amount := oneRequest + min(Load(max(prefillTokens, 0)), prefillMask-seen&prefillMask)
	if !g.word.CompareAndSwap(uint64(seen), uint64(seen+amount)) {
		return false
	}
	// The place may have been given to another process since Admits.
	if g.elsewhere.Load() > elsewhere {
		g.word.Add(-uint64(amount))
		return false
	}
	l.gauge = g
	l.held.Store(uint64(amount))
	return true
}

// Reserve takes a lease unless the gauge is closed or at its limit. Contention never fails it.
func (l *Lease) Reserve(g *Gauge, prefillTokens int) bool {
	for {
		seen := g.Load()
		if !g.Admits(seen) {
			return false
		}
		if l.ReserveIfUnchanged(g, seen, prefillTokens) {
			return true
		}
	}
}

// Held reports whether the lease counts against a gauge.
func (l *Lease) Held() bool { return l.held.Load() != 0 }

// EndPrefill returns the lease's prefill share to the gauge, and reports how many tokens that was.
func (l *Lease) EndPrefill() int {
	share := l.held.And(^uint64(prefillMask)) & uint64(prefillMask)
	if share != 0 {
		l.gauge.word.Add(-share)
	}
	return int(share)
}

// Release returns all that the lease still holds, and reports it. Later calls report zero.
func (l *Lease) Release() Load {
	amount := l.held.Swap(0)
	if amount != 0 {
		l.gauge.word.Add(-amount)
	}
	return Load(amount)
}
