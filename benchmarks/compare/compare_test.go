package compare

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

func rounds(peer string, processCPU ...float64) *Result {
	result := &Result{Peer: peer}
	for _, cpu := range processCPU {
		result.Rounds = append(result.Rounds, Round{ProcessCPUMicros: cpu, SystemCPUMicros: 10 + cpu, P50Micros: 5 + cpu,
			ResidentBytes: 1e8 + 1e6*cpu, IdleBytes: 1e8})
	}
	return result
}

func sampleReport() *Report {
	bare := rounds(direct, 0, 0, 0)
	r := &Report{Machine: "a <b>", Absent: []string{nginx}, Cases: []CaseResult{
		{Name: "chat-2k", Results: []*Result{bare, rounds(warmpath, 30, 80, 20), rounds(haproxy, 20, 40, 20), rounds(vllmRouter, 90, 90, 90), rounds(smg, 40, 40, 40)}},
		{Name: "chat-100k", Results: []*Result{bare, rounds(warmpath, 1, 1, 1), rounds(vllmRouter, 90, 90, 90), {Peer: smg, Error: "it exited"}}},
		{Name: "events-even", Streams: 200, Results: []*Result{bare, rounds(kernel, 10, 10, 10), rounds(haproxy, 40, 40, 40)}},
		{Name: "streams-500", Streams: 500, Results: []*Result{bare, rounds(warmpath, 100, 100, 100)}},
		{Name: "streams-5000", Streams: 5000, Results: []*Result{bare, rounds(warmpath, 200, 200, 200)}},
	}}
	for i := range r.Cases {
		r.Cases[i].summarize()
	}
	r.Targets = r.judge()
	return r
}

func TestTargetsComeFromRatiosWithinRounds(t *testing.T) {
	var table bytes.Buffer
	sampleReport().Print(&table)
	text := strings.Join(strings.Fields(table.String()), " ")
	for _, want := range []string{
		"nginx: absent",
		"smg: it exited",
		"chat-2k CPU per request ÷ HAProxy's 1.5 1.50 (1.00..2.00) met",
		"chat-2k CPU per request ÷ the better Rust router's 0.5 0.75 (0.50..2.00) MISSED",
		"chat-100k CPU per request ÷ the better Rust router's 0.25 - not measured",
		"added system CPU ÷ HAProxy's 0.7 0.25 met",
		"added p50 ÷ HAProxy's 0.7 0.25 met",
		"resident KB per stream 32 40.0 MISSED",
		"CPU ÷ that in streams-500 10 20.0 MISSED",
		"memory ÷ that in streams-500 10 1.50 met",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, &table)
		}
	}
}

func TestOtherWorkVoidsWholeSystemTargets(t *testing.T) {
	r := sampleReport()
	for i := range r.Cases {
		r.Cases[i].Background = 0.5
	}
	for i, target := range r.judge() {
		if void := strings.Contains(target.What, "added"); (target.Measured == nil) != (void || r.Targets[i].Measured == nil) {
			t.Errorf("%+v", target)
		}
	}
}

func TestPlotIsWellFormed(t *testing.T) {
	var svg struct {
		Bars []struct {
			Width float64 `xml:"width,attr"`
		} `xml:"rect"`
	}
	plot := bytes.Replace(sampleReport().Plot(), []byte("100%"), []byte("1"), 1)
	if err := xml.Unmarshal(plot, &svg); err != nil {
		t.Fatal(err)
	}
	// The background, then two panels for each of the cases with four, two and two peers. vllm-router's bar is the longest.
	if len(svg.Bars) != 17 || svg.Bars[3].Width != barWidth {
		t.Errorf("bars %v", svg.Bars)
	}
	if scale := (panel{bars: []Spread{{Max: 10}, {Max: 9000}, {Max: 100}}}).scale(); scale != 130 {
		t.Errorf("with an outlier the scale is %v, want 130", scale)
	}
}

func TestBodiesHaveTheStatedSize(t *testing.T) {
	for _, c := range Cases() {
		if c.Name == replayCase {
			continue
		}
		body := c.bodies()[0]
		whole := slices.Concat(body.Before, []byte("0123456789abcdef"), body.After)
		if size := float64(len(whole)) / float64(c.bodyBytes); !json.Valid(whole) || size < 0.99 || size > 1.01 {
			t.Errorf("%s: %d bytes, valid %v", c.Name, len(whole), json.Valid(whole))
		}
		if warm := len(body.Before) > len(body.After); warm != c.exact {
			t.Errorf("%s: requests first differ at byte %d", c.Name, len(body.Before))
		}
	}
}

func TestTheCPUClockIsTheGivenProcesses(t *testing.T) {
	pids := family(os.Getpid())
	before, err := CPUTime(pids)
	for after, deadline := before, time.Now().Add(time.Minute); after-before < 5*time.Millisecond; after, err = CPUTime(pids) {
		if err != nil || time.Now().After(deadline) {
			t.Fatalf("spinning used %v of CPU: %v", after-before, err)
		}
	}
	if _, err := CPUTime([]int{1 << 23}); err == nil {
		t.Error("a process that can't exist has a clock")
	}
}
