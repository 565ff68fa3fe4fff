package engine

import (
	"net/http"
	"slices"
	"sync"
	"time"
)

// Each of the two logs keeps this much, dropping the oldest first.
const (
	maxRecords     = 4096
	maxRecordBytes = 64 << 20
)

// Record is a request as it arrived, and what has become of it so far.
type Record struct {
	At         time.Time   `json:"at"`
	Method     string      `json:"method"`
	Path       string      `json:"path"`
	URI        string      `json:"uri"` // the target as it was spelt
	Host       string      `json:"host"`
	Header     http.Header `json:"header"`
	Body       []byte      `json:"body"`
	RemoteAddr string      `json:"remote_addr"`

	Model        string `json:"model"`
	Rank         int    `json:"rank"`
	PromptTokens int    `json:"prompt_tokens"`
	CachedTokens int    `json:"cached_tokens"`
	Transferred  bool   `json:"transferred"` // its KV cache came from a prefill engine
	Status       int    `json:"status"`      // 0 until the head is written
	Done         bool   `json:"done"`
	Aborted      bool   `json:"aborted"` // the connection closed before the answer was whole
}

// isProbe tells the routes that a balancer calls on its own from those that do work.
func isProbe(path string) bool {
	switch path {
	case "/health", "/health_generate", "/ready", "/ping", "/version", "/load", "/metrics", "/v1/models", "/v1/loads",
		"/openapi.json", "/props", "/server_info", "/tokenize", "/apply-template", "/slots", "/kv_event_sources",
		"/", "/api/ps", "/api/show":
		return true
	}
	return false
}

type recorder struct {
	discard bool

	mu              sync.Mutex
	work, probes    recordLog
	count, inflight int
}

type recordLog struct {
	records []*Record
	bytes   int
}

func (l *recordLog) add(r *Record) {
	l.records = append(l.records, r)
	l.bytes += len(r.Body)
	for len(l.records) > maxRecords || l.bytes > maxRecordBytes && len(l.records) > 1 {
		l.bytes -= len(l.records[0].Body)
		l.records[0] = nil
		l.records = l.records[1:]
	}
}

func (rec *recorder) begin(r *http.Request, body []byte) *Record {
	record := &Record{At: time.Now(), Method: r.Method, Path: r.URL.Path, URI: r.RequestURI, Host: r.Host,
		Header: r.Header, Body: body, RemoteAddr: r.RemoteAddr}
	rec.mu.Lock()
	defer rec.mu.Unlock()
	log := &rec.probes
	if !isProbe(record.Path) {
		log = &rec.work
		rec.count++
		rec.inflight++
	}
	if !rec.discard {
		log.add(record)
	}
	return record
}

func (rec *recorder) update(record *Record, change func(*Record)) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	change(record)
}

func (rec *recorder) end(record *Record, aborted bool) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	record.Done, record.Aborted = true, aborted
	if !isProbe(record.Path) {
		rec.inflight--
	}
}

func (rec *recorder) snapshot(log *recordLog) []Record {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	records := make([]Record, len(log.records))
	for i, r := range log.records {
		records[i] = *r
	}
	return records
}

// Requests returns the latest requests, oldest first, unknown paths included. It leaves out what a balancer
// asks on its own: health, metrics, models, /openapi.json and /tokenize. Seen has those.
func (e *Engine) Requests() []Record { return e.records.snapshot(&e.records.work) }

// Last returns the latest of Requests, or the zero Record.
func (e *Engine) Last() Record {
	records := e.Requests()
	if len(records) == 0 {
		return Record{}
	}
	return records[len(records)-1]
}

// Seen returns the latest requests for one path, probe or not.
func (e *Engine) Seen(path string) []Record {
	log := &e.records.work
	if isProbe(path) {
		log = &e.records.probes
	}
	return slices.DeleteFunc(e.records.snapshot(log), func(r Record) bool { return r.Path != path })
}

// Count returns how many requests other than probes have arrived, whether or not they are still on record.
func (e *Engine) Count() int {
	e.records.mu.Lock()
	defer e.records.mu.Unlock()
	return e.records.count
}

// Inflight returns how many of those are still open.
func (e *Engine) Inflight() int {
	e.records.mu.Lock()
	defer e.records.mu.Unlock()
	return e.records.inflight
}
