// Package admin answers the admin listener: health, metrics, the JSON API, profiles and the status page.
package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/pprof"
	"time"

	"warmpath/assets/textfile"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/admin/exposition"
)

const (
	maxTargetBytes  = 64 << 10
	maxExplainBytes = 64 << 20
	maxExplains     = 4
	bodyTimeout     = 30 * time.Second
)

// Daemon is what the handlers ask. An *api.Error from it is sent as it is, and any other as a 500.
type Daemon interface {
	AdminTokens() Tokens
	Ready() error
	WriteMetrics(w io.Writer)
	Status() api.Status
	Endpoints() []api.Endpoint
	Tokenizers() []api.Tokenizer
	Add(ctx context.Context, target api.Target) ([]api.Endpoint, error)
	Remove(ctx context.Context, target api.Target) ([]api.Endpoint, error)
	Drain(ctx context.Context, target api.Target) ([]api.Endpoint, error)
	Undrain(ctx context.Context, target api.Target) ([]api.Endpoint, error)
	// Explain says how a request with this path, header and body would be routed.
	Explain(ctx context.Context, path string, header http.Header, body []byte) (any, error)
}

// Handler serves the admin routes, each behind the same guard.
type Handler struct {
	daemon   Daemon
	mux      *http.ServeMux
	explains chan struct{}
}

// New returns the handler, which shows page at its root.
func New(daemon Daemon, page http.Handler) *Handler {
	h := &Handler{daemon, http.NewServeMux(), make(chan struct{}, maxExplains)}
	h.mux.Handle("GET /{$}", page)
	h.mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	h.mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := daemon.Ready(); err != nil {
			writeError(w, Errorf(http.StatusServiceUnavailable, "not_ready", "%v", err))
			return
		}
		fmt.Fprintln(w, "ok")
	})
	h.mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		var page bytes.Buffer
		daemon.WriteMetrics(&page)
		exposition.Write(w, page.Bytes())
	})
	h.Handle("GET /api/status", func(*http.Request) (any, error) { return daemon.Status(), nil })
	h.Handle("GET /api/tokenizers", func(*http.Request) (any, error) { return daemon.Tokenizers(), nil })
	h.Handle("GET /api/endpoints", func(*http.Request) (any, error) { return daemon.Endpoints(), nil })
	h.Handle("POST /api/endpoints", change(daemon.Add))
	h.Handle("POST /api/endpoints/remove", change(daemon.Remove))
	h.Handle("POST /api/endpoints/drain", change(daemon.Drain))
	h.Handle("POST /api/endpoints/undrain", change(daemon.Undrain))
	h.Handle("POST /api/explain", h.explain)
	h.mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	h.mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	h.mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)

	return h
}

// Handle adds a route whose result is sent as JSON.
func (h *Handler) Handle(pattern string, answer func(*http.Request) (any, error)) {
	h.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout))
		}
		if result, err := answer(r); err != nil {
			writeError(w, err)
		} else {
			writeJSON(w, http.StatusOK, result)
		}
	})
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	if refusal := guard(r, h.daemon.AdminTokens()); refusal != nil {
		if refusal.Status == http.StatusUnauthorized {
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		writeError(w, refusal)
		return
	}
	if _, pattern := h.mux.Handler(r); pattern != "" {
		h.mux.ServeHTTP(w, r)
		return
	}
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		if _, pattern := h.mux.Handler(&http.Request{Method: method, URL: r.URL}); pattern != "" {
			w.Header().Set("Allow", method)
			writeError(w, Errorf(http.StatusMethodNotAllowed, "method_not_allowed", "use %s for this route", method))
			return
		}
	}
	writeError(w, Errorf(http.StatusNotFound, "not_found", "this is the admin listener, and it has no such route"))
}

// Server returns a server for the handler, with limits on slow and silent clients.
func (h *Handler) Server(logger *slog.Logger) *http.Server {
	return &http.Server{
		Handler:           h,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       5 * time.Minute,
		WriteTimeout:      5 * time.Minute,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(logger.Handler(), slog.LevelDebug),
	}
}

func change(apply func(context.Context, api.Target) ([]api.Endpoint, error)) func(*http.Request) (any, error) {
	return func(r *http.Request) (any, error) {
		body, err := readBody(r, maxTargetBytes)
		if err != nil {
			return nil, err
		}
		var target api.Target
		decoder := json.NewDecoder(bytes.NewReader(textfile.Decode(body)))
		decoder.DisallowUnknownFields()
		if err = decoder.Decode(&target); err == nil && decoder.More() {
			err = errors.New("more follows the object")
		} else if err == nil && target.URL == "" {
			err = errors.New("url is missing")
		}
		if err != nil {
			return nil, Errorf(http.StatusBadRequest, "invalid_body", `want a body like {"url": "http://host:8000"}: %v`, err)
		}
		return apply(r.Context(), target)
	}
}

func (h *Handler) explain(r *http.Request) (any, error) {
	select {
	case h.explains <- struct{}{}:
		defer func() { <-h.explains }()
	default:
		return nil, Errorf(http.StatusTooManyRequests, "too_many_requests", "%d explanations are already under way", maxExplains)
	}
	body, err := readBody(r, maxExplainBytes)
	if err != nil {
		return nil, err
	}
	return h.daemon.Explain(r.Context(), r.URL.Query().Get("path"), r.Header, body)
}

func readBody(r *http.Request, limit int64) ([]byte, error) {
	body, err := io.ReadAll(io.LimitReader(r.Body, limit+1))
	if err != nil {
		return nil, Errorf(http.StatusBadRequest, "invalid_body", "read the body: %v", err)
	}
	if int64(len(body)) > limit {
		return nil, Errorf(http.StatusRequestEntityTooLarge, "body_too_large", "the body is over %d bytes", limit)
	}
	return body, nil
}

// Errorf makes a refusal.
func Errorf(status int, code, format string, args ...any) *api.Error {
	kind := "invalid_request_error"
	if status >= http.StatusInternalServerError {
		kind = "server_error"
	}
	return &api.Error{Status: status, Code: code, Type: kind, Message: fmt.Sprintf(format, args...)}
}

func writeError(w http.ResponseWriter, err error) {
	refusal, ok := errors.AsType[*api.Error](err)
	if !ok {
		refusal = Errorf(http.StatusInternalServerError, "internal_error", "%v", err)
	}
	writeJSON(w, refusal.Status, map[string]*api.Error{"error": refusal})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	body, err := json.Marshal(value)
	if err != nil {
		writeError(w, err)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n'))
}
