package native

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"warmpath/assets/demo"
)

const hello = `{"messages":[{"role":"user","content":"Hello"}]}`

func render(template, body string) (string, error) {
	renderer, err := NewRenderer(RendererOptions{Template: template})
	if err != nil {
		return "", err
	}
	defer renderer.Close()
	thread, err := NewThread()
	if err != nil {
		return "", err
	}
	defer thread.Close()
	prompt, err := renderer.Render(thread, []byte(body))
	if err != nil {
		return "", err
	}
	defer prompt.Close()
	return string(prompt.Text), nil
}

// The expected values are vLLM 0.35's. Package oracle compares far more, but needs Python.
func TestRequestsAreReshapedAsInVLLM(t *testing.T) {
	f := func(template, members, want string) {
		t.Helper()
		if got, err := render(template, "{"+members+"}"); got != want || err != nil {
			t.Errorf("got %s (%v)\nwant %s", got, err, want)
		}
	}
	const parts = `"messages":[{"role":"user","content":[{"type":"text","text":"a"},{"type":"text","text":""},{"type":"text","text":"b"}]}]`
	f(`{{ messages[0].content }}`, parts, "a\nb")
	f(`{% for m in messages %}{% for p in m.content %}<{{ p.text }}>{% endfor %}{% endfor %}`, parts, "<a><><b>")
	f(`{{ messages|tojson }}`,
		`"messages":[{"tool_calls":[{"type":"function","function":{"name":"f","arguments":"{\"z\":1.0,\"a\":1,\"é\":1e-7}"},"id":"1"}],"role":"assistant","reasoning_content":"r"}]`,
		`[{"thinking": "r", "role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": {"arguments": {"z": 1.0, "a": 1, "é": 1e-07}, "name": "f"}, "type": "function"}], "reasoning": "r", "reasoning_content": "r"}]`)
	f(`{{ tools }}`, parts+`,"tools":[{"function":{"extra":1,"parameters":{"b":null,"a":"it's"},"name":"f"}}]`,
		`[{'type': 'function', 'function': {'name': 'f', 'description': None, 'parameters': {'b': None, 'a': "it's"}}}]`)
	f(`{{ messages }}`, `"messages":[{"role":"user","content":"u"},{"role":"developer","content":"d"},{"role":"system","content":"x-anthropic-billing-header: 1\ns"}]`,
		`[{'role': 'system', 'content': 'd\n\ns'}, {'role': 'user', 'content': 'u'}]`)
	f(`{{ enable_thinking }} {{ reasoning_effort }} {{ add_generation_prompt }}`, parts+`,"reasoning_effort":"none"`, "False none True")
	f(`{{ enable_thinking }}`, parts+`,"reasoning_effort":"high","chat_template_kwargs":{"enable_thinking":false}`, "False")
	const continued = `"messages":[{"role":"assistant","content":"Once "}],"continue_final_message":true,"add_generation_prompt":false`
	f(`{{ messages[0].content }}<end>`, continued, "Once ")
	f(`{{ messages[0].content|trim }}<end>`, continued, "Once")
}

func TestBadRequestsNameTheCause(t *testing.T) {
	deep := strings.Repeat("[", 1<<20)
	for body, want := range map[string]string{
		``:                              "not JSON",
		"\"\xff\"":                      "not UTF-8",
		`[]`:                            "the body must be an object",
		`{"messages":[]}`:               "messages is missing or empty",
		`{"messages":"x"}`:              "messages must be an array",
		`{"messages":[{}]}`:             "has no role",
		`{"tools":[{"function":{}}]}`:   "name is missing",
		`{"chat_template_kwargs":"{}"}`: "chat_template_kwargs must be an object",
		`{"continue_final_message":true,` + hello[1:]: "needs add_generation_prompt",
	} {
		if _, err := render("x", body); !errors.Is(err, ErrBadRequest) || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40s: %v, want %q", body, err, want)
		}
	}
	renderer, err := NewRenderer(RendererOptions{})
	if err != nil {
		t.Fatal(err)
	}
	defer renderer.Close()
	for _, prompt := range []string{`null`, `[]`, `[[]]`, `7`, `[-1]`, `[1.5]`, `[4294967296]`, `["a",1]`, `[[1],"a"]`} {
		if _, err := renderer.ReadCompletion(nil, []byte(`{"prompt":`+prompt+`}`)); !errors.Is(err, ErrBadRequest) {
			t.Errorf("the prompt %s: %v", prompt, err)
		}
	}
	for _, body := range []string{deep, withArguments(deep), withArguments(`{"a":1` + strings.Repeat("0", 40) + `}`)} {
		if _, err := render("x", body); !errors.Is(err, ErrUnsupported) {
			t.Errorf("%.90s: %v", body, err)
		}
	}
}

func withArguments(arguments string) string {
	quoted, _ := json.Marshal(arguments) // strings always encode
	return `{"messages":[{"role":"assistant","tool_calls":[{"function":{"arguments":` + string(quoted) + `}}]}]}`
}

