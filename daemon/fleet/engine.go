package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"reflect"
	"sync"
	"time"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/daemon/fleet/probe"
	"warmpath/l7/proxy"
	"warmpath/l7/upstream"
)

// engine is one server. Each of four loops keeps one thing up to date: health, models, load and
// tokenizer agreement. So a route that hangs delays nothing else.
type engine struct {
	fleet   *Fleet
	url     string
	address upstream.Address
	logger  *slog.Logger
	ctx     context.Context
	cancel  context.CancelFunc
	// judged is closed at the first verdict on health.
	judged                                         chan struct{}
	healthDue, modelsDue, metricsDue, agreementDue alarm
	// scraping keeps scrapes in order, or an older counter after a newer would look like a restart.
	scraping sync.Mutex

	// The rest is guarded by fleet.mu.
	spec   Spec
	probes config.Probes
	tls    *tls.Config
	client *probe.Client
	// joined is set once a plan in force has the engine. Only then has it ranks.
	joined bool
	ranks  []*rank

	healthy bool
	reason  string
	// served is set once the engine has been healthy.
	served bool
	// met is set while the metadata is known to be the running process's.
	met bool
	// vanished is set when the engine stopped listening, until it is known whether it restarted.
	vanished bool
	strikes  int
	// heard is when the engine last answered a probe of any kind.
	heard    time.Time
	restarts int
	// healthRoutes counts the routes for health that the engine turned out to lack.
	healthRoutes int

	catalogue   probe.Catalogue
	mounted     map[string]bool
	routesKnown bool
	// scrape is the last good one, and scraped its time, which is zero if a later one failed.
	scrape     *probe.Scrape
	scraped    time.Time
	agreements map[string]agreement
}

// start makes an engine and begins to probe it. The caller holds mu.
func (f *Fleet) start(spec Spec, probes config.Probes) *engine {
	address, _ := upstream.ParseAddress(spec.URL)
	e := &engine{
		fleet: f, url: spec.URL, address: address, logger: f.opts.Logger.With("endpoint", spec.URL), judged: make(chan struct{}),
		healthDue: newAlarm(), modelsDue: newAlarm(), metricsDue: newAlarm(), agreementDue: newAlarm(),
	}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	e.spec, e.probes = spec, probes
	e.connect()
	f.running.Go(func() {
		var loops sync.WaitGroup
		loops.Go(func() { e.loop(e.modelsDue, probeModels, e.checkModels) })
		loops.Go(func() { e.loop(e.metricsDue, probeMetrics, e.checkLoad) })
		loops.Go(func() { e.loop(e.agreementDue, probeTokenizer, e.checkAgreement) })
		e.loop(e.healthDue, probeHealth, e.checkHealth)
		loops.Wait()
		e.view().client.Close()
	})
	return e
}

// loop runs one check until the engine stops. All but health wait for the engine to be met.
func (e *engine) loop(due alarm, kind probeKind, check func(view)) {
	if kind == probeHealth {
		check(e.view())
	}
	for due.pause(e.ctx, kind.interval(e.view())) {
		if v := e.view(); v.met || kind == probeHealth {
			check(v)
		}
	}
}

// view is what a probe needs, copied so that it can run without the lock.
type view struct {
	client   *probe.Client
	probes   config.Probes
	kind     probe.Kind
	met      bool
	restarts int
}

func (e *engine) view() view {
	e.fleet.mu.Lock()
	defer e.fleet.mu.Unlock()
	return view{e.client, e.probes, e.kind(), e.met, e.restarts}
}

func (e *engine) kind() probe.Kind {
	if e.scrape != nil {
		return cmp.Or(e.catalogue.Kind, e.scrape.Kind)
	}
	return e.catalogue.Kind
}

// record applies a probe's result, and publishes it if routing should change.
func (e *engine) record(change func()) {
	e.fleet.mu.Lock()
	defer e.fleet.mu.Unlock()
	if e.ctx.Err() != nil {
		return
	}
	before := e.member()
	change()
	if !e.joined {
		return
	}
	if rearranged := e.arrangeRanks(); rearranged || !reflect.DeepEqual(before, e.member()) {
		e.fleet.publish()
	}
}

