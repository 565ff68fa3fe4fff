// Package rig is a backend and a load generator that cost about as little as the system calls they make, so
// that a proxy between them is what a measurement shows. Each is one thread with its own epoll loop.
package rig

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"warmpath/l7/http1"
	"warmpath/l7/rawio"
)

// idleWait is the longest that a loop takes to notice a flag.
const idleWait = 20 * time.Millisecond

var origin = time.Now()

// clock is the monotonic time that both ends of the rig share.
func clock() time.Duration { return time.Since(origin) }

// OnCPUs runs work on a thread confined to cpus, or on any thread if there are none. A process that work starts
// inherits the confinement.
func OnCPUs(cpus []int, work func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if len(cpus) == 0 {
		return work()
	}
	var before, set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	if err := errors.Join(unix.SchedGetaffinity(0, &before), unix.SchedSetaffinity(0, &set)); err != nil {
		return fmt.Errorf("move to CPUs %v: %w", cpus, err)
	}
	return errors.Join(work(), unix.SchedSetaffinity(0, &before))
}

// socket is a non-blocking descriptor in a loop.
type socket struct {
	fd       int
	readable func() error
	parts    [3][]byte
	unsent   [][]byte // aliases the bytes given to send
	blocked  bool
}

// loop owns its sockets: only its thread touches them between start and stop.
type loop struct {
	epoll   int
	sockets []*socket // by descriptor
	buffer  []byte    // for every read

	stopping atomic.Bool
	done     chan struct{}
	err      error // why the loop ended; read it after done
}

func newLoop() (*loop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an epoll instance: %w", err)
	}
	return &loop{epoll: epoll, buffer: make([]byte, 16<<10), done: make(chan struct{})}, nil
}

func (l *loop) watch(operation int, s *socket, events uint32) error {
	return unix.EpollCtl(l.epoll, operation, s.fd, &unix.EpollEvent{Events: events, Fd: int32(s.fd)})
}

func (l *loop) add(s *socket) error {
	for len(l.sockets) <= s.fd {
		l.sockets = append(l.sockets, nil)
	}
	l.sockets[s.fd] = s
	return errors.Join(unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1), l.watch(unix.EPOLL_CTL_ADD, s, unix.EPOLLIN))
}

func (l *loop) remove(s *socket) {
	l.sockets[s.fd] = nil
	unix.Close(s.fd)
	s.fd = -1
}

// send writes the parts, which must stay unchanged while s is blocked.
func (l *loop) send(s *socket, parts ...[]byte) error {
	s.unsent = append(s.parts[:0], parts...)
	return l.flush(s)
}

func (l *loop) flush(s *socket) error {
	rest, err := rawio.Write(uintptr(s.fd), s.unsent)
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		return fmt.Errorf("write: %w", err)
	}
	s.unsent = rest
	if blocked := len(rest) > 0; blocked != s.blocked {
		if s.blocked = blocked; blocked {
			return l.watch(unix.EPOLL_CTL_MOD, s, unix.EPOLLIN|unix.EPOLLOUT)
		}
		return l.watch(unix.EPOLL_CTL_MOD, s, unix.EPOLLIN)
	}
	return nil
}

var errClosed = errors.New("the peer closed the connection")

// receive returns what is waiting, in the loop's buffer.
func (l *loop) receive(s *socket) ([]byte, error) {
	switch n, err := rawio.Read(uintptr(s.fd), l.buffer); {
	case errors.Is(err, unix.EAGAIN):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("read: %w", err)
	case n == 0:
		return nil, errClosed
	default:
		return l.buffer[:n], nil
	}
}

// spareProcs guards GOMAXPROCS. A loop waits without telling the scheduler, so it keeps a processor to itself.
var spareProcs sync.Mutex

func addProcs(n int) {
	spareProcs.Lock()
	defer spareProcs.Unlock()
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + n)
}

// start runs the loop until stop or an error. tick does what is due and returns when to call it again, at the
// latest. failed gets a socket's error, and returns it if it should end the loop.
func (l *loop) start(cpus []int, tick func(now time.Duration) (time.Duration, error), failed func(*socket, error) error) {
	addProcs(1)
	go func() {
		defer close(l.done)
		defer addProcs(-1)
		defer l.close()
		l.err = OnCPUs(cpus, func() error {
			// The default slack would merge timers that are 50 µs apart. Zero restores it.
			err := unix.Prctl(unix.PR_SET_TIMERSLACK, 1, 0, 0, 0)
			return errors.Join(err, l.run(tick, failed), unix.Prctl(unix.PR_SET_TIMERSLACK, 0, 0, 0, 0))
		})
	}()
}

func (l *loop) run(tick func(time.Duration) (time.Duration, error), failed func(*socket, error) error) error {
	events := make([]unix.EpollEvent, 256)
	for !l.stopping.Load() {
		next, err := tick(clock())
		if err != nil {
			return err
		}
		timeout := unix.NsecToTimespec(int64(min(max(next-clock(), 0), idleWait)))
		n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT2, uintptr(l.epoll), uintptr(unsafe.Pointer(&events[0])),
			uintptr(len(events)), uintptr(unsafe.Pointer(&timeout)), 0, 0)
		if errno == unix.EINTR {
			continue
		} else if errno != 0 {
			return fmt.Errorf("epoll_pwait2, which needs Linux 5.11: %w", errno)
		}
		for _, event := range events[:n] {
			s := l.sockets[event.Fd]
			if s == nil {
				continue
			}
			if err := l.dispatch(s, event.Events); err != nil {
				if err = failed(s, err); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (l *loop) dispatch(s *socket, events uint32) error {
	if events&unix.EPOLLOUT != 0 && s.blocked {
		if err := l.flush(s); err != nil {
			return err
		}
	}
	if events&^unix.EPOLLOUT != 0 {
		return s.readable()
	}
	return nil
}

func (l *loop) close() {
	for _, s := range l.sockets {
		if s != nil {
			l.remove(s)
		}
	}
	unix.Close(l.epoll)
}

func (l *loop) stop() error {
	l.stopping.Store(true)
	<-l.done
	return l.err
}

// headBuffer holds the start of a head that arrived in pieces.
type headBuffer []byte

// feed returns the head once it is whole, and the bytes after it.
func (h *headBuffer) feed(data []byte) (head, rest []byte, err error) {
	if len(*h) > 0 {
		data = append(*h, data...)
	}
	end, fault := http1.HeadEnd(data, 0)
	if fault != nil {
		return nil, nil, fault
	}
	if end == 0 {
		*h = append([]byte(nil), data...)
		return nil, nil, nil
	}
	*h = nil
	return data[:end], data[end:], nil
}
