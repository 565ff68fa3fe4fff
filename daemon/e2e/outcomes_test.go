package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/bpf/bpftest"
	"warmpath/daemon/daemontest"
)

// streamBodies holds a streamed request for each API, and the event that ends a whole answer.
var streamBodies = map[string]struct{ body, end string }{
	chatPath:        {`{"model":"demo","stream":true,"max_tokens":4,"messages":[{"role":"user","content":"TEXT"}]}`, `"finish_reason":"length"`},
	completionsPath: {`{"model":"demo","stream":true,"max_tokens":4,"prompt":"TEXT"}`, `"finish_reason":"length"`},
	"/v1/messages":  {`{"model":"demo","stream":true,"max_tokens":4,"messages":[{"role":"user","content":"TEXT"}]}`, "message_stop"},
	"/v1/responses": {`{"model":"demo","stream":true,"max_output_tokens":4,"input":"TEXT"}`, "response.incomplete"},
}

func postStream(d *balancer, path string, i int) (a answer, whole bool) {
	api := streamBodies[path]
	a = d.Post(path, strings.Replace(api.body, "TEXT", fmt.Sprint("question ", i), 1), "X-Request-Id", fmt.Sprint(i))
	return a, a.Status == 200 && a.Err == nil && strings.Contains(a.Body, api.end) && !strings.Contains(a.Body, "Injected")
}

const stayOut = "breaker: {cooldown: 1h, max_cooldown: 1h}\n"

func TestAFirstErrorEventIsRetriedAndEjects(t *testing.T) {
	t.Parallel()
	for path := range streamBodies {
		engines, addresses := startFleet(t, 4, engine.Options{})
		engines[0].Inject(engine.Fault{ErrorEvent: true, ErrorCode: 503})
		d := front(t, inTurn+stayOut, addresses...)
		sent := 0
		eventually(t, "the ejection", func() bool {
			sent++
			if a, whole := postStream(d, path, sent); !whole {
				t.Fatalf("%s: %s", path, show(a))
			}
			return d.Endpoint(engines[0].URL).State == "unhealthy"
		})
		if got := engines[0].Count(); got != 5 {
			t.Errorf("%s: the broken engine got %d of %d requests", path, got, sent)
		}
	}
}

func TestAnErrorAfterATokenPassesAndEjects(t *testing.T) {
	t.Parallel()
	for _, yaml := range []string{"", "kernel_relay: true\n"} {
		t.Run(yaml, func(t *testing.T) {
			if yaml != "" {
				bpftest.Require(t)
			}
			for path := range streamBodies {
				// The pause lets the kernel take the stream before the error comes.
				engines, addresses := startFleet(t, 2, engine.Options{})
				engines[0].Inject(engine.Fault{ErrorEvent: true, AfterTokens: 1, Pause: 10 * time.Millisecond})
				d := frontOn(t, "auto", yaml+inTurn+stayOut+"log: {access_file: access.log}", addresses)
				sent, failed := 0, 0
				eventually(t, "the ejection", func() bool {
					sent++
					if a, whole := postStream(d, path, sent); !whole {
						want(t, a, 200, "Injected")
						failed = sent
					}
					return d.Endpoint(engines[0].URL).State == "unhealthy"
				})
				if line := accessLines(t, d, sent)[fmt.Sprint(failed)]; line["stream_error"] != 500.0 || d.Metric("warmpath_stream_errors_total") != 5 {
					t.Errorf("%s: %v errors were counted, and the last logged as %v", path, d.Metric("warmpath_stream_errors_total"), line)
				}
			}
		})
	}
}

func TestAnErrorEventPassesWhereNoOtherEngineCanServe(t *testing.T) {
	t.Parallel()
	failing, gone := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	failing.Inject(engine.Fault{ErrorEvent: true, ErrorCode: 503})
	alone, paired := front(t, "", failing.URL), front(t, inTurn+rareProbes, failing.URL, gone.URL)
	gone.Close()
	c := streamed(say("hi")).JSON()
	direct := alone.Do(http.MethodPost, failing.URL+chatPath, c)
	for range 10 {
		for _, d := range []*balancer{alone, paired} {
			if a := want(t, d.Post(chatPath, c), 200, `"code":503`); a.Body != direct.Body || a.Endpoint() != failing.URL {
				t.Fatalf("%s gave %q, want %q", a.Endpoint(), a.Body, direct.Body)
			}
		}
	}
}

func TestASplitsErrorEventIsRetried(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "sglang", 2, engine.Options{}, inTurn+"breaker: {failures: 1000}")
	for _, bad := range []*engine.Server{h.prefill[0], h.decode[0]} {
		body := "data: {\"error\":{\"code\":503}}\n\n"
		lift, before := bad.Inject(engine.Fault{Raw: streamHead + chunk(body) + chunk("")}), bad.Count()
		eventually(t, "its turn", func() bool {
			mustChat(t, h.balancer, streamed(say("hi")))
			return bad.Count() > before
		})
		lift()
	}
}

// crowd sends chats from several clients at once, and returns how many failed.
func crowd(d *balancer, clients, each int) (failed int) {
	var mu sync.Mutex
	var all sync.WaitGroup
	for client := range clients {
		all.Go(func() {
			for i := range each {
				c := streamed(say(fmt.Sprint(client, " asks ", i)))
				if a := d.Chat(c); a.Err != nil || a.Text() != engine.Reply(c.Turns[0], c.MaxTokens) {
					mu.Lock()
					failed++
					mu.Unlock()
				}
			}
		})
	}
	all.Wait()
	return failed
}

