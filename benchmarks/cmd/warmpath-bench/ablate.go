package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"warmpath/benchmarks/replay"
)

func runAblate(ctx context.Context, e *env, args []string) error {
	flags := newFlags("ablate [--corpus FOLDER] [--terms LIST] [--requests N] [--json]")
	corpus := flags.String("corpus", "", "also play the recorded traces in this corpus `folder`")
	list := flags.String("terms", "all", fmt.Sprintf("what to turn off, one at a time: a comma-separated list from %v", replay.Terms()))
	requests := flags.Int("requests", 0, "play only this many of the first requests of each open loop (default all)")
	asJSON := flags.Bool("json", false, "print JSON")
	if err := e.parse(flags, args); err != nil {
		return err
	}
	if *requests < 0 {
		return usagef("use --requests from 0")
	}
	terms := replay.Terms()
	if *list != "all" {
		terms = nil
		for name := range strings.SplitSeq(*list, ",") {
			i := slices.IndexFunc(replay.Terms(), func(term string) bool { return strings.EqualFold(term, strings.TrimSpace(name)) })
			if i < 0 {
				return usagef("--terms: unknown term %q: use one of %v", name, replay.Terms())
			}
			terms = append(terms, replay.Terms()[i])
		}
	}
	scenarios, err := replay.Scenarios(*corpus)
	if err != nil {
		return err
	}
	for i, s := range scenarios {
		if *requests > 0 && s.Run.ClosedLoop == 0 {
			scenarios[i].Trace = s.Trace.Head(*requests)
		}
	}
	ablations, err := replay.Ablate(ctx, scenarios, terms)
	if err != nil {
		return err
	}
	if *asJSON {
		return e.printJSON(ablations)
	}
	replay.WriteAblations(e.stdout, scenarios, ablations)
	return nil
}
