package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"strings"
	"testing"

	"warmpath/benchmarks/load"
)

func runCommand(t *testing.T, args ...string) (status int, stdout, stderr string) {
	t.Helper()
	var out, errs bytes.Buffer
	return run(t.Context(), &env{&out, &errs}, args), out.String(), errs.String()
}

// background runs a command until the test ends, and returns its output as it comes.
func background(t *testing.T, args ...string) *bufio.Scanner {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	reader, writer := io.Pipe()
	var stderr bytes.Buffer
	status := make(chan int)
	go func() {
		code := run(ctx, &env{writer, &stderr}, args)
		writer.Close()
		status <- code
	}()
	t.Cleanup(func() {
		cancel()
		reader.Close()
		if code := <-status; code != 0 {
			t.Errorf("%v: status %d: %s", args, code, &stderr)
		}
	})
	return bufio.NewScanner(reader)
}

func TestLoadAgainstEngine(t *testing.T) {
	lines := background(t, "engine", "--listen", "127.0.0.1:0", "--model", "m", "--decode-step", "1ms", "--fault", `{"status":503,"count":1}`)
	lines.Scan()
	status, stdout, stderr := runCommand(t, "load", "--url", lines.Text(), "--model", "m", "--rate", "50", "--duration", "300ms", "--json")
	var report load.Report
	if err := json.Unmarshal([]byte(stdout), &report); err != nil {
		t.Fatal(err, stderr)
	}
	if status != 1 || report.Failed != 1 || report.Succeeded < 5 || *report.HitRate < 0.5 || !strings.Contains(stderr, "503") {
		t.Errorf("status %d: %s%s", status, stdout, stderr)
	}
}

func TestWrongUsage(t *testing.T) {
	for line, want := range map[string]string{
		"":                             "Usage",
		"lode":                         "unknown command",
		"load extra":                   "unexpected argument",
		"load --rate 0":                "--rate must be above zero",
		"load --rate NaN":              "--rate must be above zero",
		"load --duration -1s":          "--duration must be above zero",
		"load --url 127.0.0.1:1":       "is not like",
		"engine --block-tokens -1":     "--block-tokens",
		"engine --flavor tgi":          "--flavor",
		"engine --prefill 1":           "leave a decode engine",
		`engine --fault {"hnag":true}`: "hnag",
	} {
		if status, _, stderr := runCommand(t, strings.Fields(line)...); status != 2 || !strings.Contains(stderr, want) {
			t.Errorf("%q: status %d, %q; want 2, %q", line, status, stderr, want)
		}
	}
}
