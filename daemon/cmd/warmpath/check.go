package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"warmpath/daemon/check"
	"warmpath/daemon/config"
)

// checkReport is what check --json prints.
type checkReport struct {
	OK bool `json:"ok"`
	// Problems are the configuration's. With any, nothing is probed.
	Problems []config.Problem `json:"problems"`
	Findings []check.Finding  `json:"findings"`
}

func runCheck(ctx context.Context, e *env, args []string) error {
	flags := newFlags("check --config FILE [--no-probe] [--json] [FLAGS of serve]")
	source := e.sourceFlags(flags)
	noProbe := flags.Bool("no-probe", false, "only validate; contact nothing")
	asJSON := flags.Bool("json", false, "print JSON")
	if _, err := e.parse(flags, args, 0); err != nil {
		return err
	}
	if source.File == "" && len(source.Flags.Endpoints) == 0 {
		return usagef("nothing to check; give --config FILE or --endpoint URL")
	}
	report := checkReport{Problems: []config.Problem{}, Findings: []check.Finding{}}
	c, err := source.Load()
	if invalid, ok := errors.AsType[*config.Error](err); ok && *asJSON {
		report.Problems = invalid.Problems
	} else if err != nil {
		return usageIfFlags(err)
	} else if !*noProbe {
		if report.Findings, err = check.Run(ctx, c); err != nil {
			return err
		}
	}
	if c != nil {
		for _, w := range c.Warnings() {
			report.Findings = append(report.Findings, check.Finding{Subject: w.Key, Topic: "auth", Level: check.Note, Detail: w.Message})
		}
	}
	report.OK = len(report.Problems) == 0 && !slices.ContainsFunc(report.Findings, func(f check.Finding) bool { return f.Level == check.Fail })
	if *asJSON {
		err = e.printJSON(report)
	} else {
		err = writeFindings(e.stdout, report.Findings)
	}
	if err == nil && !report.OK {
		return errReported
	}
	return err
}

func writeFindings(w io.Writer, findings []check.Finding) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "The configuration is valid.")
	failed := 0
	for i, f := range findings {
		if i == 0 || findings[i-1].Subject != f.Subject {
			fmt.Fprintf(table, "\n%s\n", plain(f.Subject))
		}
		fmt.Fprintf(table, "  %s\t%s\t%s\n", f.Level, f.Topic, plainWhole(f.Detail))
		if f.Level == check.Fail {
			failed++
		}
	}
	if failed > 0 {
		fmt.Fprintf(table, "\n%d of %d checks failed.\n", failed, len(findings))
	}
	return table.Flush()
}

// plainWhole is plain for a text that must not be shortened.
func plainWhole(text string) (safe string) {
	for piece := range slices.Chunk([]rune(text), maxCellRunes) {
		safe += plain(string(piece))
	}
	return safe
}
