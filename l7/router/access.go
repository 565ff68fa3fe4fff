package router

import (
	"bytes"
	"crypto/sha256"
	"net/http"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

// Access is what a request's head entitles it to.
type Access struct {
	// Route is nil for a path that has none.
	Route *openai.Route
	// Key is nil when clients need none.
	Key *APIKey

	view *view
	// tenant is nil without a Key.
	tenant *tenant
	// id is the {id} in the path, and pattern an extra route's path as it is configured.
	id      []byte
	pattern string
}

// Settings are those in force for the request, with their defaults. They must not be changed.
func (a *Access) Settings() *Settings { return &a.view.Settings }

// Authorize judges a head, so that no body need be read for a request that will be refused.
// The Access has its settings and its route even with an error.
func (r *Router) Authorize(head *http1.Request) (Access, *openai.Error) {
	v := r.view.Load()
	a := Access{view: v}
	a.Route, a.id = openai.Find(head.Path)
	found := false
	if a.Route != nil {
		a.Route, found = a.Route.ForMethod(head.Method)
	}
	if !found {
		if pattern, id := v.matchExtra(head); pattern != "" {
			a.Route, a.id, a.pattern, found = openai.ExtraRoute(), id, pattern, true
		}
	}
	if len(v.keys) > 0 || v.RequireKey {
		a.Key = v.findKey(head.Header)
		if a.Key == nil {
			return a, openai.Errorf(http.StatusUnauthorized, "invalid_api_key",
				"the API key is missing or wrong: send it as \"Authorization: Bearer KEY\" or \"X-Api-Key: KEY\"")
		}
		a.tenant = v.tenants[a.Key.Tenant]
	}
	switch {
	case a.Route == nil:
		return a, openai.Errorf(http.StatusNotFound, "route_not_found", "there is no route %.20s %.200q", head.Method, head.Path)
	case !found && a.Route.Is(openai.CreatesResponse) && head.Header.HasToken("upgrade", "websocket"):
		// Codex tries this first. On any other status it tries again several times before it falls back.
		return a, openai.Errorf(http.StatusUpgradeRequired, "websocket_not_supported", "%.200s is not served over a WebSocket: use POST", head.Path)
	case !found:
		return a, openai.Errorf(http.StatusMethodNotAllowed, "method_not_allowed", "%.200s takes %s, not %.20s", head.Path, a.Route.Methods(), head.Method)
	case a.Route.Is(openai.WebSocket) && (!head.Header.HasToken("upgrade", "websocket") || head.Length > 0 || head.Chunked):
		return a, openai.Errorf(http.StatusBadRequest, "websocket_required", "%.200s needs a WebSocket handshake", head.Path)
	}
	return a, nil
}

// matchExtra returns the path of the extra route that allows the request, or "", and the {id} in it.
func (p *policy) matchExtra(head *http1.Request) (pattern string, id []byte) {
	for _, extra := range p.ExtraRoutes {
		if extra.Method != string(head.Method) {
			continue
		}
		if id, ok := openai.Match(extra.Path, head.Path); ok {
			return extra.Path, id
		}
	}
	return "", nil
}

// findKey looks up digests, so that its time shows neither a key's length nor how much of one was guessed.
func (p *policy) findKey(h http1.Header) (found *APIKey) {
	scheme, bearer, _ := bytes.Cut(h.Get("authorization"), []byte(" "))
	if !http1.EqualFold(scheme, "bearer") {
		bearer = nil
	}
	for _, secret := range [...][]byte{h.Get("x-api-key"), bytes.TrimSpace(bearer)} {
		if len(secret) == 0 {
			continue
		}
		if key := p.keys[sha256.Sum256(secret)]; key != nil {
			found = key
		}
	}
	return found
}
