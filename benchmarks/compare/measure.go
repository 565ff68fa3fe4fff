package compare

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"warmpath/benchmarks/compare/rig"
)

// settle passes between the load's becoming steady and its measurement.
const settle = 150 * time.Millisecond

// gatheredCounts is how many of warmpath's latest requests may have yet to be tokenized when a round ends.
const gatheredCounts = 16

// contender is a peer within a case.
type contender struct {
	*Result
	process   *process // nil for direct, and after a failed start
	addr      string
	idleBytes float64
}

func (r *run) measureCase(ctx context.Context, c *Case) (err error) {
	load := c.load
	load.Bodies = c.bodies()
	backend, err := rig.StartBackend(c.endpoints, load, r.report.RigCPUs)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, backend.Close()) }()

	result := CaseResult{Name: c.Name, About: c.About, Unit: c.unit(), Streams: load.Streams, KernelUnseen: len(kernelThreads()) == 0,
		Saturated: load.Streams == 0 && load.Rate == 0}
	var contenders []*contender
	for _, peer := range slices.Concat([]string{direct}, r.peersOf(c)) {
		k := &contender{Result: &Result{Peer: peer}, addr: backend.Addrs[0]}
		contenders, result.Results = append(contenders, k), append(result.Results, k.Result)
		if peer != direct {
			k.fail(r.enter(ctx, c, k, backend))
		}
		if k.process != nil {
			defer k.process.stop()
		}
	}
	for round := range r.Rounds {
		busy, err := r.awaitQuiet(ctx)
		if err != nil {
			return err
		}
		result.Background = max(result.Background, busy)
		// The order turns, so that no peer always follows the same one.
		for i := range contenders {
			if k := contenders[(i+round)%len(contenders)]; k.Error == "" {
				measured, err := r.measure(ctx, c, k, backend, sleep(ctx, r.Duration))
				if k.fail(err); err == nil {
					k.Rounds = append(k.Rounds, measured)
				}
			}
		}
	}
	for _, k := range contenders {
		if r.ProfileDir != "" && k.Error == "" && (k.Peer == warmpath || k.Peer == kernel) {
			if _, err := r.measure(ctx, c, k, backend, func() error { return r.profile(ctx, c, k) }); err != nil {
				return fmt.Errorf("profile: %w", err)
			}
		}
	}
	if contenders[0].Error != "" {
		return fmt.Errorf("with no proxy: %s", contenders[0].Error)
	}
	result.summarize()
	r.report.Cases = append(r.report.Cases, result)
	return nil
}

// awaitQuiet gives the peers a moment to finish starting, or to clear up after the last round. It returns
// the share of the CPUs that is in use after that.
func (r *run) awaitQuiet(ctx context.Context) (busy float64, err error) {
	for range 10 {
		if busy, err = r.busyShare(sleep(ctx, settle)); err != nil || busy <= maxBackground {
			break
		}
	}
	return busy, err
}

func (k *contender) fail(err error) {
	if err != nil {
		k.Error, k.Rounds = err.Error(), nil
	}
}

