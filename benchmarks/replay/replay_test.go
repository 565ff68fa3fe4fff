package replay

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"io"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	mooncakeSample = `{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}
{"timestamp": 1500, "input_length": 2000, "output_length": 41, "hash_ids": [0, 1, 3, 4]}
`
	agentSample = `{"block_size": 64, "requests": [
{"t": 0, "in": 130, "out": 1, "hash_ids": [1, 2]}, {"t": 9000, "in": 200, "out": 2, "hash_ids": [1, 2, 3]}]}`
)

func write(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func mustLoad(t *testing.T, path string) *Trace {
	t.Helper()
	trace, err := Load(path)
	if err != nil {
		t.Fatal(err)
	}
	return trace
}

func TestFiguresOfAKnownTrace(t *testing.T) {
	trace := mustLoad(t, write(t, t.TempDir(), "two.jsonl", "\ufeff"+strings.ReplaceAll(mooncakeSample, "\n", "\r\n\r\n")))
	for _, rule := range Rules() {
		r := Virtual(trace, Run{Rule: rule, Fleet: Fleet{Engines: 1}})
		got := []float64{r.HitRate, r.TTFTP50, r.TTFTP99, r.InterToken, r.Seconds}
		want := []float64{1024.0 / 3100, 0.0976, 0.11, 0.025, 2.5976}
		if !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) < 1e-6 }) {
			t.Errorf("%s: got %v, want %v", rule, got, want)
		}
	}
}

func TestAgentConversationsShareNothing(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "a.json", agentSample)
	write(t, dir, "B.JSON", agentSample)
	write(t, dir, "README", "not a trace")
	trace := mustLoad(t, dir)
	var times []time.Duration
	for _, r := range trace.Requests {
		times = append(times, r.At/time.Minute)
	}
	if !slices.Equal(times, []time.Duration{0, 2, 5, 7}) {
		t.Errorf("requests at %d minutes", times)
	}
	for _, copies := range []int{1, 3} {
		if r := Virtual(trace.Overlay(copies), Run{Fleet: Fleet{Engines: 1}}); r.Requests != 4*copies || r.HitRate != 128.0/330 {
			t.Errorf("%d copies: %+v", copies, r)
		}
	}
}

func TestBadTracesNameTheCause(t *testing.T) {
	for _, c := range []struct{ name, content, want string }{
		{"a.jsonl", "", "no requests"},
		{"a.jsonl", mooncakeSample + "{", "request 3"},
		{"a.jsonl", `{"timestamp": -1, "input_length": 1}`, "its time"},
		{"a.jsonl", `{"prompt": "hi"}`, "out of range"},
		{"a.jsonl", `{"input_length": 9000, "hash_ids": [1]}`, "hash_ids"},
		{"a.json", `{"block_size": 7}`, "block_size 7"},
		{"a.jsonl", `{"turns": []}`, "conversation 1: it has no turns"},
		{"a.jsonl", `{"turns": [{"in": 9000, "blocks": [[0, 1]]}]}`, "turn 1"},
	} {
		if _, err := Load(write(t, t.TempDir(), c.name, c.content)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q: error %v, want %q", c.content, err, c.want)
		}
	}
}

func FuzzTraces(f *testing.F) {
	f.Add([]byte(mooncakeSample))
	f.Add([]byte(agentSample))
	f.Fuzz(func(t *testing.T, data []byte) {
		var mooncake, agent Trace
		_, _ = mooncake.addMooncake(data), agent.addAgent(data, 0, 0)
		for _, trace := range []*Trace{&mooncake, &agent} {
			for i, r := range trace.Requests {
				if len(trace.appendText(nil, &trace.Requests[i])) != r.PromptTokens*bytesPerToken {
					t.Errorf("request %d has the wrong length", i)
				}
			}
		}
	})
}

func TestVirtualTimeIsDeterministic(t *testing.T) {
	trace := mustLoad(t, "synthetic:chat").Head(400)
	run := Run{Fleet: Fleet{Engines: 2, Chunked: true}, Balancers: 2, KVEvents: true}
	if a, b := Virtual(trace, run), Virtual(trace, run); !reflect.DeepEqual(a, b) || a.Requests != 400 {
		t.Errorf("%+v\n%+v", a, b)
	}
}

func TestDefaultsHoldOnSyntheticTraffic(t *testing.T) {
	for _, name := range SyntheticNames() {
		trace := mustLoad(t, "synthetic:"+name).Head(1000)
		if name == "hot" { // long enough that copying the prefix to every engine is not the whole tail
			trace = mustLoad(t, "synthetic:hot").Head(2500)
		}
		ours := Virtual(trace, Run{Fleet: Fleet{Chunked: true}})
		for _, rule := range []Rule{LMetric, Threshold} {
			other := Virtual(trace, Run{Fleet: Fleet{Chunked: true}, Rule: rule})
			if ours.TTFTP90 > 1.05*other.TTFTP90 || ours.InterToken > 1.1*other.InterToken {
				t.Errorf("%s:\n%+v\n%+v", name, ours, other)
			}
		}
	}
}

