package daemon

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"warmpath/daemon/admin"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/daemon/discovery"
	"warmpath/daemon/fleet"
	"warmpath/daemon/state"
	"warmpath/l7/upstream"
)

const (
	// firstVerdictWait bounds how long a silent new engine delays a start, or a change to the fleet.
	firstVerdictWait = time.Second
	// maxStored bounds each list that the API can lengthen.
	maxStored = 4096

	sourceConfig = "config"
	sourceAPI    = "api"
)

// openFleet gathers the endpoints from the configuration, the stored state and discovery, and probes them.
func (d *Daemon) openFleet(ctx context.Context, c *config.Config) (err error) {
	if d.store, err = state.Open(state.Options{Dir: d.opts.StateDir, Logger: d.logger, Metrics: d.metrics}); err != nil {
		return err
	}
	d.fleet = fleet.New(fleet.Options{Proxy: d.proxy, Tokens: d.tokens, Logger: d.logger, Metrics: d.metrics})
	d.undo = append(d.undo, d.fleet.Close)
	d.discovery, err = discovery.New(discovery.Options{
		StateDir: d.opts.StateDir, Normalize: config.NormalizeURL, Inflight: d.fleet.Inflight,
		OnChange: func(discovery.View) { d.replan() }, Logger: d.logger, Metrics: d.metrics,
	})
	if err != nil {
		return err
	}
	d.undo = append(d.undo, d.discovery.Close)
	wait := firstVerdictWait
	if d.process.Inherited() {
		// The predecessor serves meanwhile, so there is time to hear from every engine.
		wait = 3 * c.Probes.Timeout
	}
	if err := d.replanFor(ctx, c, wait); err != nil {
		return err
	}
	if len(c.Endpoints)+len(d.store.Load().Endpoints) == 0 && c.Discovery.Empty() {
		d.logger.Warn("no endpoint is configured; every request gets a 503 until one is added")
	}
	d.background.Go(func() { d.store.Watch(d.life, func(state.State) { d.replan() }) })
	return nil
}

// replanFor puts a configuration's endpoints, sources and routing in force together.
func (d *Daemon) replanFor(ctx context.Context, c *config.Config, wait time.Duration) error {
	// What the new sources say must not be mixed with the old configuration, so plans wait.
	d.planning.Lock()
	previous := d.planned
	d.planned = nil
	d.planning.Unlock()
	err := d.discovery.Configure(ctx, c.Discovery.Sources())
	if err != nil {
		c = previous
	} else {
		d.warnOfRemoved(c)
		d.probeNew(ctx, d.plan(c), wait)
	}
	d.planning.Lock()
	defer d.planning.Unlock()
	if d.planned = c; c != nil {
		d.fleet.Apply(d.plan(c))
	}
	return err
}

func (d *Daemon) warnOfRemoved(c *config.Config) {
	removed := setOf(d.store.Load().Removed)
	for _, e := range c.Endpoints {
		if removed[e.URL] {
			d.logger.Warn("a configured endpoint stays out because it was removed through the API; POST /api/endpoints brings it back", "endpoint", e.URL)
		}
	}
}

// replan follows a change in the stored state or in what discovery says.
func (d *Daemon) replan() {
	d.planning.Lock()
	defer d.planning.Unlock()
	// Drains wait for nothing, neither for a reload nor for new engines to answer.
	d.fleet.SetDrained(d.drained())
	if d.planned != nil {
		plan := d.plan(d.planned)
		d.probeNew(d.life, plan, firstVerdictWait)
		d.fleet.Apply(plan)
	}
}

func (d *Daemon) plan(c *config.Config) fleet.Plan {
	return fleet.Plan{Settings: c.ProxySettings(), Probes: c.Probes, Engines: d.specs(c), Drained: d.drained()}
}

func (d *Daemon) probeNew(ctx context.Context, plan fleet.Plan, wait time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	d.fleet.Prepare(ctx, plan)
}

