package steer

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"golang.org/x/sys/unix"

	"warmpath/bpf"
	"warmpath/bpf/bpftest"
	"warmpath/guards/polltest"
)

func bothPaths(t *testing.T, test func(*testing.T, Mode)) {
	t.Run("plain", func(t *testing.T) { test(t, Off) })
	t.Run("steered", func(t *testing.T) {
		bpftest.Require(t)
		test(t, On)
	})
}

func mustListen(t *testing.T, opts Options) *Group {
	t.Helper()
	g, err := Listen("127.0.0.1:0", opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { g.Close() })
	return g
}

// serve greets each connection with name and its worker's number, and holds it until the client leaves.
func serve(g *Group, name byte) (wait func()) {
	var accepting sync.WaitGroup
	for worker, listener := range g.Listeners() {
		accepting.Go(func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					return
				}
				g.Opened(worker)
				g.Settled(worker)
				go func() {
					defer g.Closed(worker)
					defer conn.Close()
					_, _ = conn.Write([]byte{name, byte(worker)})
					_, _ = io.Copy(io.Discard, conn)
				}()
			}
		})
	}
	return accepting.Wait
}

func dial(t *testing.T, addr net.Addr) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", addr.String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

func greeting(t *testing.T, conn net.Conn) (name byte, worker int) {
	t.Helper()
	var got [2]byte
	_ = conn.SetReadDeadline(time.Now().Add(30 * time.Second))
	if _, err := io.ReadFull(conn, got[:]); err != nil {
		t.Fatalf("a connection was lost: %v", err)
	}
	return got[0], int(got[1])
}

// connect opens n connections one after another, and groups them by worker.
func connect(t *testing.T, g *Group, n int) [][]net.Conn {
	t.Helper()
	byWorker := make([][]net.Conn, len(g.listeners))
	for range n {
		conn := dial(t, g.Addr())
		_, worker := greeting(t, conn)
		byWorker[worker] = append(byWorker[worker], conn)
	}
	return byWorker
}

func wantSpread(t *testing.T, byWorker [][]net.Conn, want ...int) {
	t.Helper()
	var got []int
	for _, conns := range byWorker {
		got = append(got, len(conns))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("connections per worker: got %v, want %v", got, want)
	}
}

func TestLeastConnections(t *testing.T) {
	bpftest.Require(t)
	set := metrics.NewSet()
	g := mustListen(t, Options{Workers: 4, Mode: On, Metrics: set})
	serve(g, 'a')
	byWorker := connect(t, g, 40)
	wantSpread(t, byWorker, 10, 10, 10, 10)

	for _, conn := range byWorker[2] {
		conn.Close()
	}
	polltest.Eventually(t, "worker 2 to be idle", func() bool { return g.program.loads[2].open.Load() == 0 })
	wantSpread(t, connect(t, g, 10), 0, 0, 10, 0)
	bpftest.WantMetrics(t, set, "warmpath_fastpath_steered_total 50", `warmpath_fastpath_active{feature="steer"} 1`)
}

func TestStreamsOutweighAnyNumberOfIdleConnections(t *testing.T) {
	bpftest.Require(t)
	g := mustListen(t, Options{Workers: 3, Mode: On})
	serve(g, 'a')
	g.AddStreams(0, 2)
	g.AddStreams(1, 1)
	wantSpread(t, connect(t, g, 50), 0, 0, 50)
	// Among those with the fewest streams, connections decide.
	g.AddStreams(2, 1)
	wantSpread(t, connect(t, g, 54), 0, 52, 2)
	g.AddStreams(0, -2)
	wantSpread(t, connect(t, g, 60), 60, 0, 0)
}

func TestBurstSpreadsBeforeAnyAccept(t *testing.T) {
	bpftest.Require(t)
	g := mustListen(t, Options{Workers: 4, Mode: On})
	g.AddStreams(0, 1) // without reservations, worker 0 would never be the least loaded
	for range 100 {
		dial(t, g.Addr())
	}
	for worker := range g.program.loads {
		if n := g.program.loads[worker].steered.Load(); n < 15 {
			t.Errorf("worker %d got %d of 100 connections", worker, n)
		}
	}
}

