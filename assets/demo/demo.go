// Package demo holds a small real tokenizer with a chat template, for the demo and for tests.
package demo

//go:generate go run ./train corpus.txt model/tokenizer.json

import (
	"embed"
	"io/fs"
	"os"
	"path/filepath"

	"warmpath/assets"
)

//go:embed model
var model embed.FS

// Corpus is the text that the tokenizer was trained on: prose, code, and some Chinese and Japanese.
//
//go:embed corpus.txt
var Corpus string

// Files returns a new copy of the model folder's files, by name.
func Files() map[string][]byte {
	files := map[string][]byte{}
	entries, _ := model.ReadDir("model") // embedded files can't fail to read
	for _, entry := range entries {
		files[entry.Name()], _ = fs.ReadFile(model, "model/"+entry.Name())
	}
	return files
}

// Asset returns the tokenizer without touching the disk.
func Asset() (*assets.Asset, error) { return assets.Parse(Files()) }

// Write makes dir a Hugging Face model folder for the tokenizer.
func Write(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for name, content := range Files() {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o644); err != nil {
			return err
		}
	}
	return nil
}
