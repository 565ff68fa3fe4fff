package kvevents

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/zeebo/xxh3"

	"warmpath/scheduler/prefix"
)

// replayTimeout bounds one whole replay.
const replayTimeout = time.Minute

// mirror applies each of a publisher's batches to the index once and in order, or else forgets what it had.
//
// A publisher numbers its batches from 0 and has no name for its process. A restart shows as a number that has
// been used before, on other content.
type mirror struct {
	*Options
	replayAddress address

	next       uint64 // the sequence number expected
	lastDigest uint64 // of batch next-1
	lastTime   float64
	nextLive   uint64 // one past the last number seen live on this connection
	// following is set once the index is known to be right as of batch next-1 of the connected publisher.
	following bool
	coverage  prefix.Coverage // as it was when following last stopped

	// Hybrid models cache each block once for each group of layers. One group stands for all.
	group         int64
	groupWindowed bool
	tails         tails

	warned time.Time
}

func (m *mirror) count(series string) {
	m.Metrics.GetOrCreateCounter("warmpath_kv_events_" + series).Inc()
}

func (m *mirror) warn(message string, cause error) {
	if time.Since(m.warned) > time.Minute {
		m.Logger.Warn(message, "cause", cause)
		m.warned = time.Now()
	}
}

// forget empties the index, and follows from the given batch on.
func (m *mirror) forget(from uint64) {
	m.Index.Clear()
	m.Index.Follow(from == 0)
	m.next, m.following, m.tails.skipped = from, true, nil
}

func (m *mirror) restarted() {
	m.count(`resets_total{reason="restart"}`)
	m.Logger.Info("the engine's events began again; its cache is forgotten")
	m.OnCacheLost()
	m.next, m.group, m.tails, m.following = 0, noGroup, tails{}, false
}

var errOtherProcess = errors.New("the publisher is another process")

// connected finds out, if there is a replay endpoint, whether this is the publisher from before.
func (m *mirror) connected(ctx context.Context) {
	m.nextLive = 0
	known := m.following && m.next > 0 && m.Replay != ""
	if m.following = false; !known {
		m.rebuild(ctx)
		return
	}
	last := m.next - 1
	err := m.replay(ctx, last, func(msg message) error {
		switch {
		case m.following || msg.sequence > last:
			m.advance(msg, true)
		case xxh3.Hash(msg.payload) == m.lastDigest:
			m.following = true
			m.Index.Follow(m.coverage == prefix.CoverageComplete)
		default:
			return errOtherProcess
		}
		return nil
	})
	if errors.Is(err, errOtherProcess) || err == nil && !m.following {
		m.restarted()
	}
	if !m.following {
		m.rebuild(ctx)
	}
}

// rebuild starts afresh with whatever the publisher can replay, or else with its next live batch.
func (m *mirror) rebuild(ctx context.Context) {
	m.Index.Unfollow()
	m.Index.Clear()
	if m.following = false; m.Replay == "" {
		return
	}
	err := m.replay(ctx, 0, func(msg message) error {
		m.advance(msg, false)
		return nil
	})
	if err == nil && !m.following {
		m.forget(0)
	}
}

// live takes a batch from the subscription.
func (m *mirror) live(ctx context.Context, msg message) {
	if msg.sequence < m.next {
		// A replay runs ahead of the subscription, which then repeats its batches. Those are not newer.
		b, _ := decodeBatch(msg.payload) // what can't be read is not newer either
		if m.following && msg.sequence >= m.nextLive && b.time <= m.lastTime {
			m.nextLive = msg.sequence + 1
			return
		}
		m.restarted()
		m.forget(0)
	}
	m.nextLive = msg.sequence + 1
	if m.following && msg.sequence > m.next {
		m.count("gaps_total")
		if m.Replay != "" {
			_ = m.replay(ctx, m.next, func(msg message) error { // after a failure, advance finds the gap still there
				m.advance(msg, true)
				return nil
			})
		}
	}
	m.advance(msg, true)
}

