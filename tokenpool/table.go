package tokenpool

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"warmpath/assets"
)

// StateLoading is the state of a tokenizer before its first load ends. The others are those of assets.
const StateLoading = "loading"

// OtherModels names the status row that counts requests for models with no tokenizer.
const OtherModels = "*"

var (
	errLoading    = errors.New("still loading")
	errNoTemplate = errors.New("there is no chat template, so only completions are tokenized locally")
)

// table is one immutable generation of models. It holds a reference to each entry's encoder.
type table struct {
	config  Config
	entries map[string]*entry
}

type entry struct {
	model    Model
	folder   assets.Folder
	manifest *assets.Manifest // whose capabilities hold; nil allows everything
	tally    *tally
	// agreed is nil unless an engine suggested the folder. Verify sets it.
	agreed *atomic.Bool

	encoder *Encoder // nil if the tokenizer is unusable
	// recipe identifies the bytes and settings that the encoder was made from.
	recipe                    string
	id, revision, fingerprint string
	// problem is why there is no encoder, or what is amiss with the one that there is.
	problem error

	// stamp and triedAt tell whether another attempt could end differently.
	stamp   string
	triedAt time.Time
}

func (t *table) release() {
	for _, entry := range t.entries {
		if entry.encoder != nil {
			entry.encoder.Close()
		}
	}
}

func (e *entry) unavailable() error {
	return fmt.Errorf("%w: model %q: %w", ErrUnavailable, e.model.Name, cmp.Or(e.problem, errNoTemplate))
}

// Locate returns the folder that a pool with this configuration would load for the model.
func (c Config) Locate(model Model) (assets.Folder, error) {
	offers, rootsErr := c.scanRoots()
	chosen, err := choose(model, offers)
	if err != nil {
		err = errors.Join(err, rootsErr)
	}
	return chosen.folder, err
}

func (c Config) scanRoots() (offers []offer, rootsErr error) {
	for _, root := range c.Roots {
		folders, err := assets.Scan(root)
		rootsErr = errors.Join(rootsErr, err)
		for _, folder := range folders {
			offers = append(offers, readOffer(folder))
		}
	}
	return offers, rootsErr
}

// resolve lists the configured models and those that the roots offer, with nothing loaded.
func resolve(config Config) (entries map[string]*entry, rootsErr error) {
	offers, rootsErr := config.scanRoots()
	return resolveOffers(config, offers, rootsErr), rootsErr
}

func resolveOffers(config Config, offers []offer, rootsErr error) (entries map[string]*entry) {
	models := slices.Clone(config.Models)
	for _, offer := range offers {
		if offer.manifest != nil {
			for _, name := range offer.manifest.Models {
				models = append(models, Model{Name: name})
			}
		}
	}
	entries = map[string]*entry{}
	for _, model := range models {
		if entries[model.Name] != nil {
			continue
		}
		chosen, err := choose(model, offers)
		e := &entry{model: model, folder: chosen.folder, problem: errLoading}
		if err != nil {
			e.problem = errors.Join(err, rootsErr)
		}
		if m := chosen.manifest; m != nil && !m.Disabled && cmp.Or(model.Revision, m.Revision) == m.Revision {
			e.manifest = m
		}
		entries[model.Name] = e
	}
	return entries
}

// offer is a folder with its manifest, if it has a valid one.
type offer struct {
	folder   assets.Folder
	manifest *assets.Manifest
}

func readOffer(folder assets.Folder) offer {
	manifest, _ := folder.Manifest() // loading the folder reports the error
	return offer{folder, manifest}
}

// choose finds a model's folder. Two that fit equally are an error rather than a guess.
func choose(model Model, offers []offer) (offer, error) {
	if model.Path != "" {
		return readOffer(assets.At(model.Path)), nil
	}
	var best []offer
	bestScore := -1
	for _, o := range offers {
		var score int
		if m := o.manifest; m == nil {
			if model.Asset != o.folder.Name() {
				continue
			}
			score = rank(true, model.Revision == o.folder.Revision())
		} else {
			if model.Asset != m.ID && (model.Asset != "" || !slices.Contains(m.Models, model.Name)) {
				continue
			}
			score = rank(!m.Disabled, model.Revision == m.Revision)
		}
		if score > bestScore {
			best, bestScore = nil, score
		}
		if score == bestScore {
			best = append(best, o)
		}
	}
	switch {
	case len(best) == 0 && model.Asset != "":
		return offer{}, fmt.Errorf("no asset root has the asset %q: %w", model.Asset, fs.ErrNotExist)
	case len(best) == 0:
		return offer{}, fmt.Errorf("no manifest in an asset root lists the model: %w", fs.ErrNotExist)
	case len(best) > 1:
		return offer{}, fmt.Errorf("both %s and %s fit: configure an asset or a revision, or disable one", best[0].folder.Path(), best[1].folder.Path())
	}
	if m := best[0].manifest; m != nil && !slices.Contains(m.Models, model.Name) {
		return offer{}, fmt.Errorf("the manifest of asset %q doesn't list the model as compatible", m.ID)
	}
	return best[0], nil
}

