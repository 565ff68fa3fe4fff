package openai

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/bytedance/sonic"

	"warmpath/scheduler/prefix"
)

func decode(t testing.TB, body string) *Request {
	t.Helper()
	r := new(Request)
	if err := r.Decode([]byte(body)); err != nil {
		t.Fatalf("%s: %v", body, err)
	}
	return r
}

func TestSonicIsNotFallingBack(t *testing.T) {
	if sonic.APIKind != sonic.UseSonicJSON {
		t.Fatal("this version of sonic doesn't support this version of Go, and uses encoding/json instead")
	}
}

func TestDecodeReadsAsPythonDoes(t *testing.T) {
	f := func(body, want string) {
		t.Helper()
		r := decode(t, body)
		if got := fmt.Sprintf("%s %v %d %d", r.Model, r.Stream, r.MaxOutputTokens, r.Batch); got != want {
			t.Errorf("%s: got %q, want %q", body, got, want)
		}
	}
	f(`{"model":"a","stream":true,"max_tokens":7}`, "a true 7 0")
	f("\xef\xbb\xbf {\r\n\t\"model\" : \"a\"\r\n}\n", "a false 0 0")
	f(`{"model":"a","model":"b","stream":true,"stream":null}`, "b false 0 0")
	f(`{"Model":"a","mod\u0065l":"org\/b","STREAM":true}`, "org/b false 0 0")
	f(`{"t":NaN,"x":{"y":[-Infinity,Infinity,"\ud800"]},"model":"a"}`, "a false 0 0")
	f(`{"stream":"True","max_tokens":"12","max_completion_tokens":null}`, " true 12 0")
	f(`{"max_tokens":5,"max_completion_tokens":9.0}`, " false 9 0")
	f(`{"max_tokens":-1,"sampling_params":{"max_new_tokens":3}}`, " false 3 0")
	f(`{"prompt":["a","b"]}`, " false 0 2")
	f(`{"prompt":[[1],[2],[3]]}`, " false 0 3")
	f(`{"prompt":[1,2]}`, " false 0 0")
}

var malformedBodies = map[string]string{
	``:                                 "empty",
	`["SECRET"]`:                       "not a JSON object",
	`{"a":"SECRET"`:                    "ends too soon at byte 13",
	`{"a":"SECRET`:                     "not closed at byte 5",
	`{"a":["SECRET",]}`:                "expected a value at byte 15",
	`{"a":"SECRET",}`:                  "expected a key",
	`{"a" "SECRET"}`:                   "colon",
	`{"a":"SECRET" "b":1}`:             "comma",
	`{"a":01}`:                         "comma",
	`{"a":tru}`:                        "expected a value",
	`{"a":"SECRET"}{}`:                 "follows",
	`{"a":["SECRET\q"]}`:               "invalid escape at byte 13",
	`{"a":"SECRET\u12"}`:               "invalid escape",
	"{\"a\":\"SECRET\n\"}":             "line break",
	`{"model":["SECRET"]}`:             "must be a string",
	`{"a":` + strings.Repeat("[", 1e6): "nested more than",
}

func TestDecodeNamesTheFaultWithoutQuotingThePrompt(t *testing.T) {
	for body, want := range malformedBodies {
		err := new(Request).Decode([]byte(body))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%.40s: got %v, want %q", body, err, want)
		}
	}
}

