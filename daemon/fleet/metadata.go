package fleet

import (
	"context"
	"time"

	"warmpath/scheduler"
)

// checkModels follows adapters as they are loaded. A failure leaves the last list in use.
func (e *engine) checkModels(v view) {
	ctx, cancel := context.WithTimeout(e.ctx, v.probes.Timeout)
	defer cancel()
	catalogue, err := v.client.Models(ctx)
	routesKnown := true
	e.record(func() {
		e.note(probeModels, err)
		routesKnown = e.routesKnown
		switch {
		case err == nil:
			e.catalogue = catalogue
		case e.refusesKey(err):
			e.met = false
			e.setHealth(false, err.Error())
		}
	})
	if !routesKnown {
		e.checkRoutes(v)
	}
}

func (e *engine) checkRoutes(v view) {
	ctx, cancel := context.WithTimeout(e.ctx, v.probes.Timeout)
	defer cancel()
	paths, err := v.client.Routes(ctx)
	e.record(func() {
		e.note(probeRoutes, err)
		e.routesKnown, e.mounted = err == nil && e.restarts == v.restarts, nil
		if len(paths) > 0 {
			e.mounted = make(map[string]bool, len(paths))
		}
		for _, path := range paths {
			e.mounted[path] = true
		}
	})
}

// checkLoad scrapes the engine. When scrapes stop, the scheduler soon goes by its own leases alone.
func (e *engine) checkLoad(v view) {
	e.scraping.Lock()
	defer e.scraping.Unlock()
	// An answer that took longer would be stale on arrival.
	ctx, cancel := context.WithTimeout(e.ctx, min(v.probes.Timeout, scheduler.DefaultStaleAfter))
	defer cancel()
	scrape, err := v.client.Metrics(ctx)
	e.record(func() {
		e.note(probeMetrics, err)
		if err != nil {
			e.scraped = time.Time{}
			return
		}
		previous := e.scrape
		e.scrape, e.scraped = scrape, time.Now()
		switch {
		case previous == nil:
		case scrape.RestartedSince(previous):
			e.restarted()
			previous = nil
		case scrape.Started != 0 && previous.Started != 0:
			e.vanished = false
		}
		for _, r := range e.ranks {
			r.observe(scrape, previous)
		}
	})
}
