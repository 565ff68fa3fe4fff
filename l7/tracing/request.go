package tracing

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/record"
	"warmpath/l7/router"
)

// The fields of W3C Trace Context.
const (
	parentField = "traceparent"
	stateField  = "tracestate"
)

// A Request is one request's span, and the parent of those of its stages. Its exported methods may be
// called on nil, except those of router.Spans.
type Request struct {
	tracer trace.Tracer
	span   trace.Span
	// ctx holds the span, and never ends.
	ctx    context.Context
	method string
	// continued is set if the client named the trace.
	continued, tokenized bool
}

// Begin continues the trace that the head names, or starts one. It returns nil while tracing is off.
func (t *Tracer) Begin(head *http1.Request, received time.Time) *Request {
	if t == nil {
		return nil
	}
	setup := t.current.Load()
	if setup == nil {
		return nil
	}
	ctx := propagation.TraceContext{}.Extract(context.Background(), contextOf(head.Header))
	r := &Request{tracer: setup.tracer, method: methodName(head.Method), continued: trace.SpanContextFromContext(ctx).IsValid()}
	r.ctx, r.span = r.tracer.Start(ctx, r.method, trace.WithSpanKind(trace.SpanKindServer), trace.WithTimestamp(received))
	return r
}

// contextOf joins a repeated field as a list, which leaves a repeated traceparent invalid, as it should be.
func contextOf(header http1.Header) propagation.MapCarrier {
	var parents, states []string
	for _, f := range header {
		if f.Is(parentField) {
			parents = append(parents, string(f.Value))
		} else if f.Is(stateField) {
			states = append(states, string(f.Value))
		}
	}
	return propagation.MapCarrier{parentField: strings.Join(parents, ","), stateField: strings.Join(states, ",")}
}

func methodName(method []byte) string {
	known := [...]string{http.MethodPost, http.MethodGet, http.MethodHead, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodOptions}
	if i := slices.Index(known[:], string(method)); i >= 0 {
		return known[i]
	}
	return "_OTHER"
}

// Spans is what a router.Request takes.
func (r *Request) Spans() router.Spans {
	if r == nil {
		return nil
	}
	return r
}

// Replaces reports whether a field of the client's gives way to those of the attempt's span.
func (r *Request) Replaces(f http1.Field) bool {
	return r != nil && (f.Is(parentField) || f.Is(stateField))
}

// TraceID is zero if it would lead nowhere: the trace is not kept, and the client doesn't know of it.
func (r *Request) TraceID() [16]byte {
	if r == nil || !r.continued && !r.span.SpanContext().IsSampled() {
		return [16]byte{}
	}
	return r.span.SpanContext().TraceID()
}

// Tokenized implements router.Spans. A request that is planned again gets no further span.
func (r *Request) Tokenized(began time.Time, outcome string, tokens int) {
	if r.tokenized || !r.span.IsRecording() {
		return
	}
	r.tokenized = true
	_, span := r.tracer.Start(r.ctx, "tokenize", trace.WithTimestamp(began),
		trace.WithAttributes(attribute.String("warmpath.tokenized", outcome), attribute.Int("warmpath.prompt_tokens", tokens)))
	span.End()
}

// Queued implements router.Spans.
func (r *Request) Queued(began time.Time, err *openai.Error) {
	if !r.span.IsRecording() {
		return
	}
	_, span := r.tracer.Start(r.ctx, "queue", trace.WithTimestamp(began))
	if err != nil {
		fail(span, err.Code)
	}
	span.End()
}

// End follows the request's record.
func (r *Request) End(end *record.Record) {
	if r == nil || !r.span.IsRecording() {
		return
	}
	a := attributes{
		semconv.HTTPRequestMethodKey.String(r.method), semconv.HTTPResponseStatusCode(end.Status),
		attribute.Int("warmpath.attempts", end.Attempts),
	}
	if end.Route != nil && end.Route.Path != "" {
		r.span.SetName(r.method + " " + end.Route.Path)
		a.text(semconv.HTTPRouteKey, end.Route.Path)
	}
	if end.Peer.IsValid() {
		a.text(semconv.ClientAddressKey, end.Peer.Addr().String())
	}
	a.text("warmpath.request_id", end.RequestID())
	a.text("warmpath.tenant", end.Tenant)
	a.text("warmpath.ended_by", string(end.EndedBy))
	a.text("warmpath.error", end.Error)
	if end.Route != nil && !end.Route.Is(openai.Local) {
		a.generation(end)
	}
	r.span.SetAttributes(a...)

	// By HTTP's conventions, a server's span doesn't fail for what its client did.
	switch {
	case end.Status >= http.StatusInternalServerError:
		fail(r.span, cmp.Or(end.Error, strconv.Itoa(end.Status)))
	case end.StreamError != 0:
		fail(r.span, strconv.Itoa(end.StreamError))
	case end.Status < http.StatusBadRequest && end.EndedBy != record.EndedComplete && end.EndedBy != record.EndedClient:
		fail(r.span, "cut")
	}
	r.span.End()
}

func fail(span trace.Span, kind string) {
	span.SetAttributes(semconv.ErrorTypeKey.String(kind))
	span.SetStatus(codes.Error, "")
}

type attributes []attribute.KeyValue

// text leaves out what is empty. One string that isn't UTF-8 would make its whole batch unsendable.
func (a *attributes) text(key attribute.Key, value string) {
	if value != "" {
		*a = append(*a, key.String(strings.ToValidUTF8(value, "\uFFFD")))
	}
}

// generation adds the attributes of the GenAI conventions. Only the request's span has usage, so that a
// sum counts it once.
func (a *attributes) generation(end *record.Record) {
	a.text(semconv.GenAIOperationNameKey, operation(end.Route))
	a.text(semconv.GenAIRequestModelKey, cmp.Or(end.AskedModel, end.Model))
	a.text(semconv.GenAIResponseModelKey, end.Model)
	a.text(semconv.GenAIConversationIDKey, end.Conversation)
	*a = append(*a, semconv.GenAIRequestStreamKey.Bool(end.Streamed))
	if end.TTFT > 0 {
		*a = append(*a, semconv.GenAIResponseTimeToFirstChunkKey.Float64(end.TTFT.Seconds()))
	}
	if !end.Counted {
		return
	}
	*a = append(*a, semconv.GenAIUsageInputTokens(end.PromptTokens), semconv.GenAIUsageOutputTokens(end.OutputTokens),
		attribute.Bool("warmpath.tokens_estimated", end.Estimated()))
	if end.CachedTokens >= 0 {
		*a = append(*a, semconv.GenAIUsageCacheReadInputTokens(end.CachedTokens))
	}
}

// operation is the conventions' name for what a route does, or else our own.
func operation(route *openai.Route) string {
	switch route.Name {
	case "messages", "responses", "chat_batch":
		if route.Is(openai.Generates) {
			return "chat"
		}
	case "completions", "generate":
		return "text_completion"
	}
	return route.Name
}
