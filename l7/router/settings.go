package router

import (
	"cmp"
	"time"

	"warmpath/guards/health"
	"warmpath/l7/forwarded"
	"warmpath/scheduler/rules"
)

// Settings is the operator's policy for requests. Zero values mean the defaults.
// The limits on reading requests are edge.Limits.
type Settings struct {
	// APIKeys, if there are any, are what clients must present as a bearer token or in X-Api-Key.
	APIKeys []APIKey
	// RequireKey refuses every client if there are no APIKeys.
	RequireKey bool
	// Tenants holds the policy for each APIKey.Tenant that has one.
	Tenants map[string]Tenant
	// LowShare is the part of a tenant's MaxRequests that its low requests may hold. Zero is all.
	LowShare float64
	// Balancers, if set, is how many divide the tenants' limits between them when no leader keeps those.
	Balancers int
	// CORSOrigins are the web origins that may call the API. "*" allows all.
	CORSOrigins []string
	// TrustedProxies are believed about the address of a client.
	TrustedProxies forwarded.Proxies
	// HideRouting leaves X-Warmpath-Endpoint and X-Warmpath-Route out of responses.
	HideRouting bool
	// AllowLongOutput sends a request whose prompt fits, but whose output limit fits nowhere, to the
	// longest context instead of refusing it.
	AllowLongOutput bool
	// IgnoresCaches says that the scheduler's policy is a baseline. It only words the reason for a placement.
	IgnoresCaches bool
	// Trace keeps a sample of each prompt's hashes in its Decision.
	Trace bool
	// Resume lets another endpoint continue a stream that has begun.
	Resume bool

	Aliases map[string]rules.Alias
	Models  map[string]ModelPolicy
	Rules   rules.List
	// ExtraRoutes are passed on although the route table lacks them.
	ExtraRoutes []ExtraRoute

	// SessionHeader names a header whose value keeps requests on one endpoint.
	SessionHeader string
	// TenantHeader names the header that identifies a tenant whose key has no name.
	TenantHeader string
	// PriorityHeader names the header that says low, normal or high, for clients whose key has
	// no priority.
	PriorityHeader string

	Timeouts Timeouts
	Retries  Retries
	Breaker  Breaker
	Learning Learning
}

// APIKey is one client's secret.
type APIKey struct {
	Secret string
	// Tenant and Priority are optional. Priority is low, normal or high.
	Tenant, Priority string
}

// ExtraRoute is a method and an exact path, such as GET /tokenizer_info.
type ExtraRoute struct{ Method, Path string }

// Timeouts bound each wait for an engine. Nothing bounds the length of a live stream.
type Timeouts struct {
	// Connect covers the dial and the TLS handshake. The default is 3 s.
	Connect time.Duration
	// FirstByte is the wait for the first byte of a response's body, which for a response that
	// is not streamed includes the whole generation. The default is 30 min.
	FirstByte time.Duration
	// Idle is the longest silence after that. The default is 5 min.
	Idle time.Duration
	// Stall is how long an endpoint may keep requests waiting while it produces nothing for
	// anyone, before it is ejected. The requests are given up after twice that.
	// The default is 2 min.
	Stall time.Duration
	// StreamHead is how long a stream's head is held for its first event. Engines send the head
	// before their prefill, and only while it is held can an error have a status of its own.
	// The default is 1 s.
	StreamHead time.Duration
	// Heartbeat, if set, is the silence after which an event stream gets a comment line.
	Heartbeat time.Duration
	// KeepAlive is how long a connection to an engine is kept unused. The default is 3 s,
	// because the engines close theirs after 5 s.
	KeepAlive time.Duration
}

// Retries limit how often a failed request is sent to another endpoint.
type Retries struct {
	// Attempts is the most endpoints that one request is sent to. The default is 3.
	// An endpoint that refuses the connection was sent nothing, and doesn't count unless
	// Attempts is 1, which turns retries off.
	Attempts int
	// Statuses are the answers worth retrying. The default is 429, 502, 503 and 504.
	Statuses []int
	// Each request earns Ratio retries (default 0.2), and up to Burst are saved (default 1000).
	Ratio float64
	Burst int
}

// Breaker tunes ejection and recovery. health.Options describes the fields.
type Breaker struct {
	Failures                         int
	Cooldown, MaxCooldown, SlowStart time.Duration
}

func (s *Settings) health() health.Options {
	b := &s.Breaker
	return health.Options{Failures: b.Failures, Cooldown: b.Cooldown, MaxCooldown: b.MaxCooldown, SlowStart: b.SlowStart, Stall: s.Timeouts.Stall}
}

// Learning governs how an endpoint's answers show that it can't serve a route.
type Learning struct {
	// Failures on a route that has never succeeded there give the verdict. The default is 5.
	Failures int
	// Expiry is how long the verdict lasts. The default is 30 s.
	Expiry time.Duration
}

// WithDefaults fills in every zero value that has a default.
func (s Settings) WithDefaults() Settings {
	t, r, l := &s.Timeouts, &s.Retries, &s.Learning
	t.Connect = cmp.Or(t.Connect, 3*time.Second)
	t.FirstByte = cmp.Or(t.FirstByte, 30*time.Minute)
	t.Idle = cmp.Or(t.Idle, 5*time.Minute)
	t.Stall = cmp.Or(t.Stall, 2*time.Minute)
	t.StreamHead = cmp.Or(t.StreamHead, time.Second)
	t.KeepAlive = cmp.Or(t.KeepAlive, 3*time.Second)
	r.Attempts = cmp.Or(r.Attempts, 3)
	r.Ratio = cmp.Or(r.Ratio, 0.2)
	r.Burst = cmp.Or(r.Burst, 1000)
	if r.Statuses == nil {
		r.Statuses = []int{429, 502, 503, 504}
	}
	l.Failures = cmp.Or(l.Failures, 5)
	l.Expiry = cmp.Or(l.Expiry, 30*time.Second)
	return s
}
