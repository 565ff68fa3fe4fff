package e2e

import (
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
)

// halves is a fleet that splits prefill from decode.
type halves struct {
	*balancer
	prefill, decode []*engine.Server
}

func startHalves(t *testing.T, protocol string, n int, opts engine.Options, yaml string) halves {
	t.Helper()
	var h halves
	if opts.Link = new(engine.Link); protocol == "sglang" {
		opts.Flavor = engine.SGLang
	}
	yaml += "\nendpoint_defaults: {bootstrap_port: 9001, protocol: " + protocol + "}\nendpoints:\n"
	for role, engines := range map[engine.Role]*[]*engine.Server{engine.Prefill: &h.prefill, engine.Decode: &h.decode} {
		opts.Role = role
		*engines = startEngines(t, n, opts)
		for _, e := range *engines {
			yaml += fmt.Sprintf("  - {url: %s, role: %s}\n", e.URL, role)
		}
	}
	h.balancer = front(t, yaml)
	return h
}

func underBothProtocols(t *testing.T, test func(t *testing.T, protocol string)) {
	t.Parallel()
	for _, protocol := range []string{"nixl", "sglang"} {
		t.Run(protocol, func(t *testing.T) { test(t, protocol) })
	}
}

func TestNIXLSequence(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "nixl", 1, engine.Options{}, "")
	c := streamed(say("hello"))
	body := with(c.JSON(), `"max_completion_tokens":8,"min_tokens":4,"invented":{"z":1.0,"a":2}`)
	wantReply(t, h.Post(chatPath, body), c)
	prefill, decode := h.prefill[0].Last(), h.decode[0].Last()

	asked := fields(t, prefill.Body)
	for key, want := range map[string]string{"stream": "false", "stream_options": "", "max_tokens": "1", "max_completion_tokens": "1", "invented": `{"z":1.0,"a":2}`} {
		if asked[key] != want {
			t.Errorf("the prefill got %s: %s, want %s", key, asked[key], want)
		}
	}
	if params := fields(t, []byte(asked["kv_transfer_params"])); params["do_remote_decode"] != "true" || params["do_remote_prefill"] != "false" ||
		params["remote_host"] != "null" || asked["min_tokens"] == "4" {
		t.Errorf("the prefill got %s", prefill.Body)
	}
	// The simulated decode takes only the very parameters that the prefill gave.
	if !decode.Transferred || string(decode.Body) != with(body, `"kv_transfer_params":`+fields(t, decode.Body)["kv_transfer_params"]) {
		t.Errorf("the decode got %s", decode.Body)
	}
	if id := prefill.Header.Get("X-Request-Id"); id == "" || id != decode.Header.Get("X-Request-Id") {
		t.Errorf("the legs have the ids %q and %q", id, decode.Header.Get("X-Request-Id"))
	}
}

func TestSGLangSequence(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "sglang", 1, engine.Options{}, "")
	host, _, _ := net.SplitHostPort(h.prefill[0].Addr)
	var rooms []string
	for _, c := range []chat{say("hello"), streamed(say("hello"))} {
		// Neither simulated leg starts until the other has come to its room.
		wantFrom(t, mustChat(t, h.balancer, c), h.decode[0])
		prefill, decode := fields(t, h.prefill[0].Last().Body), fields(t, h.decode[0].Last().Body)
		room := prefill["bootstrap_room"]
		if _, err := strconv.ParseUint(room, 10, 63); err != nil || room != decode["bootstrap_room"] || slices.Contains(rooms, room) ||
			decode["bootstrap_host"] != strconv.Quote(host) || decode["bootstrap_port"] != "9001" {
			t.Errorf("the legs got %v and %v", prefill, decode)
		}
		rooms = append(rooms, room)
	}
	wantStatus(t, h.Post("/generate", `{"text":["a","b","c"]}`), 200)
	batch := fields(t, h.decode[0].Last().Body)
	if rooms = strings.Split(strings.Trim(batch["bootstrap_room"], "[]"), ","); len(slices.Compact(rooms)) != 3 || batch["bootstrap_port"] != "[9001,9001,9001]" {
		t.Errorf("a batch of three got %v", batch)
	}
}

func TestSplitCoversEveryGeneratingRoute(t *testing.T) {
	underBothProtocols(t, func(t *testing.T, protocol string) {
		h := startHalves(t, protocol, 1, engine.Options{}, "")
		native := promptRoute{"/generate", `"text":"TEXT"`}
		if protocol == "nixl" {
			native = promptRoute{"/inference/v1/generate", `"token_ids":[IDS],"sampling_params":{"max_tokens":2}`}
		}
		for i, route := range []promptRoute{
			native, {completionsPath, `"prompt":"TEXT"`}, {"/v1/responses", `"input":"TEXT"`}, {"/v1/messages", userMessage}, {"/invocations", userMessage},
		} {
			wantFrom(t, h.Post(route.path, route.body(i, 0)), h.decode[0])
			if last := h.decode[0].Last(); !last.Transferred || h.prefill[0].Last().Path != route.path {
				t.Errorf("%s was not split", route.path)
			}
		}
	})
}

