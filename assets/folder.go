// Package assets finds, verifies and fingerprints tokenizer files. It only ever reads them as data.
package assets

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const (
	maxTokenizerBytes = 128 << 20
	maxTemplateBytes  = 1 << 20
	maxOtherBytes     = 16 << 20
	// maxScanDepth reaches models--org--name/snapshots/REVISION in a Hugging Face cache.
	maxScanDepth   = 3
	maxScanFolders = 10_000
)

// Folder is where an asset lies. Nothing outside Root is read, whatever its links say.
type Folder struct {
	Root string
	Dir  string // relative to Root
}

// At returns the folder at path, confined to itself.
func At(path string) Folder { return Folder{Root: path, Dir: "."} }

// Path returns the folder's path.
func (f Folder) Path() string { return filepath.Join(f.Root, f.Dir) }

// Scan lists the folders in and under root that hold a manifest or a tokenizer.
func Scan(root string) ([]Folder, error) {
	dir, err := os.OpenRoot(root)
	if err != nil {
		return nil, fmt.Errorf("asset root: %w", err)
	}
	defer dir.Close()
	var found []Folder
	queue := []string{"."}
	for next := 0; next < len(queue); next++ {
		name := queue[next]
		entries, err := readDir(dir, name)
		switch {
		case errors.Is(err, syscall.ENOTDIR):
			continue // a link to a file
		case err != nil && name == ".":
			return nil, fmt.Errorf("asset root %s: %w", root, err)
		case err != nil || slices.ContainsFunc(entries, marksAsset):
			// A folder that can't be read is listed, so that its reason is shown.
			found = append(found, Folder{root, name})
			continue
		case strings.Count(name, "/")+1 >= maxScanDepth:
			continue
		}
		for _, entry := range entries {
			if (entry.IsDir() || entry.Type() == fs.ModeSymlink) && entry.Name()[0] != '.' && entry.Name() != "lost+found" {
				queue = append(queue, filepath.Join(name, entry.Name()))
			}
		}
		if len(queue) > maxScanFolders {
			return nil, fmt.Errorf("asset root %s holds more than %d folders", root, maxScanFolders)
		}
	}
	slices.SortFunc(found, func(a, b Folder) int { return strings.Compare(a.Dir, b.Dir) })
	return found, nil
}

func readDir(root *os.Root, name string) ([]fs.DirEntry, error) {
	dir, err := root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.ReadDir(-1)
}

func marksAsset(entry fs.DirEntry) bool {
	return entry.Name() == ManifestName || entry.Name() == tokenizerFile || entry.Name() == tiktokenFile
}

// snapshot returns the repository and revision, if the folder is a Hugging Face cache snapshot.
func (f Folder) snapshot() (repository, revision string) {
	path, err := filepath.EvalSymlinks(f.Path())
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if err != nil || filepath.Base(filepath.Dir(path)) != "snapshots" {
		return "", ""
	}
	return filepath.Dir(filepath.Dir(path)), filepath.Base(path)
}

// read returns one file of the folder. The error matches fs.ErrNotExist if there is none.
func (f Folder) read(name string) ([]byte, error) {
	root, err := os.OpenRoot(f.Root)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	path := filepath.Join(f.Dir, name)
	if target, err := root.Readlink(path); err == nil && !filepath.IsAbs(target) {
		repository, revision := f.snapshot()
		blob := filepath.Join("snapshots", revision, filepath.Dir(name), target)
		if repository != "" && filepath.Dir(blob) == "blobs" {
			return readBlob(repository, filepath.Base(blob), name)
		}
	}
	return readFile(root, path, name)
}

// readBlob follows a snapshot's link into its own repository's blobs, and nowhere else.
func readBlob(repository, blob, name string) ([]byte, error) {
	root, err := os.OpenRoot(repository)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	blobs, err := root.OpenRoot("blobs")
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	defer blobs.Close()
	return readFile(blobs, blob, name)
}

// opener is an *os.Root, or the whole file system.
type opener interface {
	Stat(name string) (fs.FileInfo, error)
	OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error)
}

type anywhere struct{}

func (anywhere) Stat(name string) (fs.FileInfo, error) { return os.Stat(name) }
func (anywhere) OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error) {
	return os.OpenFile(name, flag, perm)
}

// ReadTemplate reads a chat template that the operator named, within the limits of an asset's own.
func ReadTemplate(path string) (string, error) {
	content, err := readFile(anywhere{}, path, templateFile)
	if err == nil {
		err = checkTemplate(string(content))
	}
	if err != nil {
		return "", fmt.Errorf("chat template %s: %w", path, err)
	}
	return string(content), nil
}

// readFile reads the regular file at path, which plays the part of name in an asset.
func readFile(dir opener, path, name string) ([]byte, error) {
	limit := int64(maxOtherBytes)
	if name == tokenizerFile {
		limit = maxTokenizerBytes
	} else if filepath.Ext(name) == ".jinja" {
		limit = maxTemplateBytes
	}
	check := func(info fs.FileInfo, err error) error {
		switch {
		case err != nil:
			return err
		case !info.Mode().IsRegular():
			return fmt.Errorf("%s is not a regular file", name)
		case info.Size() > limit:
			return fmt.Errorf("%s has %d bytes, over the limit of %d", name, info.Size(), limit)
		}
		return nil
	}
	// Opening a device can have effects, so look first. The file may be swapped in between, so
	// open without blocking and look again.
	if err := check(dir.Stat(path)); err != nil {
		return nil, err
	}
	file, err := dir.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := check(file.Stat()); err != nil {
		return nil, err
	}
	content, err := io.ReadAll(io.LimitReader(file, limit+1))
	if err == nil && int64(len(content)) > limit {
		err = fmt.Errorf("%s grew over the limit of %d bytes", name, limit)
	}
	return content, err
}

// Stamp changes when one of the folder's files, or one of the others, does. It reads none.
func (f Folder) Stamp(others ...string) string {
	var paths []string
	for _, name := range append([]string{".", ManifestName, tiktokenFile}, usedFiles...) {
		paths = append(paths, filepath.Join(f.Path(), name))
	}
	var stamp strings.Builder
	for _, path := range append(paths, others...) {
		var stat syscall.Stat_t
		err := syscall.Stat(path, &stat)
		fmt.Fprintln(&stamp, path, err, stat.Ino, stat.Size, stat.Ctim)
	}
	return stamp.String()
}
