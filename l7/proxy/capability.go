package proxy

import (
	"cmp"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"warmpath/l7/openai"
)

// experience is what one endpoint's answers have shown about one route. Legs write it.
type experience struct {
	// proven is set by the first success. Nothing that clients send can disable the route then.
	proven   atomic.Bool
	failures atomic.Int32
	// The route counts as not served until refusedUntil, because it answered status.
	status       atomic.Int32
	refusedUntil atomic.Int64
}

// suggestsUnserved reports the statuses with which engines answer a route that they can't serve.
func suggestsUnserved(status int) bool {
	return status == http.StatusNotFound || status == http.StatusMethodNotAllowed ||
		status == http.StatusInternalServerError || status == http.StatusNotImplemented
}

func (e *experience) succeeded() {
	if !e.proven.Load() {
		e.proven.Store(true)
	}
}

// failed reports whether this failure gave the verdict.
func (e *experience) failed(status int, l *Learning) bool {
	if int(e.failures.Add(1)) < l.Failures {
		return false
	}
	e.failures.Store(0)
	e.status.Store(int32(status))
	e.refusedUntil.Store(time.Now().Add(l.Expiry).UnixNano())
	return true
}

// refusal is the status behind a verdict that still stands, or 0.
func (e *experience) refusal() int {
	if until := e.refusedUntil.Load(); until == 0 || e.proven.Load() || until < time.Now().UnixNano() {
		return 0
	}
	return int(e.status.Load())
}

func (e *experience) forget() {
	e.proven.Store(false)
	e.failures.Store(0)
	e.refusedUntil.Store(0)
}

// obstacle is why an endpoint can't serve a route. A higher one is more telling to a client.
type obstacle uint8

const (
	noObstacle obstacle = iota
	notMounted
	notBacked
	alwaysFails
	declaredOff
)

func (m *member) declaration(route *openai.Route) (d Declaration, ok bool) {
	if d, ok = m.Declared[route.Name]; !ok && route.Umbrella() != "" {
		// Saying that /invocations is served says nothing of each task behind it.
		d, ok = m.Declared[route.Umbrella()]
		ok = ok && !d.Serves
	}
	return d, ok
}

// documentedObstacle is the part of obstacle that a snapshot settles.
func (m *member) documentedObstacle(route *openai.Route) obstacle {
	switch d, declared := m.declaration(route); {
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

func (m *member) obstacle(route *openai.Route) obstacle {
	if o := m.obstacles[route.Index]; o != noObstacle {
		return o
	}
	status := m.Target.routes[route.Index].refusal()
	switch d, _ := m.declaration(route); {
	case status == 0 || d.Serves:
		return noObstacle
	case status < 500:
		return notMounted
	}
	return alwaysFails
}

// errUnserved explains why none of the offers can serve the route.
func (v *view) errUnserved(route *openai.Route, path []byte, offers []offer) *openai.Error {
	worst, reason := noObstacle, ""
	for _, o := range offers {
		worst = max(worst, o.obstacle(route))
		if d, _ := o.declaration(route); !d.Serves {
			reason = cmp.Or(reason, d.Reason)
		}
	}
	switch worst {
	case declaredOff:
		reason = cmp.Or(reason, "the configuration says that its endpoints don't")
	case alwaysFails:
		reason = "its endpoints have failed every such request"
	case notBacked:
		reason = "its endpoints have no " + route.Name + " task, which is what this body asks for"
	default:
		for _, m := range v.members {
			if m.obstacle(route) != notMounted && (m.Healthy || m.Mounted != nil) {
				reason = "its endpoints don't mount this route"
			}
		}
	}
	if reason == "" {
		return openai.Errorf(http.StatusNotFound, "route_not_found", "no engine mounts %.200s", path)
	}
	return &openai.Error{Status: http.StatusBadRequest, Code: "route_not_supported",
		Message: fmt.Sprintf("this model can't serve %.200s: %s", path, reason)}
}
