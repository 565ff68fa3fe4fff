// Package h2 serves HTTP/2 clients on the standard library's server.
//
// Package edge accepts their connections, ends their TLS and knows them by their preface. This package
// gives each stream back to it as a request, so one set of limits and one handler serve both protocols.
package h2

import (
	"context"
	"log"
	"log/slog"
	"net/http"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/l7/edge"
	"warmpath/l7/http1"
)

// Protocol is HTTP/2's name in ALPN.
const Protocol = "h2"

const (
	maxStreams = 1000
	// windowBytes is how much of their bodies a connection's requests may have on the way.
	windowBytes = 1 << 20
	// maxFrameBytes is also the size of a buffer that a connection keeps.
	maxFrameBytes = 32 << 10
	// noticeTime is how long a request may take to cross the first GOAWAY.
	noticeTime = 2 * time.Second
)

// Server serves the sessions of an edge.Server.
type Server struct {
	errorLog    *log.Logger
	connections *metrics.Gauge
	requests    *metrics.Counter
}

// New registers its metrics in set.
func New(logger *slog.Logger, set *metrics.Set) *Server {
	return &Server{
		// The library only logs what clients do wrong.
		errorLog:    slog.NewLogLogger(logger.Handler(), slog.LevelDebug),
		connections: set.GetOrCreateGauge("warmpath_http2_connections", nil),
		requests:    set.GetOrCreateCounter("warmpath_http2_requests_total"),
	}
}

// Serve is an edge.Options.HTTP2. Each session has an http.Server of its own, because only a whole
// one can be shut down. It has no timeouts, since the edge keeps those.
func (s *Server) Serve(session *edge.Session) {
	s.connections.Inc()
	defer s.connections.Dec()
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.requests.Inc()
			serveStream(session, w, r)
		}),
		Protocols: new(http.Protocols),
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, MaxReadFrameSize: maxFrameBytes,
			MaxReceiveBufferPerConnection: windowBytes, MaxReceiveBufferPerStream: windowBytes,
		},
		// With room to spare, it is the edge that refuses a long head, and in the API's envelope.
		MaxHeaderBytes: 2 * http1.MaxHeadBytes,
		ErrorLog:       s.errorLog,
		// The library would answer "OPTIONS *" itself, outside the limits and the log.
		DisableGeneralOptionsHandler: true,
	}
	server.Protocols.SetUnencryptedHTTP2(true)
	client := &conn{socket: session, peer: session.Peer()}
	// This returns as soon as the connection has a goroutine.
	_ = server.Serve(&listener{next: client})

	select {
	case <-session.Done():
		return
	case <-session.Retired():
	}
	client.giveNotice()
	noWait, cancel := context.WithCancel(context.Background())
	cancel()
	for {
		select {
		case <-session.Done():
			return
		case <-time.After(noticeTime):
			// This sends the last GOAWAY, once. It is repeated for a client that has yet to finish its preface.
			_ = server.Shutdown(noWait)
		}
	}
}
