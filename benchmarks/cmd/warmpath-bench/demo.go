package main

import (
	"context"

	"warmpath/benchmarks/demo"
)

func runDemo(ctx context.Context, e *env, args []string) error {
	opts := demo.Options{Out: e.stdout, Log: e.stderr}
	flags := newFlags("demo [FLAGS]")
	flags.StringVar(&opts.Listen, "listen", "127.0.0.1:8080", "where the daemon serves clients")
	flags.StringVar(&opts.AdminListen, "admin-listen", "127.0.0.1:9190", "where it serves its status page and metrics")
	flags.StringVar(&opts.Warmpath, "warmpath", sibling("warmpath"), "the daemon's `program`")
	if err := e.parse(flags, args); err != nil {
		return err
	}
	return demo.Run(ctx, opts)
}
