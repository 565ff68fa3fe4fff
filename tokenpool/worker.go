package tokenpool

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"warmpath/tokenpool/native"
)

const (
	lowestPriority = 19
	maxCPUs        = 1024
)

// work runs a lane's jobs until the queue closes. All parsing, rendering and encoding happens on
// thread; the goroutine only hashes slices and looks them up.
func (p *Pool) work(from *lane, thread *native.Thread) {
	defer thread.Close()
	if err := errors.Join(pin(thread, p.options.CPUs), lowerPriority(thread, p.options.Nice)); err != nil {
		p.options.Logger.Warn("a tokenizer thread keeps the process's CPUs or priority", "error", err)
	}
	warmUps := 0
	for {
		switch job, chore := p.queue.take(from, &warmUps); {
		case job != nil:
			p.queue.settle(job, from, job.step(thread, from == &p.queue.slow))
		case chore == warmUp:
			p.warmUp(thread)
		case chore == recheck:
			p.recheck(thread)
		default:
			return
		}
	}
}

// checkCPUs tries the CPUs out, as the kernel silently drops those that it doesn't allow.
func checkCPUs(cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	thread, err := native.NewThread()
	if err != nil {
		return err
	}
	defer thread.Close()
	for _, cpu := range cpus {
		if cpu < 0 || cpu >= maxCPUs || pin(thread, []int{cpu}) != nil {
			return fmt.Errorf("tokenizer CPU %d doesn't exist, or this process may not use it", cpu)
		}
	}
	return nil
}

func pin(thread *native.Thread, cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	return os.NewSyscallError("sched_setaffinity", unix.SchedSetaffinity(thread.ID(), &set))
}

func lowerPriority(thread *native.Thread, by int) error {
	// The system call returns 20 less the nice value.
	current, err := unix.Getpriority(unix.PRIO_PROCESS, thread.ID())
	if err != nil {
		return os.NewSyscallError("getpriority", err)
	}
	return os.NewSyscallError("setpriority", unix.Setpriority(unix.PRIO_PROCESS, thread.ID(), min(20-current+by, lowestPriority)))
}
