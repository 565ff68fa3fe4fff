package state

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	maxFileMiB = 16
	// maxSetAside bounds the damaged copies kept of each file.
	maxSetAside = 8
	lockTimeout = 10 * time.Second
)

// lockDir returns the open directory, locked until it is closed or the process dies.
func lockDir(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("open the state directory: %w", err)
	}
	deadline := time.Now().Add(lockTimeout)
	for {
		err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return dir, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			dir.Close()
			return nil, fmt.Errorf("lock the state directory %s: %w", path, err)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

// replace leaves either the old content or the new, whenever the machine stops. The caller holds
// the lock on dir, so one temporary name serves every writer and a crash leaves no litter.
func replace(dir *os.File, path string, data []byte) error {
	temp, err := os.OpenFile(path+".tmp", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = temp.Write(data)
	if err = errors.Join(err, temp.Sync(), temp.Close()); err == nil {
		err = os.Rename(temp.Name(), path)
	}
	if err != nil {
		os.Remove(temp.Name())
		return err
	}
	return dir.Sync()
}

// setAside renames path so that its content can still be recovered, and drops the oldest such copies.
func setAside(path string) (kept string, err error) {
	prefix := path + ".damaged-"
	kept = prefix + time.Now().UTC().Format("20060102T150405.000000000Z")
	if err := os.Rename(path, kept); err != nil {
		return "", err
	}
	entries, _ := os.ReadDir(filepath.Dir(path)) // sorted by name, hence by age
	copies := 0
	for i := len(entries) - 1; i >= 0; i-- {
		if name := entries[i].Name(); strings.HasPrefix(name, filepath.Base(prefix)) {
			if copies++; copies > maxSetAside {
				os.Remove(filepath.Join(filepath.Dir(path), name))
			}
		}
	}
	return kept, nil
}
