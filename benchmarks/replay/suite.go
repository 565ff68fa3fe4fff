package replay

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
)

// ReferenceLimitSeconds is the p90 TTFT that defines capacity.
const ReferenceLimitSeconds = 5

// The recorded traces, within a corpus folder.
const (
	conversationPath = "traces/mooncake-conversation.jsonl"
	agentPath        = "traces/agent"
	sessionsPath     = "traces/agent-sessions.jsonl"
)

// Suite writes the scheduler's published tables as Markdown, and returns the capacities for Plot.
func Suite(ctx context.Context, w io.Writer, corpus string) ([]Capacity, error) {
	conversation, err := Load(filepath.Join(corpus, conversationPath))
	if err != nil {
		return nil, err
	}
	agent, err := Load(filepath.Join(corpus, agentPath))
	if err != nil {
		return nil, err
	}

	var capacities []Capacity
	fmt.Fprint(w, "| Rule | Hit rate | p50 TTFT | p90 | p99 | Capacity |\n|---|---|---|---|---|---|\n")
	for _, rule := range Rules() {
		c, err := FindCapacity(ctx, conversation, Run{Rule: rule, Pace: 0.5}, ReferenceLimitSeconds)
		if err != nil {
			return nil, err
		}
		capacities = append(capacities, c)
		fmt.Fprintf(w, "| %s | %s | %.2f× |\n", rule, Virtual(conversation, Run{Rule: rule, Pace: 2}).cells(), c.Pace)
	}

	fmt.Fprint(w, "\n| warmpath with | Hit rate | p50 TTFT | p90 | p99 | Overestimate |\n|---|---|---|---|---|---|\n")
	for _, variant := range []struct {
		name string
		run  Run
	}{
		{"defaults", Run{}},
		{"KV events", Run{KVEvents: true}},
		{"no engine metrics", Run{Blind: true}},
		{"no late binding", Run{MaxHold: -1}},
		{"no streaming", Run{Silent: true}},
		{"three balancers", Run{Balancers: 3}},
		{"three balancers and KV events", Run{Balancers: 3, KVEvents: true}},
	} {
		variant.run.Pace = 2
		r := Virtual(conversation, variant.run)
		fmt.Fprintf(w, "| %s | %s | %.1f%% |\n", variant.name, r.cells(), 100*r.Overestimate)
	}

	type setting struct {
		trace *Trace
		run   Run
	}
	var settings []setting
	// Each trace plays at a moderate and a heavy load, scaled to the fleet. Forty agents cannot load 32
	// engines at any pace, so there they are overlaid four times.
	for _, engines := range []int{4, 8, 32} {
		for _, pace := range []float64{1, 1.5} {
			settings = append(settings, setting{conversation, Run{Fleet: Fleet{Engines: engines, Chunked: true}, Pace: pace * float64(engines) / 8}})
		}
	}
	for _, engines := range []int{4, 8, 32} {
		trace := agent.Overlay(engines / 8)
		for _, pace := range []float64{1, 2} {
			settings = append(settings, setting{trace, Run{Fleet: Fleet{Engines: engines, Chunked: true}, Pace: pace * min(float64(engines)/8, 1)}})
		}
	}
	for _, name := range SyntheticNames() {
		trace, err := Synthetic(name)
		if err != nil {
			return nil, err
		}
		settings = append(settings, setting{trace, Run{Fleet: Fleet{Chunked: true}, Pace: 1}})
	}
	settings = append(settings, setting{conversation, Run{Fleet: Fleet{Chunked: true, Mixed: true}, Pace: 1}})

	fmt.Fprint(w, "\n| Trace | Engines | Pace | p90 TTFT | Best other rule | Inter-token | Best other rule |\n|---|---|---|---|---|---|---|\n")
	for _, s := range settings {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		compareRules(w, s.trace, s.run)
	}
	return capacities, closedLoopTable(ctx, w, corpus)
}

func closedLoopTable(ctx context.Context, w io.Writer, corpus string) error {
	sessions, err := Load(filepath.Join(corpus, sessionsPath))
	if err != nil {
		return err
	}
	fmt.Fprint(w, "\n| Load | Rule | Turns a second | Hit rate | p50 TTFT | p90 | p99 |\n|---|---|---|---|---|---|---|\n")
	for _, load := range []float64{0.8, 1.2, 2} {
		for _, rule := range Rules() {
			if err := ctx.Err(); err != nil {
				return err
			}
			r := Virtual(sessions, Run{Rule: rule, ClosedLoop: load})
			fmt.Fprintf(w, "| %g× | %s | %.2f | %s |\n", load, rule, r.TurnsPerSecond, r.cells())
		}
	}
	return nil
}

func (r Result) cells() string {
	return fmt.Sprintf("%.1f%% | %.2f s | %.2f s | %.1f s", 100*r.HitRate, r.TTFTP50, r.TTFTP90, r.TTFTP99)
}

// compareRules writes one row that sets warmpath against the best of the other rules.
func compareRules(w io.Writer, trace *Trace, run Run) {
	var ours, quickest, smoothest Result
	for _, run.Rule = range Rules() {
		r := Virtual(trace, run)
		if run.Rule == Warmpath {
			ours = r
			continue
		}
		if quickest.Rule == "" || r.TTFTP90 < quickest.TTFTP90 {
			quickest = r
		}
		if smoothest.Rule == "" || r.InterToken < smoothest.InterToken {
			smoothest = r
		}
	}
	engines := fmt.Sprint(run.size())
	if run.Mixed {
		engines += " mixed"
	}
	fmt.Fprintf(w, "| %s | %s | %g× | %.2f s | %.2f s (%s) | %.1f ms | %.1f ms (%s) |\n", trace.Name, engines, run.Pace,
		ours.TTFTP90, quickest.TTFTP90, quickest.Rule, 1000*ours.InterToken, 1000*smoothest.InterToken, smoothest.Rule)
}
