package daemontest

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
)

// sharedBuild is set while Main runs.
var sharedBuild func() (string, error)

// Main is the TestMain of a package that calls Build more than once. Its tests then share one binary.
func Main(m *testing.M) {
	dir, err := os.MkdirTemp("", "warmpath-build")
	if err == nil {
		defer os.RemoveAll(dir)
		sharedBuild = sync.OnceValues(func() (string, error) { return build(dir) })
	}
	m.Run()
}

// Build returns the path of a warmpath binary: $WARMPATH_BIN, or else one built from this checkout,
// with the race detector if the tests have it.
func Build(t testing.TB) string {
	t.Helper()
	if path := os.Getenv("WARMPATH_BIN"); path != "" {
		return path
	}
	get := sharedBuild
	if get == nil {
		get = func() (string, error) { return build(t.TempDir()) }
	}
	path, err := get()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func build(dir string) (string, error) {
	const command = "warmpath/daemon/cmd/warmpath"
	// The test links the daemon's packages, but not the command's. Listing the command's sources
	// makes go test's cache depend on them too.
	sources, err := exec.Command("go", "list", "-f", "{{.Module.Dir}}", command).Output()
	if err != nil {
		return "", fmt.Errorf("find warmpath's sources: %w", err)
	}
	_ = filepath.WalkDir(filepath.Join(strings.TrimSpace(string(sources)), "daemon"), func(string, fs.DirEntry, error) error { return nil })

	// Built as the test was, its packages are already in the cache.
	info, ok := debug.ReadBuildInfo()
	race := ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	path := filepath.Join(dir, "warmpath")
	output, err := exec.Command("go", "build", fmt.Sprint("-race=", race), "-ldflags=-s -w", "-o", path, command).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("build warmpath: %w\n%s", err, output)
	}
	return path, nil
}
