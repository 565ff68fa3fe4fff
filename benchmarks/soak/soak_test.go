//go:build soak

package soak

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/assets/demo"
	"warmpath/daemon/daemontest"
)

var (
	duration = flag.Duration("duration", 10*time.Minute, "how long the faults go on; the other measurements scale with it")
	seed     = flag.Uint64("seed", 0, "decides the faults and the requests; 0 draws one")
	resume   = flag.Bool("resume", false, "turn streams.resume on")
	relay    = flag.Bool("relay", false, "turn the kernel relay on, which needs CAP_BPF and CAP_NET_ADMIN")
)

const (
	engines = 4
	clients = 48
	// These timeouts are short, so that a fault of a few seconds meets them.
	writeTimeout = 3 * time.Second
	stallTimeout = 2 * time.Second
)

// run is one daemon with its engines.
type run struct {
	*daemontest.Daemon
	t    testing.TB
	seed uint64
	// engines serve the model demo, and suffer the faults. The one for the model fast
	// outruns any client, so that one who stalls fills the buffers.
	engines   []*engineProcess
	fast      *engineProcess
	tokenizer string
	tally     tally
	// generation belongs to the daemon's faults, and counts the configurations.
	generation int
}

func program(t testing.TB) string {
	path := os.Getenv("WARMPATH_BIN")
	if path == "" {
		t.Fatal("WARMPATH_BIN is not set: run `make soak`")
	}
	return path
}

func TestFaults(test *testing.T) {
	t := withRecap(test)
	// A descriptor inherited from the shell would be in the baseline, and hide one that leaks after an upgrade.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		t.Logf("the daemon may inherit descriptors: %v", err)
	}
	r := &run{t: t, seed: cmp.Or(*seed, rand.Uint64()), tokenizer: t.TempDir()}
	t.Logf("seed %d, %s, kernel relay %t", r.seed, *duration, *relay)
	theirs := t.TempDir()
	if err := cmp.Or(demo.Write(r.tokenizer), demo.Write(theirs)); err != nil {
		t.Fatal(err)
	}
	for range engines {
		r.engines = append(r.engines, startEngine(t, "--decode-step", "10ms", "--tokenizer", theirs))
	}
	r.fast = startEngine(t, "--decode-step", "1us", "--model", "fast")
	r.Daemon = daemontest.Start(t, daemontest.Options{Program: program(t), YAML: r.config(), StateDir: t.TempDir()})
	if status := r.Status(); *relay && !status.FastPath.Relay {
		t.Fatalf("the kernel relay is not running: %+v", status.FastPath)
	}

	r.load(1, min(*duration/6, 20*time.Second), nil)
	if r.tally.share(whole) < 0.99 {
		t.Errorf("before any fault:\n%s", r.tally.table())
	}
	r.tally = tally{}
	baseline := r.settledFootprint()

	r.load(2, *duration, r.faults)
	t.Logf("under faults:\n%s", r.tally.table())
	if share := r.tally.share(whole); share < 0.9 {
		t.Errorf("only %.1f%% of the requests that were waited for came back whole", 100*share)
	}
	if *resume {
		r.checkResumed()
	} else if r.tally.count(cut) == 0 {
		t.Errorf("no response was cut, so the faults did not bite")
	}
	r.checkRecovery()
	r.checkFootprint(baseline)
	if log := r.Log(); strings.Contains(log, "panic") {
		t.Errorf("the daemon panicked: %.3000s", log[strings.Index(log, "panic"):])
	}
}

// config differs from one generation to the next in what a reload has to swap under traffic.
func (r *run) config() string {
	yaml := fmt.Sprintf(`kernel_relay: %t
streams: {resume: %t}
policy: %s
log: {access_file: access.log}
probes: {interval: 250ms, timeout: 2s}
models: {demo: {tokenizer: %s}}
tokenizer: {cache_bytes: 1MiB}
aliases: {nickname: demo}
limits: {write_timeout: %s, head_timeout: 5s, body_timeout: 5s}
timeouts: {stall: %s, idle: %s, heartbeat: %s}
breaker: {cooldown: 500ms, max_cooldown: 1s, slow_start: 1s}
endpoint_defaults: {max_requests: %d}
endpoints:
  - %s
`, *relay, *resume, []string{"prefix", "prefix", "least-load"}[r.generation%3], r.tokenizer, writeTimeout, stallTimeout, 2*stallTimeout,
		[]string{"0s", "200ms"}[r.generation%2], []int{0, 0, 0, 8}[r.generation%4], r.fast.url)
	for i, e := range r.engines {
		if i == 0 && r.generation%5 == 4 {
			continue
		}
		yaml += fmt.Sprintf("  - {url: %s, kv_events: {connect: 'ipc://%s', replay: 'ipc://%s'}}\n",
			e.url, filepath.Join(e.dir, "events"), filepath.Join(e.dir, "replay"))
	}
	return yaml
}

// load runs the clients for a time, and for as long as faults lasts.
func (r *run) load(round uint64, length time.Duration, faults func(end time.Time)) {
	end := time.Now().Add(length)
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	for i := range uint64(clients) {
		c := newClient(r.Addr, fmt.Sprintf("r%dc%d", round, i), rand.New(rand.NewPCG(r.seed, round<<32|i)))
		running.Go(func() {
			defer c.http.CloseIdleConnections()
			for ctx.Err() == nil {
				kind, result := c.next()
				if r.tally.add(kind, result); result.outcome.broken() {
					r.t.Errorf("%s %s, %s: %s: %.600s", time.Now().Format(time.StampMilli), c.id, kind, result.outcome, result.detail)
					stop()
				}
				time.Sleep(time.Duration(c.random.Int64N(int64(200 * time.Millisecond))))
			}
		})
	}
	if faults != nil {
		faults(end)
	} else {
		time.Sleep(length)
	}
}

// checkRecovery wants every endpoint back in service, unaided.
func (r *run) checkRecovery() {
	r.generation = 0
	if err := r.Reload(r.config()); err != nil {
		r.t.Fatalf("the last reload: %v", err)
	}
	c := newClient(r.Addr, "after", rand.New(rand.NewPCG(r.seed, 0)))
	defer c.http.CloseIdleConnections()
	served := map[string]bool{}
	// These prompts share nothing, because an idle fleet has no reason to copy a system prompt to a cold engine.
	if err := await("every engine to serve again", func() bool {
		if result := c.do(c.single("demo", 0, 2, true)); result.outcome == whole {
			served[result.endpoint] = true
		}
		return len(served) == engines
	}); err != nil {
		r.t.Fatalf("%v; only %v did, of %s", err, served, r.Get("/api/endpoints").Body)
	}
	r.WaitHealthy()
}
