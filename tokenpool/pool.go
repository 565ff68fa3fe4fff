// Package tokenpool turns a request into token ids within a time budget.
//
// Tokenizers run on a few threads of their own. A request waits for them no longer than its
// budget, and then goes on with the exact prefix so far and an estimate of the rest. It doesn't
// wait at all if it has no use for the ids, or if its tokenizer keeps missing the budget.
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
	newFast func(*native.Tokenizer) (slicer.FastEncoder, error)
	// remoteSlots holds a value for each call to an engine that is under way.
	remoteSlots chan struct{}
	remotePaces [remotePaces]pace

	// table is never nil. Configure writes the first one, and the loader the rest.
	table  atomic.Pointer[table]
	loader loader
	// suggestions is written by Suggest.
	suggestions atomic.Pointer[[]Suggestion]
	// others counts the requests for models with no tokenizer.
	others tally

	outcomes [outcomeCount]*metrics.Counter
	waits    *metrics.PrometheusHistogram
	fast     fastMetrics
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
		newFast:     newFast,
		remoteSlots: make(chan struct{}, cmp.Or(options.RemoteCalls, defaultRemoteCalls)),
		loader:      loader{wake: make(chan struct{}, 1)},
	}
	p.jobs.New = func() any { return newJob(p) }
	p.table.Store(&table{config: Config{}.withDefaults()})
	p.registerMetrics(options.Metrics)
	p.registerFastMetrics(options.Metrics)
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
