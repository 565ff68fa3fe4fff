// Package rawio reads and writes non-blocking sockets without telling the Go scheduler.
//
// An ordinary system call wakes the runtime's monitor thread, which costs more than relaying an
// event does. These calls never block, so the scheduler has no need to know of them.
package rawio

import (
	"syscall"
	"time"
	"unsafe"
)

// PauseThreshold is how late a timeout must be noticed for this process to count as having been
// paused. The other side is not to blame for that silence.
const PauseThreshold = 250 * time.Millisecond

// MaxParts is the most slices that one Write sends.
const MaxParts = 3

// Read returns 0 and no error at the end of the stream, and syscall.EAGAIN if nothing is waiting.
func Read(fd uintptr, p []byte) (int, error) { return receive(fd, p, syscall.MSG_DONTWAIT) }

// Peek returns syscall.EAGAIN if the socket is open and has nothing to read. It consumes nothing.
func Peek(fd uintptr) error {
	var one [1]byte
	_, err := receive(fd, one[:], syscall.MSG_DONTWAIT|syscall.MSG_PEEK)
	return err
}

func receive(fd uintptr, p []byte, flags uintptr) (int, error) {
	for {
		n, _, errno := syscall.RawSyscall6(syscall.SYS_RECVFROM, fd,
			uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), flags, 0, 0)
		if errno != syscall.EINTR {
			return result(n, errno)
		}
	}
}

// Write sends as much of parts as the socket takes without waiting, and returns the rest, which
// reuses parts. The error is syscall.EAGAIN if the socket is full.
func Write(fd uintptr, parts [][]byte) ([][]byte, error) {
	// A single part goes by a cheaper system call.
	for len(parts) > 0 && len(parts[len(parts)-1]) == 0 {
		parts = parts[:len(parts)-1]
	}
	for parts = skip(parts, 0); len(parts) > 0; {
		n, err := send(fd, parts)
		if err != nil && err != syscall.EINTR { //nolint:errorlint // a bare errno
			return parts, err
		}
		parts = skip(parts, n)
	}
	return nil, nil
}

func send(fd uintptr, parts [][]byte) (int, error) {
	const flags = syscall.MSG_DONTWAIT | syscall.MSG_NOSIGNAL
	if len(parts) == 1 {
		n, _, errno := syscall.RawSyscall6(syscall.SYS_SENDTO, fd,
			uintptr(unsafe.Pointer(unsafe.SliceData(parts[0]))), uintptr(len(parts[0])), flags, 0, 0)
		return result(n, errno)
	}
	var vector [MaxParts]syscall.Iovec
	message := syscall.Msghdr{Iov: &vector[0]}
	for _, part := range parts[:min(len(parts), MaxParts)] {
		vector[message.Iovlen].Base = unsafe.SliceData(part)
		vector[message.Iovlen].SetLen(len(part))
		message.Iovlen++
	}
	n, _, errno := syscall.RawSyscall(syscall.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(&message)), flags)
	return result(n, errno)
}

func result(n uintptr, errno syscall.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// skip drops n bytes from the front of parts, and any empty slices after them.
func skip(parts [][]byte, n int) [][]byte {
	for len(parts) > 0 && n >= len(parts[0]) {
		n -= len(parts[0])
		parts = parts[1:]
	}
	if n > 0 {
		parts[0] = parts[0][n:]
	}
	return parts
}
