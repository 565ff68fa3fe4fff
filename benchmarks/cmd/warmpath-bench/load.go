package main

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"time"

	"warmpath/benchmarks/load"
)

func runLoad(ctx context.Context, e *env, args []string) error {
	opts := load.Options{APIKey: os.Getenv("WARMPATH_API_KEY")}
	flags := newFlags("load [FLAGS]    (an API key is read from $WARMPATH_API_KEY)")
	flags.StringVar(&opts.URL, "url", "http://127.0.0.1:8080", "the router or engine")
	flags.StringVar(&opts.Model, "model", "demo", "the model to ask for")
	flags.Float64Var(&opts.Rate, "rate", 10, "requests per second, whether or not answers keep up")
	flags.DurationVar(&opts.Duration, "duration", 10*time.Second, "how long to send for")
	flags.DurationVar(&opts.Timeout, "timeout", 2*time.Minute, "the limit for each request")
	flags.IntVar(&opts.MaxInflight, "max-inflight", 10_000, "drop and count arrivals beyond this many open requests")
	flags.IntVar(&opts.Conversations, "conversations", 32, "conversations open at once")
	flags.IntVar(&opts.Turns, "turns", 8, "requests in each conversation")
	flags.IntVar(&opts.SystemBytes, "system-bytes", 4096, "size of the system prompt that all share")
	flags.IntVar(&opts.TurnBytes, "turn-bytes", 1024, "size of each user message")
	flags.IntVar(&opts.OutputTokens, "output-tokens", 32, "max_tokens of each request")
	flags.BoolVar(&opts.Stream, "stream", true, "stream the answers")
	flags.Uint64Var(&opts.Seed, "seed", 1, "seed of the arrivals and the text; change it to start cold")
	asJSON := flags.Bool("json", false, "print JSON")
	if err := e.parse(flags, args); err != nil {
		return err
	}
	if err := positive(flags, "rate", "duration", "timeout", "max-inflight", "conversations", "turns", "turn-bytes", "output-tokens"); err != nil {
		return err
	}
	if opts.SystemBytes < 0 || max(opts.SystemBytes, opts.TurnBytes) > 256<<20 {
		return usagef("--system-bytes and --turn-bytes must be between 0 and 256 MiB")
	}
	if u, err := url.Parse(opts.URL); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return usagef("--url %q is not like http://127.0.0.1:8080", opts.URL)
	}

	report := load.Run(ctx, opts)
	if !*asJSON {
		report.Print(e.stdout)
	} else if err := e.printJSON(report); err != nil {
		return err
	}
	if report.Failed > 0 {
		return fmt.Errorf("%d requests failed, the first with: %s", report.Failed, report.FirstError)
	}
	return nil
}
