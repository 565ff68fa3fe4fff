// Package record describes finished requests to the metrics, the access log, the trace and the status page.
// Nothing that routes or relays reads it back.
package record

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net/netip"
	"sync"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/guards/quota"
	"warmpath/l7/record/tracefile"
	"warmpath/l7/router"
)

const (
	// Find searches keptRecords, and Recent gives recentRecords.
	keptRecords   = 2048
	recentRecords = 64
	// How far each log may fall behind. A record for the trace holds up to 32 KB of hashes.
	queuedAccessLines = 4096
	queuedTraceLines  = 1024
)

// StatusClientLeft is the status of a request whose client left before its response.
const StatusClientLeft = 499

// EndedBy says who ended a request.
type EndedBy string

// A complete request's response was relayed or made to its end, whatever its status.
const (
	EndedComplete EndedBy = "complete"
	EndedClient   EndedBy = "client"
	EndedEngine   EndedBy = "engine"
	EndedTimeout  EndedBy = "timeout"
	EndedBalancer EndedBy = "balancer"
)

// Ending names the party behind the end of a request's last attempt.
func Ending(end router.End) EndedBy {
	switch end {
	case router.Answered:
		return EndedComplete
	case router.ClientLeft:
		return EndedClient
	case router.TimedOut:
		return EndedTimeout
	}
	return EndedEngine
}

// Record is what became of one request. It holds no text of the prompt, and nothing of any key.
type Record struct {
	// Time is when the request had arrived in full. The durations count from there.
	Time time.Time
	Peer netip.AddrPort
	// TraceID is OpenTelemetry's, or zero.
	TraceID [16]byte
	// Decision has the engine's count as PromptTokens, if it gave one.
	router.Decision
	// CachedTokens is -1 if the engine gave none.
	CachedTokens int
	// OutputTokens is an estimate if the engine gave no count.
	OutputTokens int
	// Counted is set if a model has worked for the request, so that its tokens are its tenant's usage.
	Counted   bool
	estimated [kinds]bool

	// KeyTenant is Access.Tenant, and Limit the one of its limits that refused the request.
	KeyTenant string
	Limit     quota.Limit

	// Status is what the client was sent, and StreamError that of an error inside a 200.
	Status, StreamError int
	EndedBy             EndedBy
	// Error is the code of an error that the balancer made.
	Error string

	// Resumed is how many times another endpoint took the stream over.
	Resumed int

	TTFT, Duration time.Duration

	id       [64]byte
	idLength uint8
}

// SetRequestID keeps the start of the request's X-Request-Id.
func (r *Record) SetRequestID(id []byte) { r.idLength = uint8(copy(r.id[:], id)) }

// RequestID is what SetRequestID kept.
func (r *Record) RequestID() string { return string(r.id[:r.idLength]) }

// RouteName is empty for a path that has no route.
func (r *Record) RouteName() string {
	if r.Route == nil {
		return ""
	}
	return r.Route.Name
}

// A Recorder takes the records of all requests. Run must be running for the access log and the trace.
type Recorder struct {
	metrics       *requestMetrics
	tenants       *tenantMetrics
	access, trace *lineLog

	mu     sync.Mutex
	recent [keptRecords]Record
	added  int
}

// NewRecorder registers its metrics in set.
func NewRecorder(set *metrics.Set) *Recorder {
	tenants := newTenantMetrics()
	set.RegisterMetricsWriter(tenants.write)
	return &Recorder{
		metrics: newRequestMetrics(set),
		tenants: tenants,
		access:  newLineLog(queuedAccessLines, set.GetOrCreateCounter("warmpath_access_log_dropped_total")),
		trace:   newLineLog(queuedTraceLines, set.GetOrCreateCounter("warmpath_trace_dropped_total")),
	}
}

// Run writes the logs until ctx ends. It should outlast the last request.
func (r *Recorder) Run(ctx context.Context) {
	var logs sync.WaitGroup
	logs.Go(func() { r.trace.run(ctx) })
	r.access.run(ctx)
	logs.Wait()
}

// SetAccessLog sends one JSON line for each request to w, or none if w is nil. Once it returns,
// the earlier writer is no longer used.
func (r *Recorder) SetAccessLog(w io.Writer) { r.access.setOutput(w, accessFormat) }

// SetTrace is SetAccessLog for the trace, which has the requests whose Decision has a Sample.
func (r *Recorder) SetTrace(w io.Writer, key *tracefile.Key) { r.trace.setOutput(w, traceFormat(key)) }

// FirstToken counts a stream's time to its first token, without waiting for its end.
func (r *Recorder) FirstToken(ttft time.Duration) { r.metrics.ttft.Update(ttft.Seconds()) }

// Add takes a finished request. It keeps no pointer to the record.
func (r *Recorder) Add(record *Record) {
	record.CollectTokens()
	// The predictions may have been made from an estimate that was too high.
	record.PredictedTokens, record.BestTokens = min(record.PredictedTokens, record.PromptTokens), min(record.BestTokens, record.PromptTokens)
	record.Tenant = cmp.Or(record.Tenant, record.KeyTenant)
	r.metrics.add(record)
	r.tenants.add(record)
	r.mu.Lock()
	kept := &r.recent[r.added%keptRecords]
	*kept = *record
	kept.Sample = nil
	r.added++
	r.mu.Unlock()
	r.access.add(record)
	if record.Sample != nil {
		r.trace.add(record)
	}
}

// Recent returns the latest requests that were given an endpoint, newest first.
func (r *Recorder) Recent() []Record {
	return r.latest(recentRecords, func(record *Record) bool { return record.Attempts > 0 })
}

// Find returns the latest request with that id, if it is among the last that have ended.
func (r *Recorder) Find(id string) (Record, bool) {
	var wanted Record
	wanted.SetRequestID([]byte(id))
	found := r.latest(1, func(record *Record) bool {
		return bytes.Equal(record.id[:record.idLength], wanted.id[:wanted.idLength])
	})
	if len(found) == 0 {
		return Record{}, false
	}
	return found[0], true
}

func (r *Recorder) latest(most int, wanted func(*Record) bool) (records []Record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := 1; i <= min(r.added, keptRecords) && len(records) < most; i++ {
		if record := &r.recent[(r.added-i)%keptRecords]; wanted(record) {
			record.CollectTokens()
			records = append(records, *record)
		}
	}
	return records
}
