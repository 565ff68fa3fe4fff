package proxy

import (
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/guards/breaker"
)

func TestWhichErrorsCountAgainstAnEngine(t *testing.T) {
	f := func(name string, status int, arrange func(r *rig), want breaker.State) {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 1, Settings{})
			arrange(r)
			r.Publish(&Snapshot{Settings: Settings{Breaker: breaker.Options{Cooldown: 1 << 50}}, Members: r.members})
			if got, _, err := r.chat(t.Context(), false); got != 200 {
				t.Fatalf("got %d, %v", got, err)
			}
			r.engines[0].Inject(engine.Fault{Status: status})
			target := r.members[0].Target
			for range 10 {
				target.NoteProgress()
				if got, _, err := r.chat(t.Context(), false); got != status {
					t.Fatalf("got %d, %v; want the engine's %d", got, err, status)
				}
			}
			if got := target.Health().Breaker; got != want {
				t.Errorf("the breaker is %v, want %v", got, want)
			}
		})
	}
	alone := func(*rig) {}
	f("a client's error", 400, alone, breaker.Closed)
	f("a rate limit", 429, alone, breaker.Closed)
	f("a server's error", 500, alone, breaker.Open)
	f("unavailable and idle", 503, alone, breaker.Open)
	f("unavailable because it is full", 503, func(r *rig) { r.hold(r.members[0].Target, 5) }, breaker.Closed)
	f("llama.cpp's answer to a bad request", 500, func(r *rig) { r.members[0].Models = []Model{{ID: "demo", OwnedBy: "llamacpp"}} }, breaker.Closed)
}
