package router

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"warmpath/scheduler"
	"warmpath/scheduler/rules"
)

func (f *fixture) change(id string, change func(*Member)) {
	m := &f.members[id[0]-'a']
	change(m)
	f.Update(Update{Changed: []Member{*m}})
}

func (f *fixture) wantSeries(lines ...string) {
	f.t.Helper()
	var page strings.Builder
	f.WriteMetrics(&page)
	for _, line := range lines {
		if !strings.Contains(page.String(), "warmpath_model_"+line+"\n") {
			f.t.Errorf("no %s in\n%s", line, &page)
		}
	}
}

func TestFallbackIsOrdered(t *testing.T) {
	settings := Settings{
		Models:  map[string]ModelPolicy{"big": {Fallback: []string{"medium", "small"}}, "gone": {Fallback: []string{"absent", "small"}}, "lost": {Fallback: []string{"absent"}}},
		Aliases: map[string]rules.Alias{"best": {{Model: "big", Weight: 1}}},
	}
	down := func(ids ...string) func(*fixture) {
		return func(f *fixture) {
			for _, id := range ids {
				f.change(id, func(m *Member) { m.Healthy = false })
			}
		}
	}
	for name, c := range map[string]struct {
		prepare                      func(*fixture)
		model                        string
		engine                       engine
		status                       int
		tried, fallback, fallbackFor string
	}{
		"it is up":             {down(), "big", works, 200, "a", "", ""},
		"it is down":           {down("a"), "big", works, 200, "b", "medium", "big"},
		"and so is the first":  {down("a", "b"), "big", works, 200, "c", "small", "big"},
		"and all are":          {down("a", "b", "c"), "big", works, 503, "", "", ""},
		"it is ejected":        {func(f *fixture) { f.eject("a") }, "big", works, 200, "b", "medium", "big"},
		"it fails the request": {down(), "big", only("a", always(hungUp)), 200, "ab", "medium", "big"},
		"through an alias":     {down("a"), "best", works, 200, "b", "medium", "big"},
		"no engine lists it":   {down(), "gone", works, 200, "c", "small", "gone"},
		"nor its fallback":     {down(), "lost", works, 503, "", "", ""},
		"a fallback has none":  {down("b"), "medium", works, 503, "", "", ""},
	} {
		run(t, name, settings, []Member{serving("big"), serving("medium"), serving("small")}, func(f *fixture) {
			c.prepare(f)
			r := f.serve(chatPath, chat(c.model, 1), c.engine)
			if r.status != c.status || r.tried != c.tried || r.plan.Fallback != c.fallback || r.plan.FallbackFor != c.fallbackFor {
				f.t.Fatalf("got %d from %q, %+v", r.status, r.tried, r.plan.Placement)
			}
			if c.fallback != "" {
				f.wantSeries(`fallbacks_total{model="` + c.fallbackFor + `"} 1`)
				if !strings.Contains(string(r.plan.Body), `"`+c.fallback+`"`) {
					f.t.Errorf("the engine was sent %s", r.plan.Body)
				}
			}
		})
	}
}

