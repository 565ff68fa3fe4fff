package check

import (
	"cmp"
	"context"
	"slices"

	"warmpath/daemon/config"
	"warmpath/daemon/fleet"
	"warmpath/daemon/membership"
	"warmpath/tokenpool"
)

// inspect probes the engines, and does so again if they named folders whose tokenizers must be compared.
func inspect(ctx context.Context, c *config.Config, wanted membership.Change, tokens *tokenpool.Pool) ([]fleet.Inspection, error) {
	engines, err := fleet.Inspect(ctx, wanted, tokens)
	if err != nil || len(c.Tokenizer.AssetRoots) == 0 {
		return engines, err
	}
	before := len(tokens.Status())
	tokens.Suggest(suggestions(engines))
	if err := cmp.Or(tokens.Configure(ctx, c.TokenPoolConfig()), tokens.Wait(ctx)); err != nil {
		return nil, err
	}
	if len(tokens.Status()) == before {
		return engines, nil
	}
	return fleet.Inspect(ctx, wanted, tokens)
}

func suggestions(engines []fleet.Inspection) (all []tokenpool.Suggestion) {
	for _, e := range engines {
		all = fleet.AppendSuggestions(all, e.Models)
	}
	return all
}

// sourceFindings says, for each model without a configured tokenizer, what came of the source that its engines name.
func sourceFindings(engines []fleet.Inspection, configured []tokenpool.ModelStatus, tokens *tokenpool.Pool) []Finding {
	var f findings
	seen := map[string]bool{}
	for _, status := range configured {
		seen[status.Model] = true
	}
	statuses := tokens.Status()
	for _, s := range suggestions(engines) {
		if seen[s.Model] {
			continue
		}
		seen[s.Model], f.subject = true, s.Model
		i := slices.IndexFunc(statuses, func(status tokenpool.ModelStatus) bool { return status.Model == s.Model })
		switch {
		case i < 0:
			f.add("tokenizer", Note, "none, so tokens are estimated; the engine loaded the model from %q: make that folder or a copy "+
				"the model's tokenizer under models, or put it under tokenizer.asset_roots", s.Source)
		case tokens.Has(s.Model):
			f.add("tokenizer", OK, "%s, which the engine names, %s", statuses[i].Path, statuses[i].Fingerprint)
		default:
			f.add("tokenizer", Note, "%s is not used: %s", statuses[i].Path, statuses[i].Reason)
		}
	}
	return f.list
}
