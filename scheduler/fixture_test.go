package scheduler

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"github.com/zeebo/xxh3"

	"warmpath/scheduler/prefix"
)

// bubbleClock counts from the start of a synctest bubble.
type bubbleClock struct {
	systemClock
	start time.Time
}

func (c bubbleClock) Now() time.Duration { return time.Since(c.start) }

// A fixture is a scheduler with its endpoints, in fake time.
type fixture struct {
	*testing.T
	*Scheduler
	set       *metrics.Set
	endpoints []*Endpoint
	attempts  []*attempt
}

// withFleet runs a test, then releases its tickets and checks that nothing is left.
func withFleet(t *testing.T, size int, opts Options, test func(*fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		opts.Clock, opts.Metrics = bubbleClock{start: time.Now()}, metrics.NewSet()
		f := &fixture{T: t, Scheduler: New(opts), set: opts.Metrics}
		for range size {
			f.addEndpoint()
		}
		test(f)
		for _, e := range f.endpoints {
			e.Close()
		}
		synctest.Wait()
		for _, a := range f.attempts {
			a.Release()
		}
		for _, e := range f.endpoints {
			if stats := e.Stats(); stats.Inflight != 0 || stats.QueuedPrefillTokens != 0 || e.waiters.Load() != 0 || e.heldTokens.Load() != 0 {
				t.Errorf("%s is left with %+v and %d waiters", e.id, stats, e.waiters.Load())
			}
		}
		if len(f.PoolDemand()) != 0 {
			t.Errorf("pools are left with %v", f.PoolDemand())
		}
		if f.Queued() != 0 || f.room.overdue != 0 || len(f.room.wanted) != 0 {
			t.Errorf("the waiting room is not empty")
		}
	})
}

func (f *fixture) addEndpoint() *Endpoint {
	e := NewEndpoint(fmt.Sprint("engine-", len(f.endpoints)), EndpointOptions{Clock: f.clock})
	f.endpoints = append(f.endpoints, e)
	return e
}

// words is text of so many tokens, which differs from its first byte for every name.
func words(name any, tokens int) string {
	var key [32]byte
	hash := xxh3.HashString128(fmt.Sprint(name)).Bytes()
	copy(key[:], hash[:])
	data := make([]byte, tokens*bytesPerToken)
	_, _ = rand.NewChaCha8(key).Read(data)
	return string(data)
}

// chatChain hashes a system message, a first user message, and any more.
func chatChain(messages ...string) *prefix.Chain {
	b := new(prefix.Builder)
	for i, message := range messages {
		_, _ = b.WriteString(message)
		if b.EndMessage(); i == 1 {
			b.MarkAnchor()
		}
	}
	return b.Chain()
}

func (f *fixture) chat(messages ...string) *Request {
	return &Request{Chain: chatChain(messages...), Streamed: true, Candidates: f.endpoints}
}

// fresh is a request that shares nothing with any other.
func (f *fixture) fresh(tokens int) *Request { return f.chat("", words(len(f.attempts), tokens)) }

// on narrows a request to one endpoint.
func (f *fixture) on(i int, req *Request) *Request {
	narrowed := *req
	narrowed.Candidates = f.endpoints[i : i+1]
	return &narrowed
}

var errWaiting = errors.New("still waiting")

type attempt struct {
	Ticket
	mu  sync.Mutex
	err error
}

func (a *attempt) outcome() error {
	synctest.Wait()
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.err
}

func (f *fixture) submit(req *Request) *attempt {
	a := &attempt{err: errWaiting}
	f.attempts = append(f.attempts, a)
	f.Submit(req, &a.Ticket, func(err error) {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.err = err
	})
	return a
}

func (f *fixture) want(want error, attempts ...*attempt) {
	f.Helper()
	for i, a := range attempts {
		if got := a.outcome(); !errors.Is(got, want) {
			f.Fatalf("attempt %d: got %v, want %v", i, got, want)
		}
	}
}

// start places a request that must not wait.
func (f *fixture) start(req *Request) *attempt {
	f.Helper()
	a := f.submit(req)
	f.want(nil, a)
	return a
}

// serve places a request and ends it at once.
func (f *fixture) serve(req *Request) *attempt {
	f.Helper()
	a := f.start(req)
	a.Release()
	return a
}

func (f *fixture) wantEndpoint(a *attempt, want int) {
	f.Helper()
	if f.want(nil, a); a.Endpoint != f.endpoints[want] {
		f.Fatalf("placed on %s, want %s", a.Endpoint.id, f.endpoints[want].id)
	}
}

// teach shows endpoint i that its engine prefills one prompt at a time at the given rate.
func (f *fixture) teach(i, tokensPerSecond int) {
	var burst []*attempt
	for range 5 {
		burst = append(burst, f.start(f.on(i, f.fresh(tokensPerSecond))))
	}
	for _, a := range burst {
		time.Sleep(time.Second)
		a.FirstToken()
		a.Release()
	}
}

// spread counts where n requests go.
func (f *fixture) spread(n int, place func(i int) *attempt) []int {
	counts := make([]int, len(f.endpoints))
	for i := range n {
		counts[place(i).Index]++
	}
	return counts
}
