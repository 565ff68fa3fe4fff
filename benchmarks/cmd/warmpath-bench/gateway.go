package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"warmpath/benchmarks/compare"
	"warmpath/benchmarks/replay"
)

func runGateway(ctx context.Context, e *env, args []string) error {
	opts := compare.GatewayOptions{Options: compare.Options{Progress: e.stderr}}
	var cases strings.Builder
	for _, c := range compare.GatewayCases() {
		fmt.Fprintf(&cases, "\n  %-17s%s", c.Name, c.About)
	}
	flags := newFlags("gateway [FLAGS]")
	flags.Func("cases", "a comma-separated `list` (default all):"+cases.String(), splitInto(&opts.Cases))
	flags.Func("pickers", "a comma-separated `list` (default all): "+strings.Join(compare.GatewayPeers(), ", "), splitInto(&opts.Peers))
	flags.StringVar(&opts.Warmpath, "warmpath", sibling("warmpath"), "the daemon's `program`")
	flags.StringVar(&opts.LLMD, "llm-d", "", "llm-d's picker `program`, which needs a network namespace with only loopback")
	flags.BoolVar(&opts.Plaintext, "plaintext", false, "no TLS between Envoy and the pickers")
	flags.BoolVar(&opts.Pin, "pin", true, "give the picker the upper half of the CPUs, and Envoy and the load the rest")
	flags.IntVar(&opts.Rounds, "rounds", 5, "measurements of each picker in each case")
	flags.DurationVar(&opts.Duration, "duration", time.Second, "length of each measurement")
	flags.StringVar(&opts.ProfileDir, "profile-dir", "", "a `folder` for warmpath's CPU profile in each case")
	trace := flags.String("trace", "", "the `trace` to replay (default $WARMPATH_CORPUS/traces/mooncake-conversation.jsonl)")
	requests := flags.Int("replay-requests", 1200, "how many of its requests to play; 0 is all")
	flags.Float64Var(&opts.ReplayPace, "replay-pace", 2, "how many times faster than recorded they arrive")
	flags.IntVar(&opts.ReplaySpeedup, "replay-speedup", 10, "how many times to compress time")
	asJSON := flags.Bool("json", false, "print JSON")
	if err := e.parse(flags, args); err != nil {
		return err
	}
	if err := errors.Join(positive(flags, "rounds", "duration", "replay-pace", "replay-speedup"), opts.Validate()); err != nil {
		return usagef("%v", err)
	}
	var err error
	if opts.Trace, err = conversationTrace(*trace, *requests); err != nil {
		return err
	}
	if opts.LLMD == "" {
		fmt.Fprintln(e.stderr, "llm-d's picker is left out: give --llm-d")
	}
	report, err := compare.RunGateway(ctx, opts)
	if err != nil {
		return err
	}
	if *asJSON {
		return e.printJSON(report)
	}
	report.Print(e.stdout)
	return nil
}

// conversationTrace loads the first requests of a trace, by default the corpus's. Without either it is nil.
func conversationTrace(path string, requests int) (*replay.Trace, error) {
	if corpus := os.Getenv("WARMPATH_CORPUS"); path == "" && corpus != "" {
		path = filepath.Join(corpus, "traces", "mooncake-conversation.jsonl")
	}
	if path == "" {
		return nil, nil
	}
	trace, err := replay.Load(path)
	if err != nil || requests <= 0 {
		return trace, err
	}
	return trace.Head(requests), nil
}
