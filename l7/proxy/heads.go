package proxy

import (
	"net/http"

	"warmpath/l7/dialect"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/rawio"
	"warmpath/l7/router"
)

const upgradeFields = "Connection: Upgrade\r\nUpgrade: websocket\r\n"

func appendRequestLine[M, P string | []byte](head []byte, m *router.Member, method M, path P, query []byte) []byte {
	address := poolOf(m).Address()
	head = append(append(head, method...), ' ')
	head = append(append(append(head, address.Prefix...), path...), query...)
	head = append(head, " HTTP/1.1\r\n"...)
	head = http1.AppendField(head, "Host", address.Host())
	if m.APIKey != "" {
		head = append(append(append(head, "Authorization: Bearer "...), m.APIKey...), "\r\n"...)
	}
	if m.Target.Rank != "" {
		head = http1.AppendField(head, "X-data-parallel-rank", m.Target.Rank)
	}
	return head
}

// appendRequestHead writes the client's head afresh for an engine. If we are to read the
// response ourselves, it must not come compressed.
func (x *exchange) appendRequestHead(head []byte, m *router.Member, length int, ours bool) []byte {
	r := x.request
	head = appendRequestLine(head, m, r.Method, r.Path, x.plan.Query)
	for _, f := range r.Header {
		switch {
		case r.HopByHop(f), f.Is("host"), f.Is("expect"), f.Is("trailer"), f.Is("x-request-id"):
		case x.access.Withholds(f, m, x.plan.HasClass()), x.trace.Replaces(f):
		case x.inflated && f.Is("content-encoding"), ours && f.Is("accept-encoding"):
		default:
			head = http1.AppendField(head, f.Name, f.Value)
		}
	}
	head = http1.AppendField(head, "X-Request-Id", x.id)
	if priority, ok := x.plan.HeaderPriority(m); ok {
		head = http1.AppendNumber(head, dialect.PriorityHeader, priority)
	}
	switch {
	case x.plan.Route.Is(openai.WebSocket):
		head = append(head, upgradeFields...)
	case length > 0 || string(r.Method) != http.MethodGet:
		head = http1.AppendNumber(head, "Content-Length", int64(length))
	}
	return append(head, "\r\n"...)
}

// ownFields returns, in x.fields, the header lines that every response has.
func (x *exchange) ownFields() []byte {
	var placed *router.Placement
	if x.plan != nil {
		placed = &x.plan.Placement
	}
	return x.admission.AppendFields(x.access.AppendOwnFields(rawio.Scratch(x.fields), &x.request.Request, x.id, placed))
}

// engineFields is ownFields with the end-to-end fields of an engine's response, except those that we set.
func (x *exchange) engineFields(response *http1.Response) []byte {
	fields := x.ownFields()
	for _, f := range response.Header {
		if !response.HopByHop(f) && !x.access.OwnsField(f) && !x.admission.OwnsField(f) {
			fields = http1.AppendField(fields, f.Name, f.Value)
		}
	}
	if response.IsEventStream() && response.Header.Get("x-accel-buffering") == nil {
		// Without this, nginx in front of us would hold events back.
		fields = append(fields, "X-Accel-Buffering: no\r\n"...)
	}
	return fields
}
