package router

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/http"
	"strconv"

	"warmpath/l7/dialect"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

// JSONField is the header line of a JSON body.
const JSONField = "Content-Type: application/json\r\n"

// RequestID returns the client's X-Request-Id, or else a random one in space.
func RequestID(head *http1.Request, space *[32]byte) []byte {
	if id := head.Header.Get("x-request-id"); len(id) > 0 {
		return id
	}
	var random [16]byte
	binary.LittleEndian.PutUint64(random[:], rand.Uint64())
	binary.LittleEndian.PutUint64(random[8:], rand.Uint64())
	return hex.AppendEncode(space[:0], random[:])
}

// IsCompressed reports whether the request's body is gzip, which the engines don't inflate. Any other coding is refused.
func IsCompressed(head *http1.Request) (bool, *openai.Error) {
	coding := head.Header.Get("content-encoding")
	switch {
	case len(coding) == 0 || http1.EqualFold(coding, "identity"):
		return false, nil
	case !http1.EqualFold(coding, "gzip") && !http1.EqualFold(coding, "x-gzip"):
		return false, openai.Errorf(http.StatusUnsupportedMediaType, "unsupported_encoding", "Content-Encoding %.40q is not supported: use gzip or none", coding)
	}
	return true, nil
}

// Unreadable is the refusal of a request that could not be read.
func Unreadable(err *http1.Error) *openai.Error {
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

// Refusal appends an error's header lines to fields, and returns its body in the shape of the route's API.
func (a *Access) Refusal(fields []byte, err *openai.Error) (_, body []byte) {
	fields = append(fields, JSONField...)
	switch {
	case err.RetryAfterSeconds > 0:
		fields = http1.AppendNumber(fields, "Retry-After", int64(err.RetryAfterSeconds))
	case err.Status == http.StatusUnauthorized:
		fields = http1.AppendField(fields, "WWW-Authenticate", "Bearer")
	case err.Status == http.StatusMethodNotAllowed:
		fields = http1.AppendField(fields, "Allow", a.Route.Methods())
	}
	return fields, err.Envelope(a.Route != nil && a.Route.Is(openai.Anthropic))
}

// Withholds reports whether a field of the client's must not reach the member: one that would route
// or rank the request, or a key that was meant for us or that ours replaces.
func (a *Access) Withholds(f http1.Field, m *Member, hasClass bool) bool {
	return dialect.IsRoutingHeader(f) || hasClass && f.Is("x-vllm-priority") ||
		(m.APIKey != "" || a.Key != nil) && (f.Is("authorization") || f.Is("x-api-key"))
}

// AppendOwnFields appends the header lines that every response has. placed is nil before there is a plan.
func (a *Access) AppendOwnFields(fields []byte, head *http1.Request, id []byte, placed *Placement) []byte {
	fields = http1.AppendField(fields, "X-Request-Id", id)
	if placed != nil && placed.Endpoint != "" && !a.view.HideRouting {
		fields = http1.AppendField(fields, "X-Warmpath-Endpoint", placed.Endpoint)
		fields = append(append(fields, "X-Warmpath-Route: pool="...), placed.Pool...)
		fields = append(append(fields, "; affinity="...), placed.Affinity...)
		fields = strconv.AppendInt(append(fields, "; cached_tokens="...), int64(placed.PredictedTokens), 10)
		fields = append(fields, "\r\n"...)
	}
	if placed != nil && placed.Fallback != "" {
		fields = http1.AppendField(fields, "X-Warmpath-Fallback", placed.Fallback)
	}
	return a.appendCORS(fields, head)
}

// OwnsField reports whether a field of an engine's response gives way to those of AppendOwnFields.
func (a *Access) OwnsField(f http1.Field) bool {
	return f.Is("x-request-id") || http1.HasPrefixFold(f.Name, "x-warmpath-") ||
		len(a.view.CORSOrigins) > 0 && http1.HasPrefixFold(f.Name, "access-control-")
}

// IsHealthCheck reports whether a load balancer asks if we can serve. That needs no key, and gives way to an extra route.
func (a *Access) IsHealthCheck(head *http1.Request) bool {
	return a.Route == nil && string(head.Path) == "/health" &&
		(string(head.Method) == http.MethodGet || string(head.Method) == http.MethodHead)
}

// IsPreflight reports whether a browser asks on behalf of an origin that may call the API.
func (a *Access) IsPreflight(head *http1.Request) bool {
	return string(head.Method) == http.MethodOptions && a.allowedOrigin(head) != nil &&
		head.Header.Get("access-control-request-method") != nil
}

// allowedOrigin returns the request's Origin if pages from there may call the API.
func (a *Access) allowedOrigin(head *http1.Request) []byte {
	for _, allowed := range a.view.CORSOrigins {
		if origin := head.Header.Get("origin"); allowed == "*" || http1.EqualFold(origin, allowed) {
			return origin
		}
	}
	return nil
}

func (a *Access) appendCORS(fields []byte, head *http1.Request) []byte {
	if len(a.view.CORSOrigins) == 0 {
		return fields
	}
	fields = http1.AppendField(fields, "Vary", "Origin")
	origin := a.allowedOrigin(head)
	if origin == nil {
		return fields
	}
	fields = http1.AppendField(fields, "Access-Control-Allow-Origin", origin)
	if !a.IsPreflight(head) {
		return http1.AppendField(fields, "Access-Control-Expose-Headers", "*")
	}
	fields = http1.AppendField(fields, "Access-Control-Allow-Methods", head.Header.Get("access-control-request-method"))
	if names := head.Header.Get("access-control-request-headers"); names != nil {
		fields = http1.AppendField(fields, "Access-Control-Allow-Headers", names)
	}
	return http1.AppendField(fields, "Access-Control-Max-Age", "600")
}
