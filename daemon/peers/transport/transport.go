// Package transport carries the frames of package peers over gRPC, on one stream for each link.
package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"warmpath/daemon/peers"
	"warmpath/daemon/peers/wire"
)

const (
	maxConnections = 2048
	maxHeaderBytes = 16 << 10
	// idleTimeout bounds a handshake, and a connection that has no stream.
	idleTimeout = 5 * time.Second
)

// A Transport makes and takes one balancer's connections.
type Transport struct {
	credentials func() Credentials
	server      *grpc.Server
	ctx         context.Context
	cancel      context.CancelFunc
	running     sync.WaitGroup
}

// New takes the credentials in force, which it asks for at each connection. Whether they have TLS must not change.
func New(current func() Credentials) *Transport {
	opts := []grpc.ServerOption{
		grpc.ForceServerCodec(frames{}), grpc.MaxRecvMsgSize(wire.MaxFrameBytes), grpc.MaxConcurrentStreams(1), grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.StaticStreamWindowSize(windowBytes), grpc.StaticConnWindowSize(windowBytes), grpc.WaitForHandlers(true),
		grpc.ConnectionTimeout(idleTimeout), grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: idleTimeout}),
	}
	if current().CertFile != "" {
		forClient := func(*tls.ClientHelloInfo) (*tls.Config, error) { return current().serverTLS() }
		opts = append(opts, grpc.Creds(credentials.NewTLS(&tls.Config{GetConfigForClient: forClient})))
	}
	t := &Transport{credentials: current, server: grpc.NewServer(opts...)}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

// Serve begins to give accept the followers that authenticate. Closing the listener leaves their streams open.
func (t *Transport) Serve(listener net.Listener, accept func(peers.Conn) peers.Receiver) {
	link := linkStream
	link.Handler = func(_ any, s grpc.ServerStream) error { return t.serve(s, accept) }
	t.server.RegisterService(&grpc.ServiceDesc{ServiceName: serviceName, Streams: []grpc.StreamDesc{link}}, nil)
	t.running.Go(func() { _ = t.server.Serve(netutil.LimitListener(listener, maxConnections)) })
}

func (t *Transport) serve(s grpc.ServerStream, accept func(peers.Conn) peers.Receiver) error {
	if !t.credentials().accepts(metadata.ValueFromIncomingContext(s.Context(), "authorization")) {
		return status.Error(codes.Unauthenticated, "it refused this balancer's peers.token")
	}
	q := newQueue(s.Context())
	receiver := accept(q)
	// Only this handler's return interrupts a read or a write, so it does neither.
	t.running.Go(func() { q.write(s) })
	t.running.Go(func() {
		err := read(s, receiver)
		q.Close(err)
		receiver.Closed(err)
	})
	<-q.ctx.Done()
	return status.Error(codes.Aborted, context.Cause(q.ctx).Error())
}

// Dial is for peers.Options.
func (t *Transport) Dial(address string, r peers.Receiver) peers.Conn {
	q := newQueue(t.ctx)
	t.running.Go(func() {
		err := t.follow(address, q, r)
		q.Close(err)
		if err = context.Cause(q.ctx); errors.Is(err, io.EOF) {
			r.Closed(nil)
		} else {
			r.Closed(errors.New(status.Convert(err).Message()))
		}
	})
	return q
}

func (t *Transport) follow(address string, q *queue, r peers.Receiver) error {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return err
	}
	ctx, own, security := q.ctx, t.credentials(), insecure.NewCredentials()
	if len(own.Tokens) > 0 {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+own.Tokens[0])
	}
	if own.CertFile != "" {
		config, err := own.clientTLS(host)
		if err != nil {
			return err
		}
		security = credentials.NewTLS(config)
	}
	client, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(security), grpc.WithNoProxy(), grpc.WithDisableRetry(),
		grpc.WithStaticStreamWindowSize(windowBytes), grpc.WithStaticConnWindowSize(windowBytes), grpc.WithMaxHeaderListSize(maxHeaderBytes))
	if err != nil {
		return err
	}
	defer client.Close()
	s, err := client.NewStream(ctx, &linkStream, "/"+serviceName+"/"+linkStream.StreamName, grpc.ForceCodec(frames{}), grpc.MaxCallRecvMsgSize(wire.MaxFrameBytes))
	if err != nil {
		return err
	}
	t.running.Go(func() { q.write(s) })
	return read(s, r)
}

// Close ends every connection, and waits for their Receivers. Dial must no longer be called.
func (t *Transport) Close() {
	t.cancel()
	t.server.Stop()
	t.running.Wait()
}
