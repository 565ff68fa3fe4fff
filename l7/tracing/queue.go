package tracing

import (
	"context"
	"log/slog"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
	sdk "go.opentelemetry.io/otel/sdk/trace"
)

const (
	// flushTime is how long a collector can hold up the end of the process.
	flushTime = 2 * time.Second
	// batchDelay is how long a span waits for others, unless OTEL_BSP_SCHEDULE_DELAY says.
	batchDelay = time.Second
	warnEvery  = time.Minute
)

// queue stands on both sides of the SDK's batch processor, as its way in and as its exporter.
// It counts what that would drop in silence, and lets the collector change under it.
type queue struct {
	// SpanProcessor is nil before start.
	sdk.SpanProcessor
	logger *slog.Logger
	// life ends an export that outlasts flushTime.
	life    context.Context
	endLife context.CancelFunc

	// exporter is written by Tracer.Apply, before any span can end.
	exporter atomic.Pointer[sdk.SpanExporter]
	// held counts the spans that have ended and are neither sent nor dropped. It is at most size.
	held atomic.Int64
	size int
	// warnedAt belongs to the batch processor's goroutine.
	warnedAt time.Time

	exported, dropped *metrics.Counter
}

func newQueue(logger *slog.Logger, set *metrics.Set) *queue {
	q := &queue{
		logger:   logger,
		exported: set.GetOrCreateCounter(`warmpath_spans_total{outcome="exported"}`),
		dropped:  set.GetOrCreateCounter(`warmpath_spans_total{outcome="dropped"}`),
	}
	q.life, q.endLife = context.WithCancel(context.Background())
	return q
}

func (q *queue) start() sdk.SpanProcessor {
	q.size = sdk.DefaultMaxQueueSize
	if size, err := strconv.Atoi(os.Getenv("OTEL_BSP_MAX_QUEUE_SIZE")); err == nil && size > 0 {
		q.size = size
	}
	options := []sdk.BatchSpanProcessorOption{sdk.WithMaxQueueSize(q.size)}
	if os.Getenv("OTEL_BSP_SCHEDULE_DELAY") == "" {
		options = append(options, sdk.WithBatchTimeout(batchDelay))
	}
	q.SpanProcessor = sdk.NewBatchSpanProcessor(outlet{q}, options...)
	return q
}

// OnEnd implements sdk.SpanProcessor. It never waits.
func (q *queue) OnEnd(span sdk.ReadOnlySpan) {
	if q.held.Add(1) > int64(q.size) {
		q.held.Add(-1)
		q.dropped.Inc()
		return
	}
	q.SpanProcessor.OnEnd(span)
}

func (q *queue) close() {
	defer q.endLife()
	if q.SpanProcessor != nil {
		defer time.AfterFunc(flushTime, q.endLife).Stop()
		_ = q.Shutdown(context.Background()) // It fails only if the context ends.
	}
}

// outlet is the sdk.SpanExporter of a queue.
type outlet struct{ queue *queue }

// ExportSpans returns no error, because the SDK would print it outside our log.
func (o outlet) ExportSpans(ctx context.Context, spans []sdk.ReadOnlySpan) error {
	q := o.queue
	defer q.held.Add(-int64(len(spans)))
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(q.life, cancel)()
	err := (*q.exporter.Load()).ExportSpans(ctx, spans)
	if err == nil {
		q.exported.Add(len(spans))
		return nil
	}
	q.dropped.Add(len(spans))
	if time.Since(q.warnedAt) > warnEvery {
		q.warnedAt = time.Now()
		// The cause may quote the collector's whole answer.
		cause := err.Error()
		q.logger.Warn("the collector did not take some spans, so they are dropped", "spans", len(spans), "cause", cause[:min(len(cause), 500)])
	}
	return nil
}

func (outlet) Shutdown(context.Context) error { return nil }
