package resume

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

// A model is an engine with a script, which spells its events as the real ones do. Token 0 is the whole
// prompt, and the script's tokens follow from 1. The last is the end of the turn.
type model struct {
	make   dialect.Make
	script []string
	// These are faults. With forgetful the parser takes all for content, and with deaf it drops all until a tag.
	ignoresStart, forgetful, deaf, echoes bool
	requests                              int
}

const (
	endOfTurn = "<|end|>"
	prompt    = "Say it:"
)

func newModel(engine dialect.Make, script string) *model {
	return &model{make: engine, script: slices.Concat([]string{prompt}, strings.Split(script, "¦"), []string{endOfTurn})}
}

func (m *model) decode(ids []uint32) (string, error) {
	var text string
	for _, id := range ids {
		text += m.script[id]
	}
	return strings.ToValidUTF8(text, replacement), nil
}

type request struct {
	Prompt    any
	MaxTokens int `json:"max_tokens"`
	Stop      []string
	Messages  []struct {
		Content   string
		Reasoning string `json:"reasoning_content"`
	}
	Options struct {
		Usage      bool `json:"include_usage"`
		Continuous bool `json:"continuous_usage_stats"`
	} `json:"stream_options"`
	Transfer struct {
		IDs []int `json:"prompt_token_ids"`
	} `json:"kv_transfer_params"`
	IDs     bool `json:"return_token_ids"`
	Timings bool `json:"timings_per_token"`
}

// start is how many of the script's tokens a request's prompt has.
func (m *model) start(r *request) int {
	var said string
	switch given := r.Prompt.(type) {
	case []any:
		return len(given)
	case string:
		said = strings.TrimPrefix(given, prompt)
	}
	if last := len(r.Messages) - 1; last > 0 {
		// Templates trim.
		if said = strings.TrimSpace(r.Messages[last].Content); r.Messages[last].Reasoning != "" {
			if said != "" {
				said = "</think>" + said
			}
			said = "<think>" + r.Messages[last].Reasoning + said
		}
	}
	for n := 1; said != ""; n++ {
		if strings.Join(m.script[1:n], "") == said {
			return n
		}
	}
	return max(len(r.Transfer.IDs), 1)
}

// parse splits the output so far as the engines' parsers do. They hold back what may become a tag, and
// white space at the end of the reasoning.
func (m *model) parse(before, output string, final bool) (parts [3]string) {
	thinking := strings.Contains(before, "<think>") && !strings.Contains(before, "</think>") && !m.forgetful
	if rest, ok := strings.CutPrefix(output, "<think>"); ok {
		thinking, output = true, rest
	}
	if at := strings.LastIndexByte(output, '<'); at >= 0 && !final && !strings.ContainsAny(output[at:], "> ") {
		output = output[:at]
	}
	if thinking {
		parts[0], output, _ = strings.Cut(output, "</think>")
		if parts[0] = strings.TrimRight(parts[0], " \n"); m.deaf && before != "" {
			parts[0] = ""
		}
	} else if m.deaf && before != "" {
		return parts
	}
	parts[1], parts[2], _ = strings.Cut(output, "<call>")
	return parts
}

// generate returns the events of the answer to a body.
func (m *model) generate(body []byte) (events []string) {
	var r request
	if err := json.Unmarshal(body, &r); err != nil {
		panic(fmt.Sprintf("%v: %s", err, body))
	}
	m.requests++
	start := m.start(&r)
	w := writer{model: m, request: &r, prompt: start}
	if m.ignoresStart {
		start, w.prompt = 1, w.prompt+5
	}
	if r.Prompt == nil {
		w.add(map[string]any{"role": "assistant", "content": ""}, nil, nil)
	}
	before := strings.Join(m.script[1:start], "")
	var sent [3]string
	for id, finish := start, any(nil); finish == nil; id++ {
		w.output++
		var output string
		output, finish = m.detokenize(&r, start, id)
		parts, delta := m.parse(before, output, finish != nil), map[string]any{}
		for i, key := range []string{"reasoning_content", "content", "tool_calls"} {
			if len(parts[i]) > len(sent[i]) {
				delta[key], sent[i] = parts[i][len(sent[i]):], parts[i]
			}
		}
		if text, _ := delta["content"].(string); m.echoes && id == start {
			delta["content"] = before + text
		}
		if arguments, ok := delta["tool_calls"]; ok {
			delta["tool_calls"] = []any{map[string]any{"index": 0, "function": map[string]any{"arguments": arguments}}}
		}
		if m.make != dialect.VLLM && finish != nil && len(delta) > 0 {
			w.add(delta, nil, nil)
			delta = map[string]any{}
		}
		if len(delta) > 0 || finish != nil || r.IDs {
			w.add(delta, finish, []int{id})
		}
	}
	if r.Options.Usage {
		w.events = append(w.events, w.event(`[]`, `,"usage":`+w.usage()))
	}
	return append(w.events, "data: [DONE]\n\n")
}

