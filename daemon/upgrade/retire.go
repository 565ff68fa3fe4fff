package upgrade

import (
	"encoding/json"
	"errors"
	"maps"
	"net"
	"sync"
	"time"

	"github.com/zeebo/xxh3"
)

const (
	reportInterval = 50 * time.Millisecond
	// reportTimeout keeps a successor that has stopped reading from holding this process.
	reportTimeout = 30 * time.Second
	syncTimeout   = 5 * time.Second
)

// successor is the retiring process's end of the conversation.
type successor struct {
	conn *net.UnixConn
	// answers is set, before the commit, if it grants claims and takes shared values.
	answers bool
	// sent is guarded by Process.syncing. received belongs to listen.
	sent, received exports
	synced         chan struct{}
	writing        sync.Mutex
}

func (s *successor) write(frames ...frame) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	_ = s.conn.SetWriteDeadline(time.Now().Add(reportTimeout))
	return writeFrames(s.conn, frames)
}

// startRetiring keeps up the conversation after the commit. stop makes a last report and ends it.
func (p *Process) startRetiring(s *successor) (stop func()) {
	finished := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() { p.report(s, finished) })
	running.Go(func() { p.listen(s) })
	return sync.OnceFunc(func() {
		close(finished)
		running.Wait()
	})
}

// SuccessorShares reports whether a successor has taken over, and has taken the shared values.
func (p *Process) SuccessorShares() bool {
	p.syncing.Lock()
	defer p.syncing.Unlock()
	return p.successor != nil && p.successor.answers
}

// Sync is called after a shared value has changed. If a successor has taken over, it returns once
// that has applied the change. Before then the change goes with the hand-over.
func (p *Process) Sync() error {
	p.syncing.Lock()
	defer p.syncing.Unlock()
	s := p.successor
	if s == nil || !s.answers {
		return nil
	}
	select {
	case <-s.synced: // the answer to a call that had given up
	default:
	}
	if err := s.write(append(s.sent.changed(p.service.Shared), frame{kind: kindSync})...); err != nil {
		return err
	}
	select {
	case <-s.synced:
		return nil
	case <-time.After(syncTimeout):
		return errors.New("it did not answer")
	}
}

// claims holds the next claim on the limits, if one is due.
func (p *Process) claims(s *successor) []frame {
	if !s.answers {
		return nil
	}
	claim := p.ledger.claim()
	if claim == nil {
		return nil
	}
	return []frame{placesFrame(kindClaim, claim)}
}

// listen takes the successor's answers until either process closes the connection.
func (p *Process) listen(s *successor) {
	defer p.ledger.accept(nil)
	stopTicks := everyTick(func() {
		if p.ledger.tickSuccessor() {
			p.opts.Logger.Warn("the new process is silent; its requests no longer count against max_requests here")
		}
	})
	defer stopTicks()
	for {
		f, err := readFrame(s.conn)
		if err != nil {
			return
		}
		switch f.kind {
		case kindGrant:
			p.ledger.accept(f.places())
		case kindShared:
			s.received.merge(f, p.service.Shared, p.opts.Logger)
		case kindSync:
			select {
			case s.synced <- struct{}{}:
			default:
			}
		}
	}
}

// inflight includes earlier processes' requests, which this one alone hears of.
func (p *Process) inflight() frame {
	counts := map[string]int{}
	if earlier := p.elsewhere.Load(); earlier != nil {
		maps.Copy(counts, *earlier)
	}
	if p.service.Inflight != nil {
		for url, n := range p.service.Inflight() {
			counts[url] += n
		}
	}
	data, _ := json.Marshal(counts)
	return frame{kind: kindInflight, data: data}
}

// report keeps the successor current while this process finishes its requests, and once more after stop.
func (p *Process) report(s *successor, stop <-chan struct{}) {
	defer s.conn.Close()
	committed := time.Now()
	exported, digests := map[string]time.Time{}, map[string]uint64{}
	for last := false; ; {
		frames := []frame{p.inflight()}
		for _, part := range p.service.Parts {
			live := part.Resend > 0 && (part.ResendFor == 0 || time.Since(committed) < part.ResendFor)
			if live && (last || time.Since(exported[part.Name]) >= part.Resend) {
				frames, exported[part.Name] = part.appendTo(frames), time.Now()
			}
		}
		// A claim goes even when it is unchanged, as a sign of life.
		due := p.claims(s)
		for _, f := range frames {
			if digest := xxh3.Hash(f.data); digest != digests[f.name] {
				digests[f.name] = digest
				due = append(due, f)
			}
		}
		if err := s.write(due...); err != nil {
			p.opts.Logger.Warn("the new process no longer takes this one's reports", "cause", err)
			return
		}
		if last {
			return
		}
		select {
		case <-stop:
			last = true
		case <-time.After(reportInterval):
		}
	}
}
