package router

import (
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"warmpath/guards/health"
	"warmpath/scheduler/rules"
)

// The first engine is full and a request waits for it, when the second becomes the place to go.
func TestAWaitingRequestFollowsTheFleet(t *testing.T) {
	for name, c := range map[string]struct {
		before Member
		first  func(*Member)
	}{
		"recovered":  {before: m.with(isDown)},
		"reached":    {before: unknown},
		"undrained":  {before: m.with(isDrained)},
		"drain swap": {before: m.with(isDrained), first: isDrained},
		"new model":  {before: serving("other")},
		"new route":  {before: m.with(onlyEmbeds)},
		"new role":   {before: m.with(asRole(RolePrefill))},
	} {
		run(t, name, Settings{}, []Member{m, c.before}, func(f *fixture) {
			f.target("a").SetLimit(1)
			defer f.hold(chat("m", 0)).Finish(whole)
			time.AfterFunc(time.Second, func() {
				u := Update{Changed: []Member{m.with(func(m *Member) { m.Target = f.target("b") })}}
				if c.first != nil {
					u.Changed = append(u.Changed, f.members[0].with(c.first))
				}
				f.Update(u)
			})
			if r := f.serve(chatPath, chat("m", 1), works); r.tried != "b" || r.plan.Queue != time.Second {
				f.t.Errorf("tried %q after %v: %v", r.tried, r.plan.Queue, r.err)
			}
		})
	}
}

func TestARequestOutlivesTheViewThatItBeganWith(t *testing.T) {
	for name, c := range map[string]struct {
		attempts int
		served   string
		tried    string
		status   int
	}{
		"its model has moved":   {served: "m", tried: "ab", status: http.StatusOK},
		"its model has gone":    {served: "other", tried: "a", status: http.StatusNotFound},
		"retries are forbidden": {attempts: 1, served: "m", tried: "a"},
	} {
		run(t, name, Settings{Retries: Retries{Attempts: c.attempts}}, []Member{m, serving("z")}, func(f *fixture) {
			r := f.serve(chatPath, chat("m", 1), only("a", func(string, *Lease) Outcome {
				next := serving(c.served).with(func(m *Member) { m.Target = f.target("b") })
				f.Update(Update{Changed: []Member{next}, Removed: []*Target{f.target("a")}})
				f.target("a").Retire()
				return Outcome{End: Unreachable, Cause: hungUp.Cause}
			}))
			if r.tried != c.tried || r.status != c.status {
				f.t.Errorf("got %d from %q", r.status, r.tried)
			}
		})
	}
}

func TestOneOfThirtyIsTheTrial(t *testing.T) {
	run(t, "", Settings{}, alike(2), func(f *fixture) {
		f.scheduler.Configure(schedulerWithPoolLimit(10))
		f.eject("a")
		var held []*Lease
		for i := range 10 {
			held = append(held, f.hold(chat("m", i)))
		}
		time.Sleep(3 * time.Second)
		time.AfterFunc(time.Second, func() {
			for _, l := range held {
				l.Finish(whole)
			}
		})
		results := f.crowd("m", 30, 1, only("a", func(string, *Lease) Outcome {
			time.Sleep(time.Second)
			return hungUp
		}))
		if failed, trials := tally(results, "a"); failed != 0 || trials != 1 {
			f.t.Errorf("%d failed, and %d were trials", failed, trials)
		}
	})
}

