// Package tokenpool turns a request into token ids within a time budget.
//
// Tokenizers run on a few threads of their own. A request waits for them no longer than its
// budget, and then goes on with the exact prefix so far and an estimate of the rest.
package tokenpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/tokenpool/native"
	"warmpath/tokenpool/slicer"
)

const maxThreads = 256

// ErrUnavailable is returned for a required model whose tokenizer can't be used.
var ErrUnavailable = errors.New("a required tokenizer is unavailable")

// Pool tokenizes requests for any number of models.
type Pool struct {
	options Options
	cache   *slicer.Cache
	queue   *queue
	jobs    sync.Pool
	// remoteSlots holds a value for each call to an engine that is under way.
	remoteSlots chan struct{}

	// table is never nil. Configure writes the first one, and the loader the rest.
	table  atomic.Pointer[table]
	loader loader
	// suggestions is written by Suggest.
	suggestions atomic.Pointer[[]Suggestion]
	// others counts the requests for models with no tokenizer.
	others tally

	outcomes [outcomeCount]*metrics.Counter
	waits    *metrics.PrometheusHistogram
}

// New returns a pool with no models. Nothing is loaded or tokenized until Run is called.
func New(options Options) (*Pool, error) {
	if min(options.Threads, options.Nice, options.CacheBytes, options.RemoteCalls) < 0 || options.RetryInterval < 0 {
		return nil, errors.New("the tokenizers' threads, nice value, cache size, remote calls and retry interval can't be negative")
	}
	if options.Threads > maxThreads || options.Nice > lowestPriority {
		return nil, fmt.Errorf("the tokenizers can have %d threads and a nice value of %d at most", maxThreads, lowestPriority)
	}
	if err := checkCPUs(options.CPUs); err != nil {
		return nil, err
	}
	options.Logger = cmp.Or(options.Logger, slog.New(slog.DiscardHandler))
	options.Metrics = cmp.Or(options.Metrics, metrics.NewSet())
	options.Threads = cmp.Or(options.Threads, len(options.CPUs), min(max(runtime.GOMAXPROCS(0)/4, 1), 4))
	options.Nice = cmp.Or(options.Nice, defaultNice)
	options.RetryInterval = cmp.Or(options.RetryInterval, defaultRetry)

	p := &Pool{
		options:     options,
		cache:       slicer.NewCache(cmp.Or(options.CacheBytes, defaultCacheBytes)),
		queue:       newQueue(),
		jobs:        sync.Pool{New: func() any { return newJob() }},
		remoteSlots: make(chan struct{}, cmp.Or(options.RemoteCalls, defaultRemoteCalls)),
		loader:      loader{wake: make(chan struct{}, 1)},
	}
	p.table.Store(&table{config: Config{}.withDefaults()})
	p.registerMetrics(options.Metrics)
	return p, nil
}

func (p *Pool) registerMetrics(set *metrics.Set) {
	for outcome := range outcomeCount {
		p.outcomes[outcome] = set.NewCounter(fmt.Sprintf("warmpath_tokenize_total{outcome=%q}", outcome))
	}
	p.waits = set.NewPrometheusHistogramExt("warmpath_tokenize_duration_seconds", metrics.ExponentialBuckets(0.0001, 2, 12))
	set.NewGauge("warmpath_tokenize_queue_bytes", func() float64 { return float64(p.queue.size()) })
	set.NewGauge("warmpath_tokenize_cache_bytes", func() float64 { return float64(p.cache.Bytes()) })
	set.NewGauge("warmpath_tokenizers_unavailable", func() float64 {
		unavailable := 0.0
		for _, entry := range p.table.Load().entries {
			if entry.encoder == nil && !entry.suggested() {
				unavailable++
			}
		}
		return unavailable
	})
}

// Run loads tokenizers and runs the workers until ctx ends. It then frees every thread and
// native handle. Call it once.
func (p *Pool) Run(ctx context.Context) error {
	var workers sync.WaitGroup
	defer workers.Wait()
	defer p.queue.close()
	defer p.unload()
	for _, lane := range append(slices.Repeat([]*lane{&p.queue.quick}, p.options.Threads), &p.queue.slow) {
		thread, err := native.NewThread()
		if err != nil {
			return err
		}
		workers.Go(func() { p.work(lane, thread) })
	}
	defer context.AfterFunc(ctx, p.queue.close)()
	// glibc keeps a heap for each thread. On one thread, each load reuses what the last one freed.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	p.load(ctx)
	return nil
}

