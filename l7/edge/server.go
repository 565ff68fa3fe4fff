// Package edge accepts clients with netpoll, and turns their bytes into whole requests.
//
// netpoll reads a socket as fast as it fills, so nothing here ever blocks in its callbacks. They
// only move bytes into bounded buffers; a request is served after the callback has returned.
package edge

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/guards/quota"
	"warmpath/l7/forwarded"
	"warmpath/l7/http1"
	"warmpath/l7/rawio"
)

// surge is how many connections it takes for their end to be worth returning memory.
const surge = 1000

// Handler answers requests.
type Handler interface {
	// Screen looks at a head whose body has not arrived yet, and must not block. If it says no,
	// the body is not read, and Serve is called without it.
	Screen(r *Request) bool
	// Serve answers one request, including one that could not be read.
	Serve(c *Conn, r *Request) Next
}

// Next is what a handler wants done with its connection.
type Next uint8

const (
	// Close ends the request and the connection.
	Close Next = iota
	// KeepAlive ends the request, and waits for another. Conn.KeepAlive must have allowed it.
	KeepAlive
	// Suspend leaves the request open, with no goroutine, until the handler calls Conn.Resume.
	Suspend
)

// A Continuation is the rest of a suspended request's Serve.
type Continuation interface{ Continue() Next }

// Steering is told what each worker holds. *steer.Group describes the methods.
type Steering interface {
	Opened(worker int)
	Settled(worker int)
	Closed(worker int)
	AddStreams(worker, n int)
}

// Limits bound what clients can take. Zero values mean the defaults.
type Limits struct {
	// BodyBytes is the largest request body. The default is 64 MiB.
	BodyBytes int
	// BufferedBytes caps all request bytes held at once. The default is 1 GiB, or four of the
	// largest bodies if that is more.
	BufferedBytes int
	// Connections caps open client connections. The default is 100,000.
	Connections int
	// Shared keeps each of Options.Tenant's tenants to a share of those two.
	Shared bool
	// HeadTimeout is the time allowed for a request's headers, and for a TLS handshake.
	// The default is 30 s.
	HeadTimeout time.Duration
	// BodyTimeout is the time allowed for a whole request body. The default is 5 min.
	BodyTimeout time.Duration
	// IdleTimeout closes a connection that is between requests. The default is 2 min.
	IdleTimeout time.Duration
	// WriteTimeout closes a connection whose client has stopped reading. The default is 1 min.
	WriteTimeout time.Duration
}

// WithDefaults fills in every zero value.
func (l Limits) WithDefaults() Limits {
	l.BodyBytes = cmp.Or(l.BodyBytes, 64<<20)
	l.BufferedBytes = cmp.Or(l.BufferedBytes, max(1<<30, 4*l.BodyBytes))
	l.Connections = cmp.Or(l.Connections, 100_000)
	l.HeadTimeout = cmp.Or(l.HeadTimeout, 30*time.Second)
	l.BodyTimeout = cmp.Or(l.BodyTimeout, 5*time.Minute)
	l.IdleTimeout = cmp.Or(l.IdleTimeout, 2*time.Minute)
	l.WriteTimeout = cmp.Or(l.WriteTimeout, time.Minute)
	return l
}

// Options configure a Server. Only Handler is required.
type Options struct {
	Handler Handler
	// HTTP2, if set, serves each connection that begins with that protocol's preface, until its Session is done.
	HTTP2 func(*Session)
	// Tenant returns the holdings of the tenant whose key a head has, or nil. It must not block.
	Tenant func(*http1.Request) *quota.Holdings
	// Listeners are the workers' sockets. The server closes them.
	Listeners []net.Listener
	Steering  Steering
	// TLS, if set, is spoken on every connection.
	TLS *tls.Config
	// ProxySenders is the first value of Server.SetProxySenders.
	ProxySenders forwarded.Proxies
	Limits       Limits
	Logger       *slog.Logger
	Metrics      *metrics.Set
}

// Server serves HTTP/1.x on a set of listeners, and the requests that Options.HTTP2 brings back.
type Server struct {
	opts    Options
	workers []*worker
	runners runners
	// limits is written by SetLimits.
	limits atomic.Pointer[Limits]
	// proxySenders is written by SetProxySenders.
	proxySenders atomic.Pointer[forwarded.Proxies]
	// buffered counts the request bytes held, and is written by every buffer.
	buffered atomic.Int64
	// busySessions counts those with open requests, and is written by each.
	busySessions atomic.Int64
	// draining and idleGrace are written by Shutdown.
	draining  atomic.Bool
	idleGrace atomic.Int64

	mu     sync.Mutex
	conns  map[*Conn]struct{}
	shares shares

	stopSweeping context.CancelFunc
	background   sync.WaitGroup

	accepted, acceptErrors, timeouts *metrics.Counter
}

