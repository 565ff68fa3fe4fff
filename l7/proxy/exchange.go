package proxy

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/http"
	"runtime/debug"
	"time"

	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/record"
	"warmpath/l7/router"
	"warmpath/l7/stream"
)

// maxKeptBytes bounds the scratch space that a pooled object keeps.
const maxKeptBytes = 4 << 10

// exchange is one request and its response. One goroutine owns it.
type exchange struct {
	visit
	response edge.Response
	stream   stream.Stream
	// first is the leg that each attempt begins with.
	first leg
	// fields is scratch space for the header lines of one response at a time.
	fields  []byte
	idSpace [32]byte
}

// visit is the part of an exchange that starts empty for each request.
type visit struct {
	proxy   *Proxy
	conn    *edge.Conn
	request *edge.Request
	id      []byte
	access  router.Access
	// inflated is set if the body came compressed.
	inflated bool
	// plan is nil once the request can't be sent again.
	plan *router.Plan
	// relaying is the leg whose response the stream has, and kept the last error that was retried.
	relaying *leg
	kept     *keptAnswer
	record   record.Record
}

// Serve implements edge.Handler.
func (p *Proxy) Serve(c *edge.Conn, r *edge.Request) (keepAlive bool) {
	x := p.exchanges.Get().(*exchange)
	x.visit = visit{proxy: p, conn: c, request: r, id: requestID(r, &x.idSpace)}
	x.record.EndedBy, x.record.CachedTokens = record.EndedComplete, -1
	x.response.Reset(c)
	defer func() {
		if cause := recover(); cause != nil {
			p.panics.Inc()
			p.opts.Logger.Error("a request panicked", "request_id", string(x.id), "cause", cause, "stack", string(debug.Stack()))
			x.record.EndedBy = record.EndedBalancer
			x.refuse(openai.Errorf(http.StatusInternalServerError, "internal_error", "warmpath failed on this request; its log has the cause"))
		}
		keepAlive = x.response.KeepAlive()
		x.finish()
	}()
	if err := x.serve(); err != nil {
		x.refuse(err)
	}
	return
}

func requestID(r *edge.Request, space *[32]byte) []byte {
	if id := r.Header.Get("x-request-id"); len(id) > 0 {
		return id
	}
	var random [16]byte
	binary.LittleEndian.PutUint64(random[:], rand.Uint64())
	binary.LittleEndian.PutUint64(random[8:], rand.Uint64())
	return hex.AppendEncode(space[:0], random[:])
}

func (x *exchange) serve() (err *openai.Error) {
	r, routing := x.request, x.proxy.opts.Router
	x.access, err = routing.Authorize(&r.Request)
	settings := x.access.Settings()
	x.record.Route = x.access.Route
	x.stream.Reset(&x.response, stream.Options{HeadWait: settings.Timeouts.StreamHead, Heartbeat: settings.Timeouts.Heartbeat})
	switch {
	case r.Err != nil:
		return errUnreadable(r.Err)
	case isPreflight(settings.CORSOrigins, r):
		x.send(&stream.Answer{Status: http.StatusNoContent, Fields: x.ownFields()})
		return nil
	case err != nil:
		return err
	case r.Unread():
		return openai.RetryLater("config_changed", "the configuration changed while this request was arriving")
	case x.access.Route.Is(openai.Local):
		body, err := routing.List(x.conn.Context(), &x.access, &r.Request)
		if err == nil {
			x.send(&stream.Answer{Status: http.StatusOK, Fields: append(x.ownFields(), jsonField...), Body: body})
		}
		return err
	}
	if x.inflated, err = inflate(x.conn, r); err != nil {
		return err
	}
	x.plan = x.proxy.plans.Get().(*router.Plan)
	if err := routing.Plan(x.conn.Context(), &router.Request{Access: x.access, Head: &r.Request, Body: r.Body, Received: r.Received}, x.plan); err != nil {
		return err
	}
	return x.forward(x.conn.Context())
}

