package steer

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"warmpath/bpf"
)

// claim opens a group's first listener. It allows sharing only once it listens, so it is refused
// if anyone else has the address, even a listener that would share.
func claim(addr string) (net.Listener, error) {
	listener, err := listen(addr, nil)
	if err != nil {
		return nil, err
	}
	if err := control(listener, sharePort); err != nil {
		return nil, errors.Join(fmt.Errorf("share %s among workers: %w", addr, err), listener.Close())
	}
	return listener, nil
}

// join opens one more listener in member's group.
func join(member net.Listener) (net.Listener, error) {
	return listen(member.Addr().String(), func(_, _ string, raw syscall.RawConn) error {
		var result error
		err := raw.Control(func(fd uintptr) { result = sharePort(int(fd)) })
		return errors.Join(err, result)
	})
}

func listen(addr string, prepare func(network, addr string, raw syscall.RawConn) error) (net.Listener, error) {
	config := net.ListenConfig{Control: prepare}
	config.SetMultipathTCP(false) // a socket map refuses Go's default, an MPTCP listener
	return config.Listen(context.Background(), "tcp", addr)
}

// inherit makes a listener from a copy of the file's descriptor.
func inherit(file *os.File) (net.Listener, error) {
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, err
	}
	err = control(listener, func(fd int) error {
		listening, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
		if _, tcp := listener.(*net.TCPListener); err == nil && (!tcp || listening == 0) {
			return fmt.Errorf("%s is not a listening TCP socket", file.Name())
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// duplicate copies the listener's descriptor. Unlike the result of TCPListener.File, the file does
// not switch the shared socket to blocking mode when it is passed to a child process.
func duplicate(listener net.Listener) (file *os.File, err error) {
	err = control(listener, func(fd int) error {
		dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err == nil {
			file = os.NewFile(uintptr(dup), "listener "+listener.Addr().String())
		}
		return err
	})
	return file, err
}

func sharePort(fd int) error {
	return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
}

func control(listener net.Listener, use func(fd int) error) error {
	return bpf.Control(listener.(syscall.Conn), use)
}
