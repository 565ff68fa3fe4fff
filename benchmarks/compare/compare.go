// Package compare measures warmpath and other proxies under the same loads, in interleaved rounds on loopback.
package compare

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/assets/demo"
	"warmpath/benchmarks/replay"
)

// Options chooses what is measured. Empty lists choose everything.
type Options struct {
	Cases    []string
	Peers    []string
	Rounds   int
	Duration time.Duration // of one measurement
	// Pin gives the upper half of the CPUs to the proxy and the rest to the backend and the generator.
	Pin bool

	Warmpath     string   // the daemon's program
	WarmpathArgs []string // added to its command line
	Baseline     string   // another build of it, if any
	PeerDir      string   // searched for the other peers before $PATH
	Tokenizer    string   // a model folder for the case with exact tokens; default the demo's
	ProfileDir   string   // if set, an extra round of each case leaves warmpath's CPU profile there

	Trace         *replay.Trace // without one, the replay is skipped
	ReplayPace    float64       // how many times faster than recorded the requests arrive
	ReplaySpeedup int
	ReplayForm    replay.Form // empty gives each router its best

	Progress io.Writer
}

// run is one comparison in progress.
type run struct {
	Options
	dir      string
	programs map[string]string // the peers that are installed
	cpus     []int
	threads  int
	report   Report
}

// Validate names a case or peer that doesn't exist.
func (o *Options) Validate() error {
	var cases []string
	for _, c := range Cases() {
		cases = append(cases, c.Name)
	}
	check := func(kind string, chosen, known []string) error {
		for _, name := range chosen {
			if !slices.Contains(known, name) {
				return fmt.Errorf("unknown %s %q: choose from %s", kind, name, strings.Join(known, ", "))
			}
		}
		return nil
	}
	return errors.Join(check("case", o.Cases, cases), check("peer", o.Peers, append(Peers(), direct)))
}

func chosen(list []string, name string) bool { return len(list) == 0 || slices.Contains(list, name) }

// Run measures every chosen case. A peer that is absent or fails is reported, and the rest go on.
func Run(ctx context.Context, opts Options) (*Report, error) {
	r := &run{Options: opts, programs: map[string]string{}}
	var err error
	if r.dir, err = os.MkdirTemp("", "warmpath-compare"); err != nil {
		return nil, err
	}
	defer os.RemoveAll(r.dir)
	if r.Tokenizer == "" {
		r.Tokenizer = filepath.Join(r.dir, "tokenizer")
		if err := demo.Write(r.Tokenizer); err != nil {
			return nil, err
		}
	}
	if err := r.survey(ctx); err != nil {
		return nil, err
	}
	for _, c := range Cases() {
		if !chosen(r.Cases, c.Name) {
			continue
		}
		fmt.Fprintf(r.Progress, "%s: %s\n", c.Name, c.About)
		if c.Name == replayCase {
			err = r.replayTrace(ctx, &c)
		} else {
			err = r.measureCase(ctx, &c)
		}
		if err = errors.Join(err, ctx.Err()); err != nil {
			return nil, fmt.Errorf("%s: %w", c.Name, err)
		}
	}
	r.report.Targets = r.report.judge()
	return &r.report, nil
}

// survey finds the peers, shares out the CPUs, and describes the machine.
func (r *run) survey(ctx context.Context) error {
	// Go restores the old limit in child processes unless the program has set one.
	var files syscall.Rlimit
	var allowed unix.CPUSet
	var system unix.Utsname
	err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files)
	files.Cur = files.Max
	if err = errors.Join(err, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files), unix.SchedGetaffinity(0, &allowed), unix.Uname(&system)); err != nil {
		return fmt.Errorf("inspect the machine: %w", err)
	}
	for cpu := 0; len(r.cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			r.cpus = append(r.cpus, cpu)
		}
	}
	info, _ := os.ReadFile("/proc/cpuinfo") // the name stays empty where there is none
	_, model, _ := strings.Cut(string(info), "model name")
	model, _, _ = strings.Cut(model, "\n")
	r.report = Report{Version: 1, Rounds: r.Rounds, Seconds: r.Duration.Seconds(), Versions: map[string]string{},
		Machine: fmt.Sprintf("%d × %s, Linux %s", len(r.cpus), strings.TrimLeft(model, "\t :"), unix.ByteSliceToString(system.Release[:]))}
	if r.threads = len(r.cpus); r.Pin && len(r.cpus) > 1 {
		r.report.RigCPUs, r.report.ProxyCPUs = r.cpus[:len(r.cpus)/2], r.cpus[len(r.cpus)/2:]
		r.threads = len(r.report.ProxyCPUs)
	}

	for _, peer := range Peers() {
		if !chosen(r.Peers, peer) || peer == baseline && r.Baseline == "" {
			continue
		}
		if program := r.locate(peer); program == "" {
			r.report.Absent = append(r.report.Absent, peer)
		} else if r.programs[peer] = program; peer != kernel {
			r.report.Versions[peer] = version(ctx, peer, program)
		}
	}
	return nil
}

// peersOf lists the installed peers that take part in a case.
func (r *run) peersOf(c *Case) []string {
	return slices.DeleteFunc(Peers(), func(peer string) bool {
		return r.programs[peer] == "" || !chosen(c.peers, peer) || peer == kernel && c.load.Streams == 0 ||
			peer == kvAware && c.Name != replayCase
	})
}
