package openai

import (
	"bytes"
	"cmp"
	"net/http"
)

// maxLineBytes is how much is kept of a line that spans two reads. The rest of it goes unread.
const maxLineBytes = 4 << 10

// eventKind is what an event's name or type says of it.
type eventKind uint8

const (
	plainEvent eventKind = iota
	// An openingEvent is sent whatever comes after it, even if that is a refusal.
	openingEvent
	errorEvent
	failedResponse
)

func kindOf(name string) eventKind {
	switch name {
	case "message_start", "content_block_start", "ping", "response.created", "response.queued", "response.in_progress":
		return openingEvent
	case "error", "response.error":
		return errorEvent
	case "response.failed":
		return failedResponse
	}
	return plainEvent
}

// Events follows an event stream as it passes, in any of the APIs' shapes and through any split of
// its bytes. The zero value is ready for a stream.
type Events struct {
	// Opened is set by any event, and Answered by one that is more than an opening, an error or [DONE].
	Opened, Answered bool
	// Token is set once an event has shown that the prefill is over.
	Token bool
	// Status is what the first error event stands for, or 0.
	Status int
	// Outputs counts the events that carry output, which are about one for each token.
	Outputs int

	// lastBytes is the length of a recent event, and nameBytes that of the current one's line for its name.
	lastBytes, nameBytes int
	// line is the start of an unfinished line. skipping is set once that has been read as it is.
	line     []byte
	skipping bool
	// inEvent is set until the blank line that ends an event or a comment.
	inEvent bool
	kind    eventKind
}

// Between reports whether the stream so far ends with a whole event.
func (e *Events) Between() bool { return !e.inEvent && len(e.line) == 0 && !e.skipping }

// Scan reads the next piece of the body, and reports whether it held output.
func (e *Events) Scan(route *Route, p []byte) (output bool) {
	// Nearly every piece is whole events in the middle of an answer, and needs no reading by line.
	if e.Token && e.Answered && e.Status == 0 && e.Between() && bytes.HasPrefix(p, []byte("data: {")) && bytes.HasSuffix(p, []byte("\n\n")) &&
		route.Name != "generate" && !bytes.Contains(p, []byte("error")) {
		e.Outputs += bytes.Count(p, []byte("\n")) / 2
		if bytes.HasSuffix(p, []byte("[DONE]\n\n")) {
			e.Outputs--
		}
		return true
	}
	for len(p) > 0 {
		line, rest, whole := bytes.Cut(p, []byte("\n"))
		p = rest
		if e.skipping {
			e.skipping = !whole
			continue
		}
		if !whole || len(e.line) > 0 {
			e.line = append(e.line, line[:min(len(line), maxLineBytes-len(e.line))]...)
			if !whole && len(e.line) < maxLineBytes {
				break
			}
			line, e.line, e.skipping = e.line, e.line[:0], !whole
		}
		output = e.readLine(route, line) || output
	}
	return output
}

// End reads a last line that has no line end.
func (e *Events) End(route *Route) {
	if len(e.line) > 0 {
		e.Scan(route, []byte("\n"))
	}
}

func (e *Events) readLine(route *Route, line []byte) (output bool) {
	field, value, _ := bytes.Cut(bytes.TrimSuffix(line, []byte("\r")), []byte(":"))
	e.inEvent = len(field) > 0 || value != nil
	value = bytes.TrimSpace(value)
	switch string(field) {
	case "":
		if !e.inEvent {
			e.kind, e.nameBytes = plainEvent, 0
		}
	case "id", "retry":
	case "event":
		e.kind, e.nameBytes = kindOf(view(value)), len(line)+1
	case "data":
		return e.readData(route, e.kind, value)
	case "error":
		// llama.cpp used to send its errors under a field of their own.
		return e.readData(route, errorEvent, value)
	default:
		return e.readData(route, e.kind, line)
	}
	return false
}

