package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

const batchKeyLine = "Authorization: Bearer key-of-batch"

// wantOthersServed has two tenants chat on new connections. Whatever the third holds, it holds for minutes,
// so a request that had to wait for it would never be answered.
func wantOthersServed(t *testing.T, d *balancer) {
	t.Helper()
	c := say(strings.Repeat("Hello. ", 2000))
	for _, tenant := range []string{"product", "research"} {
		w := dial(t, d).send(post(c.JSON(), "Authorization: Bearer key-of-"+tenant))
		wantReply(t, w.answer(), c)
		w.Close()
	}
}

func TestFloodOfRequestsOrTokensIsHeldToItsLimit(t *testing.T) {
	t.Parallel()
	// Each request of the flood uses 1,000 tokens or a few more.
	for limit, perMinute := range map[string]float64{"requests_per_minute: 10": 10, "tokens_per_minute: 10000": 10} {
		e := startEngine(t, engine.Options{Timing: engine.Fast()})
		d := frontTeams(t, "tenants: {batch: {"+limit+"}}", e.URL)
		var flood sync.WaitGroup
		var served atomic.Int32
		began := time.Now()
		for range 20 {
			flood.Go(func() {
				for range 5 {
					switch a := d.Chat(chat{Turns: []string{strings.Repeat("word", 900)}, MaxTokens: 100}, batch...); a.Status {
					case http.StatusOK:
						served.Add(1)
					case http.StatusTooManyRequests:
					default:
						t.Errorf("got %s", show(a))
					}
				}
			})
		}
		wantOthersServed(t, d)
		flood.Wait()
		wantOthersServed(t, d)
		if n := int(served.Load()); n < 9 || float64(n) > perMinute*(1+time.Since(began).Minutes())+1 || e.Count() != n+4 {
			t.Errorf("under %s, %d of 100 were served, and the engine saw %d", limit, n, e.Count()-4)
		}
	}
}

func TestFloodOfBytesLeavesRoomForOthers(t *testing.T) {
	t.Parallel()
	const (
		limits = "limits: {body_bytes: 1MiB, buffered_bytes: 4MiB}\nendpoint_defaults: {max_requests: 2}\nqueue: {timeout: 5m, low_priority_share: 0.5}\n"
		piece  = 200 << 10
	)
	large := post(say(strings.Repeat("a", piece)).JSON(), batchKeyLine)
	zipped := post(gzipped(say(strings.Repeat("a", piece)).JSON()), batchKeyLine, "Content-Encoding: gzip")
	for name, c := range map[string]struct{ yaml, request string }{
		"stalled uploads":  {"", large[:len(large)-1]},
		"queued bodies":    {"", large},
		"inflated bodies":  {"", zipped},
		"rewritten bodies": {"tenants: {batch: {isolate: true}}", large},
		"pipelined bytes":  {"", post(hello.JSON(), batchKeyLine) + large},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := startEngine(t, engine.Options{Timing: engine.Fast()})
			d := frontTeams(t, limits+c.yaml, e.URL)
			e.Inject(engine.Fault{Hang: true, Count: 1})
			holder := begin(t, d, chatPath, hello.JSON(), batch...)
			eventually(t, "the low requests' one place to be taken", func() bool { return e.Count() == 1 })
			held := func() float64 { return d.Metric("warmpath_tenant_buffered_bytes", `tenant="batch"`) }
			var flood []*wire
			for range 40 {
				flood = append(flood, dial(t, d).send(c.request))
			}
			eventually(t, "the flood to fill its share", func() bool {
				bytes := held()
				// Bodies that arrive together can crowd each other out before they have all grown, so the flood goes on.
				if bytes <= 2<<20 {
					flood = append(flood, dial(t, d).send(c.request))
				}
				return bytes > 2<<20 && bytes <= 8<<20/3
			})
			wantOthersServed(t, d)
			for _, w := range flood {
				w.Close()
			}
			holder.leave()
			eventually(t, "every byte to be given back", func() bool { return held() == 0 && d.Metric("warmpath_buffered_request_bytes") == 0 })
		})
	}
}

