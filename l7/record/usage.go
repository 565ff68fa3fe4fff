package record

import "warmpath/l7/openai"

// SetUsage takes what the last response has shown of the request's tokens, and estimates what it hasn't.
// It comes once the status and the ending are known, and may come again.
func (r *Record) SetUsage(u *openai.Usage) {
	r.CachedTokens, r.OutputTokens = -1, u.OutputTokens
	if u.PromptTokens > 0 {
		r.PromptTokens = u.PromptTokens
	}
	if u.CachedKnown {
		r.CachedTokens = u.CachedTokens
	}
	r.Counted, r.estimated = false, [kinds]bool{}
	// An answer to a cheap route can repeat the usage of another request.
	if r.Attempts == 0 || r.Route.Is(openai.Cheap) || r.Status >= 300 && r.Status != StatusClientLeft {
		return
	}
	if r.Route.Is(openai.Media) {
		r.Counted = u.PromptTokens > 0
		return
	}
	if r.StreamError != 0 && !r.Streamed {
		return
	}
	whole := r.EndedBy == EndedComplete && r.StreamError == 0
	if r.Route.Is(openai.Generates) {
		r.OutputTokens, r.estimated[output] = u.Output(whole)
	}
	// An engine that fails before any output has done nothing for the client. One whose client leaves has.
	r.Counted = whole || r.OutputTokens > 0 || r.EndedBy == EndedClient && r.StreamError == 0
	r.estimated[prompt] = u.PromptTokens == 0
	r.estimated[cached] = u.PromptTokens == 0 && !u.CachedKnown
}

// Estimated reports whether any count of a Counted request is not the engine's own.
func (r *Record) Estimated() bool { return r.estimated != [kinds]bool{} }

// UsedTokens is what the request costs its tenant.
func (r *Record) UsedTokens() int {
	if !r.Counted {
		return 0
	}
	return r.PromptTokens + r.OutputTokens
}

// The kinds of token.
const (
	prompt = iota
	cached
	output
	kinds
)

var kindNames = [kinds]string{"prompt", "cached", "output"}

// tokens are those of a Counted request. An engine that reports usage without cached tokens has none counted.
func (r *Record) tokens() [kinds]int {
	tokens := [kinds]int{r.PromptTokens, max(r.CachedTokens, 0), r.OutputTokens}
	if r.estimated[cached] {
		tokens[cached] = min(r.PredictedTokens, r.PromptTokens)
	}
	return tokens
}