// detokenize returns the text that an engine lets out once it has the script's tokens from start to last.
func (m *model) detokenize(r *request, start, last int) (text string, finish any) {
	if !utf8.ValidString(strings.Join(m.script[:start], "")) {
		text = prompt
	}
	text += strings.Join(m.script[start:last+1], "")
	for _, stop := range r.Stop {
		if before, _, found := strings.Cut(text, stop); found {
			return before, "stop"
		}
	}
	for n := last; !utf8.ValidString(text) && n >= start; n-- {
		text = strings.TrimSuffix(text, m.script[n])
	}
	switch {
	case last == len(m.script)-1:
		return strings.TrimSuffix(text, endOfTurn), "stop"
	case last+1-start == r.MaxTokens:
		return text, "length"
	}
	for _, stop := range r.Stop {
		// vLLM always holds back a stop string's length, and the others only while one may have begun.
		if runes := []rune(text); m.make == dialect.VLLM {
			text = string(runes[:max(0, len(runes)-len(stop)+1)])
		} else if (&terms{stops: r.Stop}).endsInsideStop([]byte(text)) {
			return "", nil
		}
	}
	return text, nil
}

type writer struct {
	*model
	*request
	prompt, output int
	events         []string
}

func (w *writer) event(choices, more string) string {
	return fmt.Sprintf(`data: {"id":"answer-%d","object":"chunk","created":%[1]d,"model":"m","choices":%s%s}`+"\n\n", w.requests, choices, more)
}

func (w *writer) usage() string {
	return fmt.Sprintf(`{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,"prompt_tokens_details":{"cached_tokens":%[1]d}}`,
		w.prompt, w.prompt+w.output, w.output)
}

func (w *writer) add(delta map[string]any, finish any, ids []int) {
	choice, more := map[string]any{"index": 0, "delta": delta, "finish_reason": finish}, ""
	if w.Prompt != nil {
		text, _ := delta["content"].(string)
		choice = map[string]any{"index": 0, "text": text, "finish_reason": finish}
	}
	var promptIDs []int
	for id := 0; id < w.prompt && w.IDs; id++ {
		promptIDs = append(promptIDs, id)
	}
	switch {
	case w.make == dialect.VLLM:
		if choice["token_ids"] = nil; w.IDs && ids != nil {
			choice["token_ids"] = ids
		}
		if len(w.events) == 0 {
			more = `,"prompt_token_ids":` + encode(promptIDs)
		}
	case w.output == 0:
	case w.make == dialect.SGLang && w.Options.Continuous && finish == nil:
		more = `,"usage":` + w.usage()
	case w.make == dialect.LlamaCpp && (w.Timings || finish != nil):
		more = fmt.Sprintf(`,"timings":{"cache_n":0,"prompt_n":%d,"predicted_n":%d}`, w.prompt, w.output)
	}
	w.events = append(w.events, w.event(encode([]any{choice}), more))
}

func encode(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

var chatRoute, completionRoute = &openai.Route{Traits: openai.Chat}, &openai.Route{Traits: openai.Completion}

func (m *model) begin(body string) ([]byte, *Transcript) {
	route := chatRoute
	if strings.Contains(body, `"prompt"`) {
		route = completionRoute
	}
	return Begin(route, []byte(body), m.make.Dialect().Continuation)
}

// A reading is what a client makes of a stream.
type reading struct {
	Reasoning, Content, Calls, Roles, Finishes, Usage, Extras string
	Names                                                     map[string]bool
	Ends                                                      int
}

func read(stream string) reading {
	r := reading{Names: map[string]bool{}}
	for event := range strings.SplitSeq(strings.TrimSuffix(stream, "\n\n"), "\n\n") {
		var c struct {
			ID      string
			Created int
			Usage   json.RawMessage
			Timings any
			Prompt  []int `json:"prompt_token_ids"`
			Choices []struct {
				Text   string
				Finish string `json:"finish_reason"`
				IDs    []int  `json:"token_ids"`
				Delta  struct {
					Role, Content string
					Reasoning     string                                          `json:"reasoning_content"`
					Calls         []struct{ Function struct{ Arguments string } } `json:"tool_calls"`
				}
			}
		}
		if event == "data: [DONE]" {
			r.Ends++
			continue
		}
		if json.Unmarshal([]byte(strings.TrimPrefix(event, "data: ")), &c) != nil || r.Ends > 0 {
			r.Extras += event
		}
		r.Names[fmt.Sprint(c.ID == fmt.Sprint("answer-", c.Created), c.ID)], r.Usage = true, r.Usage+string(c.Usage)
		for _, choice := range c.Choices {
			r.Reasoning, r.Content = r.Reasoning+choice.Delta.Reasoning, r.Content+choice.Delta.Content+choice.Text
			r.Roles, r.Finishes = r.Roles+choice.Delta.Role, r.Finishes+choice.Finish
			for _, call := range choice.Delta.Calls {
				r.Calls += call.Function.Arguments
			}
			if choice.IDs != nil || c.Prompt != nil || c.Timings != nil && choice.Finish == "" {
				r.Extras += event
			}
		}
	}
	return r
}
