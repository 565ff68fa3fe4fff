package relay

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"warmpath/bpf"
	"warmpath/bpf/bpftest"
	"warmpath/guards/polltest"
)

const patience = time.Minute

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRelay(t testing.TB, opts Options) *Relay {
	t.Helper()
	bpftest.Require(t)
	r, err := New(opts)
	must(t, err)
	t.Cleanup(func() {
		if n := r.Attached(); n != 0 {
			t.Errorf("%d sockets are still attached", n)
		}
		must(t, r.Close())
	})
	return r
}

// lentCircuit returns a circuit whose stream the kernel holds.
func lentCircuit(t testing.TB, r *Relay) *circuit {
	t.Helper()
	c, err := r.newCircuit(patience)
	must(t, err)
	t.Cleanup(c.close)
	c.lend(t)
	return c
}

func (c *circuit) lend(t testing.TB) {
	t.Helper()
	must(t, c.engine.Lend(socketClient{c.toClient}))
}

func (c *circuit) send(t testing.TB, segment []byte) {
	t.Helper()
	_, err := c.server.Write(segment)
	must(t, err)
}

// sendAlone sends a segment, waits for the program's verdict, and reports whether it was relayed.
func (c *circuit) sendAlone(t testing.TB, segment []byte) (relayed bool) {
	t.Helper()
	s := c.engine.slot
	loan, passed := s.loan.Load(), s.passed.Load()
	c.send(t, segment)
	polltest.Eventually(t, "the segment to arrive", func() bool { return s.loan.Load() != loan || s.passed.Load() != passed })
	return s.passed.Load() == passed
}

func (c *circuit) reclaim(t testing.TB, want int) {
	t.Helper()
	got, err := c.engine.Reclaim(context.Background(), patience)
	if err != nil || got != want {
		t.Fatalf("reclaimed after %d bytes with error %v, want %d bytes", got, err, want)
	}
}

func TestWorksWithServiceCapabilities(t *testing.T) {
	if !bpftest.Unprivileged(t, bpftest.ServiceCapabilities...) {
		return
	}
	set := metrics.NewSet()
	c := lentCircuit(t, newRelay(t, Options{Marker: UsageMarker, Metrics: set}))
	hello := event("hello")
	c.send(t, hello)
	must(t, c.expectRelayed(hello))
	c.reclaim(t, len(hello))
	bpftest.WantMetrics(t, set, fmt.Sprint("warmpath_fastpath_relayed_bytes_total ", len(hello)),
		"warmpath_fastpath_trimmed_bytes_total 0", `warmpath_fastpath_active{feature="relay"} 1`)
}

func TestUnavailableWithoutCapabilities(t *testing.T) {
	if !bpftest.Unprivileged(t) {
		return
	}
	set := metrics.NewSet()
	if _, err := New(Options{Metrics: set}); !errors.Is(err, bpf.ErrNoCapability) {
		t.Errorf("got %v", err)
	}
	bpftest.WantMetrics(t, set, "warmpath_fastpath_relayed_bytes_total 0",
		`warmpath_fastpath_fallback_total{feature="relay",reason="no_capability"} 1`)
}

// withoutTrimming makes each call that would trim a segment return result instead.
func withoutTrimming(result int32) func(*ebpf.ProgramSpec) {
	return func(program *ebpf.ProgramSpec) {
		for i, ins := range program.Instructions {
			if ins.IsBuiltinCall() && ins.Constant == int64(asm.FnSkbAdjustRoom) {
				program.Instructions[i] = asm.Mov.Imm(asm.R0, result).WithMetadata(ins.Metadata)
			}
		}
	}
}

func TestSelfTestCatchesDuplicatedBytes(t *testing.T) {
	bpftest.Require(t)
	_, err := open(Options{}, withoutTrimming(0))
	if !errors.Is(err, errSelfTest) || !strings.Contains(err.Error(), "overlapping retransmission: got") {
		t.Fatalf("got %v", err)
	}
}

