package main

import (
	"context"
	"flag"
	"fmt"
	"net/url"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"warmpath/benchmarks/replay"
)

const (
	routerStartTimeout = 2 * time.Minute
	capacityTitle      = "90th percentile of time to first token"
)

type replayFlags struct {
	trace, rules, suite, plot, form, engineListen string
	copies, requests                              int
	traceModel                                    string
	capacity, fewestEngines, asJSON               bool
	limit, settle                                 time.Duration
	run                                           replay.Run
	// recorded is set if the trace is a daemon's own.
	recorded bool
	sockets  replay.SocketRun
}

func (f *replayFlags) define() *flag.FlagSet {
	flags := newFlags("replay --trace PATH [FLAGS] | --suite CORPUS [--plot FILE]")
	flags.StringVar(&f.trace, "trace", "", "a daemon's log.trace_file, a .jsonl file of requests or conversations, a kv-cache-tester .json file or folder, or synthetic:"+strings.Join(replay.SyntheticNames(), "|"))
	flags.StringVar(&f.traceModel, "trace-model", "", "the model whose requests to play, if a daemon's trace has several")
	flags.StringVar(&f.suite, "suite", "", "print the published tables from the traces in this corpus `folder`")
	flags.Float64Var(&f.run.Pace, "pace", 1, "how many times faster than recorded the requests arrive")
	flags.IntVar(&f.requests, "requests", 0, "play only this many of the first requests (default all)")
	flags.IntVar(&f.copies, "copies", 1, "overlay this many copies of the trace, which share no prefix")
	flags.IntVar(&f.run.Engines, "engines", 8, "size of the fleet")
	flags.IntVar(&f.run.CacheTokens, "cache-tokens", 1_000_000, "size of each engine's cache")
	flags.Float64Var(&f.run.PrefillRate, "prefill-rate", 10_000, "uncached tokens that an engine prefills in a second")
	flags.DurationVar(&f.run.DecodeStep, "decode-step", 25*time.Millisecond, "an engine's time for an output token")
	flags.Float64Var(&f.run.ClosedLoop, "closed-loop", 0, "play conversations turn by turn on chunked engines, as many as fill the fleet's cache `LOAD` times")
	flags.DurationVar(&f.run.Duration, "duration", replay.DefaultDuration, "closed loop: the simulated time, of which the first fifth warms up")
	flags.Uint64Var(&f.run.Seed, "seed", 0, "closed loop: the seed of the conversations' shuffle")
	flags.DurationVar(&f.run.Patience, "patience", 0, "closed loop: clients send a turn again after this long without a first token (default never)")
	flags.BoolVar(&f.run.Chunked, "chunked", false, "chunked prefill, with decode slowed by it and by the batch")
	flags.BoolVar(&f.run.Mixed, "mixed", false, "halve the prefill speed and cache of every second engine")
	flags.BoolVar(&f.asJSON, "json", false, "print JSON")

	flags.StringVar(&f.rules, "rules", "all", fmt.Sprintf("virtual time: a comma-separated list from %v", replay.Rules()))
	flags.IntVar(&f.run.Balancers, "balancers", 1, "virtual time: spread requests at random over this many warmpath schedulers")
	flags.BoolVar(&f.run.Leader, "leader", false, "virtual time: have the --balancers share one leader's scheduler")
	flags.DurationVar(&f.run.PeerLatency, "peer-latency", replay.DefaultPeerLatency, "with --leader: the time from one balancer to another")
	flags.DurationVar(&f.run.LoseLeaderAt, "lose-leader-at", 0, "with --leader: cut the leader off at this time (default never)")
	flags.BoolVar(&f.run.KVEvents, "kv-events", false, "virtual time: give warmpath token ids and KV events")
	flags.BoolVar(&f.run.Blind, "no-metrics", false, "virtual time: give warmpath no engine metrics")
	flags.BoolVar(&f.run.Silent, "no-stream", false, "virtual time: hide first tokens from warmpath")
	flags.Float64Var(&f.run.CacheError, "cache-error", 1, "virtual time: declare to warmpath a cache of this many times the real size")
	flags.Float64Var(&f.run.TokenError, "token-error", 1, "virtual time: have warmpath estimate this many times a prompt's real tokens")
	flags.DurationVar(&f.run.MaxHold, "max-hold", 0, "virtual time: warmpath's longest hold; negative turns late binding off")
	flags.DurationVar(&f.run.MaxCacheWait, "max-cache-wait", 0, "virtual time: warmpath's longest wait for room in a cache; negative never waits")
	flags.IntVar(&f.run.Limit, "endpoint-limit", 0, "virtual time: warmpath's limit on requests in flight per engine (default none)")
	flags.DurationVar(&f.run.QueueTimeout, "queue-timeout", 0, "virtual time: warmpath's longest wait for room under that limit")
	flags.BoolVar(&f.capacity, "capacity", false, "virtual time: from --pace, search for the highest pace that keeps p90 TTFT within --limit")
	flags.BoolVar(&f.fewestEngines, "fewest-engines", false, "virtual time: search for the fewest engines that keep p90 TTFT within --limit")
	flags.DurationVar(&f.limit, "limit", replay.ReferenceLimitSeconds*time.Second, "the p90 TTFT for --capacity and --fewest-engines")
	flags.StringVar(&f.plot, "plot", "", "with --capacity or --suite, write the capacity plot to this SVG `file`")

	flags.StringVar(&f.sockets.URL, "url", "", "play over sockets to this router, or at random to a comma-separated list, instead of in virtual time")
	flags.StringVar(&f.engineListen, "engine-listen", "127.0.0.1:8000", "sockets: serve the fleet from this port up, for the router to front; empty serves none")
	flags.DurationVar(&f.settle, "settle", 5*time.Second, "sockets: time for the router to find every engine, once it has answered")
	flags.IntVar(&f.sockets.Speedup, "speedup", replay.DefaultSpeedup, "sockets: compress time by this factor")
	flags.StringVar(&f.form, "form", "chat", "sockets: send prompts as chat, message (a chat of one), completion or tokens")
	flags.StringVar(&f.sockets.Model, "model", "demo", "sockets: the model to ask for")
	return flags
}

