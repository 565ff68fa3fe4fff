package state

import (
	"cmp"
	"maps"
	"slices"
)

// Export returns the value in its stored form, for the other process of an upgrade. The caller must not change it.
func (f *File[T]) Export() []byte {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.current
}

// Inherit starts a value that is kept in memory from a predecessor's Export. A durable one has been read already.
func (f *File[T]) Inherit(data []byte) error {
	if f.Durable() {
		return nil
	}
	inherited, err := decode[T](data, f.version)
	if err != nil {
		return err
	}
	_, err = f.Update(func(value *T) { *value = inherited })
	return err
}

// MergeExports applies what changed between two of another process's exports, and keeps this process's own changes.
func MergeExports(store *Store, before, after []byte) error {
	if store.Durable() {
		store.poll() // Both processes write the same file.
		return nil
	}
	from, fromErr := decode[State](before, store.version)
	to, toErr := decode[State](after, store.version)
	if err := cmp.Or(fromErr, toErr); err != nil {
		return err
	}
	_, err := store.Update(func(s *State) { s.Merge(from, to) })
	return err
}

// Merge makes the changes that lead from before to after.
func (s *State) Merge(before, after State) {
	url := func(url string) string { return url }
	s.Endpoints = mergeList(s.Endpoints, before.Endpoints, after.Endpoints, func(e Endpoint) string { return e.URL })
	s.Drained = mergeList(s.Drained, before.Drained, after.Drained, url)
	s.Removed = mergeList(s.Removed, before.Removed, after.Removed, url)
}

// mergeList returns a list in order of URL.
func mergeList[T comparable](own, before, after []T, url func(T) string) []T {
	byURL := func(list []T) map[string]T {
		entries := make(map[string]T, len(list))
		for _, entry := range list {
			entries[url(entry)] = entry
		}
		return entries
	}
	merged, from, to := byURL(own), byURL(before), byURL(after)
	for key := range from {
		if _, stays := to[key]; !stays {
			delete(merged, key)
		}
	}
	for key, entry := range to {
		if from[key] != entry {
			merged[key] = entry
		}
	}
	return slices.SortedFunc(maps.Values(merged), func(a, b T) int { return cmp.Compare(url(a), url(b)) })
}