func TestToolsAndThinking(t *testing.T) {
	f := func(tools, thinking bool, members ...string) {
		t.Helper()
		for _, m := range members {
			if r := decode(t, "{"+m+"}"); r.Tools != tools || r.Thinking != thinking {
				t.Errorf("%s: tools %v, thinking %v", m, r.Tools, r.Thinking)
			}
		}
	}
	f(true, false, `"tools":[{}]`, `"functions":[{}]`, `"extra_body":{"tools":[{}]}`)
	f(false, true, `"reasoning_effort":"xhigh"`, `"reasoning":{"effort":"low"}`, `"enable_thinking":true`,
		`"thinking":true`, `"thinking":{"type":"enabled","budget_tokens":9}`, `"extra_body":{"thinking":true}`,
		`"chat_template_kwargs":{"enable_thinking":true}`, `"chat_template_kwargs":"{\"thinking\": true}"`,
		`"extra_body":{"chat_template_kwargs":"{\"enable_thinking\":true}"}`)
	f(false, false, `"tools":[]`, `"tools":[{}],"tools":null`, `"reasoning_effort":"none"`, `"thinking":{"type":"disabled"}`,
		`"chat_template_kwargs":{"enable_thinking":true,"enable_thinking":false}`, `"chat_template_kwargs":"{\"x"`,
		`"messages":[{"thinking":true}]`)
}

func sum(t testing.TB, body string) (uint64, uint64) {
	t.Helper()
	var b prefix.Builder
	r := decode(t, body)
	r.Hash(&b, r.Model)
	return b.Chain().Sum(), b.Chain().Anchor()
}

func TestCanonicalText(t *testing.T) {
	const base = `{"model":"m","tools":[{"z":"é","a":1}],"messages":[{"role":"user","content":"a/é😀\n\"<"}]}`
	want, anchor := sum(t, base)
	for _, same := range []string{
		`{"messages": [ {"content": "a\/\u00E9\ud83d\ude00\u000a\u0022\u003c", "role": "user"} ], "tools": [ {"z": "\u00e9", "a": 1} ], "model": "m"}`,
		strings.Replace(base, `"a/é😀\n\"<"`, `[{"text":"a/é😀\n\"<","type":"text","cache_control":{"type":"ephemeral"}}]`, 1),
		strings.Replace(base, `"role"`, `"name":null,"tool_calls":[],"content":"replaced","role"`, 1),
		strings.Replace(base, `"model"`, `"messages":[{"role":"user"}],"temperature":1,"stream":true,"model"`, 1),
	} {
		if got, _ := sum(t, same); got != want {
			t.Errorf("%s is not recognised", same)
		}
	}
	for _, change := range [][2]string{
		{`"m"`, `"n"`}, {`"model"`, `"cache_salt":"s","model"`}, {`"z":"é","a":1`, `"a":1,"z":"é"`},
		{`"user"`, `"system"`}, {`\n`, `\\n`}, {`"role"`, `"name":"x","role"`}, {`"model"`, `"system":"s","model"`},
	} {
		if got, _ := sum(t, strings.Replace(base, change[0], change[1], 1)); got == want {
			t.Errorf("changing %s to %s made no difference", change[0], change[1])
		}
	}
	next := strings.TrimSuffix(base, "]}") + `,{"role":"assistant","content":"b"},{"role":"user","content":"c"}]}`
	if got, nextAnchor := sum(t, next); got == want || nextAnchor != anchor {
		t.Error("the next turn must have a new sum and the same anchor")
	}
	var b prefix.Builder
	if decode(t, base).Conversation(&b) != decode(t, strings.Replace(next, `"m"`, `"n"`, 1)).Conversation(&b) {
		t.Error("the conversation's hash changed with its turn or its model")
	}
}

func TestMediaCountsByDigestNotByLength(t *testing.T) {
	image := func(data string) string {
		return `{"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"` + strings.Repeat(data, 1e5) + `"}}]}]}`
	}
	a, _ := sum(t, image("a"))
	if b, _ := sum(t, image("b")); a == b {
		t.Error("two images have one chain")
	}
	if size := decode(t, image("a")).Hash(new(prefix.Builder), ""); size.Media != 1 || size.TextBytes > 100 {
		t.Errorf("size is %+v", size)
	}
	if size := decode(t, `{"prompt":[1, 22, 333]}`).Hash(new(prefix.Builder), "m"); size != (Size{IDs: 3}) {
		t.Errorf("size of three ids is %+v", size)
	}
}