func TestAnAliasLeavesASideThatFails(t *testing.T) {
	settings := Settings{Aliases: map[string]rules.Alias{"both": {{Model: "big", Weight: 1}, {Model: "small"}}}}
	sides := []Member{serving("big"), serving("small")}
	for name, c := range map[string]struct {
		big  Outcome
		lost int
	}{"503": {answers(503), 0}, "hang-up": {hungUp, 0}, "500": {answers(500), 4}} {
		run(t, name, settings, sides, func(f *fixture) {
			f.warm()
			results := f.crowd("both", 1, 25, only("a", always(c.big)))
			if failed, asked := tally(results, "a"); failed != c.lost || asked > 7 || f.ejections() != 1 {
				f.t.Errorf("%d failed, and %d went to the broken side, which is %v", failed, asked, f.status("a"))
			}
			if last := results[24].plan; last.Model != "small" || !strings.Contains(string(last.Body), `"small"`) {
				f.t.Errorf("the engine was told %.30s", last.Body)
			}
			time.Sleep(time.Minute)
			if _, back := tally(f.crowd("both", 1, 5, works), "a"); back != 5 {
				f.t.Errorf("%d of 5 went to the mended side", back)
			}
		})
	}
	run(t, "while it waits", settings, sides, func(f *fixture) {
		f.target("a").SetLimit(1)
		defer f.hold(chat("both", 0)).Finish(whole)
		time.AfterFunc(time.Second, func() { f.eject("a") })
		if r := f.serve(chatPath, chat("both", 1), works); r.tried != "b" || r.plan.Queue != time.Second {
			f.t.Errorf("tried %q after %v", r.tried, r.plan.Queue)
		}
	})
	run(t, "both are ejected", settings, sides, func(f *fixture) {
		f.eject("a")
		f.eject("b")
		if r := f.serve(chatPath, chat("both", 1), works); r.tried != "a" || f.status("a") != health.Ready {
			f.t.Errorf("tried %q, which is now %v", r.tried, f.status("a"))
		}
	})
}

func TestRequestsThatRunNoModelNeverQueue(t *testing.T) {
	for path, waits := range map[string]bool{
		"/v1/messages/count_tokens": false, "/tokenize": false, "/detokenize": false, "GET /v1/responses/resp_1": false,
		"/v1/responses/resp_1/cancel": false, "/v1/embeddings": true, "/v1/custom": true,
	} {
		run(t, path, Settings{ExtraRoutes: []ExtraRoute{{"POST", "/v1/custom"}}}, alike(1), func(f *fixture) {
			f.target("a").SetLimit(1)
			f.scheduler.Configure(schedulerWithPoolLimit(1))
			defer f.hold(chat("m", 0)).Finish(whole)
			r := f.serve(path, `{"model":"m"}`, always(whole))
			if waits && (r.status != 429 || r.plan.Queue != 30*time.Second) || !waits && (r.status != 200 || r.plan.Queue != 0) {
				f.t.Errorf("got %d after %v", r.status, r.plan.Queue)
			}
		})
	}
}

func TestFetchingAStoredResponseTeachesNoUsage(t *testing.T) {
	run(t, "", Settings{}, alike(1), func(f *fixture) {
		// One lease serves both, as in a pooled exchange.
		l := f.hold(chat("m", 0))
		l.Finish(whole)
		p, _ := f.plan("GET /v1/responses/resp_1", "")
		if err := p.Reserve(f.t.Context(), RoleBoth, l); err != nil {
			f.t.Fatal(err)
		}
		l.Finish(Outcome{End: Answered, Status: 200, PromptTokens: 1000, CachedTokens: 900})
		if stats := f.target("a").Stats(); stats.ConfirmedPromptTokens != 0 {
			f.t.Errorf("got %+v", stats)
		}
	})
}

func TestClientsThatLeaveDuringASplitsPrefillAreSeen(t *testing.T) {
	run(t, "", Settings{}, []Member{m.with(asRole(RolePrefill)), m.with(asRole(RoleDecode))}, func(f *fixture) {
		f.crowd("m", 64, 1, func(_ string, l *Lease) Outcome {
			if !l.Splits() {
				f.t.Error("the lease is not a prefill's")
			}
			time.Sleep(2 * time.Second)
			return Outcome{End: ClientLeft}
		})
		long := f.hold(chat("m", strings.Repeat("long ", 10_000)))
		defer long.Finish(whole)
		synctest.Wait()
		if r := f.serve(chatPath, chat("m", "late"), works); r.err == nil || r.err.Code != "overloaded" {
			f.t.Errorf("behind a backlog that no client has borne, a request got %d", r.status)
		}
	})
}

func TestOnlyLeasesChangeTheCount(t *testing.T) {
	run(t, "", Settings{}, alike(1), func(f *fixture) {
		l, target := f.hold(chat("m", 0)), f.target("a")
		f.Update(Update{Changed: []Member{{Target: target, Drained: true}}})
		f.eject("a")
		target.Restarted()
		target.Health().Recovered()
		f.Update(Update{Removed: []*Target{target}})
		target.Retire()
		if got := target.Inflight(); got != 1 {
			f.t.Errorf("the count is %d after changes of health, want 1", got)
		}
		l.Finish(whole)
		l.Finish(hungUp)
	})
}
