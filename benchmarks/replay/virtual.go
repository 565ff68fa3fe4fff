package replay

import (
	"cmp"
	"time"

	"warmpath/benchmarks/engine/model"
	"warmpath/scheduler"
)

// A Fleet describes the simulated engines. The zero value is the reference fleet: eight engines, each
// with a cache of a million tokens, first-come prefill at 10,000 tokens a second, and 25 ms a token.
type Fleet struct {
	Engines     int
	CacheTokens int
	Chunked     bool // prefill is chunked, and it and the batch slow decoding
	Mixed       bool // every second engine has half the prefill speed and half the cache
}

func (f Fleet) size() int { return cmp.Or(f.Engines, 8) }

func (f Fleet) engine(i int) model.Config {
	cfg := model.Config{
		CacheTokens: cmp.Or(f.CacheTokens, 1_000_000), PrefillRate: 10_000, DecodeStep: 25 * time.Millisecond, Chunked: f.Chunked,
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

	// The rest concern only the rules that warmpath's own scheduler plays.
	Balancers int  // each request goes to one at random; they are not told of each other
	KVEvents  bool // requests carry token ids, and engines announce their blocks
	Blind     bool // engines export no metrics, so load and cache size are not scraped
	Silent    bool // requests are not streamed, so the scheduler sees no first token
	Limit     int  // requests in flight on each engine
	// As in scheduler.Options.
	MaxHold, QueueTimeout time.Duration
}

// A flight is a request on its way through the fleet.
type flight struct {
	model.Request
	index     int // in the trace
	arrived   time.Duration
	engine    int
	predicted int // cached tokens, as the rule expected
	ticket    scheduler.Ticket
	ids       []uint32
}

// A router plays one Rule.
type router interface {
	// route calls sim.send or sim.refuse, now or later.
	route(f *flight)
	firstToken(f *flight)
	done(f *flight)
	// cacheChanged is called from within an engine, so it must not send.
	cacheChanged(engine int, event model.Event)
}

type simulation struct {
	trace   *Trace
	run     Run
	clock   virtualClock
	engines []*model.Engine
	events  []model.Event // first tokens and ends that the router has yet to hear of
	open    int           // requests that have not ended
	tally   tally
}

// Virtual replays a trace in virtual time. Equal arguments give equal results.
func Virtual(trace *Trace, run Run) Result {
	run.Rule, run.Pace = cmp.Or(run.Rule, Warmpath), cmp.Or(run.Pace, 1)
	sim := &simulation{trace: trace, run: run, open: len(trace.Requests)}
	sim.tally.perEngine = make([]int, run.size())
	var r router
	for i := range run.size() {
		cfg := run.engine(i)
		cfg.BlockTokens = trace.BlockTokens
		cfg.OnEvent = func(event model.Event) {
			if event.Kind == model.FirstToken || event.Kind == model.Done {
				sim.events = append(sim.events, event)
			} else {
				r.cacheChanged(i, event)
			}
		}
		sim.engines = append(sim.engines, model.New(cfg))
	}
	r = newRouter(sim)

	for next := 0; sim.open > 0; sim.report(r) {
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
		switch sim.clock.now = min(engine.Next(), sim.clock.next(), arrival); sim.clock.now {
		case engine.Next():
			engine.Advance(sim.clock.now)
		case sim.clock.next():
			sim.clock.fire()
		default:
			q := &trace.Requests[next]
			f := &flight{index: next, arrived: arrival}
			f.Request = model.Request{Blocks: q.Blocks, PromptTokens: q.PromptTokens, OutputTokens: q.OutputTokens, Tag: f}
			next++
			r.route(f)
		}
	}
	return sim.tally.result(string(run.Rule), run.Pace, sim.clock.now)
}

func (sim *simulation) send(f *flight, engine int) {
	f.engine = engine
	sim.engines[engine].Submit(sim.clock.now, &f.Request)
}

func (sim *simulation) refuse(f *flight, err error) {
	sim.open--
	sim.tally.fail(err, sim.clock.now-f.arrived)
}

// report tells the router what the engines have done, which may make it send more.
func (sim *simulation) report(r router) {
	for i := 0; i < len(sim.events); i++ {
		f := sim.events[i].Request.Tag.(*flight)
		if sim.events[i].Kind == model.FirstToken {
			r.firstToken(f)
			continue
		}
		r.done(f)
		sim.open--
		sim.tally.add(f.FirstTokenAt-f.arrived, f.DoneAt-f.FirstTokenAt, f.PromptTokens, f.CachedTokens, f.OutputTokens)
		sim.tally.perEngine[f.engine]++
		sim.tally.overestimated += max(f.predicted-f.CachedTokens, 0)
	}
	sim.events = sim.events[:0]
}
