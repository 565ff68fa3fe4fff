package router

import (
	"fmt"
	"testing"
	"time"

	"warmpath/guards/health"
	"warmpath/l7/dialect"
	"warmpath/scheduler"
)

func midStream(status int) Outcome { return Outcome{End: Answered, Status: status, Committed: true} }

func TestWhatIsRetried(t *testing.T) {
	for name, c := range map[string]struct {
		outcome  Outcome
		retries  Retries
		attempts int
	}{
		"429":                   {outcome: answers(429), attempts: 3},
		"503":                   {outcome: answers(503), attempts: 3},
		"500":                   {outcome: answers(500), attempts: 1},
		"500 if so configured":  {outcome: answers(500), retries: Retries{Statuses: []int{500}}, attempts: 3},
		"400":                   {outcome: answers(400), attempts: 1},
		"a hang-up":             {outcome: hungUp, attempts: 3},
		"a timeout":             {outcome: Outcome{End: TimedOut, Cause: hungUp.Cause}, attempts: 3},
		"a refused connection":  {outcome: Outcome{End: Unreachable, Cause: hungUp.Cause}, attempts: 5},
		"retries are off":       {outcome: Outcome{End: Unreachable, Cause: hungUp.Cause}, retries: Retries{Attempts: 1}, attempts: 1},
		"the budget is spent":   {outcome: answers(503), retries: Retries{Burst: 1}, attempts: 2},
		"a 503 after an event":  {outcome: midStream(503), attempts: 1},
		"a cut":                 {outcome: Outcome{End: Broken, Cause: hungUp.Cause, Committed: true}, attempts: 1},
		"a client that is gone": {outcome: Outcome{End: ClientLeft}, attempts: 1},
	} {
		run(t, name, Settings{Retries: c.retries}, alike(5), func(f *fixture) {
			f.warm()
			if r := f.serve(chatPath, chat("m", 1), always(c.outcome)); len(r.tried) != c.attempts || r.plan.Attempts != c.attempts {
				f.t.Errorf("tried %q, want %d attempts", r.tried, c.attempts)
			}
		})
	}
}

// One of four engines fails every request at once, while 16 clients send 800.
func TestFailingFastEarnsNoTraffic(t *testing.T) {
	for name, c := range map[string]struct {
		outcome  Outcome
		ejected  bool
		mostLost int
	}{
		"503":                       {answers(503), true, 0},
		"a hang-up":                 {hungUp, true, 0},
		"429":                       {answers(429), false, 0},
		"500":                       {answers(500), true, 4},
		"400":                       {answers(400), false, 4},
		"401":                       {answers(401), false, 4},
		"404":                       {answers(404), false, 4},
		"307":                       {answers(307), false, 4},
		"a token and then 500":      {midStream(500), true, 10},
		"a token and then 400":      {midStream(400), false, 12},
		"500, and the SDK hangs up": {Outcome{End: ClientLeft, Status: 500, Committed: true}, true, 10},
	} {
		for _, policy := range []scheduler.Policy{scheduler.PolicyPrefix, scheduler.PolicyLeastLoad, scheduler.PolicyRoundRobin} {
			run(t, fmt.Sprint(name, "/", policy), Settings{Retries: Retries{Burst: 50}}, alike(4), func(f *fixture) {
				f.scheduler.Configure(scheduler.Options{Policy: policy})
				f.warm()
				failed, first := tally(f.crowd("m", 16, 50, only("a", always(c.outcome))), "a")
				if failed > c.mostLost || first > 16 || (f.ejections() > 0) != c.ejected || f.status("a") == health.Ready {
					f.t.Errorf("%d failed, and %d went first to the engine, which is %v after %d ejections", failed, first, f.status("a"), f.ejections())
				}
				time.Sleep(time.Minute)
				if failed, first = tally(f.crowd("m", 16, 80, works), "a"); failed > 0 || first < 160 {
					f.t.Errorf("once mended it got %d of 1,280, and %d failed", first, failed)
				}
			})
		}
	}
}

func TestTheQueueIsNotFedToABrokenEngine(t *testing.T) {
	for _, status := range []int{400, 429, 500, 503} {
		for _, warm := range []bool{true, false} {
			run(t, fmt.Sprint(status, "/warm=", warm), Settings{}, alike(2), func(f *fixture) {
				f.target("a").SetLimit(1)
				f.target("b").SetLimit(1)
				if warm {
					f.warm()
				}
				results := f.crowd("m", 52, 1, only("a", func(string, *Lease) Outcome {
					time.Sleep(time.Millisecond)
					return answers(status)
				}))
				if failed, _ := tally(results, "a"); failed > 4 {
					f.t.Errorf("%d of 52 failed", failed)
				}
			})
		}
	}
}

