package fleet

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"warmpath/daemon/fleet/probe"
	"warmpath/l7/dialect"
)

const (
	// extrasTimeout bounds how long an engine's metrics or OpenAPI document can delay its first request.
	extrasTimeout = 2 * time.Second
	// quietIntervals is how many times models_interval passes between readings of an engine that logs each.
	quietIntervals = 6
)

// readMetadata reads the models, routes and load of an engine that is new or was down, and reports whether it could.
func (e *engine) readMetadata(in probeInput) (ok bool) {
	asked := time.Now()
	ctx, cancel := context.WithTimeout(e.ctx, in.probes.Timeout)
	defer cancel()
	catalogue, err := in.client.Models(ctx, nil)
	e.record(func() {
		e.note(probeModels, err)
		// An engine need not list its models: it then takes the declared ones, or any.
		ok = err == nil || probe.Absent(err) || len(e.spec.Models) > 0 && probe.Answered(err) && !e.refusesKey(err)
		if ok {
			e.setCatalogue(catalogue)
			e.routesKnown, e.absentHealthPaths = false, 0
		} else {
			e.catalogue.Kind = cmp.Or(catalogue.Kind, e.catalogue.Kind)
			e.judge(err, asked)
		}
	})
	if !ok {
		return false
	}
	in.catalogue = catalogue
	in.probes.Timeout = min(in.probes.Timeout, extrasTimeout)
	var extras sync.WaitGroup
	extras.Go(func() { e.readRoutes(in) })
	e.readLoad(in, in.probes.Timeout)
	e.readEventAddress(in)
	extras.Wait()
	e.record(func() {
		if e.portClosed {
			// The metrics didn't settle the matter, and a closed port nearly always means a new process.
			e.restarted()
		}
		e.metadataFresh = true
	})
	e.agreementDue.fire()
	return true
}

// checkModels follows adapters as they are loaded. A failure leaves the last list in use.
func (e *engine) checkModels(in probeInput) time.Duration {
	if !in.metadataFresh {
		return in.probes.ModelsInterval
	}
	ctx, cancel := context.WithTimeout(e.ctx, in.probes.Timeout)
	defer cancel()
	catalogue, err := in.client.Models(ctx, &in.catalogue)
	routesKnown := true
	e.record(func() {
		e.note(probeModels, err)
		routesKnown = e.routesKnown
		switch {
		case err == nil:
			e.setCatalogue(catalogue)
		case e.refusesKey(err):
			e.metadataFresh = false
			e.setHealth(false, err.Error())
		}
	})
	if !routesKnown {
		e.readRoutes(in)
	}
	if in.kind.Dialect().Probes.LogsRequests && (err == nil || probe.Answered(err)) {
		return quietIntervals * in.probes.ModelsInterval
	}
	return in.probes.ModelsInterval
}

// setCatalogue takes the engine's list of models. The caller holds mu.
func (e *engine) setCatalogue(catalogue probe.Catalogue) {
	if slices.Equal(catalogue.Models, e.catalogue.Models) {
		// One copy of the names is enough.
		catalogue.Models = e.catalogue.Models
	} else {
		e.models = served(e.spec.Models, catalogue)
		e.revision++
		e.agreementDue.fire()
	}
	e.noteUnloading(catalogue.Sleeping)
	e.catalogue = catalogue
}

// served is what an engine serves: what the operator declares, or else what it lists.
func served(declared []string, catalogue probe.Catalogue) []probe.Model {
	if len(declared) == 0 {
		return catalogue.Models
	}
	listed := make(map[string]probe.Model, len(catalogue.Models))
	for _, model := range catalogue.Models {
		listed[model.ID] = model
	}
	models := make([]probe.Model, len(declared))
	for i, name := range declared {
		models[i] = listed[name]
		if len(catalogue.Models) == 1 || catalogue.Kind == dialect.LlamaCpp && !catalogue.Router && len(catalogue.Models) > 0 {
			// llama.cpp answers to any name with its one model.
			models[i] = catalogue.Models[0]
		}
		models[i].ID = name
	}
	return models
}

// readRoutes reads what changes only with a restart: the routes and the launch options.
func (e *engine) readRoutes(in probeInput) {
	ctx, cancel := context.WithTimeout(e.ctx, in.probes.Timeout)
	defer cancel()
	paths, err := in.client.Routes(ctx)
	e.fleet.mu.Lock()
	speaks := e.kind().Dialect()
	e.fleet.mu.Unlock()
	flags, flagsErr := in.client.Flags(ctx, speaks)
	err = cmp.Or(err, flagsErr)
	var mounted map[string]bool
	if len(paths) > 0 {
		mounted = make(map[string]bool, len(paths))
	}
	for _, path := range paths {
		mounted[path] = true
	}
	e.record(func() {
		e.note(probeRoutes, err)
		e.routesKnown = err == nil && e.restarts == in.restarts
		if !maps.Equal(mounted, e.mounted) || flags != e.flags {
			e.mounted, e.flags = mounted, flags
			e.revision++
		}
	})
}
