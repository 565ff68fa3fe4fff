package e2e

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"testing"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	filter "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"
	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/types/known/structpb"

	"warmpath/daemon/daemontest"
)

const (
	// picking turns the picker on.
	picking           = "picker: {listen: 127.0.0.1:0, health_listen: 127.0.0.1:0}\n"
	destinationHeader = "X-Gateway-Destination-Endpoint"
	// subsetHeader becomes the subset hint in the tests' gateways.
	subsetHeader = "X-Test-Subset"
)

// A gateway takes the tests' requests, and asks a picker where to send them.
type gateway struct {
	url string
	// kill ends it at once, with every connection that it has.
	kill func()
}

// startGateway starts a simulated Envoy, or a real one under `make test-picker`. cheap keeps response bodies from the picker.
var startGateway = simulateGateway

// behindGateway makes the daemon's helpers send their requests through a gateway and its picker.
func behindGateway(t *testing.T, d *balancer, cheap bool) gateway {
	t.Helper()
	g := startGateway(t, d.Status().Picker.Listen, cheap)
	d.URL = g.url
	return g
}

// frontPicker is a fronter for a daemon that is only a picker.
func frontPicker(t *testing.T, yaml string, endpoints ...string) *balancer {
	t.Helper()
	d := front(t, "listen: off\n"+picking+yaml, endpoints...)
	behindGateway(t, d, false)
	return d
}

// inBothModes runs a test with and without response bodies.
func inBothModes(t *testing.T, test func(t *testing.T, cheap bool)) {
	t.Parallel()
	t.Run("bodies", func(t *testing.T) { test(t, false) })
	t.Run("cheap", func(t *testing.T) { test(t, true) })
}

var unverified = credentials.NewTLS(&tls.Config{InsecureSkipVerify: true})

func dialPicker(t *testing.T, address string, transport credentials.TransportCredentials) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(transport))
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func simulateGateway(t *testing.T, picker string, cheap bool) gateway {
	conn, engines := dialPicker(t, picker, unverified), &http.Transport{DisableKeepAlives: true, DisableCompression: true}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		x := simulatedExchange{t: t, client: w, cheap: cheap, answers: make(chan *extproc.ProcessingResponse, 1024)}
		err := x.open(ctx, cancel, conn)
		if err == nil {
			err = x.forward(ctx, r, engines)
		}
		if err != nil {
			x.fail()
		}
	}))
	kill := func() {
		conn.Close()
		server.CloseClientConnections()
		server.Close()
	}
	t.Cleanup(kill)
	return gateway{server.URL, kill}
}

// A simulatedExchange does with one request what Envoy 1.40 was seen to do.
type simulatedExchange struct {
	t       *testing.T
	client  http.ResponseWriter
	cheap   bool
	picker  extproc.ExternalProcessor_ProcessClient
	answers chan *extproc.ProcessingResponse
	// immediate is written before answers is closed.
	immediate *extproc.ImmediateResponse
	started   bool
}

func (x *simulatedExchange) open(ctx context.Context, cancel func(), conn *grpc.ClientConn) (err error) {
	if x.picker, err = extproc.NewExternalProcessorClient(conn).Process(ctx); err != nil {
		close(x.answers)
		return err
	}
	go func() {
		defer close(x.answers)
		for {
			answer, err := x.picker.Recv()
			if errors.Is(err, io.EOF) {
				return
			}
			if x.immediate = answer.GetImmediateResponse(); err != nil || x.immediate != nil {
				cancel()
				return
			}
			x.answers <- answer
		}
	}()
	return nil
}

// ask sends a message unless that is nil, and returns the next answer. A failure to send shows in the answers.
func (x *simulatedExchange) ask(message *extproc.ProcessingRequest) (*extproc.ProcessingResponse, error) {
	if message != nil {
		_ = x.picker.Send(message)
	}
	if answer, ok := <-x.answers; ok {
		return answer, nil
	}
	return nil, io.ErrUnexpectedEOF
}

// fail gives the client the picker's own response or a 503, or cuts a response that has begun.
func (x *simulatedExchange) fail() {
	if x.started {
		panic(http.ErrAbortHandler)
	}
	for range x.answers {
	}
	mutate(x.client.Header(), x.immediate.GetHeaders())
	x.client.WriteHeader(cmp.Or(int(x.immediate.GetStatus().GetCode()), http.StatusServiceUnavailable))
	_, _ = x.client.Write(x.immediate.GetBody())
}

