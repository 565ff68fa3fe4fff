package tokenpool

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"golang.org/x/sys/unix"

	"warmpath/tokenpool/native"
)

func TestConcurrentConversationsGetExactIDs(t *testing.T) {
	reference := demoEncoder(t, "")
	// The cache is small enough to turn over many times.
	pool := start(t, Options{Threads: 2, CacheBytes: 200 << 10}, one(demoFolder(t)))
	var conversations sync.WaitGroup
	for c := range uint64(6) {
		conversations.Go(func() {
			var result Result
			turns := []string{prose(0, 5000)}
			for turn := range uint64(6) {
				turns = append(turns, prose(100*c+turn+1, 3000))
				body := chat(turns...)
				want := wholeIDs(reference, body)
				err := pool.Tokenize(t.Context(), Request{Model: "m", Body: body}, &result)
				if err != nil || !result.Exact || result.Count != len(want) || !slices.Equal(result.IDs, want) {
					t.Errorf("conversation %d, turn %d: %v, %s, %d ids, want %d", c, turn, err, result.Outcome, len(result.IDs), len(want))
				}
			}
		})
	}
	conversations.Wait()
	if got := pool.cache.Bytes(); got == 0 || got > 200<<10 {
		t.Errorf("the cache holds %d bytes", got)
	}
}

// workerThreads returns the ids of this process's tokenizer threads.
func workerThreads() (ids []int) {
	for _, path := range must(filepath.Glob("/proc/self/task/*/comm")) {
		if name, _ := os.ReadFile(path); strings.TrimSpace(string(name)) == "wp-tokenizer" {
			ids = append(ids, must(strconv.Atoi(filepath.Base(filepath.Dir(path)))))
		}
	}
	return ids
}

func TestWorkersArePinnedAtLowPriorityAndEnd(t *testing.T) {
	eventually(t, "earlier pools' threads end", func() bool { return len(workerThreads()) == 0 })
	var allowed unix.CPUSet
	check(t, unix.SchedGetaffinity(os.Getpid(), &allowed))
	cpu := maxCPUs - 1
	for !allowed.IsSet(cpu) {
		cpu--
	}
	nice := func(thread int) int { return 20 - must(unix.Getpriority(unix.PRIO_PROCESS, thread)) }
	base := nice(os.Getpid())

	pool := must(New(Options{CPUs: []int{cpu}, Threads: 2, Nice: 3}))
	eventually(t, "the trial thread ends", func() bool { return len(workerThreads()) == 0 })
	stop := run(t, pool)
	eventually(t, "two workers and the slow lane run at low priority", func() bool {
		threads := workerThreads()
		return len(threads) == 3 && !slices.ContainsFunc(threads, func(id int) bool { return nice(id) != min(base+3, lowestPriority) })
	})
	for _, thread := range workerThreads() {
		var set unix.CPUSet
		check(t, unix.SchedGetaffinity(thread, &set))
		if set.Count() != 1 || !set.IsSet(cpu) {
			t.Errorf("a worker may run on %d CPUs", set.Count())
		}
	}
	var now unix.CPUSet
	check(t, unix.SchedGetaffinity(os.Getpid(), &now))
	if now != allowed || nice(os.Getpid()) != base {
		t.Error("the main thread was pinned or lowered")
	}
	stop()
	eventually(t, "the threads end", func() bool { return len(workerThreads()) == 0 })
}

func TestBadOptionsAreRefused(t *testing.T) {
	for want, options := range map[string]Options{
		"CPU 1000": {CPUs: []int{1000}}, "CPU -1": {CPUs: []int{-1}}, "CPU 99999": {CPUs: []int{99999}},
		"negative": {Threads: -1}, "at most": {Nice: 20},
	} {
		if _, err := New(options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v, want %q", options, err, want)
		}
	}
}

// stalled returns a pool with a loaded model and no workers, for a test to take their part.
func stalled(t *testing.T, config Config) *Pool {
	pool := must(New(Options{}))
	handles := native.OpenHandles()
	check(t, pool.Configure(t.Context(), config))
	pool.rebuild(t.Context(), config.withDefaults(), true)
	t.Cleanup(func() {
		pool.queue.close()
		pool.unload()
		if left := native.OpenHandles() - handles; left != 0 {
			t.Errorf("%d native handles are left", left)
		}
	})
	return pool
}

