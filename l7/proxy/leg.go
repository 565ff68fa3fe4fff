package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"syscall"
	"time"

	"warmpath/guards/breaker"
	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/upstream"
	"warmpath/scheduler"
)

// leg is one request to one engine, with the lease and the connection that it holds. It shares
// nothing that changes with its exchange, so the two legs of a split can run side by side.
type leg struct {
	proxy *Proxy
	view  *view
	ctx   context.Context
	// client is set if ctx is that connection's own, which is cheaper to watch.
	client *edge.Conn
	route  *openai.Route
	// streamed is set if the engine should answer as soon as its prefill is done.
	streamed bool
	// followUp is set if the request names a response, so that a 404 says nothing of the route.
	followUp bool
	// baseModel is the model asked for, unless that is an adapter, which can go at any moment.
	baseModel string

	ticket *scheduler.Ticket
	*member
	trial, waiting bool

	conn *upstream.Conn
	// stopWatch is context.AfterFunc's, for a leg with no client.
	stopWatch func() bool
	sentAt    time.Time
	// heardAt is when the body last brought a byte, or zero before the first.
	heardAt time.Time
	// reusable is set once the response has been read to its very end.
	reusable bool
	head     []byte
}

func (l *leg) reset(x *exchange) {
	if l.ticket == nil {
		l.ticket = new(scheduler.Ticket)
	}
	*l = leg{
		proxy: x.proxy, view: x.view, ctx: x.ctx, client: x.client, route: x.route, ticket: l.ticket, head: l.head[:0],
		streamed: x.plan.decoded.Stream, followUp: x.route.Is(openai.Stored) || x.plan.decoded.PreviousResponseID != "",
	}
	if x.plan.model.Parent == "" {
		l.baseModel = x.plan.name
	}
}

// bind names the member that the ticket was issued for.
func (l *leg) bind(m *member) {
	l.member = m
	l.trial = m.Target.breaker.State() == breaker.HalfOpen && m.Target.breaker.BeginTrial()
}

// release gives back all that the leg holds. Calling it again does nothing.
func (l *leg) release() {
	l.hangUp()
	l.stopWaiting()
	if l.trial {
		l.trial = false
		l.Target.breaker.EndTrial()
	}
	if l.ticket != nil {
		l.ticket.Release()
	}
	if cap(l.head) > 4<<10 {
		l.head = nil
	}
}

func (l *leg) hangUp() {
	if l.conn == nil {
		return
	}
	if l.unwatch() && l.reusable {
		l.Target.pool.Put(l.conn, time.Now())
	} else {
		l.conn.Close()
	}
	l.conn, l.stopWatch, l.reusable = nil, nil, false
}

// watch takes a connection, and has the end of ctx interrupt it.
func (l *leg) watch(conn *upstream.Conn) {
	if l.conn = conn; l.client != nil {
		l.client.Watch(conn)
	} else {
		l.stopWatch = context.AfterFunc(l.ctx, conn.Interrupt)
	}
}

// unwatch reports whether it came before an interruption.
func (l *leg) unwatch() bool {
	if l.client != nil {
		return l.client.Unwatch()
	}
	return l.stopWatch()
}

func (l *leg) stopWaiting() {
	if l.waiting {
		l.waiting = false
		l.Target.waiting.Add(-1)
	}
}

// open sends l.head and the body, reads the response's head, and returns the bytes behind it.
func (l *leg) open(body []byte) ([]byte, *fault) {
	if hook := l.proxy.beforeSend; hook != nil {
		if err := hook(l.Target); err != nil {
			return nil, l.fail(faultConnect, err)
		}
	}
	if !l.route.Is(openai.Cheap) && (l.streamed || l.CountsTokens) {
		l.waiting = true
		l.Target.waiting.Add(1)
	}
	first, kind, err := l.roundTrip(body)
	if err != nil {
		return nil, l.fail(kind, err)
	}
	if l.conn.Response.Status == http.StatusSwitchingProtocols && !l.route.Is(openai.WebSocket) {
		return nil, l.fail(faultBroken, errors.New("it switched protocols unasked"))
	}
	return first, nil
}

func (l *leg) roundTrip(body []byte) (first []byte, kind faultKind, err error) {
	l.sentAt = time.Now()
	pool, timeouts := l.Target.pool, &l.view.Timeouts
	for conn := pool.Idle(l.sentAt.Add(-timeouts.KeepAlive)); ; conn = nil {
		if conn == nil {
			if conn, err = pool.Dial(l.ctx, timeouts.Connect); err != nil {
				return nil, faultConnect, err
			}
			l.proxy.attach(conn)
		}
		l.watch(conn)
		conn.SetDeadline(l.deadline())
		conn.Send(l.head, body)
		for first, err = conn.ReadHead(); errors.Is(err, os.ErrDeadlineExceeded) && l.extend(); {
			first, err = conn.ReadHead()
		}
		// An engine may close a kept connection just as it is reused. That is nobody's fault.
		if err == nil || !conn.Reused || conn.Received() || l.ctx.Err() != nil || errors.Is(err, os.ErrDeadlineExceeded) {
			return first, faultBroken, err
		}
		l.proxy.meters.staleConnections.Inc()
		l.hangUp()
	}
}

