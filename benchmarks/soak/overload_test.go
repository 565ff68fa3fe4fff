//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/model"
	"warmpath/daemon/daemontest"
)

const (
	// deadline is when a client gives up. Only a right answer before it is useful.
	deadline     = 5 * time.Second
	queueTimeout = time.Second
	// Each engine prefills 10,000 tokens a second, so the fleet can't pass this many requests.
	promptTokens = 1000
	ceiling      = engines * 10_000 / promptTokens
)

// stage is what came of one rate, once the queues had filled.
type stage struct {
	offered, useful float64
	// late counts the requests that met the deadline, and refusals holds the time to each 429.
	late     int
	refusals []time.Duration
}

func percentile(sorted []time.Duration, p int) time.Duration {
	if len(sorted) == 0 {
		return 0
	}
	return sorted[(len(sorted)-1)*p/100].Round(100 * time.Microsecond)
}

func (s stage) String() string {
	return fmt.Sprintf("offered %5.1f/s, useful %4.1f/s, %4d past the deadline, %4d refused with 429 after %s (p50) and %s (p99)",
		s.offered, s.useful, s.late, len(s.refusals), percentile(s.refusals, 50), percentile(s.refusals, 99))
}

// offer sends distinct prompts at a steady rate, whatever becomes of them. It counts those that end in its window.
func offer(t testing.TB, d *daemontest.Daemon, rate float64, ramp time.Duration) stage {
	window := min(max(*duration/20, 6*time.Second), 30*time.Second)
	s, start := stage{offered: rate}, time.Now()
	all, stop := context.WithTimeout(context.Background(), ramp+window)
	defer stop()
	var (
		running sync.WaitGroup
		mu      sync.Mutex
	)
	for i := 0; all.Err() == nil; i++ {
		time.Sleep(time.Until(start.Add(time.Duration(float64(i) / rate * float64(time.Second)))))
		running.Go(func() {
			id := fmt.Sprintf("%016x", rand.Uint64())
			chat := daemontest.Chat{Turns: []string{strings.Repeat(id, promptTokens*engine.BytesPerToken/len(id))}, MaxTokens: 8, Stream: true}
			ctx, cancel := context.WithTimeout(all, deadline)
			defer cancel()
			sent := time.Now()
			a := daemontest.Read(d.Open(ctx, http.MethodPost, d.URL+daemontest.ChatPath, chat.JSON(), "X-Request-Id", id)) //nolint:bodyclose // Read closes it.
			took, r := time.Since(sent), judge(a, id, engine.Reply(chat.Turns[0], chat.MaxTokens))
			mu.Lock()
			defer mu.Unlock()
			switch since := time.Since(start); {
			case since < ramp || since > ramp+window:
			case r.outcome == whole:
				s.useful += 1 / window.Seconds()
			case a.Status == http.StatusTooManyRequests && a.Header.Get("Retry-After") != "":
				s.refusals = append(s.refusals, took)
			case ctx.Err() != nil:
				s.late++
			default:
				t.Errorf("at %.0f a second: %s: %s", rate, r.outcome, r.detail)
			}
		})
	}
	running.Wait()
	slices.Sort(s.refusals)
	return s
}

func TestOverload(test *testing.T) {
	t := withRecap(test)
	var urls []string
	for range engines {
		timing := model.Config{Chunked: true, PrefillRate: 10_000, DecodeStep: 10 * time.Millisecond}
		urls = append(urls, engine.StartFor(t, engine.Options{Timing: timing, NoRecords: true}).URL)
	}
	const defaults = "probes: {interval: 1s}\n"
	d := daemontest.Start(t, daemontest.Options{Program: program(t), Endpoints: urls,
		YAML: defaults + fmt.Sprintf("endpoint_defaults: {max_requests: 16}\nqueue: {size: 16, timeout: %s}", queueTimeout)})
	peak := 0.0
	for _, share := range []float64{0.9, 1.1} {
		s := offer(t, d, share*ceiling, 3*time.Second)
		t.Log("finding the peak:", s)
		peak = max(peak, s.useful)
	}
	overload := func(what string, ramp time.Duration) {
		s := offer(t, d, 3*peak, ramp)
		t.Logf("at 3× the peak, %s: %s: %.0f%% of the peak", what, s, 100*s.useful/peak)
		if peak < ceiling/2 || s.useful < 0.9*peak || s.late > 0 || len(s.refusals) == 0 || percentile(s.refusals, 99) > 2*queueTimeout {
			t.Errorf("%s: want 90%% of the peak of %.1f/s, and a quick 429 for all the rest; got %s", what, peak, s)
		}
	}
	overload("with a limit", 3*time.Second)
	// Without a limit, the first clients have to give up before anything is shed.
	d.Stop()
	d = daemontest.Start(t, daemontest.Options{Program: program(t), Endpoints: urls, YAML: defaults})
	overload("by default", 3*deadline)
}
