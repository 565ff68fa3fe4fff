package tokenpool

import (
	"cmp"
	"slices"
	"sync/atomic"

	"warmpath/assets"
)

const (
	// maxSuggestions bounds the paths that are looked at, and maxSuggested the models that get a tokenizer by them.
	maxSuggestions = 256
	maxSuggested   = 16
)

// Suggestion is an engine's word on where it loaded a model from.
type Suggestion struct {
	Model string
	// Source is an absolute path, or the name of a repository.
	Source string
}

// Suggest replaces the suggestions. Within the retry interval, a model that has no other tokenizer gets its
// source's if that is an unsealed asset under a root. It is used once Verify has found an engine to agree.
func (p *Pool) Suggest(suggestions []Suggestion) {
	sorted := slices.Compact(slices.SortedFunc(slices.Values(suggestions), func(a, b Suggestion) int {
		return cmp.Or(cmp.Compare(a.Model, b.Model), cmp.Compare(a.Source, b.Source))
	}))
	p.suggestions.Store(new(slices.Clone(sorted[:min(len(sorted), maxSuggestions)])))
}

// addSuggested gives models that have no entry the first of their sources that is usable.
func (p *Pool) addSuggested(config Config, offers []offer, entries map[string]*entry) {
	suggestions := p.suggestions.Load()
	if suggestions == nil {
		return
	}
	added := 0
	for _, s := range *suggestions {
		if entries[s.Model] != nil || added == maxSuggested {
			continue
		}
		folder, ok := config.findSource(s, offers)
		if !ok {
			continue
		}
		// A manifest has the last word on whom its folder serves.
		if manifest, err := folder.Manifest(); manifest != nil || err != nil {
			continue
		}
		entries[s.Model] = &entry{model: Model{Name: s.Model, Path: folder.Path()}, folder: folder, problem: errLoading, agreed: new(atomic.Bool)}
		added++
	}
}

func (c Config) findSource(s Suggestion, offers []offer) (assets.Folder, bool) {
	for _, root := range c.Roots {
		if folder, ok := assets.Within(root, s.Source); ok && folder.HoldsAsset() {
			return folder, true
		}
	}
	named, err := choose(Model{Name: s.Model, Asset: s.Source}, offers)
	return named.folder, err == nil
}

func (e *entry) suggested() bool { return e.agreed != nil }

// onTrial reports whether the tokenizer is only there to be verified.
func (e *entry) onTrial() bool { return e.suggested() && !e.agreed.Load() }

// outlasts reports whether a retry keeps e, given what it would make afresh, which may be nil.
func (e *entry) outlasts(fresh *entry) bool {
	return e.problem == nil && (!e.suggested() || fresh != nil && fresh.suggested() && fresh.folder == e.folder)
}
