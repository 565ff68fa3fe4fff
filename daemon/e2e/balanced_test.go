package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

const (
	logAccess  = "log: {access_file: access.log}\n"
	proxyLine  = "PROXY TCP4 192.0.2.1 192.0.2.200 4711 443\r\n"
	proxyBlock = "\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c\xc0\x00\x02\x02\xc0\x00\x02\xc8\x12\x67\x01\xbb"
	takesProxy = "clients: {trusted_proxies: [127.0.0.0/8], proxy_protocol: true}\n"
	healthLine = "GET /health HTTP/1.1\r\nHost: balancer\r\n\r\n"
)

func wantHealth(t *testing.T, d *balancer, status int) {
	t.Helper()
	for _, method := range []string{http.MethodGet, http.MethodHead} {
		if a := d.Do(method, d.URL+"/health", ""); a.Status != status || a.Body != "" || a.Err != nil {
			t.Fatalf("%s /health gave %s, want %d and no body", method, show(a), status)
		}
	}
}

// wantClients checks the start of each request's address in the access log.
func wantClients(t *testing.T, d *balancer, byRequestID map[string]string) {
	t.Helper()
	for id, line := range accessLines(t, d, len(byRequestID)) {
		if got := fmt.Sprint(line["client"], "$"); byRequestID[id] == "" || !strings.HasPrefix(got, byRequestID[id]) {
			t.Errorf("%s came from %s, want %s", id, got, byRequestID[id])
		}
	}
}

func TestHealthNeedsNoKeyAndFollowsReadiness(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := daemontest.Start(t, options{YAML: "clients: {api_keys: [{file: keys}]}\n" + logAccess, Files: map[string]string{"keys": "sk-one\n"}, Endpoints: urls(e)})
	wantHealth(t, d, http.StatusOK)
	wantStatus(t, d.Post("/health", "{}", "X-Request-Id", "post"), http.StatusUnauthorized)
	e.Inject(engine.Fault{Path: "/health", Status: http.StatusServiceUnavailable})
	d.WaitState(e.URL, "unhealthy")
	wantStatus(t, d.Get("/readyz"), http.StatusServiceUnavailable)
	wantHealth(t, d, http.StatusServiceUnavailable)
	if accessLines(t, d, 1)["post"] == nil || d.Metric("warmpath_requests_total") != 1 {
		t.Error("health checks were recorded as requests")
	}
}

func TestHealthGivesWayToAnExtraRoute(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "extra_routes: [GET /health]", e.URL)
	wantFrom(t, d.Do(http.MethodGet, d.URL+"/health", ""), e)
	if a := d.Do(http.MethodHead, d.URL+"/health", ""); a.Status != http.StatusOK || a.Endpoint() != "" {
		t.Errorf("HEAD got %s from %q", show(a), a.Endpoint())
	}
}

func TestShutdownDelayAcceptsWhileHealthFails(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := daemontest.Start(t, options{YAML: "shutdown_delay: 1h\nshutdown_grace: 0s", Endpoints: urls(e), Program: daemontest.Build(t)})
	defer d.Kill()
	finish := holdStream(t, d, e, "demo")
	d.Shutdown()
	eventually(t, "readiness to fail", func() bool { return d.Get("/readyz").Status == http.StatusServiceUnavailable })
	wantHealth(t, d, http.StatusServiceUnavailable)
	for range 20 {
		client := dial(t, d)
		wantReply(t, client.send(post(say("late").JSON())).answer(), say("late"))
		client.Close()
	}
	finish()
}

func TestHealthHoldsThroughAnUpgrade(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := daemontest.Start(t, options{YAML: "shutdown_delay: 1h", Endpoints: urls(e), Program: daemontest.Build(t)})
	defer d.Kill()
	// A check that has begun keeps its connection to the old process, however long the upgrade takes.
	old, checker := d.PID(), dial(t, d)
	wantStatus(t, checker.send(healthLine).answer(), http.StatusOK)
	checker.send(healthLine[:5])
	d.Run("upgrade")
	wantStatus(t, checker.send(healthLine[5:]).answer(), http.StatusOK)
	checker.Close()
	eventually(t, "the old process to exit with no delay", func() bool { return !daemontest.Running(old) && d.PID() != old })
	wantHealth(t, d, http.StatusOK)
}

