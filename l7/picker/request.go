package picker

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"time"

	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/peer"

	"warmpath/guards/quota"
	"warmpath/l7/dialect"
	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/picker/extproc"
	"warmpath/l7/router"
	"warmpath/l7/stream"
	"warmpath/l7/tracing"
)

// request is the part of an exchange that leads to a lease.
type request struct {
	// crowded is set if the stream is one more than Limits.Connections allows.
	crowded bool
	// holder is the tenant that the stream and its body count against, if the limits are shared.
	holder  *quota.Holdings
	head    http1.Request
	id      []byte
	idSpace [32]byte
	// authorized is set once access has its settings.
	authorized bool
	access     router.Access
	admission  router.Admission
	gateway    router.Gateway
	// healthCheck keeps the request out of the record.
	healthCheck bool
	// trace is nil unless the request is traced.
	trace *tracing.Request
	// upgrades is set for a WebSocket, whose body is the session and is passed on as it comes.
	upgrades bool

	// body and plan are let go as soon as Envoy has the request back, since it is sent only once.
	body     edge.Body
	inflated bool
	plan     *router.Plan
}

// takeRequestHead refuses what it can before any body is kept.
func (x *exchange) takeRequestHead(message *extproc.Request) *openai.Error {
	unreadable := parseHead(message.Header, &x.head)
	var denied *openai.Error
	x.access, denied = x.server.opts.Router.Authorize(&x.head)
	x.id, x.authorized = router.RequestID(&x.head, &x.idSpace), true
	x.record.Route, x.record.KeyTenant = x.access.Route, x.access.Tenant()
	x.record.SetRequestID(x.id)
	x.notePeer(message)
	x.healthCheck = x.access.IsHealthCheck(&x.head)
	if !x.healthCheck {
		x.trace = x.server.opts.Tracer.Begin(&x.head, x.record.Time)
		x.record.TraceID = x.trace.TraceID()
	}
	if message.HasModes {
		x.responseMode = message.ResponseMode
	}
	switch cause := misconfiguration(message); {
	case cause != "":
		return x.server.errProtocol(cause)
	case unreadable != nil:
		return router.Unreadable(unreadable)
	case x.overShare():
		return router.Unreadable(&http1.Error{Status: http.StatusTooManyRequests, Cause: fmt.Sprintf(
			"this key's tenant holds its share of the limit of %d open requests", x.limits.Connections)})
	case x.crowded:
		return router.Unreadable(&http1.Error{Status: http.StatusServiceUnavailable, Cause: fmt.Sprintf("the limit of %d open requests is reached", x.limits.Connections)})
	case x.healthCheck:
		x.answerHealthCheck()
		return nil
	case x.access.IsPreflight(&x.head):
		x.answer(http.StatusNoContent, x.ownFields(), nil, "preflight")
		return nil
	case denied != nil:
		return denied
	case x.head.Header.Get("upgrade") != nil && !x.access.Route.Is(openai.WebSocket):
		// The gateway would pass on whatever follows as it comes, and the engine would take it for further requests.
		return openai.Errorf(http.StatusBadRequest, "invalid_http", "%.200s takes no Upgrade header", x.head.Path)
	case x.responseMode == extproc.None && x.access.Route.Is(openai.CreatesJob) && x.access.Settings().Tenants[x.access.Tenant()].Isolate:
		// Only the response has the job's id. Without that, the job would be open to other tenants and closed to its own.
		return x.server.errProtocol("response_body_mode can't be NONE where an isolated tenant makes images, videos or meshes")
	case x.access.Route.Is(openai.Local):
		body, err := x.server.opts.Router.List(x.ctx, &x.access, &x.head)
		if err == nil {
			x.answer(http.StatusOK, append(x.ownFields(), router.JSONField...), body, "list")
		}
		return err
	}

	x.gateway = x.server.readHints(func(name string) string { return string(x.head.Header.Get(name)) })
	x.gateway.Subset, x.gateway.HidesBody = readSubset(message), x.responseMode == extproc.None
	x.phase, x.upgrades = requestBody, x.access.Route.Is(openai.WebSocket)
	if message.End || x.upgrades {
		return x.pick(extproc.RequestHeaders)
	}
	if err := x.body.Expect(x.head.Length, x.holder); err != nil {
		return router.Unreadable(err)
	}
	return nil
}

