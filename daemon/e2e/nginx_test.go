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

// viaNginx is a client whose every connection goes to one nginx.
type viaNginx struct{ *http.Client }

func (n viaNginx) open() (*http.Response, error) {
	return n.Post("http://nginx"+chatPath, "application/json", strings.NewReader(streamed(say("hi")).JSON()))
}

func (n viaNginx) stream() answer {
	return daemontest.Read(n.open()) //nolint:bodyclose // Read closes it.
}

// behindNginx starts an nginx with nothing but proxy_pass and the directives given.
func behindNginx(t *testing.T, upstream, directives string) viaNginx {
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
	return viaNginx{&http.Client{Timeout: patience, Transport: &http.Transport{DialContext: connect, DisableKeepAlives: true}}}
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
	response, err := behindNginx(t, d.URL, "").open()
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
	nginx := behindNginx(t, d.URL, "proxy_read_timeout 2s;")
	lift := e.Inject(engine.Fault{Stall: true, AfterTokens: 2})
	if a := nginx.stream(); a.Err == nil || isTimeout(a.Err) {
		t.Fatalf("without heartbeats nginx should cut the stream: %s", show(a))
	}
	lift()
	if err := d.Reload("timeouts: {heartbeat: 100ms}"); err != nil {
		t.Fatal(err)
	}
	e.Inject(engine.Fault{Pause: 3 * time.Second, AfterTokens: 2})
	wantReply(t, nginx.stream(), say("hi"))
}

// By default nginx speaks HTTP/1.0 to us, which has no chunks with which to show a cut.
func TestCutStreamLooksCutThroughNginx(t *testing.T) {
	e := startEngine(t, engine.Options{})
	e.Inject(engine.Fault{AfterTokens: 3, Pause: 100 * time.Millisecond, Cut: true})
	if a := behindNginx(t, front(t, "", e.URL).URL, "").stream(); a.Err == nil && a.Status == 200 || isTimeout(a.Err) {
		t.Errorf("got %s", show(a))
	}
}
