package proxy

import (
	"bufio"
	"context"
	"io"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
)

const (
	recentRecords = 64
	// queuedRecords is how far the access log may fall behind before lines are dropped.
	queuedRecords = 4096
)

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

// Record is what became of one request. It holds nothing of the prompt or of any key.
type Record struct {
	// Time is when the request had arrived in full. The durations count from there.
	Time time.Time
	Peer netip.AddrPort

	Route, Model, Tenant, Rule, Pool    string
	Endpoint, PrefillEndpoint, Affinity string
	Streamed                            bool
	Attempts                            int
	// Tokenized is the tokenizer's outcome, or empty if it wasn't asked.
	Tokenized string
	// PromptTokens is the engine's count if it gave one. CachedTokens is -1 if it gave none.
	PromptTokens, PredictedTokens, CachedTokens int

	Status  int
	EndedBy EndedBy
	// Error is the code of an error that the balancer made.
	Error string

	Decode, Tokenize, Queue, TTFT, Duration time.Duration

	id       [64]byte
	idLength uint8
}

// RequestID is the start of the request's X-Request-Id.
func (r *Record) RequestID() string { return string(r.id[:r.idLength]) }

// journal keeps the latest records, and writes the access log off the requests' path.
type journal struct {
	mu     sync.Mutex
	recent [recentRecords]Record
	added  int

	// logging is written by SetAccessLog.
	logging atomic.Bool
	queue   chan *Record
	dropped *metrics.Counter

	writing sync.Mutex
	out     *bufio.Writer
	lines   slog.Handler
}

func newJournal(set *metrics.Set) *journal {
	return &journal{queue: make(chan *Record, queuedRecords), dropped: set.GetOrCreateCounter("warmpath_access_log_dropped_total")}
}

// SetAccessLog sends one JSON line for each request to w, or none if w is nil. Once it returns,
// the earlier writer is no longer used.
func (p *Proxy) SetAccessLog(w io.Writer) {
	j := p.journal
	j.writing.Lock()
	defer j.writing.Unlock()
	j.logging.Store(w != nil)
	if j.out = nil; w == nil {
		return
	}
	j.out = bufio.NewWriterSize(&forgiving{w, j.dropped}, 64<<10)
	j.lines = slog.NewJSONHandler(j.out, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.LevelKey || a.Key == slog.MessageKey || a.Value.Kind() == slog.KindString && a.Value.String() == "" {
			return slog.Attr{}
		}
		return a
	}})
}

// forgiving counts a failed write, which would otherwise stop a bufio.Writer for good.
type forgiving struct {
	io.Writer
	failures *metrics.Counter
}

func (f *forgiving) Write(p []byte) (int, error) {
	if _, err := f.Writer.Write(p); err != nil {
		f.failures.Inc()
	}
	return len(p), nil
}

// Recent returns the latest requests that were given an endpoint, newest first.
func (p *Proxy) Recent() []Record {
	j := p.journal
	j.mu.Lock()
	defer j.mu.Unlock()
	records := make([]Record, min(j.added, recentRecords))
	for i := range records {
		records[i] = j.recent[(j.added-1-i)%recentRecords]
	}
	return records
}

func (j *journal) add(r *Record) {
	if r.Attempts > 0 {
		j.mu.Lock()
		j.recent[j.added%recentRecords] = *r
		j.added++
		j.mu.Unlock()
	}
	if j.logging.Load() {
		line := *r
		select {
		case j.queue <- &line:
		default:
			j.dropped.Inc()
		}
	}
}

func (j *journal) run(ctx context.Context) {
	for {
		select {
		case r := <-j.queue:
			j.write(r)
		case <-ctx.Done():
			if len(j.queue) == 0 {
				return
			}
		}
	}
}

// write logs r and whatever else is queued. Only whole lines reach the file, which a successor
// process may be appending to as well.
func (j *journal) write(r *Record) {
	j.writing.Lock()
	defer j.writing.Unlock()
	if j.out == nil {
		return
	}
	defer j.out.Flush()
	for {
		_ = j.lines.Handle(context.Background(), r.line())
		if len(j.queue) == 0 || j.out.Available() < 16<<10 {
			return
		}
		r = <-j.queue
	}
}

func (r *Record) line() slog.Record {
	millis := func(key string, d time.Duration) slog.Attr { return slog.Float64(key, float64(d.Microseconds())/1000) }
	line := slog.NewRecord(r.Time, slog.LevelInfo, "", 0)
	line.AddAttrs(
		slog.String("request_id", r.RequestID()), slog.String("client", r.Peer.String()), slog.String("tenant", r.Tenant),
		slog.String("route", r.Route), slog.String("model", r.Model), slog.Bool("stream", r.Streamed),
		slog.Int("status", r.Status), slog.String("ended_by", string(r.EndedBy)), slog.String("error", r.Error),
		slog.String("rule", r.Rule), slog.String("pool", r.Pool), slog.String("endpoint", r.Endpoint),
		slog.String("prefill_endpoint", r.PrefillEndpoint), slog.Int("attempts", r.Attempts),
		slog.String("affinity", r.Affinity), slog.String("tokenized", r.Tokenized),
		slog.Int("prompt_tokens", r.PromptTokens), slog.Int("predicted_cached_tokens", r.PredictedTokens),
	)
	if r.CachedTokens >= 0 {
		line.AddAttrs(slog.Int("cached_tokens", r.CachedTokens))
	}
	line.AddAttrs(millis("decode_ms", r.Decode), millis("tokenize_ms", r.Tokenize), millis("queue_ms", r.Queue))
	if r.TTFT > 0 {
		line.AddAttrs(millis("ttft_ms", r.TTFT))
	}
	line.AddAttrs(millis("duration_ms", r.Duration))
	return line
}