// named lists the endpoints of every source. Of two that name one URL, the first counts.
func (d *Daemon) named(c *config.Config, stored state.State) []fleet.Spec {
	var specs []fleet.Spec
	for _, e := range c.Endpoints {
		specs = append(specs, fleet.Spec{Endpoint: e, Source: sourceConfig})
	}
	for _, e := range stored.Endpoints {
		specs = append(specs, fleet.Spec{Endpoint: c.Discovered(e.URL, e.Pool, e.Role), Source: sourceAPI})
	}
	for _, e := range d.discovery.View().Endpoints {
		specs = append(specs, fleet.Spec{Endpoint: c.Discovered(e.URL, e.Pool, e.Role), Source: e.Source})
	}
	return specs
}

// specs lists the endpoints that should be in the fleet.
func (d *Daemon) specs(c *config.Config) []fleet.Spec {
	stored := d.store.Load()
	taken := setOf(stored.Removed)
	return slices.DeleteFunc(d.named(c, stored), func(spec fleet.Spec) bool {
		canonical, err := config.NormalizeURL(spec.URL)
		skip := taken[spec.URL] || err != nil || canonical != spec.URL
		taken[spec.URL] = true
		return skip
	})
}

func (d *Daemon) drained() map[string]bool {
	return setOf(append(d.store.Load().Drained, d.discovery.View().Drained...))
}

func setOf(urls []string) map[string]bool {
	set := make(map[string]bool, len(urls))
	for _, url := range urls {
		set[url] = true
	}
	return set
}

func with(list []string, urls ...string) []string {
	return slices.Sorted(maps.Keys(setOf(append(list, urls...))))
}

func without(list []string, urls ...string) []string {
	return slices.DeleteFunc(list, func(url string) bool { return slices.Contains(urls, url) })
}

// update stores a change, applies it, and returns the endpoints that it was about.
func (b backend) update(urls []string, change func(*state.State)) ([]api.Endpoint, error) {
	if _, err := b.store.Update(change); err != nil {
		return nil, admin.Errorf(http.StatusInternalServerError, "not_stored", "nothing was changed, because it could not be stored: %v", err)
	}
	b.replan()
	return b.endpointsAt(urls), nil
}

func (b backend) endpointsAt(urls []string) []api.Endpoint {
	return slices.DeleteFunc(b.Endpoints(), func(e api.Endpoint) bool { return !slices.Contains(urls, e.URL) })
}

func badTarget(err error) error {
	return admin.Errorf(http.StatusBadRequest, "invalid_endpoint", "%v", err)
}

func unknownTarget(text string) error {
	return admin.Errorf(http.StatusNotFound, "unknown_endpoint", "no endpoint matches %q; 'warmpath status' lists them", text)
}

func checkRoom(used int) error {
	if used >= maxStored {
		return admin.Errorf(http.StatusConflict, "too_many_endpoints", "the stored list already has %d URLs, which is the limit", used)
	}
	return nil
}

// Add adds an endpoint, changes the pool and role of one that it added, or brings back a removed one.
func (b backend) Add(_ context.Context, target api.Target) ([]api.Endpoint, error) {
	b.changing.Lock()
	defer b.changing.Unlock()
	url, err := config.NormalizeURL(target.URL)
	if err == nil {
		err = config.CheckPlace(target.Pool, target.Role)
	}
	if err != nil {
		return nil, badTarget(err)
	}
	configured := slices.ContainsFunc(b.settings.Load().Endpoints, func(e config.Endpoint) bool { return e.URL == url })
	if configured && (target.Pool != "" || target.Role != "") {
		return nil, admin.Errorf(http.StatusConflict, "endpoint_configured", "%s is in the configuration; change its pool and role there", url)
	}
	if err := checkRoom(len(b.store.Load().Endpoints)); err != nil {
		return nil, err
	}
	return b.update([]string{url}, func(s *state.State) {
		s.Removed = without(s.Removed, url)
		s.Endpoints = slices.DeleteFunc(s.Endpoints, func(e state.Endpoint) bool { return e.URL == url })
		if !configured {
			s.Endpoints = append(s.Endpoints, state.Endpoint{URL: url, Pool: target.Pool, Role: target.Role})
		}
	})
}

