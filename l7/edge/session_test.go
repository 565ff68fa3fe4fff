package edge

import (
	"context"
	"io"
	"net"
	"strings"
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

func TestShutdownCountsEachRequestOfTheSessionsThatItCuts(t *testing.T) {
	const sessions, requests = 8, 4
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	handler := new(echo)
	server, err := Start(Options{Handler: handler, Listeners: []net.Listener{listener}, HTTP2: func(s *Session) {
		for range requests {
			sub := s.Open()
			defer sub.Close()
			sub.Feed([]byte("GET /wait HTTP/1.1\r\nHost: a\r\n\r\n"))
		}
		<-s.Done()
	}})
	if err != nil {
		t.Fatal(err)
	}
	for range sessions {
		(&fixture{t: t, addr: listener.Addr().String()}).dial(prefaceHead)
	}
	polltest.Eventually(t, "the requests", func() bool { return handler.waiting.Load() == sessions*requests })
	overdue, expire := context.WithCancel(t.Context())
	expire()
	if err := server.Shutdown(overdue, 0); err == nil || !strings.HasPrefix(err.Error(), "cut 32 unfinished") {
		t.Errorf("got %v", err)
	}
}
