package guards

// Force takes a lease whatever the gauge's limit, and even if it is closed, for a request that was
// admitted elsewhere. It fails only if the gauge holds MaxRequests.
func (l *Lease) Force(g *Gauge, prefillTokens int) bool {
	if l.Held() {
		panic("guards: lease reserved while still held")
	}
	for {
		seen := g.Load()
		if seen.Requests() == MaxRequests {
			return false
		}
		amount := oneRequest + min(Load(max(prefillTokens, 0)), prefillMask-seen&prefillMask)
		if g.word.CompareAndSwap(uint64(seen), uint64(seen+amount)) {
			l.gauge = g
			l.held.Store(uint64(amount))
			return true
		}
	}
}
