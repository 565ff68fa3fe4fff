// Package doctor checks that a machine and a process are set up to run the balancer well.
package doctor

import (
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Level is how much a finding matters.
type Level string

// A Warning costs speed or headroom. A Failure stops the configuration from working as written.
const (
	OK      Level = "ok"
	Warning Level = "warning"
	Failure Level = "failure"
)

// Finding is the outcome of one check.
type Finding struct {
	Check  string `json:"check"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// Subject is what is examined.
type Subject struct {
	// Proc is the /proc file system, and Process a folder in it: "self" or a process id.
	Proc    fs.FS
	Process string
	// FastPath is auto, on or off.
	FastPath      string
	TokenizerCPUs []int
	// Steering and Relay load those programs in the calling process. Nil skips the check.
	Steering, Relay func() error
}

const (
	// Each stream takes two descriptors, so this is room for 10,000 and for idle connections.
	wantFiles   = 32768
	wantBacklog = 4096
	wantPorts   = 16384
)

// Examine runs every check.
func Examine(s Subject) []Finding {
	findings := []Finding{s.kernel(), s.capabilities()}
	if s.Steering != nil && s.FastPath != "off" {
		findings = append(findings, s.program("steering", s.Steering()))
	}
	if s.Relay != nil && s.FastPath != "off" {
		findings = append(findings, s.program("kernel relay", s.Relay()))
	}
	return append(findings, s.files(), s.backlog(), s.ports(), s.pinning())
}

// withoutFastPath is the level of whatever keeps the kernel programs from running.
func (s Subject) withoutFastPath(check, detail, fix string) Finding {
	switch s.FastPath {
	case "off":
		return Finding{check, OK, detail + ", but fast_path is off", ""}
	case "on":
		return Finding{check, Failure, detail + "; with fast_path on, the daemon will not start", fix}
	}
	return Finding{check, Warning, detail + "; the daemon will use plain sockets", fix}
}

func (s Subject) kernel() Finding {
	release, err := s.field("sys/kernel/osrelease", "")
	var major, minor int
	if err == nil {
		_, err = fmt.Sscanf(release, "%d.%d", &major, &minor)
	}
	switch {
	case err != nil:
		return unknown("kernel", err)
	case major < 5 || major == 5 && minor < 17:
		return s.withoutFastPath("kernel", "Linux "+release+" predates what the kernel programs use", "use Linux 5.17 or later")
	}
	return Finding{"kernel", OK, "Linux " + release, ""}
}

func (s Subject) capabilities() Finding {
	text, err := s.field(s.Process+"/status", "CapEff:")
	var held uint64
	if err == nil {
		held, err = strconv.ParseUint(text, 16, 64)
	}
	if err != nil {
		return unknown("capabilities", err)
	}
	var missing []string
	if held&(1<<unix.CAP_BPF|1<<unix.CAP_SYS_ADMIN) == 0 {
		missing = append(missing, "CAP_BPF")
	}
	if held&(1<<unix.CAP_NET_ADMIN|1<<unix.CAP_SYS_ADMIN) == 0 {
		missing = append(missing, "CAP_NET_ADMIN")
	}
	if len(missing) > 0 {
		return s.withoutFastPath("capabilities", "the process lacks "+strings.Join(missing, " and "),
			"run under the packaged unit, which grants both; --pid examines the running service")
	}
	return Finding{"capabilities", OK, "CAP_BPF and CAP_NET_ADMIN are held", ""}
}

func (s Subject) program(check string, err error) Finding {
	if err != nil {
		return s.withoutFastPath(check, err.Error(), "")
	}
	return Finding{check, OK, "the program loads and attaches", ""}
}

func (s Subject) files() Finding {
	var limit int
	if err := s.scan(s.Process+"/limits", "Max open files", &limit); err != nil {
		return unknown("open files", err)
	}
	return atLeast("open files", limit, wantFiles, fmt.Sprintf("the limit is %d, or about %d streams", limit, limit/2),
		"raise LimitNOFILE= in the unit, or ulimit -Hn")
}

func (s Subject) backlog() Finding {
	var limit int
	if err := s.scan("sys/net/core/somaxconn", "", &limit); err != nil {
		return unknown("accept queue", err)
	}
	return atLeast("accept queue", limit, wantBacklog, fmt.Sprintf("%d connections may wait at each listener", limit),
		fmt.Sprint("sysctl net.core.somaxconn=", wantBacklog))
}

func (s Subject) ports() Finding {
	var low, high int
	if err := s.scan("sys/net/ipv4/ip_local_port_range", "", &low, &high); err != nil {
		return unknown("local ports", err)
	}
	return atLeast("local ports", high-low+1, wantPorts, fmt.Sprintf("%d for connections to each engine", high-low+1),
		"widen net.ipv4.ip_local_port_range")
}

func atLeast(check string, have, want int, detail, fix string) Finding {
	if have < want {
		return Finding{check, Warning, detail, fix}
	}
	return Finding{check, OK, detail, ""}
}

func (s Subject) pinning() Finding {
	const check = "CPU pinning"
	list, allowed, err := s.cpus(s.Process)
	if err != nil {
		return unknown(check, err)
	}
	wanted := slices.Compact(slices.Sorted(slices.Values(s.TokenizerCPUs)))
	if len(wanted) == 0 {
		return Finding{check, OK, "tokenizer threads are not pinned, and the process may use CPUs " + list, ""}
	}
	for _, cpu := range wanted {
		if !slices.Contains(allowed, cpu) {
			return Finding{check, Failure, fmt.Sprintf("tokenizer.cpus names CPU %d, but the process may use only %s", cpu, list),
				"change tokenizer.cpus, or AllowedCPUs= and CPUAffinity= in the unit"}
		}
	}
	if len(wanted) == len(allowed) {
		return Finding{check, Warning, "tokenizer.cpus takes every CPU of " + list + ", so it keeps tokenizing away from nothing",
			"leave out the CPUs that the engines' main threads use"}
	}
	if s.Process == "self" {
		return Finding{check, OK, fmt.Sprintf("tokenizer threads can be pinned to %v of %s", wanted, list), ""}
	}
	threads, _ := fs.Glob(s.Proc, s.Process+"/task/*")
	pinned := 0
	for _, thread := range threads {
		outside := func(cpu int) bool { return !slices.Contains(wanted, cpu) }
		if _, cpus, err := s.cpus(thread); err == nil && !slices.ContainsFunc(cpus, outside) {
			pinned++
		}
	}
	if pinned == 0 {
		return Finding{check, Warning, fmt.Sprintf("no thread is pinned to %v", wanted), "a change to tokenizer.cpus needs an upgrade or a restart"}
	}
	return Finding{check, OK, fmt.Sprintf("threads pinned to %v of %s: %d", wanted, list, pinned), ""}
}

func unknown(check string, err error) Finding {
	return Finding{check, Warning, "could not tell: " + err.Error(), ""}
}
