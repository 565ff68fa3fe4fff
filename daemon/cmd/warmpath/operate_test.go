package main

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"warmpath/daemon/admin/api"
)

// scriptedAdmin answers each call with the next document, repeating the last. An int is an error status.
func scriptedAdmin(t *testing.T, documents ...any) string {
	var calls atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		document := documents[min(int(calls.Add(1)), len(documents))-1]
		if status, ok := document.(int); ok {
			w.WriteHeader(status)
		}
		_ = json.NewEncoder(w).Encode(document)
	}))
	t.Cleanup(server.Close)
	return "--admin=" + server.URL
}

func TestDrainWaitsForEveryProcess(t *testing.T) {
	draining := func(here, elsewhere, unconfirmed int) []api.Endpoint {
		return []api.Endpoint{{ID: "a", State: api.StateDraining, Inflight: here, InflightElsewhere: elsewhere, Unconfirmed: unconfirmed}}
	}
	bystander := api.Endpoint{ID: "b", State: api.StateHealthy, Inflight: 9}
	admin := scriptedAdmin(t, draining(2, 0, 0), http.StatusBadGateway, draining(0, 0, 1), draining(0, 3, 0), append(draining(0, 0, 0), bystander))
	want := "a: 2 streams open\na: waiting to hear from 1 other balancer\na: 3 streams open in other processes\na: drained\n"
	if got := runCommand(t, "", "drain", "a:1", "--wait", admin); got.status != exitOK || got.stdout != want {
		t.Errorf("got %+v", got)
	}

	f := func(status int, output string, args ...string) {
		t.Helper()
		if got := runCommand(t, "", args...); got.status != status || !strings.Contains(got.stdout+got.stderr, output) {
			t.Errorf("%q gave %+v, want status %d and %q", args, got, status, output)
		}
	}
	f(exitOK, "1 stream open", "drain", "a:1", scriptedAdmin(t, draining(1, 0, 0)))
	f(exitFailure, "the drain stays: 1ms passed", "drain", "a:1", "--wait", "--timeout=1ms", scriptedAdmin(t, draining(1, 0, 0)))
	f(exitFailure, "a is no longer drained", "drain", "a:1", "--wait", scriptedAdmin(t, draining(1, 0, 0), []api.Endpoint{{ID: "a", State: api.StateHealthy}}))
	f(exitFailure, "404", "drain", "a:1", scriptedAdmin(t, http.StatusNotFound))
	f(exitOK, "a: drained", "drain", "localhost", scriptedAdmin(t, http.StatusNotFound, draining(0, 0, 0), http.StatusNotFound))
	f(exitUsage, "name a host", "drain", admin)
	f(exitUsage, "needs --wait", "drain", "a:1", "--timeout=1s", admin)
}

func TestStatusKeepsNamesAsText(t *testing.T) {
	const hostile = "x\x1b[2J\r\nforged\t\u202e\u009b"
	hit := 0.874
	admin := scriptedAdmin(t, api.Status{
		Version: hostile, Reason: hostile, ReloadError: hostile, Drained: []string{"http://gone:1"},
		Endpoints: []api.Endpoint{{
			ID: "http://a:1", State: api.StateHealthy, Reason: hostile, Models: []string{hostile}, Inflight: 3, InflightElsewhere: 2, KVEvents: "partial " + hostile,
			HitRate: &hit, TTFT: &api.Latency{P50Millis: 41, P90Millis: 1300},
			Tokenizers: map[string]api.Agreement{hostile: {Verdict: api.VerdictDiffers, Detail: hostile}},
		}},
		Tokenizers: []api.Tokenizer{{Model: hostile, Reason: hostile, Outcomes: map[string]uint64{"exact": 7}}},
		Discovery:  []api.Source{{Kind: "dns", Error: hostile}},
		Recent:     []api.Decision{{RequestID: hostile, Model: hostile}},
	})
	got := runCommand(t, "", "status", admin)
	if got.status != exitOK || strings.ContainsAny(got.stdout, "\x1b\r\t\u202e\u009b") || strings.Contains(got.stdout, "\nforged") {
		t.Errorf("got %#v", got)
	}
	for _, want := range []string{"NOT READY", "3+2", "87%", "41ms", "1.3s", "exact=7", "partial x", "differently", "last known", "http://gone:1 is drained"} {
		if !strings.Contains(got.stdout, want) {
			t.Errorf("no %q in\n%s", want, got.stdout)
		}
	}
}

// linesUntil cancels a command after it has written so many lines.
type linesUntil struct {
	strings.Builder
	lines  int
	cancel func()
}

func (l *linesUntil) Write(p []byte) (int, error) {
	defer func() {
		if strings.Count(l.String(), "\n") >= l.lines {
			l.cancel()
		}
	}()
	return l.Builder.Write(p)
}

func TestWatchOutlastsARestart(t *testing.T) {
	admin := scriptedAdmin(t, api.Status{PID: 1}, http.StatusBadGateway, api.Status{PID: 2})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stdout, stderr := &linesUntil{lines: 2, cancel: cancel}, new(strings.Builder)
	status := run(ctx, &env{stdout: stdout, stderr: stderr, getenv: func(string) string { return "" }}, []string{"status", "--watch", "--json", "--interval=1ms", admin})
	lines := strings.Split(stdout.String(), "\n")
	if status != exitOK || len(lines) != 3 || !strings.Contains(lines[1], `"pid":2`) || !strings.Contains(stderr.String(), "502") {
		t.Errorf("status %d, output %q, errors %q", status, lines, stderr)
	}
}
