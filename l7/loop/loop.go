// Package loop is an event loop: one goroutine that calls many tasks, each when its descriptor is
// readable or its time has come.
//
// A busy loop waits in a raw system call, and so keeps its thread and its processor. An event then
// costs one wake-up in the kernel, and nothing in the Go scheduler. The runtime can still take the
// processor back, because its preemption signal ends the wait.
package loop

import (
	"cmp"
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
	// grain is the least time between two alarms, so that tasks which are due close together share one.
	grain = time.Millisecond
	// These stand for the bell and the alarm in the kernel's events.
	bellSlot, alarmSlot = -1, -2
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
	// bell is an eventfd that announces arrivals. alarm is a timerfd, which unlike a timeout on each
	// wait need not be set again for every event.
	epoll, bell, alarm int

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
	// alarmAt is zero unless the alarm has yet to go off.
	alarmAt time.Time
	// handedBack is set when a task has left since the loop last yielded.
	handedBack bool
}

// New returns a loop that is not running yet.
func New() (*Loop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an epoll instance: %w", err)
	}
	bell, errBell := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	alarm, errAlarm := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	l := &Loop{epoll: epoll, bell: bell, alarm: alarm}
	// Each ring and each alarm is an edge, so neither descriptor is ever read.
	const edges = unix.EPOLLIN | unix.EPOLLET
	err = cmp.Or(errBell, errAlarm,
		control(epoll, unix.EPOLL_CTL_ADD, bell, edges, bellSlot), control(epoll, unix.EPOLL_CTL_ADD, alarm, edges, alarmSlot))
	if err != nil {
		l.release()
		return nil, fmt.Errorf("create a loop's eventfd and timerfd: %w", err)
	}
	return l, nil
}

// release closes the descriptors. One that could not be made is -1.
func (l *Loop) release() { _, _, _ = unix.Close(l.alarm), unix.Close(l.bell), unix.Close(l.epoll) }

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
	defer l.release()

	events := make([]unix.EpollEvent, maxBatch)
	var busyUntil time.Time
	for now, open := time.Now(), true; open; {
		ready := l.wait(events, now, busyUntil)
		now = time.Now()
		if len(ready) > 1 || len(ready) == 1 && ready[0].Fd != alarmSlot {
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
		return waitIdle(l.epoll, events)
	}
	due := l.timers[0].due
	if !due.After(now) {
		return waitRaw(l.epoll, events, noWait)
	}
	if !now.Before(busyUntil) {
		l.wakeBy(due, now)
		return waitIdle(l.epoll, events)
	}
	if busyUntil.Before(due) {
		due = busyUntil
	}
	l.wakeBy(due, now)
	return waitRaw(l.epoll, events, forever)
}

// wakeBy sets the alarm, unless it will go off in time as it is.
func (l *Loop) wakeBy(due, now time.Time) {
	delay := max(due.Sub(now), grain)
	if at := now.Add(delay); l.alarmAt.IsZero() || at.Before(l.alarmAt) {
		l.alarmAt = at
		setAlarm(l.alarm, delay)
	}
}

// dispatch wakes the tasks that are ready, and reports whether the bell has rung.
func (l *Loop) dispatch(ready []unix.EpollEvent, now time.Time) (rung bool) {
	for _, event := range ready {
		switch event.Fd {
		case bellSlot:
			rung = true
		case alarmSlot:
			l.alarmAt = time.Time{}
		default:
			l.events.Add(1)
			l.wake(l.slots[event.Fd], now)
		}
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