func TestThreeBalancersKeepTheHitRateOfChats(t *testing.T) {
	trace := mustLoad(t, "synthetic:chat").Head(3000)
	if one, three := Virtual(trace, Run{}), Virtual(trace, Run{Balancers: 3}); three.HitRate < 0.95*one.HitRate {
		t.Errorf("hit rate %v with one balancer, and %v with three", one.HitRate, three.HitRate)
	}
}

func TestOverloadKeepsThroughput(t *testing.T) {
	trace := mustLoad(t, "synthetic:unique").Head(2500)
	run := Run{Fleet: Fleet{Engines: 4}, Pace: 1, Limit: 24, QueueTimeout: 5 * time.Second}
	peak := Virtual(trace, run)
	run.Pace *= 3
	over := Virtual(trace, run)
	if float64(over.Requests)/over.Seconds < 0.9*float64(peak.Requests)/peak.Seconds || over.Failed == 0 || over.TTFTP99 > 10 {
		t.Errorf("at capacity %+v\noverloaded %+v", peak, over)
	}
}

func TestCapacityBracketsTheLimitAndIsPlotted(t *testing.T) {
	trace := mustLoad(t, "synthetic:unique").Head(300)
	c, err := FindCapacity(context.Background(), trace, Run{Rule: LMetric, Fleet: Fleet{Engines: 2}, Pace: 1}, 5)
	at := slices.IndexFunc(c.Curve, func(r Result) bool { return r.Pace == c.Pace })
	if err != nil || at < 0 || c.Curve[at].TTFTP90 > 5 || c.Curve[at+1].TTFTP90 <= 5 || c.Curve[at+1].Pace > c.Pace*fineStep {
		t.Fatalf("%v: %+v", err, c)
	}
	svg := Plot("a < b", []Capacity{c}, 5)
	for decoder := xml.NewDecoder(bytes.NewReader(svg)); err == nil; {
		_, err = decoder.Token()
	}
	if !errors.Is(err, io.EOF) || !bytes.Contains(svg, []byte(">lmetric<")) {
		t.Errorf("%v in\n%s", err, svg)
	}
}

func TestEveryFormHitsAsInVirtualTime(t *testing.T) {
	trace := mustLoad(t, "synthetic:chat").Head(40)
	want := Virtual(trace, Run{Fleet: Fleet{Engines: 1}})
	for _, form := range []Form{FormChat, FormMessage, FormCompletion, FormTokens} {
		fleet, err := StartFleet(Fleet{Engines: 1}, 200, "")
		if err != nil {
			t.Fatal(err)
		}
		run := SocketRun{URL: fleet[0].URL, Form: form, Speedup: 200}
		got, err := OverSockets(context.Background(), trace, run)
		if fleet[0].Close(); err != nil || got.Requests != 40 || math.Abs(got.HitRate-want.HitRate) > 0.02 {
			t.Errorf("%s: %v, %+v, want a hit rate of %v", form, err, got, want.HitRate)
		}
	}
}

func TestReferenceTargets(t *testing.T) {
	corpus := os.Getenv("WARMPATH_CORPUS")
	if corpus == "" {
		t.Skip("WARMPATH_CORPUS is not set, so the recorded traces are not replayed")
	}
	trace := mustLoad(t, filepath.Join(corpus, conversationPath))
	ours, lmetric := Virtual(trace, Run{Pace: 2}), Virtual(trace, Run{Rule: LMetric, Pace: 2})
	if ours.HitRate < 0.255 || ours.TTFTP90 > 3.3 || ours.TTFTP99 > lmetric.TTFTP99 {
		t.Errorf("%+v\n%+v", ours, lmetric)
	}
	if three := Virtual(trace, Run{Pace: 2, Balancers: 3}); three.HitRate < 0.95*ours.HitRate {
		t.Errorf("three balancers: %+v", three)
	}
	const pace = 2.55
	for _, run := range []Run{{Rule: Warmpath, Pace: pace}, {Rule: LMetric, Pace: pace / 1.2}, {Rule: Threshold, Pace: pace / 2}} {
		if r := Virtual(trace, run); r.TTFTP90 <= ReferenceLimitSeconds != (run.Rule == Warmpath) {
			t.Errorf("only warmpath should be within capacity: %+v", r)
		}
	}
}
