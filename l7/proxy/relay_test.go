package proxy

import (
	"bytes"
	"io"
	"runtime"
	"strings"
	"testing"
)

// openStream starts a stream through the proxy, and returns a function that passes one event
// along it. Both ends are bare sockets, which allocate nothing.
func openStream(tb testing.TB) (passEvent func()) {
	p := newBench(tb, setup{}).open(streamRequest)
	sent := []byte(chunk(event(strings.Repeat("x", 165))))
	got := make([]byte, len(sent))
	return func() {
		_, err := p.engine.Write(sent)
		must(tb, err)
		_, err = io.ReadFull(p.client, got)
		if must(tb, err); !bytes.Equal(got, sent) {
			tb.Fatalf("the client got %q", got)
		}
	}
}

// testing.AllocsPerRun would leave the process one processor, which a busy loop keeps to itself.
func TestRelayingAnEventAllocatesNothing(t *testing.T) {
	const events = 2000
	passEvent := openStream(t)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range events {
		passEvent()
	}
	runtime.ReadMemStats(&after)
	// The average is rounded down, which leaves out the buffers that pools drop under the race detector.
	if allocations := (after.Mallocs - before.Mallocs) / events; allocations != 0 {
		t.Errorf("%v allocations an event", allocations)
	}
}

func BenchmarkRelayEvent(b *testing.B) {
	passEvent := openStream(b)
	b.ReportAllocs()
	for b.Loop() {
		passEvent()
	}
}
