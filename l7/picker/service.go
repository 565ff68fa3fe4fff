package picker

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"

	"golang.org/x/net/netutil"
	"google.golang.org/grpc"
)

// maxConnections keeps one listener from using up the descriptors. Envoy opens one for each of its threads.
const maxConnections = 10_000

// A service is a gRPC server on its listener, which it can leave without failing a call.
type service struct {
	net.Listener
	server *grpc.Server
	// starting counts the loop that accepts, and each connection that gRPC has yet to read from.
	starting sync.WaitGroup
}

func startService(server *grpc.Server, listener net.Listener, logger *slog.Logger) *service {
	s := &service{Listener: netutil.LimitListener(listener, maxConnections), server: server}
	s.starting.Go(func() {
		if err := server.Serve(s); !errors.Is(err, net.ErrClosed) {
			logger.Error("a listener of the picker failed", "address", listener.Addr().String(), "cause", err)
		}
	})
	return s
}

// Accept implements net.Listener.
func (s *service) Accept() (net.Conn, error) {
	conn, err := s.Listener.Accept()
	if err != nil {
		return nil, err
	}
	s.starting.Add(1)
	return &startingConn{conn, sync.OnceFunc(s.starting.Done)}, nil
}

// stop sends GOAWAY and waits for the open calls. If ctx ends first, it calls beforeCut and cuts them. s may be nil.
func (s *service) stop(ctx context.Context, beforeCut func()) {
	if s == nil {
		return
	}
	// GracefulStop would drop a connection that it has accepted but not begun, and with it a request.
	s.Close()
	s.starting.Wait()
	cut := make(chan struct{})
	spare := context.AfterFunc(ctx, func() {
		defer close(cut)
		beforeCut()
		s.server.Stop()
	})
	s.server.GracefulStop()
	if !spare() {
		<-cut
	}
}

type startingConn struct {
	net.Conn
	started func()
}

func (c *startingConn) Read(p []byte) (int, error) {
	c.started()
	return c.Conn.Read(p)
}

func (c *startingConn) Close() error {
	c.started()
	return c.Conn.Close()
}
