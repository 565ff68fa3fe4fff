package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"reflect"
	"sync"
	"time"

	"warmpath/daemon/config"
	"warmpath/daemon/fleet/probe"
	"warmpath/daemon/kvevents"
	"warmpath/daemon/membership"
	"warmpath/l7/dialect"
	"warmpath/l7/router"
	"warmpath/l7/upstream"
)

// engine is one server. Health, models, load, tokenizer agreement and the hosts of its KV events
// are each kept up to date by a loop of their own, so a route that hangs delays nothing else.
type engine struct {
	fleet   *Fleet
	url     string
	address upstream.Address
	logger  *slog.Logger
	ctx     context.Context
	cancel  context.CancelFunc
	// judged is closed at the first verdict on health.
	judged                                                   chan struct{}
	healthDue, modelsDue, metricsDue, agreementDue, hostsDue trigger
	// scraping keeps scrapes in order, or an older counter after a newer would look like a restart.
	scraping sync.Mutex

	// The rest is guarded by fleet.mu.
	spec   membership.Endpoint
	probes config.Probes
	tls    *tls.Config
	client *probe.Client
	// joined is set once Apply has added the engine. Only then has it ranks.
	joined bool
	ranks  []*rank
	// revision counts the changes to spec, catalogue, mounted and agreements, which are too large to compare after each probe.
	revision int
	// member is what routing is told of every rank, and summary what it was made from.
	member  router.Member
	summary summary

	healthy    bool
	reason     string
	wasHealthy bool
	// metadataFresh is set while the metadata is known to be the running process's.
	metadataFresh bool
	// portClosed is set when the engine stopped listening, until it is known whether it restarted.
	portClosed bool
	// failures counts the failed health probes in a row.
	failures int
	// lastAnswer is when the engine last answered a probe of any kind.
	lastAnswer time.Time
	// errors holds the outcome of the latest probe of each kind.
	errors   map[probeKind]error
	restarts int
	// absentHealthPaths counts the routes for health that the engine turned out to lack.
	absentHealthPaths int

	catalogue probe.Catalogue
	// models is what the engine serves: what the operator declares, or else the catalogue's.
	models      []probe.Model
	mounted     map[string]bool
	flags       dialect.Flags
	routesKnown bool
	// scrape is the last good one, and scraped its time, which is zero if a later one failed.
	scrape     *probe.Scrape
	scraped    time.Time
	usage      usage
	sleep      sleep
	agreements map[string]agreement
	eventHosts kvevents.Hosts
	// firstEventAddress is where the first rank says that it publishes, if that rank isn't 0.
	firstEventAddress string
}

// newEngine makes an engine that isn't being probed.
func (f *Fleet) newEngine(spec membership.Endpoint, probes config.Probes) *engine {
	address, _ := upstream.ParseAddress(spec.URL)
	e := &engine{
		fleet: f, url: spec.URL, address: address, logger: f.opts.Logger.With("endpoint", spec.URL), judged: make(chan struct{}),
		healthDue: newTrigger(), modelsDue: newTrigger(), metricsDue: newTrigger(), agreementDue: newTrigger(), hostsDue: newTrigger(),
		spec: spec, probes: probes, revision: 1, errors: map[probeKind]error{}, models: served(spec.Models, probe.Catalogue{}),
	}
	e.ctx, e.cancel = context.WithCancel(f.ctx)
	e.connect()
	return e
}

// start makes an engine and begins to probe it.
func (f *Fleet) start(spec membership.Endpoint, probes config.Probes) *engine {
	e := f.newEngine(spec, probes)
	f.running.Go(e.run)
	return e
}

// stop ends the probes and gives up the ranks. The caller holds mu, and flushes.
func (e *engine) stop() {
	e.cancel()
	e.fleet.drop(e.ranks)
	e.ranks = nil
}

// probeInput is what a probe needs, copied so that it can run without the lock.
type probeInput struct {
	client        *probe.Client
	probes        config.Probes
	kind          dialect.Make
	catalogue     probe.Catalogue
	events        *config.KVEvents
	metadataFresh bool
	restarts      int
}

func (e *engine) probeInput() probeInput {
	e.fleet.mu.Lock()
	defer e.fleet.mu.Unlock()
	return probeInput{e.client, e.probes, e.kind(), e.catalogue, e.spec.KVEvents, e.metadataFresh, e.restarts}
}

func (e *engine) kind() dialect.Make {
	if e.scrape != nil {
		return cmp.Or(e.catalogue.Kind, e.scrape.Kind)
	}
	return e.catalogue.Kind
}

// record applies a probe's result under the lock, and publishes it if routing should change.
func (e *engine) record(change func()) {
	e.fleet.mu.Lock()
	defer e.fleet.mu.Unlock()
	if e.ctx.Err() != nil {
		return
	}
	change()
	if e.joined {
		e.refresh()
		e.fleet.flush(e.fleet.opts.Publish)
	}
}

// configure takes new settings. The caller holds mu.
func (e *engine) configure(spec membership.Endpoint, probes config.Probes) {
	old := e.spec
	if e.probes == probes && reflect.DeepEqual(old, spec) {
		return
	}
	e.spec, e.probes = spec, probes
	if old.APIKey.Value() != spec.APIKey.Value() || !reflect.DeepEqual(old.TLS, spec.TLS) {
		e.client.Close()
		e.connect()
	}
	e.models = served(spec.Models, e.catalogue)
	e.revision++
	e.absentHealthPaths = 0
	for _, due := range []trigger{e.healthDue, e.modelsDue, e.metricsDue, e.agreementDue, e.hostsDue} {
		due.fire()
	}
}

// connect makes the client that probes use.
func (e *engine) connect() {
	var err error
	e.tls, err = e.spec.TLS.Config(e.logger, e.address.Hostname())
	if err != nil {
		// The files were good when the configuration was read. Trust nothing until the next reload.
		e.logger.Error("the endpoint's TLS files can't be read", "cause", err)
		e.tls = &tls.Config{VerifyConnection: func(tls.ConnectionState) error { return err }}
	}
	opts := probe.Options{BaseURL: e.address.String(), Key: e.spec.APIKey.Value(), TLS: e.tls}
	if e.address.Network == "unix" {
		opts.BaseURL, opts.Socket = "http://localhost", e.address.Location
	}
	e.client = probe.New(opts)
}
