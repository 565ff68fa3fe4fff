package upgrade

import (
	"bytes"
	"log/slog"
	"slices"
)

// Shared is a value that a successor needs before it starts, and gets from InheritedValue.
type Shared struct {
	Name string
	// Version is that of Export's format. A process skips a value of another version.
	Version uint32
	Export  func() []byte
	// Merge applies the changes between two of the other process's exports. If it is set, changes go
	// both ways for as long as both processes run: to the predecessor by themselves, and to the
	// successor by Sync.
	Merge func(before, after []byte) error
}

func (s Shared) export() frame {
	return frame{kind: kindShared, name: s.Name, version: s.Version, data: s.Export()}
}

// exports holds the shared values that last went one way between two processes, by name.
type exports map[string]frame

// changed returns the values with a Merge that differ from their last export, and notes them as exported.
func (e exports) changed(values []Shared) (frames []frame) {
	for _, value := range values {
		if value.Merge == nil {
			continue
		}
		f := value.export()
		if !bytes.Equal(f.data, e[f.name].data) {
			e[f.name] = f
			frames = append(frames, f)
		}
	}
	return frames
}

// merge notes a value that has arrived, and applies what has changed in it.
func (e exports) merge(f frame, values []Shared, logger *slog.Logger) {
	before := e[f.name]
	e[f.name] = f
	i := slices.IndexFunc(values, func(value Shared) bool { return value.Name == f.name && value.Version == f.version })
	if i < 0 || values[i].Merge == nil || bytes.Equal(before.data, f.data) {
		return
	}
	if err := values[i].Merge(before.data, f.data); err != nil {
		logger.Warn("a change made through the other process of the upgrade was not taken over", "value", f.name, "cause", err)
	}
}