func sleep(ctx context.Context, d time.Duration) func() error {
	return func() error {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// errInactive means that the feature under test was not what did the work.
var errInactive = errors.New("not measured")

var outcomeCounts = regexp.MustCompile(`warmpath_tokenize_total\S* [1-9]\d*`)

// enter starts the peer. One that tokenizes is given time to load its tokenizer and see every conversation.
func (r *run) enter(ctx context.Context, c *Case, k *contender, backend *rig.Backend) (err error) {
	s := site{endpoints: backend.Addrs, connections: max(c.load.Connections, c.load.Streams), streams: c.load.Streams > 0}
	if c.warm() && isOurs(k.Peer) {
		s.tokenizer, s.awaitsIDs = r.Tokenizer, c.tokens == awaited
	}
	if k.process, err = r.start(ctx, k.Peer, s); err != nil {
		return err
	}
	k.addr = k.process.addr()
	if k.idleBytes, err = residentBytes(family(k.process.command.Process.Pid)); err != nil || s.tokenizer == "" {
		return err
	}
	for range 30 {
		if _, err = r.measure(ctx, c, k, backend, sleep(ctx, 2*settle)); !errors.Is(err, errInactive) {
			break
		}
	}
	return err
}

func (r *run) profile(ctx context.Context, c *Case, k *contender) error {
	profile, err := k.process.getAdmin(ctx, fmt.Sprintf("/debug/pprof/profile?seconds=%.0f", max(3, r.Duration.Seconds())))
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(r.ProfileDir, c.Name+"."+k.Peer+".pprof"), profile, 0o644)
}

// reading is the counters at one moment.
type reading struct {
	at         time.Time
	units      int64
	proxy, rig time.Duration
	kernel     runTimes
}

func read(g *rig.Generator, proxy, kernelThreads []int) (reading, error) {
	kernel := readRunTimes(kernelThreads)
	proxyTime, errProxy := CPUTime(proxy)
	rigTime, errRig := CPUTime([]int{os.Getpid()})
	return reading{time.Now(), g.Units(), proxyTime, rigTime, kernel}, errors.Join(errProxy, errRig)
}

// measure runs the load through k, and observes it for as long as window takes.
func (r *run) measure(ctx context.Context, c *Case, k *contender, backend *rig.Backend, window func() error) (Round, error) {
	g, err := rig.StartGenerator(k.addr, backend, r.report.RigCPUs)
	if err != nil {
		return Round{}, err
	}
	round, observeErr := r.observe(ctx, c, k, g, window)
	limited, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	latency, err := g.Finish(limited)
	if err == nil {
		err = observeErr
	}
	round.P50Micros, round.P99Micros = 1000*latency.P50, 1000*latency.P99
	return round, err
}

func (r *run) observe(ctx context.Context, c *Case, k *contender, g *rig.Generator, window func() error) (Round, error) {
	limited, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := errors.Join(g.AwaitSteady(limited), sleep(ctx, settle)()); err != nil {
		return Round{}, err
	}
	var pids []int
	if k.process != nil {
		pids = family(k.process.command.Process.Pid)
	}
	scrape := func() ([]byte, error) {
		if !isOurs(k.Peer) {
			return nil, nil
		}
		return k.process.getAdmin(ctx, "/metrics")
	}

	metricsBefore, errScrapeBefore := scrape()
	threads := kernelThreads()
	g.Record(true)
	before, errBefore := read(g, pids, threads)
	errWindow := window()
	after, errAfter := read(g, pids, threads)
	g.Record(false)
	// Listing the threads takes milliseconds, so workers that the kernel has started meanwhile are read afterwards.
	maps.Copy(after.kernel, readRunTimes(slices.DeleteFunc(kernelThreads(), func(pid int) bool { return slices.Contains(threads, pid) })))
	resident, errResident := residentBytes(pids)
	metricsAfter, errScrapeAfter := scrape()
	if err := errors.Join(errScrapeBefore, errBefore, errWindow, errAfter, errResident, errScrapeAfter); err != nil {
		return Round{}, err
	}

	units, elapsed := float64(after.units-before.units)/float64(max(1, c.load.Events)), after.at.Sub(before.at)
	if units == 0 {
		return Round{}, fmt.Errorf("no %s came through in %v", c.unit(), elapsed)
	}
	grown := func(prefix string) float64 { return sumSeries(metricsAfter, prefix) - sumSeries(metricsBefore, prefix) }
	ended := max(grown("warmpath_tokenize_total{"), units-gatheredCounts, 1)
	if exact := grown(`warmpath_tokenize_total{outcome="exact"`) / ended; c.warm() && isOurs(k.Peer) && exact < 0.95 {
		return Round{}, fmt.Errorf("%w: only %.0f%% of requests had exact tokens; totals: %s", errInactive, 100*exact,
			bytes.Join(outcomeCounts.FindAll(metricsAfter, -1), []byte(", ")))
	}
	if k.Peer == kernel && grown("warmpath_fastpath_relayed_bytes_total") == 0 {
		return Round{}, fmt.Errorf("%w: the kernel relayed nothing (it needs CAP_BPF and CAP_NET_ADMIN)", errInactive)
	}
	proxyTime, kernelTime := after.proxy-before.proxy, after.kernel.since(before.kernel)
	micros := func(d time.Duration) float64 { return d.Seconds() * 1e6 / units }
	return Round{
		PerSecond:        units / elapsed.Seconds(),
		ProcessCPUMicros: micros(proxyTime),
		SystemCPUMicros:  micros(proxyTime + kernelTime + after.rig - before.rig),
		KernelCPUMicros:  micros(kernelTime),
		ResidentBytes:    resident,
		IdleBytes:        k.idleBytes,
		Allocations:      grown("go_memstats_mallocs_total") / units,
	}, nil
}
