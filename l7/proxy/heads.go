package proxy

import (
	"net/http"
	"strconv"

	"warmpath/l7/dialect"
	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/router"
)

const (
	jsonField     = "Content-Type: application/json\r\n"
	upgradeFields = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
)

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
	// A key that was meant for us, or that ours replaces, goes no further.
	ownKeys := m.APIKey != "" || x.access.Key != nil
	for _, f := range r.Header {
		switch {
		case r.HopByHop(f), f.Is("host"), f.Is("expect"), f.Is("trailer"), f.Is("x-request-id"):
		case dialect.IsRoutingHeader(f), x.plan.HasClass() && f.Is("x-vllm-priority"):
		case ownKeys && (f.Is("authorization") || f.Is("x-api-key")):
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
	settings := x.access.Settings()
	fields := http1.AppendField(x.fields[:0], "X-Request-Id", x.id)
	if x.plan != nil && x.plan.Endpoint != "" && !settings.HideRouting {
		p := &x.plan.Placement
		fields = http1.AppendField(fields, "X-Warmpath-Endpoint", p.Endpoint)
		fields = append(append(fields, "X-Warmpath-Route: pool="...), p.Pool...)
		fields = append(append(fields, "; affinity="...), p.Affinity...)
		fields = strconv.AppendInt(append(fields, "; cached_tokens="...), int64(p.PredictedTokens), 10)
		fields = append(fields, "\r\n"...)
	}
	return appendCORS(fields, settings.CORSOrigins, x.request)
}

// engineFields is ownFields with the end-to-end fields of an engine's response, except those that we set.
func (x *exchange) engineFields(response *http1.Response) []byte {
	fields, ownCORS := x.ownFields(), len(x.access.Settings().CORSOrigins) > 0
	for _, f := range response.Header {
		if !response.HopByHop(f) && !f.Is("x-request-id") && !http1.HasPrefixFold(f.Name, "x-warmpath-") &&
			(!ownCORS || !http1.HasPrefixFold(f.Name, "access-control-")) {
			fields = http1.AppendField(fields, f.Name, f.Value)
		}
	}
	if response.IsEventStream() && response.Header.Get("x-accel-buffering") == nil {
		// Without this, nginx in front of us would hold events back.
		fields = append(fields, "X-Accel-Buffering: no\r\n"...)
	}
	return fields
}

// allowedOrigin returns the request's Origin if pages from there may call the API.
func allowedOrigin(origins []string, r *edge.Request) []byte {
	for _, allowed := range origins {
		if origin := r.Header.Get("origin"); allowed == "*" || http1.EqualFold(origin, allowed) {
			return origin
		}
	}
	return nil
}

func isPreflight(origins []string, r *edge.Request) bool {
	return string(r.Method) == http.MethodOptions && allowedOrigin(origins, r) != nil &&
		r.Header.Get("access-control-request-method") != nil
}

func appendCORS(fields []byte, origins []string, r *edge.Request) []byte {
	if len(origins) == 0 {
		return fields
	}
	fields = http1.AppendField(fields, "Vary", "Origin")
	origin := allowedOrigin(origins, r)
	if origin == nil {
		return fields
	}
	fields = http1.AppendField(fields, "Access-Control-Allow-Origin", origin)
	if !isPreflight(origins, r) {
		return http1.AppendField(fields, "Access-Control-Expose-Headers", "*")
	}
	fields = http1.AppendField(fields, "Access-Control-Allow-Methods", r.Header.Get("access-control-request-method"))
	if names := r.Header.Get("access-control-request-headers"); names != nil {
		fields = http1.AppendField(fields, "Access-Control-Allow-Headers", names)
	}
	return http1.AppendField(fields, "Access-Control-Max-Age", "600")
}