// deadline is when the leg gives up, unless something arrives first. Reads leave the socket's own
// deadline as it is, and extend moves it only when it has passed, which spares each event a timer.
func (l *leg) deadline() time.Time {
	t := &l.view.Timeouts
	if !l.heardAt.IsZero() && !l.waiting {
		return l.heardAt.Add(t.Idle)
	}
	limit := l.sentAt.Add(t.FirstByte)
	if !l.heardAt.IsZero() && l.heardAt.Add(t.Idle).After(limit) {
		limit = l.heardAt.Add(t.Idle)
	}
	if l.waiting {
		frozen := l.sentAt.Add(2 * t.Stall)
		if since := l.Target.lastProgress.Load(); since > l.sentAt.UnixNano() {
			frozen = time.Unix(0, since).Add(2 * t.Stall)
		}
		if frozen.Before(limit) {
			return frozen
		}
	}
	return limit
}

// extend is for a read that met the socket's deadline. It reports whether to go on waiting.
func (l *leg) extend() bool {
	deadline := l.deadline()
	l.conn.SetDeadline(deadline)
	return time.Now().Before(deadline)
}

// fail turns an error into a fault, and holds it against the endpoint unless we caused it.
func (l *leg) fail(kind faultKind, err error) *fault {
	switch {
	case l.ctx.Err() != nil:
		return &fault{kind: faultCancelled, target: l.Target}
	case kind != faultConnect && errors.Is(err, os.ErrDeadlineExceeded):
		kind, err = faultTimeout, errors.New("it did not answer in time")
	case errors.Is(err, io.EOF):
		err = errors.New("it closed the connection before its response ended")
	}
	if kind != faultConnect || !isLocalShortage(err) {
		l.blame(kind, err)
	}
	return &fault{kind: kind, target: l.Target}
}

func (l *leg) blame(kind faultKind, err error) {
	t, cause := l.Target, err.Error()
	t.failures.Add(1)
	t.lastFault.Store(&cause)
	l.proxy.meters.count("warmpath_attempt_failures_total", "reason", string(kind))
	l.proxy.opts.Logger.Debug("attempt failed", "endpoint", t.ID(), "cause", cause)
	if t.breaker.Failure() {
		l.proxy.ejected(t, "failures", err)
	}
}

// judge weighs an error status. It returns nil for one that is the client's own business.
func (l *leg) judge(status int) *fault {
	l.stopWaiting()
	route := &l.Target.routes[l.route.Index]
	switch {
	case l.route.Is(openai.Extra), status == http.StatusInternalServerError && l.llamaCpp:
	case suggestsUnserved(status) && !route.proven.Load():
		if l.followUp {
			return nil
		}
		// A 404 may be about the model, which one client could misspell on purpose.
		aboutRoute := status != http.StatusNotFound || l.Mounted == nil && l.lists(l.baseModel)
		if aboutRoute && route.failed(status, &l.view.Learning) {
			l.proxy.opts.Logger.Warn("endpoint seems not to serve a route", "endpoint", l.Target.ID(),
				"route", l.route.Path, "status", status, "for", l.view.Learning.Expiry)
		}
		return &fault{kind: faultRoute, target: l.Target, status: status}
	case status >= 500 && !l.Target.servesOthers():
		l.blame(faultStatus, fmt.Errorf("it answered %d", status))
	}
	return &fault{kind: faultStatus, target: l.Target, status: status}
}

// firstToken records that a successful response has shown its prefill to be over.
func (l *leg) firstToken() {
	l.stopWaiting()
	l.ticket.FirstToken()
	l.Target.routes[l.route.Index].succeeded()
	if l.trial {
		l.succeeded()
	}
}

// succeeded records a successful response.
func (l *leg) succeeded() {
	t := l.Target
	t.routes[l.route.Index].succeeded()
	if l.route.Is(openai.Cheap) {
		return
	}
	t.NoteProgress()
	if t.breaker.Success() {
		t.stalled.Store(false)
		l.proxy.opts.Logger.Info("endpoint works again", "endpoint", t.ID())
	}
}

// readAll collects the rest of a response that the client doesn't get.
func (l *leg) readAll(data []byte, limit int) (body []byte, err error) {
	response := &l.conn.Response
	framing := http1.ResponseBody(response)
	for {
		for len(data) > 0 && !framing.Done() {
			content, n, bad := framing.Next(data)
			if bad != nil {
				return nil, bad
			}
			if body, data = append(body, content...), data[n:]; len(body) > limit {
				return nil, fmt.Errorf("its response is longer than %d bytes", limit)
			}
		}
		if framing.Done() {
			l.reusable = response.KeepAlive && len(data) == 0
			return body, nil
		}
		switch data, err = l.conn.Read(); {
		case err == nil:
			l.heardAt = time.Now()
		case errors.Is(err, io.EOF) && framing.EndsAtClose():
			return body, nil
		case !errors.Is(err, os.ErrDeadlineExceeded) || !l.extend():
			return nil, err
		}
	}
}

// isLocalShortage reports the errors that mean this process has run out of something.
func isLocalShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) ||
		errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ENOMEM)
}
