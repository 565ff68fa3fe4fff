package compare

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

// A row of the published tables is one figure of one case.
type row struct{ label, name, key string }

// Markdown returns the tables of docs/performance.md. It leaves out what the run didn't measure.
func (r *Report) Markdown() []byte {
	var page bytes.Buffer
	others := []string{warmpath, haproxy, nginx, smg, vllmRouter}
	r.table(&page, "Process CPU, µs", others, []row{
		{"A whole turn: 20 KB in, 400 events out", "turn", processCPU},
		{"An evenly spaced event", "events-even", processCPU},
		{"An event in a burst", "events-burst", processCPU},
		{"A 2 KB request at peak rate", "chat-2k", processCPU},
		{"The same at 1,000 a second", "chat-2k-paced", processCPU},
		{"A 100 KB request at peak rate", "chat-100k", processCPU},
		{"The same at 200 a second", "chat-100k-paced", processCPU},
		{"A warm 100 KB chat, which warmpath tokenizes", "exact-100k", processCPU},
		{"The same, when each request waits for its ids", "exact-100k-waited", processCPU},
	})
	r.table(&page, "Latency, rate and memory", others, []row{
		{"Added p50 of an event in a turn, µs", "turn", addedP50},
		{"Added p50 of a 2 KB request at 1,000 a second, µs", "chat-2k-paced", addedP50},
		{"Peak rate of 2 KB requests, a second", "chat-2k", perSecond},
		{"Resident under that load, MB", "chat-2k", memory},
		{"Resident for each of 5,000 streams, KB", "streams-5000", perStream},
	})
	r.table(&page, "An evenly spaced event, µs", []string{kernel, warmpath, haproxy}, []row{
		{"Process CPU", "events-even", processCPU},
		{"Added system CPU", "events-even", systemCPU},
		{"Added p50", "events-even", addedP50},
	})
	if r.Replay != nil {
		r.Replay.table(&page)
	}
	return page.Bytes()
}

// table has a column for each peer, and last the ratio of the first to the first other proxy that took part.
func (r *Report) table(page *bytes.Buffer, heading string, peers []string, rows []row) {
	rows = slices.DeleteFunc(rows, func(row row) bool { return r.series(row.name, peers[0], row.key) == nil })
	if len(rows) == 0 {
		return
	}
	fmt.Fprintf(page, "| %s | %s | %s ÷ %s |\n|%s\n", heading, strings.Join(peers, " | "), peers[0], haproxy, strings.Repeat("---|", len(peers)+2))
	for _, row := range rows {
		cells, ratio := []string{row.label}, ""
		for _, peer := range peers {
			values := r.series(row.name, peer, row.key)
			cells = append(cells, median(values))
			if values != nil && !isOurs(peer) && ratio == "" {
				ratio = ratios(r.series(row.name, peers[0], row.key), values).String()
				if peer != haproxy {
					ratio += " of " + peer
				}
			}
		}
		fmt.Fprintf(page, "| %s | %s |\n", strings.Join(cells, " | "), ratio)
	}
	page.WriteByte('\n')
}

const withinNoise = "within noise"

// median prints a cost to three digits.
func median(values []float64) string {
	if values == nil {
		return ""
	}
	if cost(values).noise {
		return withinNoise
	}
	value := spreadOf(values).Median
	if value < 1000 {
		return brief(value)
	}
	step := math.Pow10(int(math.Log10(value)) - 2)
	return humanize.Comma(int64(math.Round(value/step) * step))
}

func (e estimate) String() string {
	if e.rounds == nil {
		return withinNoise
	}
	s := spreadOf(e.rounds)
	return fmt.Sprintf("%s (%s to %s)", brief(s.Median), brief(s.Min), brief(s.Max))
}

func (r *Replay) table(page *bytes.Buffer) {
	page.WriteString("| Router | Request form | Hit rate | p50 TTFT | p90 | p99 | Failed |\n|---|---|---|---|---|---|---|\n")
	for _, result := range r.Results {
		if result.Error == "" {
			fmt.Fprintf(page, "| %s | %s | %.1f%% | %.2f s | %.2f s | %.1f s | %d |\n", result.Peer, result.Form, 100*result.HitRate,
				result.TTFTP50, result.TTFTP90, result.TTFTP99, result.Failed)
		}
	}
}
