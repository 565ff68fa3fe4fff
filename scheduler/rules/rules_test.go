package rules

import "testing"

type headers map[string]string

func (h headers) Get(name string) []byte {
	if v, ok := h[name]; ok {
		return []byte(v)
	}
	return nil
}

func TestMatch(t *testing.T) {
	f := func(l List, facts Facts, want string) {
		t.Helper()
		if facts.Headers == nil {
			facts.Headers = headers{}
		}
		got := ""
		if r := l.Match(&facts); r != nil {
			got = r.Name
		}
		if got != want {
			t.Errorf("%+v matched %q, want %q", facts, got, want)
		}
	}
	small := Rule{Name: "small", MaxTokens: 100, Pool: "s"}
	large := Rule{Name: "large", MaxTokens: 1000, Pool: "l"}
	rest := Rule{Name: "rest", Pool: "l"}
	tooLong := Rule{Name: "too-long", MinTokens: 1001, Reject: true}
	refuse := Rule{Name: "refuse", Reject: true}

	f(List{small, large, tooLong}, Facts{Tokens: 100, Exact: true}, "small")
	f(List{small, large, tooLong}, Facts{Tokens: 101, Exact: true}, "large")
	f(List{small, large, tooLong}, Facts{Tokens: 1001, Exact: true}, "too-long")
	f(List{small}, Facts{Tokens: 101, Exact: true}, "")

	// Estimates take the larger pool and are never rejected.
	f(List{small, rest}, Facts{Tokens: 5}, "rest")
	f(List{tooLong, small, large}, Facts{Tokens: 5000}, "large")
	f(List{small, large, refuse}, Facts{Tokens: 5000}, "large")
	f(List{small, tooLong}, Facts{Tokens: 5000}, "")
	f(List{{Name: "long", MinTokens: 500, Pool: "l"}, small}, Facts{Tokens: 5}, "long")
	f(List{refuse, small}, Facts{Tokens: 5}, "refuse")

	yes, no := true, false
	l := List{
		{Name: "tools", Tools: &yes, Models: []string{"x"}},
		{Name: "team", Headers: map[string]string{"X-Team": "a", "X-Any": "*"}},
		{Name: "batch", Stream: &no, Thinking: &yes},
	}
	f(l, Facts{Model: "x", Tools: true}, "tools")
	f(l, Facts{Model: "y", Tools: true}, "")
	f(l, Facts{Headers: headers{"X-Team": "a", "X-Any": "1"}}, "team")
	f(l, Facts{Headers: headers{"X-Team": "b", "X-Any": "1"}}, "")
	f(l, Facts{Headers: headers{"X-Team": "a"}}, "")
	f(l, Facts{Thinking: true}, "batch")
	f(l, Facts{Thinking: true, Stream: true}, "")
}

func TestCanaryFollowsWeightsAndOnlyMovesOneWay(t *testing.T) {
	all := func(string) bool { return true }
	before, after := Alias{{Model: "old", Weight: 90}, {Model: "new", Weight: 10}}, Alias{{Model: "old", Weight: 70}, {Model: "new", Weight: 30}}
	onNew := 0
	for conversation := range uint64(10000) {
		if before.Choose(conversation, all) == "new" {
			onNew++
			if after.Choose(conversation, all) != "new" {
				t.Fatalf("conversation %d left the side whose weight rose", conversation)
			}
		}
	}
	if onNew < 900 || onNew > 1100 {
		t.Errorf("%d of 10000 conversations went to the 10%% side", onNew)
	}
	if got := (Alias{{Model: "old", Weight: 1}, {Model: "new", Weight: 0}}).Choose(1, func(m string) bool { return m == "new" }); got != "new" {
		t.Errorf("with old unavailable, chose %q", got)
	}
}
