package engine

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/coder/websocket"

	"warmpath/guards/polltest"
)

type answer struct {
	status int
	body   string
	err    error
}

// ask sends a POST, or a GET if there is no body. Headers come in pairs.
func ask(ctx context.Context, url, body string, headers ...string) answer {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, _ := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return answer{err: err}
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return answer{response.StatusCode, string(text), err}
}

func (a answer) want(t *testing.T, status int, pieces ...string) answer {
	t.Helper()
	if a.err != nil || a.status != status {
		t.Fatalf("status %d, error %v, want %d: %s", a.status, a.err, status, a.body)
	}
	for _, piece := range pieces {
		if !strings.Contains(a.body, piece) {
			t.Fatalf("no %s in %s", piece, a.body)
		}
	}
	return a
}

func (a answer) field(key string) string {
	var fields map[string]json.RawMessage
	_ = json.Unmarshal([]byte(a.body), &fields) // the caller's check fails on an empty result
	return string(fields[key])
}

var eventually = polltest.Eventually

// completion has 100 built-in tokens.
func completion(extra string) string {
	return `{"prompt":"` + strings.Repeat("abcd", 100) + `"` + extra + `}`
}

func TestCacheIsKeyedByPromptAdapterSaltAndRank(t *testing.T) {
	s := StartFor(t, Options{Adapters: []string{"lora"}, Ranks: 2})
	f := func(extra, rank string, cached int) {
		t.Helper()
		ask(t.Context(), s.URL+"/v1/completions", completion(extra), "X-data-parallel-rank", rank).
			want(t, 200, fmt.Sprintf(`"cached_tokens":%d}`, cached), `"prompt_tokens":100`)
	}
	f("", "0", 0)
	f("", "0", 96)
	f("", "1", 0)
	f(`,"cache_salt":"s"`, "0", 0)
	f(`,"model":"lora"`, "0", 0)
	f(`,"model":"nope","model":"lora"`, "0", 96)
	ask(t.Context(), s.URL+"/metrics", "").want(t, 200, `vllm:prefix_cache_hits_total{engine="0",model_name="demo"} 192`)
	if err := s.Restart(); err != nil {
		t.Fatal(err)
	}
	http.DefaultClient.CloseIdleConnections()
	f("", "0", 0)
}

func TestTimingFollowsTheModel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := New(Options{})
		for _, want := range []time.Duration{110 * time.Millisecond, 100400 * time.Microsecond} {
			start := time.Now()
			e.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("POST", "/v1/completions", strings.NewReader(completion(`,"max_tokens":5`))))
			if took := time.Since(start); took != want {
				t.Errorf("took %v, want %v", took, want)
			}
		}
	})
}

func TestRoutes(t *testing.T) {
	const chat = `"messages":[{"role":"user","content":[{"type":"text","text":"hi"}]}],"max_tokens":3`
	reply := Reply("hi", 3)
	servers := map[Flavor]*Server{}
	for _, flavor := range []Flavor{VLLM, SGLang, LlamaCpp} {
		servers[flavor] = StartFor(t, Options{Flavor: flavor, MaxModelLen: 64, Adapters: []string{"lora"}, Unmounted: []string{"/score"}})
	}
	for _, c := range []struct {
		flavor     Flavor
		path, body string
		status     int
		want       string
	}{
		{VLLM, "/v1/chat/completions", "\ufeff{" + chat + "}", 200, reply},
		{VLLM, "/v1/chat/completions", "{" + chat + `,"stream":true,"stream_options":{"include_usage":true}}`, 200, "}}\n\ndata: [DONE]\n\n"},
		{VLLM, "/v1/chat/completions", "{" + chat + `,"model":"x"}`, 404, "NotFoundError"},
		{VLLM, "/v1/chat/completions", "{", 400, "BadRequestError"},
		{VLLM, "/v1/completions", completion(""), 400, "maximum context length is 64"},
		{VLLM, "/v1/completions", `{"prompt":[[1,2,3]]}`, 200, `"prompt_tokens":3`},
		{VLLM, "/invocations", "{" + chat + "}", 200, reply},
		{VLLM, "/v1/messages", "{" + chat + "}", 200, reply},
		{VLLM, "/v1/messages", "{" + chat + `,"stream":true}`, 200, "event: message_stop"},
		{VLLM, "/v1/messages/count_tokens", "{" + chat + "}", 200, `{"input_tokens":6}`},
		{VLLM, "/v1/responses", `{"input":"hi","stream":true}`, 200, "event: response.incomplete"},
		{VLLM, "/v1/embeddings", `{"input":["a","b"]}`, 200, `"index":1`},
		{VLLM, "/v1/rerank", `{"query":"q","documents":["a"]}`, 200, "relevance_score"},
		{VLLM, "/v1/score", `{"text_1":"q","text_2":"a"}`, 200, `"score"`},
		{VLLM, "/score", `{"text_1":"q","text_2":"a"}`, 404, "Not Found"},
		{VLLM, "/classify", `{"input":"a"}`, 200, "probs"},
		{VLLM, "/tokenize", `{"prompt":"abcde"}`, 200, `"tokens":[1684234849,101]`},
		{VLLM, "/detokenize", `{"tokens":[1684234849,101]}`, 200, `"abcde"`},
		{VLLM, "/inference/v1/generate", `{"token_ids":[1],"sampling_params":{"max_tokens":1}}`, 200, "token_ids"},
		{VLLM, "/v1/models", "", 200, `"id":"lora","max_model_len":null,"object":"model","owned_by":"vllm","parent":"demo"`},
		{VLLM, "/openapi.json", "", 200, `"/v1/responses/{response_id}":{"get"`},
		{SGLang, "/generate", `{"text":"hi","sampling_params":{"max_new_tokens":3}}`, 200, reply},
		{SGLang, "/metrics", "", 200, "sglang:num_queue_reqs"},
		{SGLang, "/v1/loads", "", 200, "num_running_reqs"},
		{LlamaCpp, "/completion", `{"prompt":"hi","n_predict":3}`, 200, reply},
		{LlamaCpp, "/tokenize", `{"content":"e"}`, 200, "[101]"},
		{LlamaCpp, "/props", "", 200, `"n_ctx":64`},
	} {
		t.Run(string(c.flavor)+c.path, func(t *testing.T) {
			ask(t.Context(), servers[c.flavor].URL+c.path, c.body).want(t, c.status, c.want)
		})
	}
}

