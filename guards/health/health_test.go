package health

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/guards"
)

type step func(*State)

func times(n int, do step) step {
	return func(s *State) {
		for range n {
			do(s)
		}
	}
}

func pass(d time.Duration) step {
	const period = 50 * time.Millisecond
	return times(int(d/period), func(s *State) { s.Tick(period) })
}

func fault(s *State)   { s.Fault("it hung up", false) }
func refusal(s *State) { s.Error("it answered 400", false) }
func backOff(s *State) { s.BackOff("it answered 400", false) }
func confirm(s *State) { s.Eject() }
func readmit(s *State) { s.Readmit() }
func claim(s *State)   { s.ClaimTrial() }
func await(s *State)   { s.AddWaiting(1) }
func giveUp(s *State)  { s.AddWaiting(-1) }
func down(s *State)    { s.SetDown(true) }
func drain(s *State)   { s.SetDrained(true) }

func failTrial(s *State) {
	s.Fault("it hung up", s.ClaimTrial())
	s.EndTrial()
}

func refuseTrial(s *State) {
	s.BackOff("it answered 400", s.ClaimTrial())
	s.EndTrial()
}

var (
	eject    = times(5, fault)
	succeed  = (*State).Succeeded
	excuse   = (*State).Excuse
	progress = (*State).Progress
)

func TestStatus(t *testing.T) {
	const second, tick = time.Second, 50 * time.Millisecond
	f := func(name string, want Status, steps ...step) {
		t.Run(name, func(t *testing.T) {
			var s *State
			told := Ready
			s = New(new(guards.Gauge), func() { told = s.Status() })
			s.Configure(Options{Stall: 10 * second, MaxCooldown: 5 * second})
			for _, do := range steps {
				do(s)
			}
			if got := s.Status(); got != want || told != want {
				t.Errorf("the status is %v and the last change said %v, want %v", got, told, want)
			}
		})
	}
	f("new", Ready)
	f("four faults", Ready, times(4, fault))
	f("five faults", Ejected, eject)
	f("faults around a success", Ready, times(4, fault), succeed, times(4, fault))
	f("errors alone", Ready, times(50, refusal))
	f("errors don't add to faults", Ready, times(4, refusal), fault)
	f("an old request succeeds", Ejected, eject, succeed)
	f("old requests fail", TrialDue, eject, pass(2*second), fault)
	f("in the cooldown", Ejected, eject, pass(2*second-tick))
	f("after the cooldown", TrialDue, eject, pass(2*second))
	f("on trial", Ejected, eject, pass(2*second), claim)
	f("a trial without a result", TrialDue, eject, pass(2*second), claim, (*State).EndTrial)
	f("a failed trial doubles the cooldown", Ejected, eject, pass(2*second), failTrial, pass(4*second-tick))
	f("up to the most", TrialDue, eject, pass(2*second), failTrial, pass(4*second), failTrial, pass(5*second))
	f("readmitted", Ready, eject, readmit)
	f("a token and then a fault", Ejected, eject, readmit, fault, pass(4*second-tick))
	f("a whole answer and then a fault", Ready, eject, readmit, succeed, fault)

	f("backing off", BackingOff, backOff, pass(200*time.Millisecond))
	f("a backoff is short", TrialDue, backOff, pass(250*time.Millisecond))
	f("and doubles", BackingOff, backOff, pass(second), refuseTrial, pass(450*time.Millisecond))
	f("the endpoint's errors", Ejected, backOff, confirm, pass(2*second-tick))
	f("the request's errors", Ready, backOff, excuse)
	f("an excuse readmits no ejected endpoint", TrialDue, eject, pass(2*second), refuseTrial, excuse)
	f("a late confirmation", Ready, backOff, readmit, confirm)

	f("idle", Ready, pass(time.Minute))
	f("silent for less", Ready, await, pass(10*second))
	f("silent", Stalled, await, pass(time.Minute))
	f("silent across requests", Stalled, await, pass(6*second), giveUp, pass(time.Minute), await, pass(5*second))
	f("working for others", Ready, await, pass(6*second), progress, pass(6*second))
	f("stalled, then a token", Ready, await, pass(11*second), progress, pass(tick))
	f("stalled, and nobody waits", TrialDue, await, pass(11*second), giveUp, pass(2*second))

	f("down", Down, eject, pass(2*second), down)
	f("drained", Drained, down, drain)
	f("undrained", Ejected, eject, drain, func(s *State) { s.SetDrained(false) })
	f("recovered", Ready, eject, down, (*State).Recovered, func(s *State) { s.SetDown(false) }, fault)
}

func TestErrorsInARowRaiseSuspicion(t *testing.T) {
	s := New(new(guards.Gauge), func() {})
	s.Configure(Options{Failures: 2})
	if s.Error("400", false) || !s.Failing() || !s.Error("500", true) {
		t.Error("the second error, and no earlier one, should be suspect")
	}
	if s.Succeeded(); s.Failing() || s.Error("400", false) {
		t.Error("a success should end the run")
	}
	if got := s.Report(); got.Failures != 1 || got.Cause != "500" {
		t.Errorf("got %+v, want only the server's error", got)
	}
}

func TestSlowStart(t *testing.T) {
	f := func(name string, slowStart time.Duration, want float64, steps ...step) {
		s := New(new(guards.Gauge), func() {})
		s.Configure(Options{SlowStart: slowStart})
		for _, do := range steps {
			do(s)
		}
		if got := s.Weight(); got != want {
			t.Errorf("%s: the weight is %v, want %v", name, got, want)
		}
	}
	f("new", 0, 1)
	f("readmitted", 0, minWeight, eject, readmit)
	f("half way", 0, 0.5, (*State).Recovered, pass(5*time.Second))
	f("over", 0, 1, (*State).Recovered, pass(10*time.Second))
	f("after a backoff", 0, 1, backOff, readmit)
	f("turned off", -1, 1, (*State).Recovered)
}

func TestOneOfManyClaimsTheTrial(t *testing.T) {
	s := New(new(guards.Gauge), func() {})
	eject(s)
	s.Tick(time.Minute)
	var claims atomic.Int32
	var all sync.WaitGroup
	for range 30 {
		all.Go(func() {
			if s.ClaimTrial() {
				claims.Add(1)
			}
		})
	}
	if all.Wait(); claims.Load() != 1 {
		t.Errorf("%d trials", claims.Load())
	}
}

func TestQuietCountsTicksSinceProgress(t *testing.T) {
	s := New(new(guards.Gauge), func() {})
	if s.Tick(time.Second); s.Quiet() < time.Hour {
		t.Errorf("quiet for %v before any progress", s.Quiet())
	}
	s.Progress()
	for want := range 3 {
		if s.Tick(time.Second); s.Quiet() != time.Duration(want)*time.Second {
			t.Errorf("quiet for %v, want %d s", s.Quiet(), want)
		}
	}
}