func TestSplitHasAffinityOnThePrefillSide(t *testing.T) {
	underBothProtocols(t, func(t *testing.T, protocol string) {
		h := startHalves(t, protocol, 3, engine.Options{}, rareProbes)
		prefilledBy := func(c chat) int {
			id := mustChat(t, h.balancer, c).Header.Get("X-Request-Id")
			return slices.IndexFunc(h.prefill, func(e *engine.Server) bool { return e.Last().Header.Get("X-Request-Id") == id })
		}
		// The histories share their first message, which alone would not tell them apart.
		var chats []chat
		var owners []int
		for i := range 12 {
			chats = append(chats, chat{System: "Be brief.", Turns: []string{strings.Repeat(fmt.Sprintf("history %d. ", i), 400)}, MaxTokens: 4, Stream: true})
			owners = append(owners, prefilledBy(chats[i]))
		}
		for i, c := range chats {
			c.Turns = append(c.Turns, "I see.", "And then?")
			if got := prefilledBy(c); got != owners[i] || got < 0 {
				t.Errorf("history %d was prefilled on %d, and its continuation on %d", i, owners[i], got)
			}
		}
		if len(slices.Compact(owners)) == 1 {
			t.Error("one prefill engine got everything")
		}
	})
}

func TestEachLegHoldsALeaseOfItsOwn(t *testing.T) {
	underBothProtocols(t, func(t *testing.T, protocol string) {
		h := startHalves(t, protocol, 1, engine.Options{}, "")
		prefill, decode := h.prefill[0], h.decode[0]
		liftPrefill, liftDecode := prefill.Inject(engine.Fault{Hang: true}), decode.Inject(engine.Fault{Stall: true, AfterTokens: 2})
		c := streamed(say("hello"))
		request := begin(t, h.balancer, chatPath, c.JSON())
		waitLoad(t, h.balancer, prefill.URL, 1)
		if protocol == "sglang" {
			waitLoad(t, h.balancer, decode.URL, 1)
		}
		liftPrefill()
		waitLoad(t, h.balancer, prefill.URL, 0)
		waitLoad(t, h.balancer, decode.URL, 1)
		liftDecode()
		wantReply(t, request.wait(), c)
	})
}

func TestClientThatLeavesCancelsBothLegs(t *testing.T) {
	underBothProtocols(t, func(t *testing.T, protocol string) {
		h := startHalves(t, protocol, 1, engine.Options{}, "")
		prefill, decode := h.prefill[0], h.decode[0]
		prefill.Inject(engine.Fault{Hang: true})
		request := begin(t, h.balancer, chatPath, streamed(say("hello")).JSON())
		eventually(t, "the legs", func() bool { return prefill.Inflight() == 1 && (protocol == "nixl" || decode.Inflight() == 1) })
		request.leave()
		eventually(t, "both to be closed", func() bool { return prefill.Inflight()+decode.Inflight() == 0 })
		wantBlameless(t, h.balancer, prefill.URL)
		wantBlameless(t, h.balancer, decode.URL)
	})
}

func TestOneLegIsCancelledWhenTheOtherFails(t *testing.T) {
	t.Parallel()
	const refusal = `{"error":{"message":"no"}}`
	for _, failing := range []engine.Role{engine.Prefill, engine.Decode} {
		h := startHalves(t, "sglang", 1, engine.Options{}, "breaker: {failures: 100}")
		bad, other := h.prefill[0], h.decode[0]
		if failing == engine.Decode {
			bad, other = other, bad
		}
		other.Inject(engine.Fault{Hang: true})
		for status, fault := range map[int]engine.Fault{400: {Status: 400, Body: refusal}, 503: {Status: 503, Body: refusal}, 502: {Raw: "HTTP/1.1 2"}} {
			fault.Hang = true
			lift := bad.Inject(fault)
			request := begin(t, h.balancer, chatPath, streamed(say("hello")).JSON())
			eventually(t, "both legs", func() bool { return bad.Inflight() == 1 && other.Inflight() == 1 })
			lift()
			if a := request.wait(); a.Status != status || fault.Body != "" && a.Body != refusal {
				t.Errorf("the %s failed: got %s, want %d", failing, show(a), status)
			}
			eventually(t, "the other leg to be cancelled", func() bool { return other.Last().Aborted })
		}
		wantBlameless(t, h.balancer, other.URL)
	}
}

func TestRouteThatDoesNotGenerateIsNotSplit(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "nixl", 1, engine.Options{}, "")
	wantStatus(t, h.Post("/v1/embeddings", embeddingBody), 200)
	if got := append(h.prefill[0].Requests(), h.decode[0].Requests()...); len(got) != 1 || string(got[0].Body) != embeddingBody {
		t.Errorf("the engines got %+v", got)
	}
}

