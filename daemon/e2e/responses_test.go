package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
)

var responseID = regexp.MustCompile(`"id":"(resp_\w+)"`)

// respond makes a response, after the one named if there is one, and returns its id and endpoint.
func respond(t *testing.T, d *balancer, model, input, previous string, stream bool) (id, endpoint string) {
	t.Helper()
	body := fmt.Sprintf(`{"model":%q,"input":%q,"max_output_tokens":4,"stream":%t}`, model, input, stream)
	if previous != "" {
		body = with(body, fmt.Sprintf(`"previous_response_id":%q`, previous))
	}
	a := d.Post("/v1/responses", body)
	wantStatus(t, a, 200)
	match := responseID.FindStringSubmatch(a.Body)
	if match == nil {
		t.Fatalf("no id in %s", show(a))
	}
	return match[1], a.Endpoint()
}

func TestResponsesFollowUpsReachTheOwner(t *testing.T) {
	t.Parallel()
	engines := urls(startEngines(t, 4, engine.Options{})...)
	d := front(t, inTurn, engines...)
	for chain := range 4 {
		stream := chain%2 == 0
		id, owner := respond(t, d, "demo", fmt.Sprint("chain ", chain), "", stream)
		for turn := range 3 {
			var endpoint string
			if id, endpoint = respond(t, d, "demo", fmt.Sprint("turn ", turn), id, stream); endpoint != owner {
				t.Fatalf("turn %d went to %s, and the first to %s", turn, endpoint, owner)
			}
		}
		for _, a := range []answer{d.Do(http.MethodGet, d.URL+"/v1/responses/"+id, ""), d.Post("/v1/responses/"+id+"/cancel", "")} {
			if wantStatus(t, a, 200); a.Endpoint() != owner || !strings.Contains(a.Body, id) {
				t.Fatalf("%s answered %s, want %s", a.Endpoint(), show(a), owner)
			}
		}
	}
	if searches := d.Metric("warmpath_response_owner_searches_total"); searches != 0 {
		t.Errorf("%v searches were made for responses that this balancer had placed", searches)
	}
}

func TestResponsesFollowUpsThroughABalancerThatNeverSawTheID(t *testing.T) {
	t.Parallel()
	engines := urls(startEngines(t, 4, engine.Options{})...)
	first, second := front(t, inTurn, engines...), front(t, inTurn, engines...)
	for i := range 12 {
		id, owner := respond(t, first, "demo", fmt.Sprint("chain ", i), "", i%2 == 0)
		var a answer
		switch i % 3 {
		case 0:
			a = second.Do(http.MethodGet, second.URL+"/v1/responses/"+id, "")
		case 1:
			a = second.Post("/v1/responses/"+id+"/cancel", "")
		default:
			a = second.Post("/v1/responses", fmt.Sprintf(`{"model":"demo","input":"more","previous_response_id":%q}`, id))
		}
		if wantStatus(t, a, 200); a.Endpoint() != owner {
			t.Fatalf("%s answered, want %s", a.Endpoint(), owner)
		}
	}
}

// The search must not wait for an engine that has nothing to do with the response.
func TestOwnerIsFoundWhileAnotherEngineHangs(t *testing.T) {
	t.Parallel()
	frozen, owner := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	id, _ := respond(t, front(t, "", owner.URL), "demo", "hi", "", false)
	frozen.Inject(engine.Fault{Hang: true})
	d := front(t, "", frozen.URL, owner.URL)
	wantFrom(t, d.Do(http.MethodGet, d.URL+"/v1/responses/"+id, ""), owner)
	eventually(t, "the search to let go", func() bool { return frozen.Inflight() == 0 })
}

func TestRunningResponseCanBeCancelled(t *testing.T) {
	t.Parallel()
	engines := startEngines(t, 3, engine.Options{})
	for _, e := range engines {
		e.Inject(engine.Fault{Path: "/v1/responses", Stall: true, AfterTokens: 1})
	}
	d := front(t, inTurn, urls(engines...)...)
	response := dial(t, d).send(strings.Replace(post(`{"model":"demo","input":"hi","stream":true}`), chatPath, "/v1/responses", 1)).head()
	var seen []byte
	for piece := make([]byte, 512); !responseID.Match(seen); {
		n, err := response.Body.Read(piece)
		if seen = append(seen, piece[:n]...); err != nil {
			t.Fatalf("%v after %s", err, seen)
		}
	}
	a := d.Post("/v1/responses/"+string(responseID.FindSubmatch(seen)[1])+"/cancel", "")
	if wantStatus(t, a, 200); a.Endpoint() != response.Header.Get("X-Warmpath-Endpoint") {
		t.Errorf("the cancel went to %s", a.Endpoint())
	}
}

func TestUnknownResponseIs404AndTeachesNothing(t *testing.T) {
	t.Parallel()
	engines := urls(startEngines(t, 2, engine.Options{})...)
	d := front(t, inTurn, engines...)
	for range 15 {
		wantStatus(t, d.Do(http.MethodGet, d.URL+"/v1/responses/resp_unknown", ""), 404)
		wantStatus(t, d.Post("/v1/responses", `{"model":"demo","input":"hi","previous_response_id":"resp_unknown"}`), 404)
	}
	id, _ := respond(t, d, "demo", "hi", "", false)
	wantStatus(t, d.Do(http.MethodGet, d.URL+"/v1/responses/"+id, ""), 200)
	wantBlameless(t, d, engines[0])
}

func TestFollowUpIsNotSentElsewhereWhenItsOwnerIsDown(t *testing.T) {
	t.Parallel()
	engines := startEngines(t, 2, engine.Options{})
	d := front(t, "", urls(engines...)...)
	id, owner := respond(t, d, "demo", "hi", "", false)
	if engines[1].URL == owner {
		engines[0], engines[1] = engines[1], engines[0]
	}
	engines[0].Close()
	followUp := fmt.Sprintf(`{"model":"demo","input":"more","previous_response_id":%q}`, id)
	wantRefusal(t, d.Post("/v1/responses", followUp), 503)
	d.WaitState(owner, "unhealthy")
	wantRefusal(t, d.Post("/v1/responses", followUp), 503, id)
	wantUntouched(t, engines[1])
}

func TestResponsesChainStaysOnOneSideOfACanary(t *testing.T) {
	t.Parallel()
	d := front(t, "aliases: {prod: {v1: 1, v2: 1}}",
		startEngine(t, engine.Options{Models: []string{"v1"}}).URL, startEngine(t, engine.Options{Models: []string{"v2"}}).URL)
	id, owner := respond(t, d, "prod", "hi", "", false)
	for turn := range 10 {
		var endpoint string
		if id, endpoint = respond(t, d, "prod", fmt.Sprint("turn ", turn), id, false); endpoint != owner {
			t.Fatalf("turn %d changed sides", turn)
		}
	}
}

// A cancel is what frees a full engine, so it must not queue behind the work that it would end.
func TestCancelReachesAnOwnerThatIsAtItsLimit(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "endpoint_defaults: {max_requests: 1}\nqueue: {timeout: 2s}", e.URL)
	id, _ := respond(t, d, "demo", "hi", "", false)
	e.Inject(engine.Fault{Path: chatPath, Hang: true})
	begin(t, d, chatPath, say("fills the engine").JSON())
	waitLoad(t, d, e.URL, 1)
	wantFrom(t, d.Post("/v1/responses/"+id+"/cancel", ""), e)
}
