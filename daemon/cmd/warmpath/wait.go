package main

import (
	"context"
	"flag"
	"fmt"
	"time"

	"warmpath/daemon/admin/api"
)

const (
	waitPoll = 250 * time.Millisecond
	// waitPatience is how many polls in a row may go unanswered, as they do over a restart.
	waitPatience = 40
)

// waiting holds a command's --wait and --timeout.
type waiting struct {
	wait    bool
	timeout time.Duration
}

func waitFlags(flags *flag.FlagSet, usage string) *waiting {
	w := new(waiting)
	flags.BoolVar(&w.wait, "wait", false, usage)
	flags.DurationVar(&w.timeout, "timeout", 0, "with --wait, exit 1 after this `DURATION`; the change stays")
	return w
}

func (w *waiting) check() error {
	if w.timeout < 0 || w.timeout > 0 && !w.wait {
		return usagef("--timeout takes a positive duration, and needs --wait")
	}
	return nil
}

// until polls the endpoints until look is done with them. left says what holds if the wait is given up.
func (w *waiting) until(ctx context.Context, client *api.Client, left string, look func([]api.Endpoint) (bool, error)) error {
	if w.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, w.timeout, fmt.Errorf("%s passed", w.timeout))
		defer cancel()
	}
	for unanswered := 0; ; {
		select {
		case <-ctx.Done():
			return fmt.Errorf("stopped waiting, and %s: %w", left, context.Cause(ctx))
		case <-time.After(waitPoll):
		}
		all, err := client.Endpoints(ctx)
		if err != nil {
			if unanswered++; unanswered >= waitPatience {
				return err
			}
			continue
		}
		unanswered = 0
		if done, err := look(all); done || err != nil {
			return err
		}
	}
}
