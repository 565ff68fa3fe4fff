package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"golang.org/x/sys/unix"

	"warmpath/daemon/admin/api"
)

const (
	shownDecisions = 8
	maxCellRunes   = 160
	clearScreen    = "\x1b[H\x1b[2J"
)

func runStatus(ctx context.Context, e *env, args []string) error {
	flags := newFlags("status [--watch] [--json]")
	connect := e.adminFlags(flags)
	watch := flags.Bool("watch", false, "refresh until interrupted")
	interval := flags.Duration("interval", time.Second, "`DURATION` between refreshes")
	asJSON := flags.Bool("json", false, "print JSON; with --watch, one document a line")
	if _, err := e.parse(flags, args, 0); err != nil {
		return err
	}
	if *interval <= 0 {
		return usagef("--interval must be positive")
	}
	client, err := connect()
	if err != nil {
		return err
	}
	if *watch {
		return watchStatus(ctx, e, client, *interval, *asJSON)
	}
	status, err := client.Status(ctx)
	if err != nil {
		return err
	}
	if *asJSON {
		return e.printJSON(status)
	}
	return writeStatus(e.stdout, status)
}

// watchStatus outlasts a restart of the daemon, but not a wrong address or token.
func watchStatus(ctx context.Context, e *env, client *api.Client, interval time.Duration, asJSON bool) error {
	for first := true; ; first = false {
		status, err := client.Status(ctx)
		var screen bytes.Buffer
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil && first:
			return err
		case err != nil:
			fmt.Fprintf(e.stderr, "%s %v\n", time.Now().Format(time.TimeOnly), err)
		case asJSON:
			_ = json.NewEncoder(&screen).Encode(status)
		default:
			if isTerminal(e.stdout) {
				screen.WriteString(clearScreen)
			}
			_ = writeStatus(&screen, status)
			screen.WriteByte('\n')
		}
		if _, err := screen.WriteTo(e.stdout); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(interval):
		}
	}
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	_, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS)
	return err == nil
}

