package compare

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// Report is the outcome of a comparison.
type Report struct {
	Version   int               `json:"version"`
	Machine   string            `json:"machine"`
	ProxyCPUs []int             `json:"proxy_cpus"` // empty if nothing was pinned
	RigCPUs   []int             `json:"rig_cpus"`
	Rounds    int               `json:"rounds"`
	Seconds   float64           `json:"seconds_per_round"`
	Versions  map[string]string `json:"versions"`
	Absent    []string          `json:"absent"`
	Cases     []CaseResult      `json:"cases"`
	Replay    *Replay           `json:"replay,omitempty"`
	Targets   []Target          `json:"targets"`
}

// CaseResult holds one case's results, the one with no proxy first.
type CaseResult struct {
	Name      string `json:"name"`
	About     string `json:"about"`
	Unit      string `json:"unit"` // what CPU is counted per
	Streams   int    `json:"streams,omitempty"`
	Saturated bool   `json:"saturated"` // the rate is the peak, and latency only shows the queue
	// KernelUnseen says that the kernel's threads were hidden, as in a container, so system CPU is unknown.
	KernelUnseen bool `json:"kernel_unseen,omitempty"`
	// Background is the largest share of the CPUs that was in use, with no load, before a round.
	Background float64   `json:"background"`
	Results    []*Result `json:"results"`
}

// maxBackground is the share of the CPUs past which other work voids whole-system CPU and latency.
const maxBackground = 0.25

func (c *CaseResult) disturbed() bool { return c.Background > maxBackground }

// Result is one peer's rounds in one case, or why it has none.
type Result struct {
	Peer    string            `json:"peer"`
	Error   string            `json:"error,omitempty"`
	Rounds  []Round           `json:"rounds,omitempty"`
	Summary map[string]Spread `json:"summary,omitempty"`
}

// Round is one measurement, with nothing subtracted. CPU and allocations are per unit.
type Round struct {
	PerSecond        float64 `json:"per_second"`
	ProcessCPUMicros float64 `json:"process_cpu_us"`
	SystemCPUMicros  float64 `json:"system_cpu_us"` // the proxy, the rig and the kernel's threads
	KernelCPUMicros  float64 `json:"kernel_threads_cpu_us"`
	P50Micros        float64 `json:"p50_us"`
	P99Micros        float64 `json:"p99_us"`
	ResidentBytes    float64 `json:"resident_bytes"`
	IdleBytes        float64 `json:"idle_resident_bytes"`
	Allocations      float64 `json:"allocations,omitempty"` // warmpath only, background work included
}

// Spread summarises a figure over the rounds.
type Spread struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

func spreadOf(values []float64) Spread {
	sorted, n := slices.Sorted(slices.Values(values)), len(values)
	return Spread{(sorted[(n-1)/2] + sorted[n/2]) / 2, sorted[0], sorted[n-1]}
}

