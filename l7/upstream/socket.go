package upstream

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/l7/rawio"
)

// socket is the descriptor under a Conn, and under its TLS. It can leave the runtime's poller, which
// would otherwise be woken for every event that a loop or the kernel relays.
//
// The runtime lets go only of a descriptor that closes, so the socket moves to a copy.
type socket struct {
	// polled and raw are nil while the socket is out of the poller, and fd is then its descriptor.
	polled        polledConn
	raw           syscall.RawConn
	fd            int
	local, remote net.Addr
	// moving is held to change the above, and by interrupt to use them.
	moving sync.Mutex

	readDeadline time.Time
	// interrupted is written by interrupt.
	interrupted atomic.Bool
	// lostWrite is set if TLS had something to say that an unpolled socket did not take.
	lostWrite bool
}

// polledConn is a net.Conn at first, and an *os.File after its return to the poller. net.FileConn
// would need one more descriptor, and could fail.
type polledConn interface {
	io.ReadWriteCloser
	syscall.Conn
	SetReadDeadline(t time.Time) error
	SetWriteDeadline(t time.Time) error
}

// unpoll takes the socket out of the poller, unless descriptors have run out. No write may be under way.
func (s *socket) unpoll() (err error) {
	if s.polled == nil {
		return nil
	}
	var copied int
	closed := s.raw.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(closed, err); err != nil {
		return err
	}
	s.moving.Lock()
	defer s.moving.Unlock()
	s.polled.Close()
	s.polled, s.raw, s.fd = nil, nil, copied
	return nil
}

// repoll undoes unpoll, if there is one to undo.
func (s *socket) repoll() {
	if s.polled != nil {
		return
	}
	file := os.NewFile(uintptr(s.fd), "engine")
	s.moving.Lock()
	s.polled = file
	s.raw, _ = file.SyscallConn() // fails only for a nil file
	s.moving.Unlock()
	_ = s.SetReadDeadline(s.readDeadline)
}

// interrupt wakes whoever waits to read.
func (s *socket) interrupt() {
	s.interrupted.Store(true)
	s.moving.Lock()
	defer s.moving.Unlock()
	if s.polled != nil {
		_ = s.polled.SetReadDeadline(longAgo)
	} else {
		// This makes the socket readable, and sends the engine nothing.
		_ = unix.Shutdown(s.fd, unix.SHUT_RD)
	}
}

func (s *socket) control(use func(fd uintptr)) error {
	if s.polled != nil {
		return s.raw.Control(use)
	}
	use(uintptr(s.fd))
	return nil
}

// Read waits only in the poller. Outside it, finding nothing counts as a deadline's passing. That
// error is bare, because crypto/tls can go on only after a net.Error.
func (s *socket) Read(p []byte) (n int, err error) {
	if s.polled != nil {
		if n, err = s.polled.Read(p); errors.Is(err, os.ErrDeadlineExceeded) {
			err = os.ErrDeadlineExceeded
		}
		return n, err
	}
	switch n, err = rawio.Read(uintptr(s.fd), p); {
	case err == syscall.EAGAIN: //nolint:errorlint // a bare errno
		return 0, os.ErrDeadlineExceeded
	case err == nil && n == 0:
		return 0, io.EOF
	}
	return n, err
}

// Write waits only in the poller. Outside it, all that is written is TLS's answer to a key update, or an alert.
func (s *socket) Write(p []byte) (int, error) {
	if s.polled != nil {
		return s.polled.Write(p)
	}
	if _, err := rawio.Write(uintptr(s.fd), [][]byte{p}); err != nil {
		s.lostWrite = true
		return 0, err
	}
	return len(p), nil
}

func (s *socket) Close() error {
	if s.polled != nil {
		return s.polled.Close()
	}
	s.moving.Lock()
	defer s.moving.Unlock()
	fd := s.fd
	s.fd = -1
	return unix.Close(fd)
}

// SetReadDeadline can't undo an interruption. Outside the poller it takes effect on the socket's return.
func (s *socket) SetReadDeadline(t time.Time) error {
	s.readDeadline = t
	if s.polled == nil {
		return nil
	}
	err := s.polled.SetReadDeadline(t)
	if s.interrupted.Load() {
		err = s.polled.SetReadDeadline(longAgo)
	}
	return err
}

func (s *socket) SetWriteDeadline(t time.Time) error {
	if s.polled == nil {
		return nil
	}
	return s.polled.SetWriteDeadline(t)
}

func (s *socket) SetDeadline(t time.Time) error {
	return errors.Join(s.SetReadDeadline(t), s.SetWriteDeadline(t))
}

func (s *socket) LocalAddr() net.Addr  { return s.local }
func (s *socket) RemoteAddr() net.Addr { return s.remote }