const showArguments = `{{ messages[0].tool_calls[0].function.arguments|tojson }}`

func TestJSONIsReadAsInPython(t *testing.T) {
	for arguments, want := range map[string]string{
		`{"a":[NaN,-Infinity,-0,-0.0,1E2,1e999,123456789012345678901234567890]}`: `{"a": [NaN, -Infinity, 0, -0.0, 100.0, Infinity, 123456789012345678901234567890]}`,
		` {"a":1,"b":"\ud83d\ude42\/\u00e9","a":2} `:                             `{"a": 2, "b": "🙂/é"}`,
		"{\"a\":\"raw\nnewline\"}":                                               `{}`, `{"a":01}`: `{}`, `{"a":1,}`: `{}`, `{"a":"\x"}`: `{}`, `{"a":1} x`: `{}`,
	} {
		if got, err := render(showArguments, withArguments(arguments)); got != want || err != nil {
			t.Errorf("%s gave %s (%v), want %s", arguments, got, err, want)
		}
	}
}

// FuzzJSON compares our JSON reader with Go's, where Python agrees with Go.
func FuzzJSON(f *testing.F) {
	f.Add(`{"a":[1.5e3,-2,true,null,{}],"a\u0000":"` + strings.Repeat(`plain é \n\"\ud83d\ude42\ud800\u0041`, 9) + `"}`)
	f.Add(`[1.,"\u12"]`)
	renderer, err := NewRenderer(RendererOptions{Template: `{{ v|tojson }}`})
	if err != nil {
		f.Fatal(err)
	}
	defer renderer.Close()
	f.Fuzz(func(t *testing.T, text string) {
		body := `{"chat_template_kwargs":{"v":[` + text + `]},` + hello[1:]
		prompt, err := renderer.Render(nil, []byte(body))
		var got, want any
		if err == nil {
			defer prompt.Close()
		}
		switch {
		case !utf8.ValidString(text) || errors.Is(err, ErrUnsupported) || strings.ContainsAny(text, "NI"):
		case !json.Valid([]byte(body)):
			if err == nil {
				t.Error("accepted what is not JSON")
			}
		case json.Unmarshal([]byte("["+text+"]"), &want) == nil:
			if err != nil || json.Unmarshal(prompt.Text, &got) != nil || !reflect.DeepEqual(got, want) {
				t.Errorf("read %v (%v), want %v", got, err, want)
			}
		}
	})
}

const forever = `{% for a in range(10000) %}{% for b in range(10000) %}{% for c in range(10000) %}BODY{% endfor %}{% endfor %}{% endfor %}`

func inLoop(initial, body string) string {
	return `{% set ns = namespace(x=` + initial + `) %}` + strings.Replace(forever, "BODY", body, 1)
}

var runaways = map[string]string{
	"loop":              inLoop("0", ""),
	"output":            inLoop("0", "{{ messages }}"),
	"recursive macro":   `{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}`,
	"branching macro":   `{% macro m(n) %}{% if n %}{{ m(n-1) }}{{ m(n-1) }}{% endif %}{% endmacro %}{{ m(60) }}`,
	"recursive loop":    `{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}`,
	"doubling text":     inLoop("'ab'", "{% set ns.x = ns.x ~ ns.x %}"),
	"doubling list":     inLoop("[1]", "{% set ns.x = ns.x + ns.x %}"),
	"nesting list":      inLoop("[]", "{% set ns.x = [ns.x] %}"),
	"nesting tuple":     inLoop("[]", "{% set ns.x = (ns.x,) %}"),
	"nesting dict":      inLoop("[]", "{% set ns.x = dict(a=ns.x) %}"),
	"nesting namespace": inLoop("[]", "{% set ns.x = namespace(a=ns.x) %}"),
	"nesting slices":    inLoop("[1]", "{% set ns.x = ns.x[:]|map('abs') %}"),
	"cycle":             inLoop("0", "{% set ns.x = ns %}{{ ns == ns.x }}"),
	"shared lists":      `{% set x = 1 %}` + strings.Repeat(`{% set x = [x, x] %}`, 80) + `{{ x|pprint }}`,
	"shared tuples":     `{% set x = 1 %}` + strings.Repeat(`{% set x = (x, x) %}`, 80) + `{{ x|pprint }}`,
	"shared arguments":  `{% set x = 1 %}` + strings.Repeat(`{% set x = dict(a=x, b=x) %}`, 80) + `{{ x|pprint }}`,
	"deep by filters":   `{% set x = [1] %}` + strings.Repeat(`{% set x = x|batch(1)|batch(1)|batch(1)|batch(1) %}`, 15_000) + `{{ x|pprint }}`,
	"repeat":            `{% set n = 2**40 %}{{ 'a' * n }}`,
	"constant repeat":   `{{ 'a' * 90000000 }}`,
	"wide indent":       `{{ messages|tojson(indent=2**40) }}`,
	"wide margin":       `{{ 'a\nb'|indent(2**40) }}`,
	"wide padding":      `{{ 'a'.ljust(2**40) }}`,
	"wide format":       `{% set f = '%999999999999d' %}{{ f % 1 }}`,
	"wide filter":       `{{ '%999999999999d'|format(1) }}`,
	"wide by name":      `{% set f = '%(a)999999999999d' %}{{ f % {'a': 1} }}`,
	"wide str.format":   `{{ '{:999999999999}'.format(1) }}`,
	"long range":        `{{ range(2**40)|list }}`,
	"long chain":        `{{ a` + strings.Repeat("+a", 200_000) + ` }}`,
	"long negation":     `{{ ` + strings.Repeat("not ", 200_000) + `a }}`,
	"long elif":         `{% if a %}` + strings.Repeat("{% elif a %}", 50_000) + `{% endif %}`,
	"deep brackets":     `{{ ` + strings.Repeat("(", 1000) + ` }}`,
	"deep blocks":       strings.Repeat("{% if a %}", 50_000),
	"include":           `{% include "/etc/hostname" %}`,
}

