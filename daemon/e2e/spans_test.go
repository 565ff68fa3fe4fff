package e2e

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	collectorpb "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

const (
	clientTrace = "4bf92f3577b34da6a3ce929d0e0e4736"
	clientSpan  = "00f067aa0ba902b7"
)

// span has its ids in hex, and its own attributes together with its resource's.
type span struct {
	*tracepb.Span
	trace, id, parent string
	attributes        map[string]string
}

func (s span) traceparent() string { return "00-" + s.trace + "-" + s.id + "-01" }

// want takes keys and values in turn. The empty value is that of an absent key.
func (s span) want(t *testing.T, pairs ...string) {
	t.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		if got := s.attributes[pair[0]]; got != pair[1] {
			t.Errorf("%s has %s = %q, want %q", s.Name, pair[0], got, pair[1])
		}
	}
	if failed := s.Status.GetCode() == tracepb.Status_STATUS_CODE_ERROR; failed != (s.attributes["error.type"] != "") {
		t.Errorf("%s has the status %v, and %v", s.Name, s.Status, s.attributes)
	}
}

// collector takes OTLP/HTTP, and reads it with the protocol's own definitions.
type collector struct {
	*httptest.Server
	t      *testing.T
	mu     sync.Mutex
	spans  []span
	bytes  []byte
	header http.Header
}

func startCollector(t *testing.T) *collector {
	c := &collector{t: t}
	c.Server = httptest.NewServer(c)
	t.Cleanup(c.Close)
	return c
}

func (c *collector) yaml(more string) string {
	return "tracing: {endpoint: '" + c.URL + "', " + more + "}\n"
}

func (c *collector) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return
	}
	var batch collectorpb.ExportTraceServiceRequest
	if err := proto.Unmarshal(body, &batch); err != nil || r.URL.Path != "/v1/traces" || r.Header.Get("Content-Type") != "application/x-protobuf" {
		c.t.Errorf("the collector got %s with %v: %v", r.URL, r.Header, err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.bytes, c.header = append(c.bytes, body...), r.Header
	for _, service := range batch.ResourceSpans {
		for _, scope := range service.ScopeSpans {
			for _, s := range scope.Spans {
				attributes := map[string]string{}
				for _, a := range slices.Concat(service.Resource.Attributes, s.Attributes) {
					attributes[a.Key] = plainValue(a.Value)
				}
				c.spans = append(c.spans, span{s, hex.EncodeToString(s.TraceId), hex.EncodeToString(s.SpanId), hex.EncodeToString(s.ParentSpanId), attributes})
			}
		}
	}
}

func plainValue(v *commonpb.AnyValue) string {
	switch v := v.Value.(type) {
	case *commonpb.AnyValue_IntValue:
		return fmt.Sprint(v.IntValue)
	case *commonpb.AnyValue_BoolValue:
		return fmt.Sprint(v.BoolValue)
	case *commonpb.AnyValue_DoubleValue:
		return fmt.Sprint(v.DoubleValue)
	}
	return v.GetStringValue()
}

func (c *collector) received() []span {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.spans)
}

// request waits for a request's span, and checks the names of its children, in the order of their start.
func (c *collector) request(id, names string) (root span, children []span) {
	c.t.Helper()
	var all []span
	eventually(c.t, "the span of "+id, func() bool {
		all = c.received()
		i := slices.IndexFunc(all, func(s span) bool { return s.attributes["warmpath.request_id"] == id })
		if i >= 0 {
			root = all[i]
		}
		return i >= 0
	})
	children = slices.DeleteFunc(all, func(s span) bool { return s.parent != root.id || s.trace != root.trace })
	slices.SortStableFunc(children, func(a, b span) int { return int(int64(a.StartTimeUnixNano) - int64(b.StartTimeUnixNano)) })
	var got []string
	for _, s := range children {
		got = append(got, s.Name)
	}
	if strings.Join(got, " ") != names {
		c.t.Fatalf("%s has the spans %v, want %s", id, got, names)
	}
	return root, children
}

