package check

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"warmpath/daemon/config"
	"warmpath/daemon/fleet"
)

// maxNamesShown bounds the list of served models in a finding.
const maxNamesShown = 8

// servedNames is what the fleet serves.
type servedNames struct {
	// all holds models and adapters, and bases only the former.
	all, bases map[string]bool
	// complete is set if every engine listed its models, and discovery can't bring others.
	complete bool
}

// nameFindings reports the model names in the configuration that no engine serves.
func nameFindings(c *config.Config, engines []fleet.Inspection) []Finding {
	served := servedNames{all: map[string]bool{}, bases: map[string]bool{}, complete: c.Discovery.Empty()}
	for _, e := range engines {
		served.complete = served.complete && len(e.Models) > 0
		for _, model := range e.Models {
			base := cmp.Or(model.Parent, model.ID)
			served.all[model.ID], served.all[base], served.bases[base] = true, true, true
		}
	}
	if len(served.all) == 0 {
		return nil
	}
	var f findings
	for _, name := range slices.Sorted(maps.Keys(c.Models)) {
		f.subject = "models." + name
		served.check(&f, name, true, "this tokenizer is not used")
	}
	for _, alias := range slices.Sorted(maps.Keys(c.Aliases)) {
		f.subject = "aliases." + alias
		for _, name := range slices.Sorted(maps.Keys(c.Aliases[alias])) {
			served.check(&f, name, c.Aliases[alias][name] > 0, "this alias can't lead to it")
		}
	}
	for _, rule := range c.Rules {
		f.subject = "rule " + rule.Name
		for _, name := range rule.Models {
			served.check(&f, name, false, "this rule matches nothing by that name")
		}
	}
	return f.list
}

// check adds a finding if no engine serves the name. That is a failure if the name looks like a misspelling,
// or if it is needed and the whole fleet is known. Otherwise the model may yet come, and it is a note.
func (s servedNames) check(f *findings, name string, needed bool, effect string) {
	if s.all[name] {
		return
	}
	const unserved = "no engine serves %q, so %s; "
	for _, other := range slices.Sorted(maps.Keys(s.all)) {
		if strings.EqualFold(name, other) || strings.EqualFold(path.Base(name), other) || strings.EqualFold(name, path.Base(other)) {
			f.add("models", Fail, unserved+"did you mean %q?", name, effect, other)
			return
		}
	}
	level := Note
	if needed && s.complete {
		level = Fail
	}
	bases := slices.Sorted(maps.Keys(s.bases))
	if len(bases) > maxNamesShown {
		bases = append(bases[:maxNamesShown], "and others")
	}
	f.add("models", level, unserved+"the engines serve %s", name, effect, strings.Join(bases, ", "))
}
