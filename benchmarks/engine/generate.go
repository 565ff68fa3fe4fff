package engine

import (
	"cmp"
	"net/http"
	"strconv"
	"time"

	"github.com/zeebo/xxh3"
)

// generation is what the answer formats know of a request.
type generation struct {
	id, model string
	created   int64
	prompt    prompt
	output    int    // tokens
	cached    int    // set with the first token
	transfer  object // kv_transfer_params of a prefill leg's answer
}

func (g *generation) text() string {
	return Reply(g.prompt.last, g.prompt.carried+g.output)[g.prompt.carried*BytesPerToken:]
}

// format is one API's way to spell an answer.
type format interface {
	whole(g *generation) object
	// opening comes with the first token, and closing after the last.
	opening(g *generation) []byte
	appendToken(events []byte, position int, word string) []byte
	closing(g *generation) []byte
}

func dataEvent(value any) []byte {
	return append(append([]byte("data: "), marshal(value)...), "\n\n"...)
}

// namedEvent is an event of the APIs that repeat the type in an event field.
func namedEvent(name string, value object) []byte {
	value["type"] = name
	return append([]byte("event: "+name+"\n"), dataEvent(value)...)
}

func (c *call) done() string {
	if c.fault.OmitDone {
		return ""
	}
	return "data: [DONE]\n\n"
}

// newGeneration checks the lengths. The output limit is the first of the keys that limits holds.
func (c *call) newGeneration(id string, p prompt, limits object, keys ...string) (*generation, error) {
	output, limited := integer(limits, keys...)
	maxLen := c.engine.opts.MaxModelLen
	if !limited {
		output = c.engine.opts.OutputTokens - p.carried
	}
	if c.engine.opts.AutoTruncate {
		p.tokens = p.tokens[:min(len(p.tokens), maxLen-1)]
		output = min(output, maxLen-len(p.tokens))
	}
	// llama.cpp stops at the end of its context. So does vLLM, unless the limit alone is beyond it.
	if !limited || c.isLlama() || c.engine.opts.Flavor == VLLM && output <= maxLen && output > 0 {
		output = max(1, min(output, maxLen-len(p.tokens)))
	}
	switch {
	case len(p.tokens) == 0:
		return nil, refuse(http.StatusBadRequest, "The prompt is empty.")
	case c.engine.opts.Flavor == SGLang && !c.engine.opts.Priorities && c.fields["priority"] != nil:
		return nil, refuse(http.StatusServiceUnavailable, "Priorities are disabled.")
	case output < 1:
		return nil, refuse(http.StatusBadRequest, "%s must be at least 1.", keys[0])
	case output > maxLen-len(p.tokens):
		return nil, refuse(http.StatusBadRequest, "This model's maximum context length is %d tokens. "+
			"The request has %d input tokens and asks for %d more.", maxLen, len(p.tokens), output)
	}
	return &generation{id: id, model: c.model, created: time.Now().Unix(), prompt: p, output: output}, nil
}

// chooseRank obeys the rank header, and otherwise takes the ranks in turn.
func (c *call) chooseRank() (int, error) {
	ranks := len(c.process.ranks)
	index, err := strconv.Atoi(c.r.Header.Get("X-Data-Parallel-Rank"))
	// SGLang's /generate reads only its body.
	pinned := err == nil && c.r.URL.Path != "/generate"
	if !pinned && c.engine.opts.Flavor == SGLang {
		index, pinned = c.number("routed_dp_rank")
	}
	if !pinned {
		return int(c.process.nextRank.Add(1)-1) % ranks, nil
	}
	if index < 0 || index >= ranks {
		return 0, refuse(http.StatusBadRequest, "data_parallel_rank %d is out of range [0, %d).", index, ranks)
	}
	return index, nil
}

