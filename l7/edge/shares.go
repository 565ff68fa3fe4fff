package edge

import (
	"container/list"
	"fmt"
	"sync/atomic"
	"time"

	"warmpath/guards/quota"
	"warmpath/l7/http1"
)

// keyGrace is how long a connection may go without showing a key before newer ones can push it out.
const keyGrace = time.Second

// shares is how the tenants hold the limits on connections and buffered bytes, while Limits.Shared is set.
//
// A connection belongs to the tenant of its latest request with a key. Those that have shown none never
// keep out one that has: past the limit they are closed instead, oldest first.
type shares struct {
	// keyed counts the connections that belong to a tenant.
	keyed atomic.Int64
	// keyless holds the bytes of the others.
	keyless quota.Holdings
	// unclaimed lists them by age. Server.mu guards it.
	unclaimed list.List
}

// tenancy is a connection's part in shares. Conn.mu guards it, except where noted.
type tenancy struct {
	// tenant is nil until a request has shown a key.
	tenant *quota.Holdings
	// holder has the bytes of the current request, and of those behind it.
	holder *quota.Holdings
	// unclaimed is its place in shares.unclaimed, or nil. Server.mu guards it, and openedAt never changes.
	unclaimed *list.Element
	openedAt  time.Time
}

// Holder is the tenant of a request with this head. It is nil if the limits aren't shared, or there is no valid key.
func (s *Server) Holder(head *http1.Request) *quota.Holdings {
	if !s.limits.Load().Shared || s.opts.Tenant == nil {
		return nil
	}
	return s.opts.Tenant(head)
}

// admit judges a connection by the head that has just come on it, and says who holds that request's bytes.
func (c *Conn) admit(limits *Limits) *http1.Error {
	s := c.server
	tenant := s.Holder(&c.request.Request)
	switch {
	case tenant == nil && c.overLimit:
		return &http1.Error{Status: 503, Cause: fmt.Sprintf("the limit of %d connections is reached", limits.Connections)}
	case tenant != nil && tenant != c.tenant && !c.claim(tenant, limits):
		return &http1.Error{Status: 429, Cause: fmt.Sprintf("this key's tenant holds its share of the limit of %d connections", limits.Connections)}
	case tenant == nil && limits.Shared:
		tenant = &s.shares.keyless
	}
	c.holder, c.body.holder = tenant, tenant
	return nil
}

// claim makes the connection a tenant's, if that is within its share.
func (c *Conn) claim(tenant *quota.Holdings, limits *Limits) bool {
	s := c.server
	c.disown()
	within := quota.Take(&tenant.Connections, &s.shares.keyed, limits.Connections)
	c.tenant = tenant
	if !within {
		c.disown()
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shares.unlist(c)
	return true
}

func (c *Conn) disown() {
	if c.tenant != nil {
		quota.Give(&c.tenant.Connections, &c.server.shares.keyed)
		c.tenant = nil
	}
}

// list notes a new connection, and closes up to excess of the oldest that have shown no key.
func (s *shares) list(c *Conn, excess int) {
	c.openedAt = time.Now()
	c.unclaimed = s.unclaimed.PushBack(c)
	// Two for one works off a surplus without a surge of goroutines.
	for range min(excess, 2) {
		oldest := s.unclaimed.Front().Value.(*Conn)
		if c.openedAt.Sub(oldest.openedAt) < keyGrace {
			return
		}
		s.unlist(oldest)
		go oldest.evict()
	}
}

func (s *shares) unlist(c *Conn) {
	if c.unclaimed != nil {
		s.unclaimed.Remove(c.unclaimed)
		c.unclaimed = nil
	}
}

// evict closes a connection, unless it has found a tenant or is being answered.
func (c *Conn) evict() {
	c.mu.Lock()
	if s := c.session; s != nil && s.streams == 0 && c.tenant == nil {
		s.retire(time.Now())
	}
	closing := c.tenant == nil && c.phase != serving && c.phase != finished
	if closing {
		c.phase = lingering
	}
	c.mu.Unlock()
	if closing {
		c.link.close(false)
	}
}

// hold counts more bytes, or fewer, against the limit and a holder that may be nil.
func (s *Server) hold(holder *quota.Holdings, bytes int) (held, total int64) {
	if holder != nil {
		held = holder.Bytes.Add(int64(bytes))
	}
	return held, s.buffered.Add(int64(bytes))
}

// withinShare takes what hold returned. A tenant may always have one request, so that whatever
// Limits.BodyBytes allows can be served: own is how much of held belongs to this one.
func withinShare(own int, held, total int64, limits *Limits) bool {
	return held <= int64(own) || quota.WithinShare(held, total, int64(limits.BufferedBytes))
}

// countCopies moves a count of the bytes in edited copies of a body.
func (b *buffer) countCopies(s *Server, copies *int, bytes int) (withinItsShare bool) {
	more := bytes - *copies
	if more == 0 {
		return true
	}
	*copies = bytes
	held, total := s.hold(b.holder, more)
	return more < 0 || withinShare(b.charged+bytes, held, total, s.limits.Load())
}

// holdCopies is countCopies, unless the copies would take the body's tenant past its share. Those that are
// refused don't count, or a client that is slow to read its refusals could keep out the other tenants.
func (b *buffer) holdCopies(s *Server, copies *int, bytes int) *http1.Error {
	before := *copies
	if b.countCopies(s, copies, bytes) {
		return nil
	}
	b.countCopies(s, copies, before)
	return s.errShare()
}

func (s *Server) errShare() *http1.Error {
	return &http1.Error{Status: 429, Cause: fmt.Sprintf(
		"this key's tenant holds its share of the limit of %d bytes for all buffered requests", s.limits.Load().BufferedBytes)}
}
