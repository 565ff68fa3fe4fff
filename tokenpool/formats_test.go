package tokenpool

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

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
