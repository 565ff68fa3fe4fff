package tracing

import (
	"net/http"
	"net/url"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"

	"warmpath/l7/http1"
	"warmpath/l7/router"
)

// attempt is a router.AttemptSpan.
type attempt struct {
	span   trace.Span
	fields []byte
}

// Attempt implements router.Spans. A trace that isn't kept still reaches the engine, marked as such.
func (r *Request) Attempt(to *router.Member, role router.Role, d *router.Decision) router.AttemptSpan {
	ctx, span := r.tracer.Start(r.ctx, "attempt", trace.WithSpanKind(trace.SpanKindClient))
	if span.IsRecording() {
		span.SetAttributes(placement(to, role, d)...)
	}
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	fields := http1.AppendField(nil, parentField, carrier[parentField])
	if state := carrier[stateField]; state != "" {
		fields = http1.AppendField(fields, stateField, state)
	}
	return &attempt{span, fields}
}

func placement(to *router.Member, role router.Role, d *router.Decision) attributes {
	a := attributes{attribute.Int("warmpath.attempt", d.Attempts)}
	a.text(semconv.GenAIOperationNameKey, operation(d.Route))
	a.text(semconv.GenAIProviderNameKey, string(to.Make))
	a.text(semconv.GenAIRequestModelKey, d.Model)
	a.text("warmpath.endpoint", to.Target.ID())
	if address, err := url.Parse(to.Target.ID()); err == nil {
		a.text(semconv.ServerAddressKey, address.Hostname())
		if port, err := strconv.Atoi(address.Port()); err == nil {
			a = append(a, semconv.ServerPort(port))
		}
	}
	if role != router.RoleBoth {
		a.text("warmpath.role", string(role))
	}
	// The placement of a split is that of its prefill.
	if role != router.RoleDecode {
		a.text("warmpath.pool", d.Pool)
		a.text("warmpath.affinity", d.Affinity)
		a.text("warmpath.reason", string(d.Reason))
		a = append(a, attribute.Int("warmpath.predicted_cached_tokens", d.PredictedTokens))
	}
	return a
}

func (a *attempt) Fields() []byte { return a.fields }

func (a *attempt) FirstToken() { a.span.AddEvent("first_token") }

func (a *attempt) End(o router.Outcome) {
	if o.Status != 0 {
		a.span.SetAttributes(semconv.HTTPResponseStatusCode(o.Status))
	}
	switch {
	case o.End >= router.Unreachable:
		fail(a.span, o.End.Label())
	case o.Status >= http.StatusBadRequest:
		fail(a.span, strconv.Itoa(o.Status))
	case o.End != router.Answered:
		a.span.SetAttributes(attribute.Bool("warmpath.cancelled", true))
	}
	a.span.End()
}
