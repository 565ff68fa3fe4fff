package loop

import (
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// processors orders changes to GOMAXPROCS, which belongs to the whole process.
var processors sync.Mutex

// addProcessors makes up for the one that a busy loop keeps while it waits.
func addProcessors(n int) {
	processors.Lock()
	defer processors.Unlock()
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + n)
}

// The timeouts of a wait.
const noWait, forever = 0, ^uintptr(0)

// waitRaw keeps the processor.
func waitRaw(epoll int, events []unix.EpollEvent, timeout uintptr) []unix.EpollEvent {
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll),
		uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), timeout, 0, 0)
	return found(events, n, errno)
}

// waitIdle lets the runtime have the processor, so that all of an idle process can sleep.
func waitIdle(epoll int, events []unix.EpollEvent) []unix.EpollEvent {
	n, _, errno := syscall.Syscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll),
		uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), forever, 0, 0)
	return found(events, n, errno)
}

func found(events []unix.EpollEvent, n uintptr, errno syscall.Errno) []unix.EpollEvent {
	switch errno {
	case 0:
		return events[:n]
	case syscall.EINTR:
		return nil
	}
	panic(fmt.Sprintf("a loop's epoll descriptor is unusable: %v", errno))
}

// control, ring and setAlarm never block, so they are raw calls too. Package rawio says why.
func control(epoll, operation, fd int, events uint32, slot int32) error {
	event := unix.EpollEvent{Events: events, Fd: slot}
	_, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_CTL, uintptr(epoll), uintptr(operation), uintptr(fd), uintptr(unsafe.Pointer(&event)), 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func ring(bell int) {
	one := uint64(1)
	_, _, _ = syscall.RawSyscall(unix.SYS_WRITE, uintptr(bell), uintptr(unsafe.Pointer(&one)), unsafe.Sizeof(one))
}

func setAlarm(alarm int, delay time.Duration) {
	setting := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(delay))}
	_, _, errno := syscall.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(alarm), 0, uintptr(unsafe.Pointer(&setting)), 0, 0, 0)
	if errno != 0 {
		panic(fmt.Sprintf("a loop's timerfd is unusable: %v", errno))
	}
}
