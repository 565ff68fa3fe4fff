package scale

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"warmpath/daemon/daemontest"
)

// rampTime is how long a fleet takes to come up, whatever its size. Probing costs the same for each
// engine and second, so over equal times a linear daemon gives the ratio of the sizes.
const rampTime = 2 * time.Second

func BenchmarkEnginesJoin(b *testing.B) { compareJoins(b, joinConfigured, 90, 0) }

func BenchmarkDiscoveredEnginesJoin(b *testing.B) { compareJoins(b, joinDiscovered, 90, 0) }

func BenchmarkAddedEnginesJoin(b *testing.B) { compareJoins(b, joinAdded, 90, 0) }

func BenchmarkAdaptersJoin(b *testing.B) { compareJoins(b, joinConfigured, 5, 2000) }

// A join brings the mocks into a daemon's fleet, and returns the daemon with its CPU time from before they came.
type join func(b *testing.B, mocks []*mock) (*balancer, time.Duration)

// compareJoins sets the CPU time in which ten times the engines join against that of the given number.
func compareJoins(b *testing.B, join join, engines, adapters int) {
	measure := func(engines int) time.Duration {
		mocks := reserveMocks(b, engines, mockOptions{Models: modelList(adapters)})
		d, before := join(b, mocks)
		defer d.Stop()
		d.awaitHealthy(engines)
		chat := daemontest.Chat{Turns: []string{"hello"}}
		if adapters > 0 {
			chat.Model = adapterName(adapters - 1)
		}
		// The request includes any work that the daemon has put off until the fleet is used.
		if answer := d.Chat(chat); answer.Status != http.StatusOK {
			b.Fatalf("the fleet doesn't serve: %+v", answer)
		}
		return d.cpu() - before
	}
	small, large := measure(engines), measure(10*engines)
	b.Logf("%d engines: %v of CPU; %d engines: %v", engines, small.Round(time.Millisecond), 10*engines, large.Round(time.Millisecond))
	atMost(b, float64(large)/float64(small), 15, "times")
}

// joinConfigured starts engines that the configuration already lists, one after another.
func joinConfigured(b *testing.B, mocks []*mock) (*balancer, time.Duration) {
	d := startBalancer(b, endpointsYAML(mocks), nil)
	before, start := d.cpu(), time.Now()
	for i, m := range mocks {
		time.Sleep(time.Until(start.Add(rampTime * time.Duration(i+1) / time.Duration(len(mocks)))))
		m.start(b)
	}
	return d, before
}

// joinDiscovered lengthens a discovery file in ten steps, and starts each engine just after it is listed.
func joinDiscovered(b *testing.B, mocks []*mock) (*balancer, time.Duration) {
	const steps = 10
	list := "# engines\n"
	d := startBalancer(b, "discovery: {files: [{path: engines.txt, interval: 100ms}]}", map[string]string{"engines.txt": list})
	before := d.cpu()
	for batch := range slices.Chunk(mocks, len(mocks)/steps) {
		for _, m := range batch {
			list += fmt.Sprintln(m.URL)
		}
		d.WriteFile("engines.txt", list)
		time.Sleep(rampTime / steps)
		for _, m := range batch {
			m.start(b)
		}
	}
	return d, before
}

// joinAdded starts engines one after another, and adds each through the admin API.
func joinAdded(b *testing.B, mocks []*mock) (*balancer, time.Duration) {
	d := startBalancer(b, "", nil)
	before, start := d.cpu(), time.Now()
	for i, m := range mocks {
		time.Sleep(time.Until(start.Add(rampTime * time.Duration(i+1) / time.Duration(len(mocks)))))
		m.start(b)
		if answer := d.Do(http.MethodPost, d.AdminURL+"/api/endpoints", fmt.Sprintf(`{"url":%q}`, m.URL)); answer.Status/100 != 2 {
			b.Fatalf("add %s: %+v", m.URL, answer)
		}
	}
	return d, before
}

// BenchmarkIdleEngines measures what watching a fleet costs, at the default settings.
func BenchmarkIdleEngines(b *testing.B) {
	const engines, settle, window = 300, 5 * time.Second, 10 * time.Second
	d := startBalancer(b, endpointsYAML(startMocks(b, engines, mockOptions{Metrics: metricsPage(100_000)})), nil)
	d.awaitHealthy(engines)
	time.Sleep(settle)
	before, start := d.cpu(), time.Now()
	time.Sleep(window)
	share := float64(d.cpu()-before) / float64(time.Since(start))
	for _, e := range d.Status().Endpoints {
		if e.Load == nil {
			b.Fatalf("%s has no recent reading of its load", e.ID)
		}
	}
	atMost(b, 100*share, 15, "%core")
}
