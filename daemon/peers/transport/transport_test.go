package transport_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/daemon/daemontest"
	"warmpath/daemon/peers"
	"warmpath/daemon/peers/transport"
	"warmpath/daemon/peers/wire"
	"warmpath/guards/polltest"
)

// An end is a peers.Receiver for the test to read.
type end struct {
	frames chan []byte
	closed chan error
}

func newEnd() end { return end{make(chan []byte, 1024), make(chan error, 1)} }

func (e end) Receive(frame []byte) { e.frames <- bytes.Clone(frame) }
func (e end) Closed(cause error)   { e.closed <- cause }

// next gives the next frame as text, or why the connection has ended.
func (e end) next(t *testing.T) string {
	t.Helper()
	select {
	case frame := <-e.frames:
		return string(frame)
	case cause := <-e.closed:
		return fmt.Sprint("closed: ", cause)
	case <-time.After(polltest.Patience):
		t.Fatal("nothing came")
		return ""
	}
}

// An echo sends each frame back, but for one that asks it to hang up.
type echo struct{ conn peers.Conn }

func (echo) Closed(error) {}

func (e echo) Receive(frame []byte) {
	if string(frame) == "hang up" {
		e.conn.Close(errors.New("as you wish"))
	} else {
		e.conn.Send(frame)
	}
}

func open(t testing.TB, c transport.Credentials) *transport.Transport {
	tr := transport.New(func() transport.Credentials { return c })
	t.Cleanup(tr.Close)
	return tr
}

func listen(t testing.TB) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener
}

func serveEcho(t *testing.T, c transport.Credentials) (address string, accepted *atomic.Int32) {
	listener, accepted := listen(t), new(atomic.Int32)
	open(t, c).Serve(listener, func(conn peers.Conn) peers.Receiver {
		accepted.Add(1)
		return echo{conn}
	})
	return listener.Addr().String(), accepted
}

// identity is a certificate that is its own authority.
func identity(t *testing.T) transport.Credentials {
	id, dir := daemontest.NewIdentity(t), t.TempDir()
	c := transport.Credentials{CertFile: filepath.Join(dir, "crt"), KeyFile: filepath.Join(dir, "key"), CAFile: filepath.Join(dir, "crt")}
	if err := errors.Join(os.WriteFile(c.CertFile, []byte(id.Cert), 0o600), os.WriteFile(c.KeyFile, []byte(id.Key), 0o600)); err != nil {
		t.Fatal(err)
	}
	return c
}

func TestOnlyPeersThatAuthenticateAreAccepted(t *testing.T) {
	tokens := func(list ...string) transport.Credentials { return transport.Credentials{Tokens: list} }
	ours, theirs := identity(t), identity(t)
	foreignCert, foreignCA, both := theirs, ours, ours
	foreignCert.CAFile, foreignCA.CAFile, both.Tokens = ours.CAFile, theirs.CAFile, []string{"a"}
	for _, c := range []struct {
		name             string
		leader, follower transport.Credentials
		want             string
	}{
		{"neither has any", tokens(), tokens(), "hello"},
		{"a token in rotation", tokens("new", "old"), tokens("old", "new"), "hello"},
		{"a wrong token", tokens("a"), tokens("b", "a"), "peers.token"},
		{"no token", tokens("a"), tokens(), "peers.token"},
		{"mutual TLS", ours, ours, "hello"},
		{"a follower of another authority", ours, foreignCert, "closed"},
		{"a leader of another authority", ours, foreignCA, "certificate"},
		{"no TLS", ours, tokens(), "closed"},
		{"both are needed", both, ours, "peers.token"},
		{"both are given", both, both, "hello"},
	} {
		t.Run(c.name, func(t *testing.T) {
			address, accepted := serveEcho(t, c.leader)
			e := newEnd()
			open(t, c.follower).Dial(address, e).Send([]byte("hello"))
			if got := e.next(t); !strings.Contains(got, c.want) || (accepted.Load() == 1) != (c.want == "hello") {
				t.Errorf("got %q with %d accepted, want %q", got, accepted.Load(), c.want)
			}
		})
	}
}

func TestFramesKeepTheirOrderAndAnEndHasItsCause(t *testing.T) {
	address, _ := serveEcho(t, transport.Credentials{})
	e := newEnd()
	conn := open(t, transport.Credentials{}).Dial(address, e)
	want, got := "", ""
	for i := range 1000 {
		want += fmt.Sprint(i, " ")
		conn.Send(fmt.Append(nil, i, " "))
	}
	for len(got) < len(want) {
		got += e.next(t)
	}
	conn.Send([]byte("hang up"))
	if last := e.next(t); got != want || last != "closed: as you wish" {
		t.Errorf("got %q, and then %q", got, last)
	}
}

func TestAFrameOverTheLimitEndsTheConnection(t *testing.T) {
	address, _ := serveEcho(t, transport.Credentials{})
	e := newEnd()
	open(t, transport.Credentials{}).Dial(address, e).Send(make([]byte, wire.MaxFrameBytes+1))
	if got := e.next(t); !strings.Contains(got, "larger than max") {
		t.Errorf("got %.100q", got)
	}
}

func TestAPeerThatReadsNothingBlocksNoSenderAndIsDropped(t *testing.T) {
	e, frame := newEnd(), make([]byte, 1<<20)
	conn := open(t, transport.Credentials{}).Dial(listen(t).Addr().String(), e)
	for range 65 {
		conn.Send(frame)
	}
	if got := e.next(t); !strings.Contains(got, "64 MiB unread") {
		t.Errorf("got %q", got)
	}
}
