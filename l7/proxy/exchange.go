package proxy

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/http"
	"runtime/debug"
	"time"

	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

// exchange is one request and its response. One goroutine owns it.
type exchange struct {
	proxy   *Proxy
	view    *view
	ctx     context.Context
	client  *edge.Conn
	request *edge.Request
	pass
	// plan is nil once the request can't be sent again.
	plan *plan
	// main carries the response that the client gets, and prefill the other half of a split.
	main    leg
	prefill *leg

	id     []byte
	record Record
	usage  openai.Usage
	// started is set once the client has been sent a byte.
	started   bool
	keepAlive bool

	idSpace [32]byte
	// head is scratch space for one head at a time.
	head []byte
}

// Serve implements edge.Handler.
func (p *Proxy) Serve(c *edge.Conn, r *edge.Request) (keepAlive bool) {
	x := p.begin(c.Context(), r)
	x.client = c
	defer func() {
		if cause := recover(); cause != nil {
			p.meters.panics.Inc()
			p.opts.Logger.Error("a request panicked", "request_id", string(x.id), "cause", cause, "stack", string(debug.Stack()))
			x.refuse(openai.Errorf(http.StatusInternalServerError, "internal_error", "warmpath failed on this request; its log has the cause"))
		}
		keepAlive = x.keepAlive
		x.observe()
		x.recycle()
	}()
	if err := x.serve(); err != nil {
		x.refuse(err)
	}
	return
}

func (x *exchange) serve() *openai.Error {
	r := x.request
	if r.Err != nil {
		x.route, _ = openai.Find(r.Path)
		return errUnreadable(r.Err)
	}
	if x.view.isPreflight(r) {
		x.answer(http.StatusNoContent, "", nil)
		return nil
	}
	var err *openai.Error
	if x.pass, err = x.view.admit(r); err != nil {
		return err
	}
	if r.Unread() {
		return errRetryLater("config_changed", "the configuration changed while this request was arriving")
	}
	if x.route.Is(openai.Local) {
		body, err := x.view.describeModels(x.pass.id)
		if err == nil {
			x.answer(http.StatusOK, "application/json", body)
		}
		return err
	}
	if err := x.decode(); err != nil {
		return err
	}
	x.proxy.retries.earn(&x.view.Retries)
	for {
		if err = x.prepare(); err == nil {
			err = x.forward()
		}
		if err == nil || !x.catchUp(err) {
			return err
		}
	}
}

// prepare settles, under one view, all that stays the same from one attempt to the next.
func (x *exchange) prepare() *openai.Error {
	x.plan.restart(x.request)
	if err := x.chooseModel(); err != nil {
		return err
	}
	if err := x.checkFeatures(); err != nil {
		return err
	}
	x.describe()
	if err := x.countTokens(); err != nil {
		return err
	}
	if err := x.narrow(); err != nil {
		return err
	}
	return x.rewrite()
}

func (p *Proxy) begin(ctx context.Context, r *edge.Request) *exchange {
	x := p.exchanges.Get().(*exchange)
	x.view, x.ctx, x.request = p.view.Load(), ctx, r
	if x.id = r.Header.Get("x-request-id"); len(x.id) == 0 {
		var random [16]byte
		binary.LittleEndian.PutUint64(random[:], rand.Uint64())
		binary.LittleEndian.PutUint64(random[8:], rand.Uint64())
		x.id = hex.AppendEncode(x.idSpace[:0], random[:])
	}
	x.record = Record{Time: r.Received, EndedBy: EndedComplete}
	x.usage.Reset()
	return x
}

// dropPlan lets go of everything that only another attempt would need.
func (x *exchange) dropPlan() {
	if x.plan == nil {
		return
	}
	x.plan.reset()
	x.proxy.plans.Put(x.plan)
	x.plan = nil
}

func (x *exchange) recycle() {
	x.dropPlan()
	x.view, x.ctx, x.client, x.request, x.pass, x.id = nil, nil, nil, nil, pass{}, nil
	x.started, x.keepAlive, x.main.client = false, false, nil
	if cap(x.head) > 4<<10 {
		x.head = nil
	}
	x.proxy.exchanges.Put(x)
}

func (x *exchange) elapsed() time.Duration { return time.Since(x.record.Time) }

// refuse is the one place where a failure becomes a response.
func (x *exchange) refuse(err *openai.Error) {
	if x.started {
		x.keepAlive, x.record.EndedBy = false, EndedBalancer
		x.client.Reset()
		return
	}
	x.record.Error = err.Code
	if x.ctx.Err() != nil {
		x.record.Status, x.record.EndedBy, x.record.Error = statusClientLeft, EndedClient, ""
		return
	}
	if x.record.EndedBy == EndedComplete {
		x.record.EndedBy = EndedBalancer
	}
	x.startHead(err.Status)
	switch {
	case err.RetryAfterSeconds > 0:
		x.head = http1.AppendNumber(x.head, "Retry-After", int64(err.RetryAfterSeconds))
	case err.Status == http.StatusUnauthorized:
		x.head = http1.AppendField(x.head, "WWW-Authenticate", "Bearer")
	case err.Status == http.StatusMethodNotAllowed:
		x.head = http1.AppendField(x.head, "Allow", x.route.Method)
	}
	x.sendWhole("application/json", err.Envelope(x.route != nil && x.route.Is(openai.Anthropic)))
}

// answer sends a response that no engine made.
func (x *exchange) answer(status int, contentType string, body []byte) {
	x.startHead(status)
	x.sendWhole(contentType, body)
}

func (x *exchange) sendWhole(contentType string, body []byte) {
	if contentType != "" {
		x.head = http1.AppendField(x.head, "Content-Type", contentType)
	}
	if x.record.Status != http.StatusNoContent {
		x.head = http1.AppendNumber(x.head, "Content-Length", int64(len(body)))
	}
	x.endHead(true)
	if string(x.request.Method) == http.MethodHead {
		body = nil
	}
	x.started = true
	x.wrote(x.client.WriteLast(x.head, body))
}

// wrote notes the result of a write to the client, and reports whether it succeeded.
func (x *exchange) wrote(err error) bool {
	if err != nil {
		x.keepAlive, x.record.EndedBy = false, EndedClient
	}
	return err == nil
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

func errRetryLater(code, message string) *openai.Error {
	return &openai.Error{Status: http.StatusServiceUnavailable, Code: code, Message: message, RetryAfterSeconds: 1}
}