// advance applies a batch, unless it has been applied. With fresh false, the batch may be from long ago.
func (m *mirror) advance(msg message, fresh bool) {
	switch {
	case !m.following:
		m.forget(msg.sequence)
	case msg.sequence < m.next:
		return
	case msg.sequence > m.next:
		// The missing batches may have removed anything.
		m.count(`resets_total{reason="gap"}`)
		m.forget(msg.sequence)
	}
	m.next, m.lastDigest = msg.sequence+1, xxh3.Hash(msg.payload)
	m.count("batches_total")
	if b, err := decodeBatch(msg.payload); err != nil {
		m.count(`resets_total{reason="malformed"}`)
		m.warn("a batch of KV events can't be read; the index starts again", err)
		m.forget(m.next)
	} else {
		m.lastTime = b.time
		m.apply(b.events, fresh)
	}
	m.coverage = m.Index.Coverage()
}

func (m *mirror) apply(events []event, fresh bool) {
	for i := range events {
		m.tails.hybrid = m.tails.hybrid || events[i].group > 0
		// The first group that keeps whole prefixes is followed, and failing that the first of any kind.
		if e := &events[i]; e.tag == tagStored && e.group != noGroup && !e.foreign && (m.group == noGroup || m.groupWindowed && !e.windowed && e.group != m.group) {
			if m.group != noGroup {
				m.Index.Clear()
			}
			m.group, m.groupWindowed, m.tails.blockSize = e.group, e.windowed, 0
		}
	}
	for i := range events {
		switch e := &events[i]; {
		case e.tag == tagCleared:
			if fresh {
				m.count(`resets_total{reason="cleared"}`)
				m.OnCacheLost()
			}
			m.Index.Clear()
			m.Index.Follow(true)
			m.tails.skipped = nil
		case e.foreign || e.group != noGroup && e.group != m.group:
		case e.tag == tagRemoved:
			if e.Tier == prefix.TierGPU {
				e.Hashes = slices.DeleteFunc(e.Hashes, m.tails.removed)
			}
			m.Index.Remove(e.Hashes, e.Tier)
		case m.tails.isShort(e) || m.tails.isOrphan(e, m.Index):
			m.tails.skip(e.Hashes[0])
		default:
			m.store(e)
		}
	}
}

func (m *mirror) store(e *event) {
	switch err := m.Index.Store(e.Stored); {
	case err == nil:
	case errors.Is(err, prefix.ErrUnknownParent):
		m.count(`dropped_total{reason="unknown_parent"}`)
	case errors.Is(err, prefix.ErrIndexFull):
		m.count(`dropped_total{reason="index_full"}`)
	default:
		m.count(`dropped_total{reason="lengths"}`)
	}
}

// replay asks for the batches from a sequence number on. The publisher sends what it still has, which may begin later.
func (m *mirror) replay(ctx context.Context, from uint64, each func(message) error) error {
	limited, cancel := context.WithTimeout(ctx, replayTimeout)
	defer cancel()
	err := m.fetch(limited, from, each)
	if err == nil || errors.Is(err, errOtherProcess) {
		m.count(`replays_total{outcome="ok"}`)
	} else if ctx.Err() == nil {
		m.count(`replays_total{outcome="failed"}`)
		m.warn("KV events could not be replayed", err)
	}
	return err
}

func (m *mirror) fetch(ctx context.Context, from uint64, each func(message) error) error {
	conn, err := m.replayAddress.dial(ctx)
	if err != nil {
		return err
	}
	sock, err := open(ctx, conn, zmq4.Dealer, nil, binary.BigEndian.AppendUint64(nil, from))
	if err != nil {
		return err
	}
	defer sock.close()
	for {
		if err := conn.SetDeadline(time.Now().Add(exchangeTimeout)); err != nil {
			return err
		}
		msg, err := sock.receive(true)
		if err != nil || msg.sequence == endOfReplay {
			return err
		}
		if msg.hasTopic && !bytes.HasPrefix(msg.topic, []byte(m.Topic)) {
			return errors.New("the publisher's topic is not the configured one")
		}
		if err := each(msg); err != nil {
			return err
		}
	}
}
