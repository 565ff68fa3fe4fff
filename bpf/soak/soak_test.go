//go:build soak

package soak

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"warmpath/bpf/bpftest"
	"warmpath/guards/polltest"
)

var (
	responses = flag.Uint64("responses", 5000, "how many responses to check")
	binary    = flag.String("daemon", "../../bin/warmpath", "the program to test")
)

const (
	clients = 128
	// hungAfter is far beyond what TCP's backoff needs in this weather.
	hungAfter = 2 * time.Minute
	// The settings keep the daemon from giving up on an engine that is merely hard to reach.
	settings = `
timeouts: {connect: 1m}
probes: {timeout: 1m, failures: 1000}
breaker: {failures: 1000}
`
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestResponsesAreExact(t *testing.T) {
	if os.Geteuid() != 0 {
		bpftest.Unavailable(t, "needs root, to make network namespaces")
	}
	n := newNetwork(t)
	startEngine(t, n.engine)
	metric := startDaemon(t, n.daemon)

	ctx, calm := context.WithCancel(t.Context())
	var weather errgroup.Group
	var blackouts int
	weather.Go(func() (err error) {
		blackouts, err = n.weather(ctx)
		return err
	})

	var (
		next, failures, bodyBytes, dials atomic.Uint64
		checked                          [kinds]atomic.Uint64
		running                          sync.WaitGroup
	)
	for range clients {
		running.Go(func() {
			c := client{host: n.client}
			defer func() { dials.Add(c.dials) }()
			defer c.close()
			for seed := next.Add(1); seed <= *responses && failures.Load() < 10; seed = next.Add(1) {
				s := newScript(seed)
				got, err := c.check(seed, s)
				if err != nil {
					t.Errorf("response %d (%v): %v", seed, s.kind, err)
					failures.Add(1)
					c.close()
				}
				checked[s.kind].Add(1)
				bodyBytes.Add(uint64(got))
			}
		})
	}
	running.Wait()
	calm()
	must(t, weather.Wait())

	relayed, trimmed := metric("warmpath_fastpath_relayed_bytes_total"), metric("warmpath_fastpath_trimmed_bytes_total")
	for k := range kinds {
		t.Logf("%7d %v", checked[k].Load(), k)
	}
	t.Logf("%d failures; %d client connections; %d blackouts; %d bytes of bodies; %.0f relayed in the kernel; %.0f trimmed from overlaps",
		failures.Load(), dials.Load(), blackouts, bodyBytes.Load(), relayed, trimmed)
	if relayed < float64(bodyBytes.Load())/20 || trimmed == 0 {
		t.Error("the run did not exercise the relay")
	}
	polltest.Eventually(t, "the load to go", func() bool { return metric("warmpath_endpoint_inflight") == 0 })
}

func startEngine(t *testing.T, h host) {
	var listener net.Listener
	must(t, h.Do(func() (err error) {
		listener, err = net.Listen("tcp4", engineAddr)
		return err
	}))
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go serveScripts(conn)
		}
	}()
}

// startDaemon returns a function that sums the series of one metric.
func startDaemon(t *testing.T, h host) (metric func(name string) float64) {
	config := filepath.Join(t.TempDir(), "warmpath.yaml")
	must(t, os.WriteFile(config, []byte(settings), 0o600))
	daemon := exec.Command(*binary, "serve", "--config", config, "--listen", daemonAddr, "--admin-listen", adminAddr,
		"--endpoint", "http://"+engineAddr, "--policy", "least-load", "--fast-path", "on", "--kernel-relay")
	var log bytes.Buffer
	daemon.Stderr = &log
	daemon.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(t, h.Do(daemon.Start))
	t.Cleanup(func() {
		_ = daemon.Process.Signal(syscall.SIGTERM)
		if err := daemon.Wait(); err != nil || t.Failed() {
			t.Errorf("the daemon ended with error %v, and its log with:\n%s", err, log.Bytes()[max(0, log.Len()-4000):])
		}
	})

	admin := http.Client{Timeout: time.Minute, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(_ context.Context, _, addr string) (net.Conn, error) { return h.Dial(new(net.Dialer), addr) },
	}}
	get := func(path string) (text string, ok bool) {
		response, err := admin.Get("http://" + adminAddr + path)
		if err != nil {
			return "", false
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		return string(body), err == nil && response.StatusCode == http.StatusOK
	}
	polltest.Eventually(t, "the daemon to be ready", func() bool {
		_, ok := get("/readyz")
		return ok
	})
	return func(name string) (sum float64) {
		text, _ := get("/metrics")
		found := false
		for line := range strings.Lines(text) {
			if strings.HasPrefix(line, name+" ") || strings.HasPrefix(line, name+"{") {
				value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
				must(t, err)
				sum, found = sum+value, true
			}
		}
		if !found {
			t.Fatalf("the daemon has no metric %s", name)
		}
		return sum
	}
}

