package scale

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/daemon/daemontest"
)

// BenchmarkFirstTokenPastAQueue measures how long a first token takes from engine to client while
// 1,000 requests are held for 64 engines, with and without a 65th that has room and that none wants.
func BenchmarkFirstTokenPastAQueue(b *testing.B) {
	load := queueLoad{engines: 64, clients: 1080, prefill: time.Second, yaml: "queue: {size: 2048}\n"}
	plain := load.measure(b)
	load.unwanted = true
	got := load.measure(b)
	b.Logf("without the unwanted engine: %v", plain)
	b.Logf("with it: %v", got)
	if got.held < 950 || got.unwanted > 0 {
		b.Errorf("%.0f requests were held and %d went to the unwanted engine, so this is not the case to measure", got.held, got.unwanted)
	}
	b.ReportMetric(got.percentile(50).Seconds()*1000, "p50-ms")
	atMost(b, got.percentile(99).Seconds()*1000, 5, "p99-ms")
}

// BenchmarkHoldingOnALargeFleet sets the daemon's CPU time for a request, with about 160 held for 256
// equal engines, against that with late binding off. The requests belong to sessions, so some wait for
// their engines while others are idle.
func BenchmarkHoldingOnALargeFleet(b *testing.B) {
	load := queueLoad{engines: 256, clients: 360, prefill: 2 * time.Second, sessions: true}
	holding := load.measure(b)
	load.yaml = "scheduler: {max_hold: 0s}\n"
	direct := load.measure(b)
	b.Logf("holding: %v", holding)
	b.Logf("max_hold 0s: %v", direct)
	if holding.held < 120 || direct.held > 0 {
		b.Errorf("%.0f and %.0f requests were held, so this is not the case to measure", holding.held, direct.held)
	}
	atMost(b, float64(holding.cpu)/float64(direct.cpu), 3, "times")
}

// meanPromptBytes is about 6,000 tokens. Prompts vary by a quarter either way.
const meanPromptBytes = 24_000

// A queueLoad is clients that each stream one new prompt after another, from engines that prefill
// one prompt at a time.
type queueLoad struct {
	engines, clients int
	prefill          time.Duration // of the mean prompt
	unwanted         bool          // add an engine whose metrics show an endless queue
	sessions         bool          // give each request a session of its own, which ties it to a random engine
	yaml             string
}

// queueFigures describe the measured part of a queueLoad.
type queueFigures struct {
	delays   []time.Duration // of first tokens, from engine to client, sorted
	cpu      time.Duration   // the daemon's, for a request
	held     float64         // the mean length of its queue
	unwanted int             // requests that the unwanted engine served
}

func (f queueFigures) percentile(p int) time.Duration { return f.delays[len(f.delays)*p/100] }

func (f queueFigures) String() string {
	return fmt.Sprintf("%d requests, %.0f held, %v of CPU each; first tokens passed in %v (p50), %v (p99)", len(f.delays), f.held,
		f.cpu.Round(time.Microsecond), f.percentile(50).Round(time.Microsecond), f.percentile(99).Round(time.Microsecond))
}

