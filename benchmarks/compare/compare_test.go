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
		"chat-2k CPU per request ÷ HAProxy's 1.25 1.50 (1.00..2.00) MISSED",
		"chat-2k CPU per request ÷ the better Rust router's 0.5 0.75 (0.50..2.00) MISSED",
		"chat-100k CPU per request ÷ the better Rust router's 0.25 - not measured",
		"added system CPU ÷ HAProxy's 0.7 0.25 met",
		"added p50 ÷ HAProxy's 0.7 0.25 met",
		"resident KB per stream 12 40.0 MISSED",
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

func TestNothingIsJudgedOnASpreadThatCoversZero(t *testing.T) {
	f := func(ours, theirs *Result, want string) {
		t.Helper()
		r := &Report{Cases: []CaseResult{{Name: "events-even", Streams: 200, Results: []*Result{rounds(direct, 0, 0, 0), ours, theirs}}}}
		r.Targets = r.judge()
		var table bytes.Buffer
		r.Print(&table)
		text := strings.Join(strings.Fields(table.String()), " ")
		for _, figure := range []string{"added system CPU", "added p50"} {
			if want := "kernel relay's " + figure + " ÷ HAProxy's 0.7 " + want; !strings.Contains(text, want) {
				t.Errorf("no %q in:\n%s", want, &table)
			}
		}
		for _, target := range r.Targets {
			if target.Noise && (target.Met || target.Measured != nil) {
				t.Errorf("noise was judged: %+v", target)
			}
		}
	}
	const notJudged = "- not judged: the spread covers zero"
	f(rounds(kernel, 4, 8, 20), rounds(haproxy, 40, 40, 40), "0.20 (0.10..0.50) met")
	f(rounds(kernel, -22, 6, 27), rounds(haproxy, 40, 40, 40), notJudged)
	f(rounds(kernel, 0, 6, 27), rounds(haproxy, 40, 40, 40), notJudged)
	f(rounds(kernel, -1, -2, -3), rounds(haproxy, 40, 40, 40), notJudged)
	f(rounds(kernel, 4, 8, 20), rounds(haproxy, 40, -1, 40), notJudged)
}

func TestSystemCPUIsLeftOutWhereKernelThreadsAreHidden(t *testing.T) {
	c := CaseResult{KernelUnseen: true, Results: []*Result{rounds(direct, 0), rounds(kernel, 10)}}
	if system, process := c.series(kernel, systemCPU), c.series(kernel, processCPU); system != nil || process == nil {
		t.Errorf("system CPU %v, process CPU %v", system, process)
	}
}

func TestRunTimesSurviveThreadsThatComeAndGo(t *testing.T) {
	before, after := runTimes{1: 100, 2: 900}, runTimes{1: 130, 3: 5}
	if got := after.since(before); got != 35 {
		t.Errorf("ran for %d, want 35", got)
	}
	if times := readRunTimes([]int{os.Getpid(), 1 << 23}); len(times) != 1 || times[os.Getpid()] <= 0 {
		t.Errorf("run times %v", times)
	}
}

func TestKernelThreadsAreToldFromPrograms(t *testing.T) {
	threads := kernelThreads()
	name, _ := os.ReadFile("/proc/2/comm") // absent or another program in a container
	if slices.Contains(threads, 2) != (string(name) == "kthreadd\n") || slices.Contains(threads, os.Getpid()) {
		t.Errorf("process 2 is %q, this is %d, and the kernel's are %v", name, os.Getpid(), threads)
	}
}

func TestMarkdownHasMediansAndRatios(t *testing.T) {
	r := sampleReport()
	r.Cases[2].Results[1] = rounds(kernel, -1, 10, 10)
	r.Cases[1].Results[2] = rounds(vllmRouter, 12_647, 12_647, 12_647)
	page := string(r.Markdown())
	for _, want := range []string{
		"| Process CPU, µs | warmpath | haproxy | nginx | smg | vllm-router | warmpath ÷ haproxy |\n|---|---|---|---|---|---|---|\n",
		"| A 2 KB request at peak rate | 30.0 | 20.0 |  | 40.0 | 90.0 | 1.50 (1.00 to 2.00) |\n",
		"| A 100 KB request at peak rate | 1.00 |  |  |  | 12,600 | 0.00 (0.00 to 0.00) of vllm-router |\n",
		"| Added system CPU | within noise |  | 40.0 | within noise |\n",
	} {
		if !strings.Contains(page, want) {
			t.Errorf("no %q in:\n%s", want, page)
		}
	}
	if strings.Contains(page, "turn") {
		t.Errorf("a case that didn't run has a row:\n%s", page)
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
		if warm := len(body.Before) > len(body.After); warm != c.warm() {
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
