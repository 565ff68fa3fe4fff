package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/bpf/bpftest"
	"warmpath/daemon/daemontest"
)

// relayFleet is a daemon with the kernel relay, in front of one engine.
type relayFleet struct {
	*daemontest.Daemon
	engine *engine.Server
	t      *testing.T
}

func startRelayFleet(t *testing.T, yaml string, opts engine.Options) relayFleet {
	t.Helper()
	bpftest.Require(t)
	if opts.Timing.DecodeStep == 0 {
		opts.Timing = engine.Paced(5 * time.Millisecond)
	}
	e := engine.StartFor(t, opts)
	d := daemontest.Start(t, daemontest.Options{YAML: "kernel_relay: true\n" + yaml, FastPath: "on", Endpoints: []string{e.URL}})
	return relayFleet{d, e, t}
}

func relayChat(prompt string, tokens int) daemontest.Chat {
	return daemontest.Chat{Turns: []string{prompt}, MaxTokens: tokens, Stream: true}
}

func (f relayFleet) relayed() float64 { return f.Metric("warmpath_fastpath_relayed_bytes_total") }

// open starts a stream, and returns once the kernel is relaying it.
func (f relayFleet) open(tokens int) *http.Response {
	f.t.Helper()
	before := f.relayed()
	response, err := f.Open(f.t.Context(), http.MethodPost, f.URL+daemontest.ChatPath, relayChat("hello", tokens).JSON())
	if err != nil {
		f.t.Fatal(err)
	}
	eventually(f.t, "a relayed event", func() bool { return f.relayed() > before })
	return response
}

func (f relayFleet) wantWhole(answer daemontest.Answer, prompt string, tokens int) {
	f.t.Helper()
	if answer.Err != nil || answer.Text() != engine.Reply(prompt, tokens) || !strings.HasSuffix(answer.Body, "data: [DONE]\n\n") {
		f.t.Fatalf("status %d, error %v, body ending in %q", answer.Status, answer.Err, answer.Body[max(0, len(answer.Body)-300):])
	}
}

func TestKernelRelayKeepsConnectionsAndUsage(t *testing.T) {
	t.Parallel()
	f := startRelayFleet(t, "probes: {interval: 1h, models_interval: 1h, metrics_interval: 1h}\ntimeouts: {keep_alive: 1m}",
		engine.Options{MaxModelLen: 1 << 22, KeepAlive: time.Minute})
	prompt := strings.Repeat("a cached prompt ", 100)
	f.wantWhole(f.Chat(relayChat(prompt, 40)), prompt, 40)
	for range 3 {
		f.wantWhole(f.Chat(relayChat(prompt, 40)), prompt, 40)
	}
	// A connection that has been lent still takes a body larger than its buffer.
	padded := strings.Repeat(" ", 8<<20) + daemontest.Chat{Turns: []string{prompt}, MaxTokens: 3}.JSON()
	if answer := f.Post(daemontest.ChatPath, padded); answer.Text() != engine.Reply(prompt, 3) {
		t.Errorf("a large request: %+v", answer)
	}
	for i, r := range f.engine.Requests() {
		if r.RemoteAddr != f.engine.Last().RemoteAddr {
			t.Errorf("request %d came from %s, and the last from %s", i, r.RemoteAddr, f.engine.Last().RemoteAddr)
		}
	}
	if got := f.Metric("warmpath_fastpath_steered_total"); got != 1 {
		t.Errorf("the client made %v connections", got)
	}
	if f.relayed() == 0 || f.Metric("warmpath_fastpath_streams_total", `outcome="kernel"`) == 0 {
		t.Error("nothing was relayed")
	}
	if got, want := f.Metric("warmpath_cache_confirmed_tokens_total"), 4*300.0; got < want {
		t.Errorf("%v cached tokens were seen in usage events, want %v or more", got, want)
	}
}

func TestKernelRelayClientLeaves(t *testing.T) {
	t.Parallel()
	f := startRelayFleet(t, "", engine.Options{})
	f.open(30000).Body.Close()
	eventually(t, "the engine to see the close", func() bool { return f.engine.Inflight() == 0 })
	eventually(t, "the client to be blamed", func() bool { return f.Metric("warmpath_responses_cut_total", `by="client"`) == 1 })
}

func TestKernelRelayEngineDies(t *testing.T) {
	t.Parallel()
	f := startRelayFleet(t, "", engine.Options{})
	f.engine.Inject(engine.Fault{AfterTokens: 60, Cut: true})
	answer := f.Chat(relayChat("hello", 100))
	if answer.Err == nil || answer.Text() != engine.Reply("hello", 60) || f.relayed() == 0 {
		t.Errorf("error %v after %q, with %v bytes relayed", answer.Err, answer.Text(), f.relayed())
	}
	eventually(t, "the engine to be blamed", func() bool { return f.Metric("warmpath_responses_cut_total", `by="engine"`) == 1 })
}

