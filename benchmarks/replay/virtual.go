package replay

import (
	"cmp"
	"errors"
	"time"

	"warmpath/benchmarks/engine/model"
	"warmpath/scheduler"
	"warmpath/scheduler/cost"
	"warmpath/scheduler/prefix"
)

// A Fleet describes the simulated engines. The zero value is the reference fleet: eight engines, each
// with a cache of a million tokens, first-come prefill at 10,000 tokens a second, and 25 ms a token.
type Fleet struct {
	Engines     int
	CacheTokens int
	PrefillRate float64
	DecodeStep  time.Duration
	Chunked     bool // prefill is chunked, and it and the batch slow decoding
	Mixed       bool // every second engine has half the prefill speed and half the cache
	Publishes   bool // over sockets, the engines publish KV events on loopback
}

func (f Fleet) size() int { return cmp.Or(f.Engines, 8) }

func (f Fleet) engine(i int) model.Config {
	cfg := model.Config{
		CacheTokens: cmp.Or(f.CacheTokens, 1_000_000), PrefillRate: cmp.Or(f.PrefillRate, 10_000),
		DecodeStep: cmp.Or(f.DecodeStep, 25*time.Millisecond), Chunked: f.Chunked,
	}
	if f.Mixed && i%2 == 1 {
		cfg.CacheTokens /= 2
		cfg.PrefillRate /= 2
	}
	return cfg
}

// A Run describes one replay in virtual time. Zero values mean defaults.
type Run struct {
	Fleet
	Rule Rule
	Pace float64 // how many times faster than recorded the requests arrive

	// ClosedLoop plays a trace of conversations, with as many live as fill the fleet's cache so many times.
	ClosedLoop float64
	Duration   time.Duration // of a closed loop
	Seed       uint64        // of its shuffle
	Patience   time.Duration // how long its clients wait for a first token; zero is for ever

	// The rest concern only the rules that warmpath's own scheduler plays.
	Balancers int  // each request goes to one at random
	KVEvents  bool // requests carry token ids, and engines announce their blocks
	Blind     bool // engines export no metrics, so load and cache size are not scraped
	Silent    bool // requests are not streamed, so the scheduler sees no first token
	Limit     int  // requests in flight on each engine
	// The factors by which the declared cache size and the estimates of a prompt's tokens are wrong.
	CacheError, TokenError float64
	// Leader has the Balancers schedule as one, PeerLatency apart. The leader is cut off at LoseLeaderAt, if set.
	Leader                    bool
	PeerLatency, LoseLeaderAt time.Duration
	// As in scheduler.Options.
	MaxHold, MaxCacheWait, QueueTimeout time.Duration
	Cost                                *cost.Params
}

func (r Run) duration() time.Duration { return cmp.Or(r.Duration, DefaultDuration) }

var errGaveUp = errors.New("the client gave up")

// A flight is one attempt at a request, on its way through the fleet.
type flight struct {
	model.Request
	source    *Request
	chain     func() *prefix.Chain
	ended     func(error)
	arrived   time.Duration
	engine    int // negative until it is sent
	predicted int // cached tokens, as the rule expected

	// Only warmpath's own scheduler uses these.
	ticket scheduler.Ticket
	ids    []uint32
	leave  func(error) // takes it out of the queue
}

func newFlight(r *Request, arrived time.Duration) *flight {
	f := &flight{source: r, arrived: arrived, engine: -1}
	f.Request = model.Request{Blocks: r.Blocks, PromptTokens: r.PromptTokens, OutputTokens: r.OutputTokens, Tag: f}
	return f
}

// A router plays one Rule.
type router interface {
	// route calls sim.send or f.ended, now or later.
	route(f *flight)
	firstToken(f *flight)
	done(f *flight)
	// abandoned ends a flight that was sent and has had no first token.
	abandoned(f *flight)
	// cacheChanged is called from within an engine, so it must not send.
	cacheChanged(engine int, event model.Event)
}

