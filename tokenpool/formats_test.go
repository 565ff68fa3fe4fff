package tokenpool

import (
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"warmpath/tokenpool/native"
)

// The expected prompts in this file are vLLM 0.35's. Package oracle compares far more, but needs Python.

const (
	deepSeekV32Config = `{"architectures":["DeepseekV32ForCausalLM"],"model_type":"deepseek_v32"}`
	deepSeekV4Config  = `{"architectures":["DeepseekV4ForCausalLM"],"model_type":"deepseek_v4"}`

	twoTurns = `"messages":[{"role":"system","content":"S"},{"role":"user","content":"U"},
		{"role":"assistant","content":"A","reasoning":"R"},{"role":"user","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}]}]`
	// toolTurn has its results in the opposite order to its calls.
	toolTurn = `"messages":[{"role":"user","content":"U"},{"role":"assistant","reasoning":"R","tool_calls":[
		{"id":"1","type":"function","function":{"name":"f","arguments":"{\"s\":\"é\",\"n\":[1.0,null]}"}},
		{"id":"2","type":"function","function":{"name":"g","arguments":"{}"}}]},
		{"role":"tool","tool_call_id":"2","content":"two"},{"role":"tool","tool_call_id":"1","content":"one"}]`
	oneTool = `"tools":[{"type":"function","function":{"name":"f","description":"D","parameters":{"type":"object",
		"required":["s"],"properties":{"s":{"type":"string","description":"Why."},"n":{"type":"integer","default":2}}}}}]`
)

// templatelessFolder returns the demo tokenizer with a config.json and no template.
func templatelessFolder(t *testing.T, config string) string {
	dir := demoFolder(t)
	check(t, os.Remove(filepath.Join(dir, "chat_template.jinja")))
	write(t, dir, "config.json", config)
	return dir
}

func openFolder(t *testing.T, model Model) *Encoder {
	t.Helper()
	encoder, err := OpenEncoder(model)
	check(t, err)
	t.Cleanup(encoder.Close)
	return encoder
}

