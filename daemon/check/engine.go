package check

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/fleet"
	"warmpath/daemon/fleet/probe"
)

// engineFindings puts what the probes found of one engine into words.
func engineFindings(e fleet.Inspection) []Finding {
	f := findings{subject: e.URL}
	if e.ModelsErr != nil && !probe.Answered(e.ModelsErr) {
		f.add("health", Fail, "%v", e.ModelsErr)
		return f.list
	}
	switch {
	case e.HealthErr != nil:
		f.add("health", Fail, "%v", e.HealthErr)
	case e.Scrape != nil && e.Scrape.Asleep:
		f.add("health", Fail, fleet.AsleepReason)
	default:
		f.add("health", OK, "%s answers (%s)", e.HealthPath, cmp.Or(e.Kind, "an engine of unknown make"))
	}
	f.addModels(e)
	f.addMetrics(e)
	f.addEvents(e)
	for _, model := range slices.Sorted(maps.Keys(e.Agreements)) {
		switch a := e.Agreements[model]; a.Verdict {
		case api.VerdictAgrees:
			f.add("agreement", OK, "%s is tokenized the same here and there", model)
		case api.VerdictDiffers:
			f.add("agreement", Fail, "%s: %s", model, a.Detail)
		default:
			f.add("agreement", Note, "%s: %s", model, a.Detail)
		}
	}
	return f.list
}

// addModels reports on the answer to /v1/models, which is also what shows whether the key is right.
func (f *findings) addModels(e fleet.Inspection) {
	err := e.ModelsErr
	switch {
	case probe.Unauthorized(err) && e.APIKey == nil && len(e.Models) > 0:
		f.add("auth", Note, "the engine wants a key and none is configured, so clients must send it")
	case probe.Unauthorized(err):
		f.add("auth", Fail, "%v", err)
		return
	case err != nil:
	case e.APIKey != nil:
		f.add("auth", OK, "the configured key is accepted")
	default:
		f.add("auth", OK, "no key is needed")
	}
	var names []string
	for _, model := range e.Models {
		switch {
		case model.Parent != "":
			names = append(names, fmt.Sprintf("%s (adapter on %s)", model.ID, model.Parent))
		case model.ContextTokens > 0:
			names = append(names, fmt.Sprintf("%s (%d tokens)", model.ID, model.ContextTokens))
		default:
			names = append(names, model.ID)
		}
	}
	switch {
	case len(names) > 0:
		f.add("models", OK, "%s", strings.Join(names, ", "))
	case probe.Absent(err):
		f.add("models", Note, "%v, so it is offered every model; set models for this endpoint", err)
	default:
		f.add("models", Fail, "%v", err)
	}
}

func (f *findings) addMetrics(e fleet.Inspection) {
	const without = "so only this balancer's own requests count as load"
	flag := e.Kind.Dialect().Probes.MetricsFlag
	switch {
	case errors.Is(e.ScrapeErr, probe.ErrSleeping):
		f.add("metrics", Note, "%v, and a scrape would wake it", e.ScrapeErr)
	case e.ScrapeErr != nil && flag != "":
		f.add("metrics", Note, "%v, %s; start it with %s", e.ScrapeErr, without, flag)
	case e.ScrapeErr != nil:
		f.add("metrics", Note, "%v, %s", e.ScrapeErr, without)
	case len(e.Scrape.Ranks) == 0:
		f.add("metrics", Note, "no known load series, %s", without)
	default:
		detail := "load is reported"
		if len(e.Scrape.Ranks) > 1 {
			detail += fmt.Sprintf(" for %d data-parallel ranks", len(e.Scrape.Ranks))
		}
		if e.CacheTokens > 0 {
			detail += fmt.Sprintf(", with a cache of %d tokens", e.CacheTokens)
		}
		f.add("metrics", OK, "%s", detail)
	}
}

func (f *findings) addEvents(e fleet.Inspection) {
	if e.KVEvents == nil {
		f.add("kv_events", Note, "not configured, so the cache is predicted from what was routed")
	}
	for _, rank := range e.Events {
		switch {
		case rank.Problem != "":
			f.add("kv_events", Fail, "%s", rank.Problem)
		case e.KVEvents.Bind != "":
			f.add("kv_events", Note, "not tried: listening on %s would take the events from a running balancer", rank.Address)
		default:
			f.add("kv_events", OK, "subscribed to %s", rank.Address)
		}
	}
}
