// Package quota keeps tenants within their own limits (account.go), and out of each other's part of the
// limits that all share (share.go). It does no I/O.
//
// A limit per minute is a token bucket that holds a minute's worth and refills evenly. A request is charged
// its prompt and a reserve for its output when it is admitted, and the difference when it ends, so a bucket
// may be overdrawn.
package quota

import (
	"cmp"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"warmpath/guards"
)

const (
	// defaultReserve is set aside for the output of a request that has no limit on it.
	defaultReserve = 512
	// A reserve is at most this part of a minute's tokens. Agents ask for far more output than they get.
	maxReserveShare = 4
	// placeRetry is the advice to a tenant at its limit of open requests, since nothing says when one will end.
	placeRetry = time.Second
)

// Limits are one tenant's, for all balancers together. Zero is no limit.
type Limits struct {
	OpenRequests, RequestsPerMinute, TokensPerMinute int
	// LowShare is the part of OpenRequests that low requests may hold. Zero is all.
	LowShare float64
}

// A Limit names one of the Limits.
type Limit uint8

// The limits. PromptTooLarge is TokensPerMinute for a request that no wait would help.
const (
	None Limit = iota
	OpenRequests
	RequestsPerMinute
	TokensPerMinute
	PromptTooLarge
)

// A Demand is what a request asks of its tenant's limits.
type Demand struct {
	// PromptTokens is zero for a request that runs no model.
	PromptTokens int
	// MaxOutputTokens is zero if the request has no limit. It counts only if Generates is set.
	MaxOutputTokens int
	Generates, Low  bool
}

// Used is how much has been taken from a tenant's buckets, and has yet to refill.
type Used struct {
	Requests float64 `json:"requests"`
	Tokens   float64 `json:"tokens"`
}

// A Verdict is the answer to a Demand.
type Verdict struct {
	// Refused is None for a request that was admitted.
	Refused    Limit
	RetryAfter time.Duration
	// Used includes the request, if it was admitted.
	Used Used
}

// An Account is one tenant's standing. It is safe for concurrent use.
type Account struct {
	Holdings
	name string
	now  func() time.Duration
	// limits is written under mu.
	limits atomic.Pointer[Limits]

	mu   sync.Mutex
	used Used
	// usedAt is when used was last refilled, and changedAt when it last changed otherwise.
	usedAt, changedAt time.Duration
	// open counts the passes, of which some are low and some are other balancers'.
	open, low, guests int
	// elsewhere are the places that the other process of an upgrade holds.
	elsewhere int
}

// Name is the tenant's.
func (a *Account) Name() string { return a.name }

// Limits are those in force. They must not be changed.
func (a *Account) Limits() *Limits { return a.limits.Load() }

// Limited reports whether the account can refuse anything.
func (a *Account) Limited() bool {
	l := a.Limits()
	return l.OpenRequests > 0 || l.RequestsPerMinute > 0 || l.TokensPerMinute > 0
}

// Open is the number of this balancer's own requests that hold a pass.
func (a *Account) Open() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.open - a.guests
}

// setLimits keeps what was used, but forgives a debt that was run up under a higher limit.
func (a *Account) setLimits(l Limits) {
	a.mu.Lock()
	defer a.mu.Unlock()
	before := a.refill()
	if l.RequestsPerMinute != before.RequestsPerMinute {
		a.used.Requests = min(a.used.Requests, float64(l.RequestsPerMinute))
	}
	if l.TokensPerMinute != before.TokensPerMinute {
		a.used.Tokens = min(a.used.Tokens, float64(l.TokensPerMinute))
	}
	a.limits.Store(&l)
}

// refill brings the buckets up to date. The caller holds mu.
func (a *Account) refill() *Limits {
	l := a.Limits()
	if l.RequestsPerMinute > 0 || l.TokensPerMinute > 0 {
		now := a.now()
		minutes := (now - a.usedAt).Minutes()
		a.used.Requests = max(a.used.Requests-minutes*float64(l.RequestsPerMinute), 0)
		a.used.Tokens = max(a.used.Tokens-minutes*float64(l.TokensPerMinute), 0)
		a.usedAt = now
	}
	return l
}

// charge follows refill. A negative amount is a refund.
func (a *Account) charge(l *Limits, requests, tokens int) {
	if l.RequestsPerMinute > 0 {
		a.used.Requests = max(a.used.Requests+float64(requests), 0)
	}
	if l.TokensPerMinute > 0 {
		a.used.Tokens = max(a.used.Tokens+float64(tokens), 0)
	}
	a.changedAt = a.usedAt
}

// Check is Admit without the charge, for refusing a request before any work is spent on it.
func (a *Account) Check(d Demand) Verdict {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.judge(a.refill(), d, 1)
}