func (l queueLoad) measure(b *testing.B) queueFigures {
	const settle, samples, samplePeriod = 5 * time.Second, 10, time.Second
	chat := (&serialEngines{prefill: l.prefill}).ServeHTTP
	mocks := startMocks(b, l.engines, mockOptions{Chat: chat})
	unwantedURL := "none"
	if l.unwanted {
		const idle = `vllm:num_requests_waiting{engine="0",model_name="demo"} 0`
		page := bytes.Replace(metricsPage(0), []byte(idle), []byte(strings.TrimSuffix(idle, "0")+"100000"), 1)
		mocks = append(mocks, startMocks(b, 1, mockOptions{Chat: chat, Metrics: page})...)
		unwantedURL = mocks[l.engines].URL
	}
	d := startBalancer(b, l.yaml+"clients: {session_header: X-Session}\n"+endpointsYAML(mocks), nil)
	defer d.Stop()
	d.awaitHealthy(len(mocks))
	time.Sleep(2 * time.Second) // for a scrape of each

	// Nothing is held for an engine until its speed is known and prompts have been seen to wait there.
	// Requests are paced, or the time spent on a burst of them would be taken for the engines'.
	var wg sync.WaitGroup
	pace := l.prefill / time.Duration(3*l.engines)
	for _, each := range []int{1, 8} {
		for range each * l.engines {
			time.Sleep(pace)
			wg.Go(func() { d.firstToken(b.Context(), false) })
		}
		wg.Wait()
	}

	var mu sync.Mutex
	var running queueFigures
	ctx, stop := context.WithCancel(b.Context())
	defer wg.Wait()
	defer stop()
	for range l.clients {
		time.Sleep(pace)
		wg.Go(func() {
			for ctx.Err() == nil {
				delay, endpoint, ok := d.firstToken(ctx, l.sessions)
				if !ok {
					return
				}
				mu.Lock()
				running.delays = append(running.delays, delay)
				if strings.HasSuffix(unwantedURL, endpoint) {
					running.unwanted++
				}
				mu.Unlock()
			}
		})
	}
	take := func() (taken queueFigures) {
		mu.Lock()
		defer mu.Unlock()
		taken, running = running, queueFigures{}
		return taken
	}
	time.Sleep(settle)
	take()
	before, held := d.cpu(), 0.0
	for range samples {
		time.Sleep(samplePeriod)
		held += d.Metric("warmpath_queue_requests") / samples
	}
	figures := take()
	if len(figures.delays) == 0 {
		b.Fatal("no first token came through")
	}
	slices.Sort(figures.delays)
	figures.cpu, figures.held = (d.cpu()-before)/time.Duration(len(figures.delays)), held
	return figures
}

// firstToken streams a new prompt, and returns how long ago its engine wrote the first token.
func (d *balancer) firstToken(ctx context.Context, inSession bool) (delay time.Duration, endpoint string, ok bool) {
	word := fmt.Sprintf("%015x ", rand.Uint64()>>4)
	prompt := strings.Repeat(word, (meanPromptBytes*3/4+rand.IntN(meanPromptBytes/2))/len(word))
	body := `{"model":"demo","stream":true,"messages":[{"role":"user","content":"` + prompt + `"}]}`
	var header []string
	if inSession {
		header = []string{"X-Session", word}
	}
	response, err := d.Open(ctx, http.MethodPost, d.URL+daemontest.ChatPath, body, header...)
	if err == nil {
		defer response.Body.Close()
		var line string
		line, err = bufio.NewReader(response.Body).ReadString('\n')
		delay, endpoint = time.Since(clockStart), response.Header.Get("X-Warmpath-Endpoint")
		var written time.Duration
		if _, scanErr := fmt.Sscanf(line, firstEvent, &written); err == nil && scanErr != nil {
			err = fmt.Errorf("%s: %s", response.Status, line)
		}
		delay -= written
		_, _ = io.Copy(io.Discard, response.Body) // This only keeps the connection.
	}
	if err != nil && ctx.Err() == nil {
		d.b.Error(err)
	}
	return delay, endpoint, err == nil
}

// clockStart is the zero of the times that engines write into firstEvent.
var clockStart = time.Now()

const firstEvent = `data: {"choices":[{"index":0,"delta":{"content":"%d"}}]}`

// serialEngines serves chats for many mocks, each of which prefills one prompt at a time.
type serialEngines struct {
	prefill time.Duration

	mu        sync.Mutex
	busyUntil map[string]time.Time // by host
}

func (s *serialEngines) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	size, _ := io.Copy(io.Discard, r.Body) // A cut body ends the request's context too.
	select {
	case <-time.After(time.Until(s.book(r.Host, s.prefill*time.Duration(size)/meanPromptBytes))):
	case <-r.Context().Done():
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprintf(w, firstEvent+"\n\n", time.Since(clockStart))
	_ = http.NewResponseController(w).Flush() // The client may have left.
	time.Sleep(20 * time.Millisecond)
	fmt.Fprint(w, `data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}`+"\n\ndata: [DONE]\n\n")
}

// book returns when the host will have finished a prefill that it is given now.
func (s *serialEngines) book(host string, takes time.Duration) time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.busyUntil == nil {
		s.busyUntil = map[string]time.Time{}
	}
	s.busyUntil[host] = time.Now().Add(max(time.Until(s.busyUntil[host]), 0) + takes)
	return s.busyUntil[host]
}
