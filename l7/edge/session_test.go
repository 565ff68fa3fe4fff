package edge

import (
	"context"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"warmpath/guards/polltest"
)

type countedSteering struct{ open, settled atomic.Int32 }

func (s *countedSteering) Opened(int)          { s.open.Add(1) }
func (s *countedSteering) Settled(int)         { s.settled.Add(1) }
func (s *countedSteering) Closed(int)          { s.open.Add(-1) }
func (s *countedSteering) AddStreams(_, _ int) {}

func TestSessionSettlesOnceHoweverManyRequestsItBrings(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var steering countedSteering
	server, err := Start(Options{Handler: new(echo), Listeners: []net.Listener{listener}, Steering: &steering, HTTP2: func(s *Session) {
		for range 3 {
			s.Open().Close()
		}
	}})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = server.Shutdown(context.Background(), 0) }()
	client := (&fixture{t: t, addr: listener.Addr().String()}).dial(prefaceHead)
	if _, err := io.ReadAll(client); err != nil {
		t.Fatal(err)
	}
	client.Close()
	polltest.Eventually(t, "the connection to end", func() bool { return server.Connections() == 0 })
	if open, settled := steering.open.Load(), steering.settled.Load(); open != 0 || settled != 1 {
		t.Errorf("steering counts %d open connections, and %d that settled", open, settled)
	}
}
