package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"warmpath/benchmarks/demo"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/engine/model"
	"warmpath/benchmarks/engine/publish"
	"warmpath/daemon/daemontest"
	"warmpath/scheduler"
)

// eventFleet is a daemon that follows its engines' KV events, with the tokenizer that they use.
type eventFleet struct {
	*daemontest.Daemon
	t       *testing.T
	engines []*engine.Server
}

func startEventFleet(t *testing.T, n int, opts engine.Options, replay string, settings ...string) eventFleet {
	dir := t.TempDir()
	encoder := openDemoEncoder(t, dir)
	// A second rank needs the next port, which on 127.0.0.1 the outgoing connections of other tests are apt to hold.
	own := ownAddress()
	opts.Tokenize, opts.Events = demo.Tokenize(encoder), &publish.Options{Bind: "tcp://" + own, Replay: strings.Replace(replay, "127.0.0.1:0", own, 1)}
	opts.TokenizeAPI = demo.TokenizeAPI(encoder)
	f, yaml := eventFleet{t: t}, strings.Join(settings, "")+"tokenizer: {budget: 20s}\nendpoints:\n"
	f.engines, _ = startFleet(t, n, opts)
	for _, s := range f.engines {
		events := "connect: " + s.Publisher(0).Bind
		if replay != "" {
			events += ", replay: " + s.Publisher(0).Replay
		}
		yaml += fmt.Sprintf("  - {url: %q, kv_events: {%s}}\n", s.URL, events)
	}
	f.Daemon = daemontest.Start(t, options{YAML: yaml, Tokenizers: map[string]string{"demo": dir}})
	eventually(t, "exact tokens", func() bool { return strings.Contains(f.explain(hello.JSON()).Body, `"exact":true`) })
	for _, s := range f.engines {
		for rank := range max(opts.Ranks, 1) {
			eventually(t, "the subscription", func() bool { return s.Publisher(rank).Subscribers() > 0 })
		}
	}
	return f
}

func (f eventFleet) explain(body string) daemontest.Answer {
	answer := f.Do(http.MethodPost, f.AdminURL+"/api/explain", body)
	answer.Body = strings.ReplaceAll(answer.Body, `": `, `":`)
	return answer
}

// credit returns the best match that any endpoint is credited with.
func (f eventFleet) credit(body string) scheduler.Candidate {
	var explanation struct{ Candidates []scheduler.Candidate }
	if !f.explain(body).Decode(&explanation) || len(explanation.Candidates) == 0 {
		return scheduler.Candidate{MatchedTokens: -1}
	}
	return slices.MaxFunc(explanation.Candidates, func(a, b scheduler.Candidate) int { return a.MatchedTokens - b.MatchedTokens })
}

func (f eventFleet) awaitExactCredit(body string) {
	f.t.Helper()
	eventually(f.t, "credit from events", func() bool {
		best := f.credit(body)
		return best.MatchedBy == "tokens" && best.MatchedTokens > 500
	})
}

func (f eventFleet) awaitNoCredit(body string) {
	f.t.Helper()
	eventually(f.t, "the credit to go", func() bool { return f.credit(body).MatchedTokens == 0 })
}

// behind sends a request straight to an engine, so that only its events can tell the daemon.
func (f eventFleet) behind(s *engine.Server, body string, header ...string) {
	f.t.Helper()
	want(f.t, f.Do(http.MethodPost, s.URL+daemontest.ChatPath, body, append(header, "Connection", "close")...), http.StatusOK)
}

func TestEventsLeadToCachesThatTheDaemonNeverFilled(t *testing.T) {
	t.Parallel()
	f := startEventFleet(t, 2, engine.Options{Ranks: 2, Adapters: []string{"lora"}}, "tcp://127.0.0.1:0")
	for i := range 8 {
		s, rank, request := f.engines[i%2], i/2%2, unique(i)
		f.behind(s, request.JSON(), "X-data-parallel-rank", strconv.Itoa(rank))
		request.Turns = append(request.Turns, "It is.", "Is it?")
		f.awaitExactCredit(request.JSON())
		for _, field := range []string{`"cache_salt":"other"`, `"model":"lora"`} {
			if best := f.credit(strings.TrimSuffix(request.JSON(), "}") + "," + field + "}"); best.MatchedTokens != 0 {
				t.Errorf("with %s, the prompt is credited %+v", field, best)
			}
		}
		count := s.Count()
		want(t, f.Chat(request), http.StatusOK)
		if got := s.Last(); s.Count() == count || got.Rank != rank || got.CachedTokens < 500 {
			t.Errorf("conversation %d missed rank %d of %s", i, rank, s.URL)
		}
	}
}

func TestEventsWithdrawCreditForWhatWasEvicted(t *testing.T) {
	t.Parallel()
	f := startEventFleet(t, 1, engine.Options{Timing: model.Config{CacheTokens: 8192}}, "")
	want(t, f.Chat(unique(0)), http.StatusOK)
	f.awaitExactCredit(unique(0).JSON())
	for i := range 12 {
		f.behind(f.engines[0], unique(i+1).JSON())
	}
	f.awaitNoCredit(unique(0).JSON())
}

// The engine has no metrics here, and after Reboot keeps its sockets, so that only the events show the restart.
func TestStaleIndexIsForgottenWhenEventsBeginAgain(t *testing.T) {
	t.Parallel()
	for _, replay := range []string{"", "tcp://127.0.0.1:0"} {
		f := startEventFleet(t, 1, engine.Options{Unmounted: []string{"/metrics"}}, replay)
		s := f.engines[0]
		restart := func() {
			if err := s.Restart(); err != nil {
				t.Fatal(err)
			}
			eventually(t, "the new subscription", func() bool { return s.Publisher(0).Subscribers() > 0 })
		}
		for i, lose := range []func(){s.Reboot, restart} {
			before, after := unique(i), unique(i+10)
			want(t, f.Chat(before), http.StatusOK)
			f.awaitExactCredit(before.JSON())
			lose()
			f.behind(s, after.JSON())
			f.awaitExactCredit(after.JSON())
			if best := f.credit(before.JSON()); best.MatchedTokens != 0 {
				t.Errorf("replay %q, restart %d: the lost prompt is still credited %+v", replay, i, best)
			}
		}
		if resets := f.Metric("warmpath_kv_events_resets_total", `reason="restart"`); resets != 2 {
			t.Errorf("replay %q: %v restarts were counted, want 2", replay, resets)
		}
		f.Stop()
	}
}
