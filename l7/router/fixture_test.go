package router

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/guards/health"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/scheduler"
)

const chatPath = "/v1/chat/completions"

// bubbleClock is the scheduler's clock in a synctest bubble.
type bubbleClock struct{ start time.Time }

func (c bubbleClock) Now() time.Duration { return time.Since(c.start) }

// AfterFunc makes no timer that is due at once. A bubble runs those on the caller's thread, and two
// at a time crash the race detector.
func (bubbleClock) AfterFunc(d time.Duration, f func()) func() bool {
	if d > 0 {
		return time.AfterFunc(d, f).Stop
	}
	go f()
	return func() bool { return false }
}

// fixture is a router over the real scheduler, in virtual time. Its endpoints are named a, b, c and so on.
type fixture struct {
	*Router
	t         *testing.T
	set       *metrics.Set
	scheduler *scheduler.Scheduler
	clock     bubbleClock
	members   []Member
	// counts maps a model to the exact length of every prompt for it.
	counts map[string]int
	// stored maps an endpoint to the one response that it holds.
	stored map[string]string
	crowds atomic.Int32
}

func (f *fixture) Has(model string) bool { return f.counts[model] > 0 }

func (f *fixture) Allows(model string) (tools, thinking bool) { return model != "plain", true }

func (f *fixture) Tokenize(_ context.Context, r TokenRequest, tokens *Tokens) error {
	n := f.counts[r.Model]
	if r.SkipLocal {
		n = 0
	}
	*tokens = Tokens{Count: n, Exact: n > 0, Local: n > 0, Outcome: "exact"}
	return nil
}

func (f *fixture) Call(_ context.Context, to *Member, call Call) (int, []byte, error) {
	if id := f.stored[to.Target.ID()]; id != "" && strings.HasSuffix(call.Path, id) {
		return http.StatusOK, nil, nil
	}
	return http.StatusNotFound, nil, nil
}

// run gives a test a fleet in a bubble of its own. At its end no load may be held.
func run(t *testing.T, name string, settings Settings, members []Member, test func(f *fixture)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			f := &fixture{t: t, set: metrics.NewSet(), clock: bubbleClock{time.Now().Add(-time.Hour)}, members: slices.Clone(members)}
			f.scheduler = scheduler.New(scheduler.Options{Clock: f.clock})
			f.Router = New(Options{Scheduler: f.scheduler, Tokenizer: f, Caller: f, Logger: slog.New(slog.DiscardHandler), Metrics: f.set})
			for i := range f.members {
				f.members[i].Target = NewTarget(TargetOptions{URL: string(rune('a' + i)), Clock: f.clock})
			}
			f.Update(Update{Settings: &settings, Changed: f.members})
			go f.Run(t.Context())
			test(f)
			for _, m := range f.members {
				if m.Target.Inflight() != 0 || m.Target.Health().Waiting() != 0 {
					t.Errorf("%s still counts %d requests", m.Target.ID(), m.Target.Inflight())
				}
			}
		})
	})
}

func serving(models ...string) Member {
	m := Member{Healthy: true}
	for _, name := range models {
		m.Models = append(m.Models, Model{ID: name})
	}
	return m
}

func (m Member) with(change func(*Member)) Member {
	change(&m)
	return m
}

func alike(n int) []Member { return slices.Repeat([]Member{serving("m")}, n) }

func (f *fixture) target(id string) *Target { return f.members[id[0]-'a'].Target }

func (f *fixture) status(id string) health.Status { return f.target(id).Health().Status() }

func (f *fixture) count(name string) uint64 { return f.set.GetOrCreateCounter(name).Get() }

func (f *fixture) ejections() uint64 { return f.count(`warmpath_ejections_total{reason="failures"}`) }

func (f *fixture) eject(id string) {
	for range 5 {
		f.target(id).Health().Fault("it hung up", false)
	}
}

// chat is a streamed request whose prompt shares nothing with that of another text.
func chat(model string, text any) string {
	return fmt.Sprintf(`{"model":%q,"stream":true,"messages":[{"role":"user","content":"%s"}]}`, model, strings.Repeat(fmt.Sprint(text, " "), 60))
}