// stepOnce does what a worker of the lane does, once.
func stepOnce(pool *Pool, from *lane) {
	job, _ := pool.queue.take(from, new(int))
	pool.queue.settle(job, from, job.step(nil, from == &pool.queue.slow))
}

// begin starts a request, and returns once it is queued.
func begin(ctx context.Context, t *testing.T, pool *Pool, body []byte) <-chan Result {
	before := pool.queue.size()
	answer := make(chan Result, 1)
	go func() {
		var result Result
		if err := pool.Tokenize(ctx, Request{Model: "m", Body: body}, &result); err != nil {
			t.Error(err)
		}
		answer <- result
	}()
	eventually(t, "the request is queued", func() bool { return pool.queue.size() != before })
	return answer
}

func TestStalledWorkersCostOnlyTheBudget(t *testing.T) {
	config := one(demoFolder(t))
	config.Budget = 5 * time.Millisecond
	result := tokenize(t, stalled(t, config), Request{Body: chat(prose(1, 9000)), TextBytes: 8000})
	if result.Outcome != OutcomeDeadline || result.Exact || len(result.IDs) != 0 || result.Count != 2000 {
		t.Errorf("got %+v, want a deadline and 2000 estimated tokens", result)
	}
}

func TestRequestThatStopsWaitingGetsAPrefixAndTheRestIsFinished(t *testing.T) {
	config := one(demoFolder(t))
	config.Budget = patience
	pool := stalled(t, config)
	body := chat(prose(1, 40_000))
	want := wholeIDs(demoEncoder(t, ""), body)

	ctx, giveUp := context.WithCancel(t.Context())
	answer := begin(ctx, t, pool, body)
	for range 8 {
		stepOnce(pool, &pool.queue.quick)
	}
	giveUp()
	partial := <-answer
	if n := len(partial.IDs); partial.Exact || n == 0 || n >= len(want) || !slices.Equal(partial.IDs, want[:n]) {
		t.Fatalf("%s: %d ids are no proper prefix of the %d", partial.Outcome, n, len(want))
	}
	if ratio := float64(partial.Count) / float64(len(want)); ratio < 0.85 || ratio > 1.15 {
		t.Errorf("estimated %d tokens of %d", partial.Count, len(want))
	}
	clear(body) // the caller's buffer is its own again

	for pool.queue.size() > 0 {
		stepOnce(pool, &pool.queue.quick)
	}
	answer = begin(t.Context(), t, pool, chat(prose(1, 40_000)))
	stepOnce(pool, &pool.queue.quick)
	if pool.queue.size() > 0 {
		t.Fatal("the repeated request needed the tokenizer")
	}
	if again := <-answer; !again.Exact || !slices.Equal(again.IDs, want) {
		t.Errorf("the repeated request is %s with %d ids, want %d", again.Outcome, len(again.IDs), len(want))
	}
}

func TestHugePromptsDoNotStarveSmallOnes(t *testing.T) {
	for name, text := range map[string]string{
		"many slices":   prose(1, 300_000),
		"one long word": strings.Repeat("a", 300_000),
		"huge body":     prose(1, quickBodyBytes),
	} {
		t.Run(name, func(t *testing.T) {
			config := one(demoFolder(t))
			config.Budget = patience
			pool := stalled(t, config)
			huge := begin(t.Context(), t, pool, chat(text))
			for range 5 {
				if len(pool.queue.quick.waiting) > 0 {
					stepOnce(pool, &pool.queue.quick)
				}
			}
			if inSlowLane := len(pool.queue.slow.waiting) == 1; inSlowLane == (name == "many slices") {
				t.Errorf("in the slow lane: %t", inSlowLane)
			}
			small := begin(t.Context(), t, pool, chat("Hello"))
			stepOnce(pool, &pool.queue.quick)
			if pool.queue.jobs != 1 || !(<-small).Exact || len(huge) != 0 {
				t.Error("the small request didn't get the next step")
			}
			pool.queue.close()
			if result := <-huge; result.Outcome != OutcomeCancelled {
				t.Errorf("at shutdown the huge request is %s", result.Outcome)
			}
		})
	}
}