func TestKernelRelayProgressFeedsTimeouts(t *testing.T) {
	t.Parallel()
	f := startRelayFleet(t, "timeouts: {idle: 2s, stall: 2s}\nprobes: {metrics_interval: 1h}",
		engine.Options{Timing: engine.Paced(100 * time.Millisecond)})
	// These events are too few to use up a loan, so only the kernel sees them. They outlast both
	// timeouts while a second request waits for its first token, and then they stop.
	const events = 45
	f.engine.Inject(engine.Fault{Count: 1, AfterTokens: events, Stall: true})
	stream := f.open(100)
	lift := f.engine.Inject(engine.Fault{Hang: true})
	waiting := make(chan daemontest.Answer)
	go func() { waiting <- f.Chat(relayChat("second", 1)) }()

	input := bufio.NewReader(stream.Body)
	for seen := 0; seen < events-5; {
		line, err := input.ReadString('\n')
		if err != nil {
			t.Fatalf("after %d events: %v", seen, err)
		}
		seen += strings.Count(line, `"content":`)
	}
	if n := f.Metric("warmpath_ejections_total"); n != 0 {
		t.Errorf("an engine that was generating was ejected %v times", n)
	}
	lift()
	f.wantWhole(<-waiting, "second", 1)

	if _, err := io.ReadAll(input); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a silent stream ended with %v", err)
	}
	stream.Body.Close()
	eventually(t, "the timeout to be counted", func() bool { return f.Metric("warmpath_responses_cut_total", `by="timeout"`) == 1 })
}

func TestKernelRelayStalledClient(t *testing.T) {
	t.Parallel()
	bpftest.Require(t)
	var sent atomic.Int64
	var hungUp atomic.Bool
	probes := engine.New(engine.Options{})
	endless := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != daemontest.ChatPath {
			probes.ServeHTTP(w, r)
			return
		}
		defer hungUp.Store(true)
		w.Header().Set("Content-Type", "text/event-stream")
		for event := "data: " + strings.Repeat("x", 2000) + "\n\n"; sent.Load() < 64<<20; time.Sleep(200 * time.Microsecond) {
			if _, err := io.WriteString(w, event); err != nil || http.NewResponseController(w).Flush() != nil {
				return
			}
			sent.Add(int64(len(event)))
		}
	}))
	t.Cleanup(endless.Close)
	d := daemontest.Start(t, daemontest.Options{YAML: "kernel_relay: true\nlimits: {write_timeout: 500ms}", Endpoints: []string{endless.URL}})

	stream := relayFleet{Daemon: d, t: t}.open(1)
	defer stream.Body.Close()
	eventually(t, "the engine's write to fail", hungUp.Load)
	if relayed := d.Metric("warmpath_fastpath_relayed_bytes_total"); relayed > 8<<20 || sent.Load() >= 64<<20 {
		t.Errorf("the engine sent %d bytes, and the kernel took %v, for a client that read none", sent.Load(), relayed)
	}
	if n := d.Metric("warmpath_client_timeouts_total"); n != 1 {
		t.Errorf("%v client timeouts were counted", n)
	}
	if _, err := io.ReadAll(stream.Body); err == nil {
		t.Error("the response looked complete")
	}
}

func TestKernelRelayFinishesStreamsAtShutdown(t *testing.T) {
	t.Parallel()
	f := startRelayFleet(t, "", engine.Options{})
	lift := f.engine.Inject(engine.Fault{AfterTokens: 100, Stall: true})
	stream := f.open(200) //nolint:bodyclose // Read closes it.
	f.Shutdown()
	lift()
	f.wantWhole(daemontest.Read(stream, nil), "hello", 200)
}

func TestKernelRelayLeavesOtherStreamsAlone(t *testing.T) {
	t.Parallel()
	check := func(t *testing.T, f relayFleet, answer daemontest.Answer, outcome string) {
		f.wantWhole(answer, "hello", 40)
		if n := f.Metric("warmpath_fastpath_streams_total", `outcome="`+outcome+`"`); n != 1 || f.relayed() != 0 {
			t.Errorf("%v streams were counted as %s, and %v bytes relayed", n, outcome, f.relayed())
		}
	}
	chat := relayChat("hello", 40)
	t.Run("heartbeats", func(t *testing.T) {
		f := startRelayFleet(t, "timeouts: {heartbeat: 1m}", engine.Options{})
		check(t, f, f.Chat(chat), "heartbeat")
	})
	t.Run("unix", func(t *testing.T) {
		f := startRelayFleet(t, "", engine.Options{Listen: "unix:" + filepath.Join(t.TempDir(), "s")})
		check(t, f, f.Chat(chat), "engine_socket")
	})
	t.Run("HTTP/1.0", func(t *testing.T) {
		f := startRelayFleet(t, "", engine.Options{})
		conn, err := net.Dial("tcp", f.Addr)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		fmt.Fprintf(conn, "POST %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s", daemontest.ChatPath, len(chat.JSON()), chat.JSON())
		check(t, f, daemontest.Read(http.ReadResponse(bufio.NewReader(conn), nil)), "framing") //nolint:bodyclose // Read closes it.
	})
}
