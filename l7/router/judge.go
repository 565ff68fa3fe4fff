package router

import (
	"net/http"
	"slices"
	"strconv"
	"time"

	"warmpath/guards/health"
	"warmpath/l7/openai"
	"warmpath/scheduler"
)

// busyWithin is how recent an engine's output must be for its 503 to mean that it is full.
const busyWithin = 2 * time.Second

// A suspicion is a run of errors that an endpoint gave while others gave none. Traffic avoids the
// endpoint, and the last of those requests is sent to another: if it fails there too, the errors
// were the requests' and the endpoint is excused. So bad requests, however many, eject nobody.
type suspicion struct {
	// member is nil if there is no suspicion.
	member *member
	// route is set if it concerns one route that has never worked there, and not the whole endpoint.
	route *routeHistory
	// ejects is set for a server's error. Other errors only ever make traffic back off.
	ejects bool
	cause  string
}

func (r *Router) confirm(s suspicion) {
	if s.ejects && s.member.Target.Health().Eject() {
		r.ejected(s.member.Target, "failures", s.cause)
	}
}

func (s suspicion) excuse() {
	if s.route != nil {
		s.route.avoidUntil.Store(0)
		// One failure stays, so that the endpoint is not taken for one that serves the route.
		s.route.failures.Store(1)
	} else if s.member != nil {
		s.member.Target.Health().Excuse()
	}
}

// served records the first sign that the endpoint can serve the request.
func (l *Lease) served() {
	if l.generating {
		return
	}
	l.generating = true
	t := l.member.Target
	t.routes[l.route.Index].succeeded()
	l.router.confirm(l.checks)
	if l.wasOut && !l.route.Is(openai.Cheap) && t.Health().Readmit() {
		l.router.opts.Logger.Info("endpoint works again", "endpoint", t.ID())
	}
	l.endTrial()
}

func (l *Lease) succeeded() {
	l.served()
	if !l.route.Is(openai.Cheap) {
		l.Progress()
		l.member.Target.Health().Succeeded()
	}
}

// fault records a failure that no request can cause.
func (l *Lease) fault(end End, cause string) {
	l.countFailure(end, cause)
	if l.member.Target.Health().Fault(cause, l.trial) {
		l.router.ejected(l.member.Target, "failures", cause)
	}
}

func (l *Lease) countFailure(end End, cause string) {
	l.router.counters.failures(end.Label()).Inc()
	l.router.opts.Logger.Debug("attempt failed", "endpoint", l.member.Target.ID(), "cause", cause)
}

// judgeError weighs an error that the engine answered with, as a status or inside a 200.
func (l *Lease) judgeError(status int) {
	m, cause := l.member, "it answered "+strconv.Itoa(status)
	gateway := status >= http.StatusBadGateway && status <= http.StatusGatewayTimeout
	// Ejecting an engine that is only full would overload the rest.
	full := status == http.StatusTooManyRequests || gateway && m.Target.Inflight() > 1 && m.Target.Health().Quiet() < busyWithin
	l.refused = !gateway && !full
	if l.refused {
		l.checks.excuse()
	}
	badRequest := status == http.StatusInternalServerError && m.dialect.BadRequestIs500
	switch {
	case l.route.Is(openai.Extra):
	case l.route.Is(openai.NamesJob):
		// vllm-omni answers every poll of a failed job with that job's status, which may be 503.
	case gateway && !full:
		l.fault(Answered, cause)
	case l.guessed && status == http.StatusNotFound:
	case l.followUp:
		// No other endpoint can be asked, and a 404 is about the response that it names.
	case suggestsUnserved(status) && !badRequest && !m.Target.routes[l.route.Index].proven.Load() && l.judgeRoute(status):
	case !l.route.Is(openai.Cheap):
		l.judgeEndpoint(cause, status >= 500 && !full && !badRequest)
	}
}

// judgeRoute weighs an error on a route that has never worked on the endpoint. It reports false if
// the error can't be about the route.
func (l *Lease) judgeRoute(status int) bool {
	m := l.member
	l.routeError = true
	// A 404 may be about the model: one that is misspelt, or an adapter that has just been unloaded.
	if status == http.StatusNotFound && (m.Mounted != nil || l.model.Parent != "" || !m.lists(l.model.ID)) {
		return false
	}
	if d, _ := m.declaration(l.route); d.Serves {
		return false
	}
	history, learning := &m.Target.routes[l.route.Index], &l.settings.Learning
	if int(history.failures.Add(1)) < learning.Failures || l.refusedBefore || history.avoided() || !l.anyPeer(func(o offer) bool {
		other := &o.Target.routes[l.route.Index]
		return other.proven.Load() || other.failures.Load() == 0
	}) {
		return true
	}
	l.router.avoiding[l.route.Index].Store(true)
	history.failures.Store(1)
	history.avoidUntil.Store(time.Now().Add(learning.Expiry).UnixNano())
	l.raised = suspicion{member: m, route: history}
	l.router.opts.Logger.Warn("endpoint seems not to serve a route", "endpoint", m.Target.ID(), "route", l.route.Path, "status", status, "for", learning.Expiry)
	l.router.opts.Scheduler.Recall(func(w *scheduler.Request) bool { return slices.Contains(w.Candidates, m.Target.Endpoint) })
	return true
}

// judgeEndpoint weighs an error that may be the endpoint's or the request's.
func (l *Lease) judgeEndpoint(cause string, serverError bool) {
	state := l.member.Target.Health()
	if serverError {
		l.countFailure(Answered, cause)
	}
	inARow := state.Error(cause, serverError)
	outlier := inARow && !l.refusedBefore && (l.otherSide || l.anyPeer(func(o offer) bool { return !o.Target.Health().Failing() }))
	if !outlier && !l.trial {
		return
	}
	if state.Status() == health.Ready {
		l.router.counters.backoffs.Inc()
	}
	state.BackOff(cause, l.trial)
	l.raised = suspicion{member: l.member, ejects: serverError, cause: cause}
	if l.outcome.Committed {
		l.settleUnchecked()
	}
}

// settleUnchecked is for a suspicion whose request can't be sent elsewhere. The endpoint is ejected
// only if it alone is failing, and not merely because one conversation keeps returning to its cache.
func (l *Lease) settleUnchecked() {
	drawn := l.ticket.Affinity != scheduler.AffinityNone && !l.trial
	if !drawn && l.anyPeer(func(offer) bool { return true }) && !l.anyPeer(func(o offer) bool { return o.Target.Health().Report().FailedRecently }) {
		l.router.confirm(l.raised)
	}
}

// anyPeer tests the other Ready endpoints that do the same work.
func (l *Lease) anyPeer(test func(offer) bool) bool {
	return slices.ContainsFunc(l.model.offers, func(o offer) bool {
		return o.Target != l.member.Target && o.Role == l.member.Role && o.obstacles[l.route.Index] == noObstacle &&
			o.status() == health.Ready && test(o)
	})
}
