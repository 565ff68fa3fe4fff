package scheduler

import (
	"warmpath/guards"
	"warmpath/guards/admission"
)

// Endpoints and pools count their low requests on a second gauge, so that Options.LowShare can keep the
// rest of a limit free for the others. They count them under no share too, so that one applies at once.

func (j *job) isLow() bool { return j.req.Priority < admission.Normal && !j.req.Unlimited }

// lowRoom is how many more requests like this one the share of a gauge's limit has room for.
func (j *job) lowRoom(limited *guards.Gauge, low guards.Load) int {
	limit := limited.Limit()
	if limit == 0 || j.settings.LowShare == 0 || !j.isLow() {
		return guards.MaxRequests
	}
	return max(guards.ShareOf(limit, j.settings.LowShare)-low.Requests(), 0)
}

// roomOn is how many more requests like this one fit on an endpoint with that load.
func (j *job) roomOn(e *Endpoint, load guards.Load) int {
	if !j.isLow() {
		return e.gauge.Room(load)
	}
	return min(e.gauge.Room(load), j.lowRoom(&e.gauge, e.low.Load()))
}

func (j *job) fitsOn(e *Endpoint) bool { return j.roomOn(e, e.gauge.Load()) > 0 }

// poolRoom is roomOn for the request's pool.
func (j *job) poolRoom() int {
	if j.pool == nil {
		return guards.MaxRequests
	}
	return min(j.pool.Room(j.pool.Load()), j.lowRoom(&j.pool.Gauge, j.pool.low.Load()))
}

// takeLow counts a low request against the share of a gauge's limit, and reports whether it fits.
func (j *job) takeLow(lease *guards.Lease, limited, low *guards.Gauge) bool {
	for j.isLow() {
		seen := low.Load()
		if j.lowRoom(limited, seen) == 0 {
			return false
		}
		if lease.ReserveIfUnchanged(low, seen, 0) {
			break
		}
	}
	return true
}
