package resume

import (
	"bytes"
	"slices"
	"strconv"
	"strings"

	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

// Stop strings are compared with the text at each event, so there is a limit to them.
const (
	maxStops     = 32
	maxStopBytes = 256
)

var yes, no, null = []byte("true"), []byte("false"), []byte("null")

// terms are what a request means for continuing its answer. They point into no body.
type terms struct {
	dialect.Continuation
	chat bool
	// limit is the most tokens in the answer, or 0.
	limit int
	stops []string
	// constrained is set if a grammar shapes the content. It would start again from its root.
	constrained bool
	// wantsCounts is set if the client itself asked for a count in each event.
	wantsCounts bool
}

// readTerms reports false for a request whose answer no other engine could be trusted to continue.
func readTerms(route *openai.Route, body []byte, how dialect.Continuation) (t *terms, ok bool) {
	t = &terms{Continuation: how, chat: route.Is(openai.Chat)}
	ok = how.By != dialect.NotContinued && route.Is(openai.Chat|openai.Completion)
	var streamed, seeded, greedy bool
	valid := ok && openai.Members(bytes.TrimPrefix(body, []byte("\ufeff")), func(key string, value []byte) {
		switch key {
		case "stream":
			streamed = bytes.Equal(value, yes)
		case "seed":
			seeded = !bytes.Equal(value, null) && string(value) != "-1"
		case "temperature":
			greedy = isZero(value)
		default:
			ok = ok && (bytes.Equal(value, null) || t.read(key, value))
		}
	})
	if !t.chat && t.limit == 0 {
		t.limit = how.CompletionTokens
	}
	// A seed promises one answer, and its sequence of draws would start again.
	return t, valid && ok && streamed && (!seeded || greedy)
}

// read takes one member of the request, and reports whether it allows continuing.
func (t *terms) read(key string, value []byte) bool {
	switch key {
	case "max_tokens", "max_completion_tokens", "n_predict":
		n, err := strconv.Atoi(string(value))
		if n > 0 && (t.limit == 0 || n < t.limit) {
			t.limit = n
		}
		return err == nil && n != 0
	case "stop":
		return t.readStops(value)
	case "prompt":
		return value[0] == '"' || t.By == dialect.ByIDs && isOnePrompt(value)
	case "messages":
		return t.By == dialect.ByIDs || !endsWithAssistant(value)
	case "response_format":
		kind, _ := openai.Text(openai.Member(value, "type"))
		t.constrained = t.constrained || kind != "text"
	case "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag",
		"json_schema", "grammar", "regex", "ebnf":
		t.constrained = true
	case "tool_choice":
		t.constrained = t.constrained || string(value) != `"auto"` && string(value) != `"none"`
	case "stream_options":
		t.wantsCounts = t.wantsCounts || t.By == dialect.ByTextWithUsage && bytes.Equal(openai.Member(value, "continuous_usage_stats"), yes)
	case "timings_per_token":
		t.wantsCounts = t.wantsCounts || t.By == dialect.ByTextWithTimings && bytes.Equal(value, yes)
	case "n", "n_cmpl", "best_of":
		return string(value) == "1"
	case "include_reasoning", "stream_reasoning", "separate_reasoning":
		return bytes.Equal(value, yes)
	// These count what has been generated, or report on each token or on the prompt.
	case "presence_penalty", "frequency_penalty", "mirostat", "n_probs", "n_indent":
		return isZero(value)
	case "echo", "logprobs", "use_beam_search", "return_token_ids", "return_prompt_text", "return_tokens", "return_hidden_states",
		"return_routed_experts", "return_progress", "return_weight_versions":
		return bytes.Equal(value, no)
	case "bad_words", "suffix":
		return string(value) == "[]" || string(value) == `""`
	case "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens", "thinking_token_budget", "thinking_budget_tokens",
		"repetition_detection", "stop_regex", "custom_logit_processor", "logits_processors", "input_ids", "session_params":
		return false
	}
	return true
}

func isZero(value []byte) bool {
	f, err := strconv.ParseFloat(string(value), 64)
	return err == nil && f == 0
}

// isOnePrompt reports whether a list is one prompt's ids, or a batch of one.
func isOnePrompt(list []byte) bool {
	prompts := 0
	return openai.Items(list, func(item []byte) {
		if item[0] == '"' || item[0] == '[' {
			prompts++
		}
	}) && prompts <= 1
}

func endsWithAssistant(messages []byte) bool {
	var last []byte
	openai.Items(messages, func(message []byte) { last = message })
	role, _ := openai.Text(openai.Member(last, "role"))
	return role == "assistant"
}

func (t *terms) readStops(value []byte) bool {
	ok := true
	add := func(item []byte) {
		stop, isText := openai.Text(item)
		if ok = ok && isText && len(stop) <= maxStopBytes && len(t.stops) < maxStops; ok && stop != "" {
			t.stops = append(t.stops, strings.Clone(stop))
		}
	}
	if !openai.Items(value, add) {
		add(value)
	}
	return ok
}

// endsInsideStop reports whether text ends with the start of a stop string. An engine looks for those
// only in its own output, and would miss one that began in its prompt.
func (t *terms) endsInsideStop(text []byte) bool {
	for _, stop := range t.stops {
		for n := min(len(stop)-1, len(text)); n > 0; n-- {
			if text[len(text)-n] == stop[0] && string(text[len(text)-n:]) == stop[:n] {
				return true
			}
		}
	}
	return false
}

// ask returns the edit that makes an engine report what a transcript needs. SGLang counts only beside text,
// so it needs closingUsage to count an answer that has none.
func (t *terms) ask(body []byte, closingUsage bool) openai.Edit {
	switch t.By {
	case dialect.ByIDs:
		return openai.Edit{Key: "return_token_ids", Value: yes}
	case dialect.ByTextWithTimings:
		return openai.Edit{Key: "timings_per_token", Value: yes}
	}
	options := openai.Member(body, "stream_options")
	if !bytes.HasPrefix(options, []byte("{")) {
		options = []byte("{}")
	}
	edits := []openai.Edit{{Key: "continuous_usage_stats", Value: yes}}
	if closingUsage {
		edits = append(edits, openai.Edit{Key: "include_usage", Value: yes})
	}
	return openai.Edit{Key: "stream_options", Value: openai.Rewrite(options, edits...)}
}

// lessTokens returns the edits that take the tokens generated so far out of a request's limits.
func (t *terms) lessTokens(body []byte, generated int) (edits []openai.Edit) {
	limited := false
	for _, key := range [...]string{"max_tokens", "max_completion_tokens", "n_predict", "min_tokens"} {
		if n, _ := openai.Count(openai.Member(body, key)); n > 0 {
			edits = append(edits, openai.Edit{Key: key, Value: number(max(n-generated, 0))})
			limited = limited || key != "min_tokens"
		}
	}
	if !limited && t.limit > 0 {
		edits = append(edits, openai.Edit{Key: "max_tokens", Value: number(t.limit - generated)})
	}
	return edits
}

// promptOfIDs returns the edit that makes a JSON list of ids the prompt.
func (t *terms) promptOfIDs(ids []byte) openai.Edit {
	if !t.chat {
		return openai.Edit{Key: "prompt", Value: ids}
	}
	return openai.Edit{Key: "kv_transfer_params", Value: slices.Concat([]byte(`{"prompt_token_ids":`), ids, []byte("}"))}
}

// promptWithText returns the edits that put an answer's start at the end of the prompt.
func (t *terms) promptWithText(body []byte, said [fields]string) []openai.Edit {
	if !t.chat {
		prompt, _ := openai.Text(openai.Member(body, "prompt"))
		return []openai.Edit{{Key: "prompt", Value: openai.Quote(prompt + said[content])}}
	}
	message := append([]byte(`{"role":"assistant","content":`), openai.Quote(said[content])...)
	if said[reasoning] != "" {
		message = append(append(message, `,"reasoning_content":`...), openai.Quote(said[reasoning])...)
	}
	earlier := bytes.TrimSuffix(openai.Member(body, "messages"), []byte("]"))
	return []openai.Edit{
		{Key: "messages", Value: slices.Concat(earlier, []byte(","), message, []byte("}]"))},
		{Key: "continue_final_message", Value: yes}, {Key: "add_generation_prompt", Value: no},
	}
}

func number(n int) []byte { return strconv.AppendInt(nil, int64(n), 10) }
