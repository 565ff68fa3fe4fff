package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// teamKeys gives three tenants a key each. Keys that follow must be indented as those of clients.
const teamKeys = `clients:
  api_keys:
    - {file: keys/product, tenant: product, priority: high}
    - {file: keys/research, tenant: research}
    - {file: keys/batch, tenant: batch, priority: low}
`

var (
	teamFiles = map[string]string{"keys/product": "key-of-product\n", "keys/research": "key-of-research\n", "keys/batch": "key-of-batch\n"}

	product, research, batch = keyOf("product"), keyOf("research"), keyOf("batch")
)

func keyOf(tenant string, header ...string) []string {
	return append([]string{"Authorization", "Bearer key-of-" + tenant}, header...)
}

func frontTeams(t *testing.T, yaml string, endpoints ...string) *balancer {
	t.Helper()
	return daemontest.Start(t, teamOptions(yaml, endpoints...))
}

func teamOptions(yaml string, endpoints ...string) options {
	yaml = teamKeys + yaml + "\nprobes: {interval: 200ms, timeout: 20s, models_interval: 500ms}"
	return options{YAML: yaml, Files: teamFiles, Endpoints: endpoints, FastPath: "off"}
}

func modelsSeenBy(t *testing.T, d *balancer, key []string) string {
	t.Helper()
	var list struct{ Data []struct{ ID string } }
	want(t, d.Do(http.MethodGet, d.URL+"/v1/models", "", key...), http.StatusOK).Decode(&list)
	var names []string
	for _, card := range list.Data {
		names = append(names, card.ID)
	}
	return strings.Join(names, " ")
}

func wantLimited(t *testing.T, a answer, words ...string) (retryAfter int) {
	t.Helper()
	wantRefusal(t, a, http.StatusTooManyRequests, words...)
	retryAfter, _ = strconv.Atoi(a.Header.Get("Retry-After"))
	if retryAfter < 1 || !strings.Contains(a.Body, `"rate_limit_exceeded"`) {
		t.Fatalf("got %s with %v, want rate_limit_exceeded and a Retry-After", a.Body, a.Header)
	}
	return retryAfter
}

func waitOpen(t *testing.T, d *balancer, tenant string, n int) {
	t.Helper()
	eventually(t, fmt.Sprint(n, " open requests of ", tenant), func() bool {
		return int(d.Metric("warmpath_tenant_open_requests", `tenant="`+tenant+`"`)) == n
	})
}

func TestTenantsExampleDoesWhatItsPageSays(t *testing.T) {
	t.Parallel()
	example, err := os.ReadFile("../../docs/examples/tenants.yaml")
	must(t, err)
	page, err := os.ReadFile("../../docs/tenants.md")
	must(t, err)
	if _, policy, _ := strings.Cut(string(example), "endpoint_defaults"); !strings.Contains(string(page), policy) {
		t.Error("the page and the example differ")
	}
	first, second := startEngine(t, engine.Options{Models: []string{"chat-v1"}}), startEngine(t, engine.Options{Models: []string{"chat-v2"}})
	d := daemontest.Start(t, options{YAML: string(example), Files: teamFiles, Endpoints: urls(first, second), FastPath: "off"})

	for tenant, models := range map[string]string{"product": "assistant", "research": "assistant chat-v1 chat-v2", "batch": "assistant chat-v1"} {
		if got := modelsSeenBy(t, d, keyOf(tenant)); got != models {
			t.Errorf("%s sees %q, want %q", tenant, got, models)
		}
	}
	mustChat(t, d, forModel("assistant", hello), product...)
	if salt := fields(t, first.Last().Body)["cache_salt"]; salt == "" {
		t.Error("product's request has no salt")
	}
	wantRefusal(t, d.Chat(forModel("chat-v2", hello), batch...), http.StatusNotFound, "available: assistant, chat-v1")
	wantRefusal(t, d.Chat(forModel("chat-v1", hello)), http.StatusUnauthorized)

	withTools := with(forModel("chat-v1", hello).JSON(), `"tools":[{"type":"function","function":{"name":"f"}}]`)
	wantRefusal(t, d.Post(chatPath, withTools, keyOf("batch", "X-Team", "research")...), http.StatusBadRequest, "can't use tools")
	allowed := want(t, d.Post(chatPath, withTools, research...), http.StatusOK)
	for name, value := range map[string]string{"Limit-Requests": "600", "Remaining-Requests": "599", "Reset-Requests": "100ms", "Limit-Tokens": "200000"} {
		if got := allowed.Header.Get("X-Ratelimit-" + name); got != value {
			t.Errorf("%s is %q, want %s", name, got, value)
		}
	}
	eventually(t, "research's tokens", func() bool {
		return d.Metric("warmpath_tenant_tokens_total", `{tenant="research",model="chat-v1",kind="output"}`) == 4
	})
	explained := d.Do(http.MethodPost, d.AdminURL+"/api/explain", withTools, "X-Warmpath-Tenant", "batch")
	if !strings.Contains(explained.Body, "can't use tools") {
		t.Errorf("explain says %s", explained.Body)
	}
}

