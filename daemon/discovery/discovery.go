// Package discovery learns endpoints from files, DNS, etcd and Kubernetes, and shares drains through etcd.
package discovery

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/daemon/discovery/kube"
	"warmpath/daemon/fleet/probe"
	"warmpath/daemon/state"
)

// firstAnswerWait bounds how long a silent source delays a start or a reload.
const firstAnswerWait = 3 * time.Second

// Options connects discovery to the fleet.
type Options struct {
	// StateDir keeps each source's last answer, for a restart while that source is down.
	StateDir string
	// Normalize gives a URL's canonical spelling, or says why it isn't an endpoint's.
	Normalize func(url string) (string, error)
	// OnChange gets each new View, one call at a time, and must have closed the drained endpoints when
	// it returns. Configure, Drain and Undrain wait for it: hold none of its locks around them.
	OnChange func(View)
	// Inflight gives this process's open requests by URL, which other balancers wait on in a drain.
	Inflight func() map[string]int
	Logger   *slog.Logger
	Metrics  *metrics.Set
}

// View is what all sources say together, sorted by URL. Of two that name one URL, the first
// of files, DNS, etcd and Kubernetes decides its pool and role.
type View struct {
	Endpoints []Endpoint
	Drained   []string
	// Moving holds the drained URLs whose streams are to go on elsewhere.
	Moving []string
}

// SourceStatus describes one source.
type SourceStatus struct {
	Kind      string `json:"kind"`
	Name      string `json:"name"`
	Endpoints int    `json:"endpoints"`
	// Error is why the last known endpoints are in use instead of current ones, or why there are none.
	Error string `json:"error,omitempty"`
}

// answer is all that one source currently says.
type answer struct {
	Endpoints []Endpoint `json:"endpoints,omitempty"`
	Drained   []string   `json:"drained,omitempty"`
	// Moving isn't stored, because a process that starts has no streams.
	Moving []string `json:"-"`
}

// known is discovery.json: the last answer of each source.
type known struct {
	Sources map[string]answer `json:"sources,omitempty"`
}

func (k known) Validate() error {
	for _, a := range k.Sources {
		if slices.ContainsFunc(a.Endpoints, func(e Endpoint) bool { return e.URL == "" }) {
			return errors.New("an endpoint has no URL")
		}
		if slices.ContainsFunc(a.Endpoints, func(e Endpoint) bool { return e.Ranks < 0 || e.Ranks > probe.MaxRanks }) {
			return errors.New("an endpoint's ranks are out of range")
		}
	}
	return nil
}

// Format is 2 once an endpoint has KV events, and 3 once one has ranks.
func (k known) Format() int {
	format := 1
	for _, a := range k.Sources {
		for _, e := range a.Endpoints {
			if e.Ranks != 0 {
				return 3
			}
			if e.KVEvents.Connect != "" {
				format = 2
			}
		}
	}
	return format
}

func (k known) Clone() (clone known) {
	if len(k.Sources) > 0 {
		clone.Sources = make(map[string]answer, len(k.Sources))
	}
	for key, a := range k.Sources {
		clone.Sources[key] = answer{Endpoints: append([]Endpoint(nil), a.Endpoints...), Drained: append([]string(nil), a.Drained...)}
	}
	return clone
}

// reporter takes a source's answer, or why it has none, and returns once the fleet has applied it.
type reporter func(answer, error)

type source interface {
	watch(ctx context.Context, report reporter)
}

// watcher is one running source.
type watcher struct {
	kind, name string
	config     any // the File, DNS, Etcd or Kubernetes that it was made from
	source     source
	stop       func() // returns once the source has ended
	heard      chan struct{}

	// Written under both of Discovery's publishing and mu.
	answer answer
	err    error
}

func (w *watcher) key() string { return w.kind + " " + w.name }

