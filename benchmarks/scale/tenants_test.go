package scale

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/model"
	"warmpath/daemon/daemontest"
)

const teamKeys = `clients:
  api_keys:
    - {file: product, tenant: product}
    - {file: research, tenant: research}
    - {file: batch, tenant: batch, priority: low}
`

var teamFiles = map[string]string{"product": "product", "research": "research", "batch": "batch"}

// BenchmarkTenantsCPU compares the daemon's CPU for a chat of 2 KB without keys, and with a tenant that has
// a list of models and every limit. The daemons take turns, so that the machine's drift affects all alike.
func BenchmarkTenantsCPU(b *testing.B) {
	const (
		rounds, clients, each = 15, 8, 400
		limits                = "models: [demo], max_requests: 1000, requests_per_minute: 100000000, tokens_per_minute: 2000000000"
	)
	fleet := endpointsYAML(startMocks(b, 4, mockOptions{Chat: serve("application/json",
		[]byte(`{"choices":[{"index":0,"message":{"role":"assistant","content":"ok"}}],"usage":{"prompt_tokens":500,"completion_tokens":1}}`))}))
	daemons := []*balancer{
		startBalancer(b, fleet, nil),
		startBalancer(b, fleet+teamKeys+"tenants: {product: {"+limits+"}}", teamFiles),
		startBalancer(b, fleet+teamKeys+"tenants: {product: {isolate: true, "+limits+"}}", teamFiles),
	}
	for _, d := range daemons {
		d.awaitHealthy(4)
	}
	used := make([][]float64, len(daemons))
	for round := range rounds + 1 {
		for i, d := range daemons {
			before := d.cpu()
			var sending sync.WaitGroup
			for client := range clients {
				sending.Go(func() {
					for n := range each {
						chat := daemontest.Chat{Turns: []string{strings.Repeat(fmt.Sprintf("%5d%5d%6d", round, client, n), 128)}}
						if a := d.Chat(chat, "Authorization", "Bearer product"); a.Status != http.StatusOK {
							b.Errorf("got %+v", a)
							return
						}
					}
				})
			}
			// The first round warms up.
			if sending.Wait(); round > 0 {
				used[i] = append(used[i], float64((d.cpu()-before).Microseconds())/(clients*each))
			}
		}
	}
	ratio := func(i int) float64 {
		var ratios []float64
		for round, without := range used[0] {
			ratios = append(ratios, used[i][round]/without)
		}
		return quantile(ratios, 0.5)
	}
	b.Logf("%.1f µs without keys, %.3f times that with limits, and %.3f with isolation too", quantile(used[0], 0.5), ratio(1), ratio(2))
	atMost(b, ratio(1), 1.1, "limited/without")
	atMost(b, ratio(2), 1.1, "isolated/without")
}

func quantile(values []float64, q float64) float64 {
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)-1))]
}

// BenchmarkTenantsFlood has the tenant batch flood four simulated engines while two others chat, and reports
// the p90 first token of one of those, as a multiple of its value just before. Each flood is measured from
// its start, when batch still has a minute's worth of its limits to spend.
func BenchmarkTenantsFlood(b *testing.B) {
	const limits = "tenants: {batch: {max_requests: 2, requests_per_minute: 600, tokens_per_minute: 240000}}"
	timing := model.Config{PrefillRate: 10_000, DecodeStep: 25 * time.Millisecond, Chunked: true}
	requests, tokens := asking(64, 10, 4), asking(32, 4000, 4)
	for _, c := range []struct {
		name, yaml string
		floods     []func(flooder)
	}{
		{"requests", limits, []func(flooder){requests}},
		{"tokens", limits, []func(flooder){tokens}},
		{"uploads", "", []func(flooder){flooder.uploads}},
		{"connections", "", []func(flooder){flooder.connections}},
		{"queue", "", []func(flooder){asking(400, 10, 2000)}},
		{"all", limits, []func(flooder){requests, tokens, flooder.uploads, flooder.connections}},
	} {
		b.Run(c.name, func(b *testing.B) {
			yaml := teamKeys + c.yaml + "\nendpoint_defaults: {max_requests: 16}\nqueue: {size: 256, low_priority_share: 0.5}\n" +
				"limits: {connections: 1500, body_bytes: 8MiB, buffered_bytes: 128MiB}\nendpoints:\n"
			for range 4 {
				yaml += "  - " + engine.StartFor(b, engine.Options{NoRecords: true, Timing: timing}).URL + "\n"
			}
			d := startBalancer(b, yaml, teamFiles)
			d.awaitHealthy(4)
			quiet := d.firstTokens("quiet")
			ctx, stop := context.WithCancel(b.Context())
			f := flooder{d, ctx, new(sync.WaitGroup), new(atomic.Int64)}
			for _, flood := range c.floods {
				flood(f)
			}
			flooded := d.firstTokens("flooded")
			stop()
			f.running.Wait()
			atMost(b, flooded/quiet, 1.5, "p90/quiet")
			b.ReportMetric(quiet, "quiet-ms")
			b.ReportMetric(d.Metric("warmpath_tenant_requests_total", `tenant="batch",status="4xx"`), "refused")
		})
	}
}