func TestAudioAndRealtime(t *testing.T) {
	s := StartFor(t, Options{})
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	file, _ := form.CreateFormFile("file", "a.wav")
	fmt.Fprint(file, "12345")
	form.Close()
	ask(t.Context(), s.URL+"/v1/audio/transcriptions", body.String(), "Content-Type", form.FormDataContentType()).want(t, 200, "5 bytes")

	conn, _, err := websocket.Dial(t.Context(), s.URL+"/v1/realtime", nil) //nolint:bodyclose // the connection owns the body
	if err != nil {
		t.Fatal(err)
	}
	if err := conn.Write(t.Context(), websocket.MessageText, []byte("echo")); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"session.created", "echo"} {
		if _, message, err := conn.Read(t.Context()); !strings.Contains(string(message), want) {
			t.Fatalf("read %q, %v; want %s", message, err, want)
		}
	}
	s.Close()
	if _, _, err := conn.Read(t.Context()); err == nil {
		t.Error("the session outlived its server")
	}
}

func TestResponsesStateIsLocal(t *testing.T) {
	a, b := StartFor(t, Options{}), StartFor(t, Options{})
	id := ask(t.Context(), a.URL+"/v1/responses", `{"input":"`+strings.Repeat("x", 200)+`"}`).want(t, 200).field("id")
	next, path := `{"input":"more","previous_response_id":`+id+`}`, "/v1/responses/"+strings.Trim(id, `"`)
	ask(t.Context(), a.URL+"/v1/responses", next).want(t, 200, `"cached_tokens":48`)
	ask(t.Context(), b.URL+"/v1/responses", next).want(t, 404)
	ask(t.Context(), b.URL+path, "").want(t, 404)
	ask(t.Context(), a.URL+path+"/cancel", "{}").want(t, 200)
	ask(t.Context(), a.URL+path, "").want(t, 200, "cancelled")
}

func TestAPIKey(t *testing.T) {
	s, strict := StartFor(t, Options{APIKey: "k"}), StartFor(t, Options{APIKey: "k", KeyEverywhere: true})
	ask(t.Context(), s.URL+"/v1/models", "").want(t, 401)
	ask(t.Context(), s.URL+"/v1/models", "", "Authorization", "Bearer k").want(t, 200)
	ask(t.Context(), s.URL+"/health", "").want(t, 200)
	ask(t.Context(), strict.URL+"/health", "").want(t, 401)
}

func TestFaultsChooseTheirRequests(t *testing.T) {
	s := StartFor(t, Options{})
	ask(t.Context(), s.URL+"/sim/faults", `{"status":503,"skip":1,"count":2,"delay":"1ms"}`).want(t, 200)
	for _, status := range []int{200, 503, 503, 200} {
		ask(t.Context(), s.URL+"/health", "").want(t, 200)
		ask(t.Context(), s.URL+"/v1/completions", completion("")).want(t, status)
	}
	if s.Count() != 4 || len(s.Seen("/health")) != 4 || string(s.Last().Body) != completion("") {
		t.Errorf("records: %+v", s.Requests())
	}
	for _, bad := range []string{`{"stauts":503}`, `{"status":7}`, `{"delay":"soon"}`} {
		ask(t.Context(), s.URL+"/sim/faults", bad).want(t, 400, "bad fault")
	}

	s = StartFor(t, Options{})
	s.Inject(Fault{Reused: true, Reset: true})
	ask(t.Context(), s.URL+"/v1/completions", completion("")).want(t, 200)
	eventually(t, "a reused connection is reset", func() bool { return ask(t.Context(), s.URL+"/v1/completions", completion("")).err != nil })
}

