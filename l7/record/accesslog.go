package record

import (
	"context"
	"encoding/hex"
	"io"
	"log/slog"
	"time"
)

// accessFormat is the format of the access log.
func accessFormat(w io.Writer) func(*Record) {
	lines := slog.NewJSONHandler(w, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.LevelKey || a.Key == slog.MessageKey || a.Value.Kind() == slog.KindString && a.Value.String() == "" {
			return slog.Attr{}
		}
		return a
	}})
	return func(r *Record) { _ = lines.Handle(context.Background(), r.line()) }
}

func (r *Record) line() slog.Record {
	millis := func(key string, d time.Duration) slog.Attr { return slog.Float64(key, float64(d.Microseconds())/1000) }
	line := slog.NewRecord(r.Time, slog.LevelInfo, "", 0)
	line.AddAttrs(
		slog.String("request_id", r.RequestID()), slog.String("client", r.client()), slog.String("tenant", r.Tenant),
		slog.String("route", r.RouteName()), slog.String("model", r.Model), slog.String("asked_model", r.AskedModel),
		slog.String("conversation", r.Conversation), slog.Bool("stream", r.Streamed),
		slog.Int("status", r.Status), slog.String("ended_by", string(r.EndedBy)), slog.String("error", r.Error),
		slog.String("rule", r.Rule), slog.String("pool", r.Pool), slog.String("endpoint", r.Endpoint),
		slog.String("prefill_endpoint", r.PrefillEndpoint), slog.Int("attempts", r.Attempts),
		slog.String("affinity", r.Affinity), slog.String("tokenized", r.Tokenized),
		slog.Int("prompt_tokens", r.PromptTokens), slog.Int("predicted_cached_tokens", r.PredictedTokens),
		slog.String("reason", string(r.Reason)), slog.Int("best_cached_tokens", r.BestTokens), slog.String("best_endpoint", r.BestEndpoint),
		slog.String("fallback_for", r.FallbackFor),
	)
	if r.TraceID != [16]byte{} {
		line.AddAttrs(slog.String("trace_id", hex.EncodeToString(r.TraceID[:])))
	}
	if r.StreamError != 0 {
		line.AddAttrs(slog.Int("stream_error", r.StreamError))
	}
	if r.Resumed > 0 {
		line.AddAttrs(slog.Int("resumed", r.Resumed))
	}
	if r.CachedTokens >= 0 {
		line.AddAttrs(slog.Int("cached_tokens", r.CachedTokens))
	}
	if r.OutputTokens > 0 || r.Counted {
		line.AddAttrs(slog.Int("output_tokens", r.OutputTokens))
	}
	if r.Counted {
		line.AddAttrs(slog.Bool("tokens_estimated", r.Estimated()))
	}
	line.AddAttrs(millis("decode_ms", r.Decode), millis("tokenize_ms", r.Tokenize), millis("queue_ms", r.Queue+r.EngineWait))
	if r.TTFT > 0 {
		line.AddAttrs(millis("ttft_ms", r.TTFT))
	}
	line.AddAttrs(millis("duration_ms", r.Duration))
	return line
}

// client leaves out a port that isn't known.
func (r *Record) client() string {
	if r.Peer.Port() == 0 {
		return r.Peer.Addr().String()
	}
	return r.Peer.String()
}
