package picker

import (
	"context"
	"errors"
	"io"
	"net/http"
	"runtime/debug"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"warmpath/l7/edge"
	"warmpath/l7/openai"
	"warmpath/l7/picker/extproc"
	"warmpath/l7/record"
	"warmpath/l7/router"
)

// A phase is what an exchange waits for.
type phase uint8

const (
	requestHead phase = iota
	requestBody
	responseHead
	responseBody
	// over means that the lease is finished and the request recorded.
	over
)

// errUnanswered ends a stream that brought no whole request. Were it to end well, Envoy would send
// the request on as it came, to a destination of the client's choosing.
var errUnanswered = status.Error(codes.Aborted, "the request was not answered")

// An exchange is one stream from Envoy, and so one request and its response.
type exchange struct {
	server *Server
	envoy  grpc.ServerStream
	ctx    context.Context
	cancel context.CancelFunc
	limits *edge.Limits
	// sendTimer ends the stream if Envoy stops reading it.
	sendTimer *time.Timer

	// mu is held by the stream's goroutine, except while that waits for a message, and by the deadline's timer.
	mu       sync.Mutex
	phase    phase
	deadline deadline
	// failure is the stream's status, once the exchange is over.
	failure error
	request
	response
	lease  router.Lease
	record record.Record
}

// process serves one stream.
func (s *Server) process(envoy grpc.ServerStream) error {
	ctx, edge := envoy.Context(), s.opts.Edge
	x := &exchange{server: s, envoy: envoy, ctx: ctx, cancel: ctx.Value(cancelKey{}).(context.CancelFunc), limits: edge.Limits()}
	x.body, x.responseMode = edge.NewBody(), extproc.FullDuplex
	x.record = record.Record{Time: time.Now(), EndedBy: record.EndedComplete, CachedTokens: -1}
	x.crowded = s.open.Add(1) > int64(x.limits.Connections)
	defer s.open.Add(-1)
	x.mu.Lock()
	defer x.mu.Unlock()
	var in incoming
	for x.phase != over {
		x.watch()
		x.mu.Unlock()
		err := envoy.RecvMsg(&in)
		x.mu.Lock()
		x.step(&in.Request, err)
		in.free()
	}
	return x.failure
}

// step takes Envoy's next message, or the error that came in its place.
func (x *exchange) step(message *extproc.Request, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			x.server.panics.Inc()
			x.server.opts.Logger.Error("a request panicked", "request_id", x.record.RequestID(), "cause", cause, "stack", string(debug.Stack()))
			x.refuse(openai.Errorf(http.StatusInternalServerError, "internal_error", "warmpath failed on this request; its log has the cause"))
		}
	}()
	var refusal *openai.Error
	switch {
	case x.phase == over:
	case err != nil:
		x.streamEnded(err)
	case message.Part == 0:
	case x.phase == requestHead && message.Part == extproc.RequestHeaders:
		refusal = x.takeRequestHead(message)
	case x.phase == requestBody && (message.Part == extproc.RequestBody || message.Part == extproc.RequestTrailers):
		refusal = x.takeRequestBody(message)
	case x.phase < responseBody && message.Part == extproc.ResponseHeaders:
		x.takeResponseHead(message)
	case x.phase == responseBody && (message.Part == extproc.ResponseBody || message.Part == extproc.ResponseTrailers):
		x.takeResponseBody(message)
	case x.upgrades && (message.Part == extproc.RequestBody || message.Part == extproc.RequestTrailers):
		refusal = x.takeSession(message)
	default:
		refusal = x.server.errProtocol("a message came out of order: request_header_mode and response_header_mode must be SEND")
	}
	if refusal != nil {
		x.refuse(refusal)
	}
}

// errProtocol is the refusal of a gateway that is set up in a way that can't work.
func (s *Server) errProtocol(cause string) *openai.Error {
	s.protocolErrors.Inc()
	const everySeconds = 10
	if now, last := time.Now().Unix(), s.warnedAt.Load(); now-last >= everySeconds && s.warnedAt.CompareAndSwap(last, now) {
		s.opts.Logger.Warn("a gateway's ext_proc filter is misconfigured", "cause", cause)
	}
	return openai.Errorf(http.StatusInternalServerError, "gateway_misconfigured", "the gateway's ext_proc filter is misconfigured: %s", cause)
}

