package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/benchmarks/engine"
)

// blackHole takes over an address with a listener whose queue is full, so that a dial there hangs.
func blackHole(t *testing.T, address string) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	socket, _ := listener.(*net.TCPListener).SyscallConn()
	_ = socket.Control(func(fd uintptr) { err = unix.Listen(int(fd), 0) })
	if err != nil {
		t.Fatal(err)
	}
	filler, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { filler.Close() })
}

func TestConnectTimeoutMovesOn(t *testing.T) {
	t.Parallel()
	lost, good := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, inTurn+rareProbes+"timeouts: {connect: 500ms}", lost.URL, good.URL)
	lost.Close()
	blackHole(t, lost.Addr)
	for range 2 {
		wantFrom(t, d.Chat(say("hi")), good)
	}
	if d.Metric("warmpath_retries_total", `reason="connect"`) == 0 {
		t.Error("no dial timed out")
	}
}

func TestFirstByteTimeout(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "timeouts: {first_byte: 300ms, idle: 1h}", e.URL)
	lift := e.Inject(engine.Fault{Hang: true})
	for _, c := range []chat{say("hi"), streamed(say("hi"))} {
		wantRefusal(t, d.Chat(c), 504)
		eventually(t, "the engine's request to be closed", func() bool { return e.Inflight() == 0 })
	}
	lift()
	// Engines send a stream's head at once, which must not pass for its first byte.
	e.Inject(engine.Fault{Stall: true})
	if a := d.Chat(streamed(say("hi"))); a.Status != 504 && (a.Status != 200 || a.Err == nil || isTimeout(a.Err)) {
		t.Errorf("got %s, want a timeout or a cut", show(a))
	}
}

func TestIdleTimeoutCutsASilentStreamButNotALongPrefill(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "timeouts: {first_byte: 1h, idle: 1s}", e.URL)
	e.Inject(engine.Fault{Pause: 1500 * time.Millisecond, Count: 1})
	mustChat(t, d, streamed(say("hi")))

	e.Inject(engine.Fault{Stall: true, AfterTokens: 3})
	if a := d.Chat(streamed(say("hi"))); a.Err == nil || isTimeout(a.Err) || a.Text() != engine.Reply("hi", 3) {
		t.Errorf("got %s, want three tokens and a cut", show(a))
	}
	eventually(t, "the cut to be counted", func() bool {
		return e.Last().Aborted && d.Metric("warmpath_responses_cut_total", `by="timeout"`) == 1
	})
}

func TestLiveStreamOutlastsEveryTimeout(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Timing: engine.Paced(20 * time.Millisecond)})
	d := front(t, `
timeouts: {connect: 1500ms, first_byte: 1500ms, idle: 1500ms, stall: 1s, keep_alive: 1s}
limits: {head_timeout: 1500ms, body_timeout: 1500ms, idle_timeout: 1s, write_timeout: 1s}
queue: {timeout: 1s}`, e.URL)
	mustChat(t, d, chat{Turns: []string{"go on"}, MaxTokens: 200, Stream: true})
	wantBlameless(t, d, e.URL)
}

func TestHeartbeatsFillSilencesBetweenEvents(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		const beat = ": keep-alive\n\n"
		second := event("second")
		next := make(chan struct{}, 2)
		defer close(next)
		url := onTheWire(t, func(conn net.Conn, _ *http.Request) {
			fmt.Fprint(conn, streamHead)
			<-next
			fmt.Fprint(conn, chunk(event("first")))
			<-next
			fmt.Fprint(conn, chunk(second[:20]))
			time.Sleep(200 * time.Millisecond)
			fmt.Fprint(conn, chunk(second[20:]), chunk(""))
		})
		body := dial(t, front(t, "timeouts: {heartbeat: 20ms}", url)).send(post(streamed(say("hi")).JSON())).head().Body
		var got []byte
		for _, awaited := range []string{beat + beat, event("first") + beat + beat} {
			for piece := make([]byte, 512); !strings.Contains(string(got), awaited); {
				n, err := body.Read(piece)
				if got = append(got, piece[:n]...); err != nil {
					t.Fatalf("%v after %q", err, got)
				}
			}
			next <- struct{}{}
		}
		rest, err := io.ReadAll(body)
		if all := string(got) + string(rest); err != nil || !strings.Contains(all, second) || strings.ReplaceAll(all, beat, "") != event("first")+second {
			t.Errorf("got %q and %v, want both events unbroken", all, err)
		}
	})
}

func TestHeartbeatsAreOffByDefaultAndNeverInJSON(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	e.Inject(engine.Fault{Pause: 200 * time.Millisecond, AfterTokens: 2})
	for yaml, c := range map[string]chat{"": streamed(say("hi")), "timeouts: {heartbeat: 10ms}": say("hi")} {
		if a := mustChat(t, front(t, yaml, e.URL), c); strings.Contains(a.Body, "keep-alive") {
			t.Errorf("with %q: %s", yaml, a.Body)
		}
	}
}

func TestHeartbeatsDoNotKeepADeadStreamAlive(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	e.Inject(engine.Fault{Stall: true, AfterTokens: 2})
	a := front(t, "timeouts: {heartbeat: 20ms, idle: 500ms}", e.URL).Chat(streamed(say("hi")))
	if a.Err == nil || isTimeout(a.Err) || !strings.Contains(a.Body, ": keep-alive") {
		t.Errorf("got %s, want heartbeats and then a cut", show(a))
	}
}
