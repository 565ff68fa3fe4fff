package dialect

import (
	"testing"

	"warmpath/guards/admission"
	"warmpath/l7/openai"
)

const low, normal, high = admission.Low, admission.Normal, admission.High

func decode(t *testing.T, body string) *openai.Request {
	t.Helper()
	r := new(openai.Request)
	if err := r.Decode([]byte(body)); err != nil {
		t.Fatal(err)
	}
	return r
}

func TestHeaderPriority(t *testing.T) {
	f := func(class admission.Priority, header, body string, want int64) {
		t.Helper()
		if got := HeaderPriority(class, []byte(header), decode(t, body)); got != want {
			t.Errorf("%s with %q and %s: got %d, want %d", class, header, body, got, want)
		}
	}
	f(high, "", `{}`, -1)
	f(normal, "", `{}`, 0)
	f(low, "", `{}`, 1)
	f(low, "-100", `{}`, 1)
	f(low, "", `{"priority":-100}`, 1)
	f(high, "7", `{"priority":9}`, 7)
	f(high, "soon", `{"priority":9}`, 9)
	f(normal, "99999999999", `{}`, 1<<31-1)
}

func TestPriorityEdits(t *testing.T) {
	route, _ := openai.Find([]byte("/v1/chat/completions"))
	f := func(kind Make, info string, class admission.Priority, body, want string) {
		t.Helper()
		flags := parseSGLangFlags([]byte(info))
		edits := kind.Dialect().PriorityEdits(&flags, class, route, decode(t, body))
		if got := string(openai.Rewrite([]byte(body), edits...)); got != want || body == want && edits != nil {
			t.Errorf("%s %s, %s with %s: got %s by %d edits, want %s", kind, info, class, body, got, len(edits), want)
		}
	}
	f(VLLM, ``, high, `{}`, `{}`)
	f(VLLM, ``, low, `{"priority":0}`, `{}`)
	f(VLLM, ``, low, `{"priority":"-5"}`, `{}`)
	f(VLLM, ``, low, `{"priority":-5.0}`, `{}`)
	f(VLLM, ``, low, `{"priority":5}`, `{"priority":5}`)
	f(Other, ``, low, `{"priority":5}`, `{}`)

	const (
		off         = `{"enable_priority_scheduling":false,"schedule_low_priority_values_first":true}`
		highFirst   = `{"enable_priority_scheduling":true,"default_priority_value":null}`
		lowFirst    = `{"enable_priority_scheduling":true,"schedule_low_priority_values_first":true}`
		withDefault = `{"enable_priority_scheduling":true,"default_priority_value":50}`
	)
	f(SGLang, off, high, `{}`, `{}`)
	f(SGLang, off, high, `{"priority":5}`, `{}`)
	f(SGLang, highFirst, high, `{}`, `{"priority":2}`)
	f(SGLang, highFirst, normal, `{"priority":99}`, `{"priority":1}`)
	f(SGLang, highFirst, normal, `{"priority":-3}`, `{"priority":-3}`)
	f(SGLang, highFirst, low, `{"priority":-3}`, `{}`)
	f(SGLang, lowFirst, high, `{"priority":-99}`, `{"priority":-2}`)
	f(SGLang, lowFirst, high, `{"priority":3}`, `{"priority":3}`)
	f(SGLang, withDefault, low, `{}`, `{"priority":49}`)
	f(SGLang, withDefault, high, `{"priority":true}`, `{"priority":51}`)

	route, _ = openai.Find([]byte("/v1/decisions"))
	f(SGLang, highFirst, high, `{}`, `{}`)
}