func writeStatus(w io.Writer, s *api.Status) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	// Every value goes through row, so none can move the cursor or forge a line.
	row := func(cells ...any) {
		texts := make([]string, len(cells))
		for i, cell := range cells {
			texts[i] = cmp.Or(plain(fmt.Sprint(cell)), "-")
		}
		fmt.Fprintln(table, strings.Join(texts, "\t"))
	}
	section := func(rows int, heading string) {
		if rows > 0 {
			fmt.Fprint(table, "\n", heading, "\n")
		}
	}

	ready, steering := "ready", "steering on"
	if !s.Ready {
		ready = because("NOT READY", s.Reason)
	}
	if !s.FastPath.Steering {
		steering = because("steering off", s.FastPath.Reason)
	}
	row(fmt.Sprintf("warmpath %s on %s, process %d, up %s", s.Version, s.Listen, s.PID, time.Since(s.Started).Round(time.Second)))
	row(fmt.Sprintf("%s, policy %s, %d queued, %s", ready, s.Policy, s.Queued, steering))
	if s.CacheWaiting > 0 {
		row(cacheShortage(s.CacheWaiting, s.CacheMissingTokens))
	}
	if s.Picker != nil {
		row("endpoint picker on " + s.Picker.Listen)
	}
	if s.ReloadError != "" {
		row("the last reload was refused: " + s.ReloadError)
	}

	section(len(s.Endpoints), "ENDPOINT\tMODELS\tOPEN\tRUNNING\tWAITING\tKV\tREQUESTS\tHIT\tTTFT P50\tP90\tSTATE")
	for _, e := range s.Endpoints {
		var running, waiting, kv, p50, p90 any = "", "", "", "", ""
		if e.Load != nil {
			running, waiting, kv = e.Load.Running, e.Load.Waiting, percent(&e.Load.KVUsage)
		}
		if e.TTFT != nil {
			p50, p90 = millis(e.TTFT.P50Millis), millis(e.TTFT.P90Millis)
		}
		open := fmt.Sprint(e.Inflight)
		if e.InflightElsewhere > 0 {
			open += fmt.Sprint("+", e.InflightElsewhere)
		}
		row(e.ID, strings.Join(e.Models, ","), open, running, waiting, kv, e.Requests, percent(e.HitRate), p50, p90, because(e.State, e.Reason))
	}
	for _, url := range s.Drained {
		if !slices.ContainsFunc(s.Endpoints, func(e api.Endpoint) bool { return e.URL == url }) {
			row(url + " is drained, and not in the fleet at present")
		}
	}

	followed := slices.DeleteFunc(slices.Clone(s.Endpoints), func(e api.Endpoint) bool { return e.KVEvents == "" })
	section(len(followed), "KV EVENTS FROM\tSTATE")
	for _, e := range followed {
		row(e.ID, e.KVEvents)
	}

	section(len(s.Tokenizers), "TOKENIZER\tOUTCOMES\tFAST ENCODER\tSTATE")
	for _, t := range s.Tokenizers {
		var outcomes []string
		for _, outcome := range slices.Sorted(maps.Keys(t.Outcomes)) {
			if n := t.Outcomes[outcome]; n > 0 {
				outcomes = append(outcomes, fmt.Sprint(outcome, "=", n))
			}
		}
		row(t.Model, strings.Join(outcomes, " "), because(t.FastEncoder, t.FastEncoderReason), because(t.State, t.Reason))
	}
	for _, e := range s.Endpoints {
		for _, model := range slices.Sorted(maps.Keys(e.Tokenizers)) {
			if a := e.Tokenizers[model]; a.Verdict == api.VerdictDiffers {
				row(because(e.ID+" tokenizes "+model+" differently", a.Detail))
			}
		}
	}

	section(len(s.Discovery), "DISCOVERY\tNAME\tENDPOINTS\tSTATE")
	for _, source := range s.Discovery {
		state := "current"
		if source.Error != "" {
			state = because("last known", source.Error)
		}
		row(source.Kind, source.Name, source.Endpoints, state)
	}

	writePeers(s.Peers, section, row)

	section(len(s.Recent), "TIME\tREQUEST\tMODEL\tENDPOINT\tAFFINITY\tPROMPT\tPREDICTED\tCACHED\tTTFT\tSTATUS")
	for _, d := range s.Recent[:min(len(s.Recent), shownDecisions)] {
		var cached any = ""
		if d.CachedTokens != nil {
			cached = *d.CachedTokens
		}
		row(d.Time.Local().Format(time.TimeOnly), d.RequestID, d.Model, d.Endpoint, d.Affinity, d.PromptTokens, d.PredictedTokens, cached, millis(d.TTFTMillis), d.Status)
	}
	return table.Flush()
}

func because(state, reason string) string {
	if reason == "" {
		return state
	}
	return state + " (" + reason + ")"
}

func percent(share *float64) string {
	if share == nil {
		return ""
	}
	return fmt.Sprintf("%.0f%%", 100**share)
}

func millis(ms float64) string {
	switch {
	case ms == 0:
		return ""
	case ms < 10:
		return fmt.Sprintf("%.1fms", ms)
	case ms < 1000:
		return fmt.Sprintf("%.0fms", ms)
	}
	return fmt.Sprintf("%.1fs", ms/1000)
}

// plain makes text from an engine or a client safe for a terminal.
func plain(text string) string {
	runes := []rune(text)
	if len(runes) > maxCellRunes {
		runes = append(runes[:maxCellRunes], '…')
	}
	for i, r := range runes {
		if unicode.IsSpace(r) {
			runes[i] = ' '
		} else if !unicode.IsPrint(r) {
			runes[i] = unicode.ReplacementChar
		}
	}
	return string(runes)
}