// brief prints a figure with about three digits.
func brief(value float64) string {
	decimals := 0
	if size := math.Abs(value); size < 10 {
		decimals = 2
	} else if size < 100 {
		decimals = 1
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}

func (s Spread) String() string {
	if s.Min == s.Max {
		return brief(s.Median)
	}
	return fmt.Sprintf("%s (%s..%s)", brief(s.Median), brief(s.Min), brief(s.Max))
}

// figure is a column of the tables. "Added" figures subtract the same round with no proxy.
type figure struct {
	key, heading string
	of           func(c *CaseResult, round, bare Round) (value float64, applies bool)
}

// Keys of the figures that targets and the plot refer to.
const (
	processCPU = "process_cpu_us"
	systemCPU  = "added_system_cpu_us"
	addedP50   = "added_p50_us"
	perSecond  = "per_second"
	memory     = "resident_mb"
	perStream  = "kb_per_stream"
)

func figures() []figure {
	return []figure{
		{processCPU, "process CPU µs", func(_ *CaseResult, r, _ Round) (float64, bool) { return r.ProcessCPUMicros, true }},
		{systemCPU, "+system CPU µs", func(c *CaseResult, r, bare Round) (float64, bool) {
			return r.SystemCPUMicros - bare.SystemCPUMicros, !c.KernelUnseen
		}},
		{addedP50, "+p50 µs", func(c *CaseResult, r, bare Round) (float64, bool) { return r.P50Micros - bare.P50Micros, !c.Saturated }},
		{"added_p99_us", "+p99 µs", func(c *CaseResult, r, bare Round) (float64, bool) { return r.P99Micros - bare.P99Micros, !c.Saturated }},
		{perSecond, "per second", func(_ *CaseResult, r, _ Round) (float64, bool) { return r.PerSecond, true }},
		{memory, "memory MB", func(_ *CaseResult, r, _ Round) (float64, bool) { return r.ResidentBytes / 1e6, true }},
		{perStream, "KB per stream", func(c *CaseResult, r, _ Round) (float64, bool) {
			return (r.ResidentBytes - r.IdleBytes) / 1e3 / float64(c.Streams), c.Streams > 0
		}},
		{"allocations", "allocations", func(_ *CaseResult, r, _ Round) (float64, bool) { return r.Allocations, r.Allocations > 0 }},
	}
}

// series returns a figure's value in each round, or nil if the peer doesn't have it in all of them.
func (c *CaseResult) series(peer, key string) []float64 {
	at := slices.IndexFunc(c.Results, func(r *Result) bool { return r.Peer == peer })
	if at < 0 {
		return nil
	}
	f := figures()[slices.IndexFunc(figures(), func(f figure) bool { return f.key == key })]
	var values []float64
	for i, round := range c.Results[at].Rounds {
		value, applies := f.of(c, round, c.Results[0].Rounds[i])
		if !applies {
			return nil
		}
		values = append(values, value)
	}
	return values
}

func (c *CaseResult) summarize() {
	for _, result := range c.Results {
		result.Summary = map[string]Spread{}
		for _, f := range figures() {
			if values := c.series(result.Peer, f.key); values != nil && (result.Peer != direct || f.key == perSecond) {
				result.Summary[f.key] = spreadOf(values)
			}
		}
	}
}

// Err tells of warmpath's failures. Those of other peers, and of the optional kernel relay, are only reported.
func (r *Report) Err() error {
	var failures []error
	for _, c := range r.Cases {
		for _, result := range c.Results {
			if result.Peer == warmpath && result.Error != "" {
				failures = append(failures, fmt.Errorf("warmpath failed in %s: %s", c.Name, result.Error))
			}
		}
	}
	if r.Replay != nil {
		for _, result := range r.Replay.Results {
			if cause := result.Error + result.FirstError; result.Peer == warmpath && cause != "" {
				failures = append(failures, fmt.Errorf("warmpath failed in the replay: %s", cause))
			}
		}
	}
	return errors.Join(failures...)
}

// Print writes the tables.
func (r *Report) Print(w io.Writer) {
	fmt.Fprintf(w, "%s\n", r.Machine)
	if len(r.ProxyCPUs) > 0 {
		fmt.Fprintf(w, "The proxy has CPUs %v; the backend and the generator have %v.\n", r.ProxyCPUs, r.RigCPUs)
	}
	fmt.Fprintf(w, "Median (least..most) of %d rounds of %g s. + is what the proxy adds to %s.\n", r.Rounds, r.Seconds, direct)
	for _, peer := range slices.Sorted(maps.Keys(r.Versions)) {
		fmt.Fprintf(w, "  %s: %s\n", peer, r.Versions[peer])
	}
	for _, peer := range r.Absent {
		fmt.Fprintf(w, "  %s: absent\n", peer)
	}
	for _, c := range r.Cases {
		c.print(w)
	}
	if r.Replay != nil {
		r.Replay.print(w)
	}
	printTargets(w, r.Targets)
}

func (c *CaseResult) print(w io.Writer) {
	fmt.Fprintf(w, "\n%s: %s (per %s)\n", c.Name, c.About, c.Unit)
	if c.disturbed() {
		fmt.Fprintf(w, "Other work took up to %.0f%% of the CPUs: system CPU, latency and rate mean little.\n", 100*c.Background)
	}
	if c.KernelUnseen {
		fmt.Fprintln(w, "The kernel's threads can't be seen from here, so system CPU is left out.")
	}
	shown := slices.DeleteFunc(figures(), func(f figure) bool {
		return !slices.ContainsFunc(c.Results, func(r *Result) bool { _, has := r.Summary[f.key]; return has })
	})
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, f := range shown {
		fmt.Fprint(table, "\t", f.heading)
	}
	var failures strings.Builder
	for _, result := range c.Results {
		if result.Error != "" {
			fmt.Fprintf(&failures, "%s: %s\n", result.Peer, result.Error)
			continue
		}
		fmt.Fprint(table, "\n", result.Peer)
		for _, f := range shown {
			if spread, has := result.Summary[f.key]; has {
				fmt.Fprint(table, "\t", spread)
			} else {
				fmt.Fprint(table, "\t-")
			}
		}
	}
	table.Flush()
	fmt.Fprint(w, "\n", failures.String())
}
