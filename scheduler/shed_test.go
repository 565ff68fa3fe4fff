package scheduler

import (
	"errors"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"warmpath/benchmarks/engine/model"
	"warmpath/guards/admission"
)

// A crowd sends 1,000-token prompts at random times to engines with chunked prefill, and leaves when its
// patience runs out.
type crowd struct {
	perSecond    float64
	patience     time.Duration
	silent       bool
	outputTokens int
	priority     admission.Priority
	tenant       string
	// pool, if set, gives the crowd the engines after the fourth.
	pool string

	answered, shed, left int
	// lost also counts those that left during the warm-up.
	lost int
}

type visit struct {
	Ticket
	crowd    *crowd
	since    time.Duration
	waiter   *waiter
	engine   *model.Engine
	job      model.Request
	finished bool
}

// visit plays the crowds for two minutes, and counts what happens in the last 90 s.
func (f *fixture) visit(config model.Config, crowds ...*crowd) {
	const step, warmUp, length = 10 * time.Millisecond, 30 * time.Second, 2 * time.Minute
	var events []model.Event
	config.Chunked, config.DecodeStep, config.OnEvent = true, step, func(e model.Event) { events = append(events, e) }
	engines := map[*Endpoint]*model.Engine{}
	for _, e := range f.endpoints {
		engines[e] = model.New(config)
	}
	var (
		now    time.Duration
		open   = map[*crowd][]*visit{} // in order of arrival
		random = rand.New(rand.NewPCG(1, 2))
	)
	end := func(v *visit, count *int) {
		if count == &v.crowd.left && now+step < length {
			v.crowd.lost++
		}
		if v.finished = true; now > warmUp && now+step < length {
			*count++
		}
	}
	// The scheduler's timers place requests from other goroutines, so outcomes come through a channel.
	type outcome struct {
		*visit
		err error
	}
	outcomes := make(chan outcome, 1<<16)
	for ; now < length; now += step {
		time.Sleep(step)
		synctest.Wait()
		for _, c := range crowds {
			for at := random.ExpFloat64(); at < c.perSecond*step.Seconds(); at += random.ExpFloat64() {
				v := &visit{crowd: c, since: now, job: model.Request{PromptTokens: 1000, OutputTokens: max(c.outputTokens, 8)}}
				v.job.Tag, open[c] = v, append(open[c], v)
				req := &Request{PromptTokens: 1000, Streamed: !c.silent, Priority: c.priority, Tenant: c.tenant, Pool: c.pool, Candidates: f.endpoints[:4]}
				if c.pool != "" {
					req.Candidates = f.endpoints[4:]
				}
				if p, err := f.tryAcquire(req, &v.Ticket); p == nil {
					outcomes <- outcome{v, err}
				} else {
					v.waiter = f.room.enqueue(p, &v.Ticket, func(err error) { outcomes <- outcome{v, err} })
				}
			}
		}
		for len(outcomes) > 0 {
			switch o := <-outcomes; {
			case o.finished:
				o.Release()
			case o.err == nil:
				o.engine = engines[o.Endpoint]
				o.engine.Submit(now, &o.job)
			case errors.Is(o.err, ErrOverloaded) && RetryAfter(o.err) > 0:
				end(o.visit, &o.crowd.shed)
			default:
				f.Fatal(o.err)
			}
		}
		for _, e := range f.endpoints {
			if engines[e].Advance(now); now%time.Second == 0 {
				load := engines[e].Load()
				e.Observe(ScrapedLoad{Running: load.Running, Waiting: load.Waiting})
			}
		}
		for _, e := range events {
			if e.Kind == model.FirstToken && !e.Request.Tag.(*visit).crowd.silent {
				e.Request.Tag.(*visit).FirstToken()
			} else if e.Kind == model.Done {
				v := e.Request.Tag.(*visit)
				v.Release()
				end(v, &v.crowd.answered)
			}
		}
		events = events[:0]
		for _, c := range crowds {
			for ; len(open[c]) > 0 && (now-open[c][0].since >= c.patience || now+step >= length); open[c] = open[c][1:] {
				switch v := open[c][0]; {
				case v.finished:
				case v.engine != nil:
					v.engine.Cancel(now, &v.job)
					v.Abandon()
					end(v, &c.left)
				default:
					f.room.leave(v.waiter, errWaiting)
					end(v, &c.left)
				}
			}
		}
	}
	// A pass that the last releases set off may have placed a request, and not yet said so.
	synctest.Wait()
	for len(outcomes) > 0 {
		(<-outcomes).Release()
	}
}

