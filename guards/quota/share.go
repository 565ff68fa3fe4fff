package quota

import "sync/atomic"

// shareOfFree is how many times the unused part of a shared limit one tenant may hold. This is the dynamic
// threshold of shared-memory switches: alone, a tenant gets two thirds, and however many press, some is left.
const shareOfFree = 2

// Holdings are a tenant's parts of the limits that all tenants share. Whoever keeps a limit writes its field.
type Holdings struct {
	// Bytes are those of buffered requests.
	Bytes atomic.Int64
	// Connections are open to clients, and Streams to gateways.
	Connections, Streams atomic.Int64
	// Searches ask every engine for something, and Waiters wait for a model's first engine.
	Searches, Waiters atomic.Int64
}

// WithinShare reports whether a tenant may hold so much of a limit, when all tenants together hold total.
func WithinShare(held, total, limit int64) bool { return held <= shareOfFree*(limit-total) }

// Take counts one more in total and, unless it is nil, in a tenant's held. It reports whether that is
// within the limit and the tenant's share, which is never less than one. Give must follow either way.
func Take(held, total *atomic.Int64, limit int) bool {
	all := total.Add(1)
	if held == nil {
		return all <= int64(limit)
	}
	own := held.Add(1)
	return all <= int64(limit) && (own == 1 || WithinShare(own, all, int64(limit)))
}

// Give undoes Take.
func Give(held, total *atomic.Int64) {
	total.Add(-1)
	if held != nil {
		held.Add(-1)
	}
}
