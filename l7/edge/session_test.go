package edge

import (
	"context"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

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

// openSession returns a session whose client reads nothing.
func openSession(t *testing.T, limits Limits) (*Session, *client) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	sessions := make(chan *Session, 1)
	server, err := Start(Options{Handler: new(echo), Listeners: []net.Listener{listener}, Limits: limits, HTTP2: func(s *Session) {
		sessions <- s
		<-s.Done()
	}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Shutdown(context.Background(), 0) })
	client := (&fixture{t: t, addr: listener.Addr().String()}).dial(prefaceHead)
	return <-sessions, client
}

type collected struct{ strings.Builder }

func (*collected) Head(int, []byte, int64) {}

func (c *collected) Write(p []byte) error {
	_, err := c.Builder.Write(p)
	return err
}

func TestSubstreamHasGivenUpItsPlaceWhenItsResponseEnds(t *testing.T) {
	session, _ := openSession(t, Limits{Connections: 1})
	for i := range 5000 {
		sub, response := session.Open(), new(collected)
		sub.Feed([]byte("GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"))
		whole := sub.Copy(response)
		sub.Close()
		if !whole || !strings.HasPrefix(response.String(), "HTTP/1.1 200") {
			t.Fatalf("request %d got %q", i, response)
		}
	}
}

func TestStopLetsASubstreamBringItsHead(t *testing.T) {
	session, _ := openSession(t, Limits{})
	sub, response := session.Open(), new(collected)
	defer sub.Close()
	sub.conn.server.draining.Store(true)
	sub.conn.expire(time.Now().Add(time.Millisecond))
	sub.Feed([]byte("GET / HTTP/1.1\r\nHost: a\r\n\r\n"))
	if !sub.Copy(response) || !strings.HasPrefix(response.String(), "HTTP/1.1 200") {
		t.Errorf("got %q", response)
	}
}

func TestRetiredSessionOutlastsAPauseAndASlowLastWrite(t *testing.T) {
	const size = 32 << 20
	session, client := openSession(t, Limits{WriteTimeout: time.Hour})
	c := session.conn
	written := make(chan error)
	go func() {
		_, err := session.Write(make([]byte, size))
		written <- err
	}()
	// The test's own times lie ahead, so that the server's sweep ends nothing.
	later := time.Now().Add(10 * time.Minute)
	polltest.Eventually(t, "the write to wait", func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.blocked {
			session.retire(time.Now())
			session.expire(later, c.server.Limits())
		}
		return c.blocked
	})
	if session.ctx.Err() != nil {
		t.Error("the session ended with a write under way")
	}
	if _, err := io.CopyN(io.Discard, client, size); err != nil || <-written != nil {
		t.Fatalf("the write was lost: %v", err)
	}
	c.postpone(10*time.Minute, later)
	if c.expire(later); session.ctx.Err() != nil {
		t.Error("a pause of this process ended the session")
	}
	if c.expire(later.Add(2 * lingerTime)); session.ctx.Err() == nil {
		t.Error("the session outlasts its time")
	}
}
