package e2e

import (
	"fmt"
	"strings"
	"testing"

	"warmpath/assets"
	"warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// exactly gives the counts no time limit, so that a slow machine doesn't turn them into estimates.
const exactly = "tokenizer: {budget: 20s}\n"

// sized is a completion whose prompt has that many of the simulated engine's tokens.
func sized(prompt, output int) string {
	return fmt.Sprintf(`{"model":"demo","prompt":%q,"max_tokens":%d}`, strings.Repeat("word", prompt), output)
}

func twoPools(small, large *engine.Server) string {
	return inTurn + fmt.Sprintf("endpoints: [{url: %s, pool: small}, {url: %s, pool: large}]\n", small.URL, large.URL)
}

// wantAlways sends a request often enough that taking turns would show.
func wantAlways(t *testing.T, d *balancer, e *engine.Server, path, body string, header ...string) {
	t.Helper()
	for range 3 {
		wantFrom(t, d.Post(path, body, header...), e)
	}
}

const bySize = `rules:
  - {max_tokens: 1000, pool: small}
  - {max_tokens: 4000, pool: large}
  - {reject: split the document first}
`

func TestRulesCountPromptPlusOutputTokens(t *testing.T) {
	t.Parallel()
	small, large := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, twoPools(small, large)+exactly+bySize)
	wantAlways(t, d, small, completionsPath, sized(990, 10))
	wantAlways(t, d, large, completionsPath, sized(991, 10))
	wantAlways(t, d, large, completionsPath, sized(10, 991))
	wantAlways(t, d, large, completionsPath, sized(3990, 10))
	wantAlways(t, d, small, completionsPath, `{"model":"demo","prompt":[1,2,3],"max_tokens":997}`)
	wantAlways(t, d, large, completionsPath, `{"model":"demo","prompt":[1,2,3],"max_tokens":998}`)
	wantAlways(t, d, large, chatPath, with(chat{Turns: []string{"hi"}}.JSON(), `"max_completion_tokens":1000`))
	// The engines take both of these for the number.
	wantAlways(t, d, large, completionsPath, `{"model":"demo","prompt":[1,2,3],"max_tokens":998.0}`)
	wantAlways(t, d, large, completionsPath, `{"model":"demo","prompt":[1,2,3],"max_tokens":"998"}`)
	before := small.Count() + large.Count()
	wantRefusal(t, d.Post(completionsPath, sized(3991, 10)), 400, "split the document first")
	if small.Count()+large.Count() != before {
		t.Error("the rejected request reached an engine")
	}
	if route := d.Post(completionsPath, sized(1, 1)).Header.Get("X-Warmpath-Route"); !strings.Contains(route, "pool=small") {
		t.Errorf("X-Warmpath-Route is %q", route)
	}
}

func TestEstimateTakesTheLargerPoolAndIsNeverRejected(t *testing.T) {
	t.Parallel()
	mute := engine.Options{Unmounted: []string{"/tokenize"}}
	small, large := startEngine(t, mute), startEngine(t, mute)
	d := front(t, "")
	for _, rules := range []string{
		bySize,
		"rules: [{min_tokens: 4001, reject: too long}, {min_tokens: 1001, pool: large}, {pool: small}]",
		"rules: [{max_tokens: 1000, pool: small}, {pool: large}]",
	} {
		if err := d.Reload(twoPools(small, large) + rules); err != nil {
			t.Fatal(err)
		}
		d.WaitHealthy()
		for _, prompt := range []int{990, 1010, 20_000} {
			wantAlways(t, d, large, completionsPath, sized(prompt, 1))
		}
	}
}

func TestRulesOnToolsThinkingStreamingAndHeaders(t *testing.T) {
	t.Parallel()
	pools, yaml := map[string]*engine.Server{}, inTurn+"endpoints:\n"
	for _, name := range []string{"batch", "tools", "thinking", "streams", "rest"} {
		pools[name] = startEngine(t, engine.Options{})
		yaml += fmt.Sprintf("  - {url: %s, pool: %s}\n", pools[name].URL, name)
	}
	d := front(t, yaml+`rules:
  - {headers: {X-Team: banned}, reject: your team has no quota}
  - {headers: {X-Team: batch}, pool: batch}
  - {tools: true, pool: tools}
  - {thinking: true, pool: thinking}
  - {stream: true, pool: streams}
  - {pool: rest}
`)
	const tools = `"tools":[{"type":"function","function":{"name":"f"}}]`
	for members, pool := range map[string]string{
		tools:                                "tools",
		`"functions":[{"name":"f"}]`:         "tools",
		tools + `,"reasoning_effort":"high"`: "tools",
		`"tools":[]`:                         "rest",
		`"tools":null`:                       "rest",
		`"reasoning_effort":"xhigh","stream":true`:         "thinking",
		`"reasoning_effort":"none"`:                        "rest",
		`"chat_template_kwargs":{"enable_thinking":true}`:  "thinking",
		`"chat_template_kwargs":{"enable_thinking":false}`: "rest",
		`"thinking":{"type":"enabled","budget_tokens":9}`:  "thinking",
		`"thinking":{"type":"disabled"}`:                   "rest",
		`"stream":true`:                                    "streams",
		`"stream":false,"metadata":{"stream":true}`:        "rest",
	} {
		if a := d.Post(chatPath, with(say("hi").JSON(), members)); a.Endpoint() != pools[pool].URL {
			t.Errorf("%s went to %s, want the pool %s", members, a.Header.Get("X-Warmpath-Route"), pool)
		}
	}
	wantAlways(t, d, pools["tools"], "/v1/messages", with(say("hi").JSON(), `"tools":[{"name":"f","input_schema":{}}]`))
	wantAlways(t, d, pools["thinking"], "/v1/responses", `{"model":"demo","input":"hi","reasoning":{"effort":"low"}}`)
	wantAlways(t, d, pools["batch"], chatPath, with(say("hi").JSON(), tools), "x-team", "batch")
	wantRefusal(t, d.Chat(say("hi"), "X-Team", "banned"), 400, "your team has no quota")

	// Neither a retry nor an outage takes a request out of its pool.
	pools["batch"].Close()
	wantRefusal(t, d.Chat(say("hi"), "X-Team", "batch"), 503)
}

