package e2e

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	filter "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"
	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

const serving, notServing = health.HealthCheckResponse_SERVING, health.HealthCheckResponse_NOT_SERVING

func askHealth(t *testing.T, conn *grpc.ClientConn, service string) (health.HealthCheckResponse_ServingStatus, error) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	answer, err := health.NewHealthClient(conn).Check(ctx, &health.HealthCheckRequest{Service: service})
	return answer.GetStatus(), err
}

// checkHealth asks as the kubelet does.
func checkHealth(t *testing.T, d *balancer, service string) health.HealthCheckResponse_ServingStatus {
	t.Helper()
	conn := dialPicker(t, d.Status().Picker.HealthListen, insecure.NewCredentials())
	defer conn.Close()
	answer, err := askHealth(t, conn, service)
	must(t, err)
	return answer
}

// A script is one ext_proc stream, on which the test plays Envoy.
type script struct {
	t      *testing.T
	stream extproc.ExternalProcessor_ProcessClient
	leave  context.CancelFunc
}

func openScript(t *testing.T, d *balancer, messages ...*extproc.ProcessingRequest) *script {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	stream, err := extproc.NewExternalProcessorClient(dialPicker(t, d.Status().Picker.Listen, unverified)).Process(ctx)
	must(t, err)
	return (&script{t, stream, cancel}).send(messages...)
}

// send ignores a stream that has ended, which the next answer shows.
func (s *script) send(messages ...*extproc.ProcessingRequest) *script {
	for _, message := range messages {
		_ = s.stream.Send(message)
	}
	return s
}

func (s *script) next() *extproc.ProcessingResponse {
	s.t.Helper()
	answer, err := s.stream.Recv()
	must(s.t, err)
	return answer
}

// picked reads the answers to a request whose body came in one piece, and returns the destination.
func (s *script) picked() string {
	s.t.Helper()
	pick := s.next()
	if destination(pick) == "" || !streamedPiece(s.next().GetRequestBody()).GetEndOfStream() {
		s.t.Fatalf("got %v, want a destination and then the whole body", pick)
	}
	return destination(pick)
}

func (s *script) wantEnd() {
	s.t.Helper()
	if answer, err := s.stream.Recv(); !errors.Is(err, io.EOF) {
		s.t.Fatalf("got %v and %v, want the end of the stream", answer, err)
	}
}

func chatHead(edit func(*extproc.ProcessingRequest)) *extproc.ProcessingRequest {
	head := requestHead(http.MethodPost, chatPath, http.Header{"Content-Type": {"application/json"}}, false)
	if edit != nil {
		edit(head)
	}
	return head
}

var eventStream = http.Header{"Content-Type": {"text/event-stream"}}

func TestProtocolAnswersHeadersBodyAndTrailersInOrder(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, picking, e.URL)
	body := streamed(say(strings.Repeat("x", 150_000))).JSON()
	// Not every gateway names its modes.
	s := openScript(t, d, chatHead(func(m *extproc.ProcessingRequest) { m.ProtocolConfig = nil }), requestBody(body[:10], false), requestBody(body[10:], false),
		&extproc.ProcessingRequest{Request: &extproc.ProcessingRequest_RequestTrailers{RequestTrailers: &extproc.HttpTrailers{}}})
	if pick := s.next(); destination(pick) != e.Addr {
		t.Fatalf("got %v", pick)
	}
	returned, answer := "", s.next()
	for ; answer.GetRequestTrailers() == nil; answer = s.next() {
		piece := streamedPiece(answer.GetRequestBody())
		if returned += string(piece.GetBody()); piece == nil || len(piece.Body) > 62_000 || piece.EndOfStream {
			t.Fatalf("got %.200v before the trailers", answer)
		}
	}
	if returned != body {
		t.Fatalf("%d of %d bytes came back", len(returned), len(body))
	}

	forged := http.Header{"Content-Type": eventStream["Content-Type"], "X-Warmpath-Secret": {"the engine's"}}
	mutate(forged, s.send(responseHead(200, forged)).next().GetResponseHeaders().GetResponse().GetHeaderMutation())
	if forged.Get("X-Warmpath-Secret") != "" || forged.Get("X-Warmpath-Endpoint") != e.URL {
		t.Errorf("the client gets %v", forged)
	}
	for _, piece := range []string{event("Hi")[:9], event("Hi")[9:], ""} {
		if got := streamedPiece(s.send(responseBody(piece, false)).next().GetResponseBody()); got == nil || string(got.Body) != piece || got.EndOfStream {
			t.Fatalf("%q came back as %v", piece, got)
		}
	}
	if d.Endpoint(e.URL).Inflight != 1 || d.Metric("warmpath_ttft_seconds_count") != 1 {
		t.Error("the lease or its first token is missing")
	}
	if last := s.send(&extproc.ProcessingRequest{Request: &extproc.ProcessingRequest_ResponseTrailers{ResponseTrailers: &extproc.HttpTrailers{}}}).next(); last.GetResponseTrailers() == nil {
		t.Fatalf("got %v", last)
	}
	if recent := d.Status().Recent; d.Endpoint(e.URL).Inflight != 0 || len(recent) != 1 || recent[0].Status != 200 {
		t.Errorf("the lease outlived its response, or its record is %+v", recent)
	}
	s.wantEnd()
}

