package kvevents

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/VictoriaMetrics/metrics"
	"go.uber.org/goleak"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/model"
	"warmpath/benchmarks/engine/publish"
	"warmpath/guards/polltest"
	"warmpath/scheduler/prefix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const anyPort = "tcp://127.0.0.1:0"

var eventually = polltest.Eventually

// ids is a prompt of whole strides. Prompts of one family are prefixes of each other.
func ids(family uint32, strides int) []uint32 {
	tokens := make([]uint32, strides*prefix.StrideTokens)
	for i := range tokens {
		tokens[i] = family*1000 + uint32(i)
	}
	return tokens
}

// follower is a subscriber with its index.
type follower struct {
	*Subscriber
	t     *testing.T
	index prefix.TokenIndex
	lost  atomic.Int64
}

func newFollower(t *testing.T, opts Options) *follower {
	t.Helper()
	f := &follower{t: t}
	opts.Index, opts.Metrics, opts.OnCacheLost = &f.index, metrics.NewSet(), func() { f.lost.Add(1) }
	var err error
	if f.Subscriber, err = New(opts); err != nil {
		t.Fatal(err)
	}
	return f
}

func follow(t *testing.T, opts Options) *follower {
	t.Helper()
	f, done := newFollower(t, opts), make(chan struct{})
	go func() {
		f.Run(t.Context())
		close(done)
	}()
	t.Cleanup(func() { <-done })
	return f
}

func (f *follower) match(tokens []uint32, adapter, salt string) (gpu, anyTier int) {
	var chain prefix.TokenChain
	chain.Set(tokens, adapter, salt)
	return f.index.Match(&chain, 0)
}

func (f *follower) strides(family uint32) int {
	gpu, _ := f.match(ids(family, 16), "", "")
	return gpu
}

// await waits for a status, and then checks how many strides of families 1, 2, ... are listed.
func (f *follower) await(status string, strides ...int) {
	f.t.Helper()
	want := fmt.Sprint(status, strides)
	var got string
	if !polltest.Within(polltest.Patience, func() bool {
		var have []int
		for i := range strides {
			have = append(have, f.strides(uint32(i+1)))
		}
		got = fmt.Sprint(f.Status(), have)
		return got == want
	}) {
		f.t.Fatalf("%s, want %s", got, want)
	}
}

func (f *follower) counter(series string) uint64 {
	return f.opts.Metrics.GetOrCreateCounter("warmpath_kv_events_" + series).Get()
}

// startEngine has room for eight strides, of four blocks each.
func startEngine(t *testing.T, events publish.Options, ranks int) *engine.Server {
	return engine.StartFor(t, engine.Options{Events: &events, Ranks: ranks, Adapters: []string{"lora"}, Timing: model.Config{CacheTokens: 512}})
}

func subscribed(t *testing.T, p *publish.Publisher) {
	t.Helper()
	eventually(t, "the subscription is in effect", func() bool { return p.Subscribers() > 0 })
}

func followEngine(t *testing.T, s *engine.Server) *follower {
	t.Helper()
	p := s.Publisher(0)
	f := follow(t, Options{Connect: p.Bind, Replay: p.Replay})
	subscribed(t, p)
	if p.Replay != "" {
		eventually(t, "the first replay ends", func() bool { return f.counter(`replays_total{outcome="ok"}`) == 1 })
	}
	return f
}

func complete(t *testing.T, s *engine.Server, rank int, tokens []uint32, fields string) {
	t.Helper()
	prompt, _ := json.Marshal(tokens)
	request, _ := http.NewRequest(http.MethodPost, s.URL+"/v1/completions", strings.NewReader(fmt.Sprintf(`{"prompt":%s%s}`, prompt, fields)))
	request.Header.Set("X-data-parallel-rank", strconv.Itoa(rank))
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); response.StatusCode != 200 {
		t.Fatalf("%s: %s", response.Status, body)
	}
}

func freeAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return "tcp://" + listener.Addr().String()
}

