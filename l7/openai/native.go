package openai

import "bytes"

// maxCountBytes is more than a key, its colon and a count take.
const maxCountBytes = 48

// ScanRoute is Scan for a route that may be one of the engines' own, whose answers have no usage object.
func (u *Usage) ScanRoute(route *Route, p []byte) {
	switch route.Path {
	case "/generate":
		u.scanCounts(p, `prompt_tokens":`, `cached_tokens":`, `completion_tokens":`)
	case "/completion", "/completions", "/infill":
		u.scanCounts(p, `tokens_evaluated":`, `cache_n":`, `tokens_predicted":`)
	default:
		u.Scan(p)
	}
}

// scanCounts takes the last number under each key, at any depth. The objects that hold them can be
// too long to carry from one read to the next.
func (u *Usage) scanCounts(p []byte, promptKey, cachedKey, outputKey string) {
	u.carry = append(u.carry, p[:min(len(p), maxCountBytes)]...)
	for _, piece := range [...][]byte{u.carry, p} {
		if n, ok := lastCount(piece, promptKey); ok {
			u.PromptTokens = n
		}
		if n, ok := lastCount(piece, cachedKey); ok {
			u.CachedTokens, u.CachedKnown = n, true
		}
		if n, ok := lastCount(piece, outputKey); ok {
			u.OutputTokens, u.outputKnown, u.current = n, true, true
		}
	}
	if len(p) < maxCountBytes {
		p = u.carry
	}
	u.carry = append(u.carry[:0], p[max(0, len(p)-maxCountBytes):]...)
}

// lastCount takes a key without its opening quote, at which a search would stop too often.
func lastCount(p []byte, key string) (n int, found bool) {
	for {
		at := bytes.Index(p, []byte(key))
		if at < 0 {
			return n, found
		}
		whole := at > 0 && p[at-1] == '"'
		p = p[at+len(key):]
		if end := bytes.IndexAny(p[:min(len(p), 16)], ",}"); whole && end > 0 {
			if value, ok := count(bytes.TrimSpace(p[:end])); ok {
				n, found = value, true
			}
		}
	}
}
