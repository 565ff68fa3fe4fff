//go:build soak

package soak

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// withHandler starts the daemon over engines whose probes are the simulator's, and whose POSTs go to handle.
func withHandler(t testing.TB, yaml string, handle http.HandlerFunc) *daemontest.Daemon {
	var urls []string
	for range engines {
		simulated := engine.New(engine.Options{NoRecords: true})
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method != http.MethodPost {
				simulated.ServeHTTP(w, r)
				return
			}
			_, _ = io.Copy(io.Discard, r.Body)
			handle(w, r)
		}))
		t.Cleanup(server.Close)
		urls = append(urls, server.URL)
	}
	return daemontest.Start(t, daemontest.Options{Program: program(t), Endpoints: urls, YAML: "probes: {interval: 1s}\n" + yaml})
}

func answerAtOnce(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "{}") }

func TestMemoryPlateausUnderUniquePrompts(test *testing.T) {
	t := withRecap(test)
	d := withHandler(t, "", answerAtOnce)
	const senders = 4
	total := max(int(100_000*duration.Minutes()/10), 10_000)
	send := func(from, to int) {
		var running sync.WaitGroup
		for sender := range senders {
			running.Go(func() {
				for i := from + sender; i < to && !t.Failed(); i += senders {
					body := `{"model":"demo","messages":[{"role":"user","content":"` + strings.Repeat(fmt.Sprintf("%15d ", i), 2048) + `"}]}`
					if a := d.Post(daemontest.ChatPath, body); a.Status != http.StatusOK {
						t.Errorf("prompt %d: %+v", i, a)
					}
				}
			})
		}
		running.Wait()
	}
	send(0, total/4)
	early := measure(d)
	send(total/4, total)
	late := measure(d)
	t.Logf("after %6d unique prompts of 32 KiB: %s", total/4, early)
	t.Logf("after %6d unique prompts of 32 KiB: %s", total, late)
	if late.heapBytes > early.heapBytes+mebibyte || late.residentBytes > early.residentBytes+4*mebibyte {
		t.Errorf("memory went on growing, from %s to %s", early, late)
	}
}

func TestMemoryIsReturnedAfterATokenizerBacklog(test *testing.T) {
	t, dir := withRecap(test), test.TempDir()
	if err := demo.Write(dir); err != nil {
		t.Fatal(err)
	}
	// The fast encoder would keep up, and leave no backlog.
	d := withHandler(t, fmt.Sprintf("models: {demo: {tokenizer: %s}}\ntokenizer: {budget: 1ms, cache_bytes: 1MiB, accelerate: false}", dir), answerAtOnce)
	daemontest.Eventually(t, "the tokenizer", func() bool { return d.Metric("warmpath_tokenizers_unavailable") == 0 })
	c, before := newClient(d.Addr, "backlog", rand.New(rand.NewPCG(1, 1))), outsideHeap(d.PID())
	for range 80 {
		if a := d.Chat(daemontest.Chat{Turns: []string{c.prompt(200 << 10)}}); a.Status != http.StatusOK {
			t.Fatalf("%s: %+v", c.id, a)
		}
	}
	peak, now := 0, 0
	sample := func() {
		now = outsideHeap(d.PID()) - before
		peak = max(peak, now)
	}
	for end := time.Now().Add(5 * patience); d.Metric("warmpath_tokenize_queue_bytes") > 0 && time.Now().Before(end); {
		sample()
		time.Sleep(100 * time.Millisecond)
	}
	// What stays is the library's cache of words, and the Go runtime's own tables.
	err := await("the memory to be returned", func() bool { sample(); return now < peak*2/3 })
	t.Logf("a backlog of 16 MB of prompts took %d KiB beside the Go heap, and left %d KiB", peak>>10, now>>10)
	if err != nil {
		t.Errorf("%v: %d of %d KiB are still held", err, now>>10, peak>>10)
	}
}

func TestHangUpReachesTheEngineWithinASecond(test *testing.T) {
	t := withRecap(test)
	arrived, closed := make(chan struct{}), make(chan time.Time)
	d := withHandler(t, "", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.RawQuery == "streaming" {
			w.Header().Set("Content-Type", "text/event-stream")
			fmt.Fprint(w, "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n")
			_ = http.NewResponseController(w).Flush()
		}
		arrived <- struct{}{}
		select {
		case <-r.Context().Done():
		case <-time.After(2 * time.Second):
		}
		closed <- time.Now()
	})
	var delays []time.Duration
	for i := range 200 {
		conn, err := net.Dial("tcp", d.Addr)
		if err != nil {
			t.Fatal(err)
		}
		body := daemontest.Chat{Turns: []string{"hi"}, Stream: i%4 < 2}.JSON()
		fmt.Fprintf(conn, "POST %s?%s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s",
			daemontest.ChatPath, []string{"waiting", "streaming"}[i%2], len(body), body)
		select {
		case <-arrived:
		case <-time.After(patience):
			t.Fatal("the request reached no engine")
		}
		leftAt := time.Now()
		conn.Close()
		if delays = append(delays, (<-closed).Sub(leftAt)); delays[i] > time.Second {
			t.Fatalf("hang-up %d took %s to reach the engine", i, delays[i])
		}
	}
	slices.Sort(delays)
	t.Logf("%d hang-ups reached the engine after %s (p50) and %s at most", len(delays), percentile(delays, 50), percentile(delays, 100))
}