func TestAnEngineThatAnswers429AtOnceFailsNoClient(t *testing.T) {
	t.Parallel()
	engines, addresses := startFleet(t, 4, engine.Options{Timing: engine.Paced(2 * time.Millisecond)})
	engines[0].Inject(engine.Fault{Status: 429})
	d := front(t, "retries: {burst: 50}", addresses...)
	if failed := crowd(d, 16, 25); failed > 0 || engines[0].Count() > 400/8 {
		t.Errorf("%d of 400 failed, and the engine got %d", failed, engines[0].Count())
	}
	if e := d.Endpoint(engines[0].URL); e.State != "healthy" || !strings.Contains(e.Reason, "429") || d.Metric("warmpath_backoffs_total") == 0 {
		t.Errorf("it is %s: %s", e.State, e.Reason)
	}
}

func TestAQueueIsNotFedToAnEngineThatBreaks(t *testing.T) {
	t.Parallel()
	engines, addresses := startFleet(t, 2, engine.Options{Timing: engine.Paced(time.Millisecond)})
	d := front(t, inTurn+"endpoint_defaults: {max_requests: 1}", addresses...)
	crowd(d, 1, 4)
	lifts := []func(){engines[0].Inject(engine.Fault{Hang: true, Status: 500, Count: 1}), engines[1].Inject(engine.Fault{Hang: true})}
	engines[0].Inject(engine.Fault{Status: 500})
	failed := make(chan int)
	go func() { failed <- crowd(d, 52, 1) }()
	eventually(t, "50 to wait", func() bool { return d.Status().Queued == 50 })
	lifts[0]()
	lifts[1]()
	if got := <-failed; got > 5 || d.Metric("warmpath_ejections_total") == 0 {
		t.Errorf("%d of 52 failed, with %v ejections", got, d.Metric("warmpath_ejections_total"))
	}
}

func TestAnAliasIsServedByTheSideThatWorks(t *testing.T) {
	t.Parallel()
	big, small := startEngine(t, engine.Options{Models: []string{"big"}}), startEngine(t, engine.Options{Models: []string{"small"}})
	big.Inject(engine.Fault{Status: 503})
	d := front(t, stayOut+"aliases: {a: {big: 1, small: 0}}", big.URL, small.URL)
	for i := range 25 {
		wantFrom(t, mustChat(t, d, forModel("a", say(fmt.Sprint(i)))), small)
	}
	if big.Count() != 5 {
		t.Errorf("the broken side got %d requests", big.Count())
	}
}

func TestOneClientCannotCloseARoute(t *testing.T) {
	t.Parallel()
	for _, n := range []int{1, 3} {
		engines, addresses := startFleet(t, n, engine.Options{})
		d := front(t, "", addresses...)
		for range 2 {
			for _, e := range engines {
				e.Inject(engine.Fault{Status: 500, Body: "no such image"})
			}
			for range 20 {
				want(t, d.Post(chatPath, withImage(4)), 500, "no such image")
			}
			for _, e := range engines {
				e.ClearFaults()
			}
			if failed := crowd(d, 4, 10); failed > 0 || d.Metric("warmpath_ejections_total") > 0 {
				t.Fatalf("%d valid chats failed, with %v ejections", failed, d.Metric("warmpath_ejections_total"))
			}
		}
	}
}

func TestEngineThatDiesAfterItsHeadWentOutIsReplaced(t *testing.T) {
	onBothPaths(t, func(t *testing.T, front fronter) {
		for _, version := range []string{"HTTP/1.1", "HTTP/1.0"} {
			engines, addresses := startFleet(t, 2, engine.Options{})
			lifts := []func(){engines[0].Inject(engine.Fault{Stall: true}), engines[1].Inject(engine.Fault{Stall: true})}
			d := front(t, "timeouts: {stream_head: 20ms, heartbeat: 30ms}", addresses...)
			c := streamed(say("hi"))
			response := dial(t, d).send(strings.Replace(post(c.JSON()), "HTTP/1.1", version, 1)).head()
			readExactly(t, response.Body, ": keep-alive\n\n")
			dying := engines[1].Count()
			engines[dying].Close()
			lifts[1-dying]()
			wantReply(t, daemontest.Read(&response, nil), c)
		}
	})
}

func TestAModelThatAnUnreachedEngineMayServeGets503(t *testing.T) {
	t.Parallel()
	a, b := startEngine(t, engine.Options{Models: []string{"x"}}), startEngine(t, engine.Options{Models: []string{"y"}})
	b.Close()
	d := daemontest.Start(t, options{Endpoints: urls(a, b), NoWait: true})
	d.WaitState(a.URL, "healthy")
	refusal := d.Chat(forModel("y", hello))
	if wantRefusal(t, refusal, 503, `"y"`, "not yet reached"); refusal.Header.Get("Retry-After") == "" {
		t.Error("there is no Retry-After")
	}
	must(t, b.Restart())
	d.WaitState(b.URL, "healthy")
	mustChat(t, d, forModel("y", hello))
	wantRefusal(t, d.Chat(forModel("z", hello)), 404)
}

func TestCountingTokensDoesNotQueueAndATimeoutIsLoggedWithItsWait(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "endpoint_defaults: {max_requests: 1}\nqueue: {timeout: 300ms}\nlog: {access_file: access.log}", e.URL)
	defer holdStream(t, d, e, "demo")()
	wantStatus(t, d.Post("/v1/messages/count_tokens", hello.JSON()), 200)
	wantStatus(t, d.Post("/tokenize", completionBody), 200)
	wantRefusal(t, d.Chat(hello, "X-Request-Id", "late"), 429)
	if waited, _ := accessLines(t, d, 3)["late"]["queue_ms"].(float64); waited < 300 {
		t.Errorf("the wait was logged as %v ms", waited)
	}
}