func runReplay(ctx context.Context, e *env, args []string) error {
	var f replayFlags
	flags := f.define()
	if err := e.parse(flags, args); err != nil {
		return err
	}
	if err := positive(flags, "pace", "copies", "engines", "cache-tokens", "balancers", "peer-latency", "limit", "speedup",
		"prefill-rate", "decode-step", "duration", "cache-error", "token-error"); err != nil {
		return err
	}
	switch {
	case (f.trace == "") == (f.suite == ""):
		return usagef("give one of --trace and --suite")
	case f.plot != "" && !f.capacity && f.suite == "":
		return usagef("--plot needs --capacity or --suite")
	case f.sockets.URL != "" && (f.capacity || f.suite != ""):
		return usagef("--capacity and --suite run in virtual time, and can't take --url")
	case f.fewestEngines && (f.capacity || f.suite != "" || f.sockets.URL != "" || f.run.ClosedLoop > 0):
		return usagef("--fewest-engines plays timed requests in virtual time, so it can't take --capacity, --suite, --url or --closed-loop")
	case f.run.Pace < 0.05 || max(f.copies, f.run.Balancers) > 64 || f.run.Engines > replay.MaxEngines || f.run.CacheTokens < 1024 || f.requests < 0:
		return usagef("use --pace from 0.05, --copies and --balancers up to 64, --engines up to 1024, --cache-tokens from 1024, and --requests from 0")
	case !(f.run.ClosedLoop >= 0 && f.run.ClosedLoop <= 100) || f.run.Patience < 0 || f.run.PrefillRate < 1 || max(f.run.CacheError, f.run.TokenError) > 16:
		return usagef("use --closed-loop up to 100, --patience from 0, --prefill-rate from 1, and --cache-error and --token-error up to 16")
	case f.run.ClosedLoop > 0 && (f.capacity || f.copies > 1 || f.requests > 0 || f.run.Pace != 1):
		return usagef("--closed-loop sets the load, so it can't take --capacity, --copies, --requests or --pace")
	case f.run.Patience > 0 && (f.run.ClosedLoop == 0 || f.sockets.URL != ""):
		return usagef("--patience needs --closed-loop, in virtual time")
	case f.run.Leader && f.sockets.URL != "" || f.run.LoseLeaderAt != 0 && (!f.run.Leader || f.run.Balancers < 2 || f.run.LoseLeaderAt < 0):
		return usagef("--leader runs in virtual time, and --lose-leader-at needs it, a positive time and two --balancers or more")
	case f.suite != "":
		capacities, err := replay.Suite(ctx, e.stdout, f.suite)
		if err != nil {
			return err
		}
		return f.writePlot(capacities, replay.ReferenceLimitSeconds)
	}

	trace, err := replay.Reading{Model: f.traceModel, DecodeStep: f.run.DecodeStep}.Load(f.trace)
	if err != nil {
		return err
	}
	switch conversations := len(trace.Conversations) > 0; {
	case conversations && f.run.ClosedLoop == 0:
		return usagef("%s holds conversations without times: play it with --closed-loop LOAD", f.trace)
	case !conversations && f.run.ClosedLoop > 0:
		return usagef("--closed-loop needs a trace with a conversation on each line, and %s holds timed requests", f.trace)
	case f.traceModel != "" && trace.Recording == nil:
		return usagef("--trace-model needs a daemon's log.trace_file, and %s names no models", f.trace)
	case trace.Recording != nil:
		f.recorded = true
		fmt.Fprintln(e.stderr, trace.Recording)
	}
	trace = trace.Overlay(f.copies)
	if f.requests > 0 {
		trace = trace.Head(f.requests)
	}
	if f.sockets.URL != "" {
		return f.overSockets(ctx, e, trace)
	}
	return f.inVirtualTime(ctx, e, trace)
}

