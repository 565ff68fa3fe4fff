//go:build real

package real

import (
	"testing"

	"warmpath/tokenpool"
)

// checkAgentTokens compares our counts for Messages and Responses requests with the usage that vLLM reports.
func checkAgentTokens(t *testing.T, vllm *server) {
	encoder, err := tokenpool.OpenEncoder(tokenpool.Model{Path: installed(t, "WARMPATH_MODEL"), ChatTemplate: here(t, "testdata/tools.jinja")})
	if err != nil {
		t.Fatal(err)
	}
	defer encoder.Close()
	for _, c := range []struct {
		kind       tokenpool.Kind
		path, body string
	}{
		{tokenpool.Messages, "/v1/messages", `{"max_tokens":1,"thinking":{"type":"disabled"},"messages":[{"role":"user","content":"Hi"},{"role":"system","content":"Be kind."}]}`},
		{tokenpool.Messages, "/v1/messages", `{"max_tokens":1,"system":[{"type":"text","text":"x-anthropic-billing-header: cch=1;"},{"type":"text","text":"Be brief."}],
			"tools":[{"name":"ls","description":"Lists.","input_schema":{"properties":{"path":{"type":"string"}}}}],"messages":[{"role":"user","content":"What is here?"},
			{"role":"assistant","content":[{"type":"thinking","thinking":"Look."},{"type":"tool_use","id":"c","name":"ls","input":{"path":"é"}}]},
			{"role":"user","content":[{"type":"tool_result","tool_use_id":"c","content":[{"type":"text","text":"a.go"}]},{"type":"text","text":"Go on."}]}]}`},
		{tokenpool.Responses, "/v1/responses", `{"max_output_tokens":1,"input":"Hi"}`},
		{tokenpool.Responses, "/v1/responses", `{"max_output_tokens":1,"instructions":"Be brief.",
			"tools":[{"type":"function","name":"ls","parameters":{"type":"object"},"strict":false},{"type":"custom","name":"patch"},{"type":"web_search"}],
			"input":[{"type":"message","role":"developer","content":[{"type":"input_text","text":"Ask first."}]},{"role":"user","content":"What is here?"},
			{"type":"reasoning","summary":[],"content":[{"type":"reasoning_text","text":"Look."}]},{"type":"function_call","call_id":"c","name":"ls","arguments":"{}"},
			{"type":"function_call_output","call_id":"c","output":"a.go"},{"type":"custom_tool_call","call_id":"d","name":"patch","input":"+x"},
			{"type":"custom_tool_call_output","call_id":"d","output":"Done."}]}`},
	} {
		var reply struct {
			Usage struct {
				Input   int `json:"input_tokens"`
				Read    int `json:"cache_read_input_tokens"`
				Written int `json:"cache_creation_input_tokens"`
			}
		}
		ok(t, call(vllm.URL+c.path, withField(c.body, "model", model))).Decode(&reply)
		ids, err := encoder.Encode(c.kind, []byte(c.body))
		if want := reply.Usage.Input + reply.Usage.Read + reply.Usage.Written; err != nil || len(ids) != want {
			t.Errorf("%s\ngot %d tokens (%v), want %d", c.body, len(ids), err, want)
		}
	}
}