func TestTenantsLimitsRefuseOnlyThatTenant(t *testing.T) {
	t.Parallel()
	const limits = "tenants: {product: {max_requests: 1}, research: {requests_per_minute: 2}, batch: {tokens_per_minute: 600}}\n"
	for name, start := range map[string]func(*testing.T, string) *balancer{
		"proxy": func(t *testing.T, url string) *balancer { return frontTeams(t, limits, url) },
		"picker": func(t *testing.T, url string) *balancer {
			d := frontTeams(t, limits+picking, url)
			behindGateway(t, d, false)
			return d
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := startEngine(t, engine.Options{Timing: engine.Fast()})
			d := start(t, e.URL)

			// One after another, requests never meet a limit of one.
			for i := range 20 {
				mustChat(t, d, chat{Turns: []string{"Hello"}, MaxTokens: 2, Stream: i%2 == 0}, product...)
			}
			e.Inject(engine.Fault{Hang: true, Count: 1})
			open := begin(t, d, chatPath, hello.JSON(), product...)
			eventually(t, "the request to hang", func() bool { return e.Count() == 21 })
			wantLimited(t, d.Chat(hello, product...), "limit of 1")

			e.Inject(engine.Fault{Count: 1, Header: http.Header{"X-Ratelimit-Limit-Requests": {"999"}}})
			if got := mustChat(t, d, hello, research...).Header.Values("X-Ratelimit-Limit-Requests"); len(got) != 1 || got[0] != "2" {
				t.Errorf("the limit is given as %q", got)
			}
			mustChat(t, d, hello, research...)
			refused := d.Chat(hello, research...)
			if wait := wantLimited(t, refused, "2 requests a minute"); wait > 30 || refused.Header.Get("X-Ratelimit-Remaining-Requests") != "0" {
				t.Errorf("got %v", refused.Header)
			}
			want(t, d.Post("/v1/messages", hello.JSON(), research...), http.StatusTooManyRequests, `{"type":"error","error":{"type":"rate_limit_error"`)
			modelsSeenBy(t, d, research)

			// A failure costs no tokens, and output costs what it turns out to be.
			hopeless := d.Chat(say(strings.Repeat("word ", 1000)), batch...)
			if wantLimited(t, hopeless, "shorten it"); hopeless.Header.Get("X-Should-Retry") != "false" {
				t.Errorf("got %v", hopeless.Header)
			}
			e.Inject(engine.Fault{Status: http.StatusBadRequest, Count: 3})
			for range 3 {
				wantStatus(t, d.Chat(say(strings.Repeat("word ", 400)), batch...), http.StatusBadRequest)
			}
			mustChat(t, d, chat{Turns: []string{"Hello"}, MaxTokens: 1800}, batch...)
			if wait := wantLimited(t, d.Chat(hello, batch...), "600 tokens a minute"); wait < 60 || wait > 125 {
				t.Errorf("a debt of two minutes is to be waited out in %d s", wait)
			}

			open.leave()
			waitOpen(t, d, "product", 0)
			mustChat(t, d, hello, product...)
			for limit, n := range map[string]float64{"max_requests": 1, "requests_per_minute": 2, "tokens_per_minute": 2} {
				eventually(t, "the refusals for "+limit, func() bool { return d.Metric("warmpath_tenant_limited_total", `limit="`+limit+`"`) == n })
			}
		})
	}
}

