package proxy

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"os"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/bpf/relay"
	"warmpath/l7/edge"
	"warmpath/l7/http1"
	"warmpath/l7/router"
	"warmpath/l7/stream"
	"warmpath/l7/upstream"
)

// maxAnswerBytes bounds a response that we read ourselves. A million token or block ids fit.
const maxAnswerBytes = 16 << 20

// Engines sends requests to endpoints whose Connections are an *upstream.Pool. It is a router.Caller.
type Engines struct {
	// Relay, if set, carries the events of the streams that it can take.
	Relay *relay.Relay

	logger           *slog.Logger
	staleConnections *metrics.Counter
	// beforeSend lets tests fail a request just before its first byte.
	beforeSend func(*router.Target) error
}

// NewEngines takes a relay that may be nil.
func NewEngines(kernel *relay.Relay, logger *slog.Logger, set *metrics.Set) *Engines {
	return &Engines{Relay: kernel, logger: logger, staleConnections: set.GetOrCreateCounter("warmpath_stale_connections_total")}
}

// Call implements router.Caller.
func (e *Engines) Call(ctx context.Context, to *router.Member, request router.Call) (status int, answer []byte, err error) {
	c := call{engines: e, ctx: ctx, member: to, timeouts: request.Timeouts}
	c.head = appendRequestLine(nil, to, request.Method, request.Path, nil)
	if to.APIKey == "" && request.Authorization != "" {
		c.head = http1.AppendField(c.head, "Authorization", request.Authorization)
	}
	if request.Method != http.MethodGet {
		c.head = http1.AppendNumber(append(c.head, router.JSONField...), "Content-Length", int64(len(request.Body)))
	}
	c.head = append(c.head, "\r\n"...)
	first, _, err := c.roundTrip(request.Body)
	if err != nil {
		return 0, nil, err
	}
	status = c.source.Conn.Response.Status
	answer, err = c.readAll(first)
	return status, answer, err
}

func poolOf(m *router.Member) *upstream.Pool { return m.Target.Connections.(*upstream.Pool) }

// call is one request to one engine, with the connection that it holds.
type call struct {
	engines *Engines
	ctx     context.Context
	// client is set if ctx is that connection's own, which is cheaper to watch.
	client   *edge.Conn
	member   *router.Member
	timeouts *router.Timeouts
	waiter   stream.Waiter
	head     []byte

	// source has no connection before roundTrip, or after hangUp.
	source stream.Source
	// stopWatch is context.AfterFunc's, for a call with no client.
	stopWatch func() bool
}

// roundTrip sends the head and the body, reads the response's head, and returns the bytes behind it.
// After an error no connection is held, and sent tells whether the engine may have had the request.
func (c *call) roundTrip(body []byte) (first []byte, sent bool, err error) {
	if hook := c.engines.beforeSend; hook != nil {
		if err := hook(c.member.Target); err != nil {
			return nil, false, err
		}
	}
	now, t := time.Now(), c.timeouts
	silence := stream.NewSilence(now, stream.Timeouts{FirstByte: t.FirstByte, Idle: t.Idle, Stalled: 2 * t.Stall}, c.waiter)
	for conn := poolOf(c.member).Idle(now.Add(-t.KeepAlive)); ; conn = nil {
		if conn == nil {
			if conn, err = c.dial(); err != nil {
				return nil, false, err
			}
		}
		if c.client != nil {
			c.client.Watch(conn)
		} else {
			c.stopWatch = context.AfterFunc(c.ctx, conn.Interrupt)
		}
		c.source = stream.NewSource(conn, silence)
		conn.Send(c.head, body)
		if first, err = c.source.ReadHead(); err == nil {
			return first, true, nil
		}
		// An engine may close a kept connection just as it is reused. That is nobody's fault.
		stale := conn.Reused && !conn.Received() && c.ctx.Err() == nil && !errors.Is(err, os.ErrDeadlineExceeded)
		c.hangUp(false)
		if !stale {
			return nil, true, err
		}
		c.engines.staleConnections.Inc()
	}
}

func (c *call) dial() (*upstream.Conn, error) {
	conn, err := poolOf(c.member).Dial(c.ctx, c.timeouts.Connect)
	if err == nil && c.engines.Relay != nil {
		if err := conn.Attach(c.engines.Relay); err != nil {
			c.engines.logger.Debug("a connection stays outside the kernel relay", "cause", err)
		}
	}
	return conn, err
}

// readAll collects the rest of the response, and gives up the connection.
func (c *call) readAll(first []byte) ([]byte, error) {
	body, drained, err := c.source.ReadAll(first, maxAnswerBytes)
	c.hangUp(drained)
	return body, err
}

// hangUp gives up the connection, if one is held. It is kept for another request only if the
// response was read to its very end.
func (c *call) hangUp(drained bool) {
	conn := c.source.Conn
	if conn == nil {
		return
	}
	c.source = stream.Source{}
	var uninterrupted bool
	if c.client != nil {
		uninterrupted = c.client.Unwatch()
	} else {
		uninterrupted = c.stopWatch()
	}
	if uninterrupted && drained && conn.Response.KeepAlive {
		poolOf(c.member).Put(conn, time.Now())
	} else {
		conn.Close()
	}
}
