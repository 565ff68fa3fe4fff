package tracefile

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"warmpath/scheduler/prefix"
)

var prompt = &prefix.Sample{Hashes: []uint64{1, 2, 3}, Bytes: 3500}

func lineUnder(t *testing.T, trace string) Line {
	t.Helper()
	key, err := OpenKey(trace)
	if err != nil {
		t.Fatal(err)
	}
	return key.Line(prompt)
}

func TestAKeyIsMadeOnceAndKeptPrivate(t *testing.T) {
	trace := filepath.Join(t.TempDir(), "trace")
	first, other := lineUnder(t, trace), lineUnder(t, trace+"2")
	if again := lineUnder(t, trace); !reflect.DeepEqual(first, again) {
		t.Errorf("%+v, and then %+v", first, again)
	}
	if info, err := os.Stat(trace + KeySuffix); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("%v, %v", info, err)
	}
	ours, err := first.Sample()
	theirs, _ := other.Sample()
	if err != nil || len(ours.Hashes) != 3 || ours.Bytes != 3500 || first.KeyID == other.KeyID {
		t.Fatalf("%v: %+v and %+v", err, first, other)
	}
	for _, hash := range ours.Hashes {
		if slices.Contains(prompt.Hashes, hash) || slices.Contains(theirs.Hashes, hash) {
			t.Errorf("%x does not depend on the key", hash)
		}
	}
}

func TestKeyFilesAsPeopleSaveThem(t *testing.T) {
	const secret = "0123456789abcdef"
	trace := filepath.Join(t.TempDir(), "trace")
	save := func(text string) {
		if err := os.WriteFile(trace+KeySuffix, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	save(secret)
	want := lineUnder(t, trace)
	for _, text := range []string{secret + "\r\n", "\ufeff" + secret + "\n", "\xff\xfe" + strings.Join(strings.Split(secret, ""), "\x00") + "\x00"} {
		save(text)
		if got := lineUnder(t, trace); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave another key", text)
		}
	}
	save("\n")
	if _, err := OpenKey(trace); err == nil || !strings.Contains(err.Error(), trace+KeySuffix) {
		t.Errorf("an empty key: %v", err)
	}
}
