package picker

import (
	"errors"
	"net/http"
	"time"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/picker/extproc"
	"warmpath/l7/record"
	"warmpath/l7/router"
)

var errSilent = errors.New("it did not answer in time")

// A deadline is a timer that is moved only when it must fire sooner. One that fires early is set again.
type deadline struct {
	timer *time.Timer
	// due is zero while the timer isn't set.
	due time.Time
}

func (d *deadline) stop() {
	if d.timer != nil {
		d.timer.Stop()
	}
}

// dueAt is when the exchange's present wait runs out, or zero if it never does.
func (x *exchange) dueAt(now time.Time) time.Time {
	switch {
	case x.phase == requestHead:
		return x.record.Time.Add(x.limits.HeadTimeout)
	case x.phase == requestBody:
		return x.record.Time.Add(x.limits.BodyTimeout)
	case x.phase == over, !x.leased, x.tunnel, x.phase == responseBody && x.responseMode == extproc.None:
		return time.Time{}
	}
	return x.silence.Deadline(now)
}

// watch sees to it that expire is called by the time that the present wait runs out, or the reader needs a tick.
func (x *exchange) watch() {
	d, now := &x.deadline, time.Now()
	due := x.dueAt(now)
	if !x.tickAt.IsZero() && x.tickAt.Before(due) {
		due = x.tickAt
	}
	if due.IsZero() || !d.due.IsZero() && !due.Before(d.due) {
		return
	}
	d.due = due
	if d.timer == nil {
		d.timer = time.AfterFunc(due.Sub(now), x.expire)
	} else {
		d.timer.Reset(due.Sub(now))
	}
}

// expire runs on the timer's goroutine.
func (x *exchange) expire() {
	x.mu.Lock()
	defer x.mu.Unlock()
	now, fired := time.Now(), x.deadline.due
	if x.phase == responseBody && !x.tickAt.IsZero() {
		x.tick(now)
	}
	due := x.dueAt(now)
	x.deadline.due = time.Time{}
	switch {
	case due.IsZero() || now.Before(due) || x.phase >= responseHead && !x.silence.Expired(now, fired):
		x.watch()
		return
	case x.phase == requestHead:
		x.refuse(errLate("headers", x.limits.HeadTimeout))
	case x.phase == requestBody:
		x.refuse(errLate("body", x.limits.BodyTimeout))
	default:
		// Once events flow, Envoy also stops reading the engine for a client that doesn't keep up.
		x.finishLease(router.Outcome{End: router.TimedOut, Cause: errSilent, Local: x.reader.Committed()})
		x.record.EndedBy = record.EndedTimeout
		x.refuse(openai.Errorf(http.StatusGatewayTimeout, "engine_timeout", "the engine did not answer in time"))
	}
	x.cancel()
}

func errLate(part string, limit time.Duration) *openai.Error {
	return router.Unreadable(&http1.Error{Status: http.StatusRequestTimeout, Cause: "the request's " + part + " did not arrive within " + limit.String()})
}
