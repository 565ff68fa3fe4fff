package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"text/tabwriter"

	"warmpath/bpf/relay"
	"warmpath/bpf/steer"
	"warmpath/daemon/config"
	"warmpath/daemon/doctor"
)

func runDoctor(_ context.Context, e *env, args []string) error {
	flags := newFlags("doctor [--config FILE] [--pid PID] [--json]")
	file := flags.String("config", "", "judge the machine against this configuration `FILE`")
	pid := flags.Int("pid", 0, "examine the running daemon with this `PID` instead of the present process")
	asJSON := flags.Bool("json", false, "print JSON")
	if _, err := e.parse(flags, args, 0); err != nil {
		return err
	}
	subject := doctor.Subject{Proc: os.DirFS("/proc"), Process: "self", Steering: steer.Probe}
	if *file != "" {
		c, err := config.Source{File: *file, Getenv: e.getenv}.Load()
		if err != nil {
			return err
		}
		subject.FastPath, subject.TokenizerCPUs = c.FastPath, c.Tokenizer.CPUs
		if c.KernelRelay {
			subject.Relay = probeRelay
		}
	}
	if *pid != 0 {
		// What this process can load says nothing of that one.
		subject.Process, subject.Steering, subject.Relay = strconv.Itoa(*pid), nil, nil
		if _, err := os.Stat("/proc/" + subject.Process); err != nil {
			return fmt.Errorf("no process %d is visible", *pid)
		}
	}

	findings := doctor.Examine(subject)
	if err := e.printFindings(findings, *asJSON); err != nil {
		return err
	}
	if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Failure }) {
		return errReported
	}
	return nil
}

func probeRelay() error {
	r, err := relay.New(relay.Options{})
	if err == nil {
		r.Close()
	}
	return err
}

func (e *env) printFindings(findings []doctor.Finding, asJSON bool) error {
	if asJSON {
		return e.printJSON(findings)
	}
	table := tabwriter.NewWriter(e.stdout, 0, 0, 2, ' ', 0)
	for _, f := range findings {
		fmt.Fprintf(table, "%s\t%s\t%s\n", f.Level, f.Check, f.Detail)
		if f.Fix != "" {
			fmt.Fprintf(table, "\t\tfix: %s\n", f.Fix)
		}
	}
	return table.Flush()
}
