package e2e

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
	"warmpath/daemon/daemontest"
)

var prompts = flag.Int("prompts", 800, "unique 32 KB prompts that TestIndexMemoryPlateaus sends")

func prose(seed, size int) string {
	return fmt.Sprint(seed, " ", load.Prose(rand.New(rand.NewPCG(uint64(seed), 0)), size))
}

func served(t *testing.T, answer daemontest.Answer) daemontest.Answer {
	t.Helper()
	if answer.Err != nil || answer.Status != http.StatusOK {
		t.Errorf("got %d %s (%v)", answer.Status, answer.Body, answer.Err)
	}
	return answer
}

func counts(engines []*engine.Server, path string) (counts []int) {
	for _, s := range engines {
		counts = append(counts, len(s.Seen(path)))
	}
	return counts
}

func wantEven(t *testing.T, counts []int) {
	t.Helper()
	total := 0
	for _, n := range counts {
		total += n
	}
	if 2*len(counts)*slices.Max(counts) > 3*total {
		t.Errorf("an engine got over 1.5 times the mean: %v", counts)
	}
}

// converse runs conversations at once, each turn through the next balancer, and returns the share of
// follow-ups that went to the engine of the turn before.
func converse(t *testing.T, balancers []*daemontest.Daemon, conversations int, system string, stream bool) float64 {
	const turns = 4
	var stuck atomic.Int64
	var wg sync.WaitGroup
	for c := range conversations {
		wg.Go(func() {
			request, last := chat{System: system, MaxTokens: 4, Stream: stream}, ""
			for turn := range turns {
				request.Turns = append(request.Turns, prose(1+c*turns+turn, 40+c*20))
				answer := served(t, balancers[(c+turn)%len(balancers)].Chat(request))
				if turn > 0 && answer.Endpoint() == last {
					stuck.Add(1)
				}
				request.Turns, last = append(request.Turns, answer.Text()), answer.Endpoint()
			}
		})
	}
	wg.Wait()
	return float64(stuck.Load()) / float64(conversations*(turns-1))
}

func TestConversationsStickWithNoHotSpot(t *testing.T) {
	for _, c := range []struct {
		conversations, systemBytes int
		stream                     bool
	}{{32, 32 << 10, true}, {32, 8 << 10, false}, {64, 8 << 10, true}, {20, 0, false}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			engines, urls := startFleet(t, 4, engine.Options{Timing: engine.Paced(2 * time.Millisecond)})
			d := daemontest.Start(t, options{Endpoints: urls})
			if share := converse(t, []*daemontest.Daemon{d}, c.conversations, prose(0, c.systemBytes), c.stream); share < 0.95 {
				t.Errorf("%.3f of follow-ups returned to their engine", share)
			}
			wantEven(t, counts(engines, daemontest.ChatPath))
		})
	}
}

// warm sends a request to one engine by draining the rest meanwhile.
func warm(t *testing.T, d *daemontest.Daemon, urls []string, i int, body string) {
	t.Helper()
	others := slices.Delete(slices.Clone(urls), i, i+1)
	for _, url := range others {
		served(t, d.Do(http.MethodPost, d.AdminURL+"/api/endpoints/drain", fmt.Sprintf(`{"url":%q}`, url)))
	}
	served(t, d.Post(daemontest.ChatPath, body))
	for _, url := range others {
		served(t, d.Do(http.MethodPost, d.AdminURL+"/api/endpoints/undrain", fmt.Sprintf(`{"url":%q}`, url)))
	}
}

func TestHistoriesThatShareMessageOneFindTheirOwners(t *testing.T) {
	_, urls := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: urls})
	history := func(i int, more ...string) chat {
		return chat{Turns: append([]string{prose(0, 2000), prose(1+i, 100), "Go on"}, more...), MaxTokens: 1}
	}
	for i := range urls {
		warm(t, d, urls, i, history(i).JSON())
	}
	for i, url := range urls {
		if got := served(t, d.Chat(history(i, "Well", "And then?"))).Endpoint(); got != url {
			t.Errorf("the history on %s continued on %s", url, got)
		}
	}
}

// scrapedAt counts the endpoints on which the daemon sees that many requests from other clients.
func scrapedAt(d *daemontest.Daemon, foreign int) int {
	explanation := d.Do(http.MethodPost, d.AdminURL+"/api/explain", chat{Turns: []string{"Hello"}}.JSON()).Body
	return strings.Count(strings.ReplaceAll(explanation, " ", ""), fmt.Sprintf(`"foreign_requests":%d,`, foreign))
}

func TestAnotherSaltGetsNoCredit(t *testing.T) {
	engines, urls := startFleet(t, 2, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: urls})
	salted := func(salt string) string {
		return `{"cache_salt":"` + salt + `",` + chat{Turns: []string{prose(1, 20_000)}, MaxTokens: 1}.JSON()[1:]
	}
	warm(t, d, urls, 0, salted("a"))
	engines[0].SetExtraLoad(8, 0)
	eventually(t, "the load to be scraped", func() bool {
		return scrapedAt(d, 8) == 1
	})
	if same := served(t, d.Post(daemontest.ChatPath, salted("a"))); same.Endpoint() != urls[0] {
		t.Errorf("the same salt went to %s", same.Endpoint())
	}
	other := served(t, d.Post(daemontest.ChatPath, salted("b")))
	if route := other.Header.Get("X-Warmpath-Route"); other.Endpoint() != urls[1] || !strings.HasSuffix(route, "cached_tokens=0") {
		t.Errorf("another salt went to %s with %s", other.Endpoint(), route)
	}
}

