package proxy

import (
	"time"

	"warmpath/bpf/relay"
	"warmpath/l7/upstream"
)

const (
	// progressPeriod is how often a lent stream tells its endpoint of the kernel's progress.
	progressPeriod = time.Second
	// maxLoanBackoff bounds the reads between two tries on a stream that the kernel keeps refusing.
	maxLoanBackoff = 64
)

// loans is what a stream has learnt about lending itself to the kernel.
type loans struct {
	tried, refused bool
	// skip counts down the reads before the next try, and backoff is what it last started from.
	skip, backoff uint8
}

// attach puts a new connection under the kernel relay, if there is one.
func (p *Proxy) attach(conn *upstream.Conn) {
	if p.opts.Relay == nil {
		return
	}
	if err := conn.Attach(p.opts.Relay); err != nil {
		p.opts.Logger.Debug("a connection stays outside the kernel relay", "cause", err)
	}
}

// lend leaves the stream to the kernel, if it stands where that is possible, until the engine sends
// something that needs a read, or the read is bound to fail. An error means that the client is lost.
func (s *stream) lend() error {
	if s.proxy.opts.Relay == nil || !s.startLoan() {
		return nil
	}
	l := s.leg
	kernel := l.conn.Kernel()
	var readable bool
	l.conn.Unpolled(func() { readable = s.watchLoan(kernel) })

	var relayed int
	err := s.client.AwaitSent(func(timeout time.Duration) (err error) {
		relayed, err = kernel.Reclaim(s.ctx, timeout)
		return err
	})
	if !s.wrote(err) {
		return err
	}
	// An engine that splits its events, or reports usage in each, gains nothing from loans.
	if s.loans.backoff = min(2*s.loans.backoff+1, maxLoanBackoff); relayed > 0 {
		s.loans.backoff = 0
		l.Target.NoteProgress()
	}
	s.loans.skip = s.loans.backoff
	if readable {
		// Time spent waiting for the client is not the engine's silence.
		l.heardAt = time.Now()
	}
	s.arm()
	return nil
}

// startLoan reports whether the kernel now has the stream. It never has it before the first token,
// which the scheduler must hear of.
func (s *stream) startLoan() bool {
	conn, loans := s.leg.conn, &s.loans
	if loans.refused || !s.events || !s.generating || !s.started {
		return false
	}
	switch {
	case s.view.Timeouts.Heartbeat > 0:
		return s.refuseLoans("heartbeat")
	case conn.Kernel() == nil:
		return s.refuseLoans("engine_socket")
	case s.mode != asIs || !conn.Response.Chunked:
		return s.refuseLoans("framing")
	case !s.betweenEvents || !s.framing.BetweenChunks() || !conn.Uploaded():
		return false
	case loans.skip > 0:
		loans.skip--
		return false
	}
	if conn.Kernel().Lend(s.client) != nil {
		return s.refuseLoans("client_socket")
	}
	if !conn.Kernel().Lent() {
		return false
	}
	s.countLoans("kernel")
	return true
}

func (s *stream) refuseLoans(reason string) (lent bool) {
	s.loans.refused = true
	s.countLoans(reason)
	return false
}

func (s *stream) countLoans(outcome string) {
	if !s.loans.tried && s.ctx.Err() == nil {
		s.loans.tried = true
		s.proxy.meters.count("warmpath_fastpath_streams_total", "outcome", outcome)
	}
}

// watchLoan waits until there is something to read, the leg is cancelled, or the engine has been
// silent for too long. It reports whether it was the first.
func (s *stream) watchLoan(kernel *relay.Engine) (readable bool) {
	l := s.leg
	period := max(min(progressPeriod, s.view.Timeouts.Stall/4), time.Millisecond)
	var seen int
	for now := time.Now(); l.ctx.Err() == nil && now.Before(l.deadline()); now = time.Now() {
		// All streams wake at the same moments, so that they share the cost of waking a thread.
		next := now.Truncate(period).Add(period)
		if kernel.Wait(l.ctx, min(next.Sub(now), l.deadline().Sub(now))) {
			return true
		}
		if relayed, idle := kernel.Progress(); relayed > seen {
			seen, l.heardAt = relayed, time.Now().Add(-idle)
			l.Target.NoteProgress()
		}
	}
	return false
}