func rank(enabled, wantedRevision bool) (score int) {
	if wantedRevision {
		score += 2
	}
	if enabled {
		score++
	}
	return score
}

// Has reports whether the model has a tokenizer, usable or not. A suggested one counts once an engine agrees.
func (p *Pool) Has(model string) bool {
	entry := p.table.Load().entries[model]
	return entry != nil && !entry.onTrial()
}

// Allows returns the model's declared capabilities. With no manifest everything is allowed.
func (p *Pool) Allows(model string) (tools, thinking bool) {
	entry := p.table.Load().entries[model]
	if entry == nil || entry.manifest == nil {
		return true, true
	}
	return entry.manifest.Capabilities.Tools, entry.manifest.Capabilities.Thinking
}

// Fingerprint identifies the files, template and settings that the model's ids come from. It is
// empty while the tokenizer is unusable. When it changes, earlier results of Verify are void.
func (p *Pool) Fingerprint(model string) string {
	entry := p.table.Load().entries[model]
	switch {
	case entry == nil:
		return ""
	case entry.encoder != nil && entry.onTrial():
		// Once it is in use, an engine that differs must be distrusted.
		return entry.recipe + " on trial"
	}
	return entry.recipe
}

// Ready returns an error while a required model's tokenizer is unusable or has no chat template.
func (p *Pool) Ready() error {
	entries := p.table.Load().entries
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		if e := entries[name]; e.model.Required && (e.encoder == nil || !e.encoder.hasTemplate && declaresChat(e.manifest)) {
			return e.unavailable()
		}
	}
	return nil
}

// ModelStatus describes one model's tokenizer.
type ModelStatus struct {
	Model string `json:"model"`
	// State is loading, available, disabled, missing or invalid.
	State       string `json:"state"`
	Reason      string `json:"reason,omitempty"`
	Required    bool   `json:"required"`
	Path        string `json:"path,omitempty"`
	Asset       string `json:"asset,omitempty"`
	Revision    string `json:"revision,omitempty"`
	Fingerprint string `json:"fingerprint,omitempty"`
	// FastEncoder is loading, on, off, unsupported or mismatch. The last two have a reason.
	FastEncoder       string `json:"fast_encoder,omitempty"`
	FastEncoderReason string `json:"fast_encoder_reason,omitempty"`
	// Cuts names the kinds of place where long prompts are sliced.
	Cuts     []string          `json:"cuts,omitempty"`
	Outcomes map[string]uint64 `json:"outcomes,omitempty"`
}

// Status describes every model, by name, and then OtherModels if there were any such requests.
func (p *Pool) Status() []ModelStatus {
	entries := p.table.Load().entries
	all := make([]ModelStatus, 0, len(entries)+1)
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		all = append(all, entries[name].status())
	}
	if counts := p.others.counts(); len(counts) > 0 {
		all = append(all, ModelStatus{Model: OtherModels, State: "none", Reason: "models with no tokenizer", Outcomes: counts})
	}
	return all
}

func (e *entry) status() ModelStatus {
	status := ModelStatus{
		Model: e.model.Name, State: string(assets.StateOf(e.problem)), Required: e.model.Required, Path: e.folder.Path(),
		Asset: e.id, Revision: e.revision, Fingerprint: e.fingerprint, Outcomes: e.tally.counts(),
	}
	status.FastEncoder, status.FastEncoderReason = e.fastState()
	if e.problem != nil {
		status.Reason = e.problem.Error()
	} else if e.onTrial() {
		status.Reason = "an engine names this folder, but none has been found to tokenize the same"
	}
	if e.encoder != nil {
		status.State, status.Cuts = string(assets.Available), e.encoder.slicer.Rules()
	} else if errors.Is(e.problem, errLoading) {
		status.State = StateLoading
	}
	return status
}
