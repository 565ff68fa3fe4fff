package proxy

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
)

// ending is one way for the last attempt to end, and what the client then sees.
type ending struct {
	name string
	// arrange is given the engine and the target of the last attempt.
	arrange func(r *rig, e *engine.Server, target *Target, leave func())
	status  int
	broken  bool
	endedBy EndedBy
}

func inject(f engine.Fault) func(*rig, *engine.Server, *Target, func()) {
	return func(_ *rig, e *engine.Server, _ *Target, _ func()) { e.Inject(f) }
}

func leaveDuring(f engine.Fault) func(*rig, *engine.Server, *Target, func()) {
	return func(r *rig, e *engine.Server, _ *Target, leave func()) {
		e.Inject(f)
		go func() {
			defer leave()
			for r.t.Context().Err() == nil && (e.Inflight() == 0 || f.Stall && e.Last().Status == 0) {
				time.Sleep(time.Millisecond)
			}
		}()
	}
}

func failBeforeSend(how func() error) func(*rig, *engine.Server, *Target, func()) {
	return func(r *rig, _ *engine.Server, target *Target, _ func()) {
		r.beforeSend = func(t *Target) error {
			if t != target {
				return nil
			}
			return how()
		}
	}
}

var endings = []ending{
	{"success", func(*rig, *engine.Server, *Target, func()) {}, 200, false, EndedComplete},
	{"retryable status", inject(engine.Fault{Status: 503}), 503, false, EndedComplete},
	{"other error status", inject(engine.Fault{Status: 400}), 400, false, EndedComplete},
	{"connect failure", func(_ *rig, e *engine.Server, _ *Target, _ func()) { e.Close() }, 503, false, EndedEngine},
	{"reset before the head", inject(engine.Fault{Reset: true}), 502, false, EndedEngine},
	{"cut mid-body", inject(engine.Fault{AfterTokens: 3, Cut: true}), 200, true, EndedEngine},
	{"client gone before the head", leaveDuring(engine.Fault{Hang: true}), 0, true, EndedClient},
	{"client gone mid-body", leaveDuring(engine.Fault{AfterTokens: 3, Stall: true}), 0, true, EndedClient},
	{"error before send", failBeforeSend(func() error { return errors.New("no") }), 503, false, EndedEngine},
	{"panic before send", failBeforeSend(func() error { panic("no") }), 500, false, EndedBalancer},
}

// Every endpoint starts with leases held, so that a second release would show as well as a leak.
func TestLeaseIsReleasedExactlyOnce(t *testing.T) {
	const load = 5
	for _, streamed := range []bool{false, true} {
		for attempts := 1; attempts <= 2; attempts++ {
			for _, end := range endings {
				t.Run(fmt.Sprintf("streamed=%v/attempts=%d/%s", streamed, attempts, end.name), func(t *testing.T) {
					r := newRig(t, attempts, Settings{})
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
					// Publishing orders the hook's write before the requests that read it.
					r.Publish(&Snapshot{Members: r.members})

					status, body, err := r.chat(ctx, streamed)
					if end.status != 0 && status != end.status || (err != nil) != end.broken {
						t.Errorf("got status %d, error %v, body %.200s", status, err, body)
					}
					eventually(t, "the request has ended", func() bool { return len(r.Recent()) == 1 })
					if got := r.Recent()[0]; got.Attempts != attempts || got.EndedBy != end.endedBy {
						t.Errorf("ended by %s after %d attempts", got.EndedBy, got.Attempts)
					}
					for i, m := range r.members {
						if stats := m.Target.Stats(); stats.Inflight != load+i || stats.QueuedPrefillTokens != 0 {
							t.Errorf("endpoint %d counts %d requests and %d queued tokens, want %d and 0",
								i, stats.Inflight, stats.QueuedPrefillTokens, load+i)
						}
						eventually(t, "the engine is idle", func() bool { return r.engines[i].Inflight() == 0 })
					}
				})
			}
		}
	}
}

func TestOnlyLeasesChangeTheCount(t *testing.T) {
	r := newRig(t, 1, Settings{})
	target := r.members[0].Target
	r.hold(target, 5)
	r.Publish(&Snapshot{Members: []Member{{Target: target}}})
	target.freeze()
	target.Restarted()
	target.Close()
	target.Open()
	target.Recovered()
	r.Publish(&Snapshot{})
	target.Retire()
	if got := target.Inflight(); got != 5 {
		t.Errorf("the count is %d after health changes, want 5", got)
	}
}