func TestTextWithNoCutIsExactThroughTheSlowLaneUpToALimit(t *testing.T) {
	reference := demoEncoder(t, "")
	pool := start(t, Options{}, one(demoFolder(t)))
	body := chat(prose(1, 3000) + strings.Repeat("ab", quickSliceBytes) + prose(2, 3000))
	if result := tokenize(t, pool, Request{Body: body}); !result.Exact || !slices.Equal(result.IDs, wholeIDs(reference, body)) {
		t.Errorf("got %s with %d ids", result.Outcome, len(result.IDs))
	}
	for _, size := range []int{2 * maxSliceBytes, maxBodyBytes} {
		result := tokenize(t, pool, Request{Body: chat(strings.Repeat("a", size))})
		if result.Outcome != OutcomeTooLarge || result.Count < size/8 {
			t.Errorf("%d letters: %s with %d tokens", size, result.Outcome, result.Count)
		}
	}
}

func TestFullQueueDropsIdleWorkBeforeItRefuses(t *testing.T) {
	config := one(demoFolder(t))
	config.Budget, config.QueueBytes = patience, 10_000
	pool := stalled(t, config)
	ctx, giveUp := context.WithCancel(t.Context())
	first := begin(ctx, t, pool, chat(prose(1, 7000)))
	second := chat(prose(2, 6000))
	if result := tokenize(t, pool, Request{Body: second}); result.Outcome != OutcomeQueueFull || result.Count == 0 {
		t.Fatalf("behind a waiting request: %+v", result)
	}
	giveUp()
	<-first
	answer := begin(t.Context(), t, pool, second)
	if got := pool.queue.size(); got != len(second) {
		t.Errorf("%d bytes are queued, want %d", got, len(second))
	}
	for pool.queue.size() > 0 {
		stepOnce(pool, &pool.queue.quick)
	}
	if result := <-answer; !result.Exact {
		t.Errorf("behind an abandoned request: %s", result.Outcome)
	}
}

func TestMediaEndTheExactPrefix(t *testing.T) {
	reference := demoEncoder(t, "")
	pool := start(t, Options{}, one(demoFolder(t)))
	first := prose(1, 6000)
	body := fmt.Sprintf(`{"messages":[{"role":"system","content":%q},{"role":"user","content":[
		{"type":"text","text":%q},{"type":"image_url","image_url":{"url":"data:,"}}]}]}`, first, prose(2, 6000))
	result := tokenize(t, pool, Request{Body: []byte(body)})
	prefix := reference.Decode(result.IDs)
	if result.Outcome != OutcomeMedia || result.Exact || len(prefix) < 5000 ||
		!strings.HasPrefix("<|begin|><|turn|>system\n"+first+"<|end|><|turn|>user\n", prefix) {
		t.Errorf("%s with a prefix of %d bytes", result.Outcome, len(prefix))
	}
	if want := len(wholeIDs(reference, []byte(body))); result.Count != want {
		t.Errorf("counted %d tokens, want %d", result.Count, want)
	}
}

func TestEveryFallbackIsCountedByReason(t *testing.T) {
	set := metrics.NewSet()
	dir := demoFolder(t)
	write(t, dir, "chat_template.jinja", `{{ raise_exception('no') if messages[0].content == 'refuse' }}ok`)
	config := one(dir)
	config.Models = append(config.Models, Model{Name: "gone", Path: filepath.Join(dir, "gone")})
	pool := start(t, Options{Metrics: set}, config)
	for want, request := range map[string]Request{
		"exact":          {Body: chat("hi")},
		"template_error": {Body: chat("refuse")},
		"bad_request":    {Body: []byte(`{"messages":`)},
		"unsupported":    {Body: []byte(`{"chat_template":"x","messages":[{"role":"user"}]}`)},
		"untrusted":      {Body: chat("hi"), SkipLocal: true},
		"unavailable":    {Model: "gone", Body: chat("hi")},
		"no_tokenizer":   {Model: "other", Body: chat("hi")},
	} {
		result := tokenize(t, pool, request)
		var exposed strings.Builder
		set.WritePrometheus(&exposed)
		inStatus := slices.ContainsFunc(pool.Status(), func(s ModelStatus) bool { return s.Outcomes[want] == 1 })
		inMetrics := strings.Contains(exposed.String(), fmt.Sprintf("warmpath_tokenize_total{outcome=%q} 1\n", want))
		if result.Outcome.String() != want || result.Count == 0 || !inStatus || !inMetrics {
			t.Errorf("%s: got %+v; in the status %t, in the metrics %t", want, result, inStatus, inMetrics)
		}
	}
}
