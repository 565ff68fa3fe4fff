// Package model is the discrete-event core of the simulated engine: a prefix cache, prefill and decode.
//
// It is deterministic, does no I/O and reads no clock. Time is a Duration from any origin, supplied by the
// caller and never decreasing. An Engine is not safe for concurrent use.
package model

import (
	"cmp"
	"container/heap"
	"math"
	"slices"
	"time"
)

// Never is what Next returns for an idle engine.
const Never = time.Duration(math.MaxInt64)

// maxOutputTokens bounds the cache that one answer takes. It is pinned from the start, where an engine takes
// it as it goes, so a stream that is merely left open would otherwise empty the cache.
const maxOutputTokens = 8192

// Config describes one engine. The zero value is an engine of the reference fleet.
type Config struct {
	BlockTokens int           // tokens per cache block; default 16
	CacheTokens int           // size of the LRU cache; default 1,000,000
	PrefillRate float64       // uncached tokens per second; default 10,000
	DecodeStep  time.Duration // time per output token; default 25 ms

	// Chunked makes prefill and decode share the device. Each step gives every decoding request one token and
	// prefills up to ChunkTokens. It takes the chunk's time at PrefillRate plus, if anything decodes,
	// DecodeStep + StepPerRequest × batch + StepPerMillionTokens × the batch's prompt tokens.
	// A request waits while the batch is full or its blocks don't fit beside those that are pinned.
	//
	// Otherwise prompts are prefilled one at a time, first come first served, and decode is independent.
	// Blocks that don't fit are not kept.
	Chunked              bool
	ChunkTokens          int           // default 2,048
	MaxBatch             int           // default 256
	StepPerRequest       time.Duration // default 250 µs
	StepPerMillionTokens time.Duration // default 20 ms

	// EveryToken asks for Token events. Without them, a stretch of decoding costs one step of simulation.
	EveryToken bool

	// OnEvent is called in time order from Submit, Cancel, Advance and ClearCache, and must not call them.
	OnEvent func(Event)
}

// Request is one generation. The caller fills the first group and owns the value again after Done or Cancel.
type Request struct {
	// Blocks has a hash per block, each standing for the whole prefix up to it. The last block may be partial.
	Blocks       []uint64
	PromptTokens int
	OutputTokens int  // at least one is generated
	Prefilled    bool // the KV cache was computed elsewhere: no prefill time
	Tag          any  // for the caller

	CachedTokens int // set when prefill starts
	SubmittedAt  time.Duration
	StartedAt    time.Duration
	FirstTokenAt time.Duration
	DoneAt       time.Duration

	state     state
	hold      hold
	remaining int   // prompt tokens to compute, then output tokens not yet scheduled
	due       int64 // next event while decoding: a time, or a step number in chunked mode
	order     int64 // breaks ties in due
	slot      int   // position in the decoding heap
}

type state uint8

const (
	idle state = iota
	waiting
	prefilling
	decoding
)

// Kind says what an Event reports.
type Kind uint8

// Kinds of event.
const (
	FirstToken Kind = iota + 1
	Token           // each later output token, with Config.EveryToken
	Done
	Stored  // Blocks is Request.Blocks[Offset:Offset+len(Blocks)]
	Removed // Blocks were evicted
	Cleared
)

// Event is something that happened at a point in simulated time. Blocks is valid during the callback only.
type Event struct {
	Kind    Kind
	At      time.Duration
	Request *Request // nil for Removed and Cleared
	Blocks  []uint64
	Offset  int
}

// Load holds the figures that an engine exports.
type Load struct {
	Waiting       int     // requests whose prefill hasn't started
	Running       int     // requests in prefill or decode
	KVUsage       float64 // the share of the cache that running requests pin
	CachedBlocks  int
	QueriedTokens int64 // prompt tokens looked up so far
	HitTokens     int64
}

// Engine simulates one engine, or one data-parallel rank.
type Engine struct {
	cfg   Config
	cache cache
	now   time.Duration

	waiting    []*Request
	prefilling []*Request
	decoding   dueHeap
	busyUntil  time.Duration // end of the prefill, or of the run of steps, in progress; else Never
	run        run
	step       int64 // steps completed
	arrivals   int64

	decodingTokens int
	queried, hits  int64
}

