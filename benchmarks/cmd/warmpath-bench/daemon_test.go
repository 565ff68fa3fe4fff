package main

import (
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"warmpath/benchmarks/compare"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
	"warmpath/daemon/daemontest"
)

func listenOnLoopback(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener
}

func TestCommandsThatRunTheDaemon(t *testing.T) {
	program := daemontest.Build(t)
	t.Run("demo", func(t *testing.T) { testDemo(t, program) })
	t.Run("compare", func(t *testing.T) { testCompare(t, program) })
}

func testDemo(t *testing.T, program string) {
	clients, admin := listenOnLoopback(t), listenOnLoopback(t)
	args := []string{"demo", "--warmpath", program, "--listen", clients.Addr().String(), "--admin-listen", admin.Addr().String()}
	admin.Close()
	if status, _, stderr := runCommand(t, args...); status != 1 || !strings.Contains(stderr, "address already in use") || !strings.Contains(stderr, "--listen") {
		t.Errorf("with its port taken: status %d: %s", status, stderr)
	}
	clients.Close()

	var shown string
	for lines := background(t, args...); !strings.Contains(shown, "Ctrl-C") && lines.Scan(); {
		shown += lines.Text() + "\n"
	}
	curl := regexp.MustCompile(`curl -i (\S+) .* -d '(.*)'`).FindStringSubmatch(shown)
	if curl == nil || !regexp.MustCompile(`Round robin: \d+ of 12 .*\nwarmpath: +1[12] of 12 follow-ups returned to their engine; [89]\d% cached`).MatchString(shown) {
		t.Fatalf("the demo shows:\n%s", shown)
	}
	if s := load.Send(t.Context(), load.NewClient(), curl[1], []byte(curl[2])); s.Err != nil || s.Text != engine.Reply("Hello", 16) {
		t.Errorf("the curl line gives %q, %v", s.Text, s.Err)
	}
}

func testCompare(t *testing.T, program string) {
	out := t.TempDir()
	status, stdout, stderr := runCommand(t, "compare", "--warmpath", program, "--baseline", filepath.Join(out, "missing"), "--peers", "warmpath,warmpath-baseline",
		"--cases", "chat-2k-paced,streams-500,replay", "--trace", "synthetic:chat", "--replay-requests", "20", "--replay-speedup", "100",
		"--rounds", "1", "--pin=false", "--out", out)
	var report compare.Report
	saved, _ := os.ReadFile(filepath.Join(out, "compare.json"))
	if err := json.Unmarshal(saved, &report); status != 0 || err != nil || len(report.Cases) != 2 || !strings.Contains(stdout, "warmpath-baseline: absent") {
		t.Fatalf("status %d, %v: %s%s", status, err, stdout, stderr)
	}
	for _, c := range report.Cases {
		if bare, ours := c.Results[0].Rounds[0], c.Results[1].Rounds[0]; bare.ProcessCPUMicros != 0 || ours.ProcessCPUMicros <= 0 || ours.ResidentBytes < 1e6 || ours.P50Micros <= 0 {
			t.Errorf("%s: %+v with no proxy, and %+v", c.Name, bare, ours)
		}
	}
	if played := report.Replay.Results[0]; played.Requests != 20 || played.HitRate <= 0 {
		t.Errorf("the replay gives %+v", played)
	}
}
