package steer

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"warmpath/bpf/bpftest"
)

const inheritedListeners = 3

// TestMain doubles as the successor process, which serves until its input ends.
func TestMain(m *testing.M) {
	mode := os.Getenv("STEER_SUCCESSOR_MODE")
	if mode == "" {
		os.Exit(m.Run())
	}
	var files []*os.File
	for i := range inheritedListeners {
		files = append(files, os.NewFile(uintptr(3+i), "inherited"))
	}
	workers, _ := strconv.Atoi(os.Getenv("STEER_SUCCESSOR_WORKERS"))
	g, err := Adopt(files, Options{Workers: workers, Mode: Mode(mode)})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	serve(g, 'b')
	fmt.Println(len(g.Listeners()))
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// startSuccessor returns once a new process serves g's sockets.
func startSuccessor(t *testing.T, g *Group, mode Mode, workers int) (listeners int, stop func()) {
	t.Helper()
	files, err := g.Files()
	if err != nil {
		t.Fatal(err)
	}
	defer closeFiles(files)
	child := exec.Command("/proc/self/exe")
	child.Env = append(os.Environ(), "STEER_SUCCESSOR_MODE="+string(mode), "STEER_SUCCESSOR_WORKERS="+strconv.Itoa(workers))
	child.ExtraFiles, child.Stderr = files, os.Stderr
	_, _ = child.StdinPipe()
	output, _ := child.StdoutPipe()
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	stop = func() {
		_ = child.Process.Kill()
		_ = child.Wait()
	}
	t.Cleanup(stop)
	if _, err := fmt.Fscanln(output, &listeners); err != nil {
		t.Fatalf("the successor did not start: %v", err)
	}
	return listeners, stop
}

// handOver checks that connections made before, during and after a handover all reach the successor.
func handOver(t *testing.T, from, to Mode, workers, wantListeners int) {
	t.Helper()
	g := mustListen(t, Options{Workers: inheritedListeners, Mode: from})
	var conns []net.Conn
	arrive := func() {
		for range 30 {
			conns = append(conns, dial(t, g.Addr()))
		}
	}
	arrive()
	if listeners, _ := startSuccessor(t, g, to, workers); listeners != wantListeners {
		t.Errorf("the successor has %d listeners, want %d", listeners, wantListeners)
	}
	arrive()
	g.Close()
	arrive()
	for _, conn := range conns {
		if name, _ := greeting(t, conn); name != 'b' {
			t.Fatalf("greeted by %c", name)
		}
	}
}

func TestHandoverOnPlainSockets(t *testing.T) {
	handOver(t, Off, Off, 1, inheritedListeners)
}

func TestHandoverWithServiceCapabilities(t *testing.T) {
	if !bpftest.Unprivileged(t, bpftest.ServiceCapabilities...) {
		return
	}
	handOver(t, On, On, 3, 3)
	handOver(t, On, On, 1, 1)
	handOver(t, On, On, 5, 5)
	handOver(t, Off, On, 2, 2)
	handOver(t, On, Off, 2, inheritedListeners)
}

func TestReclaimFromFailedSuccessor(t *testing.T) {
	bpftest.Require(t)
	g := mustListen(t, Options{Workers: inheritedListeners, Mode: On})
	_, stop := startSuccessor(t, g, On, 5)
	stop()
	serve(g, 'a')
	greeting(t, dial(t, g.Addr()))
	if err := g.Reclaim(); err != nil {
		t.Fatal(err)
	}
	connect(t, g, 9)
	if g.Steered() != 9 {
		t.Errorf("steered %d of the 9 connections made after Reclaim", g.Steered())
	}
}

func TestPassingFilesKeepsListenersNonblocking(t *testing.T) {
	g := mustListen(t, Options{Mode: Off})
	files, err := g.Files()
	if err != nil {
		t.Fatal(err)
	}
	defer closeFiles(files)
	flags, err := unix.FcntlInt(files[0].Fd(), unix.F_GETFL, 0)
	if err != nil || flags&unix.O_NONBLOCK == 0 {
		t.Errorf("flags %#x, error %v", flags, err)
	}
}

func TestAdoptRefusesOtherFiles(t *testing.T) {
	connected, err := dial(t, mustListen(t, Options{Mode: Off}).Addr()).(*net.TCPConn).File()
	if err != nil {
		t.Fatal(err)
	}
	null, err := os.Open(os.DevNull)
	if err != nil {
		t.Fatal(err)
	}
	for _, files := range [][]*os.File{nil, {connected}, {null}} {
		if _, err := Adopt(files, Options{}); err == nil {
			t.Errorf("adopted %v", files)
		}
	}
}
