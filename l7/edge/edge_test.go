package edge

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/zeebo/xxh3"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"warmpath/guards/polltest"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/cloudwego/netpoll.(*defaultPoll).Wait"))
}

// echo answers with a digest of the body. /wait first waits for release, /flood writes until it
// can't, /probes reads the socket's keep-alive options, and /refused is screened out.
type echo struct {
	waiting atomic.Int32
	release chan struct{}
	flooded chan error
}

func (e *echo) Screen(r *Request) bool { return string(r.Path) != "/refused" }

func (e *echo) Serve(c *Conn, r *Request) Next {
	status, body := 200, digest(string(r.Body))
	switch {
	case r.Err != nil:
		status, body = r.Err.Status, r.Err.Cause
	case r.Unread():
		status = 403
	case string(r.Path) == "/wait":
		e.waiting.Add(1)
		defer e.waiting.Add(-1)
		select {
		case <-e.release:
		case <-c.Context().Done():
		}
	case string(r.Path) == "/probes":
		c.Control(func(fd int) {
			on, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE)
			after, _ := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE)
			body = fmt.Sprint("on ", on, ", after ", after)
		})
	case string(r.Path) == "/flood":
		var err error
		for piece := make([]byte, 32<<10); err == nil; {
			err = c.Write(piece)
		}
		e.flooded <- err
		return Close
	}
	keepAlive, connection := c.KeepAlive(), "close"
	if keepAlive {
		connection = "keep-alive"
	}
	head := fmt.Appendf(nil, "HTTP/1.1 %d X\r\nConnection: %s\r\nContent-Length: %d\r\n\r\n", status, connection, len(body))
	if c.WriteLast(head, []byte(body)) == nil && keepAlive {
		return KeepAlive
	}
	return Close
}

func digest(body string) string { return fmt.Sprint(len(body), "/", xxh3.HashString(body)) }

type fixture struct {
	*Server
	*echo
	t      *testing.T
	addr   string
	client *tls.Config
}

// bothLinks runs a test on plain sockets, which netpoll reads, and on TLS.
func bothLinks(t *testing.T, limits Limits, test func(t *testing.T, f *fixture)) {
	for _, name := range []string{"plain", "tls"} {
		t.Run(name, func(t *testing.T) {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				t.Fatal(err)
			}
			f := &fixture{t: t, addr: listener.Addr().String(), echo: &echo{release: make(chan struct{}), flooded: make(chan error, 1)}}
			opts := Options{Handler: f.echo, Listeners: []net.Listener{listener}, Limits: limits, Logger: slog.New(slog.DiscardHandler)}
			if name == "tls" {
				certs := httptest.NewTLSServer(nil)
				opts.TLS, f.client = certs.TLS, certs.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
				f.client.ServerName = "127.0.0.1"
				certs.Close()
			}
			if f.Server, err = Start(opts); err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() {
				polltest.Eventually(f.t, "every connection and buffer is gone", func() bool { return f.Connections() == 0 && f.buffered.Load() == 0 })
				if err := f.Shutdown(context.Background(), 0); err != nil {
					t.Error(err)
				}
			})
			test(t, f)
		})
	}
}

type client struct {
	net.Conn
	t      *testing.T
	reader *bufio.Reader
}

func (f *fixture) dial(send string) *client {
	f.t.Helper()
	conn, err := net.Dial("tcp", f.addr)
	if err != nil {
		f.t.Fatal(err)
	}
	socket := conn
	f.t.Cleanup(func() { socket.Close() })
	_ = conn.SetDeadline(time.Now().Add(30 * time.Second))
	if f.client != nil {
		conn = tls.Client(conn, f.client)
	}
	c := &client{conn, f.t, bufio.NewReader(conn)}
	c.send(send)
	return c
}

func (c *client) send(text string) {
	c.t.Helper()
	if _, err := io.WriteString(c, text); err != nil {
		c.t.Fatal(err)
	}
}

func (c *client) expect(status int, part string) (closing bool) {
	c.t.Helper()
	response, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		c.t.Fatal(err)
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err != nil || response.StatusCode != status || !strings.Contains(string(body), part) {
		c.t.Fatalf("got %d %q, %v; want %d %q", response.StatusCode, body, err, status, part)
	}
	return response.Close
}

func (c *client) expectEnd() {
	c.t.Helper()
	if _, err := c.reader.ReadByte(); !errors.Is(err, io.EOF) {
		c.t.Fatalf("got %v, want the end of the connection", err)
	}
}

func post(path, body string) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s", path, len(body), body)
}

func TestPipelinedRequestsAreAnsweredInOrder(t *testing.T) {
	bothLinks(t, Limits{}, func(_ *testing.T, f *fixture) {
		c := f.dial(post("/wait", "first"))
		for i := range 100 {
			c.send(post("/", strings.Repeat("x", i*100)) + "\r\n")
		}
		close(f.release)
		c.expect(200, digest("first"))
		for i := range 100 {
			c.expect(200, digest(strings.Repeat("x", i*100)))
		}
		// Large requests in turn are not pipelined, however soon they follow a response.
		large := strings.Repeat("0123456789", maxPipelinedBytes/5)
		for range 2 {
			c.send(post("/", large))
			c.expect(200, digest(large))
		}
	})
}

