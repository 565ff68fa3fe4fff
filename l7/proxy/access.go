package proxy

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"

	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

type hashedKey struct {
	APIKey
	sum [sha256.Size]byte
}

// pass is what a request's head entitles it to.
type pass struct {
	route *openai.Route
	// id is the {id} in the path.
	id []byte
	// key is nil when clients need none.
	key *APIKey
}

// Screen implements edge.Handler, so that no body is buffered for a request that will be refused.
func (p *Proxy) Screen(r *edge.Request) bool {
	_, err := p.view.Load().admit(r)
	return err == nil
}

// admit judges a head. The route is returned even with an error, if the path has one.
func (v *view) admit(r *edge.Request) (p pass, err *openai.Error) {
	p.route, p.id = openai.Find(r.Path)
	found := p.route != nil && p.route.Method == string(r.Method)
	for i := 0; !found && i < len(v.ExtraRoutes); i++ {
		if found = v.ExtraRoutes[i].Method == string(r.Method) && v.ExtraRoutes[i].Path == string(r.Path); found {
			p.route, p.id = openai.ExtraRoute(), nil
		}
	}
	if len(v.keys) > 0 || v.RequireKey {
		if p.key = v.findKey(r.Header); p.key == nil {
			return p, openai.Errorf(http.StatusUnauthorized, "invalid_api_key",
				"the API key is missing or wrong: send it as \"Authorization: Bearer KEY\" or \"X-Api-Key: KEY\"")
		}
	}
	switch {
	case p.route == nil:
		return p, openai.Errorf(http.StatusNotFound, "route_not_found", "there is no route %.20s %.200q", r.Method, r.Path)
	case !found:
		return p, openai.Errorf(http.StatusMethodNotAllowed, "method_not_allowed", "%.200s takes %s, not %.20s", r.Path, p.route.Method, r.Method)
	case p.route.Is(openai.WebSocket) && (!r.Header.HasToken("upgrade", "websocket") || r.Length > 0 || r.Chunked):
		return p, openai.Errorf(http.StatusBadRequest, "websocket_required", "%.200s needs a WebSocket handshake", r.Path)
	}
	return p, nil
}

// findKey compares digests, and all of them, so that its time shows neither a key's length nor
// how much of one was guessed.
func (v *view) findKey(h http1.Header) (found *APIKey) {
	scheme, bearer, _ := bytes.Cut(h.Get("authorization"), []byte(" "))
	if !http1.EqualFold(scheme, "bearer") {
		bearer = nil
	}
	for _, secret := range [...][]byte{h.Get("x-api-key"), bytes.TrimSpace(bearer)} {
		if len(secret) == 0 {
			continue
		}
		sum := sha256.Sum256(secret)
		for i := range v.keys {
			if subtle.ConstantTimeCompare(sum[:], v.keys[i].sum[:]) == 1 {
				found = &v.keys[i].APIKey
			}
		}
	}
	return found
}

// allowedOrigin returns the request's Origin if pages from there may call the API.
func (v *view) allowedOrigin(r *edge.Request) []byte {
	for _, allowed := range v.CORSOrigins {
		if origin := r.Header.Get("origin"); allowed == "*" || http1.EqualFold(origin, allowed) {
			return origin
		}
	}
	return nil
}

func (v *view) isPreflight(r *edge.Request) bool {
	return string(r.Method) == http.MethodOptions && v.allowedOrigin(r) != nil &&
		r.Header.Get("access-control-request-method") != nil
}

func (v *view) appendCORS(head []byte, r *edge.Request) []byte {
	if len(v.CORSOrigins) == 0 {
		return head
	}
	head = http1.AppendField(head, "Vary", "Origin")
	origin := v.allowedOrigin(r)
	if origin == nil {
		return head
	}
	head = http1.AppendField(head, "Access-Control-Allow-Origin", origin)
	if !v.isPreflight(r) {
		return http1.AppendField(head, "Access-Control-Expose-Headers", "*")
	}
	head = http1.AppendField(head, "Access-Control-Allow-Methods", r.Header.Get("access-control-request-method"))
	if names := r.Header.Get("access-control-request-headers"); names != nil {
		head = http1.AppendField(head, "Access-Control-Allow-Headers", names)
	}
	return http1.AppendField(head, "Access-Control-Max-Age", "600")
}
