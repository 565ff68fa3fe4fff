package relay

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"warmpath/bpf"
)

// ErrBroken means that the program met a segment which it could not place in the stream. What was
// just read must not be used, and the connection must be closed.
var ErrBroken = errors.New("the kernel relay lost its place in the engine's stream")

const lent = 1 << 63 // LENT in relay.bpf.c

// slot mirrors `struct slot` in relay.bpf.c. It is the state of one engine socket.
type slot struct {
	loan        atomic.Uint64 // set by Lend, raised by the program, swapped out by Reclaim
	loanFrom    atomic.Uint64 // by Lend: the value of passed for which the loan holds
	client      atomic.Uint64 // by Lend: the client socket's cookie
	passed      atomic.Uint64 // by the program: bytes left to the reader
	relayedAtNS atomic.Int64  // by the program: CLOCK_MONOTONIC at the last redirect
	sequence    atomic.Uint64 // by the program: its place in the TCP stream
	broken      atomic.Uint64 // by the program
	_           uint64
}

// An Engine is an attached connection to an engine. Close may be called from any goroutine; the
// other methods belong to the one that reads.
type Engine struct {
	conn   *net.TCPConn
	relay  *Relay
	cookie uint64
	number uint32

	mu      sync.Mutex // keeps Close from giving the slot to another socket while it is in use
	slot    *slot      // nil once closed
	charged int        // bytes of an ended loan that Reclaim has yet to see

	read     uint64   // bytes reported to Received
	borrower borrower // of the latest loan
	lent     bool
	owed     uint64 // bytes redirected but not yet seen in the client's socket
}

// Attach puts conn under the relay. Nothing may have been read from it yet. From now on every read
// must be reported to Received, and the connection must be closed through the Engine. After an
// error it is an ordinary connection still.
func (r *Relay) Attach(conn *net.TCPConn) (*Engine, error) {
	number, err := r.takeSlot()
	if err != nil {
		return nil, err
	}
	e := &Engine{conn: conn, relay: r, number: number, slot: &r.slots[number]}
	*e.slot = slot{}
	err = bpf.Control(conn, func(fd int) (err error) {
		if e.cookie, err = cookie(fd); err != nil {
			return err
		}
		if err := r.objects.SlotNumbers.Put(e.cookie, number); err != nil {
			return err
		}
		return r.objects.Engines.Update(e.cookie, uint64(fd), ebpf.UpdateNoExist)
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("attach engine socket: %w", err), e.release())
	}
	return e, nil
}

// Received records that n bytes were read from the connection. They may be used only if it
// returns nil.
func (e *Engine) Received(n int) error {
	e.read += uint64(n)
	return e.withSlot(func(s *slot) error {
		if s.broken.Load() != 0 {
			return ErrBroken
		}
		return nil
	})
}

// Lend lets the kernel send the following events to the client. The caller must have written to
// the client all that it has read, and that must end with a whole chunk. Until Reclaim succeeds, the
// caller must not write to the client, and closing the client drops events.
//
// Nothing is lent if more bytes already wait for the reader, or if there is an error.
func (e *Engine) Lend(client Client) error {
	if e.Lent() {
		return nil
	}
	return e.withSlot(func(s *slot) error {
		if s.passed.Load() != e.read {
			return nil
		}
		if err := e.borrower.prepare(e.relay.objects.Clients, client); err != nil {
			return fmt.Errorf("prepare client socket: %w", err)
		}
		s.client.Store(e.borrower.cookie)
		s.loanFrom.Store(e.read)
		s.loan.Store(lent)
		e.lent = true
		return nil
	})
}

// Lent reports whether the caller has to Reclaim before it writes to the client.
func (e *Engine) Lent() bool { return e.lent || e.owed > 0 }

// Idle returns how long ago the kernel last relayed an event, if it has under the current loan.
func (e *Engine) Idle() (idle time.Duration, relayed bool) {
	_ = e.withSlot(func(s *slot) error {
		var now unix.Timespec
		if uint32(s.loan.Load()) > 0 && unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) == nil {
			idle, relayed = time.Duration(max(0, now.Nano()-s.relayedAtNS.Load())), true
		}
		return nil
	})
	return idle, relayed
}

// Reclaim ends the loan, if any, and waits until all that the kernel relayed is in the client's
// socket, so that the caller's next write or close comes after it. It returns the number of those
// bytes. It fails with ErrClientGone, with ErrClientStalled if the client takes nothing for the
// stall period (0 means no limit), or when ctx ends; the client must then get no further byte.
//
// It works after Close too.
func (e *Engine) Reclaim(ctx context.Context, stall time.Duration) (relayed int, err error) {
	e.mu.Lock()
	e.endLoan()
	relayed, e.charged = e.charged, 0
	e.mu.Unlock()
	e.lent = false
	e.owed += uint64(relayed)
	if e.owed == 0 {
		return 0, nil
	}
	if err := e.borrower.await(ctx, e.owed, stall); err != nil {
		return relayed, err
	}
	e.owed = 0
	return relayed, nil
}

// endLoan stops the program from redirecting. The caller holds e.mu.
func (e *Engine) endLoan() {
	if e.slot != nil {
		e.charged += int(uint32(e.slot.loan.Swap(0)))
	}
}

// Close closes the connection and frees its place in the relay.
func (e *Engine) Close() error {
	// In this order, because the program must keep trimming for as long as anyone can read.
	return errors.Join(e.conn.Close(), e.release())
}

func (e *Engine) release() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.slot == nil {
		return nil
	}
	e.endLoan()
	e.slot = nil
	_ = e.relay.objects.SlotNumbers.Delete(e.cookie) // absent if Attach failed early
	return e.relay.giveBackSlot(e.number)
}

func (e *Engine) withSlot(use func(*slot) error) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.slot == nil {
		return net.ErrClosed
	}
	return use(e.slot)
}
