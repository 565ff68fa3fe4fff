package fleet

import (
	"warmpath/daemon/fleet/probe"
	"warmpath/tokenpool"
)

// AppendSuggestions adds where an engine loaded each of these models from, if it says.
func AppendSuggestions(to []tokenpool.Suggestion, models []probe.Model) []tokenpool.Suggestion {
	for _, model := range models {
		if model.Root != "" {
			to = append(to, tokenpool.Suggestion{Model: model.ID, Source: model.Root})
		}
	}
	return to
}

// suggestTokenizers tells the tokenizers of the engines' models, if those have changed. The caller holds mu.
func (f *Fleet) suggestTokenizers() {
	if !f.modelsChanged {
		return
	}
	f.modelsChanged = false
	var all []tokenpool.Suggestion
	for _, e := range f.engines {
		all = AppendSuggestions(all, e.models)
	}
	f.opts.Tokenizers.Suggest(all)
}
