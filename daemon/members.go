package daemon

import (
	"context"
	"time"

	"warmpath/daemon/config"
	"warmpath/daemon/discovery"
	"warmpath/daemon/fleet"
	"warmpath/daemon/membership"
	"warmpath/daemon/state"
	"warmpath/l7/router"
)

// firstVerdictWait bounds how long a silent new engine delays a start, or a change to the fleet.
const firstVerdictWait = time.Second

// openFleet gathers the endpoints from the configuration, the stored state and discovery, and probes them.
func (d *Daemon) openFleet(ctx context.Context, c *config.Config) (err error) {
	d.store, err = state.Open(state.Options{Dir: d.opts.StateDir, Logger: d.logger, Metrics: d.metrics})
	if err != nil {
		return err
	}
	d.fleet = fleet.New(fleet.Options{Publish: d.publisher(nil), Tokenizers: d.tokens, Logger: d.logger, Metrics: d.metrics})
	d.undo = append(d.undo, d.fleet.Close)
	d.discovery, err = discovery.New(discovery.Options{
		StateDir: d.opts.StateDir, Normalize: config.NormalizeURL, Inflight: d.fleet.Inflight,
		OnChange: func(discovery.View) { d.syncFleet() }, Logger: d.logger, Metrics: d.metrics,
	})
	if err != nil {
		return err
	}
	d.undo = append(d.undo, d.discovery.Close)
	if err := d.inheritState(ctx, c); err != nil {
		return err
	}
	wait := firstVerdictWait
	if d.process.Inherited() {
		// The predecessor serves meanwhile, so there is time to hear from every engine.
		wait = 3 * c.Probes.Timeout
	}
	if err := d.configureFleet(ctx, c, wait); err != nil {
		return err
	}
	if len(c.Endpoints)+len(d.store.Load().Endpoints) == 0 && c.Discovery.Empty() {
		d.logger.Warn("no endpoint is configured; every request gets a 503 until one is added")
	}
	d.background.Go(func() { d.store.Watch(d.life, func(state.State) { d.syncFleet() }) })
	return nil
}

// publisher passes the fleet's changes on to routing, in one update with settings unless those are nil.
func (d *Daemon) publisher(settings *router.Settings) fleet.Publish {
	return func(changed []router.Member, removed []*router.Target) {
		if settings != nil || len(changed)+len(removed) > 0 {
			d.peers.updateFleet(changed, removed)
			d.router.Update(router.Update{Settings: settings, Changed: changed, Removed: removed})
		}
	}
}

func (d *Daemon) sources(c *config.Config) membership.Sources {
	return membership.Sources{Config: c, Stored: d.store.Load(), Discovered: d.discovery.View()}
}

// configureFleet puts a configuration's endpoints, sources and routing in force together.
// New engines have up to wait for their first probes.
func (d *Daemon) configureFleet(ctx context.Context, c *config.Config, wait time.Duration) error {
	// What the new sources say must not be mixed with the old configuration, so syncFleet holds back.
	d.syncing.Lock()
	previous, applied := d.fleetConfig, d.applied
	d.fleetConfig = nil
	d.syncing.Unlock()

	var settings *router.Settings
	err := d.discovery.Configure(ctx, c.Discovery.Sources())
	if err != nil {
		c = previous
	} else {
		settings = new(c.RouterSettings())
		sources := d.sources(c)
		for _, url := range sources.Hidden() {
			d.logger.Warn("a configured endpoint stays out because it was removed through the API; POST /api/endpoints brings it back", "endpoint", url)
		}
		d.fleet.Prepare(ctx, sources.Wanted().Since(applied), wait)
	}

	d.syncing.Lock()
	defer d.syncing.Unlock()
	d.fleetConfig = c
	if c != nil {
		sources := d.sources(c)
		d.fleet.SetDrained(sources.Drained())
		d.fleet.SetMoving(sources.Moving())
		d.applied = sources.Wanted()
		d.fleet.Apply(d.applied.Since(applied), d.publisher(settings))
	}
	return err
}

// syncFleet follows a change in the stored state or in what discovery says.
func (d *Daemon) syncFleet() {
	d.syncing.Lock()
	defer d.syncing.Unlock()
	sources := d.sources(d.fleetConfig)
	// Drains wait for nothing, neither for a reload nor for new engines to answer.
	d.fleet.SetDrained(sources.Closed(d.applied))
	d.fleet.SetMoving(sources.Moving())
	if d.fleetConfig == nil {
		return
	}
	wanted := sources.Wanted()
	change := wanted.Since(d.applied)
	d.fleet.Prepare(d.life, change, firstVerdictWait)
	d.fleet.Apply(change, d.publisher(nil))
	d.applied = wanted
}
