package tokenpool

import (
	"cmp"
	"context"
	"time"
)

// Request is one request to tokenize.
type Request struct {
	Model string
	Kind  Kind
	// Body is the request's JSON. Tokenize doesn't keep it.
	Body []byte
	// TextBytes, if known, is how much of Body is prompt text. It improves estimates.
	TextBytes int
	// Remote, if set, is asked when no local tokenizer is usable.
	Remote Remote
	// SkipLocal is for engines whose ids differ from the local tokenizer's.
	SkipLocal bool
	// NoWait is for a request that has no use for local ids, and wants only their count, later.
	NoWait bool
	// UsesPrefix is for a request that gains by the first of its ids, even without the rest.
	UsesPrefix bool
}

// Result is a request's tokens. Reusing one reuses the memory of IDs.
type Result struct {
	// IDs is an exact prefix of the prompt, or of the first prompt of a batch. It may be empty.
	IDs []uint32
	// Count is the number of tokens in all the request's prompts, media aside: an estimate unless Exact.
	Count   int
	Exact   bool
	Outcome Outcome
	// Late is set if the request didn't wait, and its tokens are still being counted.
	Late *Late
}

// Tokenize fills result, and returns within the budget. Whatever goes wrong, the result is
// usable for routing; the only error is ErrUnavailable, for a required model.
func (p *Pool) Tokenize(ctx context.Context, request Request, result *Result) error {
	start := time.Now()
	table, entry, encoder := p.acquire(request.Model)
	tally := &p.others
	if entry != nil {
		tally = entry.tally
	}
	*result = Result{IDs: result.IDs[:0]}
	done := progress{restBytes: cmp.Or(request.TextBytes, len(request.Body))}

	var err error
	if result.Outcome = localObstacle(entry, request); result.Outcome == OutcomeExact {
		result.Outcome = p.tokenizeHere(ctx, table.config, entry, request, result, &done)
	} else {
		if encoder != nil {
			encoder.Close()
		}
		if entry != nil && entry.model.Required && result.Outcome != OutcomeUntrusted {
			err = entry.unavailable()
		} else if request.Remote != nil {
			result.Outcome = p.tokenizeRemotely(ctx, table.config, request, result, &done)
		}
	}

	result.Count = tally.estimate(done)
	result.Exact = result.Outcome == OutcomeExact || result.Outcome == OutcomeRemote
	if result.Exact {
		tally.learn(done.tokens, done.doneBytes)
	}
	if result.Outcome != OutcomePending {
		p.count(tally, result.Outcome)
	}
	p.waits.UpdateDuration(start)
	return err
}

// count notes how a request ended. Each is counted once.
func (p *Pool) count(tally *tally, outcome Outcome) {
	tally.outcomes[outcome].Add(1)
	p.outcomes[outcome].Inc()
}

// acquire returns the model's entry, if any, with its encoder, if any, retained.
func (p *Pool) acquire(model string) (*table, *entry, *Encoder) {
	for {
		table := p.table.Load()
		entry := table.entries[model]
		if entry == nil {
			return table, nil, nil
		}
		// An encoder is only let go after its table is replaced, so the next turn sees another.
		if entry.encoder == nil || entry.encoder.retain() {
			return table, entry, entry.encoder
		}
	}
}

// localObstacle returns why the request can't be tokenized here, or OutcomeExact if it can.
func localObstacle(entry *entry, request Request) Outcome {
	switch {
	case entry == nil || entry.onTrial():
		return OutcomeNoTokenizer
	case entry.encoder == nil:
		return OutcomeUnavailable
	case request.Kind != Completion && !entry.encoder.hasTemplate:
		return OutcomeNoTemplate
	case request.SkipLocal:
		return OutcomeUntrusted
	}
	return OutcomeExact
}

// tokenizeHere queues the request, which takes over the reference to the entry's encoder.
func (p *Pool) tokenizeHere(ctx context.Context, config Config, entry *entry, request Request, result *Result, done *progress) Outcome {
	if len(request.Body) > min(maxBodyBytes, config.QueueBytes) {
		entry.encoder.Close()
		return OutcomeTooLarge
	}
	streak := entry.encoder.pace.of(len(request.Body))
	outcome := OutcomePending
	if !request.NoWait && streak.slow(request.UsesPrefix) {
		outcome = OutcomeSlow
	}
	if request.NoWait || outcome == OutcomeSlow {
		result.Late = newLate(outcome)
	}
	if request.NoWait && !streak.slow(false) {
		result.Late.awaitUntil, result.Late.queue = time.Now().Add(min(config.Budget, maxAwait)), p.queue
	}
	job := p.jobs.Get().(*job)
	job.start(entry, request, result.Late, config.Budget)
	if !p.queue.add(job, config.QueueBytes) {
		job.finish(OutcomeQueueFull)
	}
	if result.Late != nil {
		return outcome
	}
	return job.wait(ctx, result, done)
}
