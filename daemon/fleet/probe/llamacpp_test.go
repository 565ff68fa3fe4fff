package probe

import (
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"testing"

	"warmpath/l7/dialect"
)

func TestRouterModeLoadsNoModel(t *testing.T) {
	const list = `{"data":[{"id":"cold","owned_by":"llamacpp","status":{"value":"unloaded"}},
		{"id":"a b","aliases":["c"],"owned_by":"llamacpp","status":{"value":"loaded"},"meta":{"n_ctx":1024}},
		{"id":"d","owned_by":"llamacpp","status":{"value":"loaded"}},
		{"id":"gone","owned_by":"llamacpp","status":{"value":"loaded"}},
		{"id":"dozing","owned_by":"llamacpp","status":{"value":"loaded"}}]}`
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		model, answer := r.FormValue("model"), "llamacpp:requests_processing 2\n"
		switch {
		case r.URL.Path == "/v1/models":
			answer = list
		case r.URL.RequestURI() == "/props":
			answer = `{"role":"router","default_generation_settings":{"n_ctx":0}}`
		case r.FormValue("autoload") != "false" || model == "cold" || model == "dozing" && r.URL.Path != "/props":
			t.Errorf("%s may load a model", r.URL)
		case model == "gone":
			w.WriteHeader(http.StatusBadRequest)
		case model == "dozing":
			answer = `{"is_sleeping":true}`
		case r.Method == http.MethodPost:
			_, _ = io.Copy(w, r.Body)
			return
		}
		_, _ = io.WriteString(w, answer)
	}))
	defer server.Close()
	client := New(Options{BaseURL: server.URL})
	catalogue, err := client.Models(t.Context(), nil)
	want := []Model{{ID: "cold", Unloaded: true}, {ID: "a b", ContextTokens: 1024}, {ID: "c", ContextTokens: 1024, Alias: true}}
	if err != nil || !catalogue.Router || !reflect.DeepEqual(catalogue.Models[:3], want) {
		t.Fatalf("got %+v, %v", catalogue, err)
	}
	if scrape, err := client.Metrics(t.Context(), catalogue); err != nil || !reflect.DeepEqual(scrape.Ranks, []Rank{{Running: 4}}) {
		t.Errorf("got %+v, %v", scrape, err)
	}
	sent, err := Tokenizer{client, dialect.LlamaCpp, true}.Tokenize(t.Context(), []byte(`{"model":"d","messages":[]}`))
	if err != nil || string(sent) != `{"add_special":true,"content":"","model":"d"}` {
		t.Errorf("sent %s, %v", sent, err)
	}
}
