package router

import (
	"cmp"
	"net/http"
	"sync/atomic"
	"time"

	"warmpath/l7/openai"
)

// obstacle is why an endpoint can't serve a route, by the operator's word or its own OpenAPI
// document. A higher one is more telling to a client.
type obstacle uint8

const (
	noObstacle obstacle = iota
	notMounted
	notBacked
	declaredOff
)

func (m *member) declaration(route *openai.Route) (d Declaration, ok bool) {
	d, ok = m.Declared[route.Name]
	if !ok && route.Umbrella() != "" {
		// Saying that /invocations is served says nothing of each task behind it.
		d, ok = m.Declared[route.Umbrella()]
		ok = ok && !d.Serves
	}
	return d, ok
}

func (m *member) findObstacle(route *openai.Route) obstacle {
	d, declared := m.declaration(route)
	switch {
	case declared && !d.Serves:
		return declaredOff
	case declared || m.Mounted == nil:
		return noObstacle
	case !route.Mounted(m.Mounted):
		return notMounted
	case !route.Backed(m.Mounted):
		return notBacked
	}
	return noObstacle
}

// errUnserved explains why none of the offers can serve the route.
func (v *view) errUnserved(route *openai.Route, path []byte, offers []offer) *openai.Error {
	worst, reason := noObstacle, ""
	for _, o := range offers {
		worst = max(worst, o.obstacles[route.Index])
		if d, _ := o.declaration(route); !d.Serves {
			reason = cmp.Or(reason, d.Reason)
		}
	}
	switch {
	case worst == declaredOff:
		reason = cmp.Or(reason, "the configuration says that its endpoints don't")
	case v.unreached() > 0:
		return errNoEndpoint("no endpoint is known to serve %.200s for this model, but %d are down or not yet reached", path, v.unreached())
	case worst == notBacked:
		reason = "its endpoints have no " + route.Name + " task, which is what this body asks for"
	default:
		for _, m := range v.members {
			if m.obstacles[route.Index] != notMounted && (m.Healthy || m.Mounted != nil) {
				reason = "its endpoints don't mount this route"
			}
		}
	}
	if reason == "" {
		return openai.Errorf(http.StatusNotFound, "route_not_found", "no engine mounts %.200s", path)
	}
	return openai.Errorf(http.StatusBadRequest, "route_not_supported", "this model can't serve %.200s: %s", path, reason)
}

// routeHistory is what one endpoint's answers have shown about one route. Leases write it.
//
// A bad request can draw the same answers as a route that isn't served. So what is learnt here only
// steers requests to other endpoints, and never refuses one.
type routeHistory struct {
	// proven is set by the first success.
	proven   atomic.Bool
	failures atomic.Int32
	// reportsHits is set by the first usage that counts cached tokens.
	reportsHits atomic.Bool
	// avoidUntil is in Unix nanoseconds, or zero.
	avoidUntil atomic.Int64
}

// suggestsUnserved reports the statuses with which engines answer a route that they can't serve.
func suggestsUnserved(status int) bool {
	return status == http.StatusNotFound || status == http.StatusMethodNotAllowed ||
		status == http.StatusInternalServerError || status == http.StatusNotImplemented
}

func (h *routeHistory) succeeded() {
	if !h.proven.Load() {
		h.proven.Store(true)
		h.forget()
	}
}

func (h *routeHistory) forget() {
	h.failures.Store(0)
	h.avoidUntil.Store(0)
}

func (h *routeHistory) avoided() bool {
	until := h.avoidUntil.Load()
	return until != 0 && until > time.Now().UnixNano()
}
