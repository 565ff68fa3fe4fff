package loop

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/guards/polltest"
)

func start(t *testing.T) *Loop {
	l, err := New()
	if err != nil {
		t.Fatal(err)
	}
	var running sync.WaitGroup
	running.Go(l.Run)
	t.Cleanup(func() {
		l.Close()
		running.Wait()
	})
	return l
}

// task is on one end of a socket pair. Unless it has a wake of its own, it reads a byte at a time,
// and leaves at a full stop.
type task struct {
	Entry
	peer int
	wake func(now time.Time) (time.Time, bool)
	read atomic.Int64
	left chan error
}

func newTask(t *testing.T) *task {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = unix.Close(pair[0]), unix.Close(pair[1]) })
	k := &task{peer: pair[1], left: make(chan error, 1)}
	k.Entry = Entry{Task: k, FD: pair[0]}
	return k
}

func (k *task) Wake(now time.Time) (time.Time, bool) {
	if k.wake != nil {
		return k.wake(now)
	}
	var one [1]byte
	if n, _ := unix.Read(k.FD, one[:]); n == 1 {
		k.read.Add(1)
	}
	return now.Add(time.Hour), one[0] != '.'
}

func (k *task) Left(err error) { k.left <- err }

func (k *task) send(text string) { _, _ = unix.Write(k.peer, []byte(text)) }

func (k *task) wantLeft(t *testing.T, want error) {
	t.Helper()
	select {
	case err := <-k.left:
		if !errors.Is(err, want) {
			t.Errorf("the task left with %v, want %v", err, want)
		}
	case <-time.After(polltest.Patience):
		t.Fatal("the task never left")
	}
}

func TestEachTaskGetsItsOwnBytesAndNoneAfterLeaving(t *testing.T) {
	l := start(t)
	for range 3 {
		tasks := make([]*task, 2*maxBatch)
		for i := range tasks {
			tasks[i] = newTask(t)
			tasks[i].send("early")
			l.Add(&tasks[i].Entry)
		}
		polltest.Eventually(t, "all to be carried", func() bool { return l.Tasks() == len(tasks) })
		for _, k := range tasks {
			k.send("late.after")
		}
		for _, k := range tasks {
			if k.wantLeft(t, nil); k.read.Load() != int64(len("earlylate.")) {
				t.Fatalf("a task read %d bytes", k.read.Load())
			}
		}
		if l.Tasks() != 0 || len(l.slots) != len(tasks) {
			t.Fatalf("%d tasks remain, in %d slots", l.Tasks(), len(l.slots))
		}
	}
}

func TestTasksWakeWhenDueAndNoSooner(t *testing.T) {
	l := start(t)
	var tasks []*task
	for i := range 40 {
		k, wakes, due := newTask(t), 0, time.Time{}
		k.wake = func(now time.Time) (time.Time, bool) {
			if now.Before(due) {
				t.Errorf("task %d woke %v early", i, due.Sub(now))
			}
			// Some waits outlast the time for which the loop counts as busy.
			wakes, due = wakes+1, now.Add(time.Duration(i*7%40)*linger/30)
			return due, wakes < 3
		}
		l.Add(&k.Entry)
		tasks = append(tasks, k)
	}
	for _, k := range tasks {
		k.wantLeft(t, nil)
	}
}

func TestATaskThatIsAlwaysDueStarvesNeitherOthersNorTheCollector(t *testing.T) {
	l := start(t)
	greedy, other := newTask(t), newTask(t)
	greedy.wake = func(now time.Time) (time.Time, bool) { return now, other.read.Load() < 2 }
	l.Add(&greedy.Entry)
	l.Add(&other.Entry)
	other.send("a")
	runtime.GC()
	other.send(".")
	other.wantLeft(t, nil)
	greedy.wantLeft(t, nil)
}

func TestTasksThatCannotBeCarriedAreHandedBack(t *testing.T) {
	l := start(t)
	broken, carried, late := newTask(t), newTask(t), newTask(t)
	broken.FD = -1
	l.Add(&broken.Entry)
	broken.wantLeft(t, unix.EBADF)
	l.Add(&carried.Entry)
	l.Close()
	carried.wantLeft(t, ErrClosed)
	l.Add(&late.Entry)
	late.wantLeft(t, ErrClosed)
}
