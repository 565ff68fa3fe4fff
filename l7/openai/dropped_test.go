package openai

import (
	"strings"
	"testing"

	"warmpath/scheduler/prefix"
)

// An upgrade hands chains over, so these sums are those that the released version computes.
func TestPromptsWithNothingToDropKeepTheirHashes(t *testing.T) {
	f := func(wantSum, wantAnchor uint64, body string) {
		t.Helper()
		if got, anchor := sum(t, body); got != wantSum || anchor != wantAnchor {
			t.Errorf("%s: got %#x and %#x", body, got, anchor)
		}
	}
	f(0xfa5981a02f8b9dab, 0x7347f40fc8d0279, `{"model":"m","tools":[{"type":"function","function":{"name":"f","parameters":{"properties":{"cache_control":{"type":"string"}}}}}],"messages":[{"role":"system","content":"s"},{"role":"user","name":"n","content":[{"type":"text","text":"a"},{"type":"image_url","image_url":{"url":"u"}}]},{"role":"assistant","reasoning_content":"r","tool_calls":[{"id":"c","type":"function","function":{"name":"f","arguments":"{}"}}]},{"role":"tool","tool_call_id":"c","content":"x-anthropic-billing-header: kept"}]}`)
	f(0x4a7fd5bb0960667, 0xe57e777cb9d12aa7, `{"model":"m","system":[{"type":"text","text":"a"},{"type":"text","text":"b","cache_control":{"type":"ephemeral"}}],"messages":[{"role":"user","content":"q"},{"role":"assistant","content":[{"type":"thinking","thinking":"t"},{"type":"tool_use","id":"c","name":"f","input":{"type":"thinking","id":1,"signature":"s","index":2}}]},{"role":"user","content":[{"type":"tool_result","tool_use_id":"c","content":[{"type":"text","text":"r"}]}]}]}`)
	f(0x6d82a5ef022be4ff, 0x21d191fffd439e79, `{"model":"m","instructions":"i","input":[{"type":"message","role":"user","content":[{"type":"input_text","text":"q"}]},{"type":"reasoning","summary":[{"type":"summary_text","text":"t"}]},{"type":"function_call","call_id":"c","name":"f","arguments":"{}"},{"type":"function_call_output","call_id":"c","output":"r"},{"type":"item_reference","id":"x"}]}`)
	f(0x614bca7bc9d54ee1, 0x614bca7bc9d54ee1, `{"model":"m","input":"x-anthropic-billing-header: kept"}`)
	f(0xeaf17d3250b797c2, 0xeaf17d3250b797c2, `{"model":"m","cache_salt":"s","prompt":["a","","b"]}`)
}

