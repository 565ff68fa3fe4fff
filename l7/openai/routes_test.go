package openai

import (
	"strings"
	"testing"
)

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

func TestSubPathsAndMethods(t *testing.T) {
	for request, want := range map[string]string{
		"POST /v1/responses/input_tokens": "input_tokens ", "POST /v1/responses/compact": "compact ",
		"DELETE /v1/responses/r": "responses r", "GET /v1/responses/r/input_items": "responses r",
		"GET /v1/responses/compact": "takes POST", "POST /v1/responses/r": "takes GET, DELETE",
		"POST /v1/videos/sync": "videos ", "GET /v1/videos/sync": "takes POST", "PUT /v1/videos": "takes POST, GET",
		"GET /v1/videos/v-1/content": "videos v-1", "DELETE /v1/videos/v_1": "videos v_1", "GET /v1/images/i/content": "images i",
		"POST /v1/videos/edits": "", "GET /v1/videos//content": "", "GET /v1/videos/../content": "", "GET /v1/videos/a/b/content": "",
		"POST /v1/audio/voices": "takes GET", "POST /v1/omni/sleep": "", "PUT /generate": "generate ",
	} {
		method, path, _ := strings.Cut(request, " ")
		got := ""
		if first, id := Find([]byte(path)); first != nil {
			route, ok := first.ForMethod([]byte(method))
			got = route.Name + " " + string(id)
			if !ok {
				got = "takes " + route.Methods()
			}
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", request, got, want)
		}
	}
}

func TestGuessPath(t *testing.T) {
	f := func(want string, bodies ...string) {
		t.Helper()
		for _, body := range bodies {
			if got := GuessPath([]byte(body)); got != want {
				t.Errorf("%s is taken for %s", body, got)
			}
		}
	}
	f("/v1/responses", `{"instructions":"i","input":"a"}`, `{"input":[{"role":"user","content":"a"}]}`,
		`{"input":"a","max_output_tokens":9}`, `{"previous_response_id":"r"}`, `{"input":"a","store":false}`)
	f("/v1/messages", `{"system":"s","messages":[]}`, `{"tools":[{"input_schema":{}}],"messages":[]}`,
		`{"messages":[{"content":"a"},{"content":[{"type":"tool_result"}]}]}`)
	f("/v1/embeddings", `{"input":"a"}`, `{"input":["a"]}`, `{"input":[[1]]}`, `{"input":[{"text":"a"}]}`)
	f("/v1/chat/completions", `{}`, `{"messages":[{"role":"system","content":[{"type":"text"}]}],"tools":[{"function":{}}]}`)
}
