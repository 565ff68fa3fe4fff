package compare

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
)

// GatewayReport is what RunGateway measured.
type GatewayReport struct {
	Version   int           `json:"version"`
	Machine   string        `json:"machine"`
	Rounds    int           `json:"rounds"`
	Seconds   float64       `json:"seconds"`
	Plaintext bool          `json:"plaintext"`
	Cases     []GatewayCase `json:"cases"`
	Replay    *Replay       `json:"replay,omitempty"`
}

// GatewayCase is one load through each picker.
type GatewayCase struct {
	Name    string          `json:"name"`
	About   string          `json:"about"`
	Unit    string          `json:"unit"`
	Results []GatewayResult `json:"results"`
}

// GatewayResult is one picker within a case.
type GatewayResult struct {
	Peer string `json:"peer"`
	// IdleCores is the share of a core that it used without traffic.
	IdleCores float64        `json:"idle_cores"`
	Rounds    []GatewayRound `json:"rounds"`
}

// GatewayRound is one measurement, for each of the case's units. The picker's idle use is taken off its CPU.
type GatewayRound struct {
	PerSecond       float64 `json:"per_second"`
	PickerCPUMicros float64 `json:"picker_cpu_us"`
	EnvoyCPUMicros  float64 `json:"envoy_cpu_us"`
	P50Micros       float64 `json:"p50_us"`
}

func (r *GatewayResult) spread(of func(round int, measured GatewayRound) float64) Spread {
	var values []float64
	for i, round := range r.Rounds {
		values = append(values, of(i, round))
	}
	return spreadOf(values)
}

// Print writes the tables. A figure is the median of the rounds, with their range.
func (r *GatewayReport) Print(w io.Writer) {
	fmt.Fprintf(w, "%s; %d rounds of %g s; TLS to the pickers: %t\n", r.Machine, r.Rounds, r.Seconds, !r.Plaintext)
	for _, c := range r.Cases {
		c.print(w)
	}
	if r.Replay != nil {
		r.Replay.print(w)
	}
}

func (c *GatewayCase) print(w io.Writer) {
	fmt.Fprintf(w, "\n%s: %s; for each %s\n", c.Name, c.About, c.Unit)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\tpicker CPU µs\t÷ llm-d's\tEnvoy CPU µs\tp50 µs\ta second\tidle, % of a core")
	rival := slices.IndexFunc(c.Results, func(r GatewayResult) bool { return r.Peer == llmd })
	for _, r := range c.Results {
		picker, ratio, idle := "-", "-", "-"
		if r.Peer != envoyAlone {
			picker, idle = r.spread(func(_ int, m GatewayRound) float64 { return m.PickerCPUMicros }).String(), fmt.Sprintf("%.1f", 100*r.IdleCores)
		}
		if isOurs(r.Peer) && rival >= 0 {
			ratio = r.spread(func(i int, m GatewayRound) float64 {
				return m.PickerCPUMicros / c.Results[rival].Rounds[i].PickerCPUMicros
			}).String()
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", r.Peer, picker, ratio,
			r.spread(func(_ int, m GatewayRound) float64 { return m.EnvoyCPUMicros }),
			r.spread(func(_ int, m GatewayRound) float64 { return m.P50Micros }),
			r.spread(func(_ int, m GatewayRound) float64 { return m.PerSecond }), idle)
	}
	table.Flush()
}
