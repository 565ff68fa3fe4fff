// Package picker chooses engines for Envoy, as the endpoint picker of an InferencePool.
//
// Envoy opens one ext_proc stream for each request. The router plans the request and leases an
// endpoint (request.go), Envoy sends it there, and the response is watched on its way back
// (response.go). The lease ends with the response, or with the stream (exchange.go).
package picker

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/tap"

	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/record"
	"warmpath/l7/router"
	"warmpath/l7/tracing"
)

// ServiceName is the gRPC service that Envoy calls, and one of the names that health checks may ask for.
const ServiceName = "envoy.service.ext_proc.v3.ExternalProcessor"

const (
	// Fixed windows spare a ping for each burst of data. A stream's also bounds what can wait unread.
	streamWindowBytes, connectionWindowBytes = 256 << 10, 16 << 20
	// socketBufferBytes lets a piece of a body move in one system call.
	socketBufferBytes = 128 << 10
	// A gateway that has vanished sends no FIN. It is pinged after this much silence, and has as long to answer.
	pingAfter = 10 * time.Second
	// handshakeTimeout also bounds how long a silent connection can delay a shutdown.
	handshakeTimeout = 10 * time.Second
	// keptGoroutines serve streams with stacks that have grown already. Further streams get new ones.
	keptGoroutines = 64
)

// Options configure a Server. Logger and Metrics may be nil.
type Options struct {
	Router   *router.Router
	Recorder *record.Recorder
	Tracer   *tracing.Tracer
	// Edge has the limits on requests, and the count of buffered bytes, which the proxy shares.
	Edge *edge.Server
	// Listener takes Envoy's streams and health checks. The server closes it.
	Listener net.Listener
	// TLS, if set, is spoken on Listener.
	TLS *tls.Config
	// HealthListener, if set, takes health checks alone, without TLS as the kubelet needs. The server closes it.
	HealthListener net.Listener
	Logger         *slog.Logger
	Metrics        *metrics.Set
}

// Server is the endpoint picker. Stop or HandOver must follow Start.
type Server struct {
	opts         Options
	main, probes *service
	health       health
	plans        sync.Pool

	// objectives is written by SetObjectives.
	objectives atomic.Pointer[map[string]string]
	// open counts the streams, and is written by each.
	open atomic.Int64
	// cutting is set once a shutdown has run out of time.
	cutting atomic.Bool
	// warnedAt is when a protocol error was last logged, in Unix seconds.
	warnedAt atomic.Int64

	panics, protocolErrors, servedElsewhere *metrics.Counter
}

// Start begins to serve.
func Start(opts Options) *Server {
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	set := cmp.Or(opts.Metrics, metrics.NewSet())
	s := &Server{
		opts: opts, health: health{router: opts.Router, closed: make(chan struct{})},
		panics:          set.GetOrCreateCounter("warmpath_panics_total"),
		protocolErrors:  set.GetOrCreateCounter("warmpath_picker_protocol_errors_total"),
		servedElsewhere: set.GetOrCreateCounter("warmpath_picker_served_elsewhere_total"),
	}
	set.GetOrCreateGauge("warmpath_picker_streams", func() float64 { return float64(s.open.Load()) })
	s.plans.New = func() any { return new(router.Plan) }
	s.SetObjectives(nil)

	server := grpc.NewServer(s.serverOptions()...)
	server.RegisterService(&grpc.ServiceDesc{ServiceName: ServiceName, Streams: []grpc.StreamDesc{{
		StreamName: "Process", ClientStreams: true, ServerStreams: true,
		Handler: func(_ any, stream grpc.ServerStream) error { return s.process(stream) },
	}}}, nil)
	grpc_health_v1.RegisterHealthServer(server, &s.health)
	s.main = startService(server, opts.Listener, opts.Logger)
	if opts.HealthListener != nil {
		server := grpc.NewServer(grpc.ConnectionTimeout(handshakeTimeout), grpc.MaxRecvMsgSize(1<<10), grpc.MaxConcurrentStreams(16))
		grpc_health_v1.RegisterHealthServer(server, &s.health)
		s.probes = startService(server, opts.HealthListener, opts.Logger)
	}
	return s
}

// cancelKey finds the function that ends a stream, and with it any wait for Envoy.
type cancelKey struct{}

func (s *Server) serverOptions() []grpc.ServerOption {
	options := []grpc.ServerOption{
		grpc.ForceServerCodecV2(newCodec()), experimental.BufferPool(bufferPool{}),
		grpc.StaticStreamWindowSize(streamWindowBytes), grpc.StaticConnWindowSize(connectionWindowBytes),
		grpc.ReadBufferSize(socketBufferBytes), grpc.WriteBufferSize(socketBufferBytes),
		// A filter before ours may have buffered the whole body, which then comes as one message.
		grpc.MaxRecvMsgSize(s.opts.Edge.Limits().BodyBytes + 1<<20), grpc.MaxHeaderListSize(http1.MaxHeadBytes),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingAfter, Timeout: pingAfter}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.ConnectionTimeout(handshakeTimeout), grpc.NumStreamWorkers(keptGoroutines), grpc.WaitForHandlers(true),
		grpc.InTapHandle(func(ctx context.Context, _ *tap.Info) (context.Context, error) {
			ctx, cancel := context.WithCancel(ctx)
			return context.WithValue(ctx, cancelKey{}, cancel), nil
		}),
	}
	if s.opts.TLS != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(s.opts.TLS)))
	}
	return options
}

// SetObjectives maps the names of objectives to low, normal or high. The map must not be changed afterwards.
func (s *Server) SetObjectives(objectives map[string]string) { s.objectives.Store(&objectives) }

// Stop fails readiness, and serves on for notice so that gateways can turn to another picker. It then
// takes no more streams, and lets the open ones finish until ctx ends. It returns an error if it had to cut some.
func (s *Server) Stop(ctx context.Context, notice time.Duration) error {
	s.health.stopping.Store(true)
	select {
	case <-time.After(notice):
	case <-ctx.Done():
	}
	close(s.health.closed)
	// Liveness holds until the last response has ended.
	defer s.probes.stop(ctx, func() {})
	return s.drain(ctx)
}

// HandOver is Stop for when another process serves the same sockets. Readiness must not fail, since it is that of both.
func (s *Server) HandOver(ctx context.Context) error {
	close(s.health.closed)
	var stopping sync.WaitGroup
	defer stopping.Wait()
	stopping.Go(func() { s.probes.stop(ctx, func() {}) })
	return s.drain(ctx)
}

func (s *Server) drain(ctx context.Context) error {
	var cut int64
	s.main.stop(ctx, func() {
		s.cutting.Store(true)
		cut = s.open.Load()
	})
	if cut > 0 {
		return fmt.Errorf("cut %d unfinished requests of gateways: %w", cut, ctx.Err())
	}
	return nil
}
