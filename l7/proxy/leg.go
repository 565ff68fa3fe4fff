package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"syscall"

	"warmpath/l7/rawio"
	"warmpath/l7/router"
)

// The causes with which one leg of a split ends the other.
var (
	errOtherLeg = errors.New("the other half of the split is over")
	errDecoded  = fmt.Errorf("%w, and succeeded", errOtherLeg)
)

// leg is a call under a lease. It shares nothing that changes with its exchange, so the two legs of
// a split can run side by side.
type leg struct {
	router.Lease
	call
}

// Reset drops a finished leg's references, and keeps its memory.
func (l *leg) Reset() {
	l.Lease.Reset()
	l.call = call{head: rawio.Scratch(l.head)}
}

// cancel gives back whatever the leg still holds.
func (l *leg) cancel() {
	l.hangUp(false)
	end := router.Cancelled
	if l.clientLeft() {
		end = router.ClientLeft
	}
	l.Finish(router.Outcome{End: end})
}

func (l *leg) clientLeft() bool {
	return l.ctx.Err() != nil && !errors.Is(context.Cause(l.ctx), errOtherLeg)
}

// open sends the request, reads the response's head, and returns the bytes behind it. If it fails,
// the lease has finished.
func (l *leg) open(body []byte, upgrades bool) (first []byte, ok bool) {
	l.Sending()
	if fields := l.SpanFields(); fields != nil {
		l.head = slices.Insert(l.head, len(l.head)-len("\r\n"), fields...)
	}
	first, sent, err := l.roundTrip(body)
	if err == nil && !upgrades && l.source.Conn.Response.Status == http.StatusSwitchingProtocols {
		l.hangUp(false)
		err = errors.New("it switched protocols unasked")
	}
	switch {
	case err == nil:
		return first, true
	case sent:
		l.Finish(l.interrupted(router.Broken, err))
	default:
		l.Finish(l.interrupted(router.Unreachable, err))
	}
	return nil, false
}

// interrupted is the outcome of a leg whose connection failed with err, unless we caused that.
func (l *leg) interrupted(end router.End, err error) router.Outcome {
	switch {
	case l.clientLeft():
		return router.Outcome{End: router.ClientLeft}
	case errors.Is(context.Cause(l.ctx), errDecoded):
		// The decode engine could not have answered without this prefill.
		return router.Outcome{End: router.Answered}
	case l.ctx.Err() != nil:
		return router.Outcome{End: router.Cancelled}
	case end == router.Unreachable:
		return router.Outcome{End: end, Cause: err, Local: isLocalShortage(err)}
	case errors.Is(err, os.ErrDeadlineExceeded):
		return router.Outcome{End: router.TimedOut, Cause: errors.New("it did not answer in time")}
	case errors.Is(err, io.EOF):
		err = errors.New("it closed the connection before its response ended")
	}
	return router.Outcome{End: end, Cause: err}
}

// isLocalShortage reports the errors that mean this process has run out of something.
func isLocalShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) ||
		errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ENOMEM)
}