func TestForwardedForIsBelievedOnlyFromTrustedProxies(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, logAccess+"clients: {trusted_proxies: [10.0.0.0/8]}", e.URL)
	const list = "192.0.2.66, 192.0.2.1, 10.0.0.2"
	mustChat(t, d, hello, "X-Request-Id", "stranger", "X-Forwarded-For", list)
	must(t, d.Reload(logAccess+"clients: {trusted_proxies: [10.0.0.0/8, 127.0.0.1]}"))
	mustChat(t, d, hello, "X-Request-Id", "proxy", "X-Forwarded-For", list)
	if got := e.Last().Header.Get("X-Forwarded-For"); got != list {
		t.Errorf("the engine got %q", got)
	}
	wantClients(t, d, map[string]string{"stranger": "127.0.0.1:", "proxy": "192.0.2.1$"})
}

func TestProxyProtocolNamesTheClient(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		d := front(t, logAccess+takesProxy, startEngine(t, engine.Options{}).URL)
		ask := func(client *wire, before, id string, lines ...string) *wire {
			t.Helper()
			wantReply(t, client.send(before+post(streamed(hello).JSON(), append(lines, "X-Request-Id: "+id)...)).answer(), hello)
			return client
		}
		kept := ask(dial(t, d), proxyLine, "v1")
		ask(kept, "", "kept", "X-Forwarded-For: 192.0.2.66")
		ask(dial(t, d).send(proxyBlock[:14]), proxyBlock[14:], "v2")
		ask(dial(t, d), "", "direct")
		wantClients(t, d, map[string]string{"v1": "192.0.2.1:4711$", "kept": "192.0.2.1:4711$", "v2": "192.0.2.2:4711$", "direct": "127.0.0.1:"})

		wantRefusal(t, kept.send(proxyLine+healthLine).answer(), http.StatusBadRequest, "start of a connection")
		wantRefusal(t, dial(t, d).send("PROXY TCP4 nonsense\r\n"+healthLine).answer(), http.StatusBadRequest, "PROXY header is malformed")
		for _, clients := range []string{"{trusted_proxies: 127.0.0.1}", "{trusted_proxies: 10.0.0.0/8, proxy_protocol: true}"} {
			must(t, d.Reload("clients: "+clients))
			for _, header := range []string{proxyLine, proxyBlock} {
				wantRefusal(t, dial(t, d).send(header+healthLine).answer(), http.StatusBadRequest, "clients.trusted_proxies")
			}
		}
	})
}

// prefixed sends a header in one packet with the first bytes that are written.
type prefixed struct {
	net.Conn
	header string
}

func (p *prefixed) Write(data []byte) (int, error) {
	_, err := io.WriteString(p.Conn, p.header+string(data))
	p.header = ""
	return len(data), err
}

// sendProxyHeader makes each new connection of the daemon's client begin with the header.
func sendProxyHeader(d *balancer, header string) {
	d.Client.CloseIdleConnections()
	transport := d.Client.Transport.(*http.Transport).Clone()
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil || address != d.Addr {
			return conn, err
		}
		return &prefixed{conn, header}, nil
	}
	d.Client = &http.Client{Transport: transport}
}

func TestProxyHeaderComesBeforeTLS(t *testing.T) {
	t.Parallel()
	d := frontWithTLS(t, daemontest.NewIdentity(t), "off", logAccess+takesProxy, startEngine(t, engine.Options{}).URL)
	for id, header := range map[string]string{"v1": proxyLine, "v2": proxyBlock, "direct": ""} {
		sendProxyHeader(d, header)
		mustChat(t, d, streamed(hello), "X-Request-Id", id)
	}
	wantClients(t, d, map[string]string{"v1": "192.0.2.1:4711$", "v2": "192.0.2.2:4711$", "direct": "127.0.0.1:"})
	dial(t, d).send("PROXY TCP4 nonsense\r\n").wantClosed()
}

func TestStalledProxyHeaderTimesOut(t *testing.T) {
	t.Parallel()
	const yaml = takesProxy + "limits: {head_timeout: 200ms}"
	for _, d := range []*balancer{front(t, yaml), frontWithTLS(t, daemontest.NewIdentity(t), "off", yaml)} {
		dial(t, d).send(proxyLine[:20]).wantClosed()
	}
}