func TestIndexFollowsTheCache(t *testing.T) {
	for name, events := range map[string]publish.Options{
		"maps":             {Bind: anyPort, Topic: "kv@a@demo"},
		"arrays":           {Bind: anyPort, Legacy: true},
		"ipc":              {Bind: "ipc://" + filepath.Join(t.TempDir(), "a")},
		"engine connects":  {Connect: freeAddress(t)},
		"engine dials ipc": {Connect: "ipc://" + filepath.Join(t.TempDir(), "b")},
	} {
		t.Run(name, func(t *testing.T) {
			s := startEngine(t, events, 1)
			f := follow(t, Options{Connect: s.Publisher(0).Bind, Bind: events.Connect, Topic: events.Topic[:len(events.Topic)/2]})
			subscribed(t, s.Publisher(0))
			f.await("connected, no events yet")
			complete(t, s, 0, ids(1, 2), "")
			complete(t, s, 0, ids(1, 5), "")
			f.await("complete, 20 blocks", 5)
			complete(t, s, 0, ids(2, 6), "")
			f.await("complete, 32 blocks", 2, 6)

			s.ClearCache()
			complete(t, s, 0, ids(1, 3), `,"model":"lora","cache_salt":"lora"`)
			complete(t, s, 0, ids(1, 2), `,"cache_salt":"s"`)
			f.await("complete, 20 blocks", 0, 0)
			for key, want := range map[[2]string]int{{"lora", "lora"}: 3, {"", "s"}: 2, {"lora", ""}: 0, {"", "lora"}: 0} {
				if got, _ := f.match(ids(1, 8), key[0], key[1]); got != want {
					t.Errorf("adapter and salt %q match %d strides, want %d", key, got, want)
				}
			}

			if err := s.Restart(); err != nil {
				t.Fatal(err)
			}
			subscribed(t, s.Publisher(0))
			complete(t, s, 0, ids(2, 1), "")
			f.await("complete, 4 blocks", 0, 1)
			if f.lost.Load() != 2 {
				t.Errorf("the cache was reported lost %d times, want once for clearing and once for the restart", f.lost.Load())
			}
		})
	}
}

func TestRanksAreApart(t *testing.T) {
	s := startEngine(t, publish.Options{Bind: anyPort, Replay: anyPort}, 2)
	complete(t, s, 0, ids(1, 1), "")
	complete(t, s, 1, ids(2, 2), "")
	first := s.Publisher(0)
	follow(t, Options{Connect: first.Bind, Replay: first.Replay}).await("complete, 4 blocks", 1, 0)
	follow(t, Options{Connect: first.Bind, Replay: first.Replay, Rank: 1}).await("complete, 8 blocks", 0, 2)
}

func TestJoiningLateAndGaps(t *testing.T) {
	for name, c := range map[string]struct {
		events             publish.Options
		joined, afterGap   string
		stridesAfterTheGap []int
	}{
		"replay":         {publish.Options{Replay: anyPort}, "complete, 32 blocks", "complete, 32 blocks", []int{0, 3, 4, 1}},
		"old replay":     {publish.Options{Replay: anyPort, Legacy: true}, "complete, 32 blocks", "complete, 32 blocks", []int{0, 3, 4, 1}},
		"expired replay": {publish.Options{Replay: anyPort, Buffer: 1}, "partial, 16 blocks", "partial, 4 blocks", []int{0, 0, 0, 1}},
		"no replay":      {publish.Options{}, "partial, 16 blocks", "partial, 4 blocks", []int{0, 0, 0, 1}},
	} {
		t.Run(name, func(t *testing.T) {
			c.events.Bind = anyPort
			s := startEngine(t, c.events, 1)
			complete(t, s, 0, ids(1, 2), "")
			complete(t, s, 0, ids(1, 4), "")
			f := followEngine(t, s)
			complete(t, s, 0, ids(2, 4), "")
			f.await(c.joined)

			s.Publisher(0).Drop(2)
			complete(t, s, 0, ids(3, 4), "")
			complete(t, s, 0, ids(4, 1), "")
			f.await(c.afterGap, c.stridesAfterTheGap...)
			if f.counter("gaps_total") != 1 || f.lost.Load() != 0 {
				t.Errorf("%d gaps, cache lost %d times", f.counter("gaps_total"), f.lost.Load())
			}
		})
	}
}

// cord forwards connections to a target, and can be pulled.
func cord(t *testing.T, target string) (address string, pull func() (plug func())) {
	address = freeAddress(t)
	var cancel context.CancelFunc
	plug := func() {
		listener, err := net.Listen("tcp", strings.TrimPrefix(address, "tcp://"))
		if err != nil {
			t.Fatal(err)
		}
		var ctx context.Context
		ctx, cancel = context.WithCancel(t.Context())
		context.AfterFunc(ctx, func() { listener.Close() })
		go func() {
			for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
				context.AfterFunc(ctx, func() { near.Close() })
				if far, err := net.Dial("tcp", strings.TrimPrefix(target, "tcp://")); err == nil {
					go func() { _, _ = io.Copy(far, near); far.Close() }()
					go func() { _, _ = io.Copy(near, far) }()
				}
			}
		}()
	}
	plug()
	return address, func() func() { cancel(); return plug }
}