func TestStreamFaults(t *testing.T) {
	s := StartFor(t, Options{})
	url, body := s.URL+"/v1/completions", completion(`,"stream":true`)
	s.Inject(Fault{Count: 1, Cut: true, AfterTokens: 3})
	if a := ask(t.Context(), url, body); a.err == nil || strings.Count(a.body, "data:") != 3 {
		t.Errorf("cut: %+v", a)
	}
	s.Inject(Fault{Count: 1, FloodBytes: 1 << 20})
	if a := ask(t.Context(), url, body).want(t, 200, "[DONE]"); len(a.body) < 1<<20 || s.FloodedBytes() < 1<<20 {
		t.Errorf("a flood of %d bytes", len(a.body))
	}

	answers := make(chan answer)
	stalled := func(ctx context.Context) {
		count := s.Count()
		go func() { answers <- ask(ctx, url, body) }()
		eventually(t, "the stream starts", func() bool { return s.Count() > count && s.Last().Status == 200 })
	}
	lift := s.Inject(Fault{Stall: true, AfterTokens: 1})
	ctx, leave := context.WithCancel(t.Context())
	stalled(ctx)
	leave()
	<-answers
	eventually(t, "the engine sees the client leave", func() bool { return s.Last().Aborted && s.Inflight() == 0 })
	stalled(t.Context())
	lift()
	(<-answers).want(t, 200, "[DONE]")

	s.Inject(Fault{Stall: true})
	stalled(t.Context())
	s.Close()
	if a := <-answers; a.err == nil {
		t.Errorf("a killed engine's stream ended properly: %+v", a)
	}
}

func TestSequentialTransferNeedsTheExactParameters(t *testing.T) {
	link := new(Link)
	prefill, decode := StartFor(t, Options{Role: Prefill, Link: link}), StartFor(t, Options{Role: Decode, Link: link})
	params := ask(t.Context(), prefill.URL+"/v1/completions", completion(`,"kv_transfer_params":{"do_remote_decode":true}`)).field("kv_transfer_params")
	second := func(params string) answer {
		return ask(t.Context(), decode.URL+"/v1/completions", completion(`,"kv_transfer_params":`+params))
	}
	second(strings.Replace(params, `,"tp_size":1`, "", 1)).want(t, 500)
	second(params).want(t, 200)
	if !decode.Last().Transferred {
		t.Error("the transfer is not on record")
	}
	second(params).want(t, 500)
}

func TestConcurrentTransferNeedsBothLegs(t *testing.T) {
	link := new(Link)
	prefill := StartFor(t, Options{Flavor: SGLang, Role: Prefill, Link: link})
	decode := StartFor(t, Options{Flavor: SGLang, Role: Decode, Link: link})
	ask(t.Context(), decode.URL+"/v1/completions", completion(`,"bootstrap_host":"h","bootstrap_room":9.2e18`)).want(t, 400)

	body, first := completion(`,"bootstrap_host":"h","bootstrap_room":9223372036854775807`), make(chan answer, 1)
	go func() { first <- ask(t.Context(), prefill.URL+"/v1/completions", body) }()
	eventually(t, "the prefill leg waits", func() bool { return prefill.Last().PromptTokens > 0 })
	if prefill.Loads()[0].QueriedTokens != 0 {
		t.Error("prefill began without the decode leg")
	}
	ask(t.Context(), decode.URL+"/v1/completions", body).want(t, 200, `"completion_tokens":16`)
	(<-first).want(t, 200, `"completion_tokens":1,`)
}

func FuzzBodies(f *testing.F) {
	for _, seed := range []string{completion(""), `{"messages":[{"content":[{}]}],"stream":true}`, `{"input":[[1]],"query":1,"documents":[]}`,
		`{"token_ids":[-1]}`, `{"prompt":[],"max_tokens":9223372036854775807}`, `null`} {
		f.Add(seed)
	}
	e := New(Options{Timing: Fast(), MaxModelLen: 256, NoRecords: true})
	f.Fuzz(func(t *testing.T, body string) {
		for _, r := range e.mounted {
			w := httptest.NewRecorder()
			e.ServeHTTP(w, httptest.NewRequest(r.method, r.path, strings.NewReader(body)))
			if w.Code >= 500 {
				t.Errorf("%s: status %d", r.path, w.Code)
			}
		}
	})
}
