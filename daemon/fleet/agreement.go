package fleet

import (
	"context"
	"maps"
	"time"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/fleet/probe"
	"warmpath/tokenpool"
)

// Tokenizers are the local tokenizers, as a tokenpool.Pool has them.
type Tokenizers interface {
	Status() []tokenpool.ModelStatus
	Has(model string) bool
	Suggest([]tokenpool.Suggestion)
	Fingerprint(model string) string
	Verify(ctx context.Context, model string, remote tokenpool.Remote) (*tokenpool.Mismatch, error)
}

// agreement is the outcome of comparing one model's tokenizers, and what was compared.
type agreement struct {
	api.Agreement
	fingerprint string
	restarts    int
	// retry is when a comparison that failed is made again, and zero after one that succeeded.
	retry time.Time
}

// watchTokenizers suggests folders, and has every engine compared again when a local tokenizer changes.
func (f *Fleet) watchTokenizers() {
	var known map[string]string
	f.tokenizersDue.repeat(f.ctx, func() time.Duration {
		fingerprints := map[string]string{}
		for _, status := range f.opts.Tokenizers.Status() {
			fingerprints[status.Model] = f.opts.Tokenizers.Fingerprint(status.Model)
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		f.suggestTokenizers()
		if !maps.Equal(known, fingerprints) {
			known = fingerprints
			for _, engines := range []map[string]*engine{f.engines, f.staged} {
				for _, e := range engines {
					e.agreementDue.fire()
				}
			}
		}
		if f.probes.Interval == 0 {
			return untilFired
		}
		return f.probes.Interval
	})
}

// checkAgreement compares each model's tokenizers once, and again when either side has changed.
func (e *engine) checkAgreement(in probeInput) time.Duration {
	if !in.metadataFresh {
		return untilFired
	}
	e.fleet.mu.Lock()
	models, known := e.models, e.agreements
	e.fleet.mu.Unlock()

	next, pause := map[string]agreement{}, untilFired
	for _, model := range models {
		fingerprint := e.fleet.opts.Tokenizers.Fingerprint(model.ID)
		if fingerprint == "" {
			continue
		}
		a := known[model.ID]
		if model.Unloaded {
			// It is compared once a request has loaded it.
			if a.fingerprint != "" {
				next[model.ID] = a
			}
			continue
		}
		if a.fingerprint != fingerprint || a.restarts != in.restarts || !a.retry.IsZero() && !time.Now().Before(a.retry) {
			a = e.compare(in, model.ID, a.Agreement)
			a.fingerprint = fingerprint
		}
		if !a.retry.IsZero() {
			pause = min(pause, time.Until(a.retry))
		}
		next[model.ID] = a
	}
	if !maps.Equal(known, next) {
		e.record(func() {
			e.agreements = next
			if !maps.EqualFunc(known, next, func(a, b agreement) bool { return a.Verdict == b.Verdict }) {
				e.revision++
			}
		})
	}
	return pause
}

// compare tokenizes a few prompts both locally and with the engine.
func (e *engine) compare(in probeInput, model string, last api.Agreement) agreement {
	if in.kind.Dialect().NoTokenize {
		return agreement{Agreement: api.Agreement{Verdict: api.VerdictUnverified, Detail: "the engine has no /tokenize"}, restarts: in.restarts}
	}
	ctx, cancel := context.WithTimeout(e.ctx, 2*in.probes.Timeout)
	defer cancel()
	mismatch, err := e.fleet.opts.Tokenizers.Verify(ctx, model, probe.Tokenizer{Client: in.client, Kind: in.kind, Router: in.catalogue.Router})
	a := agreement{Agreement: api.Agreement{Verdict: api.VerdictAgrees}, restarts: in.restarts}
	switch {
	case err != nil:
		e.fleet.counters.failures[probeTokenizer].Inc()
		a.Agreement = api.Agreement{Verdict: api.VerdictUnverified, Detail: err.Error()}
		a.retry = time.Now().Add(2 * in.probes.ModelsInterval)
		if last.Verdict == api.VerdictDiffers {
			// A tokenizer that differed stays distrusted until a comparison succeeds.
			a.Agreement = last
		}
	case mismatch != nil && !e.fleet.opts.Tokenizers.Has(model):
		// Nobody configured this tokenizer and nothing uses it, so nothing is wrong.
		a.Agreement = api.Agreement{Verdict: api.VerdictUnverified, Detail: "the folder that the engine names is not used: " + mismatch.String()}
	case mismatch != nil:
		a.Agreement = api.Agreement{Verdict: api.VerdictDiffers, Detail: mismatch.String()}
		e.logger.Warn("the engine tokenizes differently, so local token ids are not used for it", "model", model, "difference", a.Detail)
	}
	return a
}
