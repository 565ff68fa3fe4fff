package tokenpool

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"warmpath/assets"
	"warmpath/tokenpool/native"
)

// fullRetryInterval is how often a failed load is repeated although no file seems to have changed.
const fullRetryInterval = time.Minute

var errStopped = errors.New("the pool has stopped")

// loader hands configurations from Configure to the goroutine of Run.
type loader struct {
	wake chan struct{}

	// mu guards the fields below, and every write of the pool's table.
	mu      sync.Mutex
	latest  *reload // nil before the first Configure
	stopped bool
}

// reload is one call of Configure.
type reload struct {
	config Config
	ctx    context.Context
	cancel context.CancelFunc
	done   chan struct{} // closed when the reload is applied or given up
	finish func()
}

// Configure has the models loaded in the background, and swapped in together when all have been
// tried. Until then the previous ones serve. If ctx ends first, or Configure is called again,
// the half-made set is freed and nothing changes.
func (p *Pool) Configure(ctx context.Context, config Config) error {
	if err := config.Validate(); err != nil {
		return err
	}
	next := &reload{config: config.withDefaults(), done: make(chan struct{})}
	next.ctx, next.cancel = context.WithCancel(ctx)
	next.finish = sync.OnceFunc(func() { next.cancel(); close(next.done) })

	p.loader.mu.Lock()
	defer p.loader.mu.Unlock()
	if p.loader.stopped {
		next.finish()
		return errStopped
	}
	if p.loader.latest != nil {
		p.loader.latest.finish()
	} else {
		// Capabilities and requirements hold from the first request on.
		entries, _ := resolve(next.config)
		for _, entry := range entries {
			entry.tally = &tally{}
		}
		p.table.Store(&table{config: next.config, entries: entries})
	}
	p.loader.latest = next
	select {
	case p.loader.wake <- struct{}{}:
	default:
	}
	return nil
}

