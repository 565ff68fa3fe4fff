package state

import (
	"reflect"
	"testing"
)

func TestMergeKeepsBothProcessesChanges(t *testing.T) {
	drained := func(urls ...string) State { return State{Drained: urls} }
	added := func(pool string) State { return State{Endpoints: []Endpoint{{URL: "a", Pool: pool}}} }
	for name, c := range map[string]struct{ own, before, after, want State }{
		"each drains another":              {drained("b"), State{}, drained("a"), drained("a", "b")},
		"both drain the same":              {drained("a"), State{}, drained("a"), drained("a")},
		"the other undrains":               {drained("a", "b"), drained("a"), State{}, drained("b")},
		"an own undrain is not undone":     {State{}, drained("a"), drained("a", "b"), drained("b")},
		"the other moves an endpoint":      {added("x"), added("x"), added("y"), added("y")},
		"an own move is not undone":        {added("y"), added("x"), added("x"), added("y")},
		"the other removes what was added": {added("x"), added("x"), State{Removed: []string{"a"}}, State{Removed: []string{"a"}}},
	} {
		c.own.Merge(c.before, c.after)
		if !reflect.DeepEqual(c.own, c.want) {
			t.Errorf("%s: got %+v, want %+v", name, c.own, c.want)
		}
	}
}
