package router

import (
	"cmp"
	"math"
	"net/http"
	"slices"

	"warmpath/l7/openai"
)

// templateTokens is room for what a template adds to a prompt's text.
const templateTokens = 512

// mostTokens is more than the prompt can take: a token for every byte, and room for large images.
func (p *prompt) mostTokens() int {
	return p.size.TextBytes + p.size.IDs + 8192*p.size.Media + templateTokens
}

// plausibleTokens is more than most prompts of this size take. Prose and code have 3 to 5 bytes to a
// token, and this allows for 2.5, or for a quarter more than a tokenizer's own estimate.
func (p *prompt) plausibleTokens() int {
	text := p.size.TextBytes*2/5 + p.size.IDs
	if p.counted > 0 {
		text = p.counted + p.counted/4
	}
	return min(text+4096*p.size.Media+templateTokens, p.mostTokens())
}

// fitContext keeps the endpoints whose context holds the request. Only a count that is certain
// can refuse it. An estimate goes where it plausibly fits, or else to the longest context, and the
// engine decides.
func (p *Plan) fitContext(c *choice, prompt *prompt) *openai.Error {
	if !p.Route.Is(openai.JSON) || p.Route.Is(openai.Cheap|openai.Media) {
		return nil
	}
	// A pooling model may fill its context, or take a longer input in pieces.
	certain := prompt.exact && p.decoded.Batch <= 1 && !p.decoded.Truncates && p.Route.Is(openai.Generates)
	needed := prompt.mostTokens() + p.decoded.MaxOutputTokens
	if certain {
		needed = prompt.tokens + max(p.decoded.MaxOutputTokens, 1)
	}
	if needed <= c.model.shortestContext {
		return nil
	}
	tokenizer := c.tokenizerName(p.router.opts.Tokenizer)
	// Each half of a split needs an endpoint, so the prefill role is compared apart.
	var longest, longestUsable, longestPrefill int
	for _, o := range p.eligible.offers {
		longest = max(longest, o.room())
		if o.status().Usable() {
			longestUsable = max(longestUsable, o.room())
		}
		if o.Role == RolePrefill {
			longestPrefill = max(longestPrefill, o.room())
		}
		certain = certain && (!prompt.local || !o.Distrusted[tokenizer])
	}
	if certain && needed > longest {
		if p.eligible.prefer(func(o offer) bool {
			return o.room() == longest && (p.view.AllowLongOutput && prompt.tokens < longest ||
				o.dialect.ServesOverlong(&o.Flags, prompt.tokens, p.decoded.MaxOutputTokens, longest))
		}, shortContext) {
			return nil
		}
		return openai.Errorf(http.StatusBadRequest, "context_length_exceeded",
			"this model's maximum context length is %d tokens, but the request needs %d: %d in the prompt and %d for the output",
			longest, needed, prompt.tokens, needed-prompt.tokens)
	}
	plausible := prompt.plausibleTokens() + p.decoded.MaxOutputTokens
	p.eligible.prefer(func(o offer) bool {
		switch {
		case certain:
			return o.room() >= needed
		case o.room() >= min(needed, longestUsable), o.Role == RolePrefill && o.room() == longestPrefill:
			return true
		}
		// A wrong guess is made good only if the engine refuses the request.
		return o.room() >= plausible && !p.decoded.Truncates && !o.cutsPrompt()
	}, shortContext)
	return nil
}

// room is the context length, taking an unknown one as enough.
func (o offer) room() int { return cmp.Or(o.contextTokens, math.MaxInt) }

// cutsPrompt reports whether the engine would cut a prompt that is too long, and not refuse it.
func (o offer) cutsPrompt() bool { return o.dialect.TruncatesPrompt || o.Flags.TruncatesPrompt }

// outgrown holds the longest contexts that have refused a request for its length.
type outgrown struct{ prefill, other int }

// rulesOut reports whether the endpoint would refuse too. A prefill engine needs no room for the
// output, so only another's refusal of the prompt itself speaks for it.
func (g outgrown) rulesOut(o offer) bool {
	return o.room() <= g.prefill || o.Role != RolePrefill && o.room() <= g.other
}

// Outgrown reports whether the attempt was refused for its length by an endpoint that is shorter than
// some other. Our estimate is then to blame, and not the endpoint.
func (l *Lease) Outgrown() bool {
	return l.outcome.TooLong && slices.ContainsFunc(l.model.offers, func(o offer) bool { return o.room() > l.room })
}

// retryLonger reports whether a longer context can take a request that has outgrown a lease. No limit
// on retries applies: the refusal cost the engine little, and each one rules out a length.
func (p *Plan) retryLonger(l *Lease) bool {
	if l.member.Role == RolePrefill {
		p.history.outgrown.prefill = l.room
	} else {
		p.history.outgrown.other = l.room
	}
	if !p.gather(RoleBoth) {
		return false
	}
	p.router.counters.retries(contextRetry).Inc()
	return true
}

// contextRetry labels those retries in the metrics.
const contextRetry = "context"
