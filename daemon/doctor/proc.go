package doctor

import (
	"fmt"
	"io/fs"
	"strconv"
	"strings"
)

// maxCPU is the most that Linux can be built for.
const maxCPU = 8191

// field returns the rest of the first line of a /proc file that starts with label.
func (s Subject) field(path, label string) (string, error) {
	content, err := fs.ReadFile(s.Proc, path)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(content)) {
		if rest, ok := strings.CutPrefix(line, label); ok {
			return strings.TrimSpace(rest), nil
		}
	}
	return "", fmt.Errorf("/proc/%s has no line %q", path, label)
}

func (s Subject) scan(path, label string, values ...any) error {
	text, err := s.field(path, label)
	if err == nil {
		_, err = fmt.Sscan(text, values...)
	}
	return err
}

// cpus gives the CPUs that a process or thread may use, as the kernel writes them and one by one.
func (s Subject) cpus(task string) (list string, cpus []int, err error) {
	if list, err = s.field(task+"/status", "Cpus_allowed_list:"); err == nil {
		cpus, err = parseCPUs(list)
	}
	return list, cpus, err
}

// parseCPUs reads an ascending list such as 0-3,8.
func parseCPUs(list string) ([]int, error) {
	var cpus []int
	for span := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(span, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.Atoi(from)
		last, lastErr := strconv.Atoi(to)
		if firstErr != nil || lastErr != nil || first > last || last > maxCPU || len(cpus) > 0 && first <= cpus[len(cpus)-1] {
			return nil, fmt.Errorf("%q is not a list of CPUs", list)
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}
