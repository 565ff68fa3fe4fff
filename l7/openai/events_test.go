package openai

import (
	"slices"
	"strings"
	"testing"
)

const (
	token        = `data: {"choices":[{"delta":{"content":"hi"}}]}` + "\n\n"
	messageStart = "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{}}\n\n"
	created      = "event: response.created\ndata: {\"response\":{\"error\":null,\"instructions\":\"delta\"},\"type\":\"response.created\"}\n\n"
	textDelta    = "event: response.output_text.delta\ndata: {\"delta\":\"error\",\"type\":\"response.output_text.delta\"}\n\n"
)

type seen struct {
	answered, token bool
	status          int
}

var eventStreams = []struct {
	path, body string
	want       seen
}{
	{"/v1/chat/completions", token + "data: [DONE]\n\n", seen{true, true, 0}},
	{"/v1/chat/completions", ": ping\r\n\r\nid: 7\nretry: 5\n\ndata: [DONE]\n\n", seen{}},
	{"/v1/chat/completions", `data: {"choices":[{"delta":{"content":"an \"error\": {\"code\":500} error"}}],"error":null}` + "\n\n", seen{true, true, 0}},
	{"/v1/chat/completions", `data: {"choices":[{"logprobs":"` + strings.Repeat("x", 9000) + "\"}]}\n\n", seen{true, true, 0}},
	// vLLM, SGLang, older vLLM, llama.cpp, older llama.cpp, and Ollama.
	{"/v1/chat/completions", `data: {"error": {"message": "full", "type": "ServiceUnavailableError", "param": null, "code": 503}}` + "\n\ndata: [DONE]\n\n", seen{status: 503}},
	{"/v1/chat/completions", `data:{"error":{"object":"error","message":"no","type":"BadRequestError","code":400}}` + "\r\n\r\n", seen{status: 400}},
	{"/v1/completions", `data: {"object":"error","message":"no","code":500}` + "\n\n", seen{status: 500}},
	{"/v1/chat/completions", token + `data: {"error":{"code":500,"message":"no","type":"server_error"}}` + "\n\n" + token, seen{true, true, 500}},
	{"/completion", `error: {"code":503,"message":"no slot","type":"unavailable_error"}` + "\n\n", seen{status: 503}},
	{"/v1/chat/completions", `data: {"error":"no"}`, seen{status: 400}},
	{"/v1/chat/completions", `data: {"id":"1","error":{"code":"429"}}` + "\n\n", seen{status: 429}},
	{"/v1/chat/completions", `data: {"error":{"code":503,"message":"` + strings.Repeat("x", 9000) + "\"}}\n\n", seen{status: 503}},
	{"/generate", `data: {"text":"","meta_info":{"finish_reason":{"type":"abort","status_code":503}}}` + "\n\n", seen{status: 503}},
	{"/generate", `data: {"text":"hi","meta_info":{"finish_reason":{"type":"abort","status_code":null}}}` + "\n\n", seen{true, true, 0}},

	{"/v1/messages", "event: ping\ndata: {\"type\":\"ping\"}\n\n", seen{}},
	{"/v1/messages", messageStart, seen{token: true}},
	{"/v1/messages", messageStart + "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\nevent: message_stop\ndata: {}\n\n", seen{false, true, 503}},
	{"/v1/messages", "data: {\"type\":\"message_start\"}\n\ndata: {\"type\":\"error\",\"error\":{\"type\":\"rate_limit_error\"}}\n\n", seen{false, true, 429}},
	{"/v1/messages", "event: content_block_delta\ndata: {}\n\nevent: error\ndata: {\"code\":500}\n\n", seen{true, true, 500}},

	{"/v1/responses", created, seen{}},
	{"/v1/responses", created + textDelta, seen{true, true, 0}},
	{"/v1/responses", created + "event: error\ndata: {\"code\":\"rate_limit_exceeded\",\"type\":\"error\"}\n\n", seen{status: 429}},
	{"/v1/responses", textDelta + `data: {"type":"response.failed","response":{"error":{"code":"invalid_prompt"}}}` + "\n\n", seen{true, true, 400}},
	{"/v1/responses", created + `data: {"type":"response.failed","response":{"usage":{"input_tokens":0},"error":{"code":"server_error"}}}` + "\n\n", seen{status: 503}},
	{"/v1/responses", created + `data: {"type":"response.failed","response":{"usage":{"input_tokens":9},"error":{"code":"server_error"}}}` + "\n\n", seen{status: 500}},
	{"/v1/responses", created + `data: {"type":"response.failed","response":{"usage":{"input_tokens":0},"error":{"code":"invalid_prompt"}}}` + "\n\n", seen{status: 400}},
	{"/v1/responses", `data: {"type":"response.failed","response":{"usage":{"input_tokens":0},"instructions":"` + strings.Repeat("x", 9000) + `","error":{"code":"server_error"}}}` + "\n\n", seen{status: 503}},
	{"/v1/responses", "event: response.failed\ndata: {\"response\":{\"error\":{\"code\":\"server_error\"},\"instructions\":\"" + strings.Repeat("x", 9000) + "\"}}\n\n", seen{status: 500}},
}

func scanInPieces(path string, body []byte, size int) (e Events) {
	route, _ := Find([]byte(path))
	for piece := range slices.Chunk(body, size) {
		e.Scan(route, piece)
	}
	e.End(route)
	return e
}

func TestEventsThroughAnySplit(t *testing.T) {
	for _, c := range eventStreams {
		for _, size := range []int{1, 2, 7, 64, 5000, 1 << 20} {
			e := scanInPieces(c.path, []byte(c.body), size)
			if got := (seen{e.Answered, e.Token, e.Status}); got != c.want {
				t.Errorf("%.150q in pieces of %d: got %+v, want %+v", c.body, size, got, c.want)
			}
		}
	}
}

func TestBetweenEvents(t *testing.T) {
	route, _ := Find([]byte("/v1/completions"))
	for body, want := range map[string]bool{
		"": true, token: true, ": ping\r\n\r\n": true, ": ping\n": false, ":\n": false, "event: x\n": false, token[:len(token)-1]: false, token + "d": false,
	} {
		var e Events
		if e.Scan(route, []byte(body)); e.Between() != want {
			t.Errorf("%q: got %v", body, !want)
		}
	}
}

func FuzzEvents(f *testing.F) {
	for _, c := range eventStreams {
		f.Add([]byte(c.body[:min(len(c.body), 500)]), uint8(3))
	}
	f.Fuzz(func(t *testing.T, body []byte, piece uint8) {
		for _, path := range []string{"/generate", "/v1/messages", "/v1/responses"} {
			split, whole := scanInPieces(path, body, int(piece)+1), scanInPieces(path, body, len(body)+1)
			if len(split.line) > maxLineBytes || split.Status != 0 && (split.Status < 400 || split.Status > 599) ||
				len(body) < maxLineBytes && (split.Status != whole.Status || split.Answered != whole.Answered) {
				t.Fatalf("%s: in pieces %+v, and whole %+v", path, split, whole)
			}
		}
	})
}
