package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

func TestFailureBeforeTheFirstByteIsRetriedElsewhere(t *testing.T) {
	t.Parallel()
	bad, good := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, inTurn+"breaker: {failures: 1000}", bad.URL, good.URL)
	for name, fault := range map[string]engine.Fault{
		"429": {Status: 429}, "502": {Status: 502}, "503": {Status: 503}, "504": {Status: 504},
		"reset":              {Reset: true},
		"not HTTP":           {Raw: "SSH-2.0-OpenSSH\r\n\r\n"},
		"half a head":        {Raw: "HTTP/1.1 200 OK\r\nContent-Ty"},
		"a head, no body":    {Raw: "HTTP/1.1 200 OK\r\nContent-Length: 50\r\n\r\n"},
		"two framings":       {Raw: "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"},
		"an unasked-for 101": {Raw: "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"},
	} {
		t.Run(name, func(t *testing.T) {
			defer bad.Inject(fault)()
			for _, c := range []chat{say(name), streamed(say(name))} {
				before := bad.Count()
				eventually(t, "a request to meet the fault", func() bool {
					wantFrom(t, mustChat(t, d, c), good)
					return bad.Count() > before
				})
				if first, second := bad.Last(), good.Last(); string(second.Body) != c.JSON() ||
					first.Header.Get("X-Request-Id") != second.Header.Get("X-Request-Id") {
					t.Errorf("the retry differs from the first attempt: %v with %s", second.Header, second.Body)
				}
			}
		})
	}
}

// Engines send a stream's head at once, long before its first token.
func TestEngineThatDiesDuringPrefillIsRetriedUnseen(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		dying, good := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
		dying.Inject(engine.Fault{Stall: true})
		d := front(t, inTurn+"timeouts: {stream_head: 1m}", dying.URL, good.URL)
		c := streamed(say("hi"))
		requests := []pending{begin(t, d, chatPath, c.JSON()), begin(t, d, chatPath, c.JSON())}
		eventually(t, "the engine's head", func() bool { return dying.Last().Status == 200 })
		dying.Close()
		for _, request := range requests {
			wantReply(t, request.wait(), c)
		}
	})
}

func TestHeadOfALongPrefillIsNotHeldForEver(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	lift := e.Inject(engine.Fault{Stall: true})
	c := streamed(say("hi"))
	response := dial(t, front(t, "timeouts: {stream_head: 50ms}", e.URL)).send(post(c.JSON())).head()
	lift()
	wantReply(t, daemontest.Read(&response, nil), c)
}

func TestLastAttemptsAnswerReachesTheClient(t *testing.T) {
	t.Parallel()
	const busy = `{"error":{"message":"busy"}}`
	engines := startEngines(t, 5, engine.Options{})
	for _, e := range engines {
		e.Inject(engine.Fault{Status: 503, Body: busy, Header: http.Header{"Retry-After": {"7"}}})
	}
	a := front(t, "retries: {attempts: 3}", urls(engines...)...).Chat(say("hi"))
	if a.Status != 503 || a.Body != busy || a.Header.Get("Retry-After") != "7" {
		t.Errorf("got %s with %v", show(a), a.Header)
	}
	asked := 0
	for _, e := range engines {
		if asked += e.Count(); e.Count() > 1 {
			t.Errorf("%s was asked %d times", e.URL, e.Count())
		}
	}
	if asked != 3 {
		t.Errorf("%d attempts were made, want 3", asked)
	}
}

func TestRetryBudgetBoundsTheExtraLoad(t *testing.T) {
	t.Parallel()
	engines := startEngines(t, 2, engine.Options{})
	for _, e := range engines {
		e.Inject(engine.Fault{Status: 503})
	}
	d := front(t, "retries: {ratio: 0.1, burst: 5}\nbreaker: {failures: 1000}", urls(engines...)...)
	for range 100 {
		wantStatus(t, d.Chat(say("hi")), 503)
	}
	if retries := engines[0].Count() + engines[1].Count() - 100; retries < 10 || retries > 15 {
		t.Errorf("100 requests made %d retries, want a tenth of them and at most 5 more", retries)
	}
	if d.Metric("warmpath_retry_budget_exhausted_total") == 0 {
		t.Error("the refused retries were not counted")
	}
}

