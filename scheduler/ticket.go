package scheduler

import (
	"sync/atomic"
	"time"

	"warmpath/guards"
	"warmpath/guards/admission"
	"warmpath/scheduler/estimate"
	"warmpath/scheduler/prefix"
)

// An Affinity is the kind of evidence that placed a request.
type Affinity uint8

// The kinds of affinity.
const (
	AffinityNone    Affinity = iota // load alone
	AffinityText                    // earlier prompts sent there
	AffinityTokens                  // the engine's KV events
	AffinitySession                 // the session key
)

var affinityNames = [...]string{"none", "text", "tokens", "session"}

func (a Affinity) String() string { return affinityNames[a] }

// A Ticket holds one attempt's place on an endpoint. The caller owns it and must not copy it. Its
// methods do nothing on the zero value, and may be called from any goroutine once Acquire has returned.
// They take no lock: they only signal the queue. Only the first of Release, Fail, Abandon and Cancel counts.
type Ticket struct {
	Endpoint        *Endpoint
	Index           int // of Endpoint in Request.Candidates
	Affinity        Affinity
	PredictedTokens int           // believed cached on Endpoint
	BestTokens      int           // believed cached on the warmest candidate
	Warmest         *Endpoint     // that candidate, unless it is Endpoint
	Queued          time.Duration // spent waiting, also when Acquire returned an error
	CacheWait       time.Duration // the part of Queued that was for room in a cache
	// Trial is set when the request has claimed its endpoint's trial. The caller must end it.
	Trial bool

	lease                  guards.Lease
	poolLease              guards.Lease
	lowLease, lowPoolLease guards.Lease
	usageClosed            atomic.Bool // Usage has been called, or the attempt failed
	firstTokenAt           atomic.Int64
	outputTokens           atomic.Int32
	placement
}

type placement struct {
	scheduler *Scheduler
	pool      *pool
	start     estimate.Start
	shedKey   admission.ShedKey
	unlimited bool

	// Set only when several balancers schedule as one.
	guest, counted bool
	observer       Observer

	// What a failure is priced by.
	candidates   int
	expectedStay time.Duration

	// The rest is set only for a request whose prompt the engine computes.
	promptTokens    int
	prefillTime     time.Duration // estimated
	unstreamedUntil time.Duration // when the prefill of a non-streamed request should end
	opening         bool          // it was counted as a new conversation
	workload        *workload
	reuse           prefix.Reuse
	undo            *prefix.Undo // pooled; it goes back when the ticket ends
	version         uint32       // of the text index, once it held the prompt
}

// FirstToken reports that the engine has finished the prefill. Only the first call counts. It must not
// be called for an error response, whose speed would be taken for the engine's.
func (t *Ticket) FirstToken() {
	if !t.lease.Held() {
		return
	}
	e, now := t.Endpoint, t.Endpoint.clock.Now()
	if t.firstTokenAt.CompareAndSwap(0, int64(now)) && t.observer != nil {
		t.observer.FirstToken()
	}
	if tokens := t.lease.EndPrefill(); tokens > 0 {
		t.noteServed()
		t.noteAnswered(now)
		e.prefill.Finish(now, tokens, e.gauge.Load().PrefillTokens(), t.start)
		e.signal(changedLoad)
	}
}

// Usage reports the engine's count of prompt tokens, and how many it had cached. Call it only when the
// response gave both: missing usage is unknown, not zero. Only the first call counts, before or after
// Release.
func (t *Ticket) Usage(promptTokens, cachedTokens int) {
	if promptTokens <= 0 || promptTokens > maxPromptTokens || cachedTokens < 0 || t.promptTokens == 0 || t.usageClosed.Swap(true) {
		return
	}
	cachedTokens = min(cachedTokens, promptTokens)
	e := t.Endpoint
	if t.observer != nil {
		t.observer.Usage(promptTokens, cachedTokens)
	}
	if !t.guest {
		t.scheduler.metrics.confirmed(e, promptTokens, cachedTokens)
	}
	e.cache.Learn(e.text, t.reuse, cachedTokens*t.promptTokens/promptTokens)
}

// Output reports how many tokens the engine generated, which take room in its cache. Call it before Release.
func (t *Ticket) Output(tokens int) {
	t.outputTokens.Store(int32(min(max(tokens, 0), maxOutputTokens)))
}

// An Ending is how an attempt ended.
type Ending int

// The endings of Release, Abandon, Fail and Cancel. Dropped is that of a guest whose outcome will
// never be known: its prompt stays cached, and nothing is held against the engine or its clients.
const (
	Served Ending = iota
	Abandoned
	Failed
	Unsent
	Dropped
)