// Start begins to accept on the listeners. Shutdown undoes it.
func Start(opts Options) (*Server, error) {
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	opts.Metrics = cmp.Or(opts.Metrics, metrics.NewSet())
	if err := configureNetpoll(); err != nil {
		return nil, fmt.Errorf("configure netpoll: %w", err)
	}
	s := &Server{
		opts:         opts,
		conns:        map[*Conn]struct{}{},
		accepted:     opts.Metrics.GetOrCreateCounter("warmpath_connections_total"),
		acceptErrors: opts.Metrics.GetOrCreateCounter("warmpath_accept_errors_total"),
		timeouts:     opts.Metrics.GetOrCreateCounter("warmpath_client_timeouts_total"),
	}
	s.SetLimits(opts.Limits)
	s.SetProxySenders(opts.ProxySenders)
	opts.Metrics.GetOrCreateGauge("warmpath_connections", func() float64 { return float64(s.Connections()) })
	opts.Metrics.GetOrCreateGauge("warmpath_buffered_request_bytes", func() float64 { return float64(s.buffered.Load()) })

	ctx, cancel := context.WithCancel(context.Background())
	s.stopSweeping = cancel
	s.background.Go(func() { s.sweepUntil(ctx) })
	for i, listener := range opts.Listeners {
		w, err := startWorker(s, i, listener)
		if err != nil {
			cancel()
			return nil, errors.Join(fmt.Errorf("start worker %d: %w", i, err), s.Shutdown(ctx, 0))
		}
		s.workers = append(s.workers, w)
	}
	return s, nil
}

// SetLimits applies to every request that begins later.
func (s *Server) SetLimits(l Limits) {
	l = l.WithDefaults()
	s.limits.Store(&l)
}

// Connections is the number of open client connections, as Limits.Connections counts them.
func (s *Server) Connections() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.count()
}

// count is Connections for a caller that holds mu.
func (s *Server) count() int { return len(s.conns) - int(s.busySessions.Load()) }

// Shutdown stops accepting, and lets the requests in progress finish until ctx ends. It returns
// an error if it had to cut some.
//
// Closing a kept-alive connection can cross its client's next request, so each gets idleGrace
// to send one more, which is answered with "Connection: close".
func (s *Server) Shutdown(ctx context.Context, idleGrace time.Duration) error {
	s.idleGrace.Store(int64(idleGrace))
	s.draining.Store(true)
	for _, w := range s.workers {
		w.stopAccepting()
	}
	for _, listener := range s.opts.Listeners {
		listener.Close()
	}
	cut := map[*Conn]bool{}
	last, period := time.Now(), time.Duration(0)
	for conns := s.list(); len(conns) > 0; conns = s.list() {
		last = sweep(conns, last, period)
		if ctx.Err() != nil {
			abort(conns, cut)
		}
		period = 10*time.Millisecond + time.Duration(len(conns))*50*time.Microsecond
		time.Sleep(period)
	}
	for _, w := range s.workers {
		w.close()
	}
	s.runners.dismiss(true)
	s.stopSweeping()
	s.background.Wait()
	if len(cut) > 0 {
		return fmt.Errorf("cut %d unfinished requests: %w", len(cut), ctx.Err())
	}
	return nil
}

// abort closes connections whatever they are doing, and adds those with a request to cut. All are
// looked at before any is closed, because a Session takes its requests with it.
func abort(conns []*Conn, cut map[*Conn]bool) {
	for _, c := range conns {
		if c.busy() {
			cut[c] = true
		}
	}
	for _, c := range conns {
		reset := c.busy()
		c.cancel()
		c.link.close(reset)
	}
}

func (s *Server) list() []*Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	conns := make([]*Conn, 0, len(s.conns))
	for c := range s.conns {
		conns = append(conns, c)
	}
	return conns
}

// sweep enforces the clients' timeouts, and returns the time. If it comes much more than a period
// after the last, this process was paused, and that is not counted against the clients.
func sweep(conns []*Conn, last time.Time, period time.Duration) (now time.Time) {
	now = time.Now()
	for _, c := range conns {
		if elapsed := now.Sub(last); elapsed > period+rawio.PauseThreshold {
			c.postpone(elapsed, now)
		}
		c.expire(now)
	}
	return now
}

// sweepUntil sweeps, which is cheaper than a timer for each request, and lets spare goroutines go.
func (s *Server) sweepUntil(ctx context.Context) {
	for peak, last := 0, time.Now(); ; {
		l := s.limits.Load()
		period := min(l.HeadTimeout, l.BodyTimeout, l.IdleTimeout, l.WriteTimeout, lingerTime) / 4
		period = max(period, 10*time.Millisecond)
		select {
		case <-ctx.Done():
			return
		case <-time.After(period):
			s.runners.dismiss(false)
			conns := s.list()
			last = sweep(conns, last, period)
			if peak = max(peak, len(conns)); peak >= surge && len(conns) < peak/4 {
				peak = 0
				shedPools()
			}
		}
	}
}

// shedPools is for when many clients have left at once. netpoll takes a buffer for each just to
// read its end, and the collector would count those as live, and let as much garbage pile up again.
// It takes two collections to empty a pool.
func shedPools() {
	runtime.GC()
	debug.FreeOSMemory()
}

// add registers a connection, and reports whether it is within the limit.
func (s *Server) add(c *Conn) bool {
	if c.substream() == nil {
		s.accepted.Inc()
	}
	if s.opts.Steering != nil {
		s.opts.Steering.Opened(c.worker.index)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns[c] = struct{}{}
	limits := s.limits.Load()
	if limits.Shared {
		s.shares.list(c, s.count()-limits.Connections)
	}
	return s.count() <= limits.Connections
}

func (s *Server) remove(c *Conn) {
	if s.opts.Steering != nil {
		s.opts.Steering.Closed(c.worker.index)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.conns, c)
	s.shares.unlist(c)
}