func TestRequestGoesOnlyWhereItsContextFits(t *testing.T) {
	t.Parallel()
	short, long := startEngine(t, engine.Options{MaxModelLen: 1000}), startEngine(t, engine.Options{MaxModelLen: 4000})
	d := front(t, inTurn+exactly, short.URL, long.URL)
	for _, body := range []string{sized(991, 10), sized(10, 991), sized(3990, 10), sized(3991, 10)} {
		wantAlways(t, d, long, completionsPath, body)
	}
	wantRefusal(t, d.Post(completionsPath, sized(4000, 1)), 400, "4000", "4001")
	wantUntouched(t, short)
	for range 4 {
		wantStatus(t, d.Post(completionsPath, sized(990, 10)), 200)
	}
	if short.Count() == 0 {
		t.Error("a request that just fits never went to the shorter context")
	}
	long.Close()
	d.WaitState(long.URL, "unhealthy")
	wantRefusal(t, d.Post(completionsPath, sized(991, 10)), 503)
}

func TestLongOutputCanBeLeftToTheEngine(t *testing.T) {
	t.Parallel()
	short, long := startEngine(t, engine.Options{MaxModelLen: 1000}), startEngine(t, engine.Options{MaxModelLen: 4000})
	d := front(t, "clients: {allow_long_output: true}\n"+inTurn+exactly, short.URL, long.URL)
	wantRefusal(t, d.Post(completionsPath, sized(4000, 10)), 400, "4000")
	if a := d.Post(completionsPath, sized(10, 4005)); a.Endpoint() != long.URL || long.Count() != 1 {
		t.Errorf("got %s, want the longer engine's own answer", show(a))
	}
	wantUntouched(t, short)
}

func TestEstimateTakesTheLongerContextAndLeavesTheVerdictToTheEngine(t *testing.T) {
	t.Parallel()
	short := startEngine(t, engine.Options{MaxModelLen: 1000, Unmounted: []string{"/tokenize"}})
	long := startEngine(t, engine.Options{MaxModelLen: 4000, Unmounted: []string{"/tokenize"}})
	d := front(t, inTurn, short.URL, long.URL)
	wantAlways(t, d, long, completionsPath, sized(991, 10))
	wantAlways(t, d, long, completionsPath, sized(3990, 10))
	if a := d.Post(completionsPath, sized(9000, 10)); a.Status != 400 || a.Endpoint() != long.URL || long.Last().Status != 400 {
		t.Errorf("got %s, want the engine's own refusal", show(a))
	}
	wantUntouched(t, short)
}

func TestRuleNeedsTheCapabilityInItsAsset(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	if err := demo.Write(dir); err != nil {
		t.Fatal(err)
	}
	if _, err := assets.At(dir).Seal(assets.Manifest{Models: []string{"demo"}, Capabilities: assets.Capabilities{Chat: true, Tools: true}}); err != nil {
		t.Fatal(err)
	}
	e := startEngine(t, engine.Options{})
	start := func(rule string) error {
		_, err := daemontest.TryStart(t, daemontest.Options{YAML: "rules: [" + rule + "]", Endpoints: urls(e), Tokenizers: map[string]string{"demo": dir}})
		return err
	}
	if err := start("{tools: true, pool: default}"); err != nil {
		t.Errorf("a rule on a capability that the asset has: %v", err)
	}
	if err := start("{thinking: true, pool: default}"); err == nil || !strings.Contains(err.Error(), "thinking") || !strings.Contains(err.Error(), "demo") {
		t.Errorf("got %v, want a refusal that names the model and the capability", err)
	}
}

func TestRulesApplyToRealtimeSessions(t *testing.T) {
	t.Parallel()
	small, large := startEngine(t, engine.Options{}), startEngine(t, engine.Options{})
	d := front(t, twoPools(small, large)+"rules: [{headers: {X-Team: banned}, reject: your team has no quota}, {pool: large}]")
	wantRefusal(t, dial(t, d).send("GET /v1/realtime?model=demo HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nX-Team: banned\r\n\r\n").answer(),
		400, "your team has no quota")
	for range 3 {
		_ = openRealtime(t, d, "?model=demo").CloseNow()
	}
	wantUntouched(t, small)
}
