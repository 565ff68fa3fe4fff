package record

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
)

const (
	// queuedLines is how far the access log may fall behind before lines are dropped.
	queuedLines = 4096
	// batchBytes is about the most that one write holds.
	batchBytes = 48 << 10
)

// accessLog writes a line for each request, off the requests' path.
type accessLog struct {
	// enabled is written by setOutput.
	enabled atomic.Bool
	queue   chan *Record
	dropped *metrics.Counter

	mu    sync.Mutex
	out   io.Writer
	batch bytes.Buffer
	lines slog.Handler
	// torn is set while the output ends in part of a line.
	torn bool
}

func newAccessLog(set *metrics.Set) *accessLog {
	a := &accessLog{queue: make(chan *Record, queuedLines), dropped: set.GetOrCreateCounter("warmpath_access_log_dropped_total")}
	a.lines = slog.NewJSONHandler(&a.batch, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.LevelKey || a.Key == slog.MessageKey || a.Value.Kind() == slog.KindString && a.Value.String() == "" {
			return slog.Attr{}
		}
		return a
	}})
	return a
}

func (a *accessLog) setOutput(w io.Writer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.out = w
	a.enabled.Store(w != nil)
}

func (a *accessLog) add(r *Record) {
	if !a.enabled.Load() {
		return
	}
	select {
	case a.queue <- new(*r):
	default:
		a.dropped.Inc()
	}
}

func (a *accessLog) run(ctx context.Context) {
	for {
		select {
		case r := <-a.queue:
			a.write(r)
		case <-ctx.Done():
			if len(a.queue) == 0 {
				return
			}
		}
	}
}

// write logs r and whatever else is queued. Only whole lines reach the file, which a successor
// process may be appending to as well.
func (a *accessLog) write(r *Record) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.out == nil {
		return
	}
	if a.torn {
		_, err := io.WriteString(a.out, "\n")
		if err != nil {
			a.dropped.Inc()
			return
		}
		a.torn = false
	}
	a.batch.Reset()
	_ = a.lines.Handle(context.Background(), r.line())
	for len(a.queue) > 0 && a.batch.Len() < batchBytes {
		_ = a.lines.Handle(context.Background(), (<-a.queue).line())
	}
	text := a.batch.Bytes()
	if n, err := a.out.Write(text); err != nil {
		whole := bytes.LastIndexByte(text[:n], '\n') + 1
		a.dropped.Add(bytes.Count(text[whole:], []byte("\n")))
		a.torn = n > whole && !takeBack(a.out, int64(n-whole))
	}
}

// takeBack removes the last n bytes that were written to a file, which works on a full disk too.
// It reports whether it could.
func takeBack(w io.Writer, n int64) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	start, err := file.Seek(-n, io.SeekCurrent)
	if err != nil {
		return false
	}
	// Another process's lines must stay.
	if info, err := file.Stat(); err == nil && info.Size() == start+n && file.Truncate(start) == nil {
		return true
	}
	_, _ = file.Seek(0, io.SeekEnd)
	return false
}

func (r *Record) line() slog.Record {
	millis := func(key string, d time.Duration) slog.Attr { return slog.Float64(key, float64(d.Microseconds())/1000) }
	line := slog.NewRecord(r.Time, slog.LevelInfo, "", 0)
	line.AddAttrs(
		slog.String("request_id", r.RequestID()), slog.String("client", r.Peer.String()), slog.String("tenant", r.Tenant),
		slog.String("route", r.RouteName()), slog.String("model", r.Model), slog.String("asked_model", r.AskedModel),
		slog.String("conversation", r.Conversation), slog.Bool("stream", r.Streamed),
		slog.Int("status", r.Status), slog.String("ended_by", string(r.EndedBy)), slog.String("error", r.Error),
		slog.String("rule", r.Rule), slog.String("pool", r.Pool), slog.String("endpoint", r.Endpoint),
		slog.String("prefill_endpoint", r.PrefillEndpoint), slog.Int("attempts", r.Attempts),
		slog.String("affinity", r.Affinity), slog.String("tokenized", r.Tokenized),
		slog.Int("prompt_tokens", r.PromptTokens), slog.Int("predicted_cached_tokens", r.PredictedTokens),
	)
	if r.StreamError != 0 {
		line.AddAttrs(slog.Int("stream_error", r.StreamError))
	}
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
