package upstream

import (
	"context"
	"crypto/tls"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"warmpath/l7/rawio"
)

// maxIdle bounds the unused connections kept to one engine.
const maxIdle = 1024

// Pool keeps the connections to one engine alive between requests.
type Pool struct {
	address Address
	// tlsConfig is written by SetTLS.
	tlsConfig atomic.Pointer[tls.Config]

	mu sync.Mutex
	// idle is ordered by idleSince, oldest first.
	idle   []*Conn
	closed bool
}

// NewPool returns an empty pool.
func NewPool(address Address) *Pool { return &Pool{address: address} }

// Address is where the pool connects to.
func (p *Pool) Address() *Address { return &p.address }

// SetTLS sets the configuration of future TLS connections. Nil means the system's roots.
func (p *Pool) SetTLS(config *tls.Config) { p.tlsConfig.Store(config) }

// Idle returns the connection used last, or nil if none has been used since the given time.
func (p *Pool) Idle(since time.Time) *Conn {
	for {
		p.mu.Lock()
		last := len(p.idle) - 1
		if last < 0 {
			p.mu.Unlock()
			return nil
		}
		c := p.idle[last]
		p.idle[last], p.idle = nil, p.idle[:last]
		p.mu.Unlock()
		if c.idleSince.After(since) && c.quiet() {
			return c
		}
		c.Close()
	}
}

// Dial opens a new connection. A timeout that is noticed late was this process's own pause, and
// starts once more.
func (p *Pool) Dial(ctx context.Context, timeout time.Duration) (*Conn, error) {
	began := time.Now()
	c, err := p.dial(ctx, timeout)
	if err != nil && ctx.Err() == nil && time.Since(began) > timeout+rawio.PauseThreshold {
		return p.dial(ctx, timeout)
	}
	return c, err
}

func (p *Pool) dial(ctx context.Context, timeout time.Duration) (*Conn, error) {
	// A context that has had a child keeps a map, and the caller's lasts for its whole stream.
	limited, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	// A dial needs a deep stack, which the caller would otherwise keep while it waits for the answer.
	var c *Conn
	done := make(chan error)
	go func() {
		var err error
		c, err = p.address.dial(limited, p.tlsConfig.Load())
		done <- err
	}()
	select {
	case err := <-done:
		return c, err
	case <-ctx.Done():
		cancel()
		if <-done == nil {
			c.Close()
		}
		return nil, ctx.Err()
	}
}

// Put takes back a connection whose response was read to its very end, and that nothing can
// interrupt any more.
func (p *Pool) Put(c *Conn, now time.Time) {
	if !c.Uploaded() || c.uploadFailed || c.socket.lostWrite {
		c.Close()
		return
	}
	c.DropBuffer()
	c.idleSince, c.Reused, c.received = now, true, false
	p.mu.Lock()
	kept := !p.closed && len(p.idle) < maxIdle
	if kept {
		p.idle = append(p.idle, c)
	}
	p.mu.Unlock()
	if !kept {
		c.Close()
	}
}

// Prune closes the connections that have not been used since the given time.
func (p *Pool) Prune(since time.Time) {
	p.mu.Lock()
	n := 0
	for n < len(p.idle) && !p.idle[n].idleSince.After(since) {
		n++
	}
	old := slices.Clone(p.idle[:n])
	p.idle = slices.Delete(p.idle, 0, n)
	p.mu.Unlock()
	for _, c := range old {
		c.Close()
	}
}

// Close closes the idle connections now, and the others when they come back.
func (p *Pool) Close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.Prune(time.Now())
}