func TestLostPlaceIsReportedToTheReader(t *testing.T) {
	set := metrics.NewSet()
	c := lentCircuit(t, newRelay(t, Options{Metrics: set}))
	c.sendAlone(t, event("first"))
	c.engine.slot.sequence.Add(1000)
	c.send(t, event("second"))
	if err := c.expectPassed(event("second")); !errors.Is(err, ErrBroken) {
		t.Fatalf("got %v", err)
	}
	bpftest.WantMetrics(t, set, "warmpath_fastpath_broken_total 1")
}

func TestOverlaps(t *testing.T) {
	r := newRelay(t, Options{})
	for _, size := range []int{1, 4094, 4095, 4096, 8190, 20000} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			c := lentCircuit(t, r)
			must(t, c.sendOverlapping(bytes.Repeat([]byte("x"), size), []byte("the new part"), c.expectPassed))
			c.send(t, []byte("and on"))
			must(t, c.expectPassed([]byte("and on")))
		})
	}
}

func TestLoanWaitsForUnreadBytes(t *testing.T) {
	c := lentCircuit(t, newRelay(t, Options{}))
	odd, plain := []byte("5;x\r\nabc\n\n\r\n"), event("plain")
	if c.sendAlone(t, odd) || c.sendAlone(t, plain) {
		t.Fatal("an event overtook one that was left to the reader")
	}
	must(t, c.expectPassed(odd))
	c.reclaim(t, 0)
	if c.lend(t); c.engine.Lent() {
		t.Fatal("lent with bytes unread")
	}
	must(t, c.expectPassed(plain))
	if c.lend(t); !c.sendAlone(t, plain) {
		t.Fatal("a new loan relayed nothing")
	}
	c.reclaim(t, len(plain))
	if c.sendAlone(t, plain) {
		t.Fatal("relayed after Reclaim")
	}
}

func TestProgress(t *testing.T) {
	c := lentCircuit(t, newRelay(t, Options{}))
	if relayed, _ := c.engine.Progress(); relayed != 0 {
		t.Error("a new loan reports progress")
	}
	start := time.Now()
	c.send(t, event("a"))
	must(t, c.expectRelayed(event("a")))
	time.Sleep(20 * time.Millisecond)
	if relayed, idle := c.engine.Progress(); relayed != len(event("a")) || idle < 20*time.Millisecond || idle > time.Since(start) {
		t.Errorf("idle for %v, relayed %v", idle, relayed)
	}
}

func TestWait(t *testing.T) {
	r := newRelay(t, Options{})
	for name, cause := range map[string]func(*circuit) error{
		"last chunk": func(c *circuit) error { _, err := c.server.Write([]byte("0\r\n\r\n")); return err },
		"close":      func(c *circuit) error { return c.server.Close() },
		"reset":      func(c *circuit) error { return errors.Join(c.server.SetLinger(0), c.server.Close()) },
	} {
		c := lentCircuit(t, r)
		if c.sendAlone(t, event("a")); c.engine.Wait(t.Context(), 10*time.Millisecond) {
			t.Fatal("a relayed event woke the reader")
		}
		// Unlike its own timeout, the context ends a wait without a last look at the socket.
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		time.AfterFunc(20*time.Millisecond, func() { _ = cause(c) })
		if !c.engine.Wait(ctx, time.Hour) {
			t.Errorf("%s: the reader slept on", name)
		}
		cancel()
	}
}

func TestEngineCloseReachesTheReader(t *testing.T) {
	c := lentCircuit(t, newRelay(t, Options{}))
	c.sendAlone(t, event("a"))
	must(t, c.server.Close())
	if _, err := c.toEngine.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Fatalf("got %v", err)
	}
	c.reclaim(t, len(event("a")))
	must(t, c.toClient.Close())
	if got, err := io.ReadAll(c.client); err != nil || !bytes.Equal(got, event("a")) {
		t.Fatalf("the client got %q, %v", got, err)
	}
}

// congest spends a whole loan on a client that reads nothing, and returns what was relayed.
func (c *circuit) congest(t *testing.T) (relayed []byte) {
	must(t, c.toClient.SetWriteBuffer(4096))
	for i := 0; ; i++ {
		next := event(strings.Repeat(fmt.Sprint(i, " "), 3000))
		if !c.sendAlone(t, next) {
			must(t, c.expectPassed(next))
			return relayed
		}
		if relayed = append(relayed, next...); len(relayed) > 256<<10 {
			t.Fatal("the loan has no bound")
		}
	}
}

