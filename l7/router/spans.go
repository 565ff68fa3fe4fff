package router

import (
	"context"
	"time"

	"warmpath/l7/openai"
)

// Spans is told of each stage of a traced request as that ends, and of each attempt as it begins.
type Spans interface {
	Tokenized(began time.Time, outcome string, tokens int)
	// Queued is a wait for an endpoint, however short. err is set if it brought none.
	Queued(began time.Time, err *openai.Error)
	// Attempt is one lease, and so half of a split. Its role is RoleBoth otherwise.
	Attempt(to *Member, role Role, d *Decision) AttemptSpan
}

// An AttemptSpan is used by whoever has its Lease.
type AttemptSpan interface {
	// Fields are the header lines that make it the parent of the engine's spans.
	Fields() []byte
	FirstToken()
	End(Outcome)
}

// SpanFields is AttemptSpan.Fields, or nil if the request isn't traced.
func (l *Lease) SpanFields() []byte {
	if l.span == nil {
		return nil
	}
	return l.span.Fields()
}

// reserve is takeTurn with its spans.
func (p *Plan) reserve(ctx context.Context, t turn, l *Lease) *openai.Error {
	spans := p.request.Spans
	if spans == nil {
		return p.takeTurn(ctx, t, l)
	}
	began := time.Now()
	err := p.takeTurn(ctx, t, l)
	if err != errNoRoom {
		spans.Queued(began, err)
	}
	if err != nil {
		return err
	}
	role := t.role
	if l.splits {
		role = RolePrefill
	}
	l.span = spans.Attempt(l.Member(), role, &p.Decision)
	return nil
}