// Admit judges a request, and fills in p unless it is refused.
//
// balancers is 1 if this account stands for the whole fleet. Otherwise this balancer may use only one
// part in so many of each limit, so every charge counts that many times.
func (a *Account) Admit(d Demand, balancers int, p *Pass) Verdict {
	a.mu.Lock()
	defer a.mu.Unlock()
	l := a.refill()
	v := a.judge(l, d, balancers)
	if v.Refused == None {
		a.issue(l, d, balancers, p)
		a.charge(l, balancers, balancers*p.reserved)
		v.Used = a.used
	}
	return v
}

// Adopt fills in p for a request that another account has admitted, whatever the limits. paid is set if
// this account's buckets have its charge already.
func (a *Account) Adopt(d Demand, paid bool, p *Pass) {
	a.mu.Lock()
	defer a.mu.Unlock()
	l := a.refill()
	a.issue(l, d, 1, p)
	if !paid {
		a.charge(l, 1, p.reserved)
	}
}

func (a *Account) judge(l *Limits, d Demand, balancers int) Verdict {
	v := Verdict{Used: a.used}
	if l.TokensPerMinute > 0 && d.PromptTokens > l.TokensPerMinute {
		v.Refused, v.RetryAfter = PromptTooLarge, time.Minute
		return v
	}
	if l.OpenRequests > 0 {
		places := max(l.OpenRequests/balancers, 1)
		if a.open+a.elsewhere >= places || d.Low && a.low >= guards.ShareOf(places, l.LowShare) {
			v.Refused, v.RetryAfter = OpenRequests, placeRetry
		}
	}
	if wait := refillTime(a.used.Requests, balancers, l.RequestsPerMinute); wait > v.RetryAfter {
		v.Refused, v.RetryAfter = RequestsPerMinute, wait
	}
	if wait := refillTime(a.used.Tokens, balancers*d.PromptTokens, l.TokensPerMinute); wait > v.RetryAfter && d.PromptTokens > 0 {
		v.Refused, v.RetryAfter = TokensPerMinute, wait
	}
	return v
}

// refillTime is how long a bucket takes to hold an amount, or to be full if it never could.
func refillTime(used float64, amount, perMinute int) time.Duration {
	if perMinute == 0 {
		return 0
	}
	minutes := max(used-float64(max(perMinute-amount, 0)), 0) / float64(perMinute)
	return time.Duration(min(minutes*float64(time.Minute), math.MaxInt64/2))
}

// Remaining is what is left of a limit per minute, and how long it takes to be whole again.
func Remaining(used float64, perMinute int) (left int, reset time.Duration) {
	return int(max(float64(perMinute)-used, 0)), refillTime(used, perMinute, perMinute)
}

func (a *Account) issue(l *Limits, d Demand, balancers int, p *Pass) {
	p.account, p.low, p.weight, p.reserved = a, d.Low, balancers, d.PromptTokens
	if d.Generates {
		p.reserved += min(cmp.Or(d.MaxOutputTokens, defaultReserve), l.TokensPerMinute/maxReserveShare)
	}
	a.count(p, 1)
}

func (a *Account) count(p *Pass, by int) {
	a.open += by
	if p.low {
		a.low += by
	}
	if p.Guest {
		a.guests += by
	}
}

// SetUsed replaces the buckets' contents by those of the account that stands for the fleet.
func (a *Account) SetUsed(used Used) {
	a.mu.Lock()
	defer a.mu.Unlock()
	l := a.refill()
	a.used = Used{}
	if l.RequestsPerMinute > 0 {
		a.used.Requests = used.Requests
	}
	if l.TokensPerMinute > 0 {
		a.used.Tokens = used.Tokens
	}
	a.changedAt = a.usedAt
}

// A Pass is one request's place under its tenant's limits. The zero value holds nothing. One goroutine
// uses it at a time.
type Pass struct {
	// Guest marks another balancer's request. It is set before the pass is filled in.
	Guest bool
	// Settled, if set, hears of Settle. It must not block.
	Settled func(tokens int)

	account          *Account
	low              bool
	weight, reserved int
}

// Settle gives up the place, and replaces the reserve by the tokens that the request used.
// Only the first of Settle, Drop and Cancel counts.
func (p *Pass) Settle(tokens int) {
	settled := p.Settled
	if p.end(0, tokens-p.reserved) && settled != nil {
		settled(tokens)
	}
}

// Drop is Settle for a request whose end will never be known. Its charge stands.
func (p *Pass) Drop() { p.end(0, 0) }

// Cancel undoes the admission.
func (p *Pass) Cancel() { p.end(-1, -p.reserved) }

func (p *Pass) end(requests, tokens int) (held bool) {
	a := p.account
	if a == nil {
		return false
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.count(p, -1)
	a.charge(a.refill(), p.weight*requests, p.weight*tokens)
	*p = Pass{}
	return true
}