func TestPipelinedInputIsBounded(t *testing.T) {
	bothLinks(t, Limits{}, func(t *testing.T, f *fixture) {
		c := f.dial(post("/wait", "first") + post("/", "second"))
		polltest.Eventually(f.t, "the first request waits", func() bool { return f.waiting.Load() == 1 })
		c.send(post("/", strings.Repeat("x", 4*maxPipelinedBytes)))
		polltest.Eventually(f.t, "the excess is dropped", func() bool {
			conn := f.list()[0]
			conn.mu.Lock()
			defer conn.mu.Unlock()
			return conn.dropped != nil
		})
		if held := f.buffered.Load(); held > maxPipelinedBytes+4096 {
			t.Errorf("%d bytes are held", held)
		}
		close(f.release)
		c.expect(200, digest("first"))
		c.expect(200, digest("second"))
		c.expect(429, "pipelined")
		c.expectEnd()
	})
}

func TestBodyIsOnlyAskedForIfItWillBeRead(t *testing.T) {
	bothLinks(t, Limits{BodyBytes: 10}, func(_ *testing.T, f *fixture) {
		const head = "POST %s HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
		c := f.dial(fmt.Sprintf(head, "/", 10))
		c.expect(100, "")
		c.send("0123456789")
		c.expect(200, digest("0123456789"))
		f.dial(fmt.Sprintf(head, "/", 11)).expect(413, "limit of 10 bytes")
		f.dial(fmt.Sprintf(head, "/refused", 10)).expect(403, "")
		f.dial("POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\nb\r\n0123456789a").expect(413, "")
		// The refusal survives a client that sends everything regardless.
		f.dial(post("/", strings.Repeat("x", 8<<20))).expect(413, "")
	})
}

func TestSharedLimits(t *testing.T) {
	bothLinks(t, Limits{BufferedBytes: 100 << 10, Connections: 2}, func(_ *testing.T, f *fixture) {
		body := strings.Repeat("x", 60<<10)
		first := f.dial(post("/wait", body))
		polltest.Eventually(f.t, "the first request waits", func() bool { return f.waiting.Load() == 1 })
		second := f.dial(post("/", ""))
		second.expect(200, "")
		f.dial(post("/", "")).expect(503, "2 connections")
		second.send(post("/", body))
		second.expect(429, "all buffered requests")
		close(f.release)
		first.expect(200, digest(body))
	})
}

func TestSlowAndSilentClientsTimeOut(t *testing.T) {
	const soon = 500 * time.Millisecond
	bothLinks(t, Limits{HeadTimeout: 4 * soon, BodyTimeout: soon, IdleTimeout: 4 * soon, WriteTimeout: soon}, func(t *testing.T, f *fixture) {
		silent, head, idle := f.dial(""), f.dial("POST / HT"), f.dial(post("/", ""))
		body, waiting := f.dial(strings.TrimSuffix(post("/", "ab"), "b")), f.dial(post("/wait", ""))
		f.dial(post("/flood", ""))
		head.expect(408, "headers")
		body.expect(408, "body")
		idle.expect(200, "")
		idle.expectEnd()
		silent.expectEnd()
		if err := <-f.flooded; !errors.Is(err, ErrClientStalled) {
			t.Errorf("the flood ended with %v", err)
		}
		close(f.release)
		waiting.expect(200, "")
	})
}

func TestHalfCloseCountsAsLeaving(t *testing.T) {
	bothLinks(t, Limits{}, func(t *testing.T, f *fixture) {
		c := f.dial(post("/wait", ""))
		polltest.Eventually(f.t, "the request waits", func() bool { return f.waiting.Load() == 1 })
		if err := c.Conn.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
			t.Fatal(err)
		}
		polltest.Eventually(f.t, "the request is cancelled", func() bool { return f.waiting.Load() == 0 })
	})
}

func TestShutdownFinishesRequests(t *testing.T) {
	bothLinks(t, Limits{}, func(t *testing.T, f *fixture) {
		busy, idle := f.dial(post("/wait", "a")), f.dial(post("/", ""))
		idle.expect(200, "")
		polltest.Eventually(f.t, "the request waits", func() bool { return f.waiting.Load() == 1 })
		done := make(chan error)
		go func() { done <- f.Shutdown(t.Context(), time.Minute) }()
		polltest.Eventually(f.t, "it drains", f.draining.Load)
		idle.send(post("/", "b"))
		close(f.release)
		if !idle.expect(200, digest("b")) || !busy.expect(200, digest("a")) {
			t.Error("a response during shutdown kept its connection alive")
		}
		idle.Close()
		busy.Close()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
}

func TestShutdownCutsWhatOutlastsIt(t *testing.T) {
	bothLinks(t, Limits{}, func(t *testing.T, f *fixture) {
		c := f.dial(post("/flood", ""))
		if _, err := c.reader.ReadByte(); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if err := f.Shutdown(ctx, 0); err == nil || !strings.Contains(err.Error(), "cut 1 ") {
			t.Errorf("shutdown returned %v", err)
		}
		if _, err := io.Copy(io.Discard, c.reader); err == nil {
			t.Error("the cut looked like a clean end")
		}
	})
}

func TestTheKernelProbesSilentClients(t *testing.T) {
	bothLinks(t, Limits{}, func(t *testing.T, f *fixture) {
		if f.client != nil {
			t.Skip("the runtime adopts a TLS connection, and sets probes of its own")
		}
		f.dial("GET /probes HTTP/1.1\r\nHost: x\r\n\r\n").expect(200, "on 1, after 60")
	})
}
