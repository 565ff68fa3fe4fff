package relay

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

// doorbellBytes returns the size of a ring with room for every socket to ring twice.
func doorbellBytes(sockets int) uint32 {
	const recordBytes = 16
	return 1 << bits.Len(uint(max(2*recordBytes*sockets, os.Getpagesize())-1))
}

// A bell wakes the reader of one socket.
type bell struct {
	rung   chan struct{}
	hungUp atomic.Bool // written by the waker
}

// A waker rings the bells of lent streams: when the program says that it has passed a segment up,
// and when a connection ends, which the program does not always see.
type waker struct {
	epoll    *os.File // holds the doorbell and the sockets, and itself waits on Go's poller
	fd       int
	doorbell *ringbuf.Reader
	running  sync.WaitGroup
	stop     func() error

	mu    sync.Mutex
	bells map[uint64]*bell // by socket cookie
}

func startWaker(doorbell *ebpf.Map) (*waker, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create the relay's poller: %w", err)
	}
	w := &waker{fd: fd, bells: map[uint64]*bell{}}
	err = errors.Join(unix.SetNonblock(fd, true), w.add(doorbell.FD(), unix.EPOLLIN, 0))
	w.epoll = os.NewFile(uintptr(fd), "relay poller")
	var raw syscall.RawConn
	if err == nil {
		raw, err = w.epoll.SyscallConn()
	}
	if err == nil {
		w.doorbell, err = ringbuf.NewReader(doorbell)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("watch the relay's doorbell: %w", err), w.epoll.Close())
	}
	w.running.Go(func() { _ = raw.Read(w.drain) }) // ends when the file closes
	w.stop = sync.OnceValue(func() error {
		err := errors.Join(w.doorbell.Close(), w.epoll.Close())
		w.running.Wait()
		return err
	})
	return w, nil
}

// add registers a descriptor under a cookie. No socket has the cookie 0.
func (w *waker) add(fd int, events uint32, cookie uint64) error {
	return unix.EpollCtl(w.fd, unix.EPOLL_CTL_ADD, fd,
		&unix.EpollEvent{Events: events, Fd: int32(cookie), Pad: int32(cookie >> 32)})
}

// drain handles all that is ready, and then asks to be called again.
func (w *waker) drain(fd uintptr) (done bool) {
	var events [64]unix.EpollEvent
	var record ringbuf.Record
	for {
		n, err := unix.EpollWait(int(fd), events[:], 0)
		if n <= 0 && !errors.Is(err, unix.EINTR) {
			return false
		}
		for _, event := range events[:max(n, 0)] {
			if cookie := uint64(uint32(event.Pad))<<32 | uint64(uint32(event.Fd)); cookie != 0 {
				w.ring(cookie, true)
				continue
			}
			// The doorbell stays ready for as long as it holds records.
			if w.doorbell.ReadInto(&record) != nil {
				return true
			}
			w.ring(binary.NativeEndian.Uint64(record.RawSample), false)
		}
	}
}

func (w *waker) ring(cookie uint64, hungUp bool) {
	w.mu.Lock()
	b := w.bells[cookie]
	w.mu.Unlock()
	if b == nil {
		return
	}
	if hungUp {
		b.hungUp.Store(true)
	}
	select {
	case b.rung <- struct{}{}:
	default:
	}
}

// watch gives a socket a bell. Its registration asks for no data events, and lasts until the
// socket's last descriptor closes.
func (w *waker) watch(fd int, cookie uint64) (*bell, error) {
	b := &bell{rung: make(chan struct{}, 1)}
	w.mu.Lock()
	w.bells[cookie] = b
	w.mu.Unlock()
	return b, w.add(fd, unix.EPOLLRDHUP|unix.EPOLLONESHOT, cookie)
}

func (w *waker) forget(cookie uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.bells, cookie)
}
