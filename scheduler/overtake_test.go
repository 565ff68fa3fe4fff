package scheduler

import "testing"

// Each test stops one placement part of the way, as preemption can, while another overtakes it.

func TestPrefixIsBookedOnceWhenALeaseIsAheadOfItsRecord(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		system := words("system", 8000)
		stopped, now := f.newPick(f.chat(system, "one")), f.clock.Now()
		stopped.choose(now, false)
		var ticket Ticket
		if _, ok := stopped.takeLease(&ticket, now); !ok {
			f.Fatal("the first request got no lease")
		}
		defer ticket.lease.Release()
		f.start(f.chat(system, "two"))
		wantOnePrefill(f, 8000)
	})
}

func TestPrefixIsBookedOnceWhenALeaseComesBetweenMatchAndLoad(t *testing.T) {
	withFleet(t, 1, Options{}, func(f *fixture) {
		system := words("system", 8000)
		stopped, now := f.newPick(f.chat(system, "one")), f.clock.Now()
		stopped.choose(now, false)
		f.start(f.chat(system, "two"))
		stopped.chosen.readLoad(now)
		var ticket Ticket
		if !stopped.reserve(&ticket, now) && stopped.place(&ticket, now, arriving, false) != placed {
			f.Fatal("the first request was not placed")
		}
		defer ticket.Release()
		wantOnePrefill(f, 8000)
	})
}

func wantOnePrefill(f *fixture, tokens int) {
	f.Helper()
	if stats := f.endpoints[0].Stats(); stats.Inflight != 2 || stats.QueuedPrefillTokens/100 != tokens/100 {
		f.Errorf("%d requests have %d tokens to prefill, want two with about %d", stats.Inflight, stats.QueuedPrefillTokens, tokens)
	}
}
