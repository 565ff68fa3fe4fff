package tracing

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/VictoriaMetrics/metrics"
	sdk "go.opentelemetry.io/otel/sdk/trace"

	"warmpath/l7/http1"
	"warmpath/l7/record"
)

func newTracer() *Tracer { return New("test", slog.New(slog.DiscardHandler), metrics.NewSet()) }

func TestOffCostsNothing(t *testing.T) {
	tracer := newTracer()
	defer tracer.Close()
	setup, err := tracer.Prepare(Settings{})
	if tracer.Apply(setup); err != nil || tracer.queue.SpanProcessor != nil {
		t.Fatalf("got %v, and the processor %v", err, tracer.queue.SpanProcessor)
	}
	head := &http1.Request{Head: http1.Head{Header: http1.Header{{Name: []byte("traceparent"), Value: []byte("x")}}}}
	end := new(record.Record)
	allocations := testing.AllocsPerRun(100, func() {
		r := tracer.Begin(head, time.Time{})
		if r.Spans() != nil || r.Replaces(head.Header[0]) || r.TraceID() != [16]byte{} {
			t.Error("the request is traced")
		}
		r.End(end)
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

// hanging is a collector that takes nothing until it is released.
type hanging struct{ release chan struct{} }

func (h hanging) ExportSpans(ctx context.Context, _ []sdk.ReadOnlySpan) error {
	select {
	case <-h.release:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (hanging) Shutdown(context.Context) error { return nil }

func TestSilentCollectorCostsOnlyCountedSpans(t *testing.T) {
	const requests = 3 * sdk.DefaultMaxQueueSize
	for _, recovers := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			tracer, collector := newTracer(), hanging{make(chan struct{})}
			setup, err := tracer.Prepare(Settings{URL: "http://127.0.0.1:1/v1/traces"})
			if err != nil {
				t.Fatal(err)
			}
			setup.exporter = collector
			tracer.Apply(setup)
			began := time.Now()
			for range requests {
				tracer.Begin(new(http1.Request), began).End(new(record.Record))
			}
			if held := tracer.queue.held.Load(); time.Since(began) != 0 || held != sdk.DefaultMaxQueueSize {
				t.Errorf("requests waited for %v, and %d spans are held", time.Since(began), held)
			}
			wantExported, wantWait := uint64(0), flushTime
			if recovers {
				wantExported, wantWait = sdk.DefaultMaxQueueSize, 0
				close(collector.release)
			}
			tracer.Close()
			exported, dropped := tracer.queue.exported.Get(), tracer.queue.dropped.Get()
			if exported != wantExported || exported+dropped != requests || time.Since(began) != wantWait {
				t.Errorf("%d spans were exported and %d dropped, and closing took %v", exported, dropped, time.Since(began))
			}
		})
	}
}
