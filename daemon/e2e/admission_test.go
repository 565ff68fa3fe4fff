package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// A gate is a daemon whose engines hold every request until open is called.
type gate struct {
	*testing.T
	*daemontest.Daemon
	engines []*engine.Server
}

func startGate(t *testing.T, engines int, yaml string) *gate {
	servers, urls := startFleet(t, engines, engine.Options{Timing: engine.Fast()})
	for _, s := range servers {
		s.Inject(engine.Fault{Hang: true})
	}
	return &gate{t, daemontest.Start(t, options{Endpoints: urls, YAML: yaml}), servers}
}

func (g *gate) open() {
	for _, s := range g.engines {
		s.ClearFaults()
	}
}

// send starts a request in the background. Its name is its prompt.
func (g *gate) send(ctx context.Context, name string, header ...string) <-chan daemontest.Answer {
	answer := make(chan daemontest.Answer, 1)
	body := chat{Turns: []string{name}, MaxTokens: 1}.JSON()
	go func() {
		answer <- daemontest.Read(g.Open(ctx, http.MethodPost, g.URL+daemontest.ChatPath, body, header...)) //nolint:bodyclose // Read closes it.
	}()
	return answer
}

func (g *gate) await(inflight, queued int) {
	g.Helper()
	eventually(g.T, fmt.Sprintf("%d requests in flight and %d queued", inflight, queued), func() bool {
		return g.Metric("warmpath_endpoint_inflight") == float64(inflight) && g.Metric("warmpath_queue_requests") == float64(queued)
	})
}

func (g *gate) wantRefusal(answer daemontest.Answer, cause string) {
	g.Helper()
	var body struct{ Error struct{ Message string } }
	seconds, _ := strconv.Atoi(answer.Header.Get("Retry-After"))
	if answer.Status != http.StatusTooManyRequests || seconds < 1 || !answer.Decode(&body) || !strings.Contains(body.Error.Message, cause) {
		g.Errorf("got %d %s with Retry-After %q, want a 429 that says %q", answer.Status, answer.Body, answer.Header.Get("Retry-After"), cause)
	}
}

func TestLimitsQueueAndThenRefuse(t *testing.T) {
	t.Parallel()
	for name, yaml := range map[string]string{
		"per endpoint": "endpoint_defaults: {max_requests: 2}",
		"per pool":     "endpoint_defaults: {pool: [default]}\npools: {default: {max_requests: 4}}",
	} {
		t.Run(name, func(t *testing.T) {
			g := startGate(t, 2, yaml+"\nqueue: {size: 3, timeout: 5m}")
			var answers []<-chan daemontest.Answer
			for i := range 7 {
				answers = append(answers, g.send(t.Context(), fmt.Sprint("request ", i)))
			}
			g.await(4, 3)
			g.wantRefusal(<-g.send(t.Context(), "too many"), "full")
			g.open()
			for _, answer := range answers {
				served(t, <-answer)
			}
			if sent := counts(g.engines, daemontest.ChatPath); sent[0]+sent[1] != 7 || g.Metric("warmpath_queue_dropped_total", `reason="full"`) != 1 {
				t.Errorf("the engines saw %v", sent)
			}
		})
	}
}

func TestQueueDeadline(t *testing.T) {
	t.Parallel()
	g := startGate(t, 1, "endpoint_defaults: {max_requests: 1}\nqueue: {timeout: 50ms}")
	holder := g.send(t.Context(), "holder")
	g.await(1, 0)
	g.wantRefusal(<-g.send(t.Context(), "late"), "time")
	g.open()
	served(t, <-holder)
}

func TestClientThatLeavesFreesItsPlace(t *testing.T) {
	t.Parallel()
	g := startGate(t, 1, "endpoint_defaults: {max_requests: 1}\nqueue: {size: 1, timeout: 5m}")
	holder := g.send(t.Context(), "holder")
	g.await(1, 0)
	ctx, leave := context.WithCancel(t.Context())
	g.send(ctx, "leaver")
	g.await(1, 1)
	leave()
	g.await(1, 0)
	next := g.send(t.Context(), "next")
	g.await(1, 1)
	g.open()
	served(t, <-holder)
	served(t, <-next)
	if got := g.order(); got != "holder next" {
		t.Errorf("the engine saw %s", got)
	}
}

// order lists the names of the requests that reached the first engine.
func (g *gate) order() string {
	var names []string
	for _, record := range g.engines[0].Seen(daemontest.ChatPath) {
		var body struct{ Messages []struct{ Content string } }
		if err := json.Unmarshal(record.Body, &body); err != nil {
			g.Fatal(err)
		}
		names = append(names, body.Messages[0].Content)
	}
	return strings.Join(names, " ")
}

func TestPriorityAndFairness(t *testing.T) {
	t.Parallel()
	g := startGate(t, 1, `
endpoint_defaults: {max_requests: 1}
queue: {timeout: 5m}
clients: {tenant_header: X-Team, priority_header: X-Priority}`)
	var answers []<-chan daemontest.Answer
	for queued, name := range []string{"x0", "l1", "a1", "a2", "a3", "b1", "b2", "h1"} {
		priority := map[byte]string{'l': "low", 'h': "high"}[name[0]]
		answers = append(answers, g.send(t.Context(), name, "X-Team", name[:1], "X-Priority", priority))
		g.await(1, queued)
	}
	g.open()
	for _, answer := range answers {
		served(t, <-answer)
	}
	if got, want := g.order(), "x0 h1 a1 b1 a2 b2 a3 l1"; got != want {
		t.Errorf("served %s, want %s", got, want)
	}
}
