package proxy

import (
	"context"
	"net/http"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

// maxCallAnswer bounds the answer to one of our own requests. A million token ids fit.
const maxCallAnswer = 16 << 20

// caller makes requests of our own for a client's sake. They run no model, so they take no lease,
// and their failures are not held against the endpoint.
type caller struct {
	proxy *Proxy
	view  *view
	// authorization is the client's, for engines that check clients themselves.
	authorization string
}

func (x *exchange) caller() caller {
	c := caller{proxy: x.proxy, view: x.view}
	if x.key == nil {
		c.authorization = string(x.request.Header.Get("authorization"))
	}
	return c
}

func (c caller) call(ctx context.Context, m *member, method, path string, body []byte) (status int, answer []byte, err error) {
	l := leg{proxy: c.proxy, view: c.view, ctx: ctx, route: openai.ExtraRoute(), member: m}
	defer l.release()
	l.head = appendRequestLine(nil, m, method, path, nil)
	if m.APIKey == "" && c.authorization != "" {
		l.head = http1.AppendField(l.head, "Authorization", c.authorization)
	}
	if method != http.MethodGet {
		l.head = http1.AppendField(l.head, "Content-Type", "application/json")
		l.head = http1.AppendNumber(l.head, "Content-Length", int64(len(body)))
	}
	l.head = append(l.head, crlf...)
	first, _, err := l.roundTrip(body)
	if err != nil {
		return 0, nil, err
	}
	answer, err = l.readAll(first, maxCallAnswer)
	return l.conn.Response.Status, answer, err
}
