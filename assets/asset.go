package assets

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const fingerprintPrefix = "sha256:"

// State says whether an asset can be used.
type State string

// The states of an asset.
const (
	Available State = "available"
	Disabled  State = "disabled"
	Missing   State = "missing"
	Invalid   State = "invalid"
)

// ErrDisabled is returned for an asset whose manifest turns it off.
var ErrDisabled = errors.New("disabled in its manifest")

// StateOf returns the state that an error from Load stands for.
func StateOf(err error) State {
	switch {
	case err == nil:
		return Available
	case errors.Is(err, ErrDisabled):
		return Disabled
	case errors.Is(err, fs.ErrNotExist):
		return Missing
	}
	return Invalid
}

// Asset is a tokenizer's files, read once. Everything here comes from the bytes that
// Fingerprint was measured on, so a later change to the folder can't slip in.
type Asset struct {
	ID          string
	Revision    string
	Fingerprint string
	Manifest    *Manifest // nil if the folder isn't sealed

	TokenizerJSON []byte // the folder's, or made from its tiktoken.model
	IsKimi        bool   // the engine runs Kimi's tokenizer class, which also reshapes tools
	Format        Format // if set, the engine uses it and not the templates
	Template      string
	ToolTemplate  string            // for requests with tools, if the model has one
	SpecialTokens map[string]string // such as bos_token
	AddedTokens   []AddedToken      // in the order of their ids
	// PreTokenizer, if set, is what transformers uses instead of the file's normalizer and pre-tokenizer.
	PreTokenizer json.RawMessage
}

// Pin is the revision and the fingerprint that an asset must have. An empty field allows any.
type Pin struct{ Revision, Fingerprint string }

// Validate checks the form of the pin.
func (p Pin) Validate() error {
	if p.Fingerprint != "" && !sha256Pattern.MatchString(p.sum()) {
		return fmt.Errorf("fingerprint %q is not %s and 64 hex digits", p.Fingerprint, fingerprintPrefix)
	}
	return nil
}

func (p Pin) sum() string {
	return strings.TrimPrefix(strings.ToLower(p.Fingerprint), fingerprintPrefix)
}

// Load reads the folder, and checks it against its manifest and the pin.
func (f Folder) Load(pin Pin) (*Asset, error) {
	manifest, err := f.Manifest()
	if err != nil {
		return nil, err
	}
	id, revision := f.identity()
	if manifest != nil {
		if manifest.Disabled {
			return nil, ErrDisabled
		}
		id, revision = manifest.ID, manifest.Revision
	}
	files, err := f.readUsedFiles()
	if err != nil {
		return nil, err
	}
	if pin.Revision != "" && pin.Revision != revision {
		return nil, fmt.Errorf("the revision is %q, not the configured %q", revision, pin.Revision)
	}
	if manifest != nil {
		if err := f.checkSums(manifest, sums(files)); err != nil {
			return nil, err
		}
	}
	asset, err := Parse(files)
	if err != nil {
		return nil, err
	}
	if pin.Fingerprint != "" && fingerprintPrefix+pin.sum() != asset.Fingerprint {
		return nil, fmt.Errorf("the fingerprint is %s, not the configured %s", asset.Fingerprint, pin.Fingerprint)
	}
	asset.ID, asset.Revision, asset.Manifest = id, revision, manifest
	return asset, nil
}

// identity returns the id and the revision of a folder with no manifest.
func (f Folder) identity() (id, revision string) {
	if repository, revision := f.snapshot(); repository != "" {
		return strings.ReplaceAll(strings.TrimPrefix(filepath.Base(repository), "models--"), "--", "/"), revision
	}
	if f.Dir != "." {
		return f.Dir, ""
	}
	path, _ := filepath.Abs(f.Root) // at worst the name is "."
	return filepath.Base(path), ""
}

// Name returns the id that the folder has when no manifest gives one.
func (f Folder) Name() string {
	id, _ := f.identity()
	return id
}

// Revision returns the revision that the folder has when no manifest gives one, if any.
func (f Folder) Revision() string {
	_, revision := f.identity()
	return revision
}

// has counts a link to nothing, which is a broken download and not a file that the model does without.
func (f Folder) has(name string) bool {
	_, err := os.Lstat(filepath.Join(f.Path(), name))
	return err == nil
}

func (f Folder) readUsedFiles() (map[string][]byte, error) {
	files := map[string][]byte{}
	for _, name := range usedFiles {
		required := name == tokenizerFile
		if required && !f.has(tokenizerFile) && f.has(tiktokenFile) {
			name = tiktokenFile
		}
		content, err := f.read(name)
		if errors.Is(err, fs.ErrNotExist) && !required && !f.has(name) {
			continue
		}
		if err != nil {
			return nil, err
		}
		files[name] = content
	}
	return files, nil
}

func (f Folder) checkSums(manifest *Manifest, used map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(used)) {
		if manifest.Files[name] == "" {
			return fmt.Errorf("%s would be used but is not in the manifest", name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(manifest.Files)) {
		actual, ok := used[name]
		if !ok {
			content, err := f.read(name)
			if err != nil {
				return err
			}
			if slices.Contains(usedFiles, name) {
				return fmt.Errorf("%s appeared while the folder was being read", name)
			}
			actual = sum(content)
		}
		if actual != manifest.Files[name] {
			return fmt.Errorf("%s has the SHA-256 sum %s, and the manifest says %s", name, actual, manifest.Files[name])
		}
	}
	return nil
}

func sum(content []byte) string {
	digest := sha256.Sum256(content)
	return hex.EncodeToString(digest[:])
}

func sums(files map[string][]byte) map[string]string {
	all := map[string]string{}
	for name, content := range files {
		all[name] = sum(content)
	}
	return all
}

// fingerprint is the sum of what sha256sum prints for the files, in the order of their names.
func fingerprint(files map[string][]byte) string {
	var listing []byte
	for _, name := range slices.Sorted(maps.Keys(files)) {
		listing = fmt.Appendf(listing, "%s  %s\n", sum(files[name]), name)
	}
	return fingerprintPrefix + sum(listing)
}