func TestTenantsUseOutlastsAReloadAndAnUpgrade(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Timing: engine.Fast()})
	opts := teamOptions("tenants: {product: {max_requests: 1}, research: {tokens_per_minute: 60}}", e.URL)
	opts.Program = daemontest.Build(t)
	d := daemontest.Start(t, opts)
	mustChat(t, d, chat{Turns: []string{"Hello"}, MaxTokens: 1000}, research...)
	lift := e.Inject(engine.Fault{Hang: true, Count: 1})
	open := begin(t, d, chatPath, hello.JSON(), product...)
	eventually(t, "the request to hang", func() bool { return e.Count() == 2 })

	must(t, d.Reload(opts.YAML+"\nlog: {level: debug}"))
	wantLimited(t, d.Chat(hello, research...), "tokens")
	wantLimited(t, d.Chat(hello, product...), "open")

	old := d.PID()
	d.Signal(syscall.SIGUSR2)
	eventually(t, "the successor", func() bool { return d.PID() != old && strings.Contains(d.Log(), "replaced; finishing") })
	d.Client.CloseIdleConnections()
	wantLimited(t, d.Chat(hello, research...), "tokens")
	wantLimited(t, d.Chat(hello, product...), "open")
	lift()
	wantReply(t, open.wait(), hello)
	eventually(t, "the place to be free", func() bool { return d.Chat(hello, product...).Status == http.StatusOK })
}

// usageOf returns a tenant's prompt, cached and output tokens.
func usageOf(d *balancer, metric, tenant string) (tokens [3]int) {
	for i, kind := range []string{"prompt", "cached", "output"} {
		tokens[i] = int(d.Metric(metric, `tenant="`+tenant+`",model="demo",kind="`+kind+`"`))
	}
	return tokens
}

func TestUsageTotalsEqualTheEngines(t *testing.T) {
	t.Parallel()
	engines, endpoints := startFleet(t, 2, engine.Options{Timing: engine.Fast()})
	d := frontTeams(t, "  tenant_header: X-Team\naliases: {'*': demo}\ntenants: {product: {isolate: true}}\nlog: {access_file: access.log}", endpoints...)
	engines[0].Inject(engine.Fault{Status: http.StatusServiceUnavailable, Count: 2})
	sent, outputs := 0, map[string]int{}
	for _, tenant := range []string{"product", "research", "batch"} {
		text := strings.Repeat("The words of "+tenant+". ", 100)
		for _, request := range []struct {
			path, members string
			output        int
		}{
			{chatPath, `"max_tokens":7,"messages":[{"role":"user","content":%q}]`, 7},
			{"/v1/completions", `"max_tokens":5,"prompt":%q`, 5},
			{"/v1/messages", `"max_tokens":1,"messages":[{"role":"user","content":%q}]`, 1},
			{"/v1/responses", `"max_output_tokens":9,"input":%q`, 9},
			{"/v1/embeddings", `"input":%q`, 0},
		} {
			for _, stream := range []string{"", `,"stream":true,"stream_options":{"include_usage":true}`} {
				sent++
				body := fmt.Sprintf(`{"model":"made-up-%d",`+request.members+stream+"}", sent, text)
				a := want(t, d.Post(request.path, body, keyOf(tenant, "X-Request-Id", fmt.Sprint(tenant, "-", sent), "X-Team", "made-up")...), http.StatusOK)
				outputs[tenant] += request.output
				// Reading a response again repeats its usage, which must not count twice.
				if stored := (struct{ ID string }{}); request.path == "/v1/responses" && a.Decode(&stored) {
					sent++
					want(t, d.Do(http.MethodGet, d.URL+"/v1/responses/"+stored.ID, "", keyOf(tenant)...), http.StatusOK, "usage")
				}
			}
		}
	}
	lines := accessLines(t, d, sent)
	for tenant, output := range outputs {
		served, logged := [3]int{2: output}, [3]int{}
		for _, r := range append(engines[0].Requests(), engines[1].Requests()...) {
			if r.Path == "/v1/embeddings" {
				r.CachedTokens = 0 // Their usage has no such count.
			}
			if strings.HasPrefix(r.Header.Get("X-Request-Id"), tenant) {
				served[0], served[1] = served[0]+r.PromptTokens, served[1]+r.CachedTokens
			}
		}
		for _, line := range lines {
			for i, key := range []string{"prompt_tokens", "cached_tokens", "output_tokens"} {
				if n, _ := line[key].(float64); line["tenant"] == tenant && line["tokens_estimated"] == false {
					logged[i] += int(n)
				}
			}
		}
		counted, estimated := usageOf(d, "warmpath_tenant_tokens_total", tenant), usageOf(d, "warmpath_tenant_estimated_tokens_total", tenant)
		if counted != served || logged != served || estimated != [3]int{} || served[1] == 0 {
			t.Errorf("%s: the engines served %v, the log has %v, and the metrics %v, of which %v are estimates", tenant, served, logged, counted, estimated)
		}
	}
	if page := d.Get("/metrics").Body; strings.Contains(page, "made-up") {
		t.Error("a client's text has become a label")
	}
}

