package dialect

// Continuation is how a make goes on with an answer that another engine of that make began.
type Continuation struct {
	By Carrier
	// Reasoning is set if an answer that has reasoning can be continued.
	Reasoning bool
	// CompletionTokens is the output limit of a text completion that sets none, or 0 if the make has none.
	CompletionTokens int
}

// A Carrier is the form in which an answer's start goes to the next engine.
type Carrier uint8

// The carriers. With text, each event must count the tokens so far, and the makes do that in different places.
const (
	// NotContinued is for a make that isn't known to continue an answer exactly.
	NotContinued Carrier = iota
	// ByIDs takes the ids that return_token_ids gave as the prompt.
	ByIDs
	// ByTextWithUsage counts in "usage", if stream_options has continuous_usage_stats.
	ByTextWithUsage
	// ByTextWithTimings counts in "timings", if the request has timings_per_token.
	ByTextWithTimings
)
