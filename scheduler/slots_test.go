package scheduler

import (
	"testing"
	"time"
)

func TestWaitForASlotIsWeighedAgainstTheCache(t *testing.T) {
	f := func(slots, cachedTokens int, wantToStay bool) {
		t.Helper()
		withFleet(t, 3, Options{}, func(f *fixture) {
			for _, e := range f.endpoints {
				e.SetSlots(slots)
			}
			history := words("history", cachedTokens)
			first := f.start(f.on(0, f.chat("", history)))
			first.FirstToken()
			time.Sleep(5 * time.Second)
			first.Release()

			f.start(f.on(0, f.fresh(10))).FirstToken()
			next := f.start(f.chat("", history, "answer", "next"))
			if stayed := next.Index == 0; stayed != wantToStay {
				t.Errorf("with %d slots and %d tokens cached, the follow-up went to %d", slots, cachedTokens, next.Index)
			}
		})
	}
	f(0, 2000, true)
	f(2, 2000, true)
	f(1, 2000, false)
	// Computing this again would take longer than the wait.
	f(1, 100_000, true)
}
