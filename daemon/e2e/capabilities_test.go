package e2e

import (
	"fmt"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
)

const (
	completionsPath = "/v1/completions"
	completionBody  = `{"model":"demo","prompt":"hi"}`
	embeddingBody   = `{"model":"demo","input":"hi"}`
)

// frontWithDocuments also waits until the engines' OpenAPI documents are in force, which a slow
// machine can put off until after the engines are healthy.
func frontWithDocuments(t *testing.T, yaml string, engines ...*engine.Server) *balancer {
	t.Helper()
	d := front(t, yaml, urls(engines...)...)
	for _, e := range engines {
		eventually(t, "the OpenAPI document to be read", func() bool {
			seen, later := e.Seen("/openapi.json"), e.Seen("/v1/models")
			return len(seen) > 0 && seen[len(seen)-1].Done && later[len(later)-1].At.After(seen[len(seen)-1].At)
		})
	}
	return d
}

func TestDeclaredRoutes(t *testing.T) {
	t.Parallel()
	able, unable := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, inTurn+fmt.Sprintf(`endpoints:
  - {url: %s, routes: {embeddings: false}}
  - {url: %s, routes: {completions: false, embeddings: {serves: false, reason: it only draws pictures}}}
`, able.URL, unable.URL))
	for range 4 {
		wantFrom(t, d.Post(completionsPath, completionBody), able)
	}
	wantRefusal(t, d.Post("/v1/embeddings", embeddingBody), 400, "it only draws pictures")
	wantUntouched(t, unable)
	for range 4 {
		mustChat(t, d, say("hi"))
	}
	if unable.Count() == 0 {
		t.Error("the endpoint lost a route that works")
	}
}

func TestDeclaredReasonComesBeforeOtherCauses(t *testing.T) {
	t.Parallel()
	unmounted, declared := startEngine(t, engine.Options{Unmounted: []string{completionsPath}}), startEngine(t, engine.Options{})
	d := frontWithDocuments(t, fmt.Sprintf("endpoints: [%s, {url: %s, routes: {completions: {serves: false, reason: ask for chat}}}]",
		unmounted.URL, declared.URL))
	eventually(t, "the declared reason", func() bool { return d.Post(completionsPath, completionBody).Status == 400 })
	wantRefusal(t, d.Post(completionsPath, completionBody), 400, "ask for chat")
}

func TestOpenAPIDocumentSaysWhatIsMounted(t *testing.T) {
	t.Parallel()
	full := startEngine(t, engine.Options{Unmounted: []string{"/classify"}})
	partial := startEngine(t, engine.Options{Unmounted: []string{"/classify", completionsPath}})
	other := startEngine(t, engine.Options{Models: []string{"other"}, Unmounted: []string{"/classify", completionsPath}})
	d := frontWithDocuments(t, inTurn, full, partial, other)
	for range 4 {
		wantFrom(t, d.Post(completionsPath, completionBody), full)
	}
	wantRefusal(t, d.Post(completionsPath, `{"model":"other","prompt":"hi"}`), 400, completionsPath)
	wantRefusal(t, d.Post("/classify", embeddingBody), 404, "/classify")
	wantUntouched(t, partial, other)
}

func TestStandardRoutesAreAssumedWithoutADocument(t *testing.T) {
	t.Parallel()
	d := front(t, "", startEngine(t, engine.Options{Unmounted: []string{"/openapi.json"}}).URL)
	for i, route := range promptRoutes[engine.VLLM] {
		wantStatus(t, d.Post(route.path, route.body(i, 0)), 200)
	}
}

func TestRouteThatAlwaysFailsGivesTheEnginesAnswerAndDoesItNoHarm(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	const failure = `{"error":{"message":"not a text model"}}`
	e.Inject(engine.Fault{Path: completionsPath, Status: 500, Body: failure})
	d := front(t, "learning: {failures: 8, expiry: 1h}\nbreaker: {failures: 2}", e.URL)
	for range 20 {
		want(t, d.Post(completionsPath, completionBody), 500, failure)
	}
	wantBlameless(t, d, e.URL)
	mustChat(t, d, say("hi"))
}

