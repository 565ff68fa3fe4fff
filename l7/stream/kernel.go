package stream

import (
	"context"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/bpf/relay"
)

const (
	// progressPeriod is how often a lent stream tells its observer of the kernel's progress.
	progressPeriod = time.Second
	// maxLoanBackoff bounds the reads between two tries on a stream that the kernel keeps refusing.
	maxLoanBackoff = 64
)

// A KernelClient is a client's socket, to which the kernel relay can write. *edge.Conn describes
// the methods.
type KernelClient interface {
	relay.Client
	AwaitSent(wait func(timeout time.Duration) error) error
}

// Loans lends one response to the kernel relay whenever it stands between events.
type Loans struct {
	// Context ends when the response is no longer wanted.
	Context context.Context
	Client  KernelClient
	Metrics *metrics.Set

	counted, refused bool
	// skip counts down the reads before the next try, and backoff is what it last started from.
	skip, backoff uint8
}

// wants reports whether the kernel may yet take the stream. l may be nil.
func (l *Loans) wants(s *Stream) bool { return l != nil && !l.refused && s.readable && s.filter == nil }

// lend leaves the stream to the kernel, if it stands where that is possible, until the engine sends
// something that needs a read, or the read is bound to fail. An error means that the client is lost.
func (l *Loans) lend(s *Stream, from *Source) error {
	if !l.start(s, from) {
		return nil
	}
	kernel := from.Conn.Kernel()
	// The runtime's poller would be woken for every event that the kernel relays, which only costs time.
	_, _ = from.Conn.Unpoll()
	readable := l.watch(kernel, s.observer, &from.silence)

	var relayed int
	err := l.Client.AwaitSent(func(timeout time.Duration) (err error) {
		relayed, err = kernel.Reclaim(l.Context, timeout)
		return err
	})
	s.Usage.AddEvents(s.events.Unseen(kernel.Segments(), relayed))
	if err != nil {
		return err
	}
	// An engine that splits its events, or reports usage in each, gains nothing from loans.
	l.backoff = min(2*l.backoff+1, maxLoanBackoff)
	if relayed > 0 {
		l.backoff = 0
		s.observer.Progress()
	}
	l.skip = l.backoff
	now := time.Now()
	if readable {
		from.silence.Heard(now)
	}
	from.arm(now, time.Time{})
	return nil
}

// start reports whether the kernel now has the stream. It never has it before the first token,
// which the scheduler must hear of.
func (l *Loans) start(s *Stream, from *Source) bool {
	if !s.generating || !from.silence.lookUntil.IsZero() {
		return false
	}
	kernel := from.Conn.Kernel()
	switch {
	case s.opts.Heartbeat > 0:
		return l.refuse("heartbeat")
	case kernel == nil:
		return l.refuse("engine_socket")
	case !s.framed:
		return l.refuse("framing")
	case !s.betweenEvents() || !from.Conn.Uploaded():
		return false
	case l.skip > 0:
		l.skip--
		return false
	case kernel.Lend(l.Client) != nil:
		return l.refuse("client_socket")
	case !kernel.Lent():
		return false
	}
	l.count("kernel")
	return true
}

func (l *Loans) refuse(reason string) (lent bool) {
	l.refused = true
	l.count(reason)
	return false
}

func (l *Loans) count(outcome string) {
	if !l.counted && l.Context.Err() == nil {
		l.counted = true
		l.Metrics.GetOrCreateCounter(`warmpath_fastpath_streams_total{outcome="` + outcome + `"}`).Inc()
	}
}

// watch waits until there is something to read, the response is no longer wanted, or the engine
// has been silent for too long. It reports whether it was the first.
func (l *Loans) watch(kernel *relay.Engine, observer Observer, silence *Silence) (readable bool) {
	period := max(min(progressPeriod, silence.timeouts.Stalled/8), time.Millisecond)
	var seen int
	for now := time.Now(); l.Context.Err() == nil; {
		// All streams wake at the same moments, so that they share the cost of waking a thread.
		due := earliest(now.Truncate(period).Add(period), silence.Deadline(now))
		if kernel.Wait(l.Context, due.Sub(now)) {
			return true
		}
		now = time.Now()
		if relayed, idle := kernel.Progress(); relayed > seen {
			seen = relayed
			silence.Heard(now.Add(-idle))
			observer.Progress()
		}
		if silence.Expired(now, due) {
			break
		}
	}
	return false
}