func TestProtocolLeavesAStreamedResponseAlone(t *testing.T) {
	t.Parallel()
	d := front(t, picking, startEngine(t, engine.Options{}).URL)
	s := openScript(t, d, chatHead(func(m *extproc.ProcessingRequest) { m.ProtocolConfig.ResponseBodyMode = filter.ProcessingMode_STREAMED }), requestBody(hello.JSON(), true))
	s.picked()
	s.send(responseHead(200, nil)).next()
	answer := s.send(responseBody(`{"usage":{"prompt_tokens":9,"prompt_tokens_details":{"cached_tokens":4}}}`, true)).next()
	if recent := d.Status().Recent; answer.GetResponseBody() == nil || answer.GetResponseBody().Response != nil || recent[0].PromptTokens != 9 || *recent[0].CachedTokens != 4 {
		t.Errorf("got %v, and recorded %+v", answer, recent)
	}
}

func TestProtocolTakesASubsetAsAList(t *testing.T) {
	t.Parallel()
	engines, fleet := startFleet(t, 3, engine.Options{})
	d := front(t, picking, fleet...)
	ask := func(subset any) *script {
		return openScript(t, d, chatHead(func(m *extproc.ProcessingRequest) {
			m.MetadataContext = metadata("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", subset)
		}), requestBody(hello.JSON(), true))
	}
	for _, e := range engines {
		s := ask([]any{"[::1]:8000", e.Addr})
		if got := s.picked(); got != e.Addr {
			t.Errorf("got %s, want %s", got, e.Addr)
		}
		s.leave()
	}
	for _, empty := range []any{[]any{}, "", 7} {
		wantRefusal(t, asAnswer(ask(empty).next()), http.StatusServiceUnavailable, "subset")
	}
}

func TestProtocolBlamesNobodyWhenAnotherEndpointServed(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, picking, e.URL)
	for _, served := range []string{"127.0.0.9:1", e.Addr} {
		s := openScript(t, d, chatHead(nil), requestBody(hello.JSON(), true))
		s.picked()
		head := responseHead(502, nil)
		head.MetadataContext = metadata("envoy.lb", "x-gateway-destination-endpoint-served", served)
		s.send(head).next()
		if got := streamedPiece(s.send(responseBody("bad gateway", true)).next().GetResponseBody()); string(got.GetBody()) != "bad gateway" {
			t.Errorf("the body came back as %v", got)
		}
		blamed, logged := d.Metric("warmpath_attempt_failures_total") > 0, d.Status().Recent[0].Endpoint
		if blamed != (served == e.Addr) || !strings.HasSuffix(logged, served) || d.Metric("warmpath_picker_served_elsewhere_total") != 1 {
			t.Errorf("%s served, but %s is logged, and the pick is blamed: %v", served, logged, blamed)
		}
	}
}

