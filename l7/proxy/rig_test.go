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

	"github.com/VictoriaMetrics/metrics"
	"go.uber.org/goleak"

	"warmpath/benchmarks/engine"
	"warmpath/l7/edge"
	"warmpath/l7/record"
	"warmpath/l7/router"
	"warmpath/l7/upstream"
	"warmpath/scheduler"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/cloudwego/netpoll.(*defaultPoll).Wait"))
}

// rig is a proxy and its router behind a real edge, over simulated engines. It has no probes.
type rig struct {
	*router.Router
	t         testing.TB
	scheduler *scheduler.Scheduler
	caller    *Engines
	recorder  *record.Recorder
	metrics   *metrics.Set
	server    *edge.Server
	front     *net.TCPListener
	stopped   bool
	url       string
	client    *http.Client
	engines   []*engine.Server
	members   []router.Member
}

type noTokenizer struct{}

func (noTokenizer) Has(string) bool            { return false }
func (noTokenizer) Allows(string) (bool, bool) { return true, true }
func (noTokenizer) Tokenize(context.Context, router.TokenRequest, *router.Tokens) error {
	return nil
}

func (r *rig) addMember(address string) {
	parsed, err := upstream.ParseAddress(address)
	if err != nil {
		r.t.Fatal(err)
	}
	target := router.NewTarget(router.TargetOptions{URL: parsed.String(), Connections: upstream.NewPool(parsed)})
	r.members = append(r.members, router.Member{Target: target, Healthy: true, Models: []router.Model{{ID: "demo"}}})
	r.Update(router.Update{Changed: r.members})
}

func newRig(t testing.TB, engines int) *rig {
	return newRigWith(t, engines, edge.Options{}, noTokenizer{})
}

// newRigWith takes the edge's TLS and limits.
func newRigWith(t testing.TB, engines int, opts edge.Options, tokenizer router.Tokenizer) *rig {
	t.Helper()
	logger, set := slog.New(slog.DiscardHandler), metrics.NewSet()
	r := &rig{
		t: t, metrics: set, client: &http.Client{Transport: &http.Transport{}}, caller: NewEngines(nil, logger, set), recorder: record.NewRecorder(set),
		scheduler: scheduler.New(scheduler.Options{Policy: scheduler.PolicyLeastLoad}),
	}
	r.Router = router.New(router.Options{Scheduler: r.scheduler, Tokenizer: tokenizer, Caller: r.caller, Logger: logger})
	for range engines {
		r.engines = append(r.engines, engine.StartFor(t, engine.Options{}))
		r.addMember(r.engines[len(r.engines)-1].URL)
	}

	handler := New(Options{Router: r.Router, Engines: r.caller, Recorder: r.recorder, Logger: logger})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	r.front = listener.(*net.TCPListener)
	opts.Handler, opts.Listeners, opts.Logger, opts.Metrics = handler, []net.Listener{listener}, logger, set
	if r.server, err = edge.Start(opts); err != nil {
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
		if err := r.shutdown(grace); err != nil {
			t.Error(err)
		}
		stop()
		running.Wait()
		for _, m := range r.members {
			m.Target.Retire()
			if m.Target.Inflight() != 0 || m.Target.Health().Waiting() != 0 {
				t.Errorf("%s still counts %d requests, %d of them waiting", m.Target.ID(), m.Target.Inflight(), m.Target.Health().Waiting())
			}
		}
	})
	return r
}

// shutdown stops the edge, unless it has been called before.
func (r *rig) shutdown(grace context.Context) error {
	if r.stopped {
		return nil
	}
	r.stopped = true
	return r.server.Shutdown(grace, 0)
}

// hold takes n leases on a target until the test ends.
func (r *rig) hold(target *router.Target, n int) {
	for range n {
		ticket := new(scheduler.Ticket)
		request := &scheduler.Request{PromptTokens: 1, Streamed: true, Candidates: []*scheduler.Endpoint{target.Endpoint}}
		if err := r.scheduler.Acquire(r.t.Context(), request, ticket); err != nil {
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
