package engine

import (
	"cmp"
	"crypto/rand"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
)

const maxStoredResponses = 4096

// responseStore is the Responses API's state, which only the engine that made a response has.
type responseStore struct {
	mu    sync.Mutex
	byID  map[string]storedResponse
	order []string
}

type storedResponse struct {
	answer  object
	history string
}

func (s *responseStore) put(id string, response storedResponse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID == nil {
		s.byID = map[string]storedResponse{}
	}
	if _, known := s.byID[id]; !known {
		s.order = append(s.order, id)
	}
	s.byID[id] = response
	if len(s.order) > maxStoredResponses {
		delete(s.byID, s.order[0])
		s.order = s.order[1:]
	}
}

func (s *responseStore) get(id string) (storedResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	response, ok := s.byID[id]
	if !ok {
		return response, refuse(http.StatusNotFound, "Response with id '%s' not found.", id)
	}
	return response, nil
}

func (c *call) createResponse() error {
	var t transcript
	if id := c.text("previous_response_id"); id != "" {
		previous, err := c.process.responses.get(id)
		if err != nil {
			return err
		}
		t.WriteString(previous.history)
	}
	input := c.fields["input"]
	if text, ok := input.(string); ok {
		input = []any{object{"role": "user", "content": text}}
	}
	if err := t.addRequest(c.fields["tools"], c.fields["instructions"], input); err != nil {
		return err
	}
	p, err := c.convertedPrompt(&t, false)
	if err != nil {
		return err
	}
	id := cmp.Or(c.text("request_id"), "resp_"+strings.ToLower(rand.Text()))
	g, err := c.newGeneration(id, p, c.fields, "max_output_tokens")
	if err != nil {
		return err
	}
	t.add("assistant", g.text())
	return c.generate(g, &responsesFormat{call: c, history: t.String()})
}

func (c *call) getResponse() error {
	response, err := c.process.responses.get(c.r.PathValue("response_id"))
	if err == nil {
		c.json(http.StatusOK, response.answer)
	}
	return err
}

func (c *call) cancelResponse() error {
	id := c.r.PathValue("response_id")
	response, err := c.process.responses.get(id)
	if err != nil {
		return err
	}
	response.answer = maps.Clone(response.answer)
	response.answer["status"] = "cancelled"
	c.process.responses.put(id, response)
	c.json(http.StatusOK, response.answer)
	return nil
}

type responsesFormat struct {
	call     *call
	history  string
	sequence int
}

// publish stores the response in the given state, and returns it.
func (f *responsesFormat) publish(g *generation, status string, output []any, usage any) object {
	answer := object{"id": g.id, "object": "response", "created_at": g.created, "model": g.model, "status": status,
		"previous_response_id": f.call.fields["previous_response_id"], "output": output, "usage": usage}
	if !f.call.isLlama() {
		answer["parallel_tool_calls"], answer["tool_choice"], answer["tools"] = true, "auto", []any{}
	}
	if f.call.fields["store"] != false {
		f.call.process.responses.put(g.id, storedResponse{maps.Clone(answer), f.history})
	}
	return answer
}

func outputText(text string) object {
	return object{"type": "output_text", "text": text, "annotations": []any{}}
}

func outputMessage(status string, content ...any) object {
	return object{"id": "msg_0", "type": "message", "role": "assistant", "status": status, "content": append([]any{}, content...)}
}

// ending is the status of an answer that reached its limit, as every simulated one does.
func (f *responsesFormat) ending() string {
	if f.call.isLlama() {
		return "completed"
	}
	return "incomplete"
}

func (f *responsesFormat) whole(g *generation) object {
	input := len(g.prompt.tokens)
	usage := object{"input_tokens": input, "output_tokens": g.output, "total_tokens": input + g.output,
		"input_tokens_details": object{"cached_tokens": g.cached}}
	if !f.call.isLlama() {
		usage["output_tokens_details"] = object{"reasoning_tokens": 0}
	}
	return f.publish(g, f.ending(), []any{outputMessage(f.ending(), outputText(g.text()))}, usage)
}

// event numbers an event and says where its content belongs, neither of which llama.cpp does.
func (f *responsesFormat) event(name string, value object) []byte {
	value["sequence_number"] = f.sequence
	f.sequence++
	if f.call.isLlama() {
		for _, key := range []string{"sequence_number", "output_index", "content_index"} {
			delete(value, key)
		}
	}
	return namedEvent(name, value)
}

func (f *responsesFormat) partEvent(name, key string, value any) []byte {
	return f.event(name, object{"item_id": "msg_0", "output_index": 0, "content_index": 0, key: value})
}

// preamble comes before the prefill.
func (f *responsesFormat) preamble(g *generation) []byte {
	response := f.publish(g, "in_progress", []any{}, nil)
	if f.call.isLlama() {
		response = object{"id": g.id, "object": "response", "status": "in_progress"}
	}
	return slices.Concat(
		f.event("response.created", object{"response": response}),
		f.event("response.in_progress", object{"response": response}))
}

func (f *responsesFormat) opening(*generation) []byte {
	return slices.Concat(
		f.event("response.output_item.added", object{"output_index": 0, "item": outputMessage("in_progress")}),
		f.partEvent("response.content_part.added", "part", outputText("")))
}

func (f *responsesFormat) appendToken(events []byte, _ int, word string) []byte {
	return append(events, f.partEvent("response.output_text.delta", "delta", word)...)
}

func (f *responsesFormat) closing(g *generation) []byte {
	return slices.Concat(
		f.partEvent("response.output_text.done", "text", g.text()),
		f.partEvent("response.content_part.done", "part", outputText(g.text())),
		f.event("response.output_item.done", object{"output_index": 0, "item": outputMessage("completed", outputText(g.text()))}),
		f.event("response."+f.ending(), object{"response": f.whole(g)}))
}
