package tokenpool

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const (
	lowestPriority = 19
	// threadName is what top and ps show for the workers.
	threadName = "wp-tokenizer"
	maxCPUs    = 1024
)

// work runs a lane's jobs on a thread of its own until the queue closes.
func (p *Pool) work(from *lane) {
	onOwnThread(func() {
		if err := errors.Join(pin(p.options.CPUs), lowerPriority(p.options.Nice)); err != nil {
			p.options.Logger.Warn("a tokenizer thread keeps the process's CPUs or priority", "error", err)
		}
		_ = os.WriteFile("/proc/thread-self/comm", []byte(threadName), 0) // only a convenience
		for job := p.queue.take(from); job != nil; job = p.queue.take(from) {
			p.queue.settle(job, from, job.step(from == &p.queue.slow))
		}
	})
}

// onOwnThread runs f on a thread that ends with it, since a lowered priority can't be raised again.
func onOwnThread(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			f()
			return
		}
		// The main thread can't end, and it stands for the process. Holding it forces f elsewhere.
		onOwnThread(f)
		runtime.UnlockOSThread()
	}()
	<-done
}

// checkCPUs tries the CPUs out, as the kernel silently drops those that it doesn't allow.
func checkCPUs(cpus []int) (err error) {
	if len(cpus) == 0 {
		return nil
	}
	onOwnThread(func() {
		for _, cpu := range cpus {
			if cpu < 0 || cpu >= maxCPUs || pin([]int{cpu}) != nil {
				err = fmt.Errorf("tokenizer CPU %d doesn't exist, or this process may not use it", cpu)
				return
			}
		}
	})
	return err
}

func pin(cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	return os.NewSyscallError("sched_setaffinity", unix.SchedSetaffinity(0, &set))
}

func lowerPriority(by int) error {
	// The system call returns 20 less the nice value.
	current, err := unix.Getpriority(unix.PRIO_PROCESS, unix.Gettid())
	if err != nil {
		return os.NewSyscallError("getpriority", err)
	}
	return os.NewSyscallError("setpriority", unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), min(20-current+by, lowestPriority)))
}
