//go:build ops

package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"warmpath/benchmarks/engine"
)

// haproxyClient is the address from which the clients of behindHAProxy connect.
const haproxyClient = "127.0.7.7"

// behindHAProxy starts an HAProxy that never retries, so that one refused connection fails a request.
// It returns a stand-in for the first balancer, whose requests each come on a new connection to HAProxy.
func behindHAProxy(t *testing.T, directives, serverOptions string, balancers ...*balancer) *balancer {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	socket, err := listener.(*net.TCPListener).File()
	must(t, err)
	defer socket.Close()
	config := fmt.Sprintf(`global
  nbthread 1
  maxconn 200
listen warmpath
  bind fd@3
  timeout connect 30s
  timeout client 1m
  timeout server 1m
  timeout check 30s
  retries 0
  balance roundrobin
  option httpchk GET /health
  %s
`, directives)
	for i, d := range balancers {
		config += fmt.Sprintf("  server s%d %s check inter 200ms fall 2 rise 1 %s\n", i, d.Addr, serverOptions)
	}
	file := filepath.Join(t.TempDir(), "haproxy.cfg")
	must(t, os.WriteFile(file, []byte(config), 0o600))
	haproxy := exec.CommandContext(t.Context(), "haproxy", "-db", "-f", file)
	haproxy.ExtraFiles, haproxy.SysProcAttr = []*os.File{socket}, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	haproxy.Stderr = t.Output()
	must(t, haproxy.Start())
	t.Cleanup(func() { _ = haproxy.Wait() })

	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(haproxyClient)}}
	connect := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return dialer.DialContext(ctx, network, listener.Addr().String())
	}
	return &balancer{URL: "http://haproxy", Client: &http.Client{Transport: &http.Transport{DialContext: connect, DisableKeepAlives: true}}}
}

func TestStopBehindHAProxyRefusesNoConnection(t *testing.T) {
	for name, c := range map[string]struct{ directives, serverOptions string }{
		"PROXY v1":        {"mode tcp", "send-proxy"},
		"PROXY v2":        {"mode tcp", "send-proxy-v2"},
		"X-Forwarded-For": {"mode http\n  option forwardfor", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := startEngine(t, engine.Options{})
			const yaml = logAccess + "clients: {trusted_proxies: 127.0.0.1, proxy_protocol: true}\n"
			leaving, staying := front(t, yaml+"shutdown_delay: 4s", e.URL), front(t, yaml, e.URL)
			haproxy := behindHAProxy(t, c.directives, c.serverOptions, leaving, staying)
			stop := keepBusy(t, haproxy)
			served := func(d *balancer) {
				before := d.Metric("warmpath_requests_total")
				eventually(t, "more requests", func() bool { return d.Metric("warmpath_requests_total") > before+20 })
			}
			served(leaving)
			leaving.Shutdown()
			leaving.Stop()
			served(staying)
			stop()

			log, err := os.ReadFile(filepath.Join(leaving.Dir, "access.log"))
			must(t, err)
			lines := strings.Count(string(log), "\n")
			if named := strings.Count(string(log), `"client":"`+haproxyClient); lines < 20 || named != lines {
				t.Errorf("%d of %d lines name the client:\n%.1000s", named, lines, log)
			}
		})
	}
}