func TestSpansLinkTheClientToTheEngine(t *testing.T) {
	t.Parallel()
	c, e := startCollector(t), tokenizingEngine(t, nil)
	d := daemontest.Start(t, options{
		Endpoints: urls(e), Tokenizers: map[string]string{"demo": writeTokenizer(t, t.TempDir())}, Files: map[string]string{"keys": "sk-swordfish\n"},
		YAML: unhurried + picking + logAccess + c.yaml("") + "aliases: {smart: demo}\nclients: {api_keys: [{file: keys, tenant: red}]}",
	})
	waitVerdict(t, d, e.URL, "agrees")
	request := forModel("smart", streamed(say("xylophone")))
	engineHeaders := map[string]http.Header{}
	for way, url := range map[string]string{"proxy": d.URL, "picker": behindGateway(t, d, false).url} {
		wantStatus(t, d.Do(http.MethodPost, url+chatPath+"?q=xylophone", request.JSON(), "X-Request-Id", way, "X-Api-Key", "sk-swordfish",
			"traceparent", "00-"+clientTrace+"-"+clientSpan+"-01", "tracestate", "vendor=x"), http.StatusOK)
		engineHeaders[way] = e.Seen(chatPath)[len(engineHeaders)].Header
	}
	for way, line := range accessLines(t, d, 2) {
		root, children := c.request(way, "tokenize queue attempt")
		if root.Name != "POST "+chatPath || root.Kind != tracepb.Span_SPAN_KIND_SERVER || root.trace != clientTrace || root.parent != clientSpan ||
			line["trace_id"] != clientTrace || root.attributes["gen_ai.response.time_to_first_chunk"] == "" {
			t.Errorf("%s: got %v, and the line %v", way, root.Span, line)
		}
		root.want(t, "service.name", "warmpath", "http.response.status_code", "200", "warmpath.tenant", "red", "error.type", "",
			"gen_ai.operation.name", "chat", "gen_ai.request.model", "smart", "gen_ai.response.model", "demo", "gen_ai.request.stream", "true",
			"gen_ai.usage.input_tokens", fmt.Sprint(line["prompt_tokens"]), "gen_ai.usage.output_tokens", "8", "warmpath.tokens_estimated", "false")
		attempt := children[2]
		attempt.want(t, "warmpath.endpoint", e.URL, "gen_ai.provider.name", "vllm", "gen_ai.request.model", "demo", "http.response.status_code", "200", "error.type", "")
		if h := engineHeaders[way]; !slices.Equal(h["Traceparent"], []string{attempt.traceparent()}) || !slices.Equal(h["Tracestate"], []string{"vendor=x"}) ||
			attempt.Kind != tracepb.Span_SPAN_KIND_CLIENT || len(attempt.Events) != 1 {
			t.Errorf("%s: the engine got %v from %v", way, h, attempt.Span)
		}
	}
	d.Stop()
	c.Close()
	if bytes.Contains(c.bytes, []byte("xylophone")) || bytes.Contains(c.bytes, []byte("swordfish")) {
		t.Errorf("the prompt or the key is in %q", c.bytes)
	}
}

func TestSpansShowRetriesRefusalsAndCuts(t *testing.T) {
	t.Parallel()
	c, engines := startCollector(t), startEngines(t, 2, engine.Options{})
	d := front(t, c.yaml("")+"endpoint_defaults: {max_requests: 1}\nqueue: {timeout: 100ms}", urls(engines...)...)
	inject := func(fault engine.Fault) (lift func()) {
		a, b := engines[0].Inject(fault), engines[1].Inject(fault)
		return func() { a(); b() }
	}
	wantHealth(t, d, http.StatusOK)
	wantStatus(t, d.Post("/xylophone", "", "X-Request-Id", "not \xff UTF-8"), http.StatusNotFound)

	lift := inject(engine.Fault{Hang: true})
	var held []pending
	for i := range 2 {
		held = append(held, begin(t, d, chatPath, unique(i).JSON(), "X-Request-Id", fmt.Sprint("left ", i)))
		eventually(t, "the request", func() bool { return engines[0].Count()+engines[1].Count() > i })
	}
	wantStatus(t, d.Chat(hello, "X-Request-Id", "queued"), http.StatusTooManyRequests)
	for i, request := range held {
		request.leave()
		_, children := c.request(fmt.Sprint("left ", i), "queue attempt")
		children[1].want(t, "warmpath.cancelled", "true", "error.type", "")
	}
	lift()
	must(t, d.Reload(c.yaml("")))
	lift = inject(engine.Fault{Cut: true, AfterTokens: 2})
	d.Chat(streamed(hello), "X-Request-Id", "cut")
	lift()
	inject(engine.Fault{Status: http.StatusServiceUnavailable})
	wantStatus(t, d.Chat(hello, "X-Request-Id", "retried", "traceparent", "nonsense", "tracestate", "vendor=x"), http.StatusServiceUnavailable)

	root, _ := c.request("not \uFFFD UTF-8", "")
	root.want(t, "http.response.status_code", "404", "http.route", "", "error.type", "")
	root, children := c.request("queued", "queue")
	root.want(t, "warmpath.error", "queue_timeout", "gen_ai.usage.input_tokens", "")
	if children[0].want(t, "error.type", "queue_timeout"); children[0].EndTimeUnixNano-children[0].StartTimeUnixNano < 90e6 {
		t.Errorf("the wait is missing from %v", children[0].Span)
	}
	root, children = c.request("cut", "queue attempt")
	root.want(t, "error.type", "cut", "warmpath.ended_by", "engine", "warmpath.tokens_estimated", "true")
	children[1].want(t, "error.type", "broken")
	root, children = c.request("retried", "queue attempt queue attempt")
	root.want(t, "error.type", "503", "warmpath.attempts", "2")
	for i, attempt := range []span{children[1], children[3]} {
		attempt.want(t, "error.type", "503", "warmpath.attempt", fmt.Sprint(i+1))
		e := engines[slices.Index(urls(engines...), attempt.attributes["warmpath.endpoint"])]
		if h := e.Last().Header; !slices.Equal(h["Traceparent"], []string{attempt.traceparent()}) || h["Tracestate"] != nil || root.parent != "" {
			t.Errorf("attempt %d sent %v", i+1, h)
		}
	}
	const spans = 1 + 2*3 + 2 + 3 + 5
	eventually(t, "the spans to be counted", func() bool { return d.Metric("warmpath_spans_total", `outcome="exported"`) >= spans })
	if got := len(c.received()); got != spans {
		t.Errorf("got %d spans, want %d and none for health checks", got, spans)
	}
}