func TestFailedNIXLPrefillStartsNoDecode(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "nixl", 1, engine.Options{}, "")
	const refusal = `{"error":{"message":"too long"}}`
	h.prefill[0].Inject(engine.Fault{Status: 400, Body: refusal})
	if a := h.Chat(streamed(say("hello"))); a.Status != 400 || a.Body != refusal {
		t.Errorf("got %s", show(a))
	}
	wantUntouched(t, h.decode...)
}

func TestFailedLegIsRetriedOnAnotherEndpoint(t *testing.T) {
	underBothProtocols(t, func(t *testing.T, protocol string) {
		h := startHalves(t, protocol, 2, engine.Options{}, inTurn+rareProbes+"breaker: {failures: 1000}")
		for _, bad := range []*engine.Server{h.prefill[0], h.decode[0], h.decode[1]} {
			lift, before := bad.Inject(engine.Fault{Status: 503}), bad.Count()
			for i := range 8 {
				mustChat(t, h.balancer, streamed(say(fmt.Sprint("request ", i))))
			}
			if lift(); bad.Count() == before {
				t.Errorf("%s never had its turn", bad.URL)
			}
		}
		h.prefill[1].Close()
		h.decode[0].Close()
		for i := range 4 {
			wantFrom(t, mustChat(t, h.balancer, say(fmt.Sprint("request ", i))), h.decode[1])
		}
		var rooms []string
		for _, r := range append(h.prefill[0].Requests(), h.prefill[1].Requests()...) {
			if room := fields(t, r.Body)["bootstrap_room"]; len(r.Body) > 0 && room != "" {
				if slices.Contains(rooms, room) {
					t.Errorf("room %s was used twice", room)
				}
				rooms = append(rooms, room)
			}
		}
	})
}

func TestClientsTransferParametersAndRanksAreRemoved(t *testing.T) {
	t.Parallel()
	const (
		params = `{"do_remote_prefill":true,"remote_host":"theirs"}`
		theirs = `"kv_transfer_params":` + params + `,"kv_transfer\u005fparams":` + params + `,"bootstrap_host":"theirs","bootstrap_port":"theirs",` +
			`"bootstrap_room":"theirs","routed_dp_rank":"theirs","data_parallel_rank":"theirs","vllm_xargs":{"kv_transfer_params":` + params + `,"kept":1}`
	)
	whole := startEngine(t, engine.Options{})
	fleets := []halves{{balancer: front(t, "", whole.URL), decode: []*engine.Server{whole}},
		startHalves(t, "nixl", 1, engine.Options{}, ""), startHalves(t, "sglang", 1, engine.Options{}, "")}
	for _, h := range fleets {
		wantReply(t, h.Post(chatPath, with(say("hi").JSON(), theirs), "X-Data-Parallel-Rank", "theirs", "X-Prefiller-Host-Port", "theirs"), say("hi"))
		for _, e := range append(h.prefill, h.decode...) {
			if got := fmt.Sprint(e.Last().Header, string(e.Last().Body)); strings.Contains(got, "theirs") || !strings.Contains(got, `"kept":1`) {
				t.Errorf("an engine got %s", got)
			}
		}
	}
}

func TestRanksAreEndpointsOfTheirOwn(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Ranks: 4})
	d := front(t, "", e.URL)
	eventually(t, "the ranks", func() bool { return len(d.Status().Endpoints) == 4 })
	used := map[int]bool{}
	for i := range 24 {
		c := chat{Turns: []string{strings.Repeat(fmt.Sprintf("topic %d. ", i), 400)}, MaxTokens: 4}
		first := mustChat(t, d, c, "X-Data-Parallel-Rank", "0")
		rank := e.Last().Rank
		if sent := e.Last().Header.Values("X-Data-Parallel-Rank"); len(sent) != 1 || first.Endpoint() != e.URL+"#"+sent[0] {
			t.Fatalf("%s was sent the ranks %q", first.Endpoint(), sent)
		}
		c.Turns = append(c.Turns, first.Text(), "And then?")
		if mustChat(t, d, c); e.Last().Rank != rank || e.Last().CachedTokens == 0 {
			t.Errorf("conversation %d moved from rank %d to %d", i, rank, e.Last().Rank)
		}
		used[rank] = true
	}
	if len(used) < 3 {
		t.Errorf("only the ranks %v were used", used)
	}
}

func TestSGLangLegsNameTheirRanks(t *testing.T) {
	t.Parallel()
	h := startHalves(t, "sglang", 1, engine.Options{Ranks: 2}, inTurn)
	eventually(t, "the ranks", func() bool { return len(h.Status().Endpoints) == 4 })
	for range 4 {
		mustChat(t, h.balancer, say("hi"))
		prefill, decode := h.prefill[0].Last(), h.decode[0].Last()
		p, d := fields(t, prefill.Body), fields(t, decode.Body)
		if p["routed_dp_rank"] != fmt.Sprint(prefill.Rank) || d["routed_dp_rank"] != fmt.Sprint(decode.Rank) || d["disagg_prefill_dp_rank"] != p["routed_dp_rank"] {
			t.Errorf("the legs got %v and %v", p, d)
		}
	}
}
