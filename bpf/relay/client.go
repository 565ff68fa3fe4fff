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

// A Client is a TCP connection that carries plain bytes.
type Client interface {
	// Control calls use with the descriptor, which stays open meanwhile. It returns false instead
	// if there is none.
	Control(use func(fd int)) bool
}

// borrower is the receiving end of a loan.
type borrower struct {
	client Client
	cookie uint64
	start  uint64 // bytes written to the socket before the loan
}

func (b *borrower) control(use func(fd int) error) (err error) {
	if !b.client.Control(func(fd int) { err = use(fd) }) {
		return ErrClientGone
	}
	return err
}

// prepare makes the socket a target for redirects, and notes how much it has been given so far.
// The socket stays in the map until it closes: leaving earlier would drop what is queued for it.
func (b *borrower) prepare(clients *ebpf.Map, client Client) error {
	b.client = client
	return b.control(func(fd int) error {
		id, err := cookie(fd)
		if err != nil {
			return err
		}
		if id != b.cookie {
			err := clients.Update(id, uint64(fd), ebpf.UpdateNoExist)
			if err != nil && !errors.Is(err, ebpf.ErrKeyExist) {
				return err
			}
		}
		b.cookie = id
		b.start, err = written(fd)
		return err
	})
}

// await returns once the socket has been given n bytes since prepare. A kernel worker does that,
// and signals nothing, so await polls.
func (b *borrower) await(ctx context.Context, n uint64, stall time.Duration) error {
	var acked, queued, lastAcked uint64
	// waited sums the sleeps since the client last read, so that a pause of this process is not among them.
	var waited time.Duration
	wait := shortestWait
	for round := 0; ; round++ {
		err := b.control(func(fd int) (err error) {
			acked, queued, err = progress(fd)
			return err
		})
		if err != nil || acked+queued >= b.start+n {
			return err
		}
		if round < yields {
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			continue
		}
		if round == yields || acked != lastAcked {
			lastAcked, waited, wait = acked, 0, max(wait/4, shortestWait)
		} else if stall > 0 && waited >= stall {
			return ErrClientStalled
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		time.Sleep(wait)
		waited, wait = waited+wait, min(2*wait, longestWait)
	}
}

// progress returns how many of the bytes written to a socket its peer has acknowledged, and how
// many it has yet to. Their sum falls short if an acknowledgement comes between the two readings,
// and is never too high. TCP_INFO's count of bytes sent can be: it takes in a segment each time
// that this host drops it on its way out.
func progress(fd int) (acked, queued uint64, err error) {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0, 0, fmt.Errorf("read the client socket's state: %w", err)
	}
	if info.State != unix.BPF_TCP_ESTABLISHED && info.State != unix.BPF_TCP_CLOSE_WAIT {
		return 0, 0, ErrClientGone
	}
	n, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	if err != nil {
		return 0, 0, fmt.Errorf("read the client socket's queue: %w", err)
	}
	return info.Bytes_acked, uint64(n), nil
}

// written returns exactly how many bytes were written to a socket that nobody is writing to.
func written(fd int) (uint64, error) {
	acked, queued, err := progress(fd)
	for err == nil {
		before, total := acked, acked+queued
		if acked, queued, err = progress(fd); err == nil && acked == before {
			return total, nil
		}
	}
	return 0, err
}

func cookie(fd int) (uint64, error) {
	return unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
}
