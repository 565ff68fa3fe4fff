package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"text/tabwriter"

	"warmpath/benchmarks/replay"
)

// printGain sets warmpath beside round robin, if both were played.
func printGain(w io.Writer, results []replay.Result) {
	find := func(rule replay.Rule) int {
		return slices.IndexFunc(results, func(r replay.Result) bool { return r.Rule == string(rule) })
	}
	i, j := find(replay.Warmpath), find(replay.RoundRobin)
	if i < 0 || j < 0 {
		return
	}
	ours, theirs := results[i], results[j]
	fmt.Fprintf(w, "\nOn these simulated engines, warmpath prefills %.2f times the tokens that round robin does, and p90 TTFT is %.2f s against %.2f s.\n",
		(1-ours.HitRate)/(1-theirs.HitRate), ours.TTFTP90, theirs.TTFTP90)
}

// sizeFleets prints the fewest engines that each rule needs.
func (f *replayFlags) sizeFleets(ctx context.Context, e *env, trace *replay.Trace, rules []replay.Rule) error {
	var sizings []replay.Sizing
	for _, f.run.Rule = range rules {
		s, err := replay.FewestEngines(ctx, trace, f.run, f.limit.Seconds())
		if err != nil {
			return err
		}
		sizings = append(sizings, s)
	}
	if f.asJSON {
		return e.printJSON(sizings)
	}
	table := tabwriter.NewWriter(e.stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "RULE\tENGINES FOR A P90 OF %g S\tHIT RATE\tP90 TTFT\n", f.limit.Seconds())
	for _, s := range sizings {
		engines := strconv.Itoa(s.Engines)
		if s.Engines == 0 {
			engines = "no number; at best:"
		}
		fmt.Fprintf(table, "%s\t%s\t%.1f%%\t%.2f s\n", s.Rule, engines, 100*s.Result.HitRate, s.Result.TTFTP90)
	}
	return table.Flush()
}
