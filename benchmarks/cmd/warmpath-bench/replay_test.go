package main

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"warmpath/benchmarks/replay"
)

func replayCommand(args string) (status int, stdout, stderr string) {
	var out, errOut strings.Builder
	status = run(context.Background(), &env{&out, &errOut}, strings.Fields("replay "+args))
	return status, out.String(), errOut.String()
}

func TestReplayModes(t *testing.T) {
	const trace = "--trace synthetic:unique --requests 30 "
	fleet, err := replay.StartFleet(replay.Fleet{Engines: 1}, 100, "")
	if err != nil {
		t.Fatal(err)
	}
	defer fleet[0].Close()
	for _, args := range []string{"--rules lmetric", "--engine-listen= --settle 0 --speedup 100 --url " + fleet[0].URL} {
		status, stdout, stderr := replayCommand(trace + "--json " + args)
		var results []replay.Result
		if err := json.Unmarshal([]byte(stdout), &results); err != nil || status != 0 || len(results) != 1 || results[0].Requests != 30 {
			t.Errorf("%s: status %d\n%s%s", args, status, stdout, stderr)
		}
	}

	plot := filepath.Join(t.TempDir(), "capacity.svg")
	status, stdout, stderr := replayCommand(trace + "--engines 1 --rules warmpath --capacity --plot " + plot)
	if svg, err := os.ReadFile(plot); err != nil || status != 0 || !strings.Contains(string(svg), strings.Fields(stdout)[1]) {
		t.Errorf("%v, status %d\n%s%s", err, status, stdout, stderr)
	}
}

func TestReplayUsage(t *testing.T) {
	for args, want := range map[string]string{
		"":                                    "--trace",
		"--trace synthetic:hot --pace 0":      "--pace",
		"--trace synthetic:hot --plot x":      "--capacity",
		"--trace synthetic:unique --rules x":  "unknown rule",
		"--trace synthetic:unique --url here": "--url",
	} {
		if status, _, stderr := replayCommand(args); status != 2 || !strings.Contains(stderr, want) {
			t.Errorf("%q: status %d, %s", args, status, stderr)
		}
	}
}