// Release gives up the place of an attempt that succeeded.
func (t *Ticket) Release() { t.end(Served) }

// Abandon is Release for a request whose client has gone.
func (t *Ticket) Abandon() { t.end(Abandoned) }

// Fail is Release for an attempt that failed, with any status. The prompt is no longer believed cached
// there, and the attempt stays in the endpoint's price for as long as a successful one would have.
func (t *Ticket) Fail() { t.end(Failed) }

// Cancel is Release for an attempt that was never sent.
func (t *Ticket) Cancel() { t.end(Unsent) }

func (t *Ticket) end(how Ending) {
	if t.lease.Release() == 0 || t.unlimited {
		return
	}
	e, now := t.Endpoint, t.Endpoint.clock.Now()
	t.poolLease.Release()
	t.lowLease.Release()
	t.lowPoolLease.Release()
	if t.observer != nil {
		t.observer.Ended(how, int(t.outputTokens.Load()))
	}
	if t.unstreamedUntil > now {
		e.prefill.EndUnstreamed(now, min(t.prefillTime, t.unstreamedUntil-now), e.gauge.Load().Requests() == 0)
	}
	switch how {
	case Served:
		t.noteServed()
		if t.start.Tokens == 0 {
			t.noteAnswered(now) // it was not streamed
		}
		if t.workload != nil {
			chain := t.undo.Chain()
			seen := t.scheduler.returns.Answered(chain, t.start.At-t.Queued, now)
			t.workload.answered(seen, t.promptTokens, max(chain.Tokens(seen.SeenBlocks, t.promptTokens)-t.BestTokens, 0))
		}
		t.learn(now)
	case Abandoned:
		t.learn(now)
		t.countAbandoned(now)
	case Dropped:
		t.learn(now)
	case Failed:
		t.forget()
		t.countFailed(now)
	case Unsent:
		t.forget()
	}
	if t.undo != nil {
		t.scheduler.undos.Put(t.undo)
	}
	e.signal(changedLoad)
	if t.pool.contended() {
		t.scheduler.room.wake()
	}
}

// learn takes in an attempt that the engine worked on.
func (t *Ticket) learn(now time.Duration) {
	e := t.Endpoint
	stay := int64(now - t.start.At)
	if mean := e.stay.Load(); mean > 0 {
		stay = mean + (stay-mean)/estimate.Samples
	}
	e.stay.Store(stay)
	if t.undo == nil {
		return
	}
	if e.text.Confirm(t.undo) {
		e.version.Add(1)
	}
	e.text.End(t.undo, int(t.outputTokens.Load()), now)
}

// noteAnswered records how long the client was willing to wait.
func (t *Ticket) noteAnswered(now time.Duration) {
	if waited := now - t.start.At + t.Queued; waited > admission.MinWait {
		t.scheduler.patience.Find(t.shedKey).Answered(waited)
	}
}

// noteServed records that the engine has computed the prompt.
func (t *Ticket) noteServed() {
	e := t.Endpoint
	if t.promptTokens > 0 && int32(t.version-e.servedVersion.Load()) > 0 {
		e.servedVersion.Store(t.version)
	}
	if f := e.failed.Load(); f != nil {
		f.servedSince.Store(true)
	}
}

// forget takes back what the reservation recorded of the prompt.
func (t *Ticket) forget() {
	e := t.Endpoint
	t.usageClosed.Store(true)
	if t.undo == nil {
		return
	}
	laterServed := int32(e.servedVersion.Load()-t.version) > 0
	e.text.Forget(t.undo, laterServed)
	e.version.Add(1)
	if n := e.openings.Load(); t.opening && n > 0 {
		e.openings.CompareAndSwap(n, n-1)
	}
}

func (t *Ticket) countFailed(now time.Duration) {
	prefill := t.prefillTime
	if t.firstTokenAt.Load() != 0 {
		prefill = 0
	}
	t.Endpoint.addFailure(now, prefill, t.expectedStay, t.candidates)
}

func (t *Ticket) countAbandoned(now time.Duration) {
	arrived, first := t.start.At-t.Queued, time.Duration(t.firstTokenAt.Load())
	if now-arrived < admission.MinWait {
		return
	}
	if first == 0 {
		t.Endpoint.prefill.Credit(now, t.start.Tokens)
	}
	// A client that has mostly been reading has seen enough, which says nothing of load.
	if first == 0 || first-arrived > now-first {
		t.scheduler.patience.Abandoned(t.shedKey, now, now-arrived, false)
	}
}
