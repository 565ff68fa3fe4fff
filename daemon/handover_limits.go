package daemon

import (
	"strings"

	"warmpath/daemon/fleet"
	"warmpath/daemon/upgrade"
	"warmpath/l7/router"
	"warmpath/scheduler"
)

// Processes name a limit to each other by one of these, followed by the endpoint's id, or the pool's or the tenant's name.
const (
	endpointLimit = "endpoint "
	poolLimit     = "pool "
	tenantLimit   = "tenant "
)

// sharedLimits gives an upgrade the max_requests of endpoints, pools and tenants. Its calls never overlap.
type sharedLimits struct {
	daemon *Daemon
	// elsewhere is what each endpoint was last told. Telling it again would wake the queue for nothing.
	elsewhere map[*scheduler.Endpoint]int
}

func (l *sharedLimits) Queues() bool { return l.daemon.settings.Load().Queue.Size >= 0 }

// Usage reads Waiting before Inflight, so a request that starts meanwhile is not missed.
func (l *sharedLimits) Usage() map[string]upgrade.Usage {
	usage := map[string]upgrade.Usage{}
	for _, e := range l.daemon.fleet.Limits() {
		u := usage[endpointLimit+e.ID()]
		u.Waiting += e.Waiting()
		u.Inflight += e.Inflight()
		if !e.Removed {
			u.Limit = e.MaxRequests
		}
		usage[endpointLimit+e.ID()] = u
	}
	demand, inflight := l.daemon.scheduler.PoolDemand(), l.daemon.scheduler.PoolInflight()
	for name, requests := range inflight {
		usage[poolLimit+name] = upgrade.Usage{Inflight: requests, Waiting: max(demand[name]-requests, 0)}
	}
	for name, pool := range l.daemon.settings.Load().Pools {
		u := usage[poolLimit+name]
		u.Limit = pool.MaxRequests
		usage[poolLimit+name] = u
	}
	// A tenant's request can't wait for a grant, so only the successor keeps out of places. With peers,
	// the leader counts both processes' requests.
	for name, account := range l.daemon.ledger.Accounts() {
		if l.daemon.peers == nil {
			usage[tenantLimit+name] = upgrade.Usage{Inflight: account.Open()}
		}
	}
	return usage
}

func (l *sharedLimits) SetElsewhere(places map[string]int) {
	places = l.daemon.peers.lessGuests(places)
	told := map[*scheduler.Endpoint]int{}
	for _, e := range l.daemon.fleet.Limits() {
		n := places[endpointLimit+e.ID()]
		if n != l.elsewhere[e.Endpoint] {
			e.SetElsewhere(n)
		}
		if n > 0 {
			told[e.Endpoint] = n
		}
	}
	l.elsewhere = told

	pools, tenants := map[string]int{}, map[string]int{}
	for name, n := range places {
		if pool, found := strings.CutPrefix(name, poolLimit); found {
			pools[pool] = n
		} else if tenant, found := strings.CutPrefix(name, tenantLimit); found {
			tenants[tenant] = n
		}
	}
	l.daemon.scheduler.SetPoolsElsewhere(pools)
	l.daemon.ledger.SetElsewhere(tenants)
}

// Estimate spreads an engine's requests evenly over its ranks, and counts them in each of its pools.
func (l *sharedLimits) Estimate(inflight map[string]int) map[string]int {
	engines := map[string][]fleet.Limited{}
	for _, e := range l.daemon.fleet.Limits() {
		if !e.Removed && inflight[e.URL] > 0 {
			engines[e.URL] = append(engines[e.URL], e)
		}
	}
	places := map[string]int{}
	for url, ranks := range engines {
		for i, rank := range ranks {
			places[endpointLimit+rank.ID()] = (inflight[url] + i) / len(ranks)
		}
		pools := ranks[0].Pools
		if len(pools) == 0 {
			pools = []string{router.DefaultPool}
		}
		for _, pool := range pools {
			places[poolLimit+pool] += inflight[url]
		}
	}
	return places
}
