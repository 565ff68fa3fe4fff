//go:build real

package real

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"sync"
	"testing"

	"warmpath/benchmarks/load"
	"warmpath/daemon/daemontest"
)

// A cutter gives an engine two addresses, and cuts a request's first response where its id says.
type cutter struct {
	urls []string
	// cut holds the ids of the requests whose first response has been cut.
	cut sync.Map
}

// unkept opens a connection for each request. llama.cpp may close a kept one as it is used again, and the
// cutter would then add a failure of its own.
var unkept = &http.Transport{DisableKeepAlives: true}

func newCutter(t *testing.T, engine string) *cutter {
	target, err := url.Parse(engine)
	if err != nil {
		t.Fatal(err)
	}
	c, plain := new(cutter), httputil.NewSingleHostReverseProxy(target)
	plain.Transport, plain.ErrorLog = unkept, log.New(io.Discard, "", 0)
	for range 2 {
		front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			id, halves := r.Header.Get("X-Request-Id"), 0
			if _, err := fmt.Sscanf(id, "cut-%d-", &halves); err != nil {
				plain.ServeHTTP(w, r)
			} else if _, again := c.cut.LoadOrStore(id, true); again {
				// The answer is named after this, and another engine's would have another name.
				r.Header.Set("X-Request-Id", "again-"+id)
				plain.ServeHTTP(w, r)
			} else {
				cutAfter(w, r, engine, halves)
			}
		}))
		t.Cleanup(front.Close)
		c.urls = append(c.urls, front.URL)
	}
	return c
}

// cutAfter passes on so many halves of events, and then drops the connection.
func cutAfter(w http.ResponseWriter, r *http.Request, engine string, halves int) {
	request, _ := http.NewRequestWithContext(r.Context(), r.Method, engine+r.URL.Path, r.Body)
	request.Header, request.ContentLength = r.Header, r.ContentLength
	if response, err := unkept.RoundTrip(request); err == nil {
		defer response.Body.Close()
		w.Header().Set("Content-Type", response.Header.Get("Content-Type"))
		for events := bufio.NewReader(response.Body); halves > 0; halves -= 2 {
			line, _ := events.ReadString('\n')
			blank, _ := events.ReadString('\n')
			if halves == 1 {
				line, blank = line[:len(line)/2], ""
			}
			_, _ = io.WriteString(w, line+blank)
			_ = http.NewResponseController(w).Flush()
		}
	}
	panic(http.ErrAbortHandler)
}

// A reading is what a client makes of a stream.
type reading struct {
	Reasoning, Content, Calls, Roles, Finishes string
	// Usage leaves out the cached tokens, which depend on earlier requests.
	Usage                 string
	Names, CallIDs, Ends  int
	Unasked, Unrecognised string
}

func readStream(body string) (r reading) {
	names := map[string]bool{}
	for event := range strings.SplitSeq(strings.TrimSuffix(body, "\n\n"), "\n\n") {
		var c struct {
			ID      string
			Created int
			Prompt  []int `json:"prompt_token_ids"`
			Timings any
			Usage   *struct {
				Prompt  int `json:"prompt_tokens"`
				Output  int `json:"completion_tokens"`
				Total   int `json:"total_tokens"`
				Details struct {
					Reasoning int `json:"reasoning_tokens"`
				} `json:"completion_tokens_details"`
			}
			Choices []struct {
				Text   string
				Finish string `json:"finish_reason"`
				IDs    []int  `json:"token_ids"`
				Prompt []int  `json:"prompt_token_ids"`
				Delta  struct {
					Role, Content, Reasoning string
					Calls                    []struct {
						Index    int
						ID       string
						Function struct{ Name, Arguments string }
					} `json:"tool_calls"`
				}
			}
		}
		if event == "data: [DONE]" {
			r.Ends++
			continue
		}
		if json.Unmarshal([]byte(strings.TrimPrefix(event, "data: ")), &c) != nil || r.Ends > 0 {
			r.Unrecognised += event
		}
		if names[c.ID] = true; c.Usage != nil {
			r.Usage += fmt.Sprint(*c.Usage)
		}
		for _, choice := range c.Choices {
			r.Reasoning, r.Content = r.Reasoning+choice.Delta.Reasoning, r.Content+choice.Delta.Content+choice.Text
			r.Roles, r.Finishes = r.Roles+choice.Delta.Role, r.Finishes+choice.Finish
			for _, call := range choice.Delta.Calls {
				if call.ID != "" {
					r.CallIDs++
					r.Calls += fmt.Sprint(" #", call.Index, " ")
				}
				r.Calls += call.Function.Name + call.Function.Arguments
			}
			if c.Prompt != nil || choice.Prompt != nil || choice.IDs != nil || c.Timings != nil && choice.Finish == "" {
				r.Unasked += event
			}
		}
	}
	r.Names = len(names)
	return r
}

