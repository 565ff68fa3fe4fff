package proxy

import (
	"net/http"
	"runtime/debug"
	"time"

	"warmpath/l7/edge"
	"warmpath/l7/openai"
	"warmpath/l7/rawio"
	"warmpath/l7/record"
	"warmpath/l7/router"
	"warmpath/l7/stream"
	"warmpath/l7/tracing"
)

// exchange is one request and its response. One goroutine or loop has it at a time.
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
	proxy     *Proxy
	conn      *edge.Conn
	request   *edge.Request
	id        []byte
	access    router.Access
	admission router.Admission
	// inflated is set if the body came compressed.
	inflated bool
	// healthCheck keeps the request out of the record.
	healthCheck bool
	// trace is nil unless the request is traced.
	trace *tracing.Request
	// plan is nil once the request can't be sent again.
	plan *router.Plan
	// decode is the second leg of a split attempt. stopPrefill is set if the first runs beside it.
	decode      *leg
	stopPrefill func()
	delivery    delivery
	// follower is nil unless the answer is followed so that another engine could continue it.
	follower *follower
	// kept is the last error that was retried.
	kept   *keptAnswer
	record record.Record
}

// Serve implements edge.Handler.
func (p *Proxy) Serve(c *edge.Conn, r *edge.Request) edge.Next {
	x := p.exchanges.Get().(*exchange)
	x.visit = visit{proxy: p, conn: c, request: r, id: router.RequestID(&r.Request, &x.idSpace)}
	x.record.EndedBy, x.record.CachedTokens = record.EndedComplete, -1
	x.response.Reset(c)
	return x.run(x.serve)
}

// run does a request's work up to its end, or until a loop can carry its stream. The goroutine is
// then free, and delivery.Continue calls run again.
func (x *exchange) run(work func() *openai.Error) (next edge.Next) {
	p := x.proxy
	defer func() {
		if cause := recover(); cause != nil {
			p.panics.Inc()
			p.opts.Logger.Error("a request panicked", "request_id", string(x.id), "cause", cause, "stack", string(debug.Stack()))
			x.record.EndedBy = record.EndedBalancer
			x.refuse(openai.Errorf(http.StatusInternalServerError, "internal_error", "warmpath failed on this request; its log has the cause"))
		}
		if x.delivery.flowing {
			next = edge.Suspend
			x.delivery.start()
			return
		}
		next = x.response.Next()
		x.finish()
	}()
	if err := work(); err != nil {
		x.refuse(err)
	}
	return
}

func (x *exchange) serve() (err *openai.Error) {
	r, routing := x.request, x.proxy.opts.Router
	x.access, err = routing.Authorize(&r.Request)
	settings := x.access.Settings()
	x.record.Route, x.record.KeyTenant = x.access.Route, x.access.Tenant()
	x.record.Peer = settings.TrustedProxies.Client(x.conn.Peer(), r.Header)
	x.stream.Reset(&x.response, stream.Options{HeadWait: settings.Timeouts.StreamHead, Heartbeat: settings.Timeouts.Heartbeat})
	x.healthCheck = x.access.IsHealthCheck(&r.Request)
	if !x.healthCheck {
		x.trace = x.proxy.opts.Tracer.Begin(&r.Request, r.Received)
		x.record.TraceID = x.trace.TraceID()
	}
	switch {
	case r.Err != nil:
		return router.Unreadable(r.Err)
	case x.healthCheck:
		x.answerHealthCheck()
		return nil
	case x.access.IsPreflight(&r.Request):
		x.send(&stream.Answer{Status: http.StatusNoContent, Fields: x.ownFields()})
		return nil
	case err != nil:
		return err
	case r.Unread():
		return openai.RetryLater("config_changed", "the configuration changed while this request was arriving")
	case x.access.Route.Is(openai.Local):
		body, err := routing.List(x.conn.Context(), &x.access, &r.Request)
		if err == nil {
			x.send(&stream.Answer{Status: http.StatusOK, Fields: append(x.ownFields(), router.JSONField...), Body: body})
		}
		return err
	}
	if x.inflated, err = inflate(x.conn, r); err != nil {
		return err
	}
	x.plan = x.proxy.plans.Get().(*router.Plan)
	request := router.Request{Access: x.access, Admission: &x.admission, Head: &r.Request, Body: r.Body, Received: r.Received, Spans: x.trace.Spans()}
	if err := routing.Plan(x.conn.Context(), &request, x.plan); err != nil {
		return err
	}
	if err := x.conn.HoldCopies(x.copiedBytes()); err != nil {
		return router.Unreadable(err)
	}
	if x.plan.Streamed {
		x.conn.OpenStream()
	}
	return x.forward(x.conn.Context())
}

func (x *exchange) answerHealthCheck() {
	status := http.StatusServiceUnavailable
	if x.proxy.opts.Healthy() {
		status = http.StatusOK
	}
	x.send(&stream.Answer{Status: status, Fields: append(x.ownFields(), "Cache-Control: no-store\r\n"...)})
}

// inflate undoes the request's content coding, since the engines don't, and reports whether it had one.
func inflate(c *edge.Conn, r *edge.Request) (bool, *openai.Error) {
	if compressed, err := router.IsCompressed(&r.Request); !compressed {
		return false, err
	}
	if err := c.Inflate(); err != nil {
		return false, router.Unreadable(err)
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

// settle charges the tenant for what the response has shown, and gives up the request's place under its limits.
func (x *exchange) settle() {
	if x.plan != nil {
		x.record.Decision = x.plan.Decision
	}
	x.record.SetUsage(&x.stream.Usage)
	x.admission.Settle(x.record.UsedTokens())
}

// finish records the request, and returns the exchange to its pool.
func (x *exchange) finish() {
	x.dropPlan()
	r, p := &x.record, x.proxy
	r.Time, r.Duration = x.request.Received, time.Since(x.request.Received)
	r.SetRequestID(x.id)
	r.Limit = x.admission.Refused()
	x.settle()
	if !x.healthCheck {
		p.opts.Recorder.Add(r)
		x.trace.End(r)
	}

	x.visit = visit{}
	x.response.Reset(nil)
	x.stream.Reset(nil, stream.Options{})
	x.first.Reset()
	x.fields = rawio.Scratch(x.fields)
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
	fields, body := x.access.Refusal(x.ownFields(), err)
	x.send(&stream.Answer{Status: err.Status, Fields: fields, Body: body})
}

// send gives the client a response that is at hand. No model has worked for it.
func (x *exchange) send(a *stream.Answer) {
	x.admission.Settle(0)
	x.wrote(x.stream.Send(a))
}

// wrote notes the result of the last write to the client.
func (x *exchange) wrote(err error) {
	x.record.Status = x.response.Status()
	if err != nil {
		x.record.EndedBy = record.EndedClient
	}
}