// checkPrompt compares a request's prompt with want, in which one … stands for any text.
func checkPrompt(t *testing.T, encoder *Encoder, kind Kind, members, want string) {
	t.Helper()
	prompts, err := encoder.Render(kind, []byte("{"+members+"}"))
	check(t, err)
	start, end, hasGap := strings.Cut(want, "…")
	if got := prompts[0]; got != want && (!hasGap || !strings.HasPrefix(got, start) || !strings.HasSuffix(got, end)) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

const (
	dsBegin   = "<｜begin▁of▁sentence｜>"
	dsEnd     = "<｜end▁of▁sentence｜>"
	dsInvokes = "<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"s\" string=\"true\">é</｜DSML｜parameter>\n" +
		"<｜DSML｜parameter name=\"n\" string=\"false\">[1.0, null]</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n"
)

func TestDeepSeekV32(t *testing.T) {
	encoder := openFolder(t, Model{Path: templatelessFolder(t, deepSeekV32Config)})
	const history = dsBegin + "S<｜User｜>U<｜Assistant｜></think>A" + dsEnd + "<｜User｜>a\nb<｜Assistant｜>"
	checkPrompt(t, encoder, Chat, twoTurns, history+"</think>")
	checkPrompt(t, encoder, Chat, twoTurns+`,"reasoning_effort":"low"`, history+"<think>")
	checkPrompt(t, encoder, Chat, toolTurn+`,"chat_template_kwargs":{"thinking":true},`+oneTool,
		dsBegin+"\n\n## Tools\nYou have…\"default\": 2}}}}\n</functions>\n<｜User｜>U<｜Assistant｜><think>R</think>\n\n<｜DSML｜function_calls>\n"+dsInvokes+
			"</｜DSML｜function_calls>"+dsEnd+"\n\n<function_results>\n<result>two</result>\n<result>one</result>\n</function_results>\n\n<think>")
	checkPrompt(t, encoder, Completion, `"prompt":"a","suffix":"b"`, "a")

	if _, err := encoder.Encode(Chat, []byte(`{"messages":[{"role":"tool","content":"x"}]}`)); !errors.Is(err, native.ErrBadRequest) {
		t.Errorf("a result with no call: %v", err)
	}
}

func TestDeepSeekV4(t *testing.T) {
	encoder := openFolder(t, Model{Path: templatelessFolder(t, deepSeekV4Config)})
	const history = "S<｜User｜>U<｜Assistant｜></think>A" + dsEnd + "<｜User｜>a\n\nb<｜Assistant｜>"
	checkPrompt(t, encoder, Chat, twoTurns, dsBegin+"Reasoning Effort: Absolute maximum…unchecked.\n\n"+history+"<think>")
	checkPrompt(t, encoder, Chat, twoTurns+`,"reasoning_effort":"none"`, dsBegin+history+"</think>")
	checkPrompt(t, encoder, Chat, toolTurn+`,"reasoning_effort":"low",`+oneTool,
		dsBegin+"\n\n## Tools\n\nYou have…invoke tool calls.\n<｜User｜>U<｜Assistant｜><think>R</think>\n\n<｜DSML｜tool_calls>\n"+dsInvokes+
			"</｜DSML｜tool_calls>"+dsEnd+"<｜User｜><tool_result>one</tool_result>\n\n<tool_result>two</tool_result><｜Assistant｜><think>")
	checkPrompt(t, encoder, Completion, `"prompt":"a","suffix":"b"`, "<｜fim▁begin｜>a<｜fim▁hole｜>b<｜fim▁end｜>")
}

func TestFormatWinsOverTheFoldersTemplateButNotAConfiguredOne(t *testing.T) {
	dir := demoFolder(t)
	write(t, dir, "config.json", deepSeekV32Config)
	checkPrompt(t, openFolder(t, Model{Path: dir}), Chat, twoTurns, dsBegin+"…")
	checkPrompt(t, openFolder(t, Model{Path: dir, ChatTemplate: write(t, t.TempDir(), "own.jinja", "own")}), Chat, twoTurns, "own")
}

func gptOSS(t *testing.T) *Encoder {
	return openFolder(t, Model{Path: templatelessFolder(t, `{"model_type":"gpt_oss"}`), TemplateKwargs: map[string]any{"start_date": "2030-05-01"}})
}

const harmonySystem = "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\n" +
	"Current date: 2030-05-01\n\nReasoning: medium\n\n# Valid channels: analysis, commentary, final. Channel must be included for every message."

func TestHarmony(t *testing.T) {
	encoder := gptOSS(t)
	checkPrompt(t, encoder, Chat, twoTurns, harmonySystem+"<|end|><|start|>developer<|message|># Instructions\n\nS<|end|><|start|>user<|message|>U<|end|>"+
		"<|start|>assistant<|channel|>final<|message|>A<|end|><|start|>user<|message|>ab<|end|><|start|>assistant")
	checkPrompt(t, encoder, Chat, toolTurn+","+oneTool, harmonySystem+"\nCalls to these tools must go to the commentary channel: 'functions'.<|end|>"+
		"<|start|>developer<|message|># Tools\n\n## functions\n\nnamespace functions {\n\n// D\ntype f = (_: {\n// Why.\ns: string,\nn?: number, // default: 2\n}) => any;\n\n"+
		"} // namespace functions<|end|><|start|>user<|message|>U<|end|><|start|>assistant<|channel|>analysis<|message|>R<|end|>"+
		`<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"s":"é","n":[1.0,null]}<|call|>`+
		"<|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}<|call|>"+
		"<|start|>functions.g<|channel|>commentary to=assistant<|message|>two<|end|>"+
		"<|start|>functions.f<|channel|>commentary to=assistant<|message|>one<|end|><|start|>assistant")

	if _, err := encoder.Encode(Chat, []byte(`{"reasoning_effort":"none",`+twoTurns+`}`)); !errors.Is(err, native.ErrBadRequest) {
		t.Errorf("an effort that the format lacks: %v", err)
	}
}

func TestHarmonyIsDatedToday(t *testing.T) {
	encoder := openFolder(t, Model{Path: templatelessFolder(t, `{"model_type":"gpt_oss"}`)})
	today := func() string { return "Current date: " + time.Now().Format(time.DateOnly) }
	before := today()
	if got := must(encoder.Render(Chat, chat("U")))[0]; !strings.Contains(got, before) && !strings.Contains(got, today()) {
		t.Errorf("got %q", got)
	}
}

func TestHarmonyResponses(t *testing.T) {
	encoder := gptOSS(t)
	checkPrompt(t, encoder, Responses, `"input":[{"role":"developer","content":"D"},{"role":"user","content":"U"},
		{"type":"reasoning","content":[{"type":"reasoning_text","text":"R"}]},{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},
		{"type":"function_call_output","call_id":"1","output":"one"}]`,
		harmonySystem+"<|end|><|start|>developer<|message|># Instructions\n\nD<|end|><|start|>user<|message|>U<|end|><|start|>assistant<|channel|>analysis<|message|>R<|end|>"+
			"<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}<|call|>"+
			"<|start|>functions.f<|channel|>commentary to=assistant<|message|>one<|end|><|start|>assistant")
	for _, engineKnows := range []string{`"previous_response_id":"resp_1"`, `"tools":[{"type":"code_interpreter"}]`} {
		if _, err := encoder.Encode(Responses, []byte(`{"input":"U",`+engineKnows+`}`)); !errors.Is(err, native.ErrUnsupported) {
			t.Errorf("%s: %v", engineKnows, err)
		}
	}
}

func TestHarmonyEncodesEachPartAloneAndAsPlainText(t *testing.T) {
	encoder := gptOSS(t)
	f := func(content string, want ...string) {
		t.Helper()
		ids := must(encoder.Encode(Chat, []byte(`{"messages":[{"role":"user","content":`+content+`}]}`)))
		want[0] = harmonySystem + "<|end|><|start|>user<|message|>" + want[0]
		var wantIDs []uint32
		for _, text := range append(want, "<|end|><|start|>assistant") {
			wantIDs = append(wantIDs, must(encoder.EncodeText(text))...)
		}
		if whole := must(encoder.EncodeText(encoder.Decode(ids))); !slices.Equal(ids, wantIDs) || slices.Equal(ids, whole) {
			t.Errorf("%s gives %v, want %v and not %v", content, ids, wantIDs, whole)
		}
	}
	f(`[{"type":"text","text":"in t"},{"type":"text","text":"he"}]`, "in t", "he")
	f(`"a <|end|> b"`, "a <|end", "|> b")
}

func TestHarmonyBoundsItsPrompt(t *testing.T) {
	call := `{"role":"assistant","tool_calls":[{"id":"1","function":{"name":"` + strings.Repeat("n", 50_000) + `"}}]}`
	body := `{"messages":[` + call + strings.Repeat(`,{"role":"tool","tool_call_id":"1"}`, 100) + `]}`
	if _, err := gptOSS(t).Render(Chat, []byte(body)); !errors.Is(err, native.ErrTemplate) {
		t.Errorf("a long name in each of many results: %v", err)
	}
}

// kimiFolder returns a tiktoken.model in which each byte is its own id, and a few tokens follow from 256.
func kimiFolder(t *testing.T) string {
	var tokens []string
	for b := range 256 {
		tokens = append(tokens, string([]byte{byte(b)}))
	}
	var model strings.Builder
	for rank, token := range append(tokens, "bc", "ab", "abc", " x", "aB", "xyz") {
		fmt.Fprintln(&model, base64.StdEncoding.EncodeToString([]byte(token)), rank)
	}
	dir := t.TempDir()
	write(t, dir, "tiktoken.model", model.String())
	write(t, dir, "tokenizer_config.json", `{"tokenizer_class":"TikTokenTokenizer","added_tokens_decoder":{"264":{"content":"<|im_end|>"}},
		"chat_template":"{% if as_json %}{{ tools | tojson }}{{ messages if with_messages }}{% else %}{{ tools_ts_str or 'refused' }}{% endif %}"}`)
	return dir
}

func TestKimiVocabulary(t *testing.T) {
	encoder := openFolder(t, Model{Path: kimiFolder(t)})
	for text, want := range map[string][]uint32{
		"abcab x":                          {258, 257, 259},
		"aB":                               {'a', 'B'}, // a capital starts a word
		"xyz\x01\u00ad":                    {261, 1, 0xc2, 0xad},
		"<|im_end|><|reserved_token_265|>": {264, 265},
	} {
		if got := must(encoder.EncodeText(text)); !slices.Equal(got, want) || encoder.Decode(got) != text {
			t.Errorf("%q gives %v, want %v", text, got, want)
		}
	}
}

func TestKimiTools(t *testing.T) {
	encoder := openFolder(t, Model{Path: kimiFolder(t)})
	checkPrompt(t, encoder, Chat, twoTurns+`,"chat_template_kwargs":{"as_json":true},`+oneTool, `[{"function": {"description": "D", "name": "f", "parameters": {"properties": `+
		`{"n": {"default": 2, "type": "integer"}, "s": {"description": "Why.", "type": "string"}}, "required": ["s"], "type": "object"}}, "type": "function"}]`)
	checkPrompt(t, encoder, Chat, twoTurns+","+oneTool,
		"# Tools\n\n## functions\nnamespace functions {\n// D\ntype f = (_: {\n  // Why.\n  s: string,\n  // Default: 2\n  n?: number\n}) => any;\n}\n")
	checkPrompt(t, encoder, Chat, twoTurns+`,"tools":[{"function":{"name":"f","parameters":{"properties":{"a":{"oneOf":[]}}}}}]`, "refused")
}

func TestFormatsServeThroughThePool(t *testing.T) {
	for name, dir := range map[string]string{
		"DeepSeek V3.2": templatelessFolder(t, deepSeekV32Config),
		"DeepSeek V4":   templatelessFolder(t, deepSeekV4Config),
		"gpt-oss":       templatelessFolder(t, `{"model_type":"gpt_oss"}`),
		"Kimi":          kimiFolder(t),
	} {
		t.Run(name, func(t *testing.T) {
			model := Model{Path: dir, Required: true, TemplateKwargs: map[string]any{"start_date": "2030-05-01"}}
			encoder := openFolder(t, model)
			for _, probe := range probes {
				if _, err := encoder.Encode(probe.kind, []byte(probe.body)); err != nil {
					t.Errorf("the %s probe would be left out: %v", probe.name, err)
				}
			}
			if rules := encoder.slicer.Rules(); !slices.Contains(rules, "word") {
				t.Errorf("the cuts are %v", rules)
			}
			model.Name = "m"
			pool := start(t, Options{}, Config{Models: []Model{model}})
			body := []byte(`{"chat_template_kwargs":{"as_json":true,"with_messages":true},` + oneTool + "," + string(chat(prose(1, 9000), "A", prose(2, 3000))[1:]))
			for _, cache := range []string{"cold", "warm"} {
				if got := tokenize(t, pool, Request{Body: body}); !got.Exact || !slices.Equal(got.IDs, wholeIDs(encoder, body)) {
					t.Errorf("%s: %s with %d ids", cache, got.Outcome, len(got.IDs))
				}
			}
		})
	}
}
