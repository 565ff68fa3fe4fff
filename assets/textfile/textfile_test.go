package textfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestDecode(t *testing.T) {
	for content, want := range map[string]string{
		"":                                      "",
		"a":                                     "a",
		"é\r\n":                                 "é\r\n",
		"\ufeff":                                "",
		"\ufeffé\ufeff":                         "é\ufeff",
		"\xff\xfe":                              "",
		"\xff\xfe\xe9\x00=\xd8\x00\xde":         "é😀",
		"\xfe\xff\x00\xe9\xd8=\xde\x00":         "é😀",
		"\xff\xfea\x00b":                        "a\ufffd",
		"\xff\xfea\x00=\xd8":                    "a\ufffd",
		"caf\xe9":                               "caf\xe9",
		"\ufeffcaf\xe9":                         "caf\xe9",
		"a\x00b\x00":                            "a\x00b\x00",
		"\xff\xfe" + strings.Repeat("-N", 9000): strings.Repeat("中", 9000),
	} {
		if got := string(Decode([]byte(content))); got != want {
			t.Errorf("%.40q gave %.40q, want %.40q", content, got, want)
		}
	}
}

func TestReadFileIsBounded(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	if _, err := ReadFile(path, 1); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
	if err := os.WriteFile(path, make([]byte, 2<<20), 0o600); err != nil {
		t.Fatal(err)
	}
	if text, err := ReadFile(path, 2); err != nil || len(text) != 2<<20 {
		t.Errorf("at the limit: %d bytes, %v", len(text), err)
	}
	_, err := ReadFile(path, 1)
	if !errors.Is(err, ErrTooLarge) || err.Error() != path+" is too large: the limit is 1 MiB" {
		t.Errorf("over the limit: %v", err)
	}
}

func TestLines(t *testing.T) {
	if got := Lines([]byte("a\r\nb\rc\n\nd")); !slices.Equal(got, []string{"a", "b", "c", "", "d"}) {
		t.Errorf("got %q", got)
	}
}
