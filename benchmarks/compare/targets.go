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
	// Measured is nil if the run lacks a figure that the target needs.
	Measured *Spread `json:"measured"`
	Met      bool    `json:"met"` // by the median
}

// ratios divides round by round. It is nil if either side is missing, or if noise has left a divisor that isn't positive.
func ratios(ours, theirs []float64) []float64 {
	if len(ours) == 0 || len(ours) != len(theirs) || slices.Min(theirs) <= 0 {
		return nil
	}
	result := make([]float64, len(ours))
	for i := range ours {
		result[i] = ours[i] / theirs[i]
	}
	return result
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
	add := func(name, what string, limit float64, values []float64) {
		if r.series(name, direct, processCPU) == nil {
			return
		}
		target := Target{Case: name, What: what, Limit: limit}
		if values != nil {
			target.Measured = new(spreadOf(values))
			target.Met = target.Measured.Median <= limit
		}
		targets = append(targets, target)
	}
	overHAProxy := func(name, peer, key string) []float64 {
		return ratios(r.series(name, peer, key), r.series(name, haproxy, key))
	}
	overRust := func(name string) []float64 { return ratios(r.series(name, warmpath, processCPU), r.betterRust(name)) }

	for _, t := range []struct {
		name          string
		haproxy, rust float64
	}{{"chat-2k", 1.5, 0.5}, {"chat-2k-paced", 1.5, 0.5}, {"chat-100k", 2.5, 0.25}, {"chat-100k-paced", 2.5, 0.25}} {
		add(t.name, "CPU per request ÷ HAProxy's", t.haproxy, overHAProxy(t.name, warmpath, processCPU))
		add(t.name, "CPU per request ÷ the better Rust router's", t.rust, overRust(t.name))
	}
	add("exact-100k", "CPU per request ÷ the better Rust router's", 1, overRust("exact-100k"))
	for _, name := range []string{"events-even", "events-burst"} {
		add(name, "CPU per event ÷ HAProxy's", 1.15, overHAProxy(name, warmpath, processCPU))
	}
	add("events-even", "kernel relay's added system CPU ÷ HAProxy's", 0.7, overHAProxy("events-even", kernel, systemCPU))
	add("events-even", "kernel relay's added p50 ÷ HAProxy's", 0.7, overHAProxy("events-even", kernel, addedP50))
	for _, name := range []string{"streams-5000", "streams-5000-100k"} {
		add(name, "resident KB per stream", 32, r.series(name, warmpath, perStream))
	}

	for _, t := range []struct {
		large, small string
		units        float64 // how many times more the large case has of what CPU is counted per
	}{{"chat-1m", "chat-100k", 1}, {"streams-5000", "streams-500", 10}, {"endpoints-80", "chat-2k", 1}} {
		growth := func(key string) []float64 {
			return ratios(r.series(t.large, warmpath, key), r.series(t.small, warmpath, key))
		}
		cpu := growth(processCPU)
		for i := range cpu {
			cpu[i] *= t.units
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
		if t.Measured != nil {
			if measured, verdict = t.Measured.String(), "MISSED"; t.Met {
				verdict = "met"
			}
		}
		fmt.Fprintf(table, "%s\t%s\t%g\t%s\t%s\n", t.Case, t.What, t.Limit, measured, verdict)
	}
	table.Flush()
}