func TestUsageIsEstimatedWhereTheEngineGivesNone(t *testing.T) {
	t.Parallel()
	const logged = "log: {access_file: access.log}"
	for name, start := range map[string]func(*testing.T) (*balancer, *engine.Server){
		"loops": func(t *testing.T) (*balancer, *engine.Server) {
			e := startEngine(t, engine.Options{Timing: engine.Paced(5 * time.Millisecond)})
			return front(t, logged, e.URL), e
		},
		"kernel": func(t *testing.T) (*balancer, *engine.Server) {
			f := startRelayFleet(t, logged, engine.Options{})
			t.Cleanup(func() {
				if f.relayed() == 0 {
					t.Error("the kernel relayed nothing")
				}
			})
			return f.Daemon, f.engine
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d, e := start(t)
			c := chat{Turns: []string{strings.Repeat("Tell me more. ", 100)}, MaxTokens: 60, Stream: true}
			mustChat(t, d, c, "X-Request-Id", "reported")
			prompt := float64(e.Last().PromptTokens)
			want(t, d.Post(chatPath, strings.Replace(c.JSON(), `"include_usage":true`, "", 1), "X-Request-Id", "unreported"), http.StatusOK)
			e.Inject(engine.Fault{AfterTokens: 40, Cut: true, Count: 2})
			d.Chat(c, "X-Request-Id", "cut")
			d.Post("/v1/messages", c.JSON(), "X-Request-Id", "cut message")
			e.Inject(engine.Fault{Status: http.StatusBadRequest, Count: 1})
			d.Chat(c, "X-Request-Id", "failed")

			e.Inject(engine.Fault{AfterTokens: 30, Stall: true, Count: 1})
			w := dial(t, d).send(post(c.JSON(), "X-Request-Id: abandoned"))
			for events := 0; events < 31; {
				line, err := w.reader.ReadString('\n')
				must(t, err)
				events += strings.Count(line, "data: ")
			}
			w.Close()

			lines, total := accessLines(t, d, 6), 0.0
			for id, output := range map[string]float64{"reported": 60, "unreported": 60, "cut": 40, "cut message": 40, "abandoned": 30} {
				line := lines[id]
				gotPrompt, _ := line["prompt_tokens"].(float64)
				gotOutput, _ := line["output_tokens"].(float64)
				if line["tokens_estimated"] != (id != "reported") || gotOutput < 0.8*output || gotOutput > 1.2*output || gotPrompt < 0.9*prompt || gotPrompt > 1.1*prompt {
					t.Errorf("%s: %v, want about %v and %v tokens", id, line, prompt, output)
				}
				total += gotOutput
			}
			all, estimated := usageOf(d, "warmpath_tenant_tokens_total", "")[2], usageOf(d, "warmpath_tenant_estimated_tokens_total", "")[2]
			if lines["failed"]["tokens_estimated"] != nil || all != int(total) || estimated != all-60 {
				t.Errorf("the log has %v output tokens, and the metrics %d with %d estimated; the failure has %v", total, all, estimated, lines["failed"])
			}
		})
	}
}