func TestAnOverloadIsShedOnceClientsGiveUp(t *testing.T) {
	for name, c := range map[string]struct {
		opts   Options
		engine model.Config
		crowd  crowd
	}{
		"streams":                {},
		"whole responses":        {crowd: crowd{silent: true}},
		"a baseline policy":      {opts: Options{Policy: PolicyLeastLoad}},
		"slow engines":           {engine: model.Config{PrefillRate: 2000, ChunkTokens: 512}},
		"slow engines, silently": {engine: model.Config{PrefillRate: 2000, ChunkTokens: 512}, crowd: crowd{silent: true}},
		"full batches":           {engine: model.Config{MaxBatch: 8}, crowd: crowd{outputTokens: 100}},
		"full batches, silently": {engine: model.Config{MaxBatch: 8}, crowd: crowd{outputTokens: 100, silent: true}},
	} {
		t.Run(name, func(t *testing.T) {
			play := func(perSecond float64, patience time.Duration) crowd {
				crowd := c.crowd
				crowd.perSecond, crowd.patience = perSecond, patience
				withFleet(t, 4, c.opts, func(f *fixture) { f.visit(c.engine, &crowd) })
				return crowd
			}
			patient := play(45, time.Hour)
			if patient.shed > 0 {
				t.Errorf("%d were shed though nobody left", patient.shed)
			}
			peak := float64(patient.answered) / 90
			for _, load := range []float64{0.7, 1.3, 3} {
				got := play(load*peak, 5*time.Second)
				// Those already in the engines when shedding begins can't be saved. Those held here can.
				if seconds := float64(got.lost) / got.perSecond; seconds > 8 || name == "streams" && seconds > 2 {
					t.Errorf("at %.1f × the peak, %.1f s of arrivals were lost", load, seconds)
				}
				if float64(got.answered) < 0.9*min(load, 1)*float64(patient.answered) || got.left > got.answered/50 || load < 1 && got.shed > 0 {
					t.Errorf("at %.1f × the peak of %.1f/s: %+v", load, peak, got)
				}
			}
		})
	}
}

func TestHeldWorkIsExpectedWhereTheBacklogIsLeast(t *testing.T) {
	for name, c := range map[string]struct {
		// In tokens, of which an engine prefills 10,000 a second.
		backlog, held [3]int
		want          time.Duration
	}{
		"an idle engine":               {backlog: [3]int{30_000, 0, 5000}},
		"nothing held":                 {backlog: [3]int{30_000, 10_000, 5000}, want: 500 * time.Millisecond},
		"even backlogs":                {[3]int{5000, 5000, 5000}, [3]int{10_000, 10_000, 10_000}, 1500 * time.Millisecond},
		"uneven backlogs":              {[3]int{15_000, 3000, 6000}, [3]int{12_000, 12_000, 12_000}, 2 * time.Second},
		"one engine will take none":    {[3]int{90_000, 5000, 5000}, [3]int{10_000, 10_000, 10_000}, 2 * time.Second},
		"one engine will take it all":  {[3]int{90_000, 40_000, 5000}, [3]int{10_000, 10_000, 10_000}, 3500 * time.Millisecond},
		"held for one engine only":     {[3]int{5000, 5000, 5000}, [3]int{90_000, 0, 0}, 500 * time.Millisecond},
		"held for one, and for others": {[3]int{5000, 5000, 5000}, [3]int{90_000, 10_000, 10_000}, 2 * time.Second},
	} {
		withFleet(t, 3, Options{MaxHold: -1}, func(f *fixture) {
			for i := range f.endpoints {
				f.teach(i, 10_000)
			}
			for i, e := range f.endpoints {
				if c.backlog[i] > 0 {
					f.start(f.on(i, f.fresh(c.backlog[i])))
				}
				e.heldTokens.Add(int64(c.held[i]))
				defer e.heldTokens.Add(-int64(c.held[i]))
			}
			p, now := f.newPick(f.fresh(1000)), f.room.clock.Now()
			defer p.free()
			p.choose(now, false)
			if got := p.fleet.shortestWait(now); (got - c.want).Abs() > 20*time.Millisecond {
				f.Errorf("%s: a wait of %v, want %v", name, got, c.want)
			}
		})
	}
}

func TestSheddingSparesHigherPrioritiesAndModestTenants(t *testing.T) {
	withFleet(t, 4, Options{}, func(f *fixture) {
		flood := crowd{perSecond: 100, patience: 5 * time.Second, tenant: "flood"}
		modest := crowd{perSecond: 5, patience: 5 * time.Second, tenant: "modest"}
		urgent := crowd{perSecond: 5, patience: 5 * time.Second, tenant: "flood", priority: admission.High}
		f.visit(model.Config{}, &flood, &modest, &urgent)
		if flood.shed < flood.answered || modest.shed > modest.answered/20 || urgent.shed > 0 {
			t.Errorf("flood %+v, modest %+v, urgent %+v", flood, modest, urgent)
		}
	})
}

func TestNothingIsShedWithoutBothDesertionAndABacklog(t *testing.T) {
	for name, c := range map[string]struct {
		opts   Options
		crowds []*crowd
	}{
		"the operator forbids it":   {Options{NeverShed: true}, []*crowd{{perSecond: 60, patience: 5 * time.Second}}},
		"clients change their mind": {crowds: []*crowd{{perSecond: 30, patience: 300 * time.Millisecond}, {perSecond: 45, patience: time.Hour}}},
		"a few are impatient":       {crowds: []*crowd{{perSecond: 3, patience: 2 * time.Second}, {perSecond: 42, patience: time.Hour}}},
		"the engines keep up":       {crowds: []*crowd{{perSecond: 10, patience: 2 * time.Second, silent: true, outputTokens: 1000}}},
	} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 4, c.opts, func(f *fixture) { f.visit(model.Config{}, c.crowds...) })
			for _, crowd := range c.crowds {
				if crowd.shed > 0 || c.crowds[0].left == 0 {
					t.Errorf("got %+v", crowd)
				}
			}
		})
	}
}

func TestOnePoolsImpatienceShedsNothingInAnother(t *testing.T) {
	withFleet(t, 5, Options{}, func(f *fixture) {
		chat, batch := crowd{perSecond: 100, patience: 5 * time.Second}, crowd{perSecond: 12, patience: time.Hour, pool: "batch"}
		if f.visit(model.Config{}, &chat, &batch); chat.shed == 0 || batch.shed > 0 || batch.answered == 0 {
			t.Errorf("chat %+v, batch %+v", chat, batch)
		}
	})
}
