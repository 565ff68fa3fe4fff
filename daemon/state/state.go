// Package state keeps what must outlive the process in small, versioned files.
package state

import (
	"errors"
	"log/slog"
	"slices"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/daemon/kvevents"
)

// Options says where a file lives and where its troubles are reported.
type Options struct {
	// Dir is the state directory. When it is empty, values are kept in memory only.
	Dir     string
	Logger  *slog.Logger
	Metrics *metrics.Set
}

// Endpoint is an endpoint that an operator added through the admin API.
type Endpoint struct {
	URL      string          `json:"url"`
	Pool     string          `json:"pool,omitempty"`
	Role     string          `json:"role,omitempty"`
	KVEvents kvevents.Source `json:"kv_events,omitzero"`
}

// State is what operators changed through the admin API. URLs are canonical.
type State struct {
	Endpoints []Endpoint `json:"endpoints,omitempty"`
	// Drained outlives an endpoint's membership, so that a node that restarts comes back drained.
	Drained []string `json:"drained,omitempty"`
	// Removed hides endpoints that the configuration or a discovery source still names.
	Removed []string `json:"removed,omitempty"`
	// Moving holds the drained URLs whose streams are to go on elsewhere.
	Moving []string `json:"moving,omitempty"`
}

// Validate refuses a state that no sequence of API calls could have produced.
func (s State) Validate() error {
	unnamed := func(e Endpoint) bool { return e.URL == "" }
	if slices.ContainsFunc(s.Endpoints, unnamed) || slices.Contains(s.Drained, "") || slices.Contains(s.Removed, "") || slices.Contains(s.Moving, "") {
		return errors.New("an entry has no URL")
	}
	return nil
}

// Format is 2 once an endpoint has KV events, and 3 while a drain moves streams.
func (s State) Format() int {
	if len(s.Moving) > 0 {
		return 3
	}
	if slices.ContainsFunc(s.Endpoints, func(e Endpoint) bool { return e.KVEvents.Connect != "" }) {
		return 2
	}
	return 1
}

// Clone returns a copy that shares nothing.
func (s State) Clone() State {
	return State{append([]Endpoint(nil), s.Endpoints...), append([]string(nil), s.Drained...), append([]string(nil), s.Removed...), append([]string(nil), s.Moving...)}
}

// Store holds the operators' changes.
type Store = File[State]

// Open reads state.json from the state directory.
func Open(opts Options) (*Store, error) {
	return OpenFile[State]("state.json", 3, opts)
}