// Discovery follows the configured sources. A source that fails keeps its last answer.
type Discovery struct {
	opts  Options
	known *state.File[known]

	configuring sync.Mutex // orders Configure and Close
	publishing  sync.Mutex // orders changes to the view and the calls of OnChange; taken before mu
	mu          sync.Mutex
	watchers    []*watcher
	view        View
}

// New returns a Discovery without sources. Configure starts them, and Close ends them.
func New(opts Options) (*Discovery, error) {
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	if opts.Metrics == nil {
		opts.Metrics = metrics.NewSet()
	}
	if opts.Normalize == nil {
		opts.Normalize = func(url string) (string, error) { return url, nil }
	}
	if opts.OnChange == nil {
		opts.OnChange = func(View) {}
	}
	if opts.Inflight == nil {
		opts.Inflight = func() map[string]int { return nil }
	}
	file, err := state.OpenFile[known]("discovery.json", 3, state.Options{Dir: opts.StateDir, Logger: opts.Logger, Metrics: opts.Metrics})
	if err != nil {
		return nil, err
	}
	d := &Discovery{opts: opts, known: file}
	for _, kind := range []string{"file", "dns", "etcd", "kubernetes"} {
		opts.Metrics.GetOrCreateGauge(fmt.Sprintf(`warmpath_discovery_failing_sources{kind=%q}`, kind), func() float64 {
			return float64(len(slices.DeleteFunc(d.Status(), func(s SourceStatus) bool { return s.Kind != kind || s.Error == "" })))
		})
	}
	return d, nil
}

// Configure makes config's sources the current ones, and waits briefly for the first answer of each new
// one. Unchanged sources run on. A source that is down is no error; after an error nothing has changed.
func (d *Discovery) Configure(ctx context.Context, config Config) error {
	d.configuring.Lock()
	defer d.configuring.Unlock()
	next, err := d.plan(config)
	if err != nil {
		return err
	}
	previous, remembered := d.current(), d.known.Load().Sources
	for i, w := range next {
		same := func(old *watcher) bool { return reflect.DeepEqual(old.config, w.config) }
		if j := slices.IndexFunc(previous, same); j >= 0 {
			next[i] = previous[j]
			continue
		}
		w.answer, w.err = remembered[w.key()], errors.New("no answer yet")
		d.start(w)
	}
	wait, cancel := context.WithTimeout(ctx, firstAnswerWait)
	defer cancel()
	for _, w := range next {
		select {
		case <-w.heard:
		case <-wait.Done():
		}
	}
	// The old sources stop last, so that what both name never leaves the fleet.
	d.publish(func() { d.watchers = next })
	for _, w := range previous {
		if !slices.Contains(next, w) {
			w.stop()
		}
	}
	return nil
}

func (d *Discovery) plan(config Config) ([]*watcher, error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	var plan []*watcher
	for _, c := range config.Files {
		plan = append(plan, &watcher{kind: "file", name: c.Path, config: c, source: &fileSource{c, d.opts.Normalize}})
	}
	for _, c := range config.DNS {
		name := c.Name
		if c.Port != 0 {
			name = fmt.Sprint(name, ":", c.Port)
		}
		plan = append(plan, &watcher{kind: "dns", name: name, config: c, source: newDNSSource(c, d.opts.Normalize)})
	}
	if config.Etcd != nil {
		s, err := newEtcdSource(*config.Etcd, d.opts)
		if err != nil {
			return nil, fmt.Errorf("discovery.etcd: %w", err)
		}
		plan = append(plan, &watcher{kind: "etcd", name: s.root, config: *config.Etcd, source: s})
	}
	for i, c := range config.Kubernetes {
		pods, err := kube.NewWatcher(c.Query)
		if err != nil {
			return nil, fmt.Errorf("discovery.kubernetes[%d]: %w", i, err)
		}
		plan = append(plan, &watcher{kind: "kubernetes", name: c.String(), config: c, source: &kubernetesSource{c, pods, d.opts.Normalize}})
	}
	return plan, nil
}

