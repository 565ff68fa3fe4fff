package main

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"warmpath/assets/demo"
)

func TestCommittedTokenizerIsWhatTrainingGives(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tokenizer.json")
	if err := run("../corpus.txt", path); err != nil {
		t.Fatal(err)
	}
	trained, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(trained, demo.Files()["tokenizer.json"]) {
		t.Error("model/tokenizer.json is stale: run go generate ./assets/demo")
	}
}
