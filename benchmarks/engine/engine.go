// Package engine simulates a vLLM server over HTTP: a real prefix cache, prefill and decode timing, scriptable
// faults and a record of what it was sent. It needs no cgo, so any test can import it.
package engine

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"warmpath/benchmarks/engine/model"
	"warmpath/benchmarks/engine/publish"
)

const maxBodyBytes = 256 << 20

// Flavor selects whose metrics, load routes and native routes the engine has.
type Flavor string

// Flavors.
const (
	VLLM        Flavor = "vllm"
	SGLang      Flavor = "sglang"
	LlamaCpp    Flavor = "llamacpp"
	Ollama      Flavor = "ollama"
	TensorRTLLM Flavor = "tensorrt_llm"
)

// Options describes an engine. The zero value serves the model "demo" at the reference fleet's speed.
type Options struct {
	Models      []string // names of the one base model
	Adapters    []string // LoRA adapters on it
	MaxModelLen int      // default 1,048,576
	Flavor      Flavor
	Ranks       int // data-parallel ranks, each with its own cache and queue; default 1
	// FirstRank makes the engine a later node of vLLM's hybrid or external data-parallel mode. Its metrics and
	// the ports of its events count ranks from there, and its requests from 0.
	FirstRank int
	Slots     int    // what llama.cpp says that it runs at once; default 4
	Root      string // where the base model was loaded from; default /models/NAME

	// Timing holds the cache size and the speeds. See Fast.
	Timing model.Config
	// OutputTokens is generated when a request sets no limit; default 16. Any limit is reached exactly.
	OutputTokens int
	// Tokenize gives the ids of a chat or completion body. By default every four bytes of text are a token.
	Tokenize func(body []byte, chat bool) ([]uint32, error)
	// Detokenize undoes Tokenize for a completion's prompt.
	Detokenize func(ids []uint32) string
	// TokenizeAPI, if set, gives vLLM's ids for a body sent to /v1/messages or /v1/responses.
	TokenizeAPI func(body []byte, messages bool) ([]uint32, error)

	APIKey        string // required under /v1, /v2 and /inference, as in vLLM
	KeyEverywhere bool   // and on every other route

	Unmounted      []string // paths that answer 404 and are absent from /openapi.json
	NoCachedTokens bool     // leave prompt_tokens_details null, as vLLM does by default
	NoRecords      bool     // count requests without keeping them

	// Omni mounts vllm-omni's routes for images, speech and video as well.
	Omni bool

	// AutoTruncate and Priorities are SGLang's --allow-auto-truncate and --enable-priority-scheduling.
	// Without the second, it refuses a priority, as with --abort-on-priority-when-disabled.
	AutoTruncate, Priorities bool

	// Role and Link make the engine one side of a prefill/decode pair.
	Role Role
	Link *Link

	// For Start only.
	Listen    string        // host:port or unix:PATH; default 127.0.0.1:0
	KeepAlive time.Duration // idle connections are closed after this; default 5 s, as in vLLM
	// Events publishes KV events, each rank on the ports after the last. Legacy also makes events arrays.
	Events *publish.Options
}

// Fast is a timing with no noticeable delay, for tests that aren't about time.
func Fast() model.Config { return Paced(time.Microsecond) }

// Paced is a timing with instant prefill and a fixed time per output token.
func Paced(perToken time.Duration) model.Config {
	return model.Config{PrefillRate: 1e9, DecodeStep: perToken}
}

// Engine is the HTTP handler of one simulated engine.
type Engine struct {
	opts    Options
	mux     *http.ServeMux
	mounted []route
	faults  faultList
	records recorder
	process atomic.Pointer[process] // replaced by Reboot

	publishers atomic.Pointer[[]*publish.Publisher] // by rank; written by the Server

	mu                         sync.Mutex
	models, adapters           []string
	extraRunning, extraWaiting int
}

// process is the state that a restart loses.
type process struct {
	started   time.Time
	ranks     []*rank
	responses responseStore
	videos    videoStore
	nextRank  atomic.Uint32
	woken     atomic.Pointer[chan struct{}] // set while asleep, and closed on waking
	unloaded  atomic.Bool                   // llama.cpp sleeps, until anything needs its model
}

