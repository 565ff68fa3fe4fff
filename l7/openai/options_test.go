package openai

import "testing"

func decoded(t *testing.T, members string) *Request {
	t.Helper()
	r := new(Request)
	if err := r.Decode([]byte("{" + members + "}")); err != nil {
		t.Fatal(err)
	}
	return r
}

func TestNeedsOneEngine(t *testing.T) {
	for members, want := range map[string]bool{
		`"prompt":"a"`: false, `"prompt":["a"]`: false, `"prompt":[1,2]`: false, `"prompt":[[1,2]]`: false,
		`"prompt":["a","b"]`: true, `"prompt":[[1],[2]]`: true,
		`"n":1`: false, `"n":null`: false, `"n":2`: true, `"n":"2"`: true, `"n":2.0`: true, `"n":2,"n":1`: false,
		`"sampling_params":{"n":1}`: false, `"sampling_params":{"n":3}`: true,
		`"use_beam_search":false`: false, `"use_beam_search":true`: true,
		`"prompt_embeds":"AA=="`: false, `"prompt_embeds":["AA==","AA=="]`: true, `"prompt_embeds":"AA==","prompt":"a"`: true,
		`"echo":false,"prompt_logprobs":null`: false, `"echo":true`: true, `"prompt_logprobs":0`: true,
		`"input":"a","tools":[{"type":"function"},{"type":"web_search"}]`: false,
		`"input":"a","tools":[{"type":"function"},{"type":"mcp"}]`:        true,
	} {
		if got := decoded(t, members).NeedsOneEngine(); got != want {
			t.Errorf("%s: got %t", members, got)
		}
	}
}

func TestPeerHintIsRemoved(t *testing.T) {
	for members, want := range map[string]string{
		`"custom_params":{"supernode_peer":"h:1","kept":1}`:            `{"custom_params":{"kept":1}}`,
		`"sampling_params":{"custom_params":{"supernode_peer":"h:1"}}`: `{"sampling_params":{"custom_params":{}}}`,
	} {
		if got := string(Rewrite([]byte("{" + members + "}"))); !decoded(t, members).Transfers || got != want {
			t.Errorf("%s became %s", members, got)
		}
	}
}
