//go:build soak

package soak

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// withHandler starts the daemon over engines whose probes are the simulator's, and whose POSTs go to handle.
func withHandler(t *testing.T, handle http.HandlerFunc) *daemontest.Daemon {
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
	return daemontest.Start(t, daemontest.Options{Program: program(t), Endpoints: urls, YAML: "probes: {interval: 1s}"})
}

func TestMemoryPlateausUnderUniquePrompts(t *testing.T) {
	d := withHandler(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "{}") })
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
		t.Error("memory went on growing")
	}
}

func TestHangUpReachesTheEngineWithinASecond(t *testing.T) {
	arrived, closed := make(chan struct{}), make(chan time.Time)
	d := withHandler(t, func(w http.ResponseWriter, r *http.Request) {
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