// New returns an engine with an empty cache. It starts no goroutine.
func New(opts Options) *Engine {
	if len(opts.Models) == 0 {
		opts.Models = []string{"demo"}
	}
	opts.MaxModelLen = cmp.Or(opts.MaxModelLen, 1<<20)
	opts.Flavor = cmp.Or(opts.Flavor, VLLM)
	opts.Slots = cmp.Or(opts.Slots, 4)
	opts.Ranks = cmp.Or(opts.Ranks, 1)
	opts.OutputTokens = cmp.Or(opts.OutputTokens, 16)
	opts.Timing = model.New(opts.Timing).Config()

	e := &Engine{opts: opts, models: opts.Models, adapters: opts.Adapters}
	e.records.discard = opts.NoRecords
	e.mount()
	e.Reboot()
	return e
}

// Reboot forgets the cache and the stored responses, and changes the start time. Faults and records stay.
func (e *Engine) Reboot() {
	p := &process{started: time.Now()}
	for i := range e.opts.Ranks {
		p.ranks = append(p.ranks, newRank(e.opts.Timing, func(event model.Event) {
			if e.process.Load() == p {
				e.announce(i, event)
			}
		}))
		if publisher := e.Publisher(i); publisher != nil {
			publisher.Rewind()
		}
	}
	e.process.Store(p)
}

// ClearCache empties every rank's cache, as /reset_prefix_cache does.
func (e *Engine) ClearCache() {
	for _, r := range e.process.Load().ranks {
		r.clearCache()
	}
}

// SetModels replaces the served names and the adapters.
func (e *Engine) SetModels(models, adapters []string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.models, e.adapters = slices.Clone(models), slices.Clone(adapters)
}

// SetExtraLoad adds to every rank's exported figures, as another balancer's requests would.
func (e *Engine) SetExtraLoad(running, waiting int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.extraRunning, e.extraWaiting = running, waiting
}

// Loads returns each rank's exported figures.
func (e *Engine) Loads() []model.Load {
	e.mu.Lock()
	defer e.mu.Unlock()
	var loads []model.Load
	for _, r := range e.process.Load().ranks {
		load := r.load()
		load.Running += e.extraRunning
		load.Waiting += e.extraWaiting
		loads = append(loads, load)
	}
	return loads
}

func (e *Engine) served() (models, adapters []string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.models, e.adapters
}

// ServeHTTP records the request, applies any fault, and answers it.
func (e *Engine) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if strings.HasPrefix(r.URL.Path, "/sim/") {
		e.mux.ServeHTTP(w, r)
		return
	}
	c := &call{engine: e, w: w, r: r, process: e.process.Load()}
	var body bytes.Buffer
	body.Grow(int(min(max(r.ContentLength, 0), maxBodyBytes)) + bytes.MinRead)
	_, err := body.ReadFrom(http.MaxBytesReader(w, r.Body, maxBodyBytes))
	c.body = body.Bytes()
	c.record = e.records.begin(r, c.body)
	defer func() {
		aborted := r.Context().Err() != nil && !c.complete
		e.records.end(c.record, aborted)
		if aborted {
			panic(http.ErrAbortHandler) // or net/http would finish the response for a half-closed client
		}
	}()

	if err != nil {
		var tooLarge *http.MaxBytesError
		if errors.As(err, &tooLarge) {
			c.fail(refuse(http.StatusRequestEntityTooLarge, "The body is too large."))
		} else {
			c.fail(refuse(http.StatusBadRequest, "The body could not be read."))
		}
		return
	}
	c.fault = e.faults.take(r.URL.Path, onReusedConnection(r.Context()))
	if !c.faultBeforeHead() {
		return
	}
	if !e.authorized(r) {
		c.json(http.StatusUnauthorized, object{"error": "Unauthorized"})
		return
	}
	r.Body = io.NopCloser(bytes.NewReader(c.body))
	e.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callKey{}, c)))
}

func (e *Engine) authorized(r *http.Request) bool {
	guarded := e.opts.KeyEverywhere || slices.ContainsFunc([]string{"/v1", "/v2", "/inference"},
		func(prefix string) bool { return strings.HasPrefix(r.URL.Path, prefix) })
	return e.opts.APIKey == "" || !guarded || r.Header.Get("Authorization") == "Bearer "+e.opts.APIKey
}
