package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"slices"
	"time"

	"warmpath/l7/edge"
)

// tunnel joins the client to an engine that has accepted a WebSocket, until either closes.
// The session holds its lease throughout. It may be silent for as long as it likes.
func (x *exchange) tunnel(l *leg, fromEngine []byte) *fault {
	l.succeeded()
	client, fromClient, err := x.client.Hijack()
	if err != nil {
		x.refuse(errRetryLater("overloaded", "the balancer has no file descriptor to spare"))
		return nil
	}
	defer client.Close()
	x.startHead(http.StatusSwitchingProtocols)
	x.copyFields(&l.conn.Response)
	opening := slices.Concat(x.head, []byte(upgradeFields), crlf, fromEngine)
	l.conn.KeepBuffer().Free()
	l.conn.StopUpload()
	x.dropPlan()
	x.started = true

	engine := l.conn.NetConn()
	_ = engine.SetDeadline(time.Time{})
	hangUp := func() {
		client.Close()
		engine.Close()
	}
	defer context.AfterFunc(x.ctx, hangUp)()

	patience := x.view.Timeouts.Idle
	ended := make(chan EndedBy, 2)
	go func() { ended <- pump(client, engine, opening, patience, EndedEngine) }()
	go func() { ended <- pump(engine, client, fromClient, patience, EndedClient) }()
	if by := <-ended; by != EndedComplete {
		x.record.EndedBy = by
	}
	hangUp()
	<-ended
	return nil
}

// pump copies until from ends. It blames from's side for anything but a clean close.
func pump(to, from edge.Duplex, first []byte, patience time.Duration, side EndedBy) EndedBy {
	buffer := make([]byte, 8<<10)
	for data := first; ; {
		if len(data) > 0 {
			_ = to.SetWriteDeadline(time.Now().Add(patience))
			if _, err := to.Write(data); errors.Is(err, os.ErrDeadlineExceeded) {
				return EndedTimeout
			} else if err != nil {
				return EndedComplete
			}
		}
		n, err := from.Read(buffer)
		switch data = buffer[:n]; {
		case n > 0:
		case errors.Is(err, io.EOF):
			return EndedComplete
		case err != nil:
			return side
		}
	}
}