// A client sends one request after another, on one connection for as long as that lasts.
type client struct {
	host  host
	conn  net.Conn
	input *bufio.Reader
	dials uint64
}

func (c *client) connect() (err error) {
	if c.conn != nil {
		return nil
	}
	// A small window makes a stall reach back into the daemon's host.
	dialer := net.Dialer{Timeout: hungAfter, Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 64<<10) })
	}}
	c.conn, err = c.host.Dial(&dialer, daemonAddr)
	c.input = bufio.NewReader(c.conn)
	c.dials++
	return err
}

func (c *client) close() {
	if c.conn != nil {
		c.conn.Close()
		c.conn = nil
	}
}

// check plays the client's part in a script, and returns how many bytes of body it got.
func (c *client) check(seed uint64, s script) (int, error) {
	if err := c.connect(); err != nil {
		return 0, err
	}
	_ = c.conn.SetDeadline(time.Now().Add(hungAfter))
	request := fmt.Sprintf(`{"model":"soak","prompt":"hello","stream":true,"seed":%d}`, seed)
	_, err := fmt.Fprintf(c.conn, "POST /v1/completions HTTP/1.1\r\nHost: soak\r\nContent-Type: application/json\r\n"+
		"Content-Length: %d\r\n\r\n%s", len(request), request)
	if err != nil {
		return 0, err
	}
	response, err := http.ReadResponse(c.input, nil) //nolint:bodyclose // closing it would read on
	if err != nil {
		return 0, err
	}

	var body io.Reader = response.Body
	want := s.body
	switch s.kind {
	case stalled:
		time.Sleep(time.Second)
	case departs:
		want = want[:rand.IntN(len(want))]
		body = io.LimitReader(body, int64(len(want)))
		_ = c.conn.(*net.TCPConn).SetLinger(-rand.IntN(2)) // a reset, or a plain close
		defer c.close()
	case cut:
		defer c.close()
	}
	got, err := io.ReadAll(body)
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return len(got), fmt.Errorf("hung after %d bytes of %d", len(got), len(want))
	case response.StatusCode != http.StatusOK:
		return len(got), fmt.Errorf("status %d: %s", response.StatusCode, got)
	case s.kind == cut:
		return len(got), checkCut(got, want, err)
	case err != nil || sha256.Sum256(got) != sha256.Sum256(want):
		return len(got), fmt.Errorf("corrupt from byte %d: got %d bytes of %d, error %s", commonPrefix(got, want), len(got), len(want), fmt.Sprint(err))
	}
	return len(got), nil
}

// checkCut accepts a body that breaks off within its last event, with or without an error event.
func checkCut(got, want []byte, readErr error) error {
	if readErr == nil {
		return errors.New("a response that was cut looked complete")
	}
	got, _, _ = bytes.Cut(got, []byte(`data: {"error"`))
	got = bytes.TrimRight(got, "\n")
	if !bytes.HasPrefix(want, got) {
		return fmt.Errorf("corrupt from byte %d of %d", commonPrefix(got, want), len(got))
	}
	if lastEvent := bytes.LastIndex(want, []byte("\n\ndata: ")); len(got) < lastEvent {
		return fmt.Errorf("got %d bytes of the %d before the cut, error %w", len(got), lastEvent, readErr)
	}
	return nil
}

func commonPrefix(a, b []byte) (n int) {
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}