func TestProtocolRefusesWhatCannotWork(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, picking, e.URL)
	header := func(name, value string) *extproc.ProcessingRequest {
		return requestHead(http.MethodPost, chatPath, http.Header{name: {value}}, false)
	}
	for words, test := range map[string]struct {
		status int
		first  *extproc.ProcessingRequest
	}{
		"request_body_mode":  {500, chatHead(func(m *extproc.ProcessingRequest) { m.ProtocolConfig.RequestBodyMode = filter.ProcessingMode_NONE })},
		"response_body_mode": {500, chatHead(func(m *extproc.ProcessingRequest) { m.ProtocolConfig.ResponseBodyMode = filter.ProcessingMode_BUFFERED })},
		"observability_mode": {500, chatHead(func(m *extproc.ProcessingRequest) { m.ObservabilityMode = true })},
		"out of order":       {500, requestBody("{}", true)},
		"line break":         {400, header("X-Note", "a\r\nX-Forged: b")},
		"control character":  {400, header("X-Note", "a\x00")},
		"no Upgrade":         {400, header("Upgrade", "websocket")},
		"longer than":        {431, header("X-Note", strings.Repeat("a", 70_000))},
		"larger than":        {413, header("Content-Length", "100000000")},
	} {
		s := openScript(t, d, test.first)
		if a := asAnswer(s.next()); a.Status != test.status || !strings.Contains(a.Body, words) {
			t.Errorf("got %s, want %d with %q", show(a), test.status, words)
		}
		s.wantEnd()
	}
	if d.Metric("warmpath_picker_protocol_errors_total") != 4 || strings.Count(d.Log(), "misconfigured") == 0 {
		t.Error("the gateway's mistakes were not counted, or not logged")
	}

	early := openScript(t, d, requestHead(http.MethodGet, "/v1/realtime", http.Header{"Upgrade": {"websocket"}}, false))
	early.next()
	wantRefusal(t, asAnswer(early.send(requestBody("POST /reset_prefix_cache HTTP/1.1\r\n\r\n", false)).next()), 400, "before the WebSocket")

	// A stream that ended well would let the request go on unrouted.
	unfinished := openScript(t, d, chatHead(nil))
	must(t, unfinished.stream.CloseSend())
	if _, err := unfinished.stream.Recv(); status.Code(err) != codes.Aborted {
		t.Errorf("half a request ended with %v", err)
	}
}

func TestProtocolPassesOnAnAnswerOfEnvoysOwn(t *testing.T) {
	t.Parallel()
	d := front(t, picking, startEngine(t, engine.Options{}).URL)
	for _, before := range [][]*extproc.ProcessingRequest{nil, {chatHead(nil), requestBody("{", false)}} {
		s := openScript(t, d, before...).send(responseHead(408, nil), responseBody("too slow", true))
		if head, body := s.next(), s.next(); head.GetResponseHeaders() == nil || string(streamedPiece(body.GetResponseBody()).GetBody()) != "too slow" {
			t.Errorf("got %v and %v", head, body)
		}
		s.wantEnd()
	}
}

