package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestPlanningFromADaemonsTrace(t *testing.T) {
	// One prompt of 1,024 tokens is asked four times, a second apart.
	var lines strings.Builder
	for second := range 4 {
		fmt.Fprintf(&lines, `{"warmpath_trace":1,"key_id":"k","time":"2026-01-01T00:00:0%dZ","model":"m","status":200,`+
			`"input_length":1024,"output_length":2,"prompt_bytes":1024,"hashes":"AAAAAAAAAAE="}`+"\n", second)
	}
	path := filepath.Join(t.TempDir(), "trace.jsonl")
	if err := os.WriteFile(path, []byte(lines.String()), 0o600); err != nil {
		t.Fatal(err)
	}
	for args, want := range map[string]string{
		"--engines 4 --prefill-rate 2048":               `Playing 4 requests for "m"(?s:.*)prefills 0.25 times the tokens that round robin does, and p90 TTFT is 0.50 s`,
		"--fewest-engines --rules round-robin":          `P90 OF 5 S.*\nround-robin +1 +75.0%`,
		"--fewest-engines --rules warmpath --limit 1ms": `warmpath +no number`,
		"--fewest-engines --rules warmpath --json":      `"engines": ?1,`,
		"--trace-model other":                           `choose one of its models with --trace-model: \["m"\]`,
		"--fewest-engines --url http://127.0.0.1:1":     `can't take`,
	} {
		if _, stdout, stderr := replayCommand("--trace " + path + " " + args); !regexp.MustCompile(want).MatchString(stderr + stdout) {
			t.Errorf("%s:\n%s%s", args, stderr, stdout)
		}
	}
}
