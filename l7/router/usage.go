package router

import "warmpath/l7/openai"

// settleUsage takes a missing count of cached tokens for zero if the endpoint has reported a hit on such a
// route before. SGLang's Messages leaves a zero out, and counting only its hits would make the hit rate seem near 100%.
func (l *Lease) settleUsage(o Outcome) Outcome {
	// Engines report on chat, completions and Messages alike, but may do so on other routes without those.
	history := &l.member.Target.routes[l.route.Index].reportsHits
	if l.route.Is(openai.Chat | openai.Completion | openai.Anthropic) {
		history = &l.member.Target.chatReportsHits
	}
	switch {
	case o.CachedTokens > 0 && !history.Load():
		history.Store(true)
	// A stream that was cut short may have had the count still to come.
	case o.CachedOmitted && o.End == Answered && o.Status < 300 && history.Load():
		o.CachedOmitted = false
	}
	return o
}
