//go:build soak

package soak

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
)

const (
	mebibyte = 1 << 20
	// Each engine has four kinds of probe.
	maxProbeConnections = 4 * (engines + 1)
)

// footprint is what the daemon's process holds.
type footprint struct {
	goroutines, descriptors int
	// heapBytes is live after a collection. residentBytes includes the native library's memory,
	// and leaves out the free pages that the Go runtime has yet to give back.
	heapBytes, residentBytes int
	// spanBytes is the part of residentBytes that holds the live heap, gaps included.
	spanBytes int
	// creators counts the goroutines by the function that started them.
	creators map[string]int
}

// excess names what f holds beyond a baseline. Memory gets room for the bounded caches, which a
// short warm-up doesn't fill.
func (f footprint) excess(baseline footprint) (over []string) {
	if f.goroutines > baseline.goroutines {
		more := maps.Clone(f.creators)
		maps.DeleteFunc(more, func(creator string, n int) bool { return n <= baseline.creators[creator] })
		over = append(over, fmt.Sprintf("%d more goroutines, among %v", f.goroutines-baseline.goroutines, more))
	}
	if f.descriptors > baseline.descriptors {
		over = append(over, fmt.Sprintf("%d more descriptors", f.descriptors-baseline.descriptors))
	}
	if more := f.heapBytes - baseline.heapBytes; more > 4*mebibyte {
		over = append(over, fmt.Sprintf("%d KiB more live heap", more>>10))
	}
	if more := f.residentBytes - baseline.residentBytes; more > 16*mebibyte {
		over = append(over, fmt.Sprintf("%d KiB more resident", more>>10))
	}
	return over
}

func (f footprint) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, %.1f MiB of live heap, %.1f MiB resident (%.1f in the Go heap)",
		f.goroutines, f.descriptors, float64(f.heapBytes)/mebibyte, float64(f.residentBytes)/mebibyte, float64(f.spanBytes)/mebibyte)
}

func descriptors(pid int) int {
	entries, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	return len(entries)
}

// number reads the figure after a label. A missing one must not pass for a small one.
func number(text, label string) int {
	match := regexp.MustCompile(label + `\s*(\d+)`).FindStringSubmatch(text)
	if match == nil {
		panic(fmt.Sprintf("no %q in %.200q", label, text))
	}
	n, _ := strconv.Atoi(match[1])
	return n
}

var mapping = regexp.MustCompile(`(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^Anonymous: +(\d+)`)

// outsideHeap is the anonymous memory beside the Go heap, whose mappings alone both begin and
// end on a multiple of 4 MiB.
func outsideHeap(pid int) (bytes int) {
	smaps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	if err != nil {
		panic(err)
	}
	// A mapping that grows during the read is listed twice.
	sizes := map[uint64]int{}
	for _, m := range mapping.FindAllStringSubmatch(string(smaps), -1) {
		start, _ := strconv.ParseUint(m[1], 16, 64)
		end, _ := strconv.ParseUint(m[2], 16, 64)
		if kibibytes, _ := strconv.Atoi(m[3]); (start|end)%(4*mebibyte) != 0 {
			sizes[start] = kibibytes << 10
		}
	}
	for _, size := range sizes {
		bytes += size
	}
	return bytes
}

var createdBy = regexp.MustCompile(`(?m)^created by (\S+)`)

func median(counts []int) int { return slices.Sorted(slices.Values(counts))[len(counts)/2] }

// measure leaves out the probes' connections. One that opens or closes during a count makes that
// count too high or too low, so it takes the median of several.
func measure(d *daemontest.Daemon) footprint {
	pid := d.PID()
	var goroutines, open []int
	var stacks string
	for range 11 {
		stacks = d.Get("/debug/pprof/goroutine?debug=2").Body
		// Probes that once overlapped leave an engine a few more kept connections, of two goroutines each.
		kept := min(strings.Count(stacks, "net/http.(*persistConn).readLoop("), maxProbeConnections)
		goroutines = append(goroutines, strings.Count("\n"+stacks, "\ngoroutine ")-2*kept)
		open = append(open, descriptors(pid)-kept)
		time.Sleep(30 * time.Millisecond)
	}
	// It takes two collections to empty a sync.Pool.
	d.Get("/debug/pprof/heap?gc=1")
	heap := d.Get("/debug/pprof/heap?gc=1&debug=1").Body
	spans := number(heap, "# HeapInuse =")
	creators := map[string]int{}
	for _, match := range createdBy.FindAllStringSubmatch(stacks, -1) {
		creators[match[1]]++
	}
	return footprint{median(goroutines), median(open), number(heap, "# HeapAlloc ="), spans + outsideHeap(pid), spans, creators}
}

// settledFootprint waits until every load counter is zero and kept connections have expired.
func (r *run) settledFootprint() footprint {
	busy := func(e api.Endpoint) bool {
		return e.Inflight != 0 || e.InflightElsewhere != 0 || e.Load == nil || e.Load.Running+e.Load.Waiting != 0
	}
	if await("idleness", func() bool {
		status := r.Status()
		return status.Queued == 0 && !slices.ContainsFunc(status.Endpoints, busy) &&
			r.Metric("warmpath_connections")+r.Metric("warmpath_buffered_request_bytes")+r.Metric("warmpath_tokenize_queue_bytes") == 0
	}) != nil {
		r.t.Fatalf("with no client left there are %v connections, %v buffered bytes, %v bytes to tokenize and these endpoints: %s",
			r.Metric("warmpath_connections"), r.Metric("warmpath_buffered_request_bytes"), r.Metric("warmpath_tokenize_queue_bytes"),
			r.Get("/api/endpoints").Body)
	}
	var explained struct {
		Candidates []struct {
			Endpoint string
			Queued   *int `json:"queued_prefill_tokens"`
		}
	}
	if a := r.Do("POST", r.AdminURL+"/api/explain", daemontest.Chat{Turns: []string{"hi"}}.JSON()); !a.Decode(&explained) || len(explained.Candidates) == 0 {
		r.t.Fatalf("/api/explain: %+v", a)
	}
	for _, c := range explained.Candidates {
		if c.Queued == nil || *c.Queued != 0 {
			r.t.Errorf("%s still has prefill booked, or doesn't say", c.Endpoint)
		}
	}
	time.Sleep(4 * time.Second)
	return measure(r.Daemon)
}

func (r *run) checkFootprint(baseline footprint) {
	now := r.settledFootprint()
	err := await("the baseline", func() bool {
		now = measure(r.Daemon)
		return len(now.excess(baseline)) == 0
	})
	r.t.Logf("baseline:   %s", baseline)
	r.t.Logf("afterwards: %s", now)
	if err != nil {
		r.t.Logf("the goroutines are:\n%s", r.Get("/debug/pprof/goroutine?debug=1").Body)
		r.t.Errorf("%v: %s; it was %s, and is %s", err, strings.Join(now.excess(baseline), ", "), baseline, now)
	}
}
