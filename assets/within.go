package assets

import (
	"os"
	"path/filepath"
	"slices"
)

// Within finds the model folder at an absolute path that is not to be trusted, if that lies under root once
// links and ".." are resolved. It opens nothing, and the Folder is confined to root if a link changes later.
func Within(root, path string) (Folder, bool) {
	if !filepath.IsAbs(path) {
		return Folder{}, false
	}
	realPath, err := filepath.EvalSymlinks(path)
	if err != nil {
		return Folder{}, false
	}
	realRoot, err := filepath.Abs(root)
	if err == nil {
		realRoot, err = filepath.EvalSymlinks(realRoot)
	}
	if err != nil {
		return Folder{}, false
	}
	dir, err := filepath.Rel(realRoot, realPath)
	if err != nil || !filepath.IsLocal(dir) {
		return Folder{}, false
	}
	return Folder{root, dir}, true
}

// HoldsAsset reports whether Scan would list the folder as an asset, at whatever depth.
func (f Folder) HoldsAsset() bool {
	root, err := os.OpenRoot(f.Root)
	if err != nil {
		return false
	}
	defer root.Close()
	entries, _ := readDir(root, f.Dir)
	return slices.ContainsFunc(entries, marksAsset)
}
