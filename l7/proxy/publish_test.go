package proxy

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// The first engine is full and a request waits for it, when the second becomes the place to go.
func TestAWaitingRequestFollowsTheFleet(t *testing.T) {
	drained := func(m Member) Member { m.Drained = true; return m }
	down := func(m Member) Member { m.Healthy = false; return m }
	otherModel := func(m Member) Member { m.Models = []Model{{ID: "other"}}; return m }
	lacksRoute := func(m Member) Member { m.Mounted = map[string]bool{"/v1/embeddings": true}; return m }
	prefillOnly := func(m Member) Member { m.Role = RolePrefill; return m }
	for name, steps := range map[string]func(a, b Member) (before, after []Member){
		"replaced":   func(a, b Member) (_, _ []Member) { return []Member{a}, []Member{b} },
		"added":      func(a, b Member) (_, _ []Member) { return []Member{a}, []Member{a, b} },
		"recovered":  func(a, b Member) (_, _ []Member) { return []Member{a, down(b)}, []Member{a, b} },
		"undrained":  func(a, b Member) (_, _ []Member) { return []Member{a, drained(b)}, []Member{a, b} },
		"drain swap": func(a, b Member) (_, _ []Member) { return []Member{a, drained(b)}, []Member{drained(a), b} },
		"new model":  func(a, b Member) (_, _ []Member) { return []Member{a, otherModel(b)}, []Member{a, b} },
		"new route":  func(a, b Member) (_, _ []Member) { return []Member{a, lacksRoute(b)}, []Member{a, b} },
		"new role":   func(a, b Member) (_, _ []Member) { return []Member{a, prefillOnly(b)}, []Member{a, b} },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 2, Settings{})
			full := r.members[0].Target
			before, after := steps(r.members[0], r.members[1])
			r.Publish(&Snapshot{Members: before})
			full.SetLimit(1)
			r.hold(full, 1)
			answered := make(chan int, 1)
			go func() {
				status, _, _ := r.chat(t.Context(), true)
				answered <- status
			}()
			eventually(t, "the request waits", func() bool { return r.opts.Scheduler.Queued() == 1 })
			r.Publish(&Snapshot{Members: after})
			if !slices.ContainsFunc(after, func(m Member) bool { return m.Target == full }) {
				full.Retire()
			}
			if status := <-answered; status != http.StatusOK || r.engines[1].Count() != 1 {
				t.Errorf("got %d, and the second engine had %d requests", status, r.engines[1].Count())
			}
		})
	}
}

func TestARequestOutlivesTheViewThatItBeganWith(t *testing.T) {
	for name, c := range map[string]struct {
		attempts int
		served   string
		status   int
		want     string
	}{
		"its model has moved":   {served: "demo", status: http.StatusOK, want: "choices"},
		"its model has gone":    {served: "other", status: http.StatusNotFound, want: "available: other"},
		"retries are forbidden": {attempts: 1, served: "demo", status: http.StatusServiceUnavailable, want: "no endpoint accepted"},
	} {
		t.Run(name, func(t *testing.T) {
			settings := Settings{Retries: Retries{Attempts: c.attempts}}
			r := newRig(t, 2, settings)
			old, next := r.members[0], r.members[1]
			next.Models = []Model{{ID: c.served}}
			r.beforeSend = func(target *Target) error {
				if target != old.Target {
					return nil
				}
				r.Publish(&Snapshot{Settings: settings, Members: []Member{next}})
				target.Retire()
				return errors.New("connection refused")
			}
			r.Publish(&Snapshot{Settings: settings, Members: []Member{old}})
			if status, body, err := r.chat(t.Context(), false); status != c.status || !strings.Contains(body, c.want) || err != nil {
				t.Errorf("got %d %s, %v", status, body, err)
			}
		})
	}
}