func TestSpansOfASplit(t *testing.T) {
	underBothProtocols(t, func(t *testing.T, protocol string) {
		c := startCollector(t)
		h := startHalves(t, protocol, 1, engine.Options{}, c.yaml(""))
		mustChat(t, h.balancer, streamed(hello), "X-Request-Id", "split")
		_, children := c.request("split", "queue attempt queue attempt")
		for i, e := range []*engine.Server{h.prefill[0], h.decode[0]} {
			attempt := children[1+2*i]
			attempt.want(t, "warmpath.role", []string{"prefill", "decode"}[i], "warmpath.endpoint", e.URL, "error.type", "")
			if got := e.Last().Header.Get("traceparent"); got != attempt.traceparent() {
				t.Errorf("%s got the parent %s, want %s", e.URL, got, attempt.traceparent())
			}
		}
	})
}

func TestSpansFollowSamplingAndReloads(t *testing.T) {
	t.Parallel()
	c, e := startCollector(t), startEngine(t, engine.Options{})
	d := front(t, logAccess, e.URL)
	const sampled, unsampled = "00-" + clientTrace + "-" + clientSpan + "-01", "00-" + clientTrace + "-" + clientSpan + "-00"
	send := func(id string, header ...string) (engineGot string) {
		mustChat(t, d, hello, append(header, "X-Request-Id", id)...)
		return e.Last().Header.Get("traceparent")
	}
	if got := send("off", "traceparent", sampled); got != sampled {
		t.Errorf("with tracing off the engine got %q", got)
	}
	must(t, d.Reload(logAccess+c.yaml("sample_ratio: 0")))
	if got := send("new"); !strings.HasSuffix(got, "-00") {
		t.Errorf("for a trace that isn't kept the engine got %q", got)
	}
	send("sampled", "traceparent", sampled)
	must(t, d.Reload(logAccess+c.yaml("sample_ratio: 1")))
	send("unsampled", "traceparent", unsampled)
	finish := holdStream(t, d, e, "demo")
	must(t, d.Reload(logAccess))
	finish()
	send("off again")
	lines := accessLines(t, d, 6)
	for id, want := range map[string]any{"off": nil, "new": nil, "sampled": clientTrace, "unsampled": clientTrace, "off again": nil} {
		if got := lines[id]["trace_id"]; got != want {
			t.Errorf("%s has the trace_id %v, want %v", id, got, want)
		}
	}
	d.Stop()
	if got := len(c.received()); got != 2*3 {
		t.Errorf("got %d spans by the stop, want those of the sampled request and of the held stream", got)
	}
}

func TestSpansAreSetUpByTheStandardVariables(t *testing.T) {
	t.Parallel()
	c, e := startCollector(t), startEngine(t, engine.Options{})
	d := daemontest.Start(t, options{Endpoints: urls(e), Program: daemontest.Build(t), Env: map[string]string{
		"OTEL_EXPORTER_OTLP_ENDPOINT": c.URL, "OTEL_EXPORTER_OTLP_HEADERS": "x-team=red", "OTEL_SERVICE_NAME": "front",
		"OTEL_RESOURCE_ATTRIBUTES": "zone=a", "OTEL_TRACES_SAMPLER": "always_on",
	}})
	mustChat(t, d, hello, "X-Request-Id", "one", "traceparent", "00-"+clientTrace+"-"+clientSpan+"-00")
	d.Stop()
	root, _ := c.request("one", "queue attempt")
	if root.want(t, "service.name", "front", "zone", "a"); c.header.Get("X-Team") != "red" {
		t.Errorf("the collector got %v", c.header)
	}
}

func TestSpansToADeadCollectorAreOnlyDropped(t *testing.T) {
	t.Parallel()
	dead := startEngine(t, engine.Options{})
	dead.Close()
	d := front(t, "tracing: {endpoint: '"+dead.URL+"'}", startEngine(t, engine.Options{}).URL)
	for round := range 2 {
		for range 5 {
			mustChat(t, d, streamed(hello))
		}
		eventually(t, "the spans to be dropped", func() bool { return d.Metric("warmpath_spans_total", `outcome="dropped"`) == float64(15*(round+1)) })
	}
	if warnings := strings.Count(d.Log(), "did not take some spans"); warnings != 1 {
		t.Errorf("%d warnings, want one", warnings)
	}
}
