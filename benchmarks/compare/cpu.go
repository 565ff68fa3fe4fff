package compare

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// family returns the process and its descendants.
func family(pid int) []int {
	pids := []int{pid}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		text, _ := os.ReadFile(list) // a thread that has ended has no children
		for field := range strings.FieldsSeq(string(text)) {
			if child, err := strconv.Atoi(field); err == nil {
				pids = append(pids, family(child)...)
			}
		}
	}
	return pids
}

// CPUTime reads the processes' CPU clocks, which count nanoseconds where /proc counts ticks.
func CPUTime(pids []int) (time.Duration, error) {
	var total time.Duration
	for _, pid := range pids {
		const schedulerClock = 2 // as clock_getcpuclockid(3) builds it
		var t unix.Timespec
		if err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &t); err != nil {
			return 0, fmt.Errorf("read the CPU clock of process %d: %w", pid, err)
		}
		total += time.Duration(t.Nano())
	}
	return total, nil
}

// kernelThreads lists the kernel's own threads. From inside a container there are none to see.
func kernelThreads() []int {
	const kernelThreadFlag = 0x00200000 // PF_KTHREAD
	var pids []int
	files, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, file := range files {
		text, _ := os.ReadFile(file) // empty if the process has ended
		// The flags are the seventh field after the name, which may hold anything.
		fields := bytes.Fields(text[bytes.LastIndexByte(text, ')')+1:])
		if len(fields) < 7 {
			continue
		}
		flags, _ := strconv.ParseUint(string(fields[6]), 10, 64)
		pid, err := strconv.Atoi(filepath.Base(filepath.Dir(file)))
		if err == nil && flags&kernelThreadFlag != 0 {
			pids = append(pids, pid)
		}
	}
	return pids
}

// runTimes holds the scheduler's count of how long each of several processes has run.
type runTimes map[int]time.Duration

// readRunTimes leaves out the processes that have ended.
func readRunTimes(pids []int) runTimes {
	times := make(runTimes, len(pids))
	for _, pid := range pids {
		if used, err := CPUTime([]int{pid}); err == nil {
			times[pid] = used
		}
	}
	return times
}

// since sums what the processes have run since before. One that has begun meanwhile counts in full.
func (t runTimes) since(before runTimes) (total time.Duration) {
	for pid, used := range t {
		total += used - before[pid]
	}
	return total
}

// idleTime sums the given CPUs' idle time. It comes in steps of 10 ms, and so only tells how busy the machine is.
func idleTime(cpus []int) (time.Duration, error) {
	text, err := os.ReadFile("/proc/stat")
	var ticks int
	for line := range strings.Lines(string(text)) {
		var cpu, busy, idle, iowait int
		if _, err := fmt.Sscanf(line, "cpu%d %d %d %d %d %d", &cpu, &busy, &busy, &busy, &idle, &iowait); err == nil &&
			!strings.HasPrefix(line, "cpu ") && slices.Contains(cpus, cpu) {
			ticks += idle + iowait
		}
	}
	return time.Duration(ticks) * 10 * time.Millisecond, err
}

// busyShare returns how much of the CPUs was in use, by anyone, during work.
func (r *run) busyShare(work func() error) (float64, error) {
	start := time.Now()
	before, errBefore := idleTime(r.cpus)
	err := work()
	after, errAfter := idleTime(r.cpus)
	return 1 - (after-before).Seconds()/time.Since(start).Seconds()/float64(len(r.cpus)), errors.Join(errBefore, err, errAfter)
}