// New returns an idle engine with an empty cache.
func New(cfg Config) *Engine {
	cfg.BlockTokens = cmp.Or(cfg.BlockTokens, 16)
	cfg.CacheTokens = cmp.Or(cfg.CacheTokens, 1_000_000)
	cfg.PrefillRate = cmp.Or(cfg.PrefillRate, 10_000)
	cfg.DecodeStep = cmp.Or(cfg.DecodeStep, 25*time.Millisecond)
	cfg.ChunkTokens = cmp.Or(cfg.ChunkTokens, 2048)
	cfg.MaxBatch = cmp.Or(cfg.MaxBatch, 256)
	cfg.StepPerRequest = cmp.Or(cfg.StepPerRequest, 250*time.Microsecond)
	cfg.StepPerMillionTokens = cmp.Or(cfg.StepPerMillionTokens, 20*time.Millisecond)
	if cfg.OnEvent == nil {
		cfg.OnEvent = func(Event) {}
	}
	return &Engine{cfg: cfg, cache: newCache(cfg.CacheTokens / cfg.BlockTokens), busyUntil: Never}
}

// Config returns the configuration with its defaults filled in.
func (e *Engine) Config() Config { return e.cfg }

// Next returns when Advance next has work to do, or Never.
func (e *Engine) Next() time.Duration {
	if !e.cfg.Chunked && len(e.decoding) > 0 {
		return min(e.busyUntil, time.Duration(e.decoding[0].due))
	}
	return e.busyUntil
}

// Advance runs everything that is due up to and including now. Advance(Never) runs until the engine is idle.
func (e *Engine) Advance(now time.Duration) {
	for at := e.Next(); at <= now && at != Never; at = e.Next() {
		e.now = at
		if e.cfg.Chunked {
			e.finishRun()
		} else {
			e.finishSerial()
		}
		e.schedule()
	}
	if now != Never {
		e.now = max(e.now, now)
	}
}

// Submit advances to now and queues r.
func (e *Engine) Submit(now time.Duration, r *Request) {
	e.Advance(now)
	e.arrivals++
	r.state, r.order, r.SubmittedAt = waiting, e.arrivals, e.now
	e.waiting = append(e.waiting, r)
	e.cutRun()
	e.schedule()
}

// Cancel advances to now and drops r, with no further events for it. A finished request is ignored.
func (e *Engine) Cancel(now time.Duration, r *Request) {
	e.Advance(now)
	is := func(other *Request) bool { return other == r }
	switch r.state {
	case idle:
		return
	case waiting:
		e.waiting = slices.DeleteFunc(e.waiting, is)
	case prefilling:
		e.prefilling = slices.DeleteFunc(e.prefilling, is)
		e.release(r)
		if !e.cfg.Chunked {
			e.busyUntil = Never
		}
	case decoding:
		e.stopDecoding(r)
	}
	r.state = idle
	e.cutRun()
	e.schedule()
}

// ClearCache advances to now and forgets every block.
func (e *Engine) ClearCache(now time.Duration) {
	e.Advance(now)
	e.cache = newCache(e.cache.capacity)
	for _, r := range slices.Concat(e.prefilling, e.decoding) {
		r.hold = hold{}
	}
	e.cfg.OnEvent(Event{Kind: Cleared, At: e.now})
}

// Match returns how many leading blocks are cached. It changes nothing.
func (e *Engine) Match(blocks []uint64) int { return e.cache.match(blocks) }

// Load returns the figures as of the last Advance.
func (e *Engine) Load() Load {
	return Load{
		Waiting:       len(e.waiting),
		Running:       len(e.prefilling) + len(e.decoding),
		KVUsage:       float64(e.cache.pinned) / float64(max(e.cache.capacity, 1)),
		CachedBlocks:  len(e.cache.slots),
		QueriedTokens: e.queried,
		HitTokens:     e.hits,
	}
}

func (e *Engine) schedule() {
	switch {
	case e.busyUntil != Never:
	case e.cfg.Chunked:
		e.startRun()
	case len(e.waiting) > 0:
		e.busyUntil = e.now + e.prefillTime(e.admit().remaining)
	}
}