func TestDeadPooledConnectionIsReplacedUnseen(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		const noRetries = "retries: {attempts: 1}\nbreaker: {failures: 1}\ntimeouts: {keep_alive: 1h}"
		resets, closes := startEngine(t, engine.Options{KeepAlive: time.Hour}), startEngine(t, engine.Options{KeepAlive: 2 * time.Millisecond})
		resets.Inject(engine.Fault{Reused: true, Reset: true})
		for _, e := range []*engine.Server{resets, closes} {
			d := front(t, noRetries, e.URL)
			for i := range 20 {
				c := say(fmt.Sprint(i))
				c.Stream = i%2 == 0
				mustChat(t, d, c)
				time.Sleep(time.Duration(i) * 200 * time.Microsecond)
			}
			wantBlameless(t, d, e.URL)
			if e == resets && (d.Metric("warmpath_stale_connections_total") != 19 || d.Metric("warmpath_retries_total") != 0) {
				t.Errorf("counted %v stale connections and %v retries, want 19 and none",
					d.Metric("warmpath_stale_connections_total"), d.Metric("warmpath_retries_total"))
			}
		}
	})
}

func TestClientsErrorsPassUnchangedAndTripNothing(t *testing.T) {
	t.Parallel()
	engines := startEngines(t, 2, engine.Options{})
	d := front(t, inTurn+"breaker: {failures: 2}", urls(engines...)...)
	const refusal = `{"object":"error", "message":"This prompt is too long."}`
	sent := 0
	for _, status := range []int{400, 401, 403, 413, 422} {
		for _, e := range engines {
			e.Inject(engine.Fault{Status: status, Body: refusal})
		}
		for range 12 {
			sent++
			if a := d.Chat(streamed(say("hi"))); a.Status != status || a.Body != refusal {
				t.Fatalf("the engine's %d became %s", status, show(a))
			}
		}
		for _, e := range engines {
			e.ClearFaults()
			wantBlameless(t, d, e.URL)
		}
	}
	if got := engines[0].Count() + engines[1].Count(); got != sent {
		t.Errorf("the engines got %d requests for %d", got, sent)
	}
	mustChat(t, d, say("valid"))
}

func TestBreakerOpensThenTriesOneRequestThenCloses(t *testing.T) {
	t.Parallel()
	bad, good := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, inTurn+"breaker: {failures: 3, cooldown: 1h, max_cooldown: 1h}", bad.URL, good.URL)
	bad.Inject(engine.Fault{Status: 503})
	for range 30 {
		mustChat(t, d, say("hi"))
	}
	if e := d.Endpoint(bad.URL); bad.Count() != 3 || e.State == "healthy" || e.Reason == "" {
		t.Fatalf("the failing endpoint got %d requests and is %s (%q), want 3 and a reason", bad.Count(), e.State, e.Reason)
	}

	d = front(t, inTurn+"breaker: {failures: 3, cooldown: 50ms, max_cooldown: 50ms, slow_start: 0}", bad.URL, good.URL)
	eventually(t, "the breaker to open", func() bool {
		mustChat(t, d, say("hi"))
		return d.Metric("warmpath_ejections_total") > 0
	})
	bad.ClearFaults()
	lift := bad.Inject(engine.Fault{Hang: true})
	// The cooldown counts the daemon's own ticks, which a busy machine delays. Until it ends, good serves.
	var trial pending
	eventually(t, "the trial", func() bool {
		served := good.Count()
		trial = begin(t, d, chatPath, say("trial").JSON())
		eventually(t, "an engine to have the request", func() bool { return bad.Inflight() == 1 || good.Count() > served })
		return bad.Inflight() == 1
	})
	for range 10 {
		wantFrom(t, d.Chat(say("while the trial runs")), good)
	}
	lift()
	wantFrom(t, trial.wait(), bad)
	d.WaitState(bad.URL, "healthy")
	eventually(t, "traffic to return", func() bool { return d.Chat(say("hi")).Endpoint() == bad.URL })
}

