package proxy

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"warmpath/benchmarks/engine"
	"warmpath/l7/edge"
	"warmpath/l7/upstream"
	"warmpath/scheduler"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/cloudwego/netpoll.(*defaultPoll).Wait"))
}

// rig is a proxy behind a real edge, over simulated engines. It has no probes.
type rig struct {
	*Proxy
	t       testing.TB
	url     string
	client  *http.Client
	engines []*engine.Server
	members []Member
}

func newRig(t testing.TB, engines int, settings Settings) *rig {
	t.Helper()
	logger := slog.New(slog.DiscardHandler)
	r := &rig{t: t, client: &http.Client{Transport: &http.Transport{}}}
	r.Proxy = New(Options{Scheduler: scheduler.New(scheduler.Options{Policy: scheduler.PolicyLeastLoad}), Logger: logger})
	for range engines {
		e := engine.StartFor(t, engine.Options{})
		address, err := upstream.ParseAddress(e.URL)
		if err != nil {
			t.Fatal(err)
		}
		r.engines = append(r.engines, e)
		r.members = append(r.members, Member{Target: NewTarget(TargetOptions{Address: address}), Healthy: true, Models: []Model{{ID: "demo"}}})
	}
	r.Publish(&Snapshot{Settings: settings, Members: r.members})

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server, err := edge.Start(edge.Options{Handler: r.Proxy, Listeners: []net.Listener{listener}, Logger: logger})
	if err != nil {
		t.Fatal(err)
	}
	r.url = "http://" + listener.Addr().String()
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { r.Run(ctx) })
	t.Cleanup(func() {
		r.client.CloseIdleConnections()
		grace, cancel := context.WithTimeout(ctx, 20*time.Second)
		defer cancel()
		if err := server.Shutdown(grace, 0); err != nil {
			t.Error(err)
		}
		stop()
		running.Wait()
		for _, m := range r.members {
			m.Target.Retire()
			if m.Target.Inflight() != 0 || m.Target.waiting.Load() != 0 {
				t.Errorf("%s still counts %d requests, %d of them waiting", m.Target.ID(), m.Target.Inflight(), m.Target.waiting.Load())
			}
		}
	})
	return r
}

// hold takes n leases on a target until the test ends.
func (r *rig) hold(target *Target, n int) {
	for range n {
		ticket := new(scheduler.Ticket)
		request := &scheduler.Request{PromptTokens: 1, Streamed: true, Candidates: []*scheduler.Endpoint{target.Endpoint}}
		if err := r.opts.Scheduler.Acquire(r.t.Context(), request, ticket); err != nil {
			r.t.Fatal(err)
		}
		ticket.FirstToken()
		r.t.Cleanup(ticket.Release)
	}
}

// chat returns a response's status and body, and the error that cut either short.
func (r *rig) chat(ctx context.Context, streamed bool) (status int, body string, err error) {
	request := `{"model":"demo","messages":[{"role":"user","content":"hello"}],"max_tokens":8}`
	if streamed {
		request = `{"stream":true,` + request[1:]
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, r.url+"/v1/chat/completions", strings.NewReader(request))
	if err != nil {
		return 0, "", err
	}
	response, err := r.client.Do(req)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	all, err := io.ReadAll(response.Body)
	return response.StatusCode, string(all), err
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}
