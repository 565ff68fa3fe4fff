package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
)

// claudeTurn is a request as Claude Code makes it: the billing header is new each time, and the
// cache marker moves to the last message.
func claudeTurn(conversation, turn int) string {
	var messages []string
	for i := range turn + 1 {
		text := strings.Repeat(fmt.Sprintf("Step %d of task %d. ", i, conversation), 300)
		if i < turn {
			messages = append(messages, fmt.Sprintf(`{"role":"user","content":%q},{"role":"assistant","content":"Done."}`, text))
		} else {
			messages = append(messages, fmt.Sprintf(`{"role":"user","content":[{"type":"text","text":%q,"cache_control":{"type":"ephemeral"}}]}`, text))
		}
	}
	return fmt.Sprintf(`{"model":"demo","max_tokens":2,"system":[{"type":"text","text":"x-anthropic-billing-header: cch=%02d%03d;"},
		{"type":"text","text":"You are an agent."}],"messages":[%s]}`, conversation, turn, strings.Join(messages, ","))
}

func TestClaudeCodeFollowUpsFindTheirCache(t *testing.T) {
	t.Parallel()
	d := front(t, "", urls(startEngines(t, 4, engine.Options{})...)...)
	for conversation := range 6 {
		home := want(t, d.Post("/v1/messages", claudeTurn(conversation, 0)), 200).Endpoint()
		for turn := 1; turn < 4; turn++ {
			a := want(t, d.Post("/v1/messages", claudeTurn(conversation, turn)), 200)
			var message struct {
				Usage struct {
					Cached int `json:"cache_read_input_tokens"`
				}
			}
			if !a.Decode(&message) || a.Endpoint() != home || message.Usage.Cached < 1000*turn {
				t.Fatalf("turn %d went to %s and the first to %s: %s", turn, a.Endpoint(), home, a.Body)
			}
		}
	}
}

func TestConversationAndAskedModelAreLogged(t *testing.T) {
	t.Parallel()
	d := front(t, "log: {access_file: '-'}\naliases: {hosted: demo, 'x*': demo}", startEngine(t, engine.Options{}).URL)
	f := func(id, body, wantConversation, wantAsked string, header ...string) {
		t.Helper()
		d.Post(chatPath, body, append(header, "X-Request-Id", id)...)
		var logged struct {
			ID           string `json:"request_id"`
			Asked        string `json:"asked_model"`
			Conversation string
		}
		eventually(t, "a line for "+id, func() bool {
			for line := range strings.Lines(d.Log()) {
				if strings.Contains(line, `"request_id":"`+id) && json.Unmarshal([]byte(line), &logged) == nil {
					return true
				}
			}
			return false
		})
		if logged.Conversation != wantConversation || logged.Asked != wantAsked {
			t.Errorf("logged %+v", logged)
		}
	}
	keyed, long := with(hello.JSON(), `"prompt_cache_key":"k\n\"}"`), strings.Repeat("x", 500)
	f("plain", hello.JSON(), "", "demo")
	f("claude", forModel("hosted", hello).JSON(), "a", "hosted", "X-Claude-Code-Session-Id", "a")
	f("codex", keyed, "b", "demo", "Session-Id", "b")
	f("key", keyed, "k\n\"}", "demo")
	f("unknown", forModel("z", hello).JSON(), "", "")
	f("long", forModel(long, hello).JSON(), long[:128], long[:128], "Session-Id", long)
}

func TestConversationNameChoosesACanarysSide(t *testing.T) {
	t.Parallel()
	d := front(t, "aliases: {demo: {old: 1, new: 1}}",
		startEngine(t, engine.Options{Models: []string{"old"}}).URL, startEngine(t, engine.Options{Models: []string{"new"}}).URL)
	byName, byKey := map[string]bool{}, map[string]bool{}
	for i := range 16 {
		name := []string{"Session-Id", fmt.Sprint("conversation-", i)}
		side := mustChat(t, d, hello, name...).Endpoint()
		if mustChat(t, d, say(fmt.Sprint("A summary of ", i)), name...).Endpoint() != side {
			t.Errorf("conversation %d changed sides", i)
		}
		byName[side] = true
		byKey[want(t, d.Post(chatPath, with(say(fmt.Sprint(i)).JSON(), `"prompt_cache_key":"one application"`)), 200).Endpoint()] = true
	}
	if len(byName) != 2 || len(byKey) != 2 {
		t.Errorf("conversations that open alike used %d sides, and those that share a key %d", len(byName), len(byKey))
	}
}

func TestWebSocketOnResponsesGets426(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, "", e.URL)
	wantRefusal(t, d.Do(http.MethodGet, d.URL+"/v1/responses", "", "Connection", "Upgrade", "Upgrade", "websocket"), 426, "use POST")
	wantRefusal(t, d.Do(http.MethodGet, d.URL+"/v1/responses", ""), 405, "POST")
	wantUntouched(t, e)
}

func TestSubPathsOfResponsesReachTheOwner(t *testing.T) {
	t.Parallel()
	start := func() string {
		// Without an OpenAPI document, an engine is taken to serve every route.
		simulated := engine.New(engine.Options{Timing: engine.Fast(), Unmounted: []string{"/openapi.json"}})
		return serveHTTP(t, func(w http.ResponseWriter, r *http.Request) {
			if strings.HasPrefix(r.URL.Path, "/v1/responses/") {
				fmt.Fprint(w, r.Method, " ", r.URL.Path)
			} else {
				simulated.ServeHTTP(w, r)
			}
		})
	}
	d := front(t, inTurn, start(), start(), start())
	id, owner := respond(t, d, "demo", "a", "", false)
	for _, request := range []string{"POST /input_tokens", "POST /compact", "GET /" + id + "/input_items", "DELETE /" + id} {
		method, path, _ := strings.Cut(request, " ")
		body := ""
		if method == http.MethodPost {
			body = fmt.Sprintf(`{"model":"demo","input":"b","previous_response_id":%q}`, id)
		}
		if a := want(t, d.Do(method, d.URL+"/v1/responses"+path, body), 200, method, path); a.Endpoint() != owner {
			t.Errorf("%s went to %s, not %s", request, a.Endpoint(), owner)
		}
	}
	wantRefusal(t, front(t, "", startEngine(t, engine.Options{}).URL).Post("/v1/responses/compact", `{"model":"demo"}`), 404, "no engine mounts")
}
