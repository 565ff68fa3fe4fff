// Package membership merges the configuration, the stored state and discovery into the wanted fleet. It does no I/O.
package membership

import (
	"cmp"
	"maps"
	"slices"

	"warmpath/daemon/config"
	"warmpath/daemon/discovery"
	"warmpath/daemon/kvevents"
	"warmpath/daemon/state"
)

// The sources of endpoints, beside the kinds of discovery.
const (
	SourceConfig = "config"
	SourceAPI    = "api"
)

// Endpoint is an engine that should be in the fleet. Its URL is canonical.
type Endpoint struct {
	config.Endpoint
	// Source is who named it.
	Source string
}

// Sources are all that can name, hide or drain an endpoint.
type Sources struct {
	Config     *config.Config
	Stored     state.State
	Discovered discovery.View
}

// Wanted is the fleet that some Sources ask for. It never changes, and the zero value is empty.
type Wanted struct {
	config  *config.Config
	entries map[string]entry
	// drained is what discovery had drained.
	drained []string
}

// entry is what a source says of one URL. It is comparable, so an endpoint's options are put together only when it changes.
type entry struct {
	source, pool, role string
	events             kvevents.Source
	ranks              int
	configured         *config.Endpoint
}

// Wanted merges the sources. Where several name one URL, the configuration comes first, then the API, then discovery.
func (s Sources) Wanted() Wanted {
	entries := make(map[string]entry, len(s.Config.Endpoints)+len(s.Stored.Endpoints)+len(s.Discovered.Endpoints))
	for _, e := range slices.Backward(s.Discovered.Endpoints) {
		entries[e.URL] = entry{source: e.Source, pool: e.Pool, role: e.Role, events: e.KVEvents, ranks: e.Ranks}
	}
	for _, e := range slices.Backward(s.Stored.Endpoints) {
		entries[e.URL] = entry{source: SourceAPI, pool: e.Pool, role: e.Role, events: e.KVEvents}
	}
	for i, e := range s.Config.Endpoints {
		entries[e.URL] = entry{source: SourceConfig, configured: &s.Config.Endpoints[i]}
	}
	for _, url := range s.Stored.Removed {
		delete(entries, url)
	}
	return Wanted{s.Config, entries, s.Discovered.Drained}
}

// Drained holds the URLs that are closed to new requests, whether or not they are in the fleet. It needs no Config.
func (s Sources) Drained() map[string]bool {
	return setOf(s.Stored.Drained, s.Discovered.Drained)
}

// Moving holds the drained URLs whose streams are to go on elsewhere.
func (s Sources) Moving() map[string]bool { return setOf(s.Stored.Moving, s.Discovered.Moving) }

// Closed is Drained, for a fleet that is still applied. A terminated pod loses its drain and its place at once,
// and must not open in the time that it takes to remove it.
func (s Sources) Closed(applied Wanted) map[string]bool {
	closed := s.Drained()
	for _, url := range applied.drained {
		e, joined := applied.entries[url]
		discovered := joined && e.source != SourceConfig && e.source != SourceAPI
		if discovered && !closed[url] && !s.discovered(url) {
			closed[url] = true
		}
	}
	return closed
}

// Hidden lists the configured URLs that stay out because they were removed through the API.
func (s Sources) Hidden() (urls []string) {
	removed := setOf(s.Stored.Removed)
	for _, e := range s.Config.Endpoints {
		if removed[e.URL] {
			urls = append(urls, e.URL)
		}
	}
	return urls
}

// Change is the difference between two wanted fleets. Both lists are in order of URL.
type Change struct {
	// Probes are the settings of the whole fleet. When they change, Endpoints lists all of it.
	Probes config.Probes
	// Endpoints are new, or may have other options.
	Endpoints []Endpoint
	// Removed holds the URLs that leave.
	Removed []string
}

// Since returns what turns an earlier fleet into this one. With another Config, every endpoint counts as changed.
func (w Wanted) Since(earlier Wanted) Change {
	change := Change{Probes: w.config.Probes}
	var changed []string
	for url, now := range w.entries {
		if before, known := earlier.entries[url]; !known || before != now || earlier.config != w.config {
			changed = append(changed, url)
		}
	}
	slices.Sort(changed)
	for _, url := range changed {
		// A stored file may have been edited by hand, and two spellings must not become two engines.
		if canonical, err := config.NormalizeURL(url); err == nil && canonical == url {
			change.Endpoints = append(change.Endpoints, w.endpoint(url))
		}
	}
	for url := range earlier.entries {
		if _, stays := w.entries[url]; !stays {
			change.Removed = append(change.Removed, url)
		}
	}
	slices.Sort(change.Removed)
	return change
}

func (w Wanted) endpoint(url string) Endpoint {
	e := w.entries[url]
	if e.configured != nil {
		return Endpoint{*e.configured, e.source}
	}
	discovered := w.config.Discovered(url, e.pool, e.role, e.events)
	discovered.Ranks = cmp.Or(e.ranks, discovered.Ranks)
	return Endpoint{discovered, e.source}
}

func setOf(lists ...[]string) map[string]bool {
	set := map[string]bool{}
	for _, url := range slices.Concat(lists...) {
		set[url] = true
	}
	return set
}

// union is sorted, and has no repeats.
func union(lists ...[]string) []string { return slices.Sorted(maps.Keys(setOf(lists...))) }
