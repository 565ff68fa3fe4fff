package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// The ways in which relayed events fail to reach a client.
var (
	ErrClientGone    = errors.New("the client left before its events were sent")
	ErrClientStalled = errors.New("the client stopped reading")
)

const (
	yields       = 4 // a kernel worker usually needs just a turn on a CPU
	shortestWait = 50 * time.Microsecond
	longestWait  = 50 * time.Millisecond
)

// client is the receiving end of a loan.
type client struct {
	fd     int
	cookie uint64
	start  uint64 // bytes written to the socket before the loan
}

// prepare makes the socket a target for redirects, and notes how much it has been given so far.
// The socket stays in the map until it closes: leaving earlier would drop what is queued for it.
func (c *client) prepare(clients *ebpf.Map, fd int) error {
	id, err := cookie(fd)
	if err != nil {
		return err
	}
	if id != c.cookie {
		err := clients.Update(id, uint64(fd), ebpf.UpdateNoExist)
		if err != nil && !errors.Is(err, ebpf.ErrKeyExist) {
			return err
		}
	}
	c.fd, c.cookie = fd, id

	// This count must be exact, which it is unless an acknowledgement came between its two parts.
	acked, err := acknowledged(fd)
	for err == nil {
		before := acked
		var queued uint64
		if queued, err = unacknowledged(fd); err != nil {
			break
		}
		if acked, err = acknowledged(fd); err == nil && acked == before {
			c.start = acked + queued
			break
		}
	}
	return err
}

// await returns once the socket has been given n bytes since prepare. A kernel worker does that,
// and signals nothing, so await polls.
//
// The count is what the peer acknowledged plus what it has yet to. Read in that order it can only
// fall short. TCP_INFO's bytes sent would not do: a segment dropped inside this host counts twice.
func (c *client) await(ctx context.Context, n uint64, stall time.Duration) error {
	var lastAcked uint64
	var lastProgress time.Time
	wait := shortestWait
	for round := 0; ; round++ {
		acked, err := acknowledged(c.fd)
		if err != nil {
			return err
		}
		queued, err := unacknowledged(c.fd)
		if err != nil {
			return err
		}
		if acked+queued >= c.start+n {
			return nil
		}
		if round < yields {
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			continue
		}
		if lastProgress.IsZero() || acked != lastAcked {
			lastAcked, lastProgress, wait = acked, time.Now(), max(wait/4, shortestWait)
		} else if stall > 0 && time.Since(lastProgress) >= stall {
			return ErrClientStalled
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		time.Sleep(wait)
		wait = min(2*wait, longestWait)
	}
}

func acknowledged(fd int) (uint64, error) {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0, fmt.Errorf("read the client socket's state: %w", err)
	}
	if info.State != unix.BPF_TCP_ESTABLISHED && info.State != unix.BPF_TCP_CLOSE_WAIT {
		return 0, ErrClientGone
	}
	return info.Bytes_acked, nil
}

func unacknowledged(fd int) (uint64, error) {
	n, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	if err != nil {
		return 0, fmt.Errorf("read the client socket's queue: %w", err)
	}
	return uint64(n), nil
}

func cookie(fd int) (uint64, error) {
	return unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
}
