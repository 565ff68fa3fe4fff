package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"warmpath/benchmarks/compare"
	"warmpath/benchmarks/replay"
)

func splitInto(list *[]string) func(string) error {
	return func(value string) error {
		*list = append(*list, strings.Split(value, ",")...)
		return nil
	}
}

// sibling returns the path of a program that was built beside this one.
func sibling(name string) string {
	self, err := os.Executable()
	if err != nil {
		return name
	}
	return filepath.Join(filepath.Dir(self), name)
}

func runCompare(ctx context.Context, e *env, args []string) error {
	opts := compare.Options{Progress: e.stderr}
	var cases strings.Builder
	for _, c := range compare.Cases() {
		fmt.Fprintf(&cases, "\n  %-19s%s", c.Name, c.About)
	}
	flags := newFlags("compare [FLAGS]")
	flags.Func("cases", "a comma-separated `list` (default all):"+cases.String(), splitInto(&opts.Cases))
	flags.Func("peers", "a comma-separated `list` (default all): "+strings.Join(compare.Peers(), ", "), splitInto(&opts.Peers))
	flags.IntVar(&opts.Rounds, "rounds", 3, "measurements of each peer in each case")
	flags.DurationVar(&opts.Duration, "duration", time.Second, "length of each measurement")
	flags.BoolVar(&opts.Pin, "pin", true, "give the proxy the upper half of the CPUs, and the load the rest")
	flags.StringVar(&opts.Warmpath, "warmpath", sibling("warmpath"), "the daemon's `program`")
	flags.Func("warmpath-arg", "an `argument` to add to warmpath serve; repeatable", appendTo(&opts.WarmpathArgs))
	flags.StringVar(&opts.Baseline, "baseline", "", "another build of the daemon to measure beside it")
	flags.StringVar(&opts.PeerDir, "peer-dir", "", "a `folder` to search for peers before $PATH")
	flags.StringVar(&opts.Tokenizer, "tokenizer", "", "a model `folder` for exact-100k (default the demo's)")
	trace := flags.String("trace", "", "the `trace` to replay (default $WARMPATH_CORPUS/traces/mooncake-conversation.jsonl)")
	requests := flags.Int("replay-requests", 1200, "how many of its requests to play; 0 is all")
	flags.Float64Var(&opts.ReplayPace, "replay-pace", 2, "how many times faster than recorded they arrive")
	flags.IntVar(&opts.ReplaySpeedup, "replay-speedup", 10, "how many times to compress time")
	flags.Func("replay-form", "one request `form` for every router: chat, message, completion or tokens (default: the best for each)", func(name string) (err error) {
		opts.ReplayForm, err = replay.ParseForm(name)
		return err
	})
	out := flags.String("out", "", "a `folder` for compare.json, compare.txt, compare.md and compare.svg")
	profile := flags.Bool("profile", false, "also leave warmpath's CPU profile for each case in --out")
	asJSON := flags.Bool("json", false, "print JSON")
	if err := e.parse(flags, args); err != nil {
		return err
	}
	if err := errors.Join(positive(flags, "rounds", "duration", "replay-pace", "replay-speedup"), opts.Validate()); err != nil {
		return usagef("%v", err)
	}
	if *profile {
		if opts.ProfileDir = *out; *out == "" {
			return usagef("--profile needs --out")
		}
	}
	if *out != "" {
		if err := os.MkdirAll(*out, 0o755); err != nil {
			return err
		}
	}

	var err error
	if opts.Trace, err = conversationTrace(*trace, *requests); err != nil {
		return err
	}

	report, err := compare.Run(ctx, opts)
	if err != nil {
		return err
	}
	if *asJSON {
		err = e.printJSON(report)
	} else {
		report.Print(e.stdout)
	}
	if *out != "" {
		err = errors.Join(err, saveReport(report, *out))
	}
	return errors.Join(err, report.Err())
}

func saveReport(report *compare.Report, dir string) error {
	var table bytes.Buffer
	report.Print(&table)
	document, err := json.MarshalIndent(report, "", "  ")
	for name, content := range map[string][]byte{
		"compare.json": document, "compare.txt": table.Bytes(), "compare.md": report.Markdown(), "compare.svg": report.Plot(),
	} {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), content, 0o644))
	}
	return err
}