// inflate undoes the request's content coding, since the engines don't, and reports whether it had one.
func inflate(c *edge.Conn, r *edge.Request) (bool, *openai.Error) {
	coding := r.Header.Get("content-encoding")
	switch {
	case len(coding) == 0 || http1.EqualFold(coding, "identity"):
		return false, nil
	case !http1.EqualFold(coding, "gzip") && !http1.EqualFold(coding, "x-gzip"):
		return false, openai.Errorf(http.StatusUnsupportedMediaType, "unsupported_encoding", "Content-Encoding %.40q is not supported: use gzip or none", coding)
	}
	if err := c.Inflate(); err != nil {
		return false, errUnreadable(err)
	}
	return true, nil
}

// dropPlan lets go of everything that only another attempt would need.
func (x *exchange) dropPlan() {
	if x.plan == nil {
		return
	}
	x.record.Decision = x.plan.Decision
	x.plan.Reset()
	x.proxy.plans.Put(x.plan)
	x.plan, x.kept = nil, nil
}

// finish records the request, and returns the exchange to its pool.
func (x *exchange) finish() {
	x.dropPlan()
	r, p := &x.record, x.proxy
	r.Time, r.Duration, r.Peer = x.request.Received, time.Since(x.request.Received), x.conn.Peer()
	r.SetRequestID(x.id)
	if usage := &x.stream.Usage; usage.PromptTokens > 0 {
		r.PromptTokens = usage.PromptTokens
	}
	if usage := &x.stream.Usage; usage.CachedKnown {
		r.CachedTokens = usage.CachedTokens
	}
	p.opts.Recorder.Add(r)

	x.visit = visit{}
	x.response.Reset(nil)
	x.stream.Reset(nil, stream.Options{})
	x.first.Reset()
	if cap(x.fields) > maxKeptBytes {
		x.fields = nil
	}
	p.exchanges.Put(x)
}

// refuse is the one place where a failure becomes a response, or a cut if the client has a head.
func (x *exchange) refuse(err *openai.Error) {
	r := &x.record
	if x.conn.Context().Err() != nil {
		r.EndedBy = record.EndedClient
	} else if r.EndedBy == record.EndedComplete {
		r.EndedBy = record.EndedBalancer
	}
	if x.stream.Started() {
		r.Status = x.response.Status()
		x.response.Abort()
		return
	}
	if r.EndedBy == record.EndedClient {
		r.Status = record.StatusClientLeft
		return
	}
	r.Error = err.Code
	route, fields := x.access.Route, append(x.ownFields(), jsonField...)
	switch {
	case err.RetryAfterSeconds > 0:
		fields = http1.AppendNumber(fields, "Retry-After", int64(err.RetryAfterSeconds))
	case err.Status == http.StatusUnauthorized:
		fields = http1.AppendField(fields, "WWW-Authenticate", "Bearer")
	case err.Status == http.StatusMethodNotAllowed:
		fields = http1.AppendField(fields, "Allow", route.Methods())
	}
	x.send(&stream.Answer{Status: err.Status, Fields: fields, Body: err.Envelope(route != nil && route.Is(openai.Anthropic))})
}

// send gives the client a response that is at hand.
func (x *exchange) send(a *stream.Answer) { x.wrote(x.stream.Send(a)) }

// wrote notes the result of the last write to the client.
func (x *exchange) wrote(err error) {
	x.record.Status = x.response.Status()
	if err != nil {
		x.record.EndedBy = record.EndedClient
	}
}

func errUnreadable(err *http1.Error) *openai.Error {
	switch err.Status {
	case http.StatusRequestEntityTooLarge, http.StatusRequestHeaderFieldsTooLarge:
		return openai.Errorf(err.Status, "request_too_large", "%s", err.Cause)
	case http.StatusRequestTimeout:
		return openai.Errorf(err.Status, "request_timeout", "%s", err.Cause)
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		return &openai.Error{Status: err.Status, Code: "overloaded", Message: err.Cause, RetryAfterSeconds: 1}
	}
	return openai.Errorf(err.Status, "invalid_http", "%s", err.Cause)
}
