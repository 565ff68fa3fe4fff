package tokenpool

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"warmpath/assets"
	"warmpath/assets/demo"
	"warmpath/tokenpool/native"
)

func TestCompletions(t *testing.T) {
	encoder := demoEncoder(t, "")
	pool := start(t, Options{}, one(demoFolder(t)))
	f := func(body string, want ...string) {
		t.Helper()
		batch, _, err := encoder.EncodeBatch(Completion, []byte(body))
		check(t, err)
		var got []string
		for _, ids := range batch {
			got = append(got, encoder.Decode(ids))
		}
		result := tokenize(t, pool, Request{Kind: Completion, Body: []byte(body)})
		if !slices.Equal(got, want) || !result.Exact || !slices.Equal(result.IDs, batch[0]) || result.Count != len(slices.Concat(batch...)) {
			t.Errorf("%s gave %q and %+v, want %q", body, got, result, want)
		}
	}
	f(`{"prompt":"the cache"}`, "<|begin|>the cache")
	f(`{"prompt":"x","prompt":"last","add_special_tokens":false}`, "last")
	f("\ufeff"+`{"prompt":""}`, "<|begin|>")
	f(`{"prompt":["one","","two three"]}`, "<|begin|>one", "<|begin|>", "<|begin|>two three")
	f(`{"prompt":[104,105]}`, "hi")
	f(`{"prompt":[[104],[105,33]]}`, "h", "i!")
	f(`{"prompt":[104,105,33],"truncate_prompt_tokens":2}`, "i!")
	f(`{"prompt":["a the cache","of the"],"truncate_prompt_tokens":2}`, "<|begin|> cache", "<|begin|> the")
	f(`{"prompt":"a the cache","truncate_prompt_tokens":2,"truncation_side":"left"}`, " the cache")
	f(`{"prompt":"a the cache","truncate_prompt_tokens":2,"truncation_side":"right"}`, "<|begin|>a")
	f(`{"prompt":"a the cache","truncate_prompt_tokens":-1}`, "<|begin|>a the cache")
}

func TestTokenizerFileCannotTruncateOrPadAndTheConfigAddsTokens(t *testing.T) {
	files := demo.Files()
	files["tokenizer.json"] = []byte(`{"truncation":{"max_length":2,"strategy":"LongestFirst","stride":0},
		"padding":{"strategy":{"Fixed":99},"direction":"Right","pad_id":0,"pad_type_id":0,"pad_token":"!"},` + string(files["tokenizer.json"][1:]))
	files["tokenizer_config.json"] = []byte(`{"added_tokens_decoder":{"5":{"content":"<|end|>"},"9000":{"content":"<new>","special":true}}}`)
	encoder := must(NewEncoder(must(assets.Parse(files)), Model{}))
	defer encoder.Close()
	const text = "a the\x00cache<new>"
	ids := must(encoder.EncodeText(text))
	if encoder.Decode(ids[len(ids)-1:]) != "<new>" || !slices.Equal(ids[:len(ids)-1], must(demoEncoder(t, "").EncodeText("a the\x00cache"))) {
		t.Errorf("got %v", ids)
	}
}

func TestEngineSettingsReachTheTemplate(t *testing.T) {
	dir := demoFolder(t)
	template := write(t, t.TempDir(), "t", "{{ messages[0].content }} {{ mode }} {{ eos_token }}")
	encoder := must(OpenEncoder(Model{Path: dir, ChatTemplate: template, ContentFormat: "openai", TemplateKwargs: map[string]any{"mode": 1}}))
	defer encoder.Close()
	for kwargs, mode := range map[string]string{`null`: "1", `{"mode":null}`: "1", `{"mode":2.0}`: "2.0"} {
		got := must(encoder.Render(Chat, fmt.Appendf(nil, `{"messages":[{"role":"user","content":"x"}],"chat_template_kwargs":%s}`, kwargs)))[0]
		if want := "[{'type': 'text', 'text': 'x'}] " + mode + " <|end|>"; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

// FuzzRequest checks that no body crashes the library, and that slicing changes no id.
func FuzzRequest(f *testing.F) {
	encoder := demoEncoder(f, "")
	for _, probe := range probes {
		f.Add([]byte(probe.body), probe.kind == Chat)
	}
	f.Add(chat(prose(1, 3000), "b"), true)
	f.Add([]byte(`{"messages":[{"role":"developer","content":[{"type":"image_url"},"x"]}],"continue_final_message":true,"add_generation_prompt":false}`), true)
	f.Add([]byte(`{"prompt":[[1],[2]],"truncate_prompt_tokens":0}`), false)
	f.Add([]byte(strings.Repeat("[", 1000)), true)
	f.Fuzz(func(t *testing.T, body []byte, isChat bool) {
		kind := Completion
		if isChat {
			kind = Chat
		}
		handles := native.OpenHandles()
		ids, err := encoder.Encode(kind, body)
		if native.OpenHandles() != handles || strings.Contains(fmt.Sprint(err), "panicked") {
			t.Fatalf("a handle leaked, or: %v", err)
		}
		hasOptions := strings.Contains(string(body), "_tokens")
		if err == nil && isChat && !hasOptions && !slices.Equal(ids, wholeIDs(encoder, body)) {
			t.Error("sliced ids differ from the whole text's")
		}
	})
}

func TestClosingAnEncoderUnderItsCallersIsSafe(t *testing.T) {
	encoder, err := OpenEncoder(Model{Path: demoFolder(t)})
	check(t, err)
	go encoder.Close()
	for err == nil {
		_, err = encoder.Encode(Completion, []byte(`{"prompt":"some words"}`))
	}
	if !errors.Is(err, errClosed) {
		t.Errorf("got %v", err)
	}
}
