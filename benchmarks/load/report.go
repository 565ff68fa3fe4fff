package load

import (
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"text/tabwriter"
	"time"
)

// maxKept bounds a Distribution. Beyond it, percentiles come from a uniform sample.
const maxKept = 1 << 20

// Distribution collects durations. Its zero value is ready.
type Distribution struct {
	kept []time.Duration
	seen int
}

// Add records one duration.
func (d *Distribution) Add(value time.Duration) {
	if d.seen++; len(d.kept) < maxKept {
		d.kept = append(d.kept, value)
	} else if slot := rand.IntN(d.seen); slot < maxKept {
		d.kept[slot] = value
	}
}

// Percentiles are by nearest rank, in milliseconds. They are zero if nothing was measured.
type Percentiles struct {
	P50 float64 `json:"p50"`
	P90 float64 `json:"p90"`
	P99 float64 `json:"p99"`
}

// Percentiles summarises what was added.
func (d *Distribution) Percentiles() Percentiles {
	if len(d.kept) == 0 {
		return Percentiles{}
	}
	slices.Sort(d.kept)
	at := func(percent float64) float64 {
		return float64(d.kept[int(math.Ceil(percent*float64(len(d.kept))/100))-1]) / float64(time.Millisecond)
	}
	return Percentiles{at(50), at(90), at(99)}
}

// Report is the outcome of a run. Rates and latencies cover the requests that succeeded.
type Report struct {
	Succeeded  int    `json:"succeeded"`
	Failed     int    `json:"failed"`
	Dropped    int    `json:"dropped"` // never sent, because too many were in flight
	FirstError string `json:"first_error,omitempty"`

	Seconds               float64     `json:"seconds"`
	RequestsPerSecond     float64     `json:"requests_per_second"`
	OutputTokensPerSecond float64     `json:"output_tokens_per_second"`
	TTFT                  Percentiles `json:"ttft_ms"`
	InterToken            Percentiles `json:"inter_token_ms"`
	Total                 Percentiles `json:"total_ms"`
	// HitRate is cached tokens over prompt tokens. It is nil if no answer reported cached tokens; if some did,
	// the rest count as misses, since engines may leave out a zero.
	HitRate *float64 `json:"hit_rate"`
}

type tally struct {
	Report
	ttft, gaps, total      Distribution
	prompt, cached, output int
	cachedKnown            bool
}

func (t *tally) add(s Sample) {
	if s.Err != nil {
		if t.Failed++; t.Failed == 1 {
			t.FirstError = s.Err.Error()
		}
		return
	}
	t.Succeeded++
	t.ttft.Add(s.TTFT)
	t.total.Add(s.Total)
	for _, gap := range s.Gaps {
		t.gaps.Add(gap)
	}
	t.prompt += s.PromptTokens
	t.cached += s.CachedTokens
	t.output += s.OutputTokens
	t.cachedKnown = t.cachedKnown || s.CachedKnown
}

func (t *tally) report(elapsed time.Duration) Report {
	r := t.Report
	r.Seconds = elapsed.Seconds()
	r.RequestsPerSecond, r.OutputTokensPerSecond = float64(r.Succeeded)/r.Seconds, float64(t.output)/r.Seconds
	r.TTFT, r.InterToken, r.Total = t.ttft.Percentiles(), t.gaps.Percentiles(), t.total.Percentiles()
	if t.cachedKnown && t.prompt > 0 {
		r.HitRate = new(float64(t.cached) / float64(t.prompt))
	}
	return r
}

// Print writes the report for a person.
func (r Report) Print(w io.Writer) {
	fmt.Fprintf(w, "requests    %d succeeded, %d failed, %d dropped in %.1f s\n", r.Succeeded, r.Failed, r.Dropped, r.Seconds)
	fmt.Fprintf(w, "throughput  %.1f requests/s, %.0f output tokens/s\n", r.RequestsPerSecond, r.OutputTokensPerSecond)
	if r.HitRate != nil {
		fmt.Fprintf(w, "hit rate    %.1f%% of prompt tokens\n\n", 100**r.HitRate)
	} else {
		fmt.Fprint(w, "hit rate    unknown: no answer reported cached tokens\n\n")
	}
	table := tabwriter.NewWriter(w, 12, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ms\tp50\tp90\tp99")
	row := func(name string, p Percentiles) {
		fmt.Fprintf(table, "%s\t%.1f\t%.1f\t%.1f\n", name, p.P50, p.P90, p.P99)
	}
	row("first token", r.TTFT)
	row("inter-token", r.InterToken)
	row("total", r.Total)
	table.Flush()
}
