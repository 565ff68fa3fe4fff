package quota

import (
	"encoding/json"
	"fmt"
	"sync/atomic"
	"time"
)

// A Ledger holds the tenants' accounts. It is safe for concurrent use, but calls of Configure must not overlap.
type Ledger struct {
	now func() time.Duration
	// accounts and balancers are written by Configure. The map is replaced, never changed.
	accounts  atomic.Pointer[map[string]*Account]
	balancers atomic.Int64
}

// NewLedger takes a monotonic clock, or nil for the system's.
func NewLedger(now func() time.Duration) *Ledger {
	if now == nil {
		start := time.Now()
		now = func() time.Duration { return time.Since(start) }
	}
	l := &Ledger{now: now}
	l.accounts.Store(new(map[string]*Account))
	return l
}

// Configure sets who has an account, and how many balancers the operator says there are. An account that
// stays keeps its open requests and what it has used.
func (l *Ledger) Configure(tenants map[string]Limits, balancers int) {
	accounts := make(map[string]*Account, len(tenants))
	for name, limits := range tenants {
		a := l.Account(name)
		if a == nil {
			a = &Account{name: name, now: l.now}
			a.limits.Store(new(Limits))
		}
		a.setLimits(limits)
		accounts[name] = a
	}
	l.accounts.Store(&accounts)
	l.balancers.Store(int64(balancers))
}

// Account returns nil for a tenant that has none.
func (l *Ledger) Account(name string) *Account { return l.Accounts()[name] }

// Accounts must not be changed.
func (l *Ledger) Accounts() map[string]*Account { return *l.accounts.Load() }

// Balancers is the configured number, or 1.
func (l *Ledger) Balancers() int { return max(int(l.balancers.Load()), 1) }

// UsedSince returns the accounts that were charged or refunded at that time or later, and the time now.
func (l *Ledger) UsedSince(since time.Duration) (used map[string]Used, now time.Duration) {
	used, now = map[string]Used{}, l.now()
	for name, a := range l.Accounts() {
		a.mu.Lock()
		if limits := a.refill(); a.changedAt >= since && limits.RequestsPerMinute+limits.TokensPerMinute > 0 {
			used[name] = a.used
		}
		a.mu.Unlock()
	}
	return used, now
}

// SetElsewhere says how many places of each tenant another process holds. Those that are not named have none.
func (l *Ledger) SetElsewhere(places map[string]int) {
	for name, a := range l.Accounts() {
		a.mu.Lock()
		a.elsewhere = places[name]
		a.mu.Unlock()
	}
}

// ExportVersion is that of Export's format.
const ExportVersion = 1

// Export serialises what the tenants have used, for a successor process.
func (l *Ledger) Export() []byte {
	used, _ := l.UsedSince(0)
	if len(used) == 0 {
		return nil
	}
	data, _ := json.Marshal(used) // every number is finite
	return data
}

// Import raises each account's use to that in another process's Export. It may be repeated, and under traffic.
func (l *Ledger) Import(data []byte) error {
	var used map[string]Used
	if err := json.Unmarshal(data, &used); err != nil {
		return fmt.Errorf("the tenants' use of their limits is damaged: %w", err)
	}
	for name, theirs := range used {
		if a := l.Account(name); a != nil {
			a.mu.Lock()
			limits := a.refill()
			a.charge(limits, int(max(theirs.Requests-a.used.Requests, 0)+0.5), int(max(theirs.Tokens-a.used.Tokens, 0)+0.5))
			a.mu.Unlock()
		}
	}
	return nil
}
