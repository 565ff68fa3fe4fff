package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/guards/polltest"
	"warmpath/l7/record"
	"warmpath/l7/router"
)

// ending is one way for the last attempt to end, and what the client then sees.
type ending struct {
	name string
	// arrange is given the engine and the target of the last attempt.
	arrange func(r *rig, e *engine.Server, target *router.Target, leave func())
	status  int
	broken  bool
	endedBy record.EndedBy
}

func inject(f engine.Fault) func(*rig, *engine.Server, *router.Target, func()) {
	return func(_ *rig, e *engine.Server, _ *router.Target, _ func()) { e.Inject(f) }
}

func leaveDuring(f engine.Fault) func(*rig, *engine.Server, *router.Target, func()) {
	return func(r *rig, e *engine.Server, _ *router.Target, leave func()) {
		e.Inject(f)
		go func() {
			defer leave()
			for r.t.Context().Err() == nil && (e.Inflight() == 0 || f.Stall && e.Last().Status == 0) {
				time.Sleep(time.Millisecond)
			}
		}()
	}
}

func failBeforeSend(how func() error) func(*rig, *engine.Server, *router.Target, func()) {
	return func(r *rig, _ *engine.Server, target *router.Target, _ func()) {
		r.caller.beforeSend = func(t *router.Target) error {
			if t != target {
				return nil
			}
			return how()
		}
	}
}

var endings = []ending{
	{"success", func(*rig, *engine.Server, *router.Target, func()) {}, 200, false, record.EndedComplete},
	{"retryable status", inject(engine.Fault{Status: 503}), 503, false, record.EndedComplete},
	{"other error status", inject(engine.Fault{Status: 400}), 400, false, record.EndedComplete},
	{"connect failure", func(_ *rig, e *engine.Server, _ *router.Target, _ func()) { e.Close() }, 503, false, record.EndedEngine},
	{"reset before the head", inject(engine.Fault{Reset: true}), 502, false, record.EndedEngine},
	{"cut mid-body", inject(engine.Fault{AfterTokens: 3, Cut: true}), 200, true, record.EndedEngine},
	{"client gone before the head", leaveDuring(engine.Fault{Hang: true}), 0, true, record.EndedClient},
	{"client gone mid-body", leaveDuring(engine.Fault{AfterTokens: 3, Stall: true}), 0, true, record.EndedClient},
	{"error before send", failBeforeSend(func() error { return errors.New("no") }), 503, false, record.EndedEngine},
	{"panic before send", failBeforeSend(func() error { panic("no") }), 500, false, record.EndedBalancer},
}

// Every endpoint starts with leases held, so that a second release would show as well as a leak.
func TestLeaseIsReleasedExactlyOnce(t *testing.T) {
	const load = 5
	for _, streamed := range []bool{false, true} {
		for attempts := 1; attempts <= 2; attempts++ {
			for _, end := range endings {
				t.Run(fmt.Sprintf("streamed=%v/attempts=%d/%s", streamed, attempts, end.name), func(t *testing.T) {
					r := newRig(t, attempts)
					// The first engine has the least load, so it is tried first.
					for i, m := range r.members {
						r.hold(m.Target, load+i)
					}
					if attempts == 2 {
						r.engines[0].Inject(engine.Fault{Status: 503})
					}
					ctx, leave := context.WithCancel(t.Context())
					defer leave()
					end.arrange(r, r.engines[attempts-1], r.members[attempts-1].Target, leave)
					// An update orders the hook's write before the requests that read it.
					r.Update(router.Update{})

					status, body, err := r.chat(ctx, streamed)
					end := end
					if attempts == 2 && end.endedBy == record.EndedEngine && !end.broken {
						// The second engine gave no answer, so the client gets the first one's.
						end.status, end.endedBy = http.StatusServiceUnavailable, record.EndedComplete
					}
					if end.status != 0 && status != end.status || (err != nil) != end.broken {
						t.Errorf("got status %d, error %v, body %.200s", status, err, body)
					}
					polltest.Eventually(t, "the request has ended", func() bool { return len(r.recorder.Recent()) == 1 })
					if got := r.recorder.Recent()[0]; got.Attempts != attempts || got.EndedBy != end.endedBy {
						t.Errorf("ended by %s after %d attempts", got.EndedBy, got.Attempts)
					}
					for i, m := range r.members {
						if stats := m.Target.Stats(); stats.Inflight != load+i || stats.QueuedPrefillTokens != 0 {
							t.Errorf("endpoint %d counts %d requests and %d queued tokens, want %d and 0",
								i, stats.Inflight, stats.QueuedPrefillTokens, load+i)
						}
						polltest.Eventually(t, "the engine is idle", func() bool { return r.engines[i].Inflight() == 0 })
					}
				})
			}
		}
	}
}
