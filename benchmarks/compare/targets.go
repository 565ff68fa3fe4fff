package compare

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
)

// Target is a goal for warmpath, and what the run says of it.
type Target struct {
	Case  string  `json:"case"`
	What  string  `json:"what"`
	Limit float64 `json:"limit"`
	// Measured is nil if the run lacks a figure that the target needs, or if the figure is noise.
	Measured *Spread `json:"measured"`
	// Noise says that the rounds of a figure that the target needs reach zero or below. Nothing is judged on that.
	Noise bool `json:"noise,omitempty"`
	Met   bool `json:"met"` // by the median
}

// estimate is a figure's value in each round. It has none if the figure is missing or is noise.
type estimate struct {
	rounds []float64
	noise  bool
}

// cost takes a figure that can only be positive. One that isn't in every round is smaller than its own error.
func cost(rounds []float64) estimate {
	if len(rounds) > 0 && slices.Min(rounds) <= 0 {
		return estimate{noise: true}
	}
	return estimate{rounds: rounds}
}

// ratios divides two costs round by round.
func ratios(ours, theirs []float64) estimate {
	if len(ours) == 0 || len(ours) != len(theirs) {
		return estimate{}
	}
	if cost(ours).noise || cost(theirs).noise {
		return estimate{noise: true}
	}
	result := make([]float64, len(ours))
	for i := range ours {
		result[i] = ours[i] / theirs[i]
	}
	return estimate{rounds: result}
}

func (r *Report) series(name, peer, key string) []float64 {
	at := slices.IndexFunc(r.Cases, func(c CaseResult) bool { return c.Name == name })
	if at < 0 || r.Cases[at].disturbed() && (key == systemCPU || key == addedP50) {
		return nil
	}
	return r.Cases[at].series(peer, key)
}

// betterRust returns the process CPU of the cheaper Rust router. It takes both to know which that is.
func (r *Report) betterRust(name string) []float64 {
	a, b := r.series(name, vllmRouter, processCPU), r.series(name, smg, processCPU)
	if a == nil || b == nil {
		return nil
	}
	if spreadOf(a).Median < spreadOf(b).Median {
		return a
	}
	return b
}

// judge lists the targets of the cases that ran.
func (r *Report) judge() []Target {
	var targets []Target
	add := func(name, what string, limit float64, e estimate) {
		if r.series(name, direct, processCPU) == nil {
			return
		}
		target := Target{Case: name, What: what, Limit: limit, Noise: e.noise}
		if e.rounds != nil {
			target.Measured = new(spreadOf(e.rounds))
			target.Met = target.Measured.Median <= limit
		}
		targets = append(targets, target)
	}
	overHAProxy := func(name, peer, key string) estimate {
		return ratios(r.series(name, peer, key), r.series(name, haproxy, key))
	}
	overRust := func(name string) estimate { return ratios(r.series(name, warmpath, processCPU), r.betterRust(name)) }

	for _, t := range []struct{ name, unit string }{{"turn", "turn"}, {"events-even", "event"}} {
		add(t.name, "CPU per "+t.unit+" ÷ HAProxy's", 0.8, overHAProxy(t.name, warmpath, processCPU))
		add(t.name, "added p50 ÷ HAProxy's", 1, overHAProxy(t.name, warmpath, addedP50))
	}
	for _, t := range []struct {
		name          string
		haproxy, rust float64
	}{{"chat-2k", 1.25, 0.5}, {"chat-2k-paced", 1.25, 0.5}, {"chat-100k", 2, 0.25}, {"chat-100k-paced", 2, 0.25}} {
		add(t.name, "CPU per request ÷ HAProxy's", t.haproxy, overHAProxy(t.name, warmpath, processCPU))
		add(t.name, "CPU per request ÷ the better Rust router's", t.rust, overRust(t.name))
	}
	for _, name := range []string{"exact-100k", "exact-100k-waited"} {
		add(name, "CPU per request ÷ the better Rust router's", 0.4, overRust(name))
	}
	add("events-burst", "CPU per event ÷ HAProxy's", 1.15, overHAProxy("events-burst", warmpath, processCPU))
	add("events-even", "kernel relay's added system CPU ÷ HAProxy's", 0.7, overHAProxy("events-even", kernel, systemCPU))
	add("events-even", "kernel relay's added p50 ÷ HAProxy's", 0.7, overHAProxy("events-even", kernel, addedP50))
	add("streams-5000", "resident KB per stream", 12, cost(r.series("streams-5000", warmpath, perStream)))
	add("streams-5000-100k", "resident KB per stream", 32, cost(r.series("streams-5000-100k", warmpath, perStream)))

	for _, t := range []struct {
		large, small string
		units        float64 // how many times more the large case has of what CPU is counted per
	}{{"chat-1m", "chat-100k", 1}, {"streams-5000", "streams-500", 10}, {"endpoints-80", "chat-2k", 1}} {
		growth := func(key string) estimate {
			return ratios(r.series(t.large, warmpath, key), r.series(t.small, warmpath, key))
		}
		cpu := growth(processCPU)
		for i := range cpu.rounds {
			cpu.rounds[i] *= t.units
		}
		add(t.large, "CPU ÷ that in "+t.small, 10, cpu)
		add(t.large, "memory ÷ that in "+t.small, 10, growth(memory))
	}
	return targets
}

func printTargets(w io.Writer, targets []Target) {
	if len(targets) == 0 {
		return
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, "\ncase\ttarget\tat most\tmeasured\t\n")
	for _, t := range targets {
		measured, verdict := "-", "not measured"
		switch {
		case t.Noise:
			verdict = "not judged: the spread covers zero"
		case t.Met:
			measured, verdict = t.Measured.String(), "met"
		case t.Measured != nil:
			measured, verdict = t.Measured.String(), "MISSED"
		}
		fmt.Fprintf(table, "%s\t%s\t%g\t%s\t%s\n", t.Case, t.What, t.Limit, measured, verdict)
	}
	table.Flush()
}