func TestReplicasAgree(t *testing.T) {
	start := func(t *testing.T, yaml string) []*daemontest.Daemon {
		_, urls := startFleet(t, 4, engine.Options{Timing: engine.Fast()})
		first := daemontest.Start(t, options{Endpoints: urls, YAML: yaml})
		slices.Reverse(urls)
		return []*daemontest.Daemon{first, daemontest.Start(t, options{Endpoints: urls, YAML: yaml})}
	}
	t.Run("one conversation, with no configuration", func(t *testing.T) {
		if share := converse(t, start(t, ""), 1, prose(0, 8000), true); share < 1 {
			t.Errorf("%.0f%% of follow-ups returned to their engine", 100*share)
		}
	})
	t.Run("many conversations", func(t *testing.T) {
		if share := converse(t, start(t, "scheduler: {balancers: 2}"), 24, prose(0, 8000), true); share < 0.95 {
			t.Errorf("%.0f%% of follow-ups returned to their engine", 100*share)
		}
	})
	t.Run("a session header", func(t *testing.T) {
		balancers, used := start(t, "clients: {session_header: X-Session}"), map[string]bool{}
		for session := range 16 {
			var endpoints []string
			for i := range 4 {
				request := chat{Turns: []string{prose(4*session+i, 500)}, MaxTokens: 1}
				endpoints = append(endpoints, served(t, balancers[i%2].Chat(request, "X-Session", fmt.Sprint(session))).Endpoint())
			}
			if used[endpoints[0]] = true; len(slices.Compact(endpoints)) > 1 {
				t.Errorf("session %d went to %v", session, endpoints)
			}
		}
		if len(used) < 2 {
			t.Errorf("all sessions went to %v", used)
		}
	})
}

// hang opens n requests that the engines leave unanswered, and returns a function that abandons them.
func hang(t *testing.T, d *daemontest.Daemon, engines []*engine.Server, n int, path string, body func(i int) string) (abandon func()) {
	for _, s := range engines {
		s.Inject(engine.Fault{Path: path, Hang: true})
	}
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { daemontest.Read(d.Open(ctx, http.MethodPost, d.URL+path, body(i))) }) //nolint:bodyclose // Read closes it.
	}
	eventually(t, "the requests to be counted and to arrive", func() bool {
		arrived := 0
		for _, count := range counts(engines, path) {
			arrived += count
		}
		return arrived == n && d.Metric("warmpath_endpoint_inflight") == float64(n)
	})
	return func() {
		cancel()
		wg.Wait()
		eventually(t, "the load to return to zero", func() bool { return d.Metric("warmpath_endpoint_inflight") == 0 })
		for _, s := range engines {
			s.ClearFaults()
		}
	}
}

func TestNativeCallsWithOnePrefixAreCountedAndSpread(t *testing.T) {
	const path = "/inference/v1/generate"
	engines, urls := startFleet(t, 8, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: urls})
	abandon := hang(t, d, engines, 200, path, func(i int) string {
		return fmt.Sprintf(`{"model":"demo","token_ids":[%s%d]}`, strings.Repeat("17,4242,", 1000), i)
	})
	wantEven(t, counts(engines, path))
	abandon()
}

func TestAbortsLeaveNoPhantomLoad(t *testing.T) {
	engines, urls := startFleet(t, 2, engine.Options{Timing: engine.Fast()})
	d := daemontest.Start(t, options{Endpoints: urls[:1]})
	fresh := func(i int) string {
		return chat{Turns: []string{prose(i, 1000)}, MaxTokens: 1, Stream: i%2 == 0}.JSON()
	}
	hang(t, d, engines[:1], 500, daemontest.ChatPath, fresh)()

	d.Do(http.MethodPost, d.AdminURL+"/api/endpoints", fmt.Sprintf(`{"url":%q}`, urls[1]))
	d.WaitState(urls[1], "healthy")
	eventually(t, "the first engine to be seen idle", func() bool {
		return engines[0].Inflight() == 0 && scrapedAt(d, 0) == 2
	})
	for i := range 60 {
		served(t, d.Post(daemontest.ChatPath, fresh(1000+i)))
	}
	spread := counts(engines, daemontest.ChatPath)
	spread[0] -= 500
	wantEven(t, spread)
}

func TestIndexMemoryPlateaus(t *testing.T) {
	timing := engine.Fast()
	timing.CacheTokens, timing.BlockTokens = 200_000, 512
	_, urls := startFleet(t, 2, engine.Options{Timing: timing, NoRecords: true})
	d := daemontest.Start(t, options{Endpoints: urls})
	text := prose(0, 32<<10)
	heapAfter := func(from, to int) int64 {
		for i := from; i < to && !t.Failed(); i++ {
			served(t, d.Chat(chat{Turns: []string{fmt.Sprint(i, text)}, MaxTokens: 1}))
		}
		runtime.GC()
		runtime.GC() // pools take two
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	// Keeping even the block hashes of the later prompts would take 0.7 MB.
	if full, later := heapAfter(0, 200), heapAfter(200, *prompts); later-full > 512<<10 {
		t.Errorf("the heap grew from %d to %d bytes", full, later)
	} else {
		t.Logf("the heap went from %d to %d bytes", full, later)
	}
}