// plan takes a path, with a method before it unless that is POST, and header names and values in turn.
func (f *fixture) plan(path, body string, header ...string) (*Plan, *openai.Error) {
	method, path, ok := strings.Cut(path, " ")
	if !ok {
		method, path = http.MethodPost, method
	}
	head := &http1.Request{Method: []byte(method), Path: []byte(path)}
	for pair := range slices.Chunk(header, 2) {
		head.Header = append(head.Header, http1.Field{Name: []byte(pair[0]), Value: []byte(pair[1])})
	}
	p := new(Plan)
	access, err := f.Authorize(head)
	if err == nil {
		err = f.Plan(f.t.Context(), &Request{Access: access, Head: head, Body: []byte(body), Received: time.Now()}, p)
	}
	return p, err
}

// hold takes a lease that the caller must finish.
func (f *fixture) hold(body string) *Lease {
	p, err := f.plan(chatPath, body)
	l := new(Lease)
	if err == nil {
		err = p.Reserve(f.t.Context(), RoleBoth, l)
	}
	if err != nil {
		f.t.Fatal(err)
	}
	return l
}

// An engine decides how an attempt on an endpoint ends. It may take time, and report a first token.
type engine func(id string, l *Lease) Outcome

func answers(status int) Outcome { return Outcome{End: Answered, Status: status} }

var (
	whole  = Outcome{End: Answered, Status: http.StatusOK, Committed: true}
	hungUp = Outcome{End: Broken, Cause: errors.New("it hung up")}
)

func works(_ string, l *Lease) Outcome {
	time.Sleep(20 * time.Millisecond)
	l.FirstToken()
	l.Progress()
	time.Sleep(200 * time.Millisecond)
	return whole
}

func always(o Outcome) engine {
	return func(_ string, l *Lease) Outcome {
		if o.Committed {
			l.FirstToken()
		}
		return o
	}
}

// only has one endpoint behave in some way, and the others work.
func only(broken string, behaviour engine) engine {
	return func(id string, l *Lease) Outcome {
		if id == broken {
			return behaviour(id, l)
		}
		return works(id, l)
	}
}

// result is what became of a request: its status, and the endpoints that were tried, in order.
type result struct {
	status int
	tried  string
	plan   *Plan
	err    *openai.Error
}

// serve does what the proxy does with a request.
func (f *fixture) serve(path, body string, behaviour engine) (r result) {
	r.plan, r.err = f.plan(path, body)
	for r.err == nil {
		var l Lease
		if r.err = r.plan.Reserve(f.t.Context(), RoleBoth, &l); r.err != nil {
			break
		}
		id := l.Member().Target.ID()
		l.Sending()
		l.Finish(behaviour(id, &l))
		r.status, r.tried = l.Outcome().Status, r.tried+id
		if l.Outcome() == whole || !r.plan.Retry(&l) {
			return r
		}
	}
	r.status = r.err.Status
	return r
}

// warm has every endpoint serve a chat.
func (f *fixture) warm() {
	for _, m := range f.members {
		route, _ := openai.Find([]byte(chatPath))
		m.Target.routes[route.Index].succeeded()
	}
}

// crowd sends new chats from several clients at once, each one after another.
func (f *fixture) crowd(model string, clients, each int, behaviour engine) (results []result) {
	done, crowd := make(chan result), f.crowds.Add(1)
	for client := range clients {
		go func() {
			for i := range each {
				done <- f.serve(chatPath, chat(model, fmt.Sprint(crowd, "/", client, "/", i)), behaviour)
			}
		}()
	}
	for range clients * each {
		results = append(results, <-done)
	}
	return results
}

// tally counts the requests that failed, and those whose first attempt went to an endpoint.
func tally(results []result, id string) (failed, first int) {
	for _, r := range results {
		if r.status != http.StatusOK {
			failed++
		}
		if strings.HasPrefix(r.tried, id) {
			first++
		}
	}
	return failed, first
}

func schedulerWithPoolLimit(requests int) scheduler.Options {
	return scheduler.Options{PoolLimits: map[string]int{DefaultPool: requests}}
}