func (e *Events) readData(route *Route, kind eventKind, data []byte) (output bool) {
	e.Opened = true
	if e.Status != 0 || string(data) == "[DONE]" {
		return false
	}
	// Inside a string a quote is escaped, so this is rare in generated text, and only costs a closer look.
	suspect := bytes.Contains(data, []byte(`error"`))
	if kind == plainEvent && route.Is(CreatesResponse|Anthropic) && (suspect || !e.Token) {
		name, _ := text(member(data, "type"))
		kind = kindOf(name)
	}
	switch {
	case kind == openingEvent:
		// The Responses API opens before its prefill, and Messages after it.
		e.Token = e.Token || !route.Is(CreatesResponse) && bytes.Contains(data, []byte("message_start"))
		return false
	case kind == failedResponse:
		e.Status = failedStatus(fromMember(data, "response"))
	case kind == errorEvent:
		e.Status = cmp.Or(ErrorStatus(data), statusOf(data))
	case suspect:
		e.Status = ErrorStatus(data)
	case route.Name == "generate" && bytes.Contains(data, []byte(`"abort"`)):
		// SGLang's native route reports a refusal as the reason for finishing.
		e.Status = statusCode(member(member(member(data, "meta_info"), "finish_reason"), "status_code"))
	}
	if e.Status != 0 {
		return false
	}
	e.Answered = true
	e.Token = e.Token || !route.Is(CreatesResponse) || bytes.Contains(data, []byte("delta"))
	e.lastBytes = e.nameBytes + len("data: \n\n") + len(data)
	if carriesOutput(route, data) {
		e.Outputs++
	}
	return e.Token
}

// carriesOutput tells tokens from the events that only open or close a part of an answer.
func carriesOutput(route *Route, data []byte) bool {
	if route.Is(CreatesResponse | Anthropic) {
		return bytes.Contains(data, []byte(`"delta":`))
	}
	return !bytes.Contains(data, []byte(`"content":""`))
}

// ErrorStatus returns the status that a JSON error stands for, or 0 if the object is no error.
// The object may be cut short.
func ErrorStatus(object []byte) int {
	c := cursor{data: object}
	if !c.open('{') {
		return 0
	}
	for c.more('}') {
		key := c.key()
		first, start := c.peek(), c.pos
		if key == "error" && (first == '{' || first == '"') {
			return statusOf(object[start:])
		}
		if value := c.value(); string(value) == `"error"` && (key == "object" || key == "type") {
			if cause := member(object, "error"); cause != nil {
				return statusOf(cause)
			}
			return statusOf(object)
		}
	}
	return 0
}

// failedStatus returns the status that a failed response stands for. The response may be cut short.
func failedStatus(response []byte) int {
	status := http.StatusInternalServerError
	if cause := member(response, "error"); cause != nil {
		status = statusOf(cause)
	}
	// SGLang calls every failure a server_error. If it read no token, its queue was full or too slow.
	if status == http.StatusInternalServerError && string(member(member(response, "usage"), "input_tokens")) == "0" {
		return http.StatusServiceUnavailable
	}
	return status
}

// fromMember returns the rest of an object from a key's value on, so that the value may be cut short.
func fromMember(object []byte, key string) []byte {
	c := cursor{data: object}
	if !c.open('{') {
		return nil
	}
	for c.more('}') {
		if c.key() == key {
			return object[c.pos:]
		}
		c.value()
	}
	return nil
}

// statusOf reads an error's code or type. One that names no known status is taken for the request's fault.
func statusOf(cause []byte) int {
	code, _ := text(member(cause, "code"))
	kind, _ := text(member(cause, "type"))
	return cmp.Or(statusCode(member(cause, "code")), statusByName[code], statusByName[kind], http.StatusBadRequest)
}

func statusCode(raw []byte) int {
	if status, _ := count(raw); status >= 400 && status <= 599 {
		return status
	}
	return 0
}

// statusByName holds the names that Anthropic's API, OpenAI's and the engines give to statuses.
var statusByName = map[string]int{
	"authentication_error": 401, "permission_error": 403, "not_found_error": 404, "request_timeout_error": 408,
	"request_too_large": 413, "rate_limit_error": 429, "rate_limit_exceeded": 429,
	"api_error": 500, "server_error": 500, "internal_error": 500, "InternalServerError": 500,
	"overloaded_error": 503, "unavailable_error": 503, "server_is_overloaded": 503, "ServiceUnavailableError": 503,
	"timeout_error": 504,
}
