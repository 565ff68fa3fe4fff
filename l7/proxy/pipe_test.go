package proxy

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"warmpath/guards/polltest"
	"warmpath/l7/edge"
	"warmpath/l7/record"
	"warmpath/l7/router"
)

const (
	streamBody = `{"stream":true,"prompt":"hello"}`
	streamHead = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
	lastChunk  = "0\r\n\r\n"
)

var streamRequest = fmt.Sprintf("POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s", len(streamBody), streamBody)

func chunk(data string) string { return fmt.Sprintf("%x\r\n%s\r\n", len(data), data) }

func event(text string) string { return `data: {"choices":[{"text":"` + text + `"}]}` + "\n\n" }

func must(tb testing.TB, err error) {
	if err != nil {
		tb.Helper()
		tb.Fatal(err)
	}
}

// bench is a rig with one loop, whose clients and engine the test plays itself.
type bench struct {
	*rig
	listener  net.Listener
	clientTLS *tls.Config
}

// setup says how a bench is connected and configured.
type setup struct {
	tlsClient, tlsEngine, unixEngine bool

	limits   edge.Limits
	timeouts router.Timeouts
}

// onEachTransport runs a test on every kind of socket that a loop reads or writes.
func onEachTransport(t *testing.T, s setup, test func(*testing.T, *bench)) {
	t.Parallel()
	for _, name := range []string{"plain", "TLS client", "TLS engine", "Unix engine"} {
		s := s
		s.tlsClient, s.tlsEngine, s.unixEngine = name == "TLS client", name == "TLS engine", name == "Unix engine"
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newBench(t, s))
		})
	}
}

func newBench(tb testing.TB, s setup) *bench {
	certs := httptest.NewTLSServer(nil)
	server, client := certs.TLS, certs.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	client.ServerName = "127.0.0.1"
	certs.Close()

	b, opts := new(bench), edge.Options{Limits: s.limits}
	if s.tlsClient {
		opts.TLS, b.clientTLS = server, client
	}
	b.rig = newRigWith(tb, 0, opts, noTokenizer{})
	s.timeouts.KeepAlive = time.Hour
	b.Update(router.Update{Settings: &router.Settings{Timeouts: s.timeouts}})

	network, address, scheme := "tcp", "127.0.0.1:0", "http://"
	if s.unixEngine {
		network, address, scheme = "unix", filepath.Join(tb.TempDir(), "s"), "unix://"
	}
	var err error
	b.listener, err = net.Listen(network, address)
	must(tb, err)
	tb.Cleanup(func() { b.listener.Close() })
	if s.tlsEngine {
		b.listener, scheme = tls.NewListener(b.listener, server), "https://"
	}
	b.addMember(scheme + b.listener.Addr().String())
	poolOf(&b.members[0]).SetTLS(client)
	return b
}

// metric reads the one loop's series of that name.
func (b *bench) metric(name string) int {
	return int(b.metrics.GetOrCreateGauge(name+`{worker="0"}`, nil).Get())
}

func (b *bench) awaitCarried(streams int) {
	b.t.Helper()
	polltest.Eventually(b.t, fmt.Sprint("the loop to carry ", streams), func() bool { return b.metric("warmpath_loop_streams") == streams })
}

// wantEnded waits for the nth request's record.
func (b *bench) wantEnded(n int, by record.EndedBy) record.Record {
	b.t.Helper()
	polltest.Eventually(b.t, "the request's end", func() bool { return len(b.recorder.Recent()) == n })
	got := b.recorder.Recent()[0]
	if got.EndedBy != by || got.Status != http.StatusOK || got.Attempts != 1 {
		b.t.Errorf("ended by %s with status %d after %d attempts, want %s", got.EndedBy, got.Status, got.Attempts, by)
	}
	return got
}

// pipe is both ends of one stream.
type pipe struct {
	tb             testing.TB
	client, engine net.Conn
	// socket is what lies under client.
	socket               *net.TCPConn
	toClient, fromClient *bufio.Reader
	body                 io.Reader
}

