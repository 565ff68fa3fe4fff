package e2e

import (
	"net/http"
	"testing"

	"warmpath/benchmarks/engine"
)

func TestSGLangsRefusalOfAResponseIsRetried(t *testing.T) {
	t.Parallel()
	engines, addresses := startFleet(t, 2, engine.Options{Flavor: engine.SGLang})
	engines[0].Inject(engine.Fault{ErrorEvent: true, ErrorCode: 503})
	d := front(t, inTurn, addresses...)
	for sent := range 2 {
		if a, whole := postStream(d, "/v1/responses", sent); !whole {
			t.Fatal(show(a))
		}
	}
	if engines[0].Count() == 0 {
		t.Error("the full engine was never tried")
	}
}

func TestSGLangServesTheRoutesThatItDoesNotDocument(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Flavor: engine.SGLang, Unmounted: []string{"/v1/embeddings"}})
	d := front(t, "", e.URL)
	want(t, d.Post("/v1/embeddings", `{"input":"a"}`), http.StatusNotFound, "route_not_found")
	want(t, d.Post("/tokenize", `{"prompt":"a b"}`), http.StatusOK, "tokens")
}
