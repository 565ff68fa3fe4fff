package openai

import "testing"

func TestFindTakesOnlyExactPaths(t *testing.T) {
	f := func(path, wantPath, wantID string) {
		t.Helper()
		got := ""
		route, id := Find([]byte(path))
		if route != nil {
			got = route.Path
		}
		if got != wantPath || string(id) != wantID {
			t.Errorf("%s is %q with id %q", path, got, id)
		}
	}
	f("/v1/chat/completions", "/v1/chat/completions", "")
	f("/v1/responses/resp_1", "/v1/responses/{id}", "resp_1")
	f("/v1/responses/resp_1/cancel", "/v1/responses/{id}/cancel", "resp_1")
	f("/v1/models/org/name", "/v1/models/{id}", "org/name")
	for _, path := range []string{
		"", "/sleep", "/v1/load_lora_adapter", "/v1/chat/completions/", "//v1/completions", "/V1/completions",
		"/v1/responses/..", "/v1/responses/../../sleep", "/v1/responses/%2e%2e%2fsleep", "/v1/responses/{id}", "/v1/responses//cancel",
	} {
		f(path, "", "")
	}
}

func TestInvocationsAreJudgedByTheirBody(t *testing.T) {
	route, _ := Find([]byte("/invocations"))
	for body, want := range map[string]string{
		`{"messages":[]}`: "chat", `{"prompt":"a"}`: "completions", `{"input":"a"}`: "embeddings",
		`{"query":"a"}`: "rerank", `{"text_1":"a"}`: "score", `{}`: "invocations",
	} {
		judged := route.Judge(decode(t, body))
		backed := judged.Backed(map[string]bool{"/invocations": true, "/v1/completions": true})
		if judged.Name != want || backed != (want == "completions" || want == "invocations") {
			t.Errorf("%s is judged %s, backed %v", body, judged.Name, backed)
		}
	}
}
