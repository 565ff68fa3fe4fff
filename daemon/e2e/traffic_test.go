package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

// defaultProbes keeps the harness from adding its quick ones.
const defaultProbes = "\nprobes: {}\n"

// install runs the real executable as a service would: in a process of its own, with a state directory.
func install(t *testing.T, yaml string) *balancer {
	t.Helper()
	return daemontest.Start(t, options{Program: daemontest.Build(t), YAML: yaml + defaultProbes, StateDir: t.TempDir(), NoWait: true})
}

// hosts are engines that each have an IP address of their own.
type hosts []*engine.Server

// startHosts gives each engine a host of its own. They stall each completion after its first token, until release.
func startHosts(t *testing.T, n int) (fleet hosts, release func()) {
	var lifts []func()
	for i := range n {
		e := engine.StartFor(t, engine.Options{Listen: fmt.Sprintf("127.0.0.%d:0", 11+i), NoRecords: true, KeepAlive: 4 * patience})
		fleet, lifts = append(fleet, e), append(lifts, e.Inject(engine.Fault{Path: "/v1/completions", AfterTokens: 1, Stall: true}))
	}
	return fleet, sync.OnceFunc(func() {
		for _, lift := range lifts {
			lift()
		}
	})
}

func (fleet hosts) config() string {
	config := "endpoints:\n"
	for _, e := range fleet {
		config += "- " + e.URL + "\n"
	}
	return config
}

// states has the given engines drained, and the others healthy.
func (fleet hosts) states(drained ...int) map[string]string {
	states := map[string]string{}
	for _, e := range fleet {
		states[e.URL] = api.StateHealthy
	}
	for _, i := range drained {
		states[fleet[i].URL] = api.StateDrained
	}
	return states
}

func host(e *engine.Server) string { return strings.Split(e.Addr, ":")[0] }

// nextTurn sends a conversation's next message, and checks that the answer is whole and its own.
func nextTurn(t *testing.T, client *http.Client, b *balancer, chat *load.Chat, text string) load.Sample {
	chat.Model, chat.MaxTokens = "demo", 4
	chat.Say("user", text)
	sample := load.Send(t.Context(), client, b.URL+"/v1/chat/completions", chat.Body())
	if sample.Err != nil || sample.Text != engine.Reply(text, chat.MaxTokens) {
		t.Errorf("a chat gave %q and %v", sample.Text, sample.Err)
	}
	chat.Say("assistant", sample.Text)
	return sample
}

// openStreams returns once n completions have begun. finish, after the engines' release, checks each to its end.
func openStreams(t *testing.T, b *balancer, n int) (finish func()) {
	var streams sync.WaitGroup
	var begun atomic.Int64
	transport := &http.Transport{DisableKeepAlives: true}
	client := &http.Client{Transport: roundTripper(func(r *http.Request) (*http.Response, error) {
		defer begun.Add(1)
		return transport.RoundTrip(r)
	})}
	t.Cleanup(streams.Wait)
	for i := range n {
		streams.Go(func() {
			prompt := fmt.Sprint(i, " is a stream through ", b.URL)
			body, _ := json.Marshal(map[string]any{"model": "demo", "prompt": prompt, "max_tokens": 8, "stream": true})
			if got := load.Send(t.Context(), client, b.URL+"/v1/completions", body); t.Context().Err() == nil && (got.Err != nil || got.Text != engine.Reply(prompt, 8)) {
				t.Errorf("stream %d gave %q and %v", i, got.Text, got.Err)
			}
		})
		if i%100 == 99 || i == n-1 {
			eventually(t, "the streams to begin", func() bool { return begun.Load() == int64(i+1) })
		}
	}
	return streams.Wait
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// traffic is a steady run of chats, none of which may fail. The client never repeats a request.
type traffic struct {
	t        *testing.T
	answered atomic.Int64
	stop     func()
}

// startTraffic uses kept-alive connections and new ones, for streams and for plain answers.
func startTraffic(t *testing.T, b *balancer) *traffic {
	var senders sync.WaitGroup
	var stopped atomic.Bool
	run := &traffic{t: t, stop: func() { stopped.Store(true); senders.Wait() }}
	t.Cleanup(run.stop)
	for sender := range 4 {
		client := &http.Client{Transport: &http.Transport{DisableKeepAlives: sender < 2}}
		senders.Go(func() {
			defer client.CloseIdleConnections()
			for i := 0; !stopped.Load() && !t.Failed(); i++ {
				nextTurn(t, client, b, &load.Chat{Stream: sender%2 == 0}, fmt.Sprint(i, " from ", sender))
				run.answered.Add(1)
				time.Sleep(10 * time.Millisecond)
			}
		})
	}
	run.flows()
	return run
}

// flows waits for another 40 answers.
func (run *traffic) flows() {
	run.t.Helper()
	want := run.answered.Load() + 40
	eventually(run.t, "traffic", func() bool { return run.answered.Load() >= want || run.t.Failed() })
	if run.t.Failed() {
		run.t.FailNow()
	}
}

// startDrain returns once `drain --wait` has printed want. finish waits for it to succeed.
func startDrain(t *testing.T, b *balancer, target, want string) (running func() bool, finish func()) {
	t.Helper()
	var output lockedText
	command := b.Command("drain", target, "--wait")
	command.Stdout, command.Stderr = &output, &output
	must(t, command.Start())
	running = func() bool { return daemontest.Running(command.Process.Pid) }
	eventually(t, want, func() bool { return strings.Contains(output.String(), want) || !running() })
	if !running() {
		t.Fatalf("the drain did not wait: %s", &output)
	}
	return running, func() {
		t.Helper()
		if err := command.Wait(); err != nil || !strings.HasSuffix(output.String(), ": drained\n") {
			t.Fatalf("the drain ended with %v: %s", err, &output)
		}
	}
}

type lockedText struct {
	mu   sync.Mutex
	text []byte
}

func (l *lockedText) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, p...)
	return len(p), nil
}

func (l *lockedText) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.text)
}
