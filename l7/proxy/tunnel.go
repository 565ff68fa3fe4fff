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
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/l7/record"
	"warmpath/l7/router"
)

// tunnel joins the client to an engine that has accepted a WebSocket, until either closes.
// The session holds its lease throughout. It may be silent for as long as it likes.
func (x *exchange) tunnel(l *leg, fromEngine []byte) {
	conn := l.source.Conn
	l.FirstToken()
	// A session always ends with one side leaving, which says nothing of load or health.
	defer l.Finish(router.Outcome{End: router.Answered, Status: http.StatusSwitchingProtocols, Committed: true})
	client, fromClient, err := x.conn.Hijack()
	if err != nil {
		x.refuse(openai.RetryLater("overloaded", "the balancer has no file descriptor to spare"))
		return
	}
	defer client.Close()
	x.record.Status = http.StatusSwitchingProtocols
	opening := slices.Concat(http1.AppendStatus(nil, x.record.Status), x.engineFields(&conn.Response), []byte(upgradeFields+"\r\n"), fromEngine)
	conn.KeepBuffer().Free()
	conn.StopUpload()
	x.dropPlan()

	engine := conn.NetConn()
	_ = engine.SetDeadline(time.Time{})
	hangUp := func() {
		client.Close()
		engine.Close()
	}
	defer context.AfterFunc(l.ctx, hangUp)()

	patience := l.timeouts.Idle
	ended := make(chan record.EndedBy, 2)
	go func() { ended <- pump(client, engine, opening, patience, record.EndedEngine) }()
	go func() { ended <- pump(engine, client, fromClient, patience, record.EndedClient) }()
	x.record.EndedBy = <-ended
	hangUp()
	<-ended
}

// pump copies until from ends. It blames from's side for anything but a clean close.
func pump(to, from edge.Duplex, first []byte, patience time.Duration, side record.EndedBy) record.EndedBy {
	buffer := make([]byte, 8<<10)
	for data := first; ; {
		if len(data) > 0 {
			_ = to.SetWriteDeadline(time.Now().Add(patience))
			if _, err := to.Write(data); errors.Is(err, os.ErrDeadlineExceeded) {
				return record.EndedTimeout
			} else if err != nil {
				return record.EndedComplete
			}
		}
		n, err := from.Read(buffer)
		switch data = buffer[:n]; {
		case n > 0:
		case errors.Is(err, io.EOF):
			return record.EndedComplete
		case err != nil:
			return side
		}
	}
}
