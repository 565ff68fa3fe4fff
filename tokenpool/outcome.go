package tokenpool

import (
	"errors"
	"sync/atomic"

	"warmpath/tokenpool/native"
)

// Outcome says how the tokenizing of a request ended. All but exact and remote are fallbacks.
type Outcome uint8

// The outcomes. docs/tokenizers.md explains each.
const (
	OutcomeNoTokenizer Outcome = iota
	OutcomeExact
	OutcomeRemote
	OutcomeDeadline
	OutcomeQueueFull
	OutcomeTooLarge
	OutcomeMedia
	OutcomeUnavailable
	OutcomeUntrusted
	OutcomeNoTemplate
	OutcomeTemplateError
	OutcomeTokenizerError
	OutcomeBadRequest
	OutcomeUnsupported
	OutcomeCancelled
	OutcomeRemoteBusy
	OutcomeRemoteDeadline
	OutcomeRemoteError
	OutcomeSlow
	outcomeCount
	// OutcomePending is no end, and isn't counted: the request didn't wait, and its job goes on.
	OutcomePending = outcomeCount
)

var outcomeNames = [...]string{
	"no_tokenizer", "exact", "remote", "deadline", "queue_full", "too_large", "media", "unavailable",
	"untrusted", "no_template", "template_error", "tokenizer_error", "bad_request", "unsupported",
	"cancelled", "remote_busy", "remote_deadline", "remote_error", "slow", "pending",
}

func (o Outcome) String() string { return outcomeNames[o] }

func outcomeOf(err error) Outcome {
	switch {
	case errors.Is(err, native.ErrBadRequest):
		return OutcomeBadRequest
	case errors.Is(err, native.ErrUnsupported):
		return OutcomeUnsupported
	case errors.Is(err, native.ErrNoTemplate):
		return OutcomeNoTemplate
	case errors.Is(err, native.ErrTemplate):
		return OutcomeTemplateError
	}
	return OutcomeTokenizerError
}

const (
	defaultBytesPerToken = 4
	// minSampleBytes of text are enough to tell how dense its tokens are.
	minSampleBytes = 256
)

// tally is what the pool learns of one model. It outlives reloads. Requests write it.
type tally struct {
	outcomes [outcomeCount]atomic.Uint64
	// tokensPerMiB is a moving average over exact requests. A lost update does no harm.
	tokensPerMiB atomic.Int64
}

func (t *tally) learn(tokens, bytes int) {
	if bytes < minSampleBytes {
		return
	}
	sample := int64(tokens) << 20 / int64(bytes)
	if average := t.tokensPerMiB.Load(); average != 0 {
		sample = average + (sample-average)/8
	}
	t.tokensPerMiB.Store(sample)
}

// estimate returns the likely token count of a request that got as far as p.
func (t *tally) estimate(p progress) int {
	rest := (p.restBytes + defaultBytesPerToken - 1) / defaultBytesPerToken
	if p.doneBytes >= minSampleBytes {
		rest = p.restBytes * p.tokens / p.doneBytes
	} else if density := int(t.tokensPerMiB.Load()); density != 0 {
		rest = p.restBytes * density >> 20
	}
	return p.tokens + rest
}

func (t *tally) counts() map[string]uint64 {
	counts := map[string]uint64{}
	for outcome := range outcomeCount {
		if n := t.outcomes[outcome].Load(); n > 0 {
			counts[outcome.String()] = n
		}
	}
	return counts
}