// Remove takes an endpoint out, and keeps it out if the configuration or discovery still names it.
func (b backend) Remove(_ context.Context, target api.Target) ([]api.Endpoint, error) {
	b.changing.Lock()
	defer b.changing.Unlock()
	url, err := config.NormalizeURL(target.URL)
	if err != nil {
		return nil, badTarget(err)
	}
	removed := b.endpointsAt([]string{url})
	if len(removed) == 0 {
		return nil, unknownTarget(target.URL)
	}
	named := slices.ContainsFunc(b.named(b.settings.Load().Config, state.State{}), func(spec fleet.Spec) bool { return spec.URL == url })
	if err := checkRoom(len(b.store.Load().Removed)); named && err != nil {
		return nil, err
	}
	_, err = b.update(nil, func(s *state.State) {
		s.Endpoints = slices.DeleteFunc(s.Endpoints, func(e state.Endpoint) bool { return e.URL == url })
		s.Drained = without(s.Drained, url)
		if named {
			s.Removed = with(s.Removed, url)
		}
	})
	for i := range removed {
		removed[i].State = api.StateRemoved
	}
	return removed, err
}

// Drain closes endpoints to new requests: on every balancer if etcd is configured, else on this one.
func (b backend) Drain(ctx context.Context, target api.Target) ([]api.Endpoint, error) {
	urls, err := b.match(target.URL, nil)
	if err != nil {
		return nil, err
	}
	if b.discovery.Shared() {
		return b.share(ctx, b.discovery.Drain, urls)
	}
	if err := checkRoom(len(b.store.Load().Drained)); err != nil {
		return nil, err
	}
	return b.update(urls, func(s *state.State) { s.Drained = with(s.Drained, urls...) })
}

// Undrain undoes Drain, even for an endpoint that has since left the fleet.
func (b backend) Undrain(ctx context.Context, target api.Target) ([]api.Endpoint, error) {
	urls, err := b.match(target.URL, b.drained())
	if err != nil {
		return nil, err
	}
	if b.discovery.Shared() {
		if _, err := b.share(ctx, b.discovery.Undrain, urls); err != nil {
			return nil, err
		}
	}
	return b.update(urls, func(s *state.State) { s.Drained = without(s.Drained, urls...) })
}

func (b backend) share(ctx context.Context, change func(context.Context, ...string) error, urls []string) ([]api.Endpoint, error) {
	if err := change(ctx, urls...); err != nil {
		return nil, admin.Errorf(http.StatusServiceUnavailable, "not_shared", "%v", err)
	}
	return b.endpointsAt(urls), nil
}

// match finds the URLs, among the fleet's and others, that an operator means by a URL or a bare host.
func (b backend) match(text string, others map[string]bool) ([]string, error) {
	known := slices.Collect(maps.Keys(others))
	for _, e := range b.fleet.Endpoints() {
		known = append(known, e.URL)
	}
	exact, err := config.NormalizeURL(text)
	host := strings.ToLower(strings.Trim(text, " []"))
	urls := slices.DeleteFunc(with(known), func(url string) bool {
		address, _ := upstream.ParseAddress(url)
		// A host and port alone doesn't say whether the engine speaks TLS.
		return (err != nil || url != exact) && address.Hostname() != host && address.Location != text
	})
	switch {
	case len(urls) > 0:
		return urls, nil
	case err != nil && strings.Contains(text, "/"):
		return nil, badTarget(fmt.Errorf("want an endpoint's URL or host: %w", err))
	}
	return nil, unknownTarget(text)
}
