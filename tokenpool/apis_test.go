package tokenpool

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/assets/demo"
	"warmpath/tokenpool/native"
)

// showsAll is a template that prints what a conversion decides.
const showsAll = `{% if tools is not none %}tools{{ tools | map(attribute='function') | list | tojson }} {% endif %}` +
	`{% for m in messages %}<{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}>{{ '(' + m.reasoning + ')' if m.reasoning }}{{ m.content }}` +
	`{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}{{ '<go>' if add_generation_prompt }}{{ reasoning_effort }}`

func encoderWithTemplate(t *testing.T, template string) *Encoder {
	t.Helper()
	dir := t.TempDir()
	if err := errors.Join(demo.Write(dir), os.WriteFile(filepath.Join(dir, "chat_template.jinja"), []byte(template), 0o600)); err != nil {
		t.Fatal(err)
	}
	encoder, err := OpenEncoder(Model{Path: dir})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(encoder.Close)
	return encoder
}

func TestMessagesAndResponsesBecomeVLLMsChat(t *testing.T) {
	const (
		reminded = `{"system":"A","messages":[{"role":"user","content":"Hi"},{"role":"system","content":"B"}],"thinking":{"type":"disabled"}}`
		// strict refuses a later system message, and ignores the reasoning effort.
		strict = `{% for m in messages %}{{ raise_exception('late') if m.role == 'system' and not loop.first }}<{{ m.role }}>{{ m.content }}{% endfor %}` +
			`{{ '!' if reasoning_effort == 'low' }}`
	)
	encoders := map[bool]*Encoder{false: encoderWithTemplate(t, showsAll), true: encoderWithTemplate(t, strict)}
	for name, c := range map[string]struct {
		kind       Kind
		strict     bool
		body, want string
		err        error
	}{
		"Claude Code": {kind: Messages,
			body: `{"system":[{"type":"text","text":"x-anthropic-billing-header: cch=1;"},{"type":"text","text":"A"},{"type":"text","text":"B"}],
				"tools":[{"name":"ls","input_schema":{}}],"output_config":{"effort":"high"},"messages":[{"role":"user","content":"Hi"},
				{"role":"assistant","content":[{"type":"thinking","thinking":"Hm"},{"type":"tool_use","id":"c","name":"ls","input":{"p":"é"}}]},
				{"role":"user","content":[{"type":"text","text":"Next"},{"type":"tool_result","tool_use_id":"c","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}]}]}]}`,
			want: `tools[{"name": "ls", "description": null, "parameters": {"type": "object"}}] <system>AB<user>Hi` +
				`<assistant>(Hm){"arguments": {"p": "é"}, "name": "ls"}<tool c>a` + "\n" + `b<user>Next<go>high`},
		"a reminder stays":      {kind: Messages, body: reminded, want: "<system>A<user>Hi<system>B<go>none"},
		"a reminder must merge": {kind: Messages, strict: true, body: reminded, want: "<system>AB<user>Hi!"},
		"no tools on Messages":  {kind: Messages, body: `{"tools":[],"messages":[{"role":"user","content":"Hi"}]}`, want: "tools[] <user>Hi<go>"},
		"no tools on chat":      {kind: Chat, body: `{"tools":[],"messages":[{"role":"user","content":"Hi"}]}`, want: "<user>Hi<go>"},
		"a document":            {kind: Messages, body: `{"messages":[{"role":"user","content":[{"type":"document"}]}]}`, err: native.ErrBadRequest},
		"Codex": {kind: Responses,
			body: `{"instructions":"A","reasoning":{"effort":"low"},"tools":[{"type":"web_search"},
				{"type":"namespace","name":"n","description":"","tools":[{"type":"function","name":"ls","strict":false}]}],
				"input":[{"role":"developer","content":[{"type":"input_text","text":"B"}]},{"role":"user","content":"Hi"},
				{"type":"reasoning","summary":[],"content":[{"type":"reasoning_text","text":"Hm"}]},
				{"type":"function_call","call_id":"c","namespace":"n","name":"ls","arguments":"{}"},
				{"type":"custom_tool_call","call_id":"d","name":"patch","input":"x"},{"type":"function_call_output","call_id":"c","output":"a"}]}`,
			want: `tools[{"name": "n__ls", "description": null, "parameters": null, "strict": false}] <system>A` + "\n\n" + `B<user>Hi` +
				`<assistant>(Hm){"name": "n__ls", "arguments": {}}{"name": "patch", "arguments": {"input": "x"}}<tool c>a<go>low`},
		"an unfinished answer": {kind: Responses, want: "<user>Hi<assistant>He",
			body: `{"input":[{"role":"user","content":"Hi"},{"role":"assistant","status":"incomplete","content":[{"type":"output_text","text":"He"}]}]}`},
		"a name that would multiply": {kind: Responses, err: native.ErrUnsupported,
			body: `{"input":"Hi","tools":[{"type":"namespace","tools":[],"name":"` + strings.Repeat("n", 257) + `"}]}`},
		"a follow-up":       {kind: Responses, body: `{"input":"Hi","previous_response_id":"resp_1"}`, err: native.ErrUnsupported},
		"a stored prompt":   {kind: Responses, body: `{"input":"Hi","prompt":{"id":"p"}}`, err: native.ErrUnsupported},
		"an item reference": {kind: Responses, body: `{"input":[{"id":"msg_1"}]}`, err: native.ErrUnsupported},
		"a built-in's call": {kind: Responses, body: `{"input":[{"type":"web_search_call","id":"ws_1"}]}`, err: native.ErrUnsupported},
	} {
		prompts, err := encoders[c.strict].Render(c.kind, []byte(c.body))
		if got := strings.Join(prompts, ""); got != c.want || !errors.Is(err, c.err) {
			t.Errorf("%s:\n got %s, %v\nwant %s, %v", name, got, err, c.want, c.err)
		}
	}
}

func TestAnImageInAToolResultEndsTheExactPrefix(t *testing.T) {
	const body = `{"messages":[{"role":"user","content":[{"type":"tool_result","content":[{"type":"image","source":{"data":"AA"}}]}]}]}`
	if _, media, err := encoderWithTemplate(t, showsAll).EncodeBatch(Messages, []byte(body)); media != 1 || err != nil {
		t.Errorf("%d media were left out, with the error %v", media, err)
	}
}
