package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"warmpath/benchmarks/compare/rig"
	"warmpath/benchmarks/replay"
)

// GatewayOptions chooses what is measured behind Envoy. Its Peers are GatewayPeers, and its Cases are GatewayCases.
type GatewayOptions struct {
	Options
	// LLMD is llm-d's picker. Without it, ours is measured beside Envoy alone.
	LLMD string
	// Plaintext turns TLS off between Envoy and every picker.
	Plaintext bool
}

// GatewayCases lists the cases in the order that they run.
func GatewayCases() []Case {
	busy := rig.Load{Connections: 32}
	paced := func(rate float64) rig.Load { return rig.Load{Connections: 32, Rate: rate} }
	costs := []string{envoyAlone, warmpath, noBodies, llmd}
	return []Case{
		{Name: "chat-2k", About: "2 KB chats on 32 busy connections", load: busy, bodyBytes: 2000, peers: costs},
		{Name: "chat-2k-paced", About: "2 KB chats, 200 a second", load: paced(200), bodyBytes: 2000, peers: costs},
		{Name: "chat-100k", About: "100 KB chats on 32 busy connections", load: busy, bodyBytes: 100_000, peers: costs},
		{Name: "chat-100k-paced", About: "100 KB chats, 50 a second", load: paced(50), bodyBytes: 100_000, peers: costs},
		{Name: "events", About: "100 streams at 40 events a second", load: rig.Load{Streams: 100, EventRate: 40}, bodyBytes: 2000, peers: costs},
		{Name: replayCase, About: "a chat trace over eight simulated engines"},
	}
}

// Validate names a case or peer that doesn't exist.
func (o *GatewayOptions) Validate() error {
	var cases []string
	for _, c := range GatewayCases() {
		cases = append(cases, c.Name)
	}
	for _, name := range o.Cases {
		if !slices.Contains(cases, name) {
			return fmt.Errorf("unknown case %q: choose from %s", name, strings.Join(cases, ", "))
		}
	}
	for _, name := range o.Peers {
		if !slices.Contains(GatewayPeers(), name) {
			return fmt.Errorf("unknown picker %q: choose from %s", name, strings.Join(GatewayPeers(), ", "))
		}
	}
	return nil
}

// gatewayRun is one comparison of pickers in progress.
type gatewayRun struct {
	*run
	llmd      string
	plaintext bool
}

// RunGateway measures each picker behind an Envoy of its own, all with the shipped configuration.
func RunGateway(ctx context.Context, opts GatewayOptions) (*GatewayReport, error) {
	if opts.LLMD != "" {
		if err := requireIsolation(); err != nil {
			return nil, err
		}
	}
	r := gatewayRun{&run{Options: opts.Options, programs: map[string]string{}}, opts.LLMD, opts.Plaintext}
	var err error
	if r.dir, err = os.MkdirTemp("", "warmpath-gateway"); err != nil {
		return nil, err
	}
	defer os.RemoveAll(r.dir)
	r.Peers = []string{warmpath}
	if err := r.survey(ctx); err != nil {
		return nil, err
	}
	report := &GatewayReport{Version: 1, Machine: r.report.Machine, Rounds: r.Rounds, Seconds: r.Duration.Seconds(), Plaintext: r.plaintext}
	for _, c := range GatewayCases() {
		if !chosen(r.Cases, c.Name) {
			continue
		}
		fmt.Fprintf(r.Progress, "%s: %s\n", c.Name, c.About)
		peers := slices.DeleteFunc(GatewayPeers(), func(peer string) bool {
			return !chosen(opts.Peers, peer) || !chosen(c.peers, peer) || r.llmd == "" && isLLMD(peer)
		})
		if c.Name == replayCase {
			report.Replay, err = r.replayAll(ctx, peers)
		} else {
			var result GatewayCase
			result, err = r.measureAll(ctx, &c, peers)
			report.Cases = append(report.Cases, result)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", c.Name, err)
		}
	}
	return report, nil
}

// requireIsolation refuses a network namespace that other machines could reach.
func requireIsolation() error {
	interfaces, err := net.Interfaces()
	for _, i := range interfaces {
		if i.Flags&net.FlagUp != 0 && i.Flags&net.FlagLoopback == 0 {
			return fmt.Errorf("llm-d's picker listens on every address, those of %s included; `make bench-gateway` gives it a network namespace", i.Name)
		}
	}
	return err
}