// admit starts the first waiting request. As in vLLM, its blocks enter the cache when it is scheduled,
// and are pinned until it ends.
func (e *Engine) admit() *Request {
	r := e.waiting[0]
	e.waiting[0] = nil
	e.waiting = e.waiting[1:]

	held, hit, evicted := e.cache.pin(r.Blocks, e.unnamedBlocks(r))
	kept := len(held.slots)
	r.state, r.StartedAt, r.hold = prefilling, e.now, held
	r.CachedTokens = min(hit*e.cfg.BlockTokens, r.PromptTokens)
	r.remaining = r.PromptTokens - r.CachedTokens
	if r.Prefilled {
		r.remaining = 0
	}
	e.prefilling = append(e.prefilling, r)
	e.queried += int64(r.PromptTokens)
	e.hits += int64(r.CachedTokens)

	if len(evicted) > 0 {
		e.cfg.OnEvent(Event{Kind: Removed, At: e.now, Blocks: evicted})
	}
	if hit < kept {
		e.cfg.OnEvent(Event{Kind: Stored, At: e.now, Request: r, Blocks: r.Blocks[hit:kept], Offset: hit})
	}
	return r
}

// unnamedBlocks counts the full blocks that a request fills beyond its Blocks. The last token has no KV.
func (e *Engine) unnamedBlocks(r *Request) int {
	tokens := r.PromptTokens + min(max(r.OutputTokens-1, 0), maxOutputTokens)
	return max(tokens/e.cfg.BlockTokens-len(r.Blocks), 0)
}

func (e *Engine) release(r *Request) {
	e.cache.unpin(r.hold)
	r.hold = hold{}
}

func (e *Engine) prefillTime(tokens int) time.Duration {
	return time.Duration(float64(tokens) * float64(time.Second) / e.cfg.PrefillRate)
}

// finishSerial handles the one event that is due now when prefill and decode are independent.
func (e *Engine) finishSerial() {
	if e.busyUntil == e.now {
		e.busyUntil = Never
		e.startDecoding(int64(e.now), int64(e.cfg.DecodeStep))
		return
	}
	e.decode(int64(e.cfg.DecodeStep))
}

// startDecoding gives the oldest prefilling request its first token. The arguments are in the unit of due.
func (e *Engine) startDecoding(now, perToken int64) {
	r := e.prefilling[0]
	e.prefilling = slices.Delete(e.prefilling, 0, 1)
	r.state, r.FirstTokenAt, r.due = decoding, e.now, now
	r.remaining = max(r.OutputTokens-1, 0)
	e.decodingTokens += r.PromptTokens
	heap.Push(&e.decoding, r)
	e.cfg.OnEvent(Event{Kind: FirstToken, At: e.now, Request: r})
	e.continueDecoding(r, perToken)
}

// decode serves the decoding request that is due first.
func (e *Engine) decode(perToken int64) {
	r := e.decoding[0]
	if e.cfg.EveryToken {
		e.cfg.OnEvent(Event{Kind: Token, At: e.now, Request: r})
	}
	e.continueDecoding(r, perToken)
}

func (e *Engine) continueDecoding(r *Request, perToken int64) {
	if r.remaining == 0 {
		e.stopDecoding(r)
		r.state, r.DoneAt = idle, e.now
		e.cfg.OnEvent(Event{Kind: Done, At: e.now, Request: r})
		return
	}
	tokens := r.remaining
	if e.cfg.EveryToken {
		tokens = 1
	}
	r.remaining -= tokens
	r.due += int64(tokens) * perToken
	heap.Fix(&e.decoding, r.slot)
}

func (e *Engine) stopDecoding(r *Request) {
	heap.Remove(&e.decoding, r.slot)
	e.decodingTokens -= r.PromptTokens
	e.release(r)
}

// dueHeap orders decoding requests by their next event.
type dueHeap []*Request

func (h dueHeap) Len() int { return len(h) }

func (h dueHeap) Less(i, j int) bool {
	return h[i].due < h[j].due || h[i].due == h[j].due && h[i].order < h[j].order
}

func (h dueHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].slot, h[j].slot = i, j
}

func (h *dueHeap) Push(x any) {
	r := x.(*Request)
	r.slot = len(*h)
	*h = append(*h, r)
}

func (h *dueHeap) Pop() any {
	last := len(*h) - 1
	r := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return r
}