func TestRecoveredEndpointStartsSlowly(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"prefix", "least-load", "round-robin"} {
		back, steady := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
		d := front(t, "breaker: {slow_start: 1h}\nscheduler: {max_hold: 0}\npolicy: "+policy, back.URL, steady.URL)
		back.Close()
		d.WaitState(back.URL, "unhealthy")
		if err := back.Restart(); err != nil {
			t.Fatal(err)
		}
		d.WaitState(back.URL, "healthy")
		back.Inject(engine.Fault{Hang: true})
		steady.Inject(engine.Fault{Hang: true})
		for i := range 60 {
			begin(t, d, chatPath, streamed(say(strings.Repeat(fmt.Sprint("prompt ", i), 50))).JSON())
		}
		eventually(t, "all to be placed", func() bool { return back.Count()+steady.Count() == 60 })
		if got := back.Count(); got == 0 || got > 18 {
			t.Errorf("%s: the recovered endpoint got %d of 60 requests, want a small share", policy, got)
		}
	}
}

func TestBusyEngineWithSlowProbesStays(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Timing: engine.Paced(5 * time.Millisecond)})
	d := front(t, "probes: {interval: 50ms, timeout: 1s, failures: 2, models_interval: 100ms, metrics_interval: 100ms}", e.URL)
	begin(t, d, chatPath, chat{Turns: []string{"long"}, MaxTokens: 100_000, Stream: true}.JSON())
	waitLoad(t, d, e.URL, 1)
	for _, path := range []string{"/health", "/metrics", "/v1/models"} {
		e.Inject(engine.Fault{Path: path, Hang: true})
	}
	before := len(e.Seen("/health"))
	eventually(t, "several probes to time out", func() bool {
		mustChat(t, d, say("hi"))
		return len(e.Seen("/health")) > before+3
	})
	wantBlameless(t, d, e.URL)
}

func TestFrozenEngineWithGoodProbesIsEjected(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fault  engine.Fault
		stream bool
	}{
		"no head":          {engine.Fault{Hang: true}, true},
		"a head, no token": {engine.Fault{Stall: true}, true},
		"not streamed":     {engine.Fault{Hang: true}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			frozen, good := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
			d := front(t, inTurn+"timeouts: {stall: 1s}\nbreaker: {cooldown: 1h, max_cooldown: 1h}", frozen.URL, good.URL)
			frozen.Inject(c.fault)
			request := say("hi")
			request.Stream = c.stream
			caught := []pending{begin(t, d, chatPath, request.JSON()), begin(t, d, chatPath, request.JSON())}
			d.WaitState(frozen.URL, "unhealthy")
			eventually(t, "the ejection to be counted", func() bool { return d.Metric("warmpath_ejections_total", `reason="stall"`) > 0 })
			for range 6 {
				wantFrom(t, mustChat(t, d, request), good)
			}
			// What it held is not left hanging: it goes elsewhere, or is cut if its head is out.
			for _, p := range caught {
				if a := p.wait(); a.Err == nil || !c.fault.Stall {
					wantReply(t, a, request)
				}
			}
		})
	}
}

func TestEngineThatFreezesMidStreamIsEjected(t *testing.T) {
	t.Parallel()
	frozen, good := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	frozen.Inject(engine.Fault{Stall: true, AfterTokens: 2})
	d := front(t, inTurn+"timeouts: {idle: 500ms}\nbreaker: {failures: 2}", frozen.URL, good.URL)
	for range 4 {
		begin(t, d, chatPath, streamed(say("hi")).JSON())
	}
	d.WaitState(frozen.URL, "unhealthy")
}