func TestRunawayTemplatesFailWithoutHarm(t *testing.T) {
	for name, template := range runaways {
		t.Run(name, func(t *testing.T) {
			if text, err := render(template, hello); !errors.Is(err, ErrTemplate) || OpenHandles() != 0 {
				t.Errorf("got %d bytes and %v", len(text), err)
			}
		})
	}
}

func TestSchemaThatMakesATemplateRecurseFailsOnlyThatRequest(t *testing.T) {
	const template = `{% macro name(s) %}{% if s.type is string %}{{ s.type }}{% else %}{{ name({'type': s.type}) }}{% endif %}{% endmacro %}{{ name(tools[0].function.parameters) }}`
	for kind, want := range map[string]string{`"string"`: "string <nil>", `["string","null"]`: "recursion limit"} {
		text, err := render(template, `{"tools":[{"function":{"name":"f","parameters":{"type":`+kind+`}}}],`+hello[1:])
		if got := fmt.Sprint(text, " ", err); !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestEncodeAgreesWithTheBindingAndPassesNUL(t *testing.T) {
	tokenizer, err := NewTokenizer(demo.Files()["tokenizer.json"], TokenizerOptions{})
	if err != nil {
		t.Fatal(err)
	}
	defer tokenizer.Close()
	for _, text := range []string{"", demo.Corpus, "bad \xff\xc3 bytes"} {
		want, _ := tokenizer.Library().Encode(text, true)
		if got, err := tokenizer.Encode(nil, []byte(text), true); err != nil || !slices.Equal(got, want) {
			t.Errorf("%.20q: %d ids and %v, want %d ids", text, len(got), err, len(want))
		}
	}
	if got, err := tokenizer.Encode(nil, []byte("a\x00b"), false); err != nil || !slices.Equal(got, []uint32{'a', 0, 'b'}) {
		t.Errorf("got %v, %v", got, err)
	}
}

// panicky makes the library panic as it parses.
const panicky = `{"normalizer":{"type":"Precompiled","precompiled_charsmap":"AA=="},"model":{"type":"BPE","vocab":{},"merges":[]}}`

func TestDamagedTokenizerIsAnError(t *testing.T) {
	for content, want := range map[string]string{"": "EOF", panicky: "panicked", strings.Repeat(`{"model":`, 100_000): "recursion limit"} {
		if _, err := NewTokenizer([]byte(content), TokenizerOptions{}); !errors.Is(err, ErrTokenizer) || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20s: %v, want %q", content, err, want)
		}
	}
}

func FuzzTemplate(f *testing.F) {
	f.Add(string(demo.Files()["chat_template.jinja"]), hello)
	f.Add(`{% generation %}{{ messages[0].content.rsplit(None, 1)|tojson(indent=1) ~ 'é'.find('a', -3) % 2 }}{% endgeneration %}`, hello)
	f.Add(runaways["cycle"], hello)
	f.Fuzz(func(t *testing.T, template, body string) {
		if _, err := render(template, body); errors.Is(err, ErrTokenizer) || OpenHandles() != 0 {
			t.Errorf("%v, with %d handles left", err, OpenHandles())
		}
	})
}

func FuzzTokenizer(f *testing.F) {
	f.Add(panicky, "a")
	f.Add(`{"pre_tokenizer":{"type":"Metaspace","replacement":"▁"},"model":{"type":"BPE","byte_fallback":true,"vocab":{"a":0,"▁":1,"▁a":2},"merges":["▁ a"]}}`, "a b")
	f.Add(`{"model":{"type":"Unigram","unk_id":0,"vocab":[["?",0],["a",-1]]}}`, "ab")
	f.Fuzz(func(t *testing.T, content, text string) {
		tokenizer, err := NewTokenizer([]byte(content), TokenizerOptions{})
		if err == nil {
			_, err = tokenizer.Encode(nil, []byte(text), true)
			tokenizer.Close()
		}
		if err != nil && !errors.Is(err, ErrTokenizer) || OpenHandles() != 0 {
			t.Errorf("%v, with %d handles left", err, OpenHandles())
		}
	})
}
