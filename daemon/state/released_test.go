package state

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"warmpath/daemon/kvevents"
)

// The fixture was written by release c948fc8, which must also read what this build writes.
func TestReleasedStateFile(t *testing.T) {
	released, err := os.ReadFile("testdata/c948fc8/state.json")
	if err != nil {
		t.Fatal(err)
	}
	want := State{
		Endpoints: []Endpoint{{URL: "http://127.0.0.2:8000", Pool: "long", Role: "decode"}, {URL: "https://[::1]:8443/llm"}},
		Drained:   []string{"http://127.0.0.1:8000"},
		Removed:   []string{"http://127.0.0.3:8000"},
	}
	dir := t.TempDir()
	write(t, dir, string(released))
	if got := open(t, dir).Load(); !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v", got)
	}

	dir = t.TempDir()
	if _, err := open(t, dir).Update(func(s *State) { *s = want }); err != nil {
		t.Fatal(err)
	}
	if written, err := os.ReadFile(filepath.Join(dir, "state.json")); err != nil || !bytes.Equal(written, released) {
		t.Errorf("wrote %s (%v)", written, err)
	}
}

func TestReleasedStateGainsKVEventsAndLosesThemAgain(t *testing.T) {
	released, err := os.ReadFile("testdata/c948fc8/state.json")
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	write(t, dir, string(released))
	want := open(t, dir).Load()
	for _, events := range []kvevents.Source{{Connect: "tcp://:5557", Topic: "kv"}, {}} {
		want.Endpoints[0].KVEvents = events
		if _, err := open(t, dir).Update(func(s *State) { s.Endpoints[0].KVEvents = events }); err != nil {
			t.Fatal(err)
		}
		written, _ := os.ReadFile(filepath.Join(dir, "state.json"))
		if got := open(t, dir).Load(); !reflect.DeepEqual(got, want) {
			t.Errorf("read %+v, want %+v", got, want)
		}
		if events.Connect != "" && !bytes.Contains(written, []byte(`"version": 2`)) || events.Connect == "" && !bytes.Equal(written, released) {
			t.Errorf("wrote %s", written)
		}
	}
}
