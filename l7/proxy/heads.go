package proxy

import (
	"bytes"
	"net/http"
	"strconv"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

func appendRequestLine[M, P string | []byte](head []byte, m *member, method M, path P, query []byte) []byte {
	head = append(append(head, method...), ' ')
	head = append(append(append(head, m.Target.address.Prefix...), path...), query...)
	head = append(head, " HTTP/1.1\r\n"...)
	head = http1.AppendField(head, "Host", m.Target.address.Host())
	if m.APIKey != "" {
		head = append(append(append(head, "Authorization: Bearer "...), m.APIKey...), "\r\n"...)
	}
	if m.Target.rank != "" {
		head = http1.AppendField(head, "X-data-parallel-rank", m.Target.rank)
	}
	return head
}

// appendRequestHead writes the client's head afresh for an engine. If we are to read the
// response ourselves, it must not come compressed.
func (x *exchange) appendRequestHead(head []byte, m *member, length int, ours bool) []byte {
	r := x.request
	head = appendRequestLine(head, m, r.Method, r.Path, x.plan.query)
	// A key that was meant for us, or that ours replaces, goes no further.
	ownKeys := m.APIKey != "" || x.key != nil
	for _, f := range r.Header {
		switch {
		case r.HopByHop(f), f.Is("host"), f.Is("expect"), f.Is("trailer"), f.Is("x-request-id"):
		case f.Is("x-data-parallel-rank"), f.Is("x-prefiller-host-port"), f.Is("x-prefiller-url"):
		case ownKeys && (f.Is("authorization") || f.Is("x-api-key")):
		case x.plan.inflated && f.Is("content-encoding"), ours && f.Is("accept-encoding"):
		default:
			head = http1.AppendField(head, f.Name, f.Value)
		}
	}
	head = http1.AppendField(head, "X-Request-Id", x.id)
	switch {
	case x.route.Is(openai.WebSocket):
		head = append(head, upgradeFields...)
	case length > 0 || string(r.Method) != http.MethodGet:
		head = http1.AppendNumber(head, "Content-Length", int64(length))
	}
	return append(head, "\r\n"...)
}

const upgradeFields = "Connection: Upgrade\r\nUpgrade: websocket\r\n"

// startHead begins the client's response in x.head, with the fields that every response has.
func (x *exchange) startHead(status int) {
	r := &x.record
	r.Status = status
	head := http1.AppendStatus(x.head[:0], status)
	head = http1.AppendField(head, "X-Request-Id", x.id)
	if r.Endpoint != "" && !x.view.HideRouting {
		head = http1.AppendField(head, "X-Warmpath-Endpoint", r.Endpoint)
		head = append(append(head, "X-Warmpath-Route: pool="...), r.Pool...)
		head = append(append(head, "; affinity="...), r.Affinity...)
		head = strconv.AppendInt(append(head, "; cached_tokens="...), int64(r.PredictedTokens), 10)
		head = append(head, "\r\n"...)
	}
	x.head = x.view.appendCORS(head, x.request)
}

// copyFields adds the end-to-end fields of an engine's response, except those that we set.
func (x *exchange) copyFields(response *http1.Response) {
	ownCORS := len(x.view.CORSOrigins) > 0
	for _, f := range response.Header {
		if !response.HopByHop(f) && !f.Is("x-request-id") && !hasPrefixFold(f.Name, "x-warmpath-") &&
			(!ownCORS || !hasPrefixFold(f.Name, "access-control-")) {
			x.head = http1.AppendField(x.head, f.Name, f.Value)
		}
	}
}

// endHead closes x.head. A body that isn't delimited ends with the connection.
func (x *exchange) endHead(delimited bool) {
	switch x.keepAlive = delimited && x.client.KeepAlive(); {
	case !x.keepAlive:
		x.head = append(x.head, "Connection: close\r\n"...)
	case x.request.Minor == 0:
		x.head = append(x.head, "Connection: keep-alive\r\n"...)
	}
	x.head = append(x.head, "\r\n"...)
}

func hasPrefixFold(text []byte, prefix string) bool {
	return len(text) >= len(prefix) && http1.EqualFold(text[:len(prefix)], prefix)
}

func isEventStream(h http1.Header) bool {
	return hasPrefixFold(h.Get("content-type"), "text/event-stream")
}

func endsEvent(content []byte) bool {
	return bytes.HasSuffix(content, []byte("\n\n")) || bytes.HasSuffix(content, []byte("\n\r\n"))
}