func TestReclaimWaitsForTheBacklog(t *testing.T) {
	c := lentCircuit(t, newRelay(t, Options{}))
	want := c.congest(t)
	if n, err := c.engine.Reclaim(t.Context(), 50*time.Millisecond); n != len(want) || !errors.Is(err, ErrClientStalled) {
		t.Fatalf("from a stalled client: %d bytes, %v", n, err)
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := c.engine.Reclaim(cancelled, 0); !errors.Is(err, context.Canceled) || !c.engine.Lent() {
		t.Fatalf("when cancelled: %v", err)
	}

	received := make(chan []byte)
	go func() {
		all, _ := io.ReadAll(c.client)
		received <- all
	}()
	c.reclaim(t, 0)
	_, err := c.toClient.Write([]byte("the end"))
	must(t, errors.Join(err, c.toClient.Close()))
	if got := <-received; !bytes.Equal(got, append(want, "the end"...)) {
		t.Fatalf("the client got %d bytes ending in %q, want %d", len(got), got[max(0, len(got)-10):], len(want)+7)
	}
}

func TestReclaimNoticesDepartedClient(t *testing.T) {
	r := newRelay(t, Options{})
	for name, before := range map[string]func(*circuit){"congested": func(c *circuit) { c.congest(t) }, "idle": func(*circuit) {}} {
		c := lentCircuit(t, r)
		before(c)
		must(t, errors.Join(c.client.SetLinger(0), c.client.Close()))
		if _, err := c.toClient.Read(make([]byte, 1)); err == nil {
			t.Fatal("the client is still there")
		}
		c.sendAlone(t, event("late")) // the kernel may well report this redirect as a success
		if _, err := c.engine.Reclaim(t.Context(), patience); !errors.Is(err, ErrClientGone) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// Bytes left to a reader that is busy must close the engine's window, as on a plain socket.
func TestUnreadBytesSlowTheEngine(t *testing.T) {
	c := lentCircuit(t, newRelay(t, Options{}))
	block := bytes.Repeat([]byte("0123456789abcdef"), 1<<12)
	sent := 0
	for {
		must(t, c.server.SetWriteDeadline(time.Now().Add(500*time.Millisecond)))
		n, err := c.server.Write(block)
		if sent += n; errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		if must(t, err); sent > 64<<20 {
			t.Fatal("the kernel queued 64 MiB for a reader that takes nothing")
		}
	}
	must(t, c.expectPassed(bytes.Repeat(block, sent/len(block)+1)[:sent]))
}

func TestSocketsAreBoundedAndOutliveClose(t *testing.T) {
	r := newRelay(t, Options{MaxSockets: 2})
	first, second := lentCircuit(t, r), lentCircuit(t, r)
	dialed, accepted, err := connectedPair(time.Now().Add(patience))
	must(t, err)
	defer dialed.Close()
	defer accepted.Close()
	if _, err := r.Attach(dialed); err == nil {
		t.Fatal("attached a third socket")
	}
	first.sendAlone(t, []byte("leaves a count behind"))
	first.close()
	third := lentCircuit(t, r)

	must(t, r.Close())
	for _, c := range []*circuit{second, third} {
		c.send(t, event("a"))
		must(t, c.expectRelayed(event("a")))
		c.close()
	}
	if r.objects.Engines.FD() >= 0 || r.RelayedBytes() != 2*uint64(len(event("a"))) {
		t.Errorf("after the last socket: map descriptor %d, %d bytes counted", r.objects.Engines.FD(), r.RelayedBytes())
	}
}

func TestRefusesUnixClient(t *testing.T) {
	c := lentCircuit(t, newRelay(t, Options{}))
	c.reclaim(t, 0)
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	client := os.NewFile(uintptr(pair[0]), "client")
	defer client.Close()
	defer unix.Close(pair[1])
	if err := c.engine.Lend(socketClient{client}); err == nil || c.engine.Lent() {
		t.Fatalf("got %v", err)
	}
}