// Every engine fails one client's requests in the same way, and serves everyone else's.
func TestBadRequestsEjectNobodyAndCloseNoRoute(t *testing.T) {
	prompts := map[string]func(i int) string{
		"different": func(i int) string { return chat("m", fmt.Sprint("bad ", i)) },
		"the same":  func(int) string { return chat("m", "bad") },
		"cached":    func(int) string { return chat("m", "good") },
	}
	for _, outcome := range []Outcome{answers(400), answers(404), answers(500), answers(501), midStream(400), midStream(500)} {
		for _, engines := range []int{1, 2, 8} {
			for kind, prompt := range prompts {
				for _, others := range []int{0, 4} {
					name := fmt.Sprintf("%d/committed=%v/%d engines/%s/%d others", outcome.Status, outcome.Committed, engines, kind, others)
					run(t, name, Settings{}, alike(engines), func(f *fixture) {
						if kind == "cached" {
							f.serve(chatPath, prompt(0), works)
						}
						good := make(chan []result)
						go func() { good <- f.crowd("m", others, 20, works) }()
						for i := range 60 {
							r := f.serve(chatPath, prompt(i), always(outcome))
							if r.status != outcome.Status || r.err != nil {
								f.t.Fatalf("bad request %d got %d: %v", i, r.status, r.err)
							}
							time.Sleep(10 * time.Millisecond)
						}
						if failed, _ := tally(<-good, ""); failed > 0 || f.ejections() > 0 {
							f.t.Errorf("%d good requests failed, and there were %d ejections", failed, f.ejections())
						}
						time.Sleep(time.Second)
						results := f.crowd("m", 4*engines, 3, works)
						for _, member := range f.members {
							if failed, served := tally(results, member.Target.ID()); failed > 0 || served == 0 {
								f.t.Errorf("afterwards %d failed, and %s served %d", failed, member.Target.ID(), served)
							}
						}
					})
				}
			}
		}
	}
}

func TestAFailedAttemptLeavesNoCredit(t *testing.T) {
	for name, c := range map[string]struct {
		outcome Outcome
		cached  bool
	}{
		"served": {whole, true}, "abandoned": {Outcome{End: ClientLeft}, true},
		"refused": {answers(503), false}, "failed part way": {midStream(500), false}, "hung up": {hungUp, false},
	} {
		run(t, name, Settings{}, alike(1), func(f *fixture) {
			f.serve(chatPath, chat("m", 1), always(c.outcome))
			if got := f.serve(chatPath, chat("m", 1), works).plan.PredictedTokens; (got > 0) != c.cached {
				f.t.Errorf("%d tokens are believed cached", got)
			}
		})
	}
}

func TestWhichErrorsCountAgainstALoneEngine(t *testing.T) {
	llamaCpp := Member{Healthy: true, Make: dialect.LlamaCpp, Models: []Model{{ID: "m"}}}
	for name, c := range map[string]struct {
		member   Member
		outcome  Outcome
		busy     bool
		failures uint64
		want     health.Status
	}{
		"a client's error":                    {m, answers(400), false, 0, health.Ready},
		"a rate limit":                        {m, answers(429), false, 0, health.Ready},
		"a 500, with nobody to compare":       {m, answers(500), false, 10, health.Ready},
		"llama.cpp's answer to a bad request": {llamaCpp, answers(500), false, 0, health.Ready},
		"unavailable and idle":                {m, answers(503), false, 10, health.Ejected},
		"unavailable because it is full":      {m, answers(503), true, 0, health.Ready},
		"a hang-up":                           {m, hungUp, true, 10, health.Ejected},
		"our own lack of descriptors":         {m, Outcome{End: Unreachable, Local: true}, false, 0, health.Ready},
		"the other half of a split":           {m, Outcome{End: Cancelled}, false, 0, health.Ready},
	} {
		run(t, name, Settings{}, []Member{c.member}, func(f *fixture) {
			f.warm()
			if c.busy {
				l := f.hold(chat("m", "other"))
				defer l.Finish(whole)
				l.Progress()
			}
			for i := range 10 {
				if r := f.serve(chatPath, chat("m", i), always(c.outcome)); r.tried != "a" {
					f.t.Fatalf("request %d did not reach the engine: %v", i, r.err)
				}
			}
			if got := f.target("a").Health().Report(); got.Status != c.want || got.Failures != c.failures {
				f.t.Errorf("got %+v", got)
			}
		})
	}
}

func TestARouteThatOneEngineLacksGoesToTheOthers(t *testing.T) {
	run(t, "", Settings{}, alike(2), func(f *fixture) {
		asked := 0
		for i := range 40 {
			r := f.serve("/v1/embeddings", fmt.Sprintf(`{"model":"m","input":"%d"}`, i), only("a", always(answers(404))))
			_, first := tally([]result{r}, "a")
			asked += first
		}
		if _, chats := tally(f.crowd("m", 4, 5, works), "a"); asked > 5 || chats == 0 || f.count("warmpath_backoffs_total") > 0 {
			f.t.Errorf("it was asked %d times for the route, and then got %d chats", asked, chats)
		}
	})
}
