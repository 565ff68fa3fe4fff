package engine

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"warmpath/benchmarks/engine/publish"
)

// Server is an Engine on a socket of its own.
type Server struct {
	*Engine
	URL  string // http://host:port, or unix:PATH
	Addr string

	network     string
	connections atomic.Int64

	lifecycle sync.Mutex
	stop      func() // nil while the server is down
	events    *publish.Options
}

// Start serves a new engine on opts.Listen.
func Start(opts Options) (*Server, error) {
	s := &Server{Engine: New(opts), network: "tcp", events: opts.Events, Addr: cmp.Or(opts.Listen, "127.0.0.1:0")}
	if path, ok := strings.CutPrefix(opts.Listen, "unix:"); ok {
		s.network, s.Addr = "unix", path
	}
	if opts.Events != nil {
		first, err := OffsetEvents(*opts.Events, opts.FirstRank)
		if err != nil {
			return nil, err
		}
		s.events = &first
	}
	if err := s.serve(); err != nil {
		return nil, err
	}
	return s, nil
}

// TB is the part of testing.TB that StartFor uses.
type TB interface {
	Helper()
	Cleanup(func())
	Fatal(...any)
}

// StartFor starts an engine that lives as long as the test. A zero Timing means Fast here.
func StartFor(t TB, opts Options) *Server {
	t.Helper()
	fast := Fast()
	opts.Timing.PrefillRate = cmp.Or(opts.Timing.PrefillRate, fast.PrefillRate)
	opts.Timing.DecodeStep = cmp.Or(opts.Timing.DecodeStep, fast.DecodeStep)
	s, err := Start(opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// Close drops the listener and every connection, as killing the process would.
func (s *Server) Close() {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	s.halt()
}

// Restart closes the server if it is up, and serves on the same address with the state of a new process.
func (s *Server) Restart() error {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	s.halt()
	s.Reboot()
	return s.serve()
}

// Connections returns how many connections have been accepted.
func (s *Server) Connections() int { return int(s.connections.Load()) }

func (s *Server) halt() {
	if s.stop != nil {
		s.stop()
		s.stop = nil
	}
}

func (s *Server) serve() error {
	listener, err := net.Listen(s.network, s.Addr)
	if err != nil {
		return fmt.Errorf("start the engine: %w", err)
	}
	stopPublishers, err := s.startPublishers()
	if err != nil {
		listener.Close()
		return err
	}
	if s.URL == "" {
		s.Addr = listener.Addr().String()
		if s.URL = "http://" + s.Addr; s.network == "unix" {
			s.URL = "unix:" + s.Addr
		}
	}
	// The base context reaches WebSocket sessions, which closing the server does not.
	ctx, cancel := context.WithCancel(context.Background())
	server := &http.Server{
		Handler:           s.Engine,
		IdleTimeout:       cmp.Or(s.opts.KeepAlive, 5*time.Second),
		ReadHeaderTimeout: time.Minute,
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
			s.connections.Add(1)
			return context.WithValue(ctx, servedKey{}, new(atomic.Int64))
		},
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // it returns once closed
	s.stop = func() {
		// Connections go first: a handler that returned before that would end its stream properly.
		_ = server.Close()
		cancel()
		serving.Wait()
		stopPublishers()
	}
	return nil
}

// servedKey finds a connection's count of requests.
type servedKey struct{}

// onReusedConnection counts a request, and reports whether its connection has carried one before.
func onReusedConnection(ctx context.Context) bool {
	served, ok := ctx.Value(servedKey{}).(*atomic.Int64)
	return ok && served.Add(1) > 1
}