// Request is one request to tokenize.
type Request struct {
	Model string
	Kind  Kind
	// Body is the request's JSON. Tokenize doesn't keep it.
	Body []byte
	// TextBytes, if known, is how much of Body is prompt text. It improves estimates.
	TextBytes int
	// Remote, if set, is asked when no local tokenizer is usable.
	Remote Remote
	// SkipLocal is for engines whose ids differ from the local tokenizer's.
	SkipLocal bool
}

// Result is a request's tokens. Reusing one reuses the memory of IDs.
type Result struct {
	// IDs is an exact prefix of the prompt, or of the first prompt of a batch. It may be empty.
	IDs []uint32
	// Count is the number of tokens in all the request's prompts, media aside: an estimate unless Exact.
	Count   int
	Exact   bool
	Outcome Outcome
}

// Tokenize fills result, and returns within the budget. Whatever goes wrong, the result is
// usable for routing; the only error is ErrUnavailable, for a required model.
func (p *Pool) Tokenize(ctx context.Context, request Request, result *Result) error {
	start := time.Now()
	table, entry, encoder := p.acquire(request.Model)
	tally := &p.others
	if entry != nil {
		tally = entry.tally
	}
	*result = Result{IDs: result.IDs[:0]}
	done := progress{restBytes: cmp.Or(request.TextBytes, len(request.Body))}

	var err error
	if result.Outcome = localObstacle(entry, request); result.Outcome == OutcomeExact {
		result.Outcome = p.tokenizeHere(ctx, table.config, encoder, request, result, &done)
	} else {
		if encoder != nil {
			encoder.Close()
		}
		if entry != nil && entry.model.Required && result.Outcome != OutcomeUntrusted {
			err = entry.unavailable()
		} else if request.Remote != nil {
			result.Outcome = p.tokenizeRemotely(ctx, table.config, request, result, &done)
		}
	}

	result.Count = tally.estimate(done)
	if result.Exact = result.Outcome == OutcomeExact || result.Outcome == OutcomeRemote; result.Exact {
		tally.learn(done.tokens, done.doneBytes)
	}
	tally.outcomes[result.Outcome].Add(1)
	p.outcomes[result.Outcome].Inc()
	p.waits.UpdateDuration(start)
	return err
}

// acquire returns the model's entry, if any, with its encoder, if any, retained.
func (p *Pool) acquire(model string) (*table, *entry, *Encoder) {
	for {
		table := p.table.Load()
		entry := table.entries[model]
		if entry == nil {
			return table, nil, nil
		}
		// An encoder is only let go after its table is replaced, so the next turn sees another.
		if entry.encoder == nil || entry.encoder.retain() {
			return table, entry, entry.encoder
		}
	}
}

// localObstacle returns why the request can't be tokenized here, or OutcomeExact if it can.
func localObstacle(entry *entry, request Request) Outcome {
	switch {
	case entry == nil || entry.onTrial():
		return OutcomeNoTokenizer
	case entry.encoder == nil:
		return OutcomeUnavailable
	case request.Kind != Completion && !entry.encoder.hasTemplate:
		return OutcomeNoTemplate
	case request.SkipLocal:
		return OutcomeUntrusted
	}
	return OutcomeExact
}

// tokenizeHere queues the request, which takes over the encoder's reference, and waits for it.
func (p *Pool) tokenizeHere(ctx context.Context, config Config, encoder *Encoder, request Request, result *Result, done *progress) Outcome {
	if len(request.Body) > min(maxBodyBytes, config.QueueBytes) {
		encoder.Close()
		return OutcomeTooLarge
	}
	job := p.jobs.Get().(*job)
	job.start(encoder, request, config.Budget)
	if !p.queue.add(job, config.QueueBytes) {
		job.finish(OutcomeQueueFull)
	}

	outcome := OutcomeDeadline
	select {
	case <-job.done:
		job.timer.Stop()
		outcome = job.outcome
		if job.hasResult {
			// The prefix starts the job's buffer, so the two can swap instead of copying.
			*done = job.result
			result.IDs, job.ids = job.ids[:len(done.prefix)], result.IDs
		}
		if cap(job.body) <= maxPooledBytes && 4*cap(job.ids) <= maxPooledBytes {
			p.jobs.Put(job)
		}
		return outcome
	case <-ctx.Done():
		job.timer.Stop()
		outcome = OutcomeCancelled
	case <-job.timer.C:
	}
	// The job now belongs to the workers alone, who finish it when they are idle.
	job.abandoned.Store(true)
	if published := job.published.Load(); published != nil {
		*done = *published
		result.IDs = append(result.IDs, done.prefix...)
	}
	return outcome
}