func (r gatewayRun) measureAll(ctx context.Context, c *Case, peers []string) (result GatewayCase, err error) {
	load := c.load
	load.Bodies = c.bodies()
	backend, err := rig.StartBackend(8, load, r.report.RigCPUs)
	if err != nil {
		return result, err
	}
	defer func() { err = errors.Join(err, backend.Close()) }()

	result = GatewayCase{Name: c.Name, About: c.About, Unit: c.unit()}
	var gateways []*gateway
	for _, peer := range peers {
		g, err := r.startGateway(ctx, peer, site{endpoints: backend.Addrs})
		if err != nil {
			return result, fmt.Errorf("%s: %w", peer, err)
		}
		defer g.stop()
		gateways, result.Results = append(gateways, g), append(result.Results, GatewayResult{Peer: peer})
	}
	idle, err := idleUse(ctx, gateways, r.Duration)
	if err != nil {
		return result, err
	}
	// The first round only warms up. The order turns, so that no picker always follows the same one.
	for round := range r.Rounds + 1 {
		for n := range gateways {
			i := (n + round) % len(gateways)
			measured, err := r.measureRound(ctx, gateways[i], backend, idle[i], sleep(ctx, r.Duration))
			if err != nil {
				return result, fmt.Errorf("%s: %w", peers[i], err)
			}
			if result.Results[i].IdleCores = idle[i]; round > 0 {
				result.Results[i].Rounds = append(result.Results[i].Rounds, measured)
			}
		}
	}
	if i := slices.Index(peers, warmpath); i >= 0 && r.ProfileDir != "" {
		ours := &contender{Result: &Result{Peer: "picker"}, process: gateways[i].picker}
		_, err = r.measureRound(ctx, gateways[i], backend, 0, func() error { return r.profile(ctx, c, ours) })
	}
	return result, err
}

// idleUse gives the share of a core that each picker uses without traffic, mostly to scrape the engines.
func idleUse(ctx context.Context, gateways []*gateway, window time.Duration) ([]float64, error) {
	if err := sleep(ctx, window/2)(); err != nil {
		return nil, err
	}
	var before []gatewayReading
	for _, g := range gateways {
		reading, err := g.read()
		if before = append(before, reading); err != nil {
			return nil, err
		}
	}
	err := sleep(ctx, window)()
	cores := make([]float64, len(gateways))
	for i, g := range gateways {
		after, readErr := g.read()
		cores[i], err = (after.picker-before[i].picker).Seconds()/after.at.Sub(before[i].at).Seconds(), cmp.Or(err, readErr)
	}
	return cores, err
}

// measureRound runs the backend's load through g, and observes it for as long as window takes.
func (r gatewayRun) measureRound(ctx context.Context, g *gateway, backend *rig.Backend, idleCores float64, window func() error) (GatewayRound, error) {
	generator, err := rig.StartGenerator(g.addr(), backend, r.report.RigCPUs)
	if err != nil {
		return GatewayRound{}, err
	}
	limited, cancel := context.WithTimeout(ctx, time.Minute+r.Duration)
	defer cancel()
	errSteady := cmp.Or(generator.AwaitSteady(limited), sleep(ctx, settle)())
	generator.Record(true)
	before, errBefore := g.read()
	units := -generator.Units()
	errWindow := window()
	units += generator.Units()
	after, errAfter := g.read()
	generator.Record(false)
	latency, errFinish := generator.Finish(limited)
	if err := cmp.Or(errFinish, errSteady, errBefore, errWindow, errAfter); err != nil {
		return GatewayRound{}, err
	}
	if units == 0 {
		return GatewayRound{}, errors.New("nothing came through")
	}
	seconds, microsEach := after.at.Sub(before.at).Seconds(), 1e6/float64(units)
	return GatewayRound{
		PerSecond:       float64(units) / seconds,
		PickerCPUMicros: ((after.picker - before.picker).Seconds() - idleCores*seconds) * microsEach,
		EnvoyCPUMicros:  (after.envoy - before.envoy).Seconds() * microsEach,
		P50Micros:       1000 * latency.P50,
	}, nil
}

func (r gatewayRun) replayAll(ctx context.Context, peers []string) (*Replay, error) {
	if r.Trace == nil {
		fmt.Fprintln(r.Progress, "skipped: give --trace, or set WARMPATH_CORPUS")
		return nil, nil
	}
	all := &Replay{Trace: r.Trace.Name, Requests: len(r.Trace.Requests), Pace: r.ReplayPace, Speedup: r.ReplaySpeedup}
	for _, peer := range peers {
		result := ReplayResult{Peer: peer, Form: replay.FormChat}
		if err := r.replayOne(ctx, &result); err != nil {
			return nil, fmt.Errorf("%s: %w", peer, err)
		}
		result.Rule = peer
		all.Results = append(all.Results, result)
	}
	return all, nil
}

func (r gatewayRun) replayOne(ctx context.Context, result *ReplayResult) error {
	s, stop, err := r.replaySite(false)
	if err != nil {
		return err
	}
	defer stop()
	g, err := r.startGateway(ctx, result.Peer, s)
	if err != nil {
		return err
	}
	defer g.stop()
	return r.play(ctx, g.envoy.URL, result)
}