// answerHealthCheck passes while this picker stops, since the check is of the gateway, which may have another.
func (x *exchange) answerHealthCheck() {
	status := http.StatusServiceUnavailable
	if x.server.health.canPick() {
		status = http.StatusOK
	}
	x.answer(status, append(x.ownFields(), "Cache-Control: no-store\r\n"...), nil, "health")
}

// overShare counts the stream against its tenant, and reports whether that has too many.
func (x *exchange) overShare() bool {
	x.holder = x.server.opts.Edge.Holder(&x.head)
	if x.holder == nil {
		return false
	}
	held := x.holder.Streams.Add(1)
	return held > 1 && !quota.WithinShare(held, x.server.open.Load(), int64(x.limits.Connections))
}

// misconfiguration says why a stream that begins with this message can't be served, or returns "".
func misconfiguration(first *extproc.Request) string {
	switch {
	case first.Observes:
		return "observability_mode must be off"
	case !first.HasModes:
	case first.RequestMode != extproc.FullDuplex:
		return "request_body_mode must be FULL_DUPLEX_STREAMED"
	case first.ResponseMode != extproc.FullDuplex && first.ResponseMode != extproc.Streamed && first.ResponseMode != extproc.None:
		return "response_body_mode must be FULL_DUPLEX_STREAMED, STREAMED or NONE"
	}
	return ""
}

// parseHead spells Envoy's headers as an HTTP/1 head and parses that, so that the proxy's checks and
// limits apply. head then points to memory of its own.
func parseHead(header http1.Header, head *http1.Request) *http1.Error {
	size := 64
	for _, f := range header {
		size += len(f.Name) + len(f.Value) + len(": \r\n")
		if bytes.IndexByte(f.Name, '\n') >= 0 || bytes.IndexByte(f.Value, '\n') >= 0 {
			return &http1.Error{Status: http.StatusBadRequest, Cause: "malformed HTTP: a header holds a line break"}
		}
	}
	if size > http1.MaxHeadBytes || len(header) > http1.MaxFields {
		return &http1.Error{Status: http.StatusRequestHeaderFieldsTooLarge, Cause: fmt.Sprintf(
			"the headers are longer than %d bytes, or more than %d", http1.MaxHeadBytes, http1.MaxFields)}
	}
	text := append(append(make([]byte, 0, size), header.Get(":method")...), ' ')
	text = append(append(text, header.Get(":path")...), " HTTP/1.1\r\n"...)
	text = http1.AppendField(text, "host", header.Get(":authority"))
	for _, f := range header {
		if !bytes.HasPrefix(f.Name, []byte(":")) && !f.Is("host") {
			text = http1.AppendField(text, f.Name, f.Value)
		}
	}
	head.Header = make(http1.Header, 0, len(header)+1)
	return head.Parse(append(text, "\r\n"...))
}

// notePeer records the client's address if Envoy gives it, and otherwise Envoy's own. If that is a trusted
// proxy's, X-Forwarded-For leads on from it.
func (x *exchange) notePeer(message *extproc.Request) {
	if source := message.Attribute("source.address"); source != "" {
		x.record.Peer = parseAddress(source)
	} else if envoy, ok := peer.FromContext(x.ctx); ok {
		if address, ok := envoy.Addr.(*net.TCPAddr); ok {
			x.record.Peer = address.AddrPort()
		}
	}
	x.record.Peer = x.access.Settings().TrustedProxies.Client(x.record.Peer, x.head.Header)
}

func (x *exchange) takeRequestBody(message *extproc.Request) *openai.Error {
	if err := x.body.Append(message.Body); err != nil {
		return router.Unreadable(err)
	}
	if message.End || message.Part == extproc.RequestTrailers {
		return x.pick(message.Part)
	}
	return nil
}

// takeSession passes on what a WebSocket's client sends. Unless the engine has switched protocols, it would read that as a request.
func (x *exchange) takeSession(message *extproc.Request) *openai.Error {
	if !x.tunnel && len(message.Body) > 0 {
		return openai.Errorf(http.StatusBadRequest, "invalid_http", "data came before the WebSocket was open")
	}
	x.pass(message)
	return nil
}