func TestProtocolSharesTheProxysBounds(t *testing.T) {
	t.Parallel()
	const limits = picking + "limits: {body_bytes: 64KiB, buffered_bytes: 64KiB, connections: 2"
	d := front(t, limits+"}", startEngine(t, engine.Options{}).URL)
	large := strings.Repeat(" ", 40<<10)
	hoarder := openScript(t, d, chatHead(nil), requestBody(large, false))
	eventually(t, "the body to be counted", func() bool { return d.Metric("warmpath_buffered_request_bytes") >= 40<<10 })
	wantRefusal(t, d.Chat(hello), http.StatusTooManyRequests, "buffered")
	wantRefusal(t, asAnswer(openScript(t, d, chatHead(nil), requestBody(large, true)).next()), http.StatusTooManyRequests, "buffered")
	eventually(t, "one stream", func() bool { return d.Metric("warmpath_picker_streams") == 1 })

	idler := openScript(t, d, chatHead(nil))
	eventually(t, "two streams", func() bool { return d.Metric("warmpath_picker_streams") == 2 })
	wantRefusal(t, asAnswer(openScript(t, d, chatHead(nil)).next()), http.StatusServiceUnavailable, "limit of 2")
	idler.leave()
	wantRefusal(t, asAnswer(hoarder.send(requestBody(large, false)).next()), http.StatusRequestEntityTooLarge, "larger than")
	eventually(t, "no stream", func() bool { return d.Metric("warmpath_picker_streams") == 0 })

	for key, messages := range map[string][]*extproc.ProcessingRequest{"head_timeout": nil, "body_timeout": {chatHead(nil), requestBody("{", false)}} {
		reload(t, d, picking+"limits: {"+key+": 100ms}")
		if a := asAnswer(openScript(t, d, messages...).next()); a.Status != http.StatusRequestTimeout || !strings.Contains(a.Body, key[:4]) {
			t.Errorf("%s gave %s", key, show(a))
		}
	}
	if held := d.Metric("warmpath_buffered_request_bytes"); held != 0 {
		t.Errorf("%v bytes are still held", held)
	}
}

func TestProtocolGivesUpOnAGatewayThatStopsReading(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{})
	d := front(t, picking+"limits: {write_timeout: 200ms}", e.URL)
	openScript(t, d, chatHead(nil), requestBody(hello.JSON()+strings.Repeat(" ", 1<<20), true))
	eventually(t, "the request to be given up", func() bool { return len(d.Status().Recent) == 1 })
	if d.Metric("warmpath_buffered_request_bytes") != 0 || d.Endpoint(e.URL).Inflight != 0 {
		t.Error("its body or its lease is still held")
	}
}

func TestProtocolHealthFollowsTheFleetAndTheShutdown(t *testing.T) {
	t.Parallel()
	d := front(t, "listen: off\n"+picking)
	kubelet, envoy := dialPicker(t, d.Status().Picker.HealthListen, insecure.NewCredentials()), dialPicker(t, d.Status().Picker.Listen, unverified)
	wantHealth := func(conn *grpc.ClientConn, ready health.HealthCheckResponse_ServingStatus) {
		t.Helper()
		for service, want := range map[string]health.HealthCheckResponse_ServingStatus{
			"liveness": serving, "readiness": ready, "": ready, extproc.ExternalProcessor_ServiceDesc.ServiceName: ready,
		} {
			if got, err := askHealth(t, conn, service); got != want {
				t.Errorf("%q is %v (%v), want %v", service, got, err, want)
			}
		}
	}
	wantHealth(kubelet, notServing)
	wantHealth(envoy, notServing)
	if _, err := askHealth(t, kubelet, "other"); status.Code(err) != codes.NotFound {
		t.Errorf("an unknown service gave %v", err)
	}
	wantRefusal(t, asAnswer(openScript(t, d, chatHead(nil), requestBody(hello.JSON(), true)).next()), http.StatusServiceUnavailable, "no endpoint")

	watch, err := health.NewHealthClient(envoy).Watch(t.Context(), &health.HealthCheckRequest{Service: "readiness"})
	must(t, err)
	for _, want := range []health.HealthCheckResponse_ServingStatus{notServing, serving} {
		if got, err := watch.Recv(); got.GetStatus() != want {
			t.Fatalf("the watch gave %v and %v, want %v", got, err, want)
		}
		reload(t, d, "listen: off\n"+picking+endpointsKey(startEngine(t, engine.Options{}).URL))
	}
	wantHealth(kubelet, serving)

	open := openScript(t, d, chatHead(nil), requestBody(hello.JSON(), true))
	open.picked()
	d.Shutdown()
	eventually(t, "readiness to fail", func() bool { ready, _ := askHealth(t, kubelet, "readiness"); return ready == notServing })
	wantHealth(kubelet, notServing)
	open.send(responseHead(200, nil)).next()
	open.send(responseBody("{}", true)).next()
	open.wantEnd()
}

