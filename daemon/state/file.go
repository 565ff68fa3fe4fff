package state

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/assets/textfile"
)

const watchInterval = 250 * time.Millisecond

// errOtherVersion marks a file that is whole but was written in another format.
var errOtherVersion = errors.New("written by another version of warmpath")

// Value is a JSON-encodable type that can tell a damaged instance from a sound one.
type Value[T any] interface {
	Validate() error
	// Clone returns a copy that shares nothing, with nil for each empty list as decoding gives.
	Clone() T
	// Format is the oldest version that can hold the value. Each version only adds fields, and a file is
	// written in the oldest so that an earlier release can open it for as long as possible.
	Format() int
}

// envelope is the form on disk.
type envelope[T Value[T]] struct {
	Version int `json:"version"`
	Data    T   `json:"data"`
}

// File is one durable value. Two processes may share it, as they do during an upgrade:
// each update locks the directory and starts from what is on disk.
type File[T Value[T]] struct {
	path     string // empty in memory
	version  int
	logger   *slog.Logger
	setAside *metrics.Counter

	mu      sync.Mutex
	current []byte // the last sound encoding, read or written
	value   T      // what current encodes; never handed out
	foreign bool   // another process changed it, and Watch has not yet said so
}

// OpenFile reads the named file of the state directory. A missing file gives the zero value.
// So does one that is damaged or of a version newer than the given one: it is renamed, and a warning says to what.
func OpenFile[T Value[T]](name string, version int, opts Options) (*File[T], error) {
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	if opts.Metrics == nil {
		opts.Metrics = metrics.NewSet()
	}
	f := &File[T]{
		version:  version,
		logger:   opts.Logger,
		setAside: opts.Metrics.GetOrCreateCounter("warmpath_state_set_aside_total"),
	}
	var zero T
	var err error
	if f.current, err = f.encode(zero); err != nil {
		return nil, err
	}
	if opts.Dir == "" {
		return f, nil
	}
	f.path = filepath.Join(opts.Dir, name)
	if err := os.MkdirAll(opts.Dir, 0o700); err != nil {
		return nil, fmt.Errorf("create the state directory: %w", err)
	}
	dir, err := lockDir(opts.Dir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	if err = f.refresh(); errors.Is(err, errOtherVersion) {
		err = f.moveAside(err)
	}
	if err != nil {
		return nil, err
	}
	f.foreign = false
	return f, nil
}

// Durable reports whether updates reach a disk.
func (f *File[T]) Durable() bool { return f.path != "" }

// Load returns a copy of the value, which the caller owns.
func (f *File[T]) Load() T {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.value.Clone()
}

// Update applies change to the newest value and returns the result once it is on disk.
// After an error the value is as it was.
func (f *File[T]) Update(change func(*T)) (T, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := f.update(change)
	return f.value.Clone(), err
}

func (f *File[T]) update(change func(*T)) error {
	var dir *os.File
	if f.Durable() {
		var err error
		if dir, err = lockDir(filepath.Dir(f.path)); err != nil {
			return err
		}
		defer dir.Close()
		if err := f.refresh(); err != nil {
			return err
		}
	}
	next := f.value.Clone()
	change(&next)
	data, err := f.encode(next)
	if err != nil {
		return err
	}
	if f.Durable() {
		if err := replace(dir, f.path, data); err != nil {
			return fmt.Errorf("store the change: %w", err)
		}
	}
	f.current, f.value = data, next.Clone()
	return nil
}

// Watch calls changed after another process has updated the file, until ctx ends.
func (f *File[T]) Watch(ctx context.Context, changed func(T)) {
	if !f.Durable() {
		<-ctx.Done()
		return
	}
	tick := time.NewTicker(watchInterval)
	defer tick.Stop()
	var seen fs.FileInfo
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		info, err := os.Stat(f.path)
		if err != nil || seen != nil && os.SameFile(seen, info) && seen.ModTime().Equal(info.ModTime()) && seen.Size() == info.Size() {
			continue
		}
		seen = info
		if f.poll() {
			changed(f.Load())
		}
	}
}

// poll needs no directory lock, as writers rename whole files into place. It leaves damage to the next update.
func (f *File[T]) poll() (changed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if data, err := textfile.ReadFile(f.path, maxFileMiB); err == nil {
		_ = f.adopt(data)
	}
	changed, f.foreign = f.foreign, false
	return changed
}

// refresh reads the file under the directory lock. Where it is missing or damaged, the value in memory stands.
func (f *File[T]) refresh() error {
	data, err := textfile.ReadFile(f.path, maxFileMiB)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if errors.Is(err, textfile.ErrTooLarge) {
		return f.moveAside(err)
	}
	if err != nil {
		return fmt.Errorf("read stored state: %w", err)
	}
	err = f.adopt(data)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, errOtherVersion):
		return fmt.Errorf("%s: %w", f.path, err)
	}
	return f.moveAside(err)
}

func (f *File[T]) adopt(data []byte) error {
	if bytes.Equal(data, f.current) {
		return nil
	}
	value, err := decode[T](data, f.version)
	if err != nil {
		return err
	}
	f.current, f.value, f.foreign = data, value, true
	return nil
}

func (f *File[T]) moveAside(cause error) error {
	kept, err := setAside(f.path)
	if err != nil {
		return fmt.Errorf("%s is unusable (%w) and could not be set aside: %w", f.path, cause, err)
	}
	f.setAside.Inc()
	f.logger.Warn("state file set aside", "file", f.path, "kept_as", kept, "cause", cause)
	return nil
}

func (f *File[T]) encode(v T) ([]byte, error) {
	if err := v.Validate(); err != nil {
		return nil, fmt.Errorf("invalid state: %w", err)
	}
	data, err := json.MarshalIndent(envelope[T]{v.Format(), v}, "", "  ")
	if err != nil {
		return nil, fmt.Errorf("encode state: %w", err)
	}
	if len(data) >= maxFileMiB<<20 {
		return nil, fmt.Errorf("the state would exceed %d MiB", maxFileMiB)
	}
	return append(data, '\n'), nil
}

func decode[T Value[T]](data []byte, version int) (T, error) {
	var zero, v T
	var head struct {
		Version int             `json:"version"`
		Data    json.RawMessage `json:"data"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return zero, err
	}
	switch {
	case head.Version <= 0:
		return zero, errors.New(`no "version"`)
	case head.Version > version:
		return zero, fmt.Errorf("%w: format %d, where the newest known is %d", errOtherVersion, head.Version, version)
	case !bytes.HasPrefix(head.Data, []byte("{")):
		return zero, errors.New(`no "data" object`)
	}
	// A mangled key must count as damage: dropping it would silently undrain a node.
	dec := json.NewDecoder(bytes.NewReader(head.Data))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&v); err != nil {
		return zero, err
	}
	if err := v.Validate(); err != nil {
		return zero, err
	}
	if v.Format() > head.Version {
		return zero, fmt.Errorf("it has fields that format %d lacks", head.Version)
	}
	return v, nil
}