func (d *Discovery) start(w *watcher) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	w.heard = make(chan struct{})
	w.stop = func() { cancel(); running.Wait() }
	running.Go(func() {
		first := true
		var previous error
		w.source.watch(ctx, func(a answer, err error) {
			if ctx.Err() != nil {
				return
			}
			if err == nil && len(a.Endpoints) > maxEndpoints {
				err = fmt.Errorf("%d endpoints, where the limit is %d", len(a.Endpoints), maxEndpoints)
			}
			d.logChange(w, previous, err)
			previous = err
			slices.SortStableFunc(a.Endpoints, byURL)
			d.publish(func() {
				if w.err = err; answered(err) {
					w.answer = a
				}
			})
			if first {
				first = false
				close(w.heard)
			}
		})
	})
}

// logChange logs a source's first failure in a row, and its recovery.
func (d *Discovery) logChange(w *watcher, before, now error) {
	switch {
	case (before == nil) == (now == nil) && answered(before) == answered(now):
	case now == nil:
		d.opts.Logger.Info("discovery source recovered", "kind", w.kind, "name", w.name)
	case answered(now):
		d.opts.Logger.Warn("discovery source has no endpoints", "kind", w.kind, "name", w.name, "cause", now)
	default:
		d.opts.Logger.Warn("discovery source failed; keeping its last known endpoints", "kind", w.kind, "name", w.name, "cause", now)
	}
}

// publish makes a change to the watchers and passes on what follows from it.
func (d *Discovery) publish(change func()) {
	d.publishing.Lock()
	defer d.publishing.Unlock()
	d.mu.Lock()
	before := d.answers()
	change()
	answers, view := d.answers(), d.merge()
	changed := !reflect.DeepEqual(view, d.view)
	d.view = view
	d.mu.Unlock()

	if changed {
		d.opts.OnChange(view)
	}
	if !reflect.DeepEqual(answers, before) {
		if _, err := d.known.Update(func(k *known) { k.Sources = answers }); err != nil {
			d.opts.Logger.Warn("the discovered fleet was not stored", "cause", err)
		}
	}
}

func (d *Discovery) answers() map[string]answer {
	answers := map[string]answer{}
	for _, w := range d.watchers {
		answers[w.key()] = w.answer
	}
	return answers
}

func (d *Discovery) merge() View {
	var view View
	endpoints := map[string]Endpoint{}
	for _, w := range d.watchers {
		for _, e := range w.answer.Endpoints {
			if _, taken := endpoints[e.URL]; !taken {
				e.Source = w.kind
				endpoints[e.URL] = e
			}
		}
		view.Drained = append(view.Drained, w.answer.Drained...)
		view.Moving = append(view.Moving, w.answer.Moving...)
	}
	view.Endpoints = slices.SortedFunc(maps.Values(endpoints), byURL)
	return view
}

func byURL(a, b Endpoint) int { return strings.Compare(a.URL, b.URL) }

func (d *Discovery) current() []*watcher {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.watchers
}

// View returns the latest view, which the caller must not change.
func (d *Discovery) View() View {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.view
}

// Status describes each source.
func (d *Discovery) Status() []SourceStatus {
	d.mu.Lock()
	defer d.mu.Unlock()
	statuses := make([]SourceStatus, len(d.watchers))
	for i, w := range d.watchers {
		statuses[i] = SourceStatus{Kind: w.kind, Name: w.name, Endpoints: len(w.answer.Endpoints)}
		if w.err != nil {
			statuses[i].Error = w.err.Error()
		}
	}
	return statuses
}

// Close ends the sources and withdraws this node's records from etcd. Call it after the last
// request has ended: until then, other balancers may be waiting for this one's streams.
func (d *Discovery) Close() {
	d.configuring.Lock()
	defer d.configuring.Unlock()
	for _, w := range d.current() {
		w.stop()
	}
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