func TestAbandonedHandshakesLeaveNoLoad(t *testing.T) {
	bpftest.Require(t)
	g := mustListen(t, Options{Workers: 2, Mode: On})
	serve(g, 'a')
	g.AddStreams(1, 50)
	for range 20 {
		abandonHandshake(t, g.Addr().(*net.TCPAddr))
	}
	polltest.Eventually(t, "the handshakes to be steered", func() bool { return g.program.loads[0].steered.Load() >= 20 })
	g.AddStreams(1, -50)
	time.Sleep(300 * time.Millisecond) // longer than a reservation lasts
	wantSpread(t, connect(t, g, 20), 10, 10)
}

// abandonHandshake sends a SYN from a socket that is deaf to the answer.
func abandonHandshake(t *testing.T, addr *net.TCPAddr) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	if err := unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll); err != nil {
		t.Fatal(err)
	}
	err = unix.Connect(fd, &unix.SockaddrInet4{Port: addr.Port, Addr: [4]byte(addr.IP.To4())})
	if !errors.Is(err, unix.EINPROGRESS) {
		t.Fatalf("connect: %v", err)
	}
}

func TestQueuedConnectionsSurviveTheirListener(t *testing.T) {
	bpftest.Require(t)
	g := mustListen(t, Options{Workers: 2, Mode: On})
	var conns []net.Conn
	for range 100 {
		conns = append(conns, dial(t, g.Addr()))
	}
	g.Listeners()[0].Close()
	serve(g, 'a')
	for _, conn := range conns {
		greeting(t, conn)
	}
	if g.Migrated() == 0 {
		t.Error("no migration was counted")
	}
}

func TestAddressInUse(t *testing.T) {
	bothPaths(t, func(t *testing.T, mode Mode) {
		for _, workers := range []int{1, 3} {
			opts := Options{Workers: workers, Mode: mode}
			g := mustListen(t, opts)
			if _, err := Listen(g.Addr().String(), opts); !errors.Is(err, syscall.EADDRINUSE) {
				t.Fatalf("a second group of %d: got %v, want address in use", workers, err)
			}
			serve(g, 'a')
			connect(t, g, 5)

			// A restart must not have to wait for the last run's connections.
			g.Close()
			again, err := Listen(g.Addr().String(), opts)
			if err != nil {
				t.Fatal(err)
			}
			again.Close()
		}
	})
}

func TestFallsBackWithoutCapabilities(t *testing.T) {
	if !bpftest.Unprivileged(t) {
		return
	}
	var log bytes.Buffer
	set := metrics.NewSet()
	g := mustListen(t, Options{Workers: 2, Metrics: set, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	serve(g, 'a')
	connect(t, g, 10)
	if status := g.Status(); status.Active || status.Reason != bpf.NoCapability || !strings.Contains(log.String(), "CAP_BPF") {
		t.Errorf("status %+v, log %q", status, &log)
	}
	bpftest.WantMetrics(t, set, "warmpath_fastpath_steered_total 0", `warmpath_fastpath_active{feature="steer"} 0`,
		`warmpath_fastpath_fallback_total{feature="steer",reason="no_capability"} 1`)
	if err := Probe(); !errors.Is(err, bpf.ErrNoCapability) {
		t.Errorf("with steering required: got %v", err)
	}
}

func TestSteersWithServiceCapabilities(t *testing.T) {
	if !bpftest.Unprivileged(t, bpftest.ServiceCapabilities...) {
		return
	}
	for _, workers := range []int{1, MaxWorkers} {
		g := mustListen(t, Options{Workers: workers, Mode: On})
		serve(g, 'a')
		wantSpread(t, connect(t, g, workers), slices.Repeat([]int{1}, workers)...)
		if g.Steered() != uint64(workers) {
			t.Errorf("steered %d of %d", g.Steered(), workers)
		}
	}
}

func TestBadOptions(t *testing.T) {
	f := func(addr string, opts Options, want string) {
		t.Helper()
		if _, err := Listen(addr, opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	f("127.0.0.1:0", Options{Workers: -1}, "use 1 to 256")
	f("127.0.0.1:0", Options{Workers: MaxWorkers + 1}, "use 1 to 256")
	f("127.0.0.1:0", Options{Mode: "yes"}, "use auto, on or off")
	f("127.0.0.1", Options{}, "missing port")
}