func (f *replayFlags) inVirtualTime(ctx context.Context, e *env, trace *replay.Trace) error {
	rules := replay.Rules()
	if f.rules != "all" {
		rules = nil
		for name := range strings.SplitSeq(f.rules, ",") {
			rule, err := replay.ParseRule(strings.TrimSpace(name))
			if err != nil {
				return usagef("--rules: %v", err)
			}
			rules = append(rules, rule)
		}
	}
	if f.fewestEngines {
		return f.sizeFleets(ctx, e, trace, rules)
	}
	var results []replay.Result
	var capacities []replay.Capacity
	for _, f.run.Rule = range rules {
		if err := ctx.Err(); err != nil {
			return err
		}
		if !f.capacity {
			results = append(results, replay.Virtual(trace, f.run))
			continue
		}
		c, err := replay.FindCapacity(ctx, trace, f.run, f.limit.Seconds())
		if err != nil {
			return err
		}
		capacities = append(capacities, c)
		if !f.asJSON {
			fmt.Fprintf(e.stdout, "%-12s %.2f×\n", c.Rule, c.Pace)
		}
	}
	if !f.capacity {
		return f.print(e, results)
	}
	if err := f.writePlot(capacities, f.limit.Seconds()); err != nil || !f.asJSON {
		return err
	}
	return e.printJSON(capacities)
}

func (f *replayFlags) overSockets(ctx context.Context, e *env, trace *replay.Trace) (err error) {
	for router := range strings.SplitSeq(f.sockets.URL, ",") {
		if u, err := url.Parse(router); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			return usagef("--url %q is not like http://127.0.0.1:8080", router)
		}
	}
	if f.sockets.Form, err = replay.ParseForm(f.form); err != nil {
		return usagef("--form: %v", err)
	}
	f.sockets.Pace, f.run.Chunked = f.run.Pace, f.run.Chunked || f.run.ClosedLoop > 0
	if f.engineListen != "" {
		servers, err := replay.StartFleet(f.run.Fleet, f.sockets.Speedup, f.engineListen)
		if err != nil {
			return err
		}
		for _, server := range servers {
			defer server.Close()
			fmt.Fprintln(e.stderr, "engine", server.URL)
		}
	}
	startCtx, cancel := context.WithTimeout(ctx, routerStartTimeout)
	defer cancel()
	if err := replay.AwaitRouter(startCtx, f.sockets); err != nil {
		return err
	}
	select {
	case <-ctx.Done():
	case <-time.After(f.settle):
	}
	var result replay.Result
	if f.run.ClosedLoop > 0 {
		result, err = replay.ClosedOverSockets(ctx, trace, f.run, f.sockets)
	} else {
		result, err = replay.OverSockets(ctx, trace, f.sockets)
	}
	if err != nil {
		return err
	}
	return f.print(e, []replay.Result{result})
}

func (f *replayFlags) writePlot(capacities []replay.Capacity, limitSeconds float64) error {
	if f.plot == "" {
		return nil
	}
	return os.WriteFile(f.plot, replay.Plot(capacityTitle, capacities, limitSeconds), 0o644)
}

// print fails if any request did.
func (f *replayFlags) print(e *env, results []replay.Result) (err error) {
	if f.asJSON {
		err = e.printJSON(results)
	} else {
		table := tabwriter.NewWriter(e.stdout, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "RULE\tREQUESTS\tA SECOND\tHIT RATE\tP50 TTFT\tP90\tP99\tINTER-TOKEN")
		for _, r := range results {
			fmt.Fprintf(table, "%s\t%d\t%.2f\t%.1f%%\t%.2f s\t%.2f s\t%.2f s\t%.1f ms\n",
				r.Rule, r.Requests, r.TurnsPerSecond, 100*r.HitRate, r.TTFTP50, r.TTFTP90, r.TTFTP99, 1000*r.InterToken)
		}
		err = table.Flush()
		if f.recorded {
			printGain(e.stdout, results)
		}
	}
	for _, r := range results {
		if r.Failed > 0 {
			return fmt.Errorf("%d requests failed under %s, the first with: %s", r.Failed, r.Rule, r.FirstError)
		}
	}
	return err
}