func TestOwnProbesNeverGenerate(t *testing.T) {
	t.Parallel()
	for _, flavor := range []engine.Flavor{engine.VLLM, engine.SGLang, engine.LlamaCpp} {
		e := startEngine(t, engine.Options{Flavor: flavor})
		d := front(t, "probes: {interval: 50ms, timeout: 20s, metrics_interval: 50ms}", e.URL)
		e.Close()
		d.WaitState(e.URL, "unhealthy")
		if err := e.Restart(); err != nil {
			t.Fatal(err)
		}
		d.WaitState(e.URL, "healthy")
		eventually(t, "several rounds of probes", func() bool { return len(e.Seen("/metrics")) > 2 })
		wantUntouched(t, e)
		// On SGLang both of these generate a token.
		if n := len(e.Seen("/health")) + len(e.Seen("/health_generate")); flavor == engine.SGLang && n > 0 {
			t.Errorf("SGLang was made to generate %d times", n)
		}
	}
}

func TestHungEngineDoesNotStallAnotherModel(t *testing.T) {
	t.Parallel()
	hung, fine := startEngine(t, engine.Options{Models: []string{"x"}}), startEngine(t, engine.Options{Models: []string{"y"}})
	d := front(t, "scheduler: {max_hold: 0}\n"+rareProbes, hung.URL, fine.URL)
	hung.Inject(engine.Fault{Path: "*", Hang: true})
	for i := range 100 {
		begin(t, d, chatPath, forModel("x", say(fmt.Sprint(i))).JSON())
	}
	waitLoad(t, d, hung.URL, 100)
	for i := range 20 {
		mustChat(t, d, forModel("y", say(fmt.Sprint(i))))
	}
	if err := d.Reload("scheduler: {max_hold: 0}\ntimeouts: {first_byte: 200ms}\n" + rareProbes); err != nil {
		t.Fatal(err)
	}
	wantRefusal(t, d.Chat(forModel("x", say("hi"))), 504)
}

func TestKillingOneOfFourEnginesFailsNoRequestThatHadNotBegun(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		engines := startEngines(t, 4, engine.Options{Timing: engine.Paced(2 * time.Millisecond), NoRecords: true})
		d := front(t, "", urls(engines...)...)
		victim := engines[0]
		var (
			clients sync.WaitGroup
			served  atomic.Int32
			stop    atomic.Bool
		)
		defer clients.Wait()
		defer stop.Store(true)
		for client := range 32 {
			clients.Go(func() {
				for i := 0; !stop.Load(); i++ {
					c := chat{Turns: []string{fmt.Sprint(client, " ", i)}, MaxTokens: 20, Stream: client%2 == 0}
					a, want := d.Chat(c), engine.Reply(c.Turns[0], c.MaxTokens)
					whole := a.Err == nil && a.Text() == want
					cut := a.Err != nil && c.Stream && a.Endpoint() == victim.URL && strings.HasPrefix(want, a.Text())
					if served.Add(1); a.Status != 200 || !whole && !cut {
						t.Errorf("streamed %t, from %s: %s", c.Stream, a.Endpoint(), show(a))
						return
					}
				}
			})
		}
		eventually(t, "load on the victim", func() bool { return served.Load() > 64 && victim.Inflight() > 0 })
		// Some requests are sure to be caught before their first byte.
		victim.Inject(engine.Fault{Hang: true})
		caught := victim.Count() + 3
		eventually(t, "requests to be caught", func() bool { return victim.Count() >= caught })
		victim.Close()
		enough := served.Load() + 128
		eventually(t, "the others to carry on", func() bool { return served.Load() > enough || t.Failed() })
		if d.Metric("warmpath_retries_total") < 3 {
			t.Error("the caught requests were not retried")
		}
	})
}
