package assets

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"warmpath/assets/textfile"
)

// ManifestName is the file that seals a folder.
const ManifestName = "warmpath-asset.json"

const (
	manifestVersion  = 1
	maxManifestFiles = 32
)

var sha256Pattern = regexp.MustCompile(`^[0-9a-f]{64}$`)

// Manifest says what an asset is, what it may be used for, and which bytes it consists of.
type Manifest struct {
	Version      int          `json:"version"`
	ID           string       `json:"id"`
	Revision     string       `json:"revision"`
	Models       []string     `json:"models"`
	Capabilities Capabilities `json:"capabilities"`
	Disabled     bool         `json:"disabled"`
	// Files maps each required file, by its path in the folder, to its SHA-256 sum in hex.
	Files map[string]string `json:"files"`
}

// Capabilities are what requests to a model may use.
type Capabilities struct {
	Chat     bool `json:"chat"`
	Tools    bool `json:"tools"`
	Thinking bool `json:"thinking"`
}

// Manifest reads the folder's manifest. It is nil, with no error, if the folder has none.
func (f Folder) Manifest() (*Manifest, error) {
	content, err := f.read(ManifestName)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return ParseManifest(content)
}

// ParseManifest reads and checks a manifest.
func ParseManifest(content []byte) (*Manifest, error) {
	var m Manifest
	if err := m.decode(textfile.Decode(content)); err != nil {
		return nil, fmt.Errorf("%s: %w", ManifestName, err)
	}
	return &m, nil
}

func (m *Manifest) decode(content []byte) error {
	// The version comes first: a later format would otherwise be refused for its new keys.
	var head struct{ Version int }
	err := json.Unmarshal(content, &head)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d is not valid JSON: %w", 1+bytes.Count(content[:syntax.Offset], []byte("\n")), err)
	}
	if err != nil {
		return fmt.Errorf(`want an object with "version": %d`, manifestVersion)
	}
	if head.Version != manifestVersion {
		return fmt.Errorf("version is %d, and only %d is understood", head.Version, manifestVersion)
	}
	if err := checkUniqueKeys(content); err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(content))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(m); err != nil {
		return err
	}
	return m.validate()
}

// checkUniqueKeys refuses a repeated key, which encoding/json would let override the first.
func checkUniqueKeys(object []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(object))
	if open, err := decoder.Token(); err != nil || open != json.Delim('{') {
		return err
	}
	seen := map[string]bool{}
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return err
		}
		key := strings.ToLower(fmt.Sprint(token))
		if seen[key] {
			return fmt.Errorf("the key %q appears twice", token)
		}
		seen[key] = true
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return err
		}
		if key == "files" || key == "capabilities" {
			if err := checkUniqueKeys(value); err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *Manifest) validate() error {
	errs := []error{checkName("id", m.ID), checkName("revision", m.Revision)}
	for _, model := range m.Models {
		errs = append(errs, checkName("a model's name", model))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if m.Files[tokenizerFile] == "" && m.Files[tiktokenFile] == "" {
		return fmt.Errorf("files must list %s or %s", tokenizerFile, tiktokenFile)
	}
	if len(m.Files) > maxManifestFiles {
		return fmt.Errorf("files has %d entries, over the limit of %d", len(m.Files), maxManifestFiles)
	}
	for _, name := range slices.Sorted(maps.Keys(m.Files)) {
		if !fs.ValidPath(name) || name == "." {
			return fmt.Errorf("the file %q is not a plain relative path inside the folder", name)
		}
		if !sha256Pattern.MatchString(m.Files[name]) {
			return fmt.Errorf("the sum of %q is not 64 lower-case hex digits", name)
		}
	}
	return nil
}

func checkName(what, name string) error {
	if name == "" {
		return fmt.Errorf("%s is empty", what)
	}
	if name != strings.TrimSpace(name) || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		return fmt.Errorf("%s %q has outer spaces or unprintable characters", what, name)
	}
	return nil
}

// Seal sums the used files, and any others that m lists, and writes m as the folder's manifest.
// An empty id is the folder's name. An empty revision is the snapshot's, or else the start of the
// fingerprint. Nothing is written if one of the checks refuses the asset.
func (f Folder) Seal(m Manifest, checks ...func(*Asset) error) (*Asset, error) {
	files, err := f.readUsedFiles()
	if err != nil {
		return nil, err
	}
	asset, err := Parse(files)
	if err != nil {
		return nil, err
	}
	for _, check := range checks {
		if err := check(asset); err != nil {
			return nil, err
		}
	}
	id, revision := f.identity()
	if m.ID == "" {
		m.ID = id
	}
	if m.Revision == "" {
		m.Revision = revision
	}
	if m.Revision == "" {
		m.Revision = strings.TrimPrefix(asset.Fingerprint, fingerprintPrefix)[:12]
	}
	if len(m.Models) == 0 {
		m.Models = []string{m.ID}
	}
	for name := range m.Files {
		if files[name] == nil && !slices.Contains(usedFiles, name) {
			if files[name], err = f.read(name); err != nil {
				return nil, err
			}
		}
	}
	m.Version, m.Files = manifestVersion, sums(files)
	if err := m.validate(); err != nil {
		return nil, err
	}
	asset.ID, asset.Revision, asset.Manifest = m.ID, m.Revision, &m
	return asset, f.writeManifest(&m)
}

// writeManifest replaces the manifest in one step, so that a reader never sees half of one.
func (f Folder) writeManifest(m *Manifest) error {
	file, err := os.CreateTemp(f.Path(), "."+ManifestName)
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(writeJSON(file, m), file.Chmod(0o644), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), filepath.Join(f.Path(), ManifestName))
}

func writeJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}