// A script is a request whose answer is always the same, and has something of a kind.
type script struct {
	name, path, body string
	has              func(reading) bool
}

func hasContent(r reading) bool { return r.Content != "" }

func scriptedChat(answer, more string) string {
	quoted, _ := json.Marshal("Say «" + answer + "»")
	return `{"model":"smol","stream":true,"stream_options":{"include_usage":true},"messages":[{"role":"user","content":` + string(quoted) + "}]" + more + "}"
}

// plainScripts are for an engine with a scripted model. more is added to each chat.
func plainScripts(more string) []script {
	random := rand.New(rand.NewPCG(18, 0))
	prose := func() string { return strings.TrimSpace(load.Prose(random, 40)) }
	finishes := func(reason string) func(reading) bool {
		return func(r reading) bool {
			return r.Content != "" && r.Finishes == reason && !strings.Contains(r.Content, "never")
		}
	}
	return []script{
		{"plain", daemontest.ChatPath, scriptedChat(prose()+".\n\nIf a <b, "+prose(), more), finishes("stop")},
		{"a limit", daemontest.ChatPath, scriptedChat(prose()+prose(), more+`,"max_tokens":7`), finishes("length")},
		{"a text completion", "/v1/completions", `{"model":"smol","stream":true,"stream_options":{"include_usage":true},"prompt":"«` +
			strings.Repeat("one two ", 12) + `»"}`, finishes("length")},
		{"characters that span tokens", daemontest.ChatPath, scriptedChat("Héllo 🙂🚀 世界のねこ ok", more), finishes("stop")},
		{"stop strings", daemontest.ChatPath, scriptedChat(prose()+" STAR and STOVE.\n\nUse it STOP never", more+`,"stop":["STOP","\n\nUser:"]`), finishes("stop")},
	}
}

// checkCutsEverywhere cuts each answer after every event, and inside each. Every result must be the uncut
// answer or a visible cut, and 95% of them the first.
func checkCutsEverywhere(t *testing.T, engine string, scripts []script) {
	d := balance(t, daemontest.Options{Endpoints: newCutter(t, engine).urls,
		YAML: "streams: {resume: true}\nbreaker: {failures: 1000000}\nretries: {ratio: 1}\nlog: {level: debug}"})
	table, cuts, rejoined := "| Answer | Cuts | Rejoined |\n|---|---|---|\n", 0, 0
	for n, s := range scripts {
		want := readStream(ok(t, call(engine+s.path, s.body)).Body)
		if !s.has(want) || want.Ends != 1 {
			t.Fatalf("%s: the engine itself answers %+v", s.name, want)
		}
		// The engine sends more events when it is asked for ids.
		events := strings.Count(ok(t, call(engine+s.path, strings.Replace(s.body, "{", `{"return_token_ids":`+fmt.Sprint(d.Status().Endpoints[0].Engine == "vllm")+",", 1))).Body, "\n\n")
		answers, turns := make([]daemontest.Answer, 2*events), make(chan struct{}, 4)
		var running sync.WaitGroup
		for i := range answers {
			turns <- struct{}{}
			running.Go(func() {
				answers[i] = d.Post(s.path, s.body, "X-Request-Id", fmt.Sprintf("cut-%d-%d", i+1, n))
				<-turns
			})
		}
		running.Wait()
		whole := 0
		for i, a := range answers {
			switch got := readStream(a.Body); {
			case a.Err == nil && reflect.DeepEqual(got, want):
				whole++
			case a.Err != nil && a.Status == http.StatusOK && got.Unasked+got.Unrecognised+got.Finishes+got.Calls == "" &&
				strings.HasPrefix(want.Reasoning, got.Reasoning) && strings.HasPrefix(want.Content, got.Content):
				t.Logf("%s: visibly cut after %.1f events, at %q", s.name, float64(i+1)/2, got.Reasoning+got.Content)
			default:
				t.Errorf("%s, cut after %.1f events: status %d, error %v\n got %+v\nwant %+v", s.name, float64(i+1)/2, a.Status, a.Err, got, want)
			}
		}
		table += fmt.Sprintf("| %s | %d | %d |\n", s.name, len(answers), whole)
		cuts, rejoined = cuts+len(answers), rejoined+whole
	}
	t.Log("\n" + table)
	if resumed := int(d.Metric("warmpath_streams_resumed_total", `outcome="resumed"`)); rejoined*100 < cuts*95 || resumed < cuts*3/4 {
		t.Errorf("%d of %d rejoined, and %d were resumed", rejoined, cuts, resumed)
	}
}

