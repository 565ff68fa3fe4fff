package native

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"warmpath/assets/demo"
)

// threadsNamed counts this process's threads whose names start with prefix.
func threadsNamed(t *testing.T, prefix string) (n int) {
	paths, err := filepath.Glob("/proc/self/task/*/comm")
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range paths {
		if name, _ := os.ReadFile(path); bytes.HasPrefix(name, []byte(prefix)) {
			n++
		}
	}
	return n
}

// fastokens would spread a text over 64 KB over its own threads, and with a pattern that it doesn't
// know over rayon's. Those would take the name of the thread that starts them.
func TestFastEncoderKeepsToItsThread(t *testing.T) {
	t.Setenv("FASTOKENS_BPE_THREADS", "4")
	known := string(demo.Files()["tokenizer.json"])
	text := []byte(strings.Repeat(demo.Corpus, 1+140_000/len(demo.Corpus)))
	on, err := NewThread()
	if err != nil {
		t.Fatal(err)
	}
	defer on.Close()
	for _, file := range []string{known, strings.Replace(known, "{1,3}", "{1,2}", 1)} {
		tokenizer, err := NewTokenizer([]byte(file), TokenizerOptions{})
		if err != nil {
			t.Fatal(err)
		}
		defer tokenizer.Close()
		fast, err := tokenizer.NewFast()
		if err != nil {
			t.Fatal(err)
		}
		defer fast.Close()
		want, _ := tokenizer.Encode(on, text, false)
		if got, err := fast.EncodeEach(on, [][]byte{text}); err != nil || !slices.Equal(got[0], want) {
			t.Errorf("the ids differ, or: %v", err)
		}
	}
	if own, ours := threadsNamed(t, "fastokens"), threadsNamed(t, "wp-tokenizer"); own != 0 || ours != 1 {
		t.Errorf("there are %d threads of fastokens', and %d named like ours", own, ours)
	}
}
