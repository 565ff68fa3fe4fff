//go:build soak

package soak

import (
	"fmt"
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
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	if err != nil {
		panic(err)
	}
	for _, m := range mapping.FindAllStringSubmatch(string(maps), -1) {
		start, _ := strconv.ParseUint(m[1], 16, 64)
		end, _ := strconv.ParseUint(m[2], 16, 64)
		if kibibytes, _ := strconv.Atoi(m[3]); (start|end)%(4*mebibyte) != 0 {
			bytes += kibibytes << 10
		}
	}
	return bytes
}

// measure takes the least of several counts, because probes come and go. It leaves their connections out.
func measure(d *daemontest.Daemon) footprint {
	pid := d.PID()
	var goroutines, open []int
	for range 10 {
		stacks := d.Get("/debug/pprof/goroutine?debug=2").Body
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
	return footprint{slices.Min(goroutines), slices.Min(open), number(heap, "# HeapAlloc ="), spans + outsideHeap(pid), spans}
}

// settledFootprint waits until every load counter is zero and kept connections have expired.
func (r *run) settledFootprint() footprint {
	busy := func(e api.Endpoint) bool {
		return e.Inflight != 0 || e.InflightElsewhere != 0 || e.Load == nil || e.Load.Running+e.Load.Waiting != 0
	}
	if await("idleness", func() bool {
		status := r.Status()
		return status.Queued == 0 && !slices.ContainsFunc(status.Endpoints, busy) &&
			r.Metric("warmpath_connections")+r.Metric("warmpath_buffered_request_bytes") == 0
	}) != nil {
		r.t.Fatalf("with no client left there are %v connections, %v buffered bytes and these endpoints: %s",
			r.Metric("warmpath_connections"), r.Metric("warmpath_buffered_request_bytes"), r.Get("/api/endpoints").Body)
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

// checkFootprint allows no further goroutine or descriptor. Memory gets room for the bounded
// caches, which a short warm-up doesn't fill.
func (r *run) checkFootprint(baseline footprint) {
	now := r.settledFootprint()
	err := await("the baseline", func() bool {
		now = measure(r.Daemon)
		return now.goroutines <= baseline.goroutines && now.descriptors <= baseline.descriptors &&
			now.heapBytes <= baseline.heapBytes+4*mebibyte && now.residentBytes <= baseline.residentBytes+16*mebibyte
	})
	r.t.Logf("baseline:   %s", baseline)
	r.t.Logf("afterwards: %s", now)
	if err != nil {
		r.t.Errorf("%v; the goroutines are:\n%s", err, r.Get("/debug/pprof/goroutine?debug=1").Body)
	}
}
