//go:build ops

package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// behindNginx starts an nginx with nothing but proxy_pass and the directives given, and returns
// a way to send it a streamed chat.
func behindNginx(t *testing.T, upstream, directives string) func() (*http.Response, error) {
	dir := t.TempDir()
	socket := filepath.Join(dir, "s")
	config := fmt.Sprintf(`daemon off; master_process off; pid pid; error_log stderr crit; events {}
http { access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  server { listen unix:%s; location / { proxy_pass %s; %s } } }`, socket, upstream, directives)
	if err := os.WriteFile(filepath.Join(dir, "nginx.conf"), []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	nginx := exec.CommandContext(t.Context(), "nginx", "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	nginx.Stderr, nginx.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := nginx.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = nginx.Wait() })
	connect := func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) }
	eventually(t, "nginx", func() bool {
		conn, err := connect(t.Context(), "", "")
		return err == nil && conn.Close() == nil
	})
	client := &http.Client{Timeout: patience, Transport: &http.Transport{DialContext: connect, DisableKeepAlives: true}}
	return func() (*http.Response, error) {
		return client.Post("http://nginx"+chatPath, "application/json", strings.NewReader(streamed(say("hi")).JSON()))
	}
}

// The engine sends an event only once the client has the one before, so any buffering deadlocks.
func TestPacingSurvivesNginx(t *testing.T) {
	const events = 10
	received := make(chan struct{}, events)
	defer close(received)
	d := front(t, "", onTheWire(t, func(conn net.Conn, _ *http.Request) {
		fmt.Fprint(conn, streamHead)
		for i := range events {
			fmt.Fprint(conn, chunk(event(fmt.Sprint(i))))
			<-received
		}
		fmt.Fprint(conn, chunk(""))
	}))
	response, err := behindNginx(t, d.URL, "")()
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	for i := range events {
		readExactly(t, response.Body, event(fmt.Sprint(i)))
		received <- struct{}{}
	}
	if rest, err := io.ReadAll(response.Body); len(rest) > 0 || err != nil {
		t.Errorf("the stream ended with %q and %v", rest, err)
	}
}

func TestHeartbeatsOutlastNginxsIdleLimit(t *testing.T) {
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	send := behindNginx(t, d.URL, "proxy_read_timeout 2s;")
	lift := e.Inject(engine.Fault{Stall: true, AfterTokens: 2})
	if a := daemontest.Read(send()); a.Err == nil || isTimeout(a.Err) { //nolint:bodyclose // Read closes it.
		t.Fatalf("without heartbeats nginx should cut the stream: %s", show(a))
	}
	lift()
	if err := d.Reload("timeouts: {heartbeat: 100ms}"); err != nil {
		t.Fatal(err)
	}
	e.Inject(engine.Fault{Pause: 3 * time.Second, AfterTokens: 2})
	wantReply(t, daemontest.Read(send()), say("hi")) //nolint:bodyclose // Read closes it.
}

// By default nginx speaks HTTP/1.0 to us, which has no chunks with which to show a cut.
func TestCutStreamLooksCutThroughNginx(t *testing.T) {
	e := startEngine(t, engine.Options{})
	e.Inject(engine.Fault{AfterTokens: 3, Pause: 100 * time.Millisecond, Cut: true})
	if a := daemontest.Read(behindNginx(t, front(t, "", e.URL).URL, "")()); a.Err == nil && a.Status == 200 || isTimeout(a.Err) { //nolint:bodyclose // Read closes it.
		t.Errorf("got %s", show(a))
	}
}