func TestLearntVerdictExpires(t *testing.T) {
	t.Parallel()
	able, unable := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	lift := unable.Inject(engine.Fault{Path: completionsPath, Status: 500})
	d := front(t, inTurn+"learning: {expiry: 1s}", able.URL, unable.URL)
	eventually(t, "the verdict", func() bool {
		d.Post(completionsPath, completionBody)
		return strings.Contains(d.Log(), "seems not to serve a route")
	})
	lift()
	eventually(t, "its expiry", func() bool { return d.Post(completionsPath, completionBody).Endpoint() == unable.URL })
}

func TestRouteThatOnceWorkedIsNeverUnlearnt(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	wantStatus(t, d.Post(completionsPath, completionBody), 200)
	e.Inject(engine.Fault{Path: completionsPath, Status: 500, Count: 20})
	for range 20 {
		wantStatus(t, d.Post(completionsPath, completionBody), 500)
	}
	wantStatus(t, d.Post(completionsPath, completionBody), 200)
}

func TestLearntRouteGoesWhereItIsServed(t *testing.T) {
	t.Parallel()
	able, unable := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	unable.Inject(engine.Fault{Path: completionsPath, Status: 500})
	d := front(t, inTurn+"learning: {expiry: 1h}", unable.URL, able.URL)
	eventually(t, "a first success", func() bool { return d.Post(completionsPath, completionBody).Status == 200 })
	for range 30 {
		wantFrom(t, d.Post(completionsPath, completionBody), able)
	}
	if got := unable.Count(); got > 5 {
		t.Errorf("the endpoint that can't serve the route was asked %d times", got)
	}
	wantBlameless(t, d, unable.URL)
}

func TestRouteThatEveryEngineAnswers404StaysA404(t *testing.T) {
	t.Parallel()
	d := front(t, "", startEngine(t, engine.Options{Unmounted: []string{"/openapi.json", "/classify"}}).URL)
	for range 12 {
		wantStatus(t, d.Post("/classify", embeddingBody), 404)
	}
}

func TestInvocationsIsJudgedByItsBody(t *testing.T) {
	t.Parallel()
	generator := startEngine(t, engine.Options{Unmounted: []string{"/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/v1/classify"}})
	embedder := startEngine(t, engine.Options{Unmounted: []string{chatPath, completionsPath}})
	d := frontWithDocuments(t, inTurn+"endpoint_defaults: {routes: {completions: {serves: false, reason: chat only}}}", generator, embedder)
	for range 4 {
		wantFrom(t, d.Post("/invocations", say("hi").JSON()), generator)
	}
	for range 4 {
		wantFrom(t, d.Post("/invocations", embeddingBody), embedder)
	}
	wantRefusal(t, d.Post("/invocations", completionBody), 400, "chat only")
}

func TestLearningOneInvocationLeavesTheOthers(t *testing.T) {
	t.Parallel()
	able, unable := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, inTurn+"learning: {expiry: 1h}", able.URL, unable.URL)
	lift := unable.Inject(engine.Fault{Path: "/invocations", Status: 500})
	eventually(t, "the verdict", func() bool {
		d.Post("/invocations", completionBody)
		return strings.Contains(d.Log(), "seems not to serve a route")
	})
	lift()
	eventually(t, "a chat to go there", func() bool { return d.Post("/invocations", say("hi").JSON()).Endpoint() == unable.URL })
	for range 4 {
		wantFrom(t, d.Post("/invocations", completionBody), able)
	}
}

// An engine that lists no models is sent any name, and its 404 is then about the name.
func TestWrongModelNameDoesNotDisableARoute(t *testing.T) {
	t.Parallel()
	d := front(t, "", startEngine(t, engine.Options{Unmounted: []string{"/v1/models"}}).URL)
	for range 12 {
		wantStatus(t, d.Chat(forModel("misspelt", say("hi"))), 404)
	}
	mustChat(t, d, say("hi"))
}