// pick leases an endpoint for a request whose last part has come, and gives Envoy the request back.
func (x *exchange) pick(last extproc.Part) (err *openai.Error) {
	x.record.Time = time.Now()
	if x.inflated, err = router.IsCompressed(&x.head); err != nil {
		return err
	}
	if x.inflated {
		if err := x.body.Inflate(); err != nil {
			return router.Unreadable(err)
		}
	}
	body := x.body.Bytes()
	x.plan = x.server.plans.Get().(*router.Plan)
	request := router.Request{Access: x.access, Admission: &x.admission, Head: &x.head, Body: body, Received: x.record.Time, Gateway: &x.gateway, Spans: x.trace.Spans()}
	if err := x.server.opts.Router.Plan(x.ctx, &request, x.plan); err != nil {
		return err
	}
	if err := x.body.HoldCopies(x.copiedBytes()); err != nil {
		return router.Unreadable(err)
	}
	if err := x.plan.Reserve(x.ctx, router.RoleBoth, &x.lease); err != nil {
		return err
	}
	x.body.CountCopies(x.copiedBytes())
	x.leased = true
	x.lease.Sending()

	destination := x.lease.Member().Target.Address.AppendTo(make([]byte, 0, 64))
	message := extproc.AppendHeaders(make([]byte, 0, 256), extproc.RequestHeaders, x.requestChanges(destination, last != extproc.RequestHeaders))
	x.send(mem.SliceBuffer(extproc.AppendMetadata(message, balancerNamespace, destinationKey, destination)))
	if last == extproc.RequestBody || len(x.plan.Body) > 0 {
		x.sendBody(extproc.RequestBody, x.plan.Body, last == extproc.RequestBody)
	}
	if last == extproc.RequestTrailers {
		x.send(mem.SliceBuffer(extproc.AppendUnchanged(nil, last)))
	}
	x.dropPlan()
	t := &x.access.Settings().Timeouts
	x.silence = stream.NewSilence(time.Now(), stream.Timeouts{FirstByte: t.FirstByte, Idle: t.Idle, Stalled: 2 * t.Stall}, &x.lease)
	x.phase = responseHead
	return nil
}

// copiedBytes is the size of a rewritten body.
func (x *exchange) copiedBytes() int {
	if body := x.plan.Body; len(body) > 0 && &body[0] != &x.body.Bytes()[0] {
		return len(body)
	}
	return 0
}

// requestChanges makes the client's head the one that the proxy would send. The destination replaces
// any that the client gave.
func (x *exchange) requestChanges(destination []byte, hasBody bool) extproc.Mutation {
	member, plan := x.lease.Member(), x.plan
	changes := extproc.Set(make(extproc.Mutation, 0, 128), destinationKey, destination)
	for _, f := range x.head.Header {
		if x.access.Withholds(f, member, plan.HasClass()) || x.trace.Replaces(f) || x.inflated && f.Is("content-encoding") {
			changes = extproc.Remove(changes, f.Name)
		}
	}
	if prefix := member.Target.PathPrefix; prefix != "" || !bytes.Equal(plan.Query, x.head.Query) {
		changes = extproc.Set(changes, ":path", prefix+string(x.head.Path)+string(plan.Query))
	}
	fields := append(make([]byte, 0, 128), x.lease.SpanFields()...)
	if member.APIKey != "" {
		fields = http1.AppendField(fields, "Authorization", "Bearer "+member.APIKey)
	}
	if member.Target.Rank != "" {
		fields = http1.AppendField(fields, "X-data-parallel-rank", member.Target.Rank)
	}
	if priority, ok := plan.HeaderPriority(member); ok {
		fields = http1.AppendNumber(fields, dialect.PriorityHeader, priority)
	}
	if len(x.head.Header.Get("x-request-id")) == 0 {
		fields = http1.AppendField(fields, "X-Request-Id", x.id)
	}
	if hasBody {
		fields = http1.AppendNumber(fields, "Content-Length", int64(len(plan.Body)))
	}
	return extproc.SetLines(changes, fields)
}

// dropPlan lets go of the prompt.
func (x *exchange) dropPlan() {
	if x.plan != nil {
		x.record.Decision = x.plan.Decision
		x.plan.Reset()
		x.server.plans.Put(x.plan)
		x.plan = nil
	}
	x.body.Free()
}

// ownFields returns the header lines that every response has.
func (x *exchange) ownFields() []byte {
	if !x.authorized {
		return nil
	}
	return x.admission.AppendFields(x.access.AppendOwnFields(make([]byte, 0, 256), &x.head, x.id, &x.record.Placement))
}