// firstTokens has product and research send chats of 1,000 new tokens for 8 s, and returns product's p90 in ms.
func (d *balancer) firstTokens(phase string) float64 {
	const chats, gap = 64, 125 * time.Millisecond
	waits := make([]float64, chats)
	var chatting sync.WaitGroup
	for i := range chats + chats/4 {
		tenant, at := "product", time.Duration(i)*gap
		if i >= chats {
			tenant, at = "research", time.Duration(i-chats)*4*gap+gap/2
		}
		chatting.Go(func() {
			time.Sleep(at)
			chat := daemontest.Chat{Turns: []string{strings.Repeat(fmt.Sprintf("%8s%8d", phase, i), 250)}, MaxTokens: 16, Stream: true}
			began := time.Now()
			response, err := d.Open(d.b.Context(), http.MethodPost, d.URL+daemontest.ChatPath, chat.JSON(), "X-Api-Key", tenant) //nolint:bodyclose // Read closes it.
			if err == nil {
				_, err = response.Body.Read(make([]byte, 1))
			}
			if i < chats {
				waits[i] = time.Since(began).Seconds() * 1000
			}
			if a := daemontest.Read(response, err); a.Status != http.StatusOK || a.Err != nil {
				d.b.Errorf("%s got %+v", tenant, a)
			}
		})
	}
	chatting.Wait()
	return quantile(waits, 0.9)
}

// A flooder is the tenant batch. It heeds no Retry-After.
type flooder struct {
	d       *balancer
	ctx     context.Context
	running *sync.WaitGroup
	sent    *atomic.Int64
}

func (f flooder) repeat(clients int, act func()) {
	for range clients {
		f.running.Go(func() {
			for f.ctx.Err() == nil {
				act()
			}
		})
	}
}

// asking has so many clients send one new chat after another.
func asking(clients, promptTokens, outputTokens int) func(flooder) {
	return func(f flooder) {
		client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: clients}}
		context.AfterFunc(f.ctx, client.CloseIdleConnections)
		f.repeat(clients, func() {
			chat := daemontest.Chat{Turns: []string{strings.Repeat(fmt.Sprintf("%8d", f.sent.Add(1)), promptTokens/2)}, MaxTokens: outputTokens, Stream: true}
			request, _ := http.NewRequestWithContext(f.ctx, http.MethodPost, f.d.URL+daemontest.ChatPath, strings.NewReader(chat.JSON()))
			request.Header.Set("X-Api-Key", "batch")
			daemontest.Read(client.Do(request)) //nolint:bodyclose // Read closes it.
		})
	}
}

// hold sends some bytes on a new connection, and keeps it until the daemon closes it. It then rests for a
// second, so that the flooder doesn't take the CPU that the simulated engines need.
func (f flooder) hold(text string) {
	if conn, err := new(net.Dialer).DialContext(f.ctx, "tcp", f.d.Addr); err == nil {
		defer conn.Close()
		defer context.AfterFunc(f.ctx, func() { conn.Close() })()
		_, _ = io.WriteString(conn, text) // The daemon may refuse it half way.
		_, _ = io.Copy(io.Discard, conn)
	}
	select {
	case <-f.ctx.Done():
	case <-time.After(time.Second):
	}
}

// uploads stalls twice as many bytes as the daemon may buffer.
func (f flooder) uploads() {
	upload := "POST " + daemontest.ChatPath + " HTTP/1.1\r\nHost: a\r\nX-Api-Key: batch\r\nContent-Length: 8000000\r\n\r\n" + strings.Repeat(" ", 4<<20)
	f.repeat(64, func() { f.hold(upload) })
}

// connections opens twice as many as the daemon allows. Half of them show the key, and half stay silent.
func (f flooder) connections() {
	f.repeat(1500, func() { f.hold("GET /v1/models HTTP/1.1\r\nHost: a\r\nX-Api-Key: batch\r\n\r\n") })
	f.repeat(1500, func() { f.hold("") })
}
