package tokenpool

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/bytedance/sonic"
	"github.com/zeebo/xxh3"
)

// Remote is an engine's tokenizer.
type Remote interface {
	// Tokenize posts body to /tokenize and returns the answer, or an error unless the status is
	// 200. It returns soon after ctx ends.
	Tokenize(ctx context.Context, body []byte) ([]byte, error)
}

// maxRemoteBytes bounds a body that is sent to be tokenized: a larger one can't meet a budget.
const maxRemoteBytes = 2 << 20

var (
	errNoTokens     = errors.New("the engine's answer has no tokens")
	errNotForRemote = errors.New("/tokenize can't answer for this request")
)

// tokenizeRemotely asks the engine on a goroutine of its own, so that a Remote that is slow to
// notice the deadline can't hold the request.
func (p *Pool) tokenizeRemotely(ctx context.Context, config Config, request Request, result *Result, done *progress) Outcome {
	if len(request.Body) > maxRemoteBytes {
		return OutcomeTooLarge
	}
	select {
	case p.remoteSlots <- struct{}{}:
	default:
		return OutcomeRemoteBusy
	}
	request.Body = bytes.Clone(request.Body)
	streak := p.remotePaces[xxh3.HashString(request.Model)%remotePaces].of(len(request.Body))
	if streak.slow(false) {
		result.Late = newLate(OutcomeSlow)
		go p.askLate(context.WithoutCancel(ctx), config.Budget, request, streak, result.Late)
		return OutcomeSlow
	}
	call, cancel := context.WithTimeout(ctx, config.Budget)
	defer cancel()

	type answer struct {
		ids []uint32
		err error
	}
	answered := make(chan answer, 1)
	go func() {
		ids, err := askEngine(call, request)
		<-p.remoteSlots
		answered <- answer{ids, err}
	}()
	select {
	case a := <-answered:
		if a.err == nil {
			streak.met()
			*done = progress{tokens: len(a.ids), doneBytes: done.restBytes}
			result.IDs = a.ids
			return OutcomeRemote
		}
		if errors.Is(a.err, errNotForRemote) {
			return OutcomeUnsupported
		}
	case <-call.Done():
	}
	switch {
	case ctx.Err() != nil:
		return OutcomeCancelled
	case overdue(call):
		streak.missed(0)
		return OutcomeRemoteDeadline
	}
	return OutcomeRemoteError
}

// askLate asks an engine that has been too slow, for a request that has gone on without it.
func (p *Pool) askLate(ctx context.Context, budget time.Duration, request Request, streak *streak, late *Late) {
	defer func() { <-p.remoteSlots }()
	call, cancel := context.WithTimeout(ctx, budget)
	defer cancel()
	ids, err := askEngine(call, request)
	if err == nil && !overdue(call) {
		streak.met()
	}
	late.tokens.Store(int64(len(ids)))
}

// overdue reads the clock, as a socket can meet the deadline a moment before the context's own timer does.
func overdue(call context.Context) bool {
	deadline, _ := call.Deadline()
	return !time.Now().Before(deadline)
}

// promptKeys are the fields of a chat request that can change its prompt. Each engine's /tokenize
// ignores those that it doesn't know.
var promptKeys = []string{
	"messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "continue_final_message",
	"chat_template_kwargs", "mm_processor_kwargs",
	// vLLM's.
	"documents", "add_generation_prompt", "add_special_tokens", "chat_template", "media_io_kwargs",
	// SGLang's.
	"reasoning", "thinking", "task", "input_ids",
}

// askEngine sends the fields of the request that bear on its prompt, and no others.
func askEngine(ctx context.Context, request Request) ([]uint32, error) {
	var given map[string]sonic.NoCopyRawMessage
	if sonic.Unmarshal(request.Body, &given) != nil || request.Kind != Chat && request.Kind != Completion {
		return nil, errNotForRemote
	}
	// These change a prompt in ways that /tokenize doesn't follow.
	if isSet(given["truncate_prompt_tokens"]) || request.Kind == Completion && (isSet(given["suffix"]) || isSet(given["prompt_embeds"])) {
		return nil, errNotForRemote
	}
	ask := map[string]any{"model": request.Model}
	for _, key := range promptKeys {
		if isSet(given[key]) && (request.Kind == Chat || key == "add_special_tokens") {
			ask[key] = given[key]
		}
	}
	if request.Kind == Completion {
		prompt := given["prompt"]
		if !bytes.HasPrefix(prompt, []byte(`"`)) {
			var ids []uint32
			if sonic.Unmarshal(prompt, &ids) != nil || len(ids) == 0 {
				return nil, errNotForRemote
			}
			return ids, nil
		}
		// llama.cpp has other names for the same two fields.
		ask["prompt"], ask["content"] = prompt, prompt
		ask["add_special"] = string(given["add_special_tokens"]) != "false"
	}
	body, err := sonic.Marshal(ask)
	if err != nil {
		return nil, errNotForRemote
	}
	reply, err := request.Remote.Tokenize(ctx, body)
	if err != nil {
		return nil, err
	}
	var answer struct {
		Tokens []uint32 `json:"tokens"`
	}
	if sonic.Unmarshal(reply, &answer) != nil || len(answer.Tokens) == 0 {
		return nil, errNoTokens
	}
	return answer.Tokens, nil
}

func isSet(value []byte) bool { return len(value) > 0 && string(value) != "null" }
