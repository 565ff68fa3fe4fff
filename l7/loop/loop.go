// Package loop is an event loop: one goroutine that calls many tasks, each when its descriptor is
// readable or its time has come.
//
// A busy loop waits in a raw system call, and so keeps its thread and its processor. An event then
// costs one wake-up in the kernel, and nothing in the Go scheduler. The runtime can still take the
// processor back, because its preemption signal ends the wait.
package loop

import (
	"container/heap"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxBatch bounds the tasks that run between two looks at the timers and the arrivals.
	maxBatch = 128
	// linger is how long after its last event a loop still counts as busy.
	linger = 50 * time.Millisecond
	// bellSlot stands for the bell in the kernel's events.
	bellSlot = -1
)

// ErrClosed is given to a task that a closed loop can't carry.
var ErrClosed = errors.New("the loop is closed")

// A Task is work that a loop carries. Its methods must not block.
type Task interface {
	// Wake is called once at the start, and then whenever the descriptor is readable or due has come.
	// It is never called again once it has declined to stay.
	Wake(now time.Time) (due time.Time, stay bool)
	// Left is the last call, after which the loop touches neither the Entry nor its descriptor. The
	// error is nil if the task chose to leave.
	Left(err error)
}

// An Entry is a task's place on a loop. The loop owns it from Add until Left.
type Entry struct {
	Task Task
	FD   int
	// EdgeTriggered is for a task that reads until nothing is left, or else asks to be woken at once.
	EdgeTriggered bool

	due time.Time
	// slot is its index in Loop.slots, and place that in Loop.timers.
	slot, place int32
}

// A Loop carries tasks. Run must be running, and Close ends it.
type Loop struct {
	// bell is an eventfd that announces arrivals.
	epoll, bell int

	mu       sync.Mutex
	arrivals []*Entry
	closed   bool

	// tasks and events are written by Run.
	tasks  atomic.Int64
	events atomic.Uint64

	// The rest belongs to Run.
	slots     []*Entry
	freeSlots []int32
	timers    timers
	scratch   []*Entry
	// handedBack is set when a task has left since the loop last yielded.
	handedBack bool
}

// New returns a loop that is not running yet.
func New() (*Loop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an epoll instance: %w", err)
	}
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create an eventfd: %w", err), unix.Close(epoll))
	}
	// Each write to an eventfd is an edge, so the bell is never read.
	if err := control(epoll, unix.EPOLL_CTL_ADD, bell, unix.EPOLLIN|unix.EPOLLET, bellSlot); err != nil {
		return nil, errors.Join(fmt.Errorf("watch an eventfd: %w", err), unix.Close(bell), unix.Close(epoll))
	}
	return &Loop{epoll: epoll, bell: bell}, nil
}

// Tasks is how many the loop carries now.
func (l *Loop) Tasks() int { return int(l.tasks.Load()) }

// Events counts the times that a task's descriptor was found readable.
func (l *Loop) Events() uint64 { return l.events.Load() }

// Add gives the loop a task, which may have left again by the time that Add returns.
func (l *Loop) Add(e *Entry) {
	l.mu.Lock()
	closed := l.closed
	if !closed {
		if l.arrivals = append(l.arrivals, e); len(l.arrivals) == 1 {
			ring(l.bell)
		}
	}
	l.mu.Unlock()
	if closed {
		e.Task.Left(ErrClosed)
	}
}

// Close makes Run hand back the tasks that remain, and return.
func (l *Loop) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		l.closed = true
		ring(l.bell)
	}
}

// Run carries tasks until Close.
func (l *Loop) Run() {
	addProcessors(1)
	defer addProcessors(-1)
	defer unix.Close(l.epoll)
	defer unix.Close(l.bell)

	events := make([]unix.EpollEvent, maxBatch)
	var busyUntil time.Time
	for now, open := time.Now(), true; open; {
		ready := l.wait(events, now, busyUntil)
		if now = time.Now(); len(ready) > 0 {
			busyUntil = now.Add(linger)
		}
		if rung := l.dispatch(ready, now); rung {
			open = l.admit(now)
		}
		l.expire(now)
		if l.handedBack {
			// Left has readied goroutines on this processor, which the next wait would keep from them.
			l.handedBack = false
			runtime.Gosched()
			now = time.Now()
		}
	}
	for len(l.timers) > 0 {
		l.remove(l.timers[0], ErrClosed)
	}
}

func (l *Loop) wait(events []unix.EpollEvent, now, busyUntil time.Time) []unix.EpollEvent {
	if len(l.timers) == 0 {
		return waitIdle(l.epoll, events, time.Hour)
	}
	timeout := l.timers[0].due.Sub(now)
	if now.Before(busyUntil) {
		return waitBusy(l.epoll, events, min(timeout, linger))
	}
	return waitIdle(l.epoll, events, timeout)
}

// dispatch wakes the tasks that are ready, and reports whether the bell has rung.
func (l *Loop) dispatch(ready []unix.EpollEvent, now time.Time) (rung bool) {
	for _, event := range ready {
		if event.Fd == bellSlot {
			rung = true
			continue
		}
		l.events.Add(1)
		l.wake(l.slots[event.Fd], now)
	}
	return rung
}

func (l *Loop) wake(e *Entry, now time.Time) {
	switch due, stay := e.Task.Wake(now); {
	case !stay:
		l.remove(e, nil)
	case !due.Equal(e.due):
		e.due = due
		heap.Fix(&l.timers, int(e.place))
	}
}

// expire wakes each task that is due, and only once, so that none can keep the loop to itself.
func (l *Loop) expire(now time.Time) {
	due := l.timers.appendDue(l.scratch, 0, now)
	for _, e := range due {
		l.wake(e, now)
	}
	clear(due)
	l.scratch = due[:0]
}

// admit takes in the arrivals, and reports whether more may come. They are due at once.
func (l *Loop) admit(now time.Time) (open bool) {
	l.mu.Lock()
	arrivals := l.arrivals
	l.arrivals, open = l.scratch, !l.closed
	l.mu.Unlock()
	for _, e := range arrivals {
		l.insert(e, now)
	}
	clear(arrivals)
	l.scratch = arrivals[:0]
	return open
}

func (l *Loop) insert(e *Entry, due time.Time) {
	if len(l.freeSlots) == 0 {
		l.freeSlots = append(l.freeSlots, int32(len(l.slots)))
		l.slots = append(l.slots, nil)
	}
	last, events := len(l.freeSlots)-1, uint32(unix.EPOLLIN)
	if e.EdgeTriggered {
		events |= unix.EPOLLET
	}
	if err := control(l.epoll, unix.EPOLL_CTL_ADD, e.FD, events, l.freeSlots[last]); err != nil {
		l.handedBack = true
		e.Task.Left(fmt.Errorf("watch a descriptor: %w", err))
		return
	}
	e.due, e.slot, l.freeSlots = due, l.freeSlots[last], l.freeSlots[:last]
	l.slots[e.slot] = e
	heap.Push(&l.timers, e)
	l.tasks.Add(1)
}

func (l *Loop) remove(e *Entry, cause error) {
	_ = control(l.epoll, unix.EPOLL_CTL_DEL, e.FD, 0, 0) // It was added, and is still open.
	heap.Remove(&l.timers, int(e.place))
	l.slots[e.slot], l.freeSlots = nil, append(l.freeSlots, e.slot)
	l.tasks.Add(-1)
	l.handedBack = true
	e.Task.Left(cause)
}