// streamEnded is for a stream that ends before its response was seen to. A client that hangs up and
// an engine that is cut off look the same, so the engine is not blamed.
func (x *exchange) streamEnded(err error) {
	if code := status.Code(err); code == codes.Internal || code == codes.ResourceExhausted {
		x.server.protocolErrors.Inc()
	}
	switch {
	case x.server.cutting.Load():
		x.record.EndedBy = record.EndedBalancer
	case x.phase == responseBody && (x.responseMode == extproc.None || x.tunnel):
		x.finish(router.Outcome{End: router.Answered})
		return
	default:
		x.record.EndedBy = record.EndedClient
	}
	x.failure = errUnanswered
	if !errors.Is(err, io.EOF) {
		x.failure = err
	}
	if x.phase < responseBody {
		x.record.Status = record.StatusClientLeft
	}
	x.finish(router.Outcome{End: router.ClientLeft})
}

// refuse is the one place where a failure becomes a response, or a cut if the client has a head.
func (x *exchange) refuse(err *openai.Error) {
	if x.phase == over {
		x.failure = errUnanswered
		return
	}
	if x.ctx.Err() != nil {
		x.streamEnded(x.ctx.Err())
		return
	}
	if x.record.EndedBy == record.EndedComplete {
		x.record.EndedBy = record.EndedBalancer
	}
	if x.phase != responseBody {
		x.record.Error = err.Code
	}
	fields, body := x.access.Refusal(x.ownFields(), err)
	x.answer(err.Status, fields, body, err.Code)
}

// answer has Envoy give the client a response that is at hand.
func (x *exchange) answer(status int, fields, body []byte, details string) {
	if x.phase != responseBody {
		x.record.Status = status
	}
	message := extproc.AppendImmediate(nil, status, extproc.SetLines(nil, fields), body, "warmpath_"+details)
	x.finish(router.Outcome{End: router.Cancelled})
	x.send(mem.SliceBuffer(message))
}

// send may wait for Envoy to read. If it fails, so does the next wait for a message.
func (x *exchange) send(message mem.Buffer) {
	if x.sendTimer == nil {
		x.sendTimer = time.AfterFunc(x.limits.WriteTimeout, x.cancel)
	} else {
		x.sendTimer.Reset(x.limits.WriteTimeout)
	}
	if x.envoy.SendMsg(message) != nil {
		x.cancel()
	}
	x.sendTimer.Stop()
}

// sendBody gives Envoy the next bytes of a FullDuplex body.
func (x *exchange) sendBody(part extproc.Part, body []byte, end bool) {
	for len(body) > extproc.MaxPieceBytes && x.ctx.Err() == nil {
		x.send(bodyMessage(part, body[:extproc.MaxPieceBytes], false))
		body = body[extproc.MaxPieceBytes:]
	}
	if x.ctx.Err() == nil {
		x.send(bodyMessage(part, body, end))
	}
}

// pass lets a piece of a body, or trailers, go on unchanged.
func (x *exchange) pass(message *extproc.Request) {
	if message.Part == extproc.RequestBody || message.Part == extproc.ResponseBody && x.responseMode == extproc.FullDuplex {
		x.sendBody(message.Part, message.Body, message.End)
	} else {
		x.send(mem.SliceBuffer(extproc.AppendUnchanged(nil, message.Part)))
	}
}

// finish gives back all that the exchange holds, and records the request. Every exchange ends here, once.
func (x *exchange) finish(outcome router.Outcome) {
	began := x.phase != requestHead || x.record.EndedBy != record.EndedClient
	x.phase = over
	x.deadline.stop()
	x.dropPlan()
	x.finishLease(outcome)
	x.record.Limit = x.admission.Refused()
	x.record.SetUsage(&x.reader.Usage)
	x.admission.Settle(x.record.UsedTokens())
	if x.holder != nil {
		x.holder.Streams.Add(-1)
	}
	if began && !x.healthCheck {
		x.record.Duration = time.Since(x.record.Time)
		x.server.opts.Recorder.Add(&x.record)
		x.trace.End(&x.record)
	}
}