// configure takes new settings. The caller holds mu.
func (e *engine) configure(spec Spec, probes config.Probes) {
	old, oldProbes := e.spec, e.probes
	e.spec, e.probes = spec, probes
	if old.APIKey.Value() != spec.APIKey.Value() || !reflect.DeepEqual(old.TLS, spec.TLS) {
		e.client.Close()
		e.connect()
	}
	if !reflect.DeepEqual(old, spec) || oldProbes != probes {
		e.healthRoutes = 0
		e.healthDue.ring()
		e.modelsDue.ring()
		e.metricsDue.ring()
	}
}

func (e *engine) connect() {
	var err error
	if e.tls, err = e.spec.TLS.Config(e.logger, e.address.Hostname()); err != nil {
		// The files were good when the configuration was read. Trust nothing until the next reload.
		e.logger.Error("the endpoint's TLS files can't be read", "cause", err)
		e.tls = &tls.Config{VerifyConnection: func(tls.ConnectionState) error { return err }}
	}
	e.client = NewClient(e.address, e.spec.APIKey.Value(), e.tls)
}

// NewClient returns a client that probes the engine at an address.
func NewClient(address upstream.Address, key string, config *tls.Config) *probe.Client {
	if address.Network == "unix" {
		return probe.New(probe.Options{BaseURL: "http://localhost", Socket: address.Location, Key: key})
	}
	return probe.New(probe.Options{BaseURL: address.String(), Key: key, TLS: config})
}

// stop ends the probes and gives up the ranks. The caller holds mu.
func (e *engine) stop() {
	e.cancel()
	e.fleet.leaving, e.ranks = append(e.fleet.leaving, e.ranks...), nil
}

func (e *engine) models() []probe.Model { return Served(e.spec.Models, e.catalogue) }

// Served is what an engine serves: what the operator declares, or else what it lists.
func Served(declared []string, catalogue probe.Catalogue) []probe.Model {
	if len(declared) == 0 {
		return catalogue.Models
	}
	models := make([]probe.Model, len(declared))
	for i, name := range declared {
		models[i].ID = name
		for _, listed := range catalogue.Models {
			// llama.cpp answers to any name with its one model.
			if listed.ID == name || len(catalogue.Models) == 1 {
				models[i].Parent, models[i].ContextTokens = listed.Parent, listed.ContextTokens
			}
		}
	}
	return models
}

// member describes the engine to the proxy, all but its Target. The caller holds mu.
func (e *engine) member() proxy.Member {
	m := proxy.Member{
		Healthy: e.healthy, Pools: e.spec.Pool, APIKey: e.spec.APIKey.Value(),
		Protocol: proxy.Protocol(e.spec.Protocol), BootstrapPort: e.spec.BootstrapPort,
		Mounted:      e.mounted,
		KVEvents:     e.spec.KVEvents != nil && !e.fleet.deaf,
		CountsTokens: e.kind() == probe.VLLM && !e.scraped.IsZero() && e.scrape.Tokens >= 0,
	}
	if e.spec.Role != "both" {
		m.Role = proxy.Role(e.spec.Role)
	}
	if m.Protocol == "" && e.kind() == probe.SGLang {
		m.Protocol = proxy.ProtocolSGLang
	}
	for _, model := range e.models() {
		m.Models = append(m.Models, proxy.Model{ID: model.ID, Parent: model.Parent, ContextTokens: model.ContextTokens, OwnedBy: string(e.kind())})
	}
	m.Declared = make(map[string]proxy.Declaration, len(e.spec.Routes))
	for name, route := range e.spec.Routes {
		m.Declared[name] = proxy.Declaration(route)
	}
	m.Distrusted = map[string]bool{}
	for model, a := range e.agreements {
		if a.Verdict == api.VerdictDiffers {
			m.Distrusted[model] = true
		}
	}
	return m
}