type simulation struct {
	trace   *Trace
	run     Run
	router  router
	clock   virtualClock
	engines []*model.Engine
	events  []model.Event // first tokens and ends that the router has yet to hear of
	open    int           // requests or clients that have not ended
	tally   tally

	measureFrom, end time.Duration
}

// Virtual replays a trace in virtual time. Equal arguments give equal results.
func Virtual(trace *Trace, run Run) Result {
	run.Rule, run.Pace = cmp.Or(run.Rule, Warmpath), cmp.Or(run.Pace, 1)
	run.Chunked = run.Chunked || run.ClosedLoop > 0
	sim := &simulation{trace: trace, run: run, open: len(trace.Requests), end: model.Never}
	sim.tally.perEngine = make([]int, run.size())
	for i := range run.size() {
		cfg := run.engine(i)
		cfg.BlockTokens = trace.BlockTokens
		cfg.OnEvent = func(event model.Event) {
			if event.Kind == model.FirstToken || event.Kind == model.Done {
				sim.events = append(sim.events, event)
			} else {
				sim.router.cacheChanged(i, event)
			}
		}
		sim.engines = append(sim.engines, model.New(cfg))
	}
	sim.router = newRouter(sim)
	if run.ClosedLoop > 0 {
		startClosedLoop(sim)
	}

	for next := 0; sim.open > 0 && sim.clock.now < sim.end; sim.report() {
		arrival := model.Never
		if next < len(trace.Requests) {
			arrival = time.Duration(float64(trace.Requests[next].At) / run.Pace)
		}
		engine := sim.engines[0]
		for _, e := range sim.engines {
			if e.Next() < engine.Next() {
				engine = e
			}
		}
		sim.clock.now = min(engine.Next(), sim.clock.next(), arrival)
		switch sim.clock.now {
		case engine.Next():
			engine.Advance(sim.clock.now)
		case sim.clock.next():
			sim.clock.fire()
		default:
			sim.arrive(next)
			next++
		}
	}
	result := sim.tally.result(string(run.Rule), run.Pace, sim.clock.now-sim.measureFrom)
	result.ClosedLoop = run.ClosedLoop
	return result
}

// arrive routes request i of an open loop.
func (sim *simulation) arrive(i int) {
	f := newFlight(&sim.trace.Requests[i], sim.clock.now)
	f.chain = func() *prefix.Chain { return sim.trace.chain(i) }
	f.ended = func(err error) {
		sim.open--
		if err != nil {
			sim.tally.fail(err, sim.clock.now-f.arrived)
		}
	}
	sim.router.route(f)
}

func (sim *simulation) measuring() bool { return sim.clock.now >= sim.measureFrom }

func (sim *simulation) send(f *flight, engine int) {
	f.engine = engine
	sim.engines[engine].Submit(sim.clock.now, &f.Request)
}

func (sim *simulation) giveUp(f *flight) {
	if f.engine < 0 {
		f.leave(errGaveUp)
		return
	}
	sim.engines[f.engine].Cancel(sim.clock.now, &f.Request)
	sim.router.abandoned(f)
	f.ended(errGaveUp)
}

// report tells the router what the engines have done, which may make it send more.
func (sim *simulation) report() {
	for i := 0; i < len(sim.events); i++ {
		f := sim.events[i].Request.Tag.(*flight)
		if sim.events[i].Kind == model.FirstToken {
			sim.router.firstToken(f)
			continue
		}
		sim.router.done(f)
		if sim.measuring() {
			sim.tally.add(f.FirstTokenAt-f.arrived, f.DoneAt-f.FirstTokenAt, f.PromptTokens, f.CachedTokens, f.OutputTokens)
			sim.tally.perEngine[f.engine]++
			if f.ticket.CacheWait > 0 {
				sim.tally.cacheWaits = append(sim.tally.cacheWaits, f.ticket.CacheWait.Seconds())
			}
			sim.tally.overestimated += max(f.predicted-f.CachedTokens, 0)
		}
		f.ended(nil)
	}
	sim.events = sim.events[:0]
}
