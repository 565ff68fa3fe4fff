// Package kvevents keeps a token index equal to an engine's cache, from the KV events that vLLM and SGLang
// publish over ZMQ. Where it can't be sure, it forgets: the index may lack blocks, and then says so.
package kvevents

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"github.com/go-zeromq/zmq4"

	"warmpath/scheduler/prefix"
)

// Waits between attempts to connect or bind.
const (
	firstRetry = 50 * time.Millisecond
	lastRetry  = time.Second
)

// connecting is the status until the first attempt has ended.
const connecting = "connecting"

// Options describes one publisher. Addresses are tcp://HOST:PORT or ipc://PATH, as for rank 0.
type Options struct {
	Connect string // where the engine has bound its publisher, or else
	Bind    string // where the engine connects to
	Replay  string // the engine's replay endpoint, if it has one
	Topic   string // a prefix of the topics to take; empty takes all
	Rank    int    // the data-parallel rank, which is added to each port

	Index *prefix.TokenIndex
	// OnCacheLost is called, from Run, when events show that the engine has restarted or emptied its cache.
	OnCacheLost func()

	Logger  *slog.Logger
	Metrics *metrics.Set // may be shared: the counters are sums over subscribers
}

// Validate checks the addresses.
func (o Options) Validate() error {
	_, _, err := o.addresses()
	return err
}

// Address is where the rank's events come from, or "" if the options are invalid.
func (o Options) Address() string {
	live, _, err := o.addresses()
	if err != nil {
		return ""
	}
	return live.String()
}

func (o Options) addresses() (live, replay address, err error) {
	if (o.Connect == "") == (o.Bind == "") {
		return live, replay, errors.New("KV events need either connect (the engine's endpoint has a * or is ipc://) or bind (it names this host)")
	}
	if live, err = parseAddress(cmp.Or(o.Connect, o.Bind), o.Rank, o.Bind != ""); err == nil && o.Replay != "" {
		replay, err = parseAddress(o.Replay, o.Rank, false)
	}
	return live, replay, err
}

// Subscriber follows one publisher.
type Subscriber struct {
	opts   Options
	live   address
	mirror mirror // used by Run's goroutine alone
	// problem is why no publisher is connected, or nil. Written by Run and its accepting goroutine.
	problem atomic.Pointer[string]
}

// New returns a subscriber that does nothing until Run.
func New(opts Options) (*Subscriber, error) {
	live, replay, err := opts.addresses()
	if err != nil {
		return nil, err
	}
	if opts.Index == nil {
		return nil, errors.New("KV events need an index to feed")
	}
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler)).With("kv_events", live.target)
	if opts.Metrics == nil {
		opts.Metrics = metrics.NewSet()
	}
	if opts.OnCacheLost == nil {
		opts.OnCacheLost = func() {}
	}
	s := &Subscriber{opts: opts, live: live}
	s.mirror = mirror{Options: &s.opts, replayAddress: replay, group: noGroup}
	s.problem.Store(new(connecting))
	return s, nil
}

// Status says in a few words how well the index is known.
func (s *Subscriber) Status() string {
	if problem := s.problem.Load(); problem != nil {
		return *problem
	}
	coverage := s.opts.Index.Coverage()
	if coverage == prefix.CoverageNone {
		return "connected, no events yet"
	}
	return fmt.Sprintf("%v, %d blocks", coverage, s.opts.Index.Blocks())
}

// Connecting reports whether the first attempt to connect is still under way.
func (s *Subscriber) Connecting() bool { return s.Status() == connecting }

// Connected reports whether a publisher has accepted the subscription and is still there.
func (s *Subscriber) Connected() bool { return s.problem.Load() == nil }

// Run follows the publisher until ctx ends, through any number of failures.
func (s *Subscriber) Run(ctx context.Context) {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	next := s.dial
	if s.opts.Bind != "" {
		accepted := make(chan *socket)
		helpers.Go(func() { s.retry(ctx, func() error { return s.accept(ctx, accepted) }) })
		next = func(ctx context.Context) (*socket, error) {
			select {
			case sock := <-accepted:
				return sock, nil
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		}
	}
	s.retry(ctx, func() error {
		sock, err := next(ctx)
		if err != nil {
			return err
		}
		return fmt.Errorf("disconnected: %w", s.follow(ctx, sock))
	})
}

// retry repeats attempt, and logs a failure unless it is the same as the last.
func (s *Subscriber) retry(ctx context.Context, attempt func() error) {
	var logged time.Time
	for wait := firstRetry; ; wait = min(2*wait, lastRetry) {
		start := time.Now()
		problem := attempt().Error()
		if ctx.Err() != nil {
			return
		}
		if before := s.problem.Swap(&problem); (before == nil || *before != problem) && time.Since(logged) > 10*time.Second {
			s.opts.Logger.Warn("no KV events; routing by text affinity", "cause", problem)
			logged = time.Now()
		}
		if time.Since(start) > exchangeTimeout {
			wait = firstRetry
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

func (s *Subscriber) subscribe(ctx context.Context, conn net.Conn) (*socket, error) {
	return open(ctx, conn, zmq4.Sub, append([]byte{1}, s.opts.Topic...))
}

func (s *Subscriber) dial(ctx context.Context) (*socket, error) {
	conn, err := s.live.dial(ctx)
	if err != nil {
		return nil, err
	}
	return s.subscribe(ctx, conn)
}

// accept passes on publishers that connect. A newer one displaces the last, whose host may have died silently.
func (s *Subscriber) accept(ctx context.Context, accepted chan<- *socket) error {
	listener, err := s.live.listen(ctx)
	if err != nil {
		return err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	s.problem.Store(new("waiting for the engine to connect"))
	var last *socket
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		sock, err := s.subscribe(ctx, conn)
		if err != nil {
			s.opts.Logger.Debug("refused a connection that is not a publisher's", "cause", err)
			continue
		}
		if last != nil {
			last.close()
		}
		select {
		case accepted <- sock:
			last = sock
		case <-ctx.Done():
			sock.close()
			return ctx.Err()
		}
	}
}

// follow applies a connection's messages until it fails. While a batch is applied or replayed, later ones wait in
// the publisher's own queue.
func (s *Subscriber) follow(ctx context.Context, sock *socket) error {
	defer sock.close()
	defer s.opts.Index.Unfollow()
	s.problem.Store(nil)
	s.mirror.connected(ctx)
	for {
		m, err := sock.receive(false)
		if err != nil {
			s.mirror.count("disconnects_total")
			return err
		}
		s.mirror.live(ctx, m)
	}
}