// thinkingModel returns a copy of the model's folder whose tokenizer has Qwen3's tags in the place of four unused tokens.
func thinkingModel(t *testing.T) string {
	folder := t.TempDir()
	rename := strings.NewReplacer("<repo_name>", "<think>", "<reponame>", "</think>", "<file_sep>", "<tool_call>", "<filename>", "</tool_call>")
	special := regexp.MustCompile(`("content": "</?(?:think|tool_call)>",[^}]*"special": )true`)
	listed := regexp.MustCompile(`(?m)^\s*"</?(?:think|tool_call)>",\n`)
	for _, name := range []string{"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"} {
		text, err := os.ReadFile(filepath.Join(installed(t, "WARMPATH_MODEL"), name))
		if err == nil {
			text = listed.ReplaceAll(special.ReplaceAll([]byte(rename.Replace(string(text))), []byte("${1}false")), nil)
			err = os.WriteFile(filepath.Join(folder, name), text, 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return folder
}

func TestVLLMCutEverywhere(t *testing.T) {
	vllm := launchEcho(t, []string{"ECHO_STEP_SECONDS=0.01"}, thinkingModel(t), "--chat-template", here(t, "testdata/tools.jinja"),
		"--reasoning-parser=qwen3", "--enable-auto-tool-choice", "--tool-call-parser=hermes")
	const (
		direct  = `,"chat_template_kwargs":{"enable_thinking":false}`
		tools   = `,"tools":[{"type":"function","function":{"name":"weather","parameters":{"type":"object"}}}]`
		thought = "<think>\nThe user asks, so I look.\n\nIt is cold.\n</think>\n\n"
		paris   = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Paris\"}}\n</tool_call>"
	)
	calls := func(n int) func(reading) bool {
		return func(r reading) bool { return r.CallIDs == n && r.Finishes == "tool_calls" }
	}
	checkCutsEverywhere(t, wait(t, vllm)[0], append(plainScripts(direct),
		script{"reasoning", daemontest.ChatPath, scriptedChat(thought+"It is cold, so take a coat.", ""), func(r reading) bool { return r.Reasoning != "" && hasContent(r) }},
		script{"one tool call", daemontest.ChatPath, scriptedChat("Let me look.\n"+paris, direct+tools), calls(1)},
		script{"reasoning and two tool calls", daemontest.ChatPath, scriptedChat(thought+paris+"\n"+strings.Replace(paris, "Paris", "Oslo", 1), tools), calls(2)},
	))
}

func TestSGLangCutEverywhere(t *testing.T) {
	checkCutsEverywhere(t, wait(t, launchSGLang(t, "--max-running-requests=8"))[0], plainScripts(""))
}

const counting = `{"model":"smol","stream":true,"stream_options":{"include_usage":true},"max_tokens":12,`

// TestLlamaCppResumes runs the real model, which is greedy. Its logits move a little with the batch and the
// cache, so the prompts are ones whose answer has no near tie.
func TestLlamaCppResumes(t *testing.T) {
	const repeat = "Repeat this sentence: The quick brown fox jumps over the lazy dog near the old river bank."
	engines := []*server{launchLlama(t, 4), launchLlama(t, 4)}
	urls := wait(t, engines...)
	t.Run("cut everywhere", func(t *testing.T) {
		checkCutsEverywhere(t, urls[0], []script{
			{"chat", daemontest.ChatPath, counting + `"messages":[{"role":"user","content":"` + repeat + `"}]}`, hasContent},
			{"a text completion", "/v1/completions", counting + `"prompt":"1, 2, 3, 4, 5,"}`, hasContent},
		})
	})
	t.Run("killed under the official client", func(t *testing.T) {
		d := balance(t, daemontest.Options{Endpoints: urls, YAML: "streams: {resume: true}"})
		pids, _ := json.Marshal(map[string]int{urls[0]: engines[0].pid, urls[1]: engines[1].pid})
		t.Setenv("WARMPATH_ENGINE_PIDS", string(pids))
		runClients(t, d, "killed")
		if got := d.Metric("warmpath_streams_resumed_total", `outcome="resumed"`); got != 1 {
			t.Errorf("%v streams were resumed", got)
		}
	})
}