func TestProtocolCutsWhatOutlastsTheShutdownGrace(t *testing.T) {
	t.Parallel()
	d := front(t, picking+"shutdown_grace: 100ms\nlog: {access_file: access.log}", startEngine(t, engine.Options{}).URL)
	s := openScript(t, d, chatHead(nil), requestBody(hello.JSON(), true))
	s.picked()
	s.send(responseHead(200, eventStream)).next()
	d.Shutdown()
	if _, err := s.stream.Recv(); status.Code(err) != codes.Unavailable {
		t.Errorf("the stream ended with %v", err)
	}
	d.Stop()
	for _, line := range accessLines(t, d, 1) {
		if line["ended_by"] != "balancer" || !strings.Contains(d.Log(), "cut 1 unfinished") {
			t.Errorf("the cut was logged as %v", line)
		}
	}
}

func TestProtocolTLS(t *testing.T) {
	t.Parallel()
	own, gateway := daemontest.NewIdentity(t), daemontest.NewIdentity(t)
	clients := map[string]credentials.TransportCredentials{
		"plain": insecure.NewCredentials(), "trusting": unverified, "verifying": credentials.NewTLS(&tls.Config{RootCAs: own.Roots}),
		"certified": credentials.NewTLS(&tls.Config{RootCAs: own.Roots, Certificates: []tls.Certificate{gateway.Pair}}),
	}
	for setting, admitted := range map[string]string{
		"":                                      "trusting",
		"plaintext: true":                       "plain",
		"tls: {cert_file: cert, key_file: key}": "trusting verifying certified",
		"tls: {cert_file: cert, key_file: key, client_ca_file: ca}": "certified",
	} {
		d := daemontest.Start(t, options{YAML: "picker:\n  listen: 127.0.0.1:0\n  " + setting, Files: map[string]string{"cert": own.Cert, "key": own.Key, "ca": gateway.Cert}})
		for name, transport := range clients {
			if _, err := askHealth(t, dialPicker(t, d.Status().Picker.Listen, transport), "liveness"); (err == nil) != strings.Contains(admitted, name) {
				t.Errorf("with %q, a %s client got %v", setting, name, err)
			}
		}
	}
}

// An engine sends message_start with its first token, and may then keep a tool call back for long.
func TestProtocolTakesAnOpeningEventForTheFirstToken(t *testing.T) {
	t.Parallel()
	d := front(t, picking, startEngine(t, engine.Options{}).URL)
	const body = `{"model":"demo","max_tokens":9,"stream":true,"messages":[{"role":"user","content":"Hello"}]}`
	s := openScript(t, d, requestHead(http.MethodPost, "/v1/messages", http.Header{"Content-Type": {"application/json"}}, false), requestBody(body, true))
	defer s.leave()
	s.picked()
	s.send(responseHead(200, eventStream)).next()
	s.send(responseBody("event: message_start\ndata: {\"type\":\"message_start\",\"message\":{}}\n\n", false)).next()
	eventually(t, "the first token", func() bool { return d.Metric("warmpath_ttft_seconds_count") == 1 })
}

func TestProtocolCountsTheUsageOfAnotherEndpointsAnswer(t *testing.T) {
	t.Parallel()
	d := front(t, picking, startEngine(t, engine.Options{}).URL)
	s := openScript(t, d, chatHead(nil), requestBody(hello.JSON(), true))
	s.picked()
	head := responseHead(200, nil)
	head.MetadataContext = metadata("envoy.lb", "x-gateway-destination-endpoint-served", "127.0.0.9:1")
	s.send(head).next()
	s.send(responseBody(`{"usage":{"prompt_tokens":9,"completion_tokens":70}}`, true)).next()
	if output := d.Metric("warmpath_tenant_tokens_total", `kind="output"`); output != 70 || d.Metric("warmpath_endpoint_prompt_tokens_total") != 0 {
		t.Errorf("%v of 70 output tokens were counted, or the pick was credited", output)
	}
}