func TestOnlyWhatReachesTheModelIsHashed(t *testing.T) {
	const billing = `x-anthropic-billing-header: cc_version=2.1; cch=5a1f3;`
	// Each body is hashed with and without what its « » enclose.
	f := func(same bool, bodies ...string) {
		t.Helper()
		for _, body := range bodies {
			before, rest, _ := strings.Cut(body, "«")
			part, after, _ := strings.Cut(rest, "»")
			with, _ := sum(t, before+part+after)
			if without, _ := sum(t, before+after); (with == without) != same {
				t.Errorf("%s: the same is %v", body, !same)
			}
		}
	}
	parts := func(list string) string { return `{"messages":[{"role":"assistant","content":[` + list + `]}]}` }
	f(true,
		`{"system":[«{"type":"text","text":"`+billing+`"},»{"type":"text","text":"a"},{"type":"text","text":"b"}]}`,
		`{"system":[{"type":"text","text":"a"}«,{"text":"`+billing+`\nmore","type":"text"}»]}`,
		`{"system":[{"type":"text","text":"`+billing+`«0»"}],"messages":[{"role":"user","content":"q"}]}`,
		`{"system":"«`+billing+`\\n\n»a"}`,
		`{"instructions":"«`+billing+`\n»a"}`,
		`{"messages":[{"content":"«`+billing+`\n»a","role":"system"}]}`,
		`{"messages":[«{"role":"system","content":"`+billing+`"},»{"role":"user","content":"q"}]}`,
		`{"messages":[{"role":"system","content":[«{"type":"text","text":"`+billing+`"},"`+billing+`",»{"type":"text","text":"a"}]}]}`,
		`{"tools":[ {"name":"a"}, { «"cache_control":{"type":"ephemeral"},» "name" : "\u0062", "x":[1, 2]}, {}, 1 ]}`,
		`{"tools":[{"name":"a"«,"cache_control":{"type":"ephemeral"}»}]}`,
		parts(`{"type":"thinking","thinking":"t"«,"signature":"s"»}`),
		parts(`«{"type":"redacted_thinking","data":"d"},»{"type":"text","text":"a"}`),
		parts(`{"type":"text","text":"a"«,"citations":[{"cited_text":"c"}]»}`),
		parts(`{"type":"tool_use","id":"c","name":"f","input":{}«,"caller":{"type":"direct"}»}`),
		parts(`{"type":"tool_result","tool_use_id":"c","content":"r"«,"is_error":false»}`),
		`{"messages":[{"role":"assistant","content":"a"«,"id":"m","annotations":[{"url":"u"}]»}]}`,
		`{"messages":[{"role":"assistant","tool_calls":[{"type":"function","id":"c"«,"index":0»}]}]}`,
		`{"messages":[{"role":"assistant","tool_calls":[{"function":{"name":"f"«,"parsed_arguments":{"a":1}»}}]}]}`,
		`{"input":[{«"type":"message","id":"m","status":"completed","phase":"commentary",»"role":"assistant","content":"a"}]}`,
		`{"input":[{"role":"assistant","content":[{"type":"output_text","text":"a"«,"annotations":[1],"logprobs":[1]»}]}]}`,
		`{"input":[{"type":"reasoning","content":[{"text":"t"}]«,"id":"r","summary":[{"text":"s"}],"encrypted_content":"e"»}]}`,
		`{"input":[{"type":"function_call","call_id":"c","name":"f","arguments":"{}"«,"id":"i","status":"completed"»}]}`,
		`{"input":[{"type":"function_call_output","call_id":"c","output":"r"«,"id":"i"»}]}`)
	f(false,
		`{"messages":[{"role":"system","content":"s"},{"role":"user","content":"«`+billing+`\n»a"}]}`,
		`{"system":"s","messages":[{"role":"user","content":"«`+billing+`\n»a"}]}`,
		`{"system":"`+billing+`\na«b»"}`,
		`{"tools":[{"input_schema":{"a":1«,"cache_control":1»}}]}`,
		parts(`{"type":"thinking","thinking":"t«u»"}`),
		parts(`{"type":"tool_use","id":"c«d»"}`),
		parts(`{"type":"tool_use","input":{"a":1«,"id":1»}}`),
		parts(`{"type":"text","text":"a"«,"source_lang_code":"de"»}`),
		`{"input":[{"type":"reasoning","content":[],"summary":[{"text":"s«t»"}]}]}`,
		`{"input":[{"type":"function_call","call_id":"c«d»"}]}`,
		`{"input":[{"type":"item_reference","id":"a«b»"}]}`)
}

func TestStringInputIsTheFirstMessageOfAResponse(t *testing.T) {
	var first, next prefix.Builder
	opening := decode(t, `{"instructions":"i","input":"q"}`)
	opening.InputIsMessage = true
	opening.Hash(&first, "m")
	decode(t, `{"instructions":"i","input":[{"role":"user","content":[{"type":"input_text","text":"q"}]},{"role":"assistant","content":"a"}]}`).Hash(&next, "m")
	if first.Chain().Sum() != next.Chain().Anchor() || first.Chain().AnchorBlocks() == 0 {
		t.Error("the next turn does not start with the first")
	}
}

func TestConversationName(t *testing.T) {
	f := func(members, want string, wantShared bool) {
		t.Helper()
		if name, shared := decode(t, "{"+members+"}").ConversationName(); name != want || shared != wantShared {
			t.Errorf("%s: got %q, %v", members, name, shared)
		}
	}
	f(`"metadata":{"user_id":"{\"device_id\":\"d\",\"account_uuid\":\"\",\"session_id\":\"s\"}"},"prompt_cache_key":"k"`, "s", false)
	f(`"metadata":{"user_id":"user_d_account__session_s"}`, "s", false)
	f(`"metadata":{"user_id":"a person"},"prompt_cache_key":"k"`, "k", true)
	f(`"metadata":{"user_id":"{\"session_id\":\"s"}`, "", false)
	f(`"metadata":[1],"prompt_cache_key":7`, "", false)
}
