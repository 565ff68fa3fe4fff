package router

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

// maxRespeltBytes bounds the work that a name can cause for each member. No listed name is longer.
const maxRespeltBytes = 4096

// unlistedModel returns what a name that no member lists can reach, or nil.
func (v *view) unlistedModel(name string) *model {
	if found := v.respelt(name); found != nil {
		return found
	}
	if unknown := v.unknown(); unknown.offers != nil {
		return unknown
	}
	return nil
}

// respelt returns the model that some engine means by a name which none lists, or nil.
func (v *view) respelt(name string) *model {
	if len(name) > maxRespeltBytes {
		return nil
	}
	// otherBase is the reading of "base:adapter" by an engine that serves another base, which it ignores.
	var otherBase string
	for _, m := range v.members {
		if m.folded != nil {
			if id, ok := m.folded[m.dialect.FoldName(name)]; ok {
				return v.model(id)
			}
		}
		if m.dialect.SplitName == nil || m.base == "" {
			continue
		}
		base, adapter := m.dialect.SplitName(name, m.base)
		switch {
		case base == name:
		case m.lists(base) && adapter == "":
			return v.model(base)
		case m.lists(base):
			return v.adapter(cmp.Or(m.listed[base].Parent, base), adapter)
		case m.listed[adapter].Parent != "" && !slices.ContainsFunc(v.members, func(m *member) bool { return m.lists(base) }):
			otherBase = adapter
		}
	}
	if otherBase != "" {
		return v.model(otherBase)
	}
	return nil
}

// foldNames indexes a member's models by the form that all spellings of a name share, if it has one.
func (m *member) foldNames() map[string]string {
	if m.dialect.FoldName == nil {
		return nil
	}
	folded := make(map[string]string, len(m.Models))
	for _, listed := range slices.Backward(m.Models) {
		folded[m.dialect.FoldName(listed.ID)] = listed.ID
	}
	return folded
}

type adapterKey struct{ base, name string }

// adapter returns one base model's adapter, or nil. One that no member lists is offered by those that
// look it up themselves: SGLang stops listing an adapter that it has evicted, and reloads it when asked.
func (v *view) adapter(base, name string) *model {
	if known, ok := v.models.Load(adapterKey{base, name}); ok {
		return known.(*model)
	}
	// The names must not go on pointing into a body.
	base, name = strings.Clone(base), strings.Clone(name)
	found := v.offer(func(m *member) bool {
		parent := m.listed[name].Parent
		return parent == base || parent != "" && m.lists(base)
	})
	if found.offers != nil {
		found.Model = Model{ID: name, Parent: base, ContextTokens: found.longestContext()}
		v.models.Store(adapterKey{base, name}, found)
		return found
	}
	found = v.offer(func(m *member) bool { return m.dialect.SplitName != nil && m.lists(base) })
	if found.offers == nil {
		return nil
	}
	found.Model, found.unlistedAdapter = Model{Parent: base, ContextTokens: found.longestContext()}, name
	return found
}

func (m *model) longestContext() (tokens int) {
	for _, o := range m.offers {
		tokens = max(tokens, o.contextTokens)
	}
	return tokens
}

// namedModel is the name that a request gives for its model. Without "model", it may be under a key that
// only some makes read.
func (v *view) namedModel(r *openai.Request) string {
	if r.Model != "" {
		return r.Model
	}
	if r.Adapter != "" {
		if m := v.model(r.Adapter); m != nil && m.Parent != "" {
			return r.Adapter
		}
	}
	if r.ModelInOtherCase != "" && slices.ContainsFunc(v.members, func(m *member) bool { return m.dialect.FoldsKeys }) {
		return r.ModelInOtherCase
	}
	return ""
}

// followAdapterPath lets SGLang's lora_path choose the adapter. As in SGLang, it gives way to a model
// that is spelt base:adapter, and not to an adapter's bare name.
func (p *Plan) followAdapterPath(c *choice) {
	d, base := &p.decoded, c.model.weights()
	if d.Adapter == "" && !d.MixesAdapters || base == "" || c.model.Parent != "" && c.name != d.Model {
		return
	}
	var found *model
	if d.MixesAdapters {
		found = p.view.model(base)
	} else {
		found = p.view.adapter(base, d.Adapter)
	}
	if found != nil {
		c.model, c.name = found, cmp.Or(found.ID, found.unlistedAdapter, base)
	}
}

// reachAdapters keeps the endpoints that would apply the request's adapters, and not answer from the base model.
func (p *Plan) reachAdapters(c *choice) *openai.Error {
	applies := func(o offer) bool {
		// The other namings are edits of a JSON body.
		naming := o.dialect.NamesAdapter(p.Route)
		return naming == dialect.AdapterAsModel || naming != dialect.AdapterIgnored && p.decoded.IsJSON
	}
	switch {
	case c.model.Parent != "":
		if !p.eligible.require(applies, adapterIgnored) {
			return openai.Errorf(http.StatusBadRequest, "route_not_supported",
				"the adapter %.200q can't serve %.200s: on this route its engines would answer from the base model", c.name, p.request.Head.Path).About("model")
		}
	case p.decoded.MixesAdapters:
		names := p.decoded.Adapters()
		p.eligible.prefer(func(o offer) bool { return o.dialect.SplitName != nil }, adapterIgnored)
		p.eligible.prefer(func(o offer) bool {
			return !slices.ContainsFunc(names, func(name string) bool { return name != "" && !o.lists(name) })
		}, adapterIgnored)
	}
	return nil
}
