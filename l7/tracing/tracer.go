// Package tracing describes requests as OpenTelemetry spans, and sends those to a collector by OTLP/HTTP.
//
// No span holds text of a prompt or an answer, or anything of a key. No request waits for the collector.
package tracing

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/VictoriaMetrics/metrics"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"
)

// Settings turn tracing on. The SDK reads the rest from the standard OTEL_ variables.
type Settings struct {
	// URL is where spans are posted, with its path. Without one, tracing is off.
	URL string
	// SampleRatio is the share of new traces that are kept. If it is nil, the SDK chooses the sampler.
	SampleRatio *float64
}

// A Tracer begins the traces of requests. It is off until a Setup is applied, and a nil one always is.
type Tracer struct {
	logger  *slog.Logger
	version string
	// queue is started by the first Setup that needs it, and outlives each, as their open spans do.
	queue     *queue
	processor func() sdk.SpanProcessor
	// current is written by Apply, and is nil while tracing is off.
	current atomic.Pointer[Setup]
}

// A Setup is what Settings amount to. It holds nothing that must be closed.
type Setup struct {
	tracer   trace.Tracer
	exporter sdk.SpanExporter
}

// New registers its metrics in set. Close must follow.
func New(version string, logger *slog.Logger, set *metrics.Set) *Tracer {
	t := &Tracer{logger: logger, version: version, queue: newQueue(logger, set)}
	t.processor = sync.OnceValue(t.queue.start)
	return t
}

// Prepare does what can fail about Settings, and sends nothing. It returns nil for tracing that is off.
func (t *Tracer) Prepare(s Settings) (*Setup, error) {
	if s.URL == "" {
		return nil, nil
	}
	ctx := context.Background()
	exporter, err := otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(s.URL))
	if err != nil {
		return nil, fmt.Errorf("set up the OTLP exporter: %w", err)
	}
	service, err := resource.New(ctx, resource.WithAttributes(semconv.ServiceName("warmpath"), semconv.ServiceVersion(t.version)),
		resource.WithTelemetrySDK(), resource.WithHost(), resource.WithProcessPID(), resource.WithFromEnv())
	if errors.Is(err, resource.ErrPartialResource) {
		t.logger.Warn("some of OTEL_RESOURCE_ATTRIBUTES is ignored", "cause", err)
	} else if err != nil {
		return nil, fmt.Errorf("describe this service: %w", err)
	}
	options := []sdk.TracerProviderOption{sdk.WithResource(service), sdk.WithSpanProcessor(t.processor())}
	if s.SampleRatio != nil {
		options = append(options, sdk.WithSampler(sdk.ParentBased(sdk.TraceIDRatioBased(*s.SampleRatio))))
	}
	tracer := sdk.NewTracerProvider(options...).Tracer("warmpath", trace.WithSchemaURL(semconv.SchemaURL))
	return &Setup{tracer: tracer, exporter: exporter}, nil
}

// Apply takes what Prepare returned, for the requests that begin later. Spans that have yet to be
// sent go to the latest collector.
func (t *Tracer) Apply(s *Setup) {
	if s != nil {
		t.queue.exporter.Store(&s.exporter)
	}
	t.current.Store(s)
}

// Close sends the spans that have ended, or gives them up after flushTime. It must not run beside Prepare.
func (t *Tracer) Close() { t.queue.close() }
