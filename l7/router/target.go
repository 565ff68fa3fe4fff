package router

import (
	"net/netip"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// recentTTFTs is how many first tokens an endpoint's percentiles cover.
const recentTTFTs = 256

// Connections are the caller's way to an engine. The router only has them closed in time.
type Connections interface {
	// Prune closes those that have not been used since the given time.
	Prune(since time.Time)
	Close()
}

// TargetOptions identify a Target.
type TargetOptions struct {
	URL string
	// Rank is set for one data-parallel rank of an engine.
	Rank *int
	// FirstRank is the rank that the engine calls 0 in requests.
	FirstRank   int
	Connections Connections
	// Clock must be the scheduler's.
	Clock scheduler.Clock
}

// Target is one engine, or one data-parallel rank of it. It lives as long as the endpoint is in
// the fleet, across updates and reloads. Its id is the URL, with "#" and the rank if it has one.
type Target struct {
	*scheduler.Endpoint
	// Rank is what a request calls the rank, in decimal, or empty.
	Rank        string
	Connections Connections
	// Address and PathPrefix are those of GatewayAddress.
	Address    netip.AddrPort
	PathPrefix string

	// evacuating is written by SetEvacuating.
	evacuating atomic.Bool
	// Leases write the rest.
	routes          [openai.RouteCount]routeHistory
	chatReportsHits atomic.Bool
	ttftNext        atomic.Uint32
	ttfts           [recentTTFTs]atomic.Int64
}

// NewTarget returns a target with no history.
func NewTarget(opts TargetOptions) *Target {
	t, id := &Target{Connections: opts.Connections}, opts.URL
	t.Address, t.PathPrefix = GatewayAddress(opts.URL)
	if opts.Rank != nil {
		t.Rank = strconv.Itoa(*opts.Rank - opts.FirstRank)
		id += "#" + strconv.Itoa(*opts.Rank)
	}
	t.Endpoint = scheduler.NewEndpoint(id, scheduler.EndpointOptions{Clock: opts.Clock})
	return t
}

// Retire is for a target that has left the fleet. Requests in flight finish.
func (t *Target) Retire() {
	t.Close()
	if t.Connections != nil {
		t.Connections.Close()
	}
}

// Restarted forgets what the engine had cached, and which routes it was found to serve.
func (t *Target) Restarted() {
	t.Endpoint.Restarted()
	t.chatReportsHits.Store(false)
	for i := range t.routes {
		t.routes[i].reportsHits.Store(false)
		t.routes[i].proven.Store(false)
		t.routes[i].forget()
	}
}

// TTFT gives percentiles of the time to first token over recent streams, or zeroes before the first.
func (t *Target) TTFT() (p50, p90 time.Duration) {
	var samples []time.Duration
	for i := range t.ttfts {
		if d := t.ttfts[i].Load(); d > 0 {
			samples = append(samples, time.Duration(d))
		}
	}
	if len(samples) == 0 {
		return 0, 0
	}
	slices.Sort(samples)
	return samples[len(samples)/2], samples[len(samples)*9/10]
}
