package fleet

import (
	"context"
	"maps"
	"time"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/fleet/probe"
	"warmpath/tokenpool"
)

// agreement is the outcome of comparing one model's tokenizers, and what was compared.
type agreement struct {
	api.Agreement
	fingerprint string
	restarts    int
	retry       time.Time
}

// Compare tokenizes a few prompts both locally and with the engine.
func Compare(ctx context.Context, tokens *tokenpool.Pool, model string, remote probe.Tokenizer) api.Agreement {
	switch mismatch, err := tokens.Verify(ctx, model, remote); {
	case err != nil:
		return api.Agreement{Verdict: api.VerdictUnverified, Detail: err.Error()}
	case mismatch != nil:
		return api.Agreement{Verdict: api.VerdictDiffers, Detail: mismatch.String()}
	}
	return api.Agreement{Verdict: api.VerdictAgrees}
}

// checkAgreement compares each model's tokenizers once, and again when either side has changed.
func (e *engine) checkAgreement(v view) {
	e.fleet.mu.Lock()
	models, known := e.models(), e.agreements
	e.fleet.mu.Unlock()

	tokens := e.fleet.opts.Tokens
	next := map[string]agreement{}
	for _, model := range models {
		fingerprint := tokens.Fingerprint(model.ID)
		if fingerprint == "" {
			continue
		}
		last := known[model.ID]
		if last.fingerprint == fingerprint && last.restarts == v.restarts && (last.retry.IsZero() || time.Now().Before(last.retry)) {
			next[model.ID] = last
			continue
		}
		ctx, cancel := context.WithTimeout(e.ctx, 2*v.probes.Timeout)
		now := agreement{Compare(ctx, tokens, model.ID, probe.Tokenizer{Client: v.client, Kind: v.kind}), fingerprint, v.restarts, time.Time{}}
		cancel()
		switch now.Verdict {
		case api.VerdictDiffers:
			e.logger.Warn("the engine tokenizes differently, so local token ids are not used for it", "model", model.ID, "difference", now.Detail)
		case api.VerdictUnverified:
			e.fleet.counters.failures[probeTokenizer].Inc()
			now.retry = time.Now().Add(2 * v.probes.ModelsInterval)
			if last.Verdict == api.VerdictDiffers {
				// Trust comes back only with proof.
				now.Agreement = last.Agreement
			}
		}
		next[model.ID] = now
	}
	if !maps.Equal(known, next) {
		e.record(func() { e.agreements = next })
	}
}
