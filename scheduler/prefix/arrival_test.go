package prefix

import (
	"sync"
	"testing"
)

func TestAnnouncedPromptMatchesUntilItIsWithdrawn(t *testing.T) {
	x, system := small(), text(1, 8000)
	first, second := NewArrival(chat(system, "one"), nil), NewArrival(prompt(2), nil)
	x.Announce(first)
	x.Announce(second)
	x.Withdraw(second)
	shared := chat(system).Len()
	for want, c := range map[int]*Chain{shared: chat(system, "two"), shared + 1: chat(system, "one", "answer"), 0: prompt(2)} {
		if got := x.Match(c, 3); got != want {
			t.Errorf("matched %d blocks, want %d", got, want)
		}
	}
	if x.Withdraw(first); x.Match(chat(system), 0) != 0 {
		t.Error("a prompt that was never recorded still matches")
	}
}

// The race detector shows an arrival that is reused while it is read.
func TestArrivalIsNotReusedUnderAMatch(t *testing.T) {
	x, prompts := small(), []*Chain{prompt(1), prompt(2)}
	var both sync.WaitGroup
	both.Go(func() {
		var a *Arrival
		for i := range 20_000 {
			a = NewArrival(prompts[i%2], a)
			x.Announce(a)
			x.Withdraw(a)
		}
	})
	for range 20_000 {
		if got := x.Match(prompts[0], 0); got != 0 && got != prompts[0].Len() {
			t.Errorf("matched %d blocks of a prompt that is there whole or not at all", got)
			break
		}
	}
	both.Wait()
}