// generate runs g on a rank and writes its answer.
func (c *call) generate(g *generation, f format) error {
	index, err := c.chooseRank()
	if err != nil {
		return err
	}
	c.note(func(r *Record) { r.Rank, r.PromptTokens = index, len(g.prompt.tokens) })
	if err := c.awaitWaking(); err != nil {
		return err
	}
	leg, err := c.joinTransfer(g, index)
	if err != nil {
		return err
	}
	defer leg.leave()

	j := &job{tokens: g.prompt.tokens, adapter: c.adapter, salt: c.text("cache_salt")}
	j.request.OutputTokens, j.request.Prefilled = g.output, leg.received
	rank := c.process.ranks[index]
	rank.submit(j)
	defer rank.finish(j)

	streamed := c.fields["stream"] == true
	if streamed {
		// Like the real servers, send the head before the first token.
		c.writeHead(http.StatusOK, "text/event-stream; charset=utf-8")
		if responses, ok := f.(*responsesFormat); ok {
			_, _ = c.w.Write(responses.preamble(g)) // the flush reports a client that has left
		}
		if c.flush() != nil {
			return errGone
		}
	}
	if err := j.await(c.r.Context(), 1); err != nil {
		return err
	}
	g.cached = rank.cachedTokens(j)
	c.note(func(r *Record) { r.CachedTokens, r.Transferred = g.cached, leg.received })
	leg.prefilled()
	if streamed {
		return c.stream(g, j, f)
	}
	if err := j.await(c.r.Context(), g.output); err != nil {
		return err
	}
	answer := f.whole(g)
	if g.transfer != nil {
		answer["kv_transfer_params"] = g.transfer
	}
	c.json(http.StatusOK, answer)
	return nil
}

func (c *call) stream(g *generation, j *job, f format) error {
	seed := xxh3.HashString(g.prompt.last)
	var events []byte
	for sent := 0; ; sent++ {
		if sent == min(c.fault.AfterTokens, g.output) {
			if ended, err := c.faultInStream(g, f); ended {
				return err
			}
		}
		if sent == g.output {
			break
		}
		// Tokens that are ready together share a write.
		if j.produced.Load() <= int64(sent) && (c.flush() != nil || j.await(c.r.Context(), sent+1) != nil) {
			return errGone
		}
		if events = events[:0]; sent == 0 {
			events = f.opening(g)
		}
		events = f.appendToken(events, sent, word(seed, g.prompt.carried+sent))
		if _, err := c.w.Write(events); err != nil {
			return errGone
		}
	}
	return c.endStream(f.closing(g))
}

func (c *call) endStream(events []byte) error {
	if _, err := c.w.Write(events); err != nil {
		return errGone
	}
	c.complete = true
	return nil
}

func (c *call) faultInStream(g *generation, f format) (ended bool, err error) {
	if c.fault.interrupts() && c.interrupt() != nil || c.fault.FloodBytes > 0 && c.flood() != nil {
		return true, errGone
	}
	if c.fault.ErrorEvent {
		return true, c.endStream(c.errorEvents(g, f, cmp.Or(c.fault.ErrorCode, http.StatusInternalServerError)))
	}
	return false, nil
}

// errorEvents end a stream with an error, as the engines spell it in each API.
func (c *call) errorEvents(g *generation, f format, status int) []byte {
	const message = "Injected fault."
	switch f := f.(type) {
	case messagesFormat:
		kind := cmp.Or(map[int]string{400: "invalid_request_error", 429: "rate_limit_error", 503: "overloaded_error"}[status], "api_error")
		return namedEvent("error", object{"error": object{"type": kind, "message": message}})
	case *responsesFormat:
		response := f.whole(g)
		code := cmp.Or(map[int]string{400: "invalid_prompt", 429: "rate_limit_exceeded", 503: "server_is_overloaded"}[status], "server_error")
		if c.engine.opts.Flavor == SGLang {
			// It has one code for every failure, and counts no tokens for a request that it refused.
			code = "server_error"
			if status == http.StatusServiceUnavailable && c.fault.AfterTokens == 0 {
				response["usage"] = object{"input_tokens": 0, "output_tokens": 0}
			}
		}
		response["status"], response["error"] = "failed", object{"code": code, "message": message}
		return namedEvent("response.failed", object{"response": response})
	}
	return append(dataEvent(errorBody(status, message)), c.done()...)
}