// open starts a stream on new connections, and returns once the loop has it.
func (b *bench) open(request string) *pipe {
	b.t.Helper()
	carried := b.metric("warmpath_loop_streams")
	p := b.connect(request)
	p.begin()
	b.awaitLoop(p, carried+1)
	return p
}

// awaitLoop waits until the loop has a stream that has just begun. TLS uploads in the background, and
// if that is slow to report its end, the stream moves with a later event.
func (b *bench) awaitLoop(p *pipe, streams int) {
	b.t.Helper()
	_, secure := p.engine.(*tls.Conn)
	polltest.Eventually(b.t, "the loop to have the stream", func() bool {
		carried := b.metric("warmpath_loop_streams") == streams
		if secure && !carried {
			p.send(chunk(event("later")))
			for got, one := "", make([]byte, 1); !strings.HasSuffix(got, event("later")); got += string(one) {
				_, err := io.ReadFull(p.body, one)
				must(b.t, err)
			}
		}
		return carried
	})
}

func (b *bench) connect(request string) *pipe {
	socket, err := net.Dial("tcp", strings.TrimPrefix(b.url, "http://"))
	must(b.t, err)
	b.t.Cleanup(func() { socket.Close() })
	p := &pipe{tb: b.t, client: socket, socket: socket.(*net.TCPConn)}
	if b.clientTLS != nil {
		p.client = tls.Client(socket, b.clientTLS)
	}
	p.write(p.client, request)
	p.engine, err = b.listener.Accept()
	must(b.t, err)
	b.t.Cleanup(func() { p.engine.Close() })
	deadline := time.Now().Add(4 * polltest.Patience)
	_, _ = p.client.SetDeadline(deadline), p.engine.SetDeadline(deadline)
	p.toClient, p.fromClient = bufio.NewReader(p.client), bufio.NewReader(p.engine)
	return p
}

// begin has the engine read a request, and pass its head and first event.
func (p *pipe) begin() {
	p.tb.Helper()
	request, err := http.ReadRequest(p.fromClient)
	must(p.tb, err)
	_, err = io.Copy(io.Discard, request.Body)
	must(p.tb, err)
	p.send(streamHead + chunk(event("first")))
	response, err := http.ReadResponse(p.toClient, nil) //nolint:bodyclose // The socket is closed instead.
	must(p.tb, err)
	p.body = response.Body
	p.want(event("first"))
}

func (p *pipe) write(to net.Conn, text string) {
	p.tb.Helper()
	_, err := io.WriteString(to, text)
	must(p.tb, err)
}

func (p *pipe) send(text string) {
	p.tb.Helper()
	p.write(p.engine, text)
}

// want checks the next bytes of the client's body.
func (p *pipe) want(text string) {
	p.tb.Helper()
	got := make([]byte, len(text))
	if n, err := io.ReadFull(p.body, got); err != nil || string(got) != text {
		p.tb.Fatalf("the client got %.200q and %v, want %.200q", got[:n], err, text)
	}
}

func (p *pipe) pass(text string) {
	p.tb.Helper()
	p.send(chunk(event(text)))
	p.want(event(text))
}

// wantEnd checks the rest of the client's body, and whether it looks whole.
func (p *pipe) wantEnd(text string, whole bool) {
	p.tb.Helper()
	got, err := io.ReadAll(p.body)
	if string(got) != text || (err == nil) != whole || isTimeout(err) {
		p.tb.Fatalf("the body ended with %.200q and %v, want %q and whole=%t", got, err, text, whole)
	}
}

func (p *pipe) wantEngineClosed() {
	p.tb.Helper()
	if n, err := p.fromClient.Read(make([]byte, 1)); n > 0 || isTimeout(err) {
		p.tb.Fatalf("the engine read %d bytes and %v, want its connection closed", n, err)
	}
}

func isTimeout(err error) bool {
	timeout, ok := err.(net.Error) //nolint:errorlint // A read returns it bare.
	return ok && timeout.Timeout()
}
