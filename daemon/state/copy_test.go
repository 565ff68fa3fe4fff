package state

import (
	"reflect"
	"testing"
)

func TestCallersShareNothingWithTheStore(t *testing.T) {
	store, err := Open(Options{})
	if err != nil {
		t.Fatal(err)
	}
	fresh := func() State {
		return State{Endpoints: []Endpoint{{URL: "a"}}, Drained: []string{"b"}, Removed: []string{"c"}}
	}
	given := fresh()
	returned, err := store.Update(func(s *State) { *s = given })
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range []State{given, returned, store.Load()} {
		s.Endpoints[0].URL, s.Drained[0], s.Removed[0] = "x", "y", "z"
	}
	if _, err := store.Update(func(s *State) { s.Drained[0] = "" }); err == nil {
		t.Error("an invalid state was stored")
	}
	if got := store.Load(); !reflect.DeepEqual(got, fresh()) {
		t.Errorf("the store now has %+v", got)
	}
}