func TestRewriteLeavesTheRestAlone(t *testing.T) {
	f := func(body, want string, edits ...Edit) {
		t.Helper()
		if got := string(Rewrite([]byte(body), edits...)); got != want {
			t.Errorf("%s\n got %s\nwant %s", body, got, want)
		}
	}
	model := Edit{Key: "model", Value: Quote("b")}
	f("\xef\xbb\xbf{ \"z\":1.0 , \"mod\\u0065l\" : \"a\" ,\"a\":{\"model\":\"a\"} }\n",
		"\xef\xbb\xbf{ \"z\":1.0 , \"mod\\u0065l\" : \"b\" ,\"a\":{\"model\":\"a\"} }\n", model)
	f(`{ }`, `{"model":"b" }`, model)
	f(`{"a":1}`, `{"a":1}`, Edit{Key: "b", Value: []byte("1"), IfPresent: true})
	f(`{"kv_transfer_params":{},"a":1,"bootstrap_room":9}`, `{"a":1}`)
	f(`{"sampling_params":{"extra_args":{"kv_transfer_params":1,"k":2}}}`, `{"sampling_params":{"extra_args":{"k":2}}}`)
	f(`{"kv_transfer_params":1,"a":NaN}`, `{"kv_transfer_params":2,"a":NaN}`, Edit{Key: "kv_transfer_params", Value: []byte("2")})
}

func FuzzDecode(f *testing.F) {
	for body := range malformedBodies {
		f.Add([]byte(body[:min(len(body), 100)]))
	}
	f.Add([]byte(`{"model":"m","tools":[{"a": "\u00e9"}],"messages":[{"role":"user","content":[{"type":"image"},"x"]}],"bootstrap_room":1}`))
	f.Add([]byte(`{"prompt":[[1,2]],"chat_template_kwargs":"{\"thinking\":1}","vllm_xargs":{"kv_transfer_params":1e5}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		var r Request
		var want map[string]json.RawMessage
		err, theirErr := r.Decode(body), json.Unmarshal(body, &want)
		if err != nil {
			if theirErr == nil && want != nil && !strings.Contains(err.Error(), "must be a string") && len(body) < maxDepth {
				t.Fatalf("refused valid JSON: %v", err)
			}
			return
		}
		r.Hash(new(prefix.Builder), r.Model)
		edited := Rewrite(body, Edit{Key: "added", Value: []byte("1")})
		var again Request
		if err := again.Decode(edited); err != nil || again.Transfers || again.Model != r.Model {
			t.Fatalf("rewrote to %s: %v", edited, err)
		}
		if theirErr != nil {
			if !bytes.Contains(body, []byte("NaN")) && !bytes.Contains(body, []byte("Infinity")) && !bytes.HasPrefix(body, byteOrderMark) {
				t.Fatalf("accepted invalid JSON: %v", theirErr)
			}
			return
		}
		var model string
		if json.Unmarshal(want["model"], &model) == nil && utf8.Valid(body) && !strings.ContainsRune(model, utf8.RuneError) && model != r.Model {
			t.Fatalf("model is %q, want %q", r.Model, model)
		}
		var got map[string]json.RawMessage
		if want["added"] = []byte("1"); !r.Transfers && (json.Unmarshal(edited, &got) != nil || !reflect.DeepEqual(got, want)) {
			t.Fatalf("rewrote to %s", edited)
		}
	})
}

func BenchmarkDecodeAndHash(b *testing.B) {
	for _, kb := range []int{2, 100, 1000} {
		b.Run(fmt.Sprint(kb, "KB"), func(b *testing.B) {
			message := `{"role":"user","content":"` + strings.Repeat(`Some words, and a \"quoted\" one, on a line of ordinary length.\n`, 15) + `"},`
			body := []byte(`{"model":"m","stream":true,"messages":[` + strings.Repeat(message, kb) + `{"role":"user","content":"?"}]}`)
			var r Request
			var chain prefix.Builder
			b.SetBytes(int64(len(body)))
			b.ReportAllocs()
			for b.Loop() {
				if err := r.Decode(body); err != nil {
					b.Fatal(err)
				}
				r.Hash(&chain, r.Model)
			}
		})
	}
}
