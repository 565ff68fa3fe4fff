package tokenpool

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

type remoteFunc func(ctx context.Context, body []byte) ([]byte, error)

func (f remoteFunc) Tokenize(ctx context.Context, body []byte) ([]byte, error) { return f(ctx, body) }

// engineWith answers /tokenize with an encoder's ids.
func engineWith(encoder *Encoder) remoteFunc {
	return func(_ context.Context, body []byte) ([]byte, error) {
		kind := Completion
		if strings.Contains(string(body), `"messages"`) {
			kind = Chat
		}
		ids, err := encoder.Encode(kind, body)
		return must(json.Marshal(map[string]any{"tokens": ids})), err
	}
}

func answering(answer string) remoteFunc {
	return func(context.Context, []byte) ([]byte, error) { return []byte(answer), nil }
}

func TestEngineIsSentOnlyWhatBearsOnThePrompt(t *testing.T) {
	pool := start(t, Options{}, Config{})
	f := func(kind Kind, body, want string) {
		t.Helper()
		var got, wanted any
		check(t, json.Unmarshal([]byte(want), &wanted))
		result := tokenize(t, pool, Request{Kind: kind, Body: []byte(body), Remote: remoteFunc(func(_ context.Context, sent []byte) ([]byte, error) {
			return []byte(`{"count":2,"tokens":[7,8]}`), json.Unmarshal(sent, &got)
		})})
		if !reflect.DeepEqual(got, wanted) || result.Outcome != OutcomeRemote || result.Count != 2 || !slices.Equal(result.IDs, []uint32{7, 8}) {
			t.Errorf("sent %v and got %+v", got, result)
		}
	}
	f(Chat, `{"model":"alias","messages":[1],"tools":null,"stream":true,"reasoning_effort":"low"}`, `{"model":"m","messages":[1],"reasoning_effort":"low"}`)
	const shaping = `"messages":[1],"tools":[2],"tool_choice":"none","parallel_tool_calls":false,"response_format":{"type":"json_object"},"thinking":{}}`
	f(Chat, `{"max_tokens":9,`+shaping, `{"model":"m",`+shaping)
	f(Completion, `{"prompt": "a","messages":[1],"kv_transfer_params":{}}`, `{"model":"m","prompt":"a","content":"a","add_special":true}`)
	f(Completion, `{"prompt":[7,8]}`, `null`)
}

func TestRemoteFailuresFallBack(t *testing.T) {
	pool := start(t, Options{}, Config{})
	f := func(want Outcome, body string, remote remoteFunc) {
		t.Helper()
		if result := tokenize(t, pool, Request{Kind: Completion, Body: []byte(body), Remote: remote}); result.Outcome != want || result.Exact || result.Count == 0 {
			t.Errorf("got %+v, want %s", result, want)
		}
	}
	for _, answer := range []string{``, `{"tokens":[]}`, `{"tokens":[-1]}`, `{"tokens":"x"}`, `[`} {
		f(OutcomeRemoteError, `{"prompt":"a"}`, answering(answer))
	}
	f(OutcomeRemoteError, `{"prompt":"a"}`, func(context.Context, []byte) ([]byte, error) { return nil, errors.New("404") })
	f(OutcomeUnsupported, `{"prompt":["a","b"]}`, answering(`{"tokens":[1]}`))
	f(OutcomeUnsupported, `{"prompt":"a","truncate_prompt_tokens":1}`, answering(`{"tokens":[1]}`))
	f(OutcomeUnsupported, `{"prompt":"a","suffix":"b"}`, answering(`{"tokens":[1]}`))
	f(OutcomeTooLarge, fmt.Sprintf(`{"prompt":%q}`, strings.Repeat("a", maxRemoteBytes)), answering(`{"tokens":[1]}`))
}

func TestHungEngineCostsTheBudgetAndABoundedNumberOfCalls(t *testing.T) {
	pool := start(t, Options{RemoteCalls: 2}, Config{Budget: 5 * time.Millisecond})
	release := make(chan struct{})
	hung := remoteFunc(func(context.Context, []byte) ([]byte, error) { <-release; return nil, errors.New("late") })
	for _, want := range []Outcome{OutcomeRemoteDeadline, OutcomeRemoteDeadline, OutcomeRemoteBusy} {
		if result := tokenize(t, pool, Request{Body: chat("hi"), Remote: hung}); result.Outcome != want {
			t.Errorf("got %s, want %s", result.Outcome, want)
		}
	}
	close(release)
	eventually(t, "the calls end", func() bool { return len(pool.remoteSlots) == 0 })
}

func TestVerify(t *testing.T) {
	pool := start(t, Options{}, one(demoFolder(t)))
	same := engineWith(demoEncoder(t, ""))
	f := func(want string, remote remoteFunc) {
		t.Helper()
		mismatch, err := pool.Verify(t.Context(), "m", remote)
		if got := fmt.Sprint(mismatch, " ", err); !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	f("<nil> <nil>", same)
	f("<nil> <nil>", func(ctx context.Context, body []byte) ([]byte, error) {
		if strings.Contains(string(body), "messages") {
			return nil, errors.New("text only")
		}
		return same(ctx, body)
	})
	f(`token 1 of the chat probe is 1590 "<|turn|>" here and 1589 "<|end|>" at the engine`, engineWith(demoEncoder(t, "<|begin|><|end|>")))
	f(`here and absent at the engine`, engineWith(demoEncoder(t, "<|begin|>")))
	f(`token 0 of the text probe is 1588 "<|begin|>" here and 4000000000 "" at the engine`, answering(`{"tokens":[4000000000]}`))
	f("<nil> no probe could be compared", answering(`{}`))
}

func FuzzRemote(f *testing.F) {
	f.Add(chat("hi"), `{"tokens":[1,2]}`, false)
	f.Add([]byte(`{"prompt":"\ud800","add_special_tokens":false}`), `{"tokens":[{"id":1}]}`, true)
	f.Fuzz(func(t *testing.T, body []byte, answer string, completion bool) {
		request := Request{Body: body, Remote: answering(answer)}
		if completion {
			request.Kind = Completion
		}
		if ids, err := askEngine(t.Context(), request); (err == nil) != (len(ids) > 0) {
			t.Errorf("got %v and %v", ids, err)
		}
	})
}