func TestReconnecting(t *testing.T) {
	s := startEngine(t, publish.Options{Bind: anyPort, Replay: anyPort, Buffer: 3}, 1)
	address, pull := cord(t, s.Publisher(0).Bind)
	f := follow(t, Options{Connect: address, Replay: s.Publisher(0).Replay})
	offline := func(meanwhile func()) {
		plug := pull()
		eventually(t, "the index is out of use", func() bool { return f.index.Coverage() == prefix.CoverageNone })
		meanwhile()
		plug()
	}
	subscribed(t, s.Publisher(0))
	f.await("complete, 0 blocks")
	for i := range 4 {
		complete(t, s, 0, ids(1, i+1), "")
	}
	f.await("complete, 16 blocks", 4)

	offline(func() { complete(t, s, 0, ids(2, 1), "") })
	f.await("complete, 20 blocks", 4, 1)

	// The new process has reached the same sequence number, so only the content gives it away.
	offline(func() {
		s.Reboot()
		for family := range uint32(5) {
			complete(t, s, 0, ids(7-family, 1), "")
		}
	})
	f.await("partial, 12 blocks", 0, 0, 1)

	offline(s.Reboot)
	f.await("complete, 0 blocks")
	if f.lost.Load() != 2 {
		t.Errorf("the cache was reported lost %d times, want 2", f.lost.Load())
	}
}

func TestRestartBehindAForwarder(t *testing.T) {
	for _, replay := range []string{"", anyPort} {
		s := startEngine(t, publish.Options{Bind: anyPort, Replay: replay}, 1)
		if replay != "" {
			complete(t, s, 0, ids(1, 2), "")
		}
		f := followEngine(t, s)
		complete(t, s, 0, ids(1, 2), "")
		f.await("complete, 8 blocks", 2)
		s.Reboot()
		complete(t, s, 0, ids(2, 1), "")
		f.await("complete, 4 blocks", 0, 1)
	}
}

func TestABatchSeenTwiceCountsOnce(t *testing.T) {
	f := newFollower(t, Options{Connect: "h:1"})
	store := message{sequence: 0, payload: pack(stored(1, 1, nil))}
	f.mirror.advance(store, false)
	f.mirror.live(t.Context(), store)
	f.mirror.live(t.Context(), message{sequence: 1, payload: pack(fields{"type": tagRemoved, "block_hashes": []int{100}})})
	if f.index.Blocks() != 0 || f.lost.Load() != 0 {
		t.Errorf("%d blocks, cache lost %d times", f.index.Blocks(), f.lost.Load())
	}
}

func TestADeadReplayEndpointCostsOnlyTheHistory(t *testing.T) {
	s := startEngine(t, publish.Options{Bind: anyPort}, 1)
	complete(t, s, 0, ids(1, 1), "")
	// An address that answers, but not as a replay socket.
	f := follow(t, Options{Connect: s.Publisher(0).Bind, Replay: startEngine(t, publish.Options{Bind: anyPort}, 1).Publisher(0).Bind})
	subscribed(t, s.Publisher(0))
	complete(t, s, 0, ids(2, 1), "")
	f.await("partial, 4 blocks", 0, 1)
	if f.counter(`replays_total{outcome="failed"}`) != 1 {
		t.Error("the failure was not counted")
	}
}

func TestAddresses(t *testing.T) {
	for _, c := range []struct {
		opts Options
		want string
	}{
		{Options{Connect: "tcp://[::1]:5557", Rank: 2}, "[::1]:5559"},
		{Options{Connect: "gpu1:5557"}, "gpu1:5557"},
		{Options{Bind: "tcp://*:5557"}, ":5557"},
		{Options{}, "either connect"},
		{Options{Connect: "a:1", Bind: "a:2"}, "either connect"},
		{Options{Connect: "tcp://*:5557"}, "in place of *"},
		{Options{Connect: "a:1", Replay: "tcp://*:5558"}, "in place of *"},
		{Options{Connect: "http://a:1"}, "is not like"},
		{Options{Connect: "tcp://a"}, "is not like"},
		{Options{Connect: "tcp://a:65535", Rank: 1}, "is not like"},
		{Options{Connect: "ipc:///run/kv", Rank: 1}, "rank 0 only"},
	} {
		live, _, err := c.opts.addresses()
		if err == nil && live.target != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %q, %v; want %q", c.opts, live.target, err, c.want)
		}
	}
}
