package state

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"testing"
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