// Wait returns when the latest Configure has been applied, with its fast encoders, or given up.
// It needs Run.
func (p *Pool) Wait(ctx context.Context) error {
	for waited := (*reload)(nil); ; {
		latest := p.latestReload()
		if latest == waited {
			return nil
		}
		select {
		case <-latest.done:
			waited = latest
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (p *Pool) latestReload() *reload {
	p.loader.mu.Lock()
	defer p.loader.mu.Unlock()
	return p.loader.latest
}

// load applies reloads, retries failures, times the rechecks and returns freed memory until ctx ends.
func (p *Pool) load(ctx context.Context) {
	retry := time.NewTicker(p.options.RetryInterval)
	defer retry.Stop()
	var reclaim reclaimer
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.loader.wake:
			r := p.latestReload()
			stop := context.AfterFunc(ctx, r.cancel)
			p.rebuild(r.ctx, r.config, true)
			p.accelerate(r.ctx)
			stop()
			native.ReturnMemory()
			r.finish()
		case <-retry.C:
			if p.latestReload() != nil {
				p.rebuild(ctx, p.table.Load().config, false)
				p.accelerate(ctx)
			}
			if p.recheckDue() {
				p.queue.askRecheck()
			}
			if reclaim.due(p.queue.takePeak(), native.ClosedTokenizers()) {
				native.ReturnMemory()
			}
		}
	}
}

func (p *Pool) unload() {
	p.loader.mu.Lock()
	defer p.loader.mu.Unlock()
	p.loader.stopped = true
	if p.loader.latest != nil {
		p.loader.latest.finish()
	}
	old := p.table.Load()
	empty := &table{config: old.config, entries: map[string]*entry{}}
	for name, e := range old.entries {
		empty.entries[name] = &entry{model: e.model, folder: e.folder, manifest: e.manifest, tally: e.tally, problem: errStopped}
	}
	p.table.Swap(empty).release()
}

// rebuild makes the next table and swaps it in. A reload reads every folder again. A retry only
// looks at the models that have a problem, and at what is new in the roots.
func (p *Pool) rebuild(ctx context.Context, config Config, isReload bool) {
	old := p.table.Load()
	offers, err := config.scanRoots()
	wanted := resolveOffers(config, offers, err)
	p.addSuggested(config, offers, wanted)
	if err != nil && isReload {
		p.options.Logger.Warn("an asset root can't be read", "error", err)
	}
	next := &table{config: config, entries: map[string]*entry{}}
	for name, e := range old.entries {
		if !isReload && e.outlasts(wanted[name]) {
			wanted[name] = e
		}
	}
	for name, e := range wanted {
		if ctx.Err() != nil {
			break
		}
		previous := old.entries[name]
		if e != previous {
			e.stamp, e.triedAt = e.folder.Stamp(e.model.ChatTemplate)+e.problem.Error(), time.Now()
		}
		if e == previous || !isReload && previous != nil && e.stamp == previous.stamp && time.Since(previous.triedAt) < fullRetryInterval {
			if e = previous; e.encoder != nil {
				e.encoder.retain()
			}
		} else {
			p.fill(e, previous, old, next)
			native.ReturnMemory()
		}
		next.entries[name] = e
	}

	p.loader.mu.Lock()
	defer p.loader.mu.Unlock()
	if ctx.Err() != nil {
		next.release()
		return
	}
	p.table.Swap(next).release()
	p.logChanges(old, next)
}

// fill loads e, which is new. It shares the encoder of any entry with the same recipe.
func (p *Pool) fill(e, previous *entry, tables ...*table) {
	if e.tally = new(tally); previous != nil {
		e.tally = previous.tally
	}
	if errors.Is(e.problem, errLoading) {
		e.problem = p.open(e, tables)
	}
	if e.suggested() && previous != nil && previous.suggested() && e.recipe == previous.recipe {
		e.agreed = previous.agreed
	}
	if e.encoder != nil || previous == nil || previous.encoder == nil {
		return
	}
	// Files that went bad don't take away a tokenizer that still is what the configuration asks for.
	if reflect.DeepEqual(e.model, previous.model) && !errors.Is(e.problem, assets.ErrDisabled) {
		previous.encoder.retain()
		if e.suggested() && previous.suggested() {
			e.agreed = previous.agreed
		}
		e.encoder, e.recipe, e.manifest = previous.encoder, previous.recipe, previous.manifest
		e.id, e.revision, e.fingerprint = previous.id, previous.revision, previous.fingerprint
		e.problem = fmt.Errorf("keeping the version loaded earlier: %w", e.problem)
	}
}

func (p *Pool) open(e *entry, tables []*table) error {
	asset, err := e.folder.Load(e.model.pin())
	if err != nil {
		return err
	}
	options, err := rendererOptions(asset, e.model)
	if err != nil {
		return err
	}
	settings, err := json.Marshal(options)
	if err != nil {
		return err
	}
	recipe := fmt.Sprintf("%s+%.8x", asset.Fingerprint, sha256.Sum256(settings))
	if e.encoder = shareEncoder(recipe, tables); e.encoder == nil {
		if e.encoder, err = newEncoder(asset, options, p.cache); err != nil {
			return err
		}
	}
	e.recipe, e.manifest = recipe, asset.Manifest
	e.id, e.revision, e.fingerprint = asset.ID, asset.Revision, asset.Fingerprint
	if !e.encoder.hasTemplate && declaresChat(asset.Manifest) {
		return errNoTemplate
	}
	return nil
}

func shareEncoder(recipe string, tables []*table) *Encoder {
	for _, table := range tables {
		for _, e := range table.entries {
			if e.recipe == recipe && e.encoder.retain() {
				return e.encoder
			}
		}
	}
	return nil
}

func (p *Pool) logChanges(old, next *table) {
	for name, e := range next.entries {
		if was := old.entries[name]; was != nil && was.recipe == e.recipe && fmt.Sprint(was.problem) == fmt.Sprint(e.problem) {
			continue
		}
		status := e.status()
		logger := p.options.Logger.With("model", name, "path", status.Path)
		switch {
		case e.encoder == nil:
			logger.Warn("tokenizer unavailable; it will be tried again", "state", status.State, "reason", status.Reason)
		case e.problem != nil:
			logger.Warn("tokenizer loaded with a problem", "fingerprint", e.fingerprint, "reason", status.Reason)
		default:
			logger.Info("tokenizer loaded", "fingerprint", e.fingerprint, "cuts", status.Cuts)
		}
	}
}
