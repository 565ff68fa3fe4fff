package compare

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"warmpath/benchmarks/replay"
)

// Replay is what a trace did through each router. Each has a fresh fleet, and plays once.
type Replay struct {
	Trace    string         `json:"trace"`
	Requests int            `json:"requests"`
	Pace     float64        `json:"pace"`
	Speedup  int            `json:"speedup"`
	Results  []ReplayResult `json:"results"`
}

// ReplayResult is one router's replay.
type ReplayResult struct {
	Peer  string      `json:"peer"`
	Form  replay.Form `json:"form"`
	Error string      `json:"error,omitempty"`
	// Busy is the share of the CPUs that was in use. Near 1, the machine and not the routing decides latency.
	Busy float64 `json:"busy"`
	replay.Result
}

// bestForm is the request form in which the peer finds prefixes best.
func bestForm(peer string) replay.Form {
	switch peer {
	case vllmRouter, kvAware:
		return replay.FormTokens // given text, it has every engine tokenize it, and gives up after a second
	case smg:
		return replay.FormCompletion
	}
	return replay.FormChat
}

func (r *run) replayTrace(ctx context.Context, c *Case) error {
	if r.Trace == nil {
		fmt.Fprintln(r.Progress, "skipped: give --trace, or set WARMPATH_CORPUS")
		return nil
	}
	r.report.Replay = &Replay{Trace: r.Trace.Name, Requests: len(r.Trace.Requests), Pace: r.ReplayPace, Speedup: r.ReplaySpeedup}
	for _, peer := range r.peersOf(c) {
		result := ReplayResult{Peer: peer, Form: cmp.Or(r.ReplayForm, bestForm(peer))}
		if err := r.replayThrough(ctx, &result); err != nil {
			result.Error = err.Error()
		}
		result.Rule = peer
		r.report.Replay.Results = append(r.report.Replay.Results, result)
	}
	return nil
}

// replaySite starts the fleet for one replay. stop closes it.
func (r *run) replaySite(publishes bool) (s site, stop func(), err error) {
	fleet, err := replay.StartFleet(replay.Fleet{Publishes: publishes}, r.ReplaySpeedup, "")
	if err != nil {
		return s, nil, err
	}
	s.speedup = r.ReplaySpeedup
	for _, server := range fleet {
		s.endpoints = append(s.endpoints, server.Addr)
		if p := server.Publisher(0); p != nil {
			s.publishers = append(s.publishers, p.Options)
		}
	}
	return s, func() {
		for _, server := range fleet {
			server.Close()
		}
	}, nil
}

// play sends the trace to a router that has just started.
func (r *run) play(ctx context.Context, url string, result *ReplayResult) (err error) {
	// A router serves as soon as it knows one engine. This leaves it time to find the others.
	if err := sleep(ctx, time.Second)(); err != nil {
		return err
	}
	result.Busy, err = r.busyShare(func() (err error) {
		result.Result, err = replay.OverSockets(ctx, r.Trace, replay.SocketRun{URL: url, Form: result.Form, Pace: r.ReplayPace, Speedup: r.ReplaySpeedup})
		return err
	})
	return err
}

func (r *run) replayThrough(ctx context.Context, result *ReplayResult) error {
	s, stop, err := r.replaySite(result.Peer == kvAware)
	if err != nil {
		return err
	}
	defer stop()
	p, err := r.start(ctx, result.Peer, s)
	if err != nil {
		return err
	}
	defer p.stop()
	if err := r.play(ctx, "http://"+p.addr(), result); err != nil || result.Peer != kvAware {
		return err
	}
	// With an empty index it would balance by load alone, and say nothing.
	metrics, err := p.getAdmin(ctx, "/metrics")
	if err == nil && sumSeries(metrics, `vllm_router_kv_placement_lookups_total{result="hit"}`) == 0 {
		return fmt.Errorf("%w: no lookup found a block from the engines' KV events", errInactive)
	}
	return err
}

func (r *Replay) print(w io.Writer) {
	fmt.Fprintf(w, "\n%s: %d requests of %s at %g× pace, played once in time compressed %d×\n", replayCase, r.Requests, r.Trace, r.Pace, r.Speedup)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\tform\thit rate\tTTFT p50 s\tp90 s\tp99 s\tCPUs busy\tfailed")
	for _, result := range r.Results {
		if result.Error != "" {
			fmt.Fprintf(table, "%s\t%s\t%s\n", result.Peer, result.Form, result.Error)
			continue
		}
		fmt.Fprintf(table, "%s\t%s\t%.1f%%\t%.2f\t%.2f\t%.2f\t%.0f%%\t%d %s\n", result.Peer, result.Form, 100*result.HitRate,
			result.TTFTP50, result.TTFTP90, result.TTFTP99, 100*result.Busy, result.Failed, result.FirstError)
	}
	table.Flush()
}
