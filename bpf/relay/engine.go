package relay

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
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

// An Engine is the relay's state for one connection to an engine. Its methods belong to the
// goroutine that reads the connection.
type Engine struct {
	relay  *Relay
	cookie uint64
	number uint32
	slot   *slot // nil once closed
	bell   *bell

	read     uint64   // bytes reported to Received
	borrower borrower // of the latest loan
	lent     bool
	segments int    // relayed under the last loan that was reclaimed
	owed     uint64 // bytes redirected but not yet seen in the client's socket
}

// Attach puts a TCP socket under the relay. Nothing may have been read from it yet, and from now
// on every read must be reported to Received. After an error it is an ordinary socket still.
func (r *Relay) Attach(socket syscall.Conn) (*Engine, error) {
	number, err := r.takeSlot()
	if err != nil {
		return nil, err
	}
	e := &Engine{relay: r, number: number, slot: &r.slots[number]}
	*e.slot = slot{}
	err = bpf.Control(socket, func(fd int) (err error) {
		if e.cookie, err = cookie(fd); err != nil {
			return err
		}
		if e.bell, err = r.waker.watch(fd, e.cookie); err != nil {
			return err
		}
		if err := r.objects.SlotNumbers.Put(e.cookie, number); err != nil {
			return err
		}
		return r.objects.Engines.Update(e.cookie, uint64(fd), ebpf.UpdateNoExist)
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("attach engine socket: %w", err), e.Close())
	}
	return e, nil
}

// Received records that n bytes were read from the socket. They may be used only if it returns nil.
func (e *Engine) Received(n int) error {
	e.read += uint64(n)
	if e.slot.broken.Load() != 0 {
		e.relay.broken.Add(1)
		return ErrBroken
	}
	return nil
}

// Unread reports whether bytes wait for the reader.
func (e *Engine) Unread() bool { return e.slot.passed.Load() != e.read }

// readable reports whether the reader has something to find: bytes, the end, or an error.
func (e *Engine) readable() bool { return e.Unread() || e.bell.hungUp.Load() }

// Lend lets the kernel send the following events to the client. The caller must have written to
// the client all that it has read, and that must end with a whole chunk. Until Reclaim succeeds, the
// caller must not write to the client, and closing the client drops events.
//
// Nothing is lent if the reader has more to read already, or if there is an error.
func (e *Engine) Lend(client Client) error {
	if e.Lent() || e.readable() {
		return nil
	}
	if err := e.borrower.prepare(e.relay.objects.Clients, client); err != nil {
		return fmt.Errorf("prepare client socket: %w", err)
	}
	e.slot.client.Store(e.borrower.cookie)
	e.slot.loanFrom.Store(e.read)
	e.slot.loan.Store(lent)
	e.lent = true
	return nil
}

// Lent reports whether the caller has to Reclaim before it writes to the client.
func (e *Engine) Lent() bool { return e.lent || e.owed > 0 }

// Wait returns true as soon as a lent stream has something for the reader. It returns false after
// the timeout, or when ctx ends.
//
// Waiting in a read works too, but wastes most of the gain: the kernel wakes a socket's pollers for
// relayed segments as well. For the same reason the socket should be in no poller meanwhile.
func (e *Engine) Wait(ctx context.Context, timeout time.Duration) bool {
	timer := time.NewTimer(timeout)
	defer timer.Stop()
	for !e.readable() {
		select {
		case <-e.bell.rung:
		case <-timer.C:
			return e.readable()
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// Progress returns how many bytes the kernel has relayed under the current loan, and if any, how
// long ago it relayed the last.
func (e *Engine) Progress() (relayed int, idle time.Duration) {
	relayed = int(uint32(e.slot.loan.Load()))
	last := e.slot.relayedAtNS.Load()
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // this clock always exists
	return relayed, time.Duration(max(0, now.Nano()-last))
}

// Reclaim ends the loan, if any, and waits until all that the kernel relayed is in the client's
// socket, so that the caller's next write or close comes after it. It returns the number of those
// bytes. It fails with ErrClientGone, with ErrClientStalled if the client takes nothing for the
// stall period (0 means no limit), or when ctx ends; the client must then get no further byte.
func (e *Engine) Reclaim(ctx context.Context, stall time.Duration) (relayed int, err error) {
	if e.lent {
		loan := e.slot.loan.Swap(0)
		relayed, e.segments, e.lent = int(uint32(loan)), int(loan&^lent>>32), false
		e.owed += uint64(relayed)
	}
	if e.owed > 0 {
		if err = e.borrower.await(ctx, e.owed, stall); err == nil {
			e.owed = 0
		}
	}
	return relayed, err
}

// Segments is how many TCP segments held the bytes that Reclaim returned.
func (e *Engine) Segments() int { return e.segments }

// Close frees the socket's place in the relay. Close the socket first: that ends the program's use
// of the place.
func (e *Engine) Close() error {
	if e.slot == nil {
		return nil
	}
	e.slot = nil
	e.relay.waker.forget(e.cookie)
	_ = e.relay.objects.SlotNumbers.Delete(e.cookie) // absent if Attach failed early
	return e.relay.giveBackSlot(e.number)
}