func TestRequestsWaitForAnEngine(t *testing.T) {
	const limit = 5 * time.Minute
	settings := Settings{Models: map[string]ModelPolicy{"m": {WaitForEngine: limit}}, Aliases: map[string]rules.Alias{"alias": {{Model: "m", Weight: 1}}}}
	for name, before := range map[string]Member{
		"never reached": {}, "serving another model": serving("other"),
		"down":    serving("m").with(func(m *Member) { m.Healthy = false }),
		"drained": serving("m").with(func(m *Member) { m.Drained = true }),
	} {
		run(t, name, settings, []Member{before}, func(f *fixture) {
			if r := f.serve(chatPath, chat("m", 1), works); r.status != http.StatusServiceUnavailable || r.plan.EngineWait != limit {
				f.t.Errorf("with no engine: %d after %v", r.status, r.plan.EngineWait)
			}
			if r := f.serve(chatPath, chat("unknown", 1), works); r.status == http.StatusOK || r.plan.EngineWait != 0 {
				f.t.Errorf("another model: %d after %v", r.status, r.plan.EngineWait)
			}
			results := make(chan result)
			for _, model := range []string{"m", "alias"} {
				go func() { results <- f.serve(chatPath, chat(model, 2), works) }()
			}
			const bootTime = 100*time.Second + time.Millisecond // longer than the queue's timeout
			time.Sleep(bootTime)
			f.wantSeries(`waiting_for_engine{model="m"} 2`, `endpoints{model="m"} 0`, `saturation{model="m"} 2`)
			if err := f.Ready(); err != nil {
				f.t.Errorf("not ready: %v", err)
			}
			f.change("a", func(m *Member) { m.Healthy, m.Drained, m.Models = true, false, []Model{{ID: "m"}} })
			for range 2 {
				if r := <-results; r.status != http.StatusOK || r.plan.EngineWait != bootTime || r.plan.Decode != 0 {
					f.t.Errorf("once it came: %d, %+v", r.status, r.plan.Decision)
				}
			}
			f.wantSeries(`waiting_for_engine{model="m"} 0`, `endpoints{model="m"} 1`)
		})
	}

	run(t, "the client leaves, or too many wait", settings, []Member{serving("m").with(func(m *Member) { m.Drained = true })}, func(f *fixture) {
		ctx, leave := context.WithCancel(f.t.Context())
		for range maxWaitingForEngine {
			p, _ := f.plan(chatPath, chat("m", 1))
			go func() { _ = p.Reserve(ctx, RoleBoth, new(Lease)) }()
		}
		time.Sleep(time.Millisecond)
		if r := f.serve(chatPath, chat("m", 1), works); r.status != http.StatusServiceUnavailable || r.plan.EngineWait != 0 {
			f.t.Errorf("one too many: %d after %v", r.status, r.plan.EngineWait)
		}
		leave()
		time.Sleep(time.Millisecond)
		f.wantSeries(`waiting_for_engine{model="m"} 0`)
	})
}

func TestEachModelHasItsSeries(t *testing.T) {
	const odd = "a\"}\n"
	run(t, "", Settings{}, []Member{serving("m"), serving("m"), serving(odd)}, func(f *fixture) {
		f.serve(chatPath, chat("m", 1), func(id string, l *Lease) Outcome {
			o := works(id, l)
			o.OutputTokens = 11
			return o
		})
		f.wantSeries(`ttft_seconds_sum{model="m"} 0.02`, `inter_token_seconds_sum{model="m"} 0.02`, `endpoints{model="m"} 2`,
			`saturation{model="m"} 0`, `ttft_seconds_count{model="a\"}\n"} 0`)

		f.target("a").Observe(scheduler.ScrapedLoad{KVUsage: 0.5})
		f.wantSeries(`saturation{model="m"} 0.25`)
		f.target("a").SetLimit(1)
		f.target("b").SetLimit(1)
		held := []*Lease{f.hold(chat("m", 2)), f.hold(chat("m", 3))}
		served := make(chan result)
		go func() { served <- f.serve(chatPath, chat("m", 4), works) }()
		time.Sleep(time.Millisecond)
		f.wantSeries(`saturation{model="m"} 1.5`, `queue_requests{model="m"} 1`)
		for _, l := range held {
			l.Finish(whole)
		}
		<-served

		f.Update(Update{Removed: []*Target{f.target("c")}})
		f.WriteMetrics(new(strings.Builder))
		if _, kept := f.loads.byName.Load(odd); kept {
			f.t.Error("a model that has left is still measured")
		}
	})
}

func TestPlacementsHaveTheirReasons(t *testing.T) {
	run(t, "", Settings{}, alike(2), func(f *fixture) {
		want := func(reason PlacementReason, bestEndpoint string) *Plan {
			p := f.serve(chatPath, chat("m", 1), works).plan
			if p.Reason != reason || p.BestEndpoint != bestEndpoint || p.BestTokens < p.PredictedTokens || reason.Sentence() == "" {
				f.t.Errorf("want %s, got %+v", reason, p.Placement)
			}
			return p
		}
		warm := want(ReasonUncached, "").Endpoint
		want(ReasonCache, "")
		f.target(warm).Observe(scheduler.ScrapedLoad{Waiting: 50})
		want(ReasonLoad, warm)
		f.change(warm, func(m *Member) { m.Drained = true })
		want(ReasonOnly, "")
		f.change(warm, func(m *Member) { m.Drained = false })
		f.Update(Update{Settings: &Settings{IgnoresCaches: true}})
		want(ReasonPolicy, "")
	})
}