func TestFloodOfConnectionsLeavesRoomForOthers(t *testing.T) {
	t.Parallel()
	d := frontTeams(t, "limits: {connections: 30, head_timeout: 5m}", startEngine(t, engine.Options{Timing: engine.Fast()}).URL)
	var kept []*wire
	for range 40 {
		w := dial(t, d).send(post(hello.JSON(), batchKeyLine))
		if a := w.answer(); a.Status == http.StatusOK {
			kept = append(kept, w)
		} else {
			wantRefusal(t, a, http.StatusTooManyRequests, "share of the limit of 30 connections")
			w.Close()
		}
	}
	if len(kept) != 20 {
		t.Errorf("one tenant holds %d of 30 connections, want 20", len(kept))
	}
	wantOthersServed(t, d)

	// Connections that show no key keep out none that does, and give way to newer ones.
	var silent []*wire
	for i := range 40 {
		silent = append(silent, dial(t, d).send(chatLine[:i%2*10]))
	}
	eventually(t, "the silent connections", func() bool { return d.Metric("warmpath_connections") >= 30 })
	wantOthersServed(t, d)
	eventually(t, "the surplus to be closed", func() bool {
		dial(t, d).Close()
		return d.Metric("warmpath_connections") <= 31
	})
	if _, err := silent[0].reader.ReadByte(); err == nil || isTimeout(err) {
		t.Errorf("the oldest silent connection gave %v", err)
	}
	for _, w := range kept {
		wantReply(t, w.send(post(hello.JSON(), batchKeyLine)).answer(), hello)
		w.Close()
	}
	eventually(t, "the connections to be given back", func() bool { return d.Metric("warmpath_tenant_connections") == 0 })
	for _, w := range silent {
		w.Close()
	}
}

func TestFloodOfHTTP2StreamsLeavesRoomForOthers(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Timing: engine.Fast()})
	d := frontTeams(t, "limits: {connections: 30}", e.URL)
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(transport.CloseIdleConnections)
	lift := e.Inject(engine.Fault{Hang: true, Count: 20})
	statuses := make(chan int, 40)
	for i := range 40 {
		go func() {
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, d.URL+chatPath, strings.NewReader(hello.JSON()))
			request.Header.Set(batch[0], batch[1])
			statuses <- daemontest.Read(transport.RoundTrip(request)).Status //nolint:bodyclose // Read closes it.
		}()
		if i < 20 {
			eventually(t, "the request to hang", func() bool { return e.Count() == i+1 })
		} else if status := <-statuses; status != http.StatusTooManyRequests {
			t.Fatalf("stream %d got %d", i, status)
		}
	}
	wantOthersServed(t, d)
	lift()
	for range 20 {
		if status := <-statuses; status != http.StatusOK {
			t.Errorf("an open stream got %d", status)
		}
	}
}

func TestFloodOfStreamsLeavesPlacesAndQueueForOthers(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Timing: engine.Fast()})
	d := frontTeams(t, "endpoint_defaults: {max_requests: 8}\nqueue: {size: 6, timeout: 5m, low_priority_share: 0.75}", e.URL)
	queued := func(n int) func() bool { return func() bool { return int(d.Metric("warmpath_queue_requests")) == n } }
	open := func(tenant string, n int) (wires []*wire) {
		for i := range n {
			wires = append(wires, dial(t, d).send(post(streamed(say(fmt.Sprint(tenant, i))).JSON(), "Authorization: Bearer key-of-"+tenant)))
		}
		return wires
	}
	stall := e.Inject(engine.Fault{AfterTokens: 1, Stall: true, Count: 6})
	flood := open("batch", 20)
	eventually(t, "the flood to take its places and the queue", func() bool {
		return e.Count() == 6 && queued(6)() && d.Metric("warmpath_tenant_requests_total", `tenant="batch",status="4xx"`) == 8
	})
	wantOthersServed(t, d)

	// With every place taken, another tenant still gets into the full queue, and has the next place.
	stallOthers := e.Inject(engine.Fault{AfterTokens: 1, Stall: true, Count: 2})
	others := open("research", 2)
	eventually(t, "the last places to be taken", func() bool { return e.Count() == 10 })
	next := open("product", 1)[0]
	eventually(t, "a low request to give up its place in the queue", func() bool {
		return d.Metric("warmpath_tenant_requests_total", `tenant="batch",status="4xx"`) == 9
	})
	others[0].Close()
	wantStatus(t, next.answer(), http.StatusOK)
	if eventually(t, "the low requests to wait on", queued(5)); e.Count() != 11 {
		t.Errorf("the engine saw %d requests, want 11", e.Count())
	}
	stallOthers()
	stall()
	served := 0
	for _, w := range flood {
		if head := w.head(); head.StatusCode == http.StatusOK {
			_, err := io.Copy(io.Discard, head.Body)
			must(t, err)
			served++
		}
	}
	if served != 11 {
		t.Errorf("%d low requests were served, want the 6 that ran and the 5 that waited", served)
	}
}
