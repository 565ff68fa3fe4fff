package router

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

// detokenizeTimeout bounds a call that a client in mid-answer waits for.
const detokenizeTimeout = 5 * time.Second

// continuation ties a plan to the model and the make that began its answer. The zero value ties it to nothing.
type continuation struct {
	make  dialect.Make
	model string
	// tokens is the length of the answer so far.
	tokens int
	// unprepared is set if the plan could not be prepared under its view.
	unprepared bool
}

func (c *continuation) begun() bool { return c.make != "" }

// Continue is Retry for an answer that has begun: it reports whether to reserve an endpoint that could go on
// from so many tokens. l has finished, or else its stream is sound and is to move, which counts as no retry.
func (p *Plan) Continue(ctx context.Context, l *Lease, tokens int) bool {
	h := &p.history
	if !h.continues.begun() {
		h.continues = continuation{make: l.member.Make, model: p.choice.name}
		p.choice.sides, h.noTrial = nil, true
	}
	if l.finished && !h.failedAt(l.member.Target) {
		h.failed = append(h.failed, l.member.Target)
	}
	h.continues.tokens = tokens
	if p.stale() || h.continues.unprepared {
		h.continues.unprepared = p.prepare(ctx, p.router.view.Load()) != nil
	}
	if h.continues.unprepared || !p.gather(RoleBoth) {
		return false
	}
	return !l.finished || p.withinLimits(l.outcome.End)
}

// ReserveToContinue is the Reserve that follows Continue, and reports whether l holds a lease. A stream that
// moves never waits for one, since its client would get nothing meanwhile.
func (p *Plan) ReserveToContinue(ctx context.Context, l *Lease, moves bool) bool {
	err := p.reserve(ctx, turn{role: RoleBoth, noWait: moves}, l)
	// It may have failed halfway through planning again.
	p.history.continues.unprepared = err != nil && err != errNoRoom
	return err == nil
}

// keepContinuers leaves the candidates that can go on with the answer, and has the scheduler price its longer prompt.
func (p *Plan) keepContinuers() {
	c := &p.history.continues
	p.candidates.require(func(o offer) bool { return o.Make == c.make && o.servesWhole() }, cannotContinue)
	p.ask.PromptTokens = p.prompt.tokens + c.tokens
	// It is new to every other engine, but its client is in mid-answer.
	p.ask.NoCacheWait = true
	if limit := p.decoded.MaxOutputTokens; limit > 0 {
		p.ask.MaxOutputTokens = max(limit-c.tokens, 1)
	}
}

// Detokenize asks an endpoint for the text of some ids of the request's model.
func (p *Plan) Detokenize(ctx context.Context, m *Member, ids []uint32) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, detokenizeTimeout)
	defer cancel()
	call := p.call(http.MethodPost, "/detokenize")
	call.Body, _ = json.Marshal(struct { // Numbers and a string always encode.
		Model  string   `json:"model,omitempty"`
		Tokens []uint32 `json:"tokens"`
	}{p.choice.name, ids})
	status, answer, err := p.router.opts.Caller.Call(ctx, m, call)
	if err != nil {
		return "", fmt.Errorf("ask for /detokenize: %w", err)
	}
	text, ok := openai.Text(openai.Member(answer, "prompt"))
	if status != http.StatusOK || !ok {
		return "", fmt.Errorf("/detokenize answered %d, with no text", status)
	}
	return text, nil
}

// Continuable says how the plan's answer could be continued, if that endpoint began it.
func (p *Plan) Continuable(m *Member) dialect.Continuation {
	how := m.Make.Dialect().Continuation
	switch {
	case !p.view.Resume || !p.Streamed:
	case m.Role == RoleDecode && m.Protocol == ProtocolSGLang:
		// Neither half of SGLang's split can serve a request alone.
	case how.By == dialect.ByIDs && p.prompt.size.Media > 0:
		// vLLM ignores a prompt's ids beside media.
	default:
		return how
	}
	return dialect.Continuation{}
}

// SetEvacuating says whether the target's streams should go on elsewhere.
func (t *Target) SetEvacuating(evacuating bool) { t.evacuating.Store(evacuating) }

// Evacuating is what SetEvacuating was last told.
func (t *Target) Evacuating() bool { return t.evacuating.Load() }
