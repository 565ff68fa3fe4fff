package check

import (
	"strings"
	"testing"

	"warmpath/daemon/config"
	"warmpath/daemon/fleet"
	"warmpath/daemon/fleet/probe"
)

func TestNamesThatNoEngineServes(t *testing.T) {
	serving := fleet.Inspection{Models: []probe.Model{{ID: "smol"}, {ID: "org/Big"}, {ID: "sql", Parent: "base"}}}
	whole, partial := []fleet.Inspection{serving}, []fleet.Inspection{serving, {}}
	f := func(c config.Config, engines []fleet.Inspection, want ...string) {
		t.Helper()
		got := nameFindings(&c, engines)
		if len(got) != min(len(want), 1) {
			t.Fatalf("got %+v, want %q", got, want)
		}
		for _, words := range want {
			if line := got[0].Subject + " " + got[0].Level + " " + got[0].Detail; !strings.Contains(line, words) {
				t.Errorf("%q lacks %q", line, words)
			}
		}
	}
	tokenizer := func(name string) config.Config { return config.Config{Models: map[string]config.Model{name: {}}} }
	alias := func(sides config.Alias) config.Config {
		return config.Config{Aliases: map[string]config.Alias{"a": sides}}
	}
	rule := func(name string) config.Config {
		return config.Config{Rules: []config.Rule{{Name: "r", Models: []string{"smol", name}}}}
	}

	f(tokenizer("smol"), whole)
	f(tokenizer("base"), whole)
	f(tokenizer("Smol"), whole, "models.Smol fail", `did you mean "smol"?`)
	f(tokenizer("Smol"), partial, "models.Smol fail", `did you mean "smol"?`)
	f(tokenizer("big"), whole, "fail", `did you mean "org/Big"?`)
	f(tokenizer("org/smol"), whole, "fail", `did you mean "smol"?`)
	f(tokenizer("other"), whole, "fail", "serve base, org/Big, smol")
	f(tokenizer("other"), partial, "note")
	f(tokenizer("other"), []fleet.Inspection{{}})
	open := tokenizer("other")
	open.Discovery.Etcd = new(config.Etcd)
	f(open, whole, "note")

	f(alias(config.Alias{"smol": 1, "sql": 1}), whole)
	f(alias(config.Alias{"smol": 1, "next": 1}), whole, "aliases.a fail", `"next"`)
	f(alias(config.Alias{"smol": 1, "next": 0}), whole, "aliases.a note")

	f(rule("sql"), whole)
	f(rule("SQL"), whole, "rule r fail", `did you mean "sql"?`)
	f(rule("next"), whole, "rule r note")
}