func (x *simulatedExchange) forward(ctx context.Context, r *http.Request, engines http.RoundTripper) error {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	first := requestHead(r.Method, r.RequestURI, r.Header, len(body) == 0)
	if x.cheap {
		first.ProtocolConfig.ResponseBodyMode = filter.ProcessingMode_NONE
	}
	if subset := r.Header.Get(subsetHeader); subset != "" {
		first.MetadataContext = metadata("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", subset)
	}
	_ = x.picker.Send(first)
	for rest := body; len(rest) > 0; {
		piece := rest[:min(len(rest), 16<<10)]
		rest = rest[len(piece):]
		_ = x.picker.Send(requestBody(string(piece), len(rest) == 0))
	}
	pick, err := x.ask(nil)
	if err != nil {
		return err
	}
	header := r.Header.Clone()
	mutate(header, pick.GetRequestHeaders().GetResponse().GetHeaderMutation())
	if got := header.Values(destinationHeader); !slices.Equal(got, []string{destination(pick)}) {
		x.t.Errorf("the header names %q, and the metadata %q", got, destination(pick))
	}
	var returned []byte
	for end := len(body) == 0; !end; {
		answer, err := x.ask(nil)
		if err != nil {
			return err
		}
		piece := streamedPiece(answer.GetRequestBody())
		returned, end = append(returned, piece.GetBody()...), piece.GetEndOfStream()
	}
	if length := header.Get("Content-Length"); len(returned) > 0 && length != strconv.Itoa(len(returned)) {
		x.t.Errorf("a body of %d bytes has the length %q", len(returned), length)
	}

	request, err := http.NewRequestWithContext(ctx, r.Method, "http://"+destination(pick)+cmp.Or(header.Get(":path"), r.RequestURI), bytes.NewReader(returned))
	if err != nil {
		return err
	}
	header.Del(":path")
	request.Header = header
	response, err := engines.RoundTrip(request)
	if ctx.Err() != nil {
		return ctx.Err()
	} else if err != nil {
		response = &http.Response{StatusCode: http.StatusServiceUnavailable, Header: http.Header{}, Body: io.NopCloser(strings.NewReader("upstream connect error"))}
	}
	defer response.Body.Close()
	return x.relay(response)
}

func (x *simulatedExchange) relay(response *http.Response) error {
	answer, err := x.ask(responseHead(response.StatusCode, response.Header))
	if err != nil {
		return err
	}
	for name, values := range response.Header {
		x.client.Header()[name] = values
	}
	mutate(x.client.Header(), answer.GetResponseHeaders().GetResponse().GetHeaderMutation())
	x.client.Header().Del("Content-Length")
	x.client.WriteHeader(response.StatusCode)
	x.started = true
	for buffer, end := make([]byte, 16<<10), false; !end; {
		_ = http.NewResponseController(x.client).Flush()
		n, err := response.Body.Read(buffer)
		if end = errors.Is(err, io.EOF); err != nil && !end {
			return err
		}
		piece := buffer[:n]
		if !x.cheap {
			if answer, err = x.ask(responseBody(string(piece), end)); err != nil {
				return err
			}
			piece = streamedPiece(answer.GetResponseBody()).GetBody()
		}
		_, _ = x.client.Write(piece)
	}
	return nil
}

func headerMap(header http.Header, pseudo ...string) *core.HeaderMap {
	all := new(core.HeaderMap)
	for pair := range slices.Chunk(pseudo, 2) {
		all.Headers = append(all.Headers, &core.HeaderValue{Key: pair[0], RawValue: []byte(pair[1])})
	}
	for name, values := range header {
		for _, value := range values {
			all.Headers = append(all.Headers, &core.HeaderValue{Key: strings.ToLower(name), RawValue: []byte(value)})
		}
	}
	return all
}

func requestHead(method, path string, header http.Header, end bool) *extproc.ProcessingRequest {
	const duplex = filter.ProcessingMode_FULL_DUPLEX_STREAMED
	headers := &extproc.HttpHeaders{Headers: headerMap(header, ":method", method, ":path", path, ":authority", "gateway"), EndOfStream: end}
	return &extproc.ProcessingRequest{
		Request:        &extproc.ProcessingRequest_RequestHeaders{RequestHeaders: headers},
		ProtocolConfig: &extproc.ProtocolConfiguration{RequestBodyMode: duplex, ResponseBodyMode: duplex},
	}
}

func requestBody(text string, end bool) *extproc.ProcessingRequest {
	return &extproc.ProcessingRequest{Request: &extproc.ProcessingRequest_RequestBody{RequestBody: &extproc.HttpBody{Body: []byte(text), EndOfStream: end}}}
}

func responseHead(status int, header http.Header) *extproc.ProcessingRequest {
	headers := &extproc.HttpHeaders{Headers: headerMap(header, ":status", fmt.Sprint(status))}
	return &extproc.ProcessingRequest{Request: &extproc.ProcessingRequest_ResponseHeaders{ResponseHeaders: headers}}
}

func responseBody(text string, end bool) *extproc.ProcessingRequest {
	return &extproc.ProcessingRequest{Request: &extproc.ProcessingRequest_ResponseBody{ResponseBody: &extproc.HttpBody{Body: []byte(text), EndOfStream: end}}}
}

func metadata(namespace, key string, value any) *core.Metadata {
	fields, _ := structpb.NewStruct(map[string]any{key: value})
	return &core.Metadata{FilterMetadata: map[string]*structpb.Struct{namespace: fields}}
}

func destination(pick *extproc.ProcessingResponse) string {
	return pick.GetDynamicMetadata().GetFields()["envoy.lb"].GetStructValue().GetFields()["x-gateway-destination-endpoint"].GetStringValue()
}

func streamedPiece(answer *extproc.BodyResponse) *extproc.StreamedBodyResponse {
	return answer.GetResponse().GetBodyMutation().GetStreamedResponse()
}

func mutate(header http.Header, mutation *extproc.HeaderMutation) {
	for _, name := range mutation.GetRemoveHeaders() {
		header.Del(name)
	}
	for _, set := range mutation.GetSetHeaders() {
		header.Set(set.Header.Key, string(set.Header.RawValue))
	}
}

// asAnswer is what a client gets of an ImmediateResponse.
func asAnswer(message *extproc.ProcessingResponse) daemontest.Answer {
	immediate := message.GetImmediateResponse()
	a := answer{Status: int(immediate.GetStatus().GetCode()), Header: http.Header{}, Body: string(immediate.GetBody())}
	mutate(a.Header, immediate.GetHeaders())
	return a
}
