package fleet

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"

	"warmpath/l7/router"
)

// AffinityVersion is that of ExportAffinity's format.
const AffinityVersion = 1

// affinity is what one endpoint is believed to have cached.
type affinity struct {
	ID    string
	Index []byte
}

func (f *Fleet) targets() (targets []*router.Target) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, e := range f.engines {
		for _, r := range e.ranks {
			targets = append(targets, r.target)
		}
	}
	return targets
}

// ExportAffinity serialises which prompts each endpoint is believed to have cached, for a successor process.
func (f *Fleet) ExportAffinity() []byte {
	var all []affinity
	for _, target := range f.targets() {
		all = append(all, affinity{target.ID(), target.ExportAffinity()})
	}
	var data bytes.Buffer
	_ = gob.NewEncoder(&data).Encode(all) // Strings and bytes always encode.
	return data.Bytes()
}

// ImportAffinity merges in another process's ExportAffinity, for the endpoints that both have.
func (f *Fleet) ImportAffinity(data []byte) error {
	var all []affinity
	if err := gob.NewDecoder(bytes.NewReader(data)).Decode(&all); err != nil {
		return err
	}
	own := map[string]*router.Target{}
	for _, target := range f.targets() {
		own[target.ID()] = target
	}
	var errs []error
	for _, a := range all {
		if target := own[a.ID]; target != nil {
			if err := target.ImportAffinity(a.Index); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", a.ID, err))
			}
		}
	}
	return errors.Join(errs...)
}
