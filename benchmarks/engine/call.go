package engine

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/bytedance/sonic"
)

// object is a JSON object. Requests are decoded into one so that, as in Python, the last duplicate key wins.
type object = map[string]any

type callKey struct{}

// call is one request and its answer.
type call struct {
	engine   *Engine
	process  *process
	w        http.ResponseWriter
	r        *http.Request
	body     []byte
	fields   object // set by decode, like model and adapter
	model    string
	adapter  string
	record   *Record
	fault    activeFault
	complete bool // the whole answer was written
}

// refusal is an error with its HTTP status.
type refusal struct {
	status  int
	message string
}

func (r *refusal) Error() string { return r.message }

func refuse(status int, format string, args ...any) error {
	return &refusal{status, fmt.Sprintf(format, args...)}
}

// errGone ends a call whose client has left, or whose connection a fault has taken.
var errGone = errors.New("connection gone")

var numberAPI = sonic.Config{UseNumber: true}.Froze()

func (c *call) isLlama() bool { return c.engine.opts.Flavor == LlamaCpp }

// decode parses the body and finds its model.
func (c *call) decode() error {
	c.process.unloaded.Store(false)
	c.body = bytes.TrimPrefix(c.body, []byte("\ufeff"))
	if err := numberAPI.Unmarshal(c.body, &c.fields); err != nil || c.fields == nil {
		if c.isLlama() {
			return refuse(http.StatusInternalServerError, "The body could not be parsed.")
		}
		return refuse(http.StatusBadRequest, "The body is not a JSON object.")
	}
	return c.selectModel(c.text("model"))
}

func (c *call) selectModel(name string) error {
	models, adapters := c.engine.served()
	if c.engine.opts.Flavor == SGLang && len(models) > 0 {
		return c.selectSGLangModel(name, models[0], adapters)
	}
	// llama.cpp answers to any name.
	if (name == "" || c.isLlama() && !slices.Contains(models, name)) && len(models) > 0 {
		name = models[0]
	}
	c.model = name
	c.note(func(r *Record) { r.Model = name })
	if slices.Contains(adapters, name) {
		c.adapter = name
	} else if !slices.Contains(models, name) {
		return refuse(http.StatusNotFound, "The model `%s` does not exist.", name)
	}
	return nil
}

func (c *call) text(key string) string {
	s, _ := c.fields[key].(string)
	return s
}

// number returns the first of the keys that holds an integer.
func (c *call) number(keys ...string) (int, bool) { return integer(c.fields, keys...) }

func integer(fields object, keys ...string) (int, bool) {
	for _, key := range keys {
		if number, ok := fields[key].(json.Number); ok {
			if n, err := strconv.Atoi(string(number)); err == nil {
				return n, true
			}
		}
	}
	return 0, false
}

func (c *call) nested(key string) object {
	o, _ := c.fields[key].(object)
	return o
}

// id names the answer after the request's id, if it has one.
func (c *call) id(prefix string) string {
	return prefix + cmp.Or(c.r.Header.Get("X-Request-Id"), strings.ToLower(rand.Text()))
}

func (c *call) note(change func(*Record)) { c.engine.records.update(c.record, change) }

func (c *call) writeHead(status int, contentType string) {
	c.note(func(r *Record) { r.Status = status })
	if contentType != "" {
		c.w.Header().Set("Content-Type", contentType)
	}
	c.w.WriteHeader(status)
}

func (c *call) json(status int, value any) { c.reply(status, "application/json", marshal(value)) }

// reply writes a whole body, with any mid-body fault at its middle.
func (c *call) reply(status int, contentType string, body []byte) {
	c.w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	c.writeHead(status, contentType)
	if c.fault.interrupts() {
		_, _ = c.w.Write(body[:len(body)/2]) // a client that has left shows in its context
		body = body[len(body)/2:]
		if c.interrupt() != nil {
			return
		}
	}
	c.complete = c.r.Context().Err() == nil
	_, _ = c.w.Write(body)
}

func (c *call) flush() error { return http.NewResponseController(c.w).Flush() }

// fail answers with vLLM's error envelope.
func (c *call) fail(err error) {
	var r *refusal
	if !errors.As(err, &r) {
		return
	}
	body := errorBody(r.status, r.message)
	// On its chat and completion routes, SGLang's error is the whole body.
	if c.engine.opts.Flavor == SGLang && strings.HasSuffix(c.r.URL.Path, "/completions") {
		body = body["error"].(object)
		body["object"] = "error"
	}
	c.json(r.status, body)
}

func errorBody(status int, message string) object {
	kind := strings.TrimSuffix(strings.ReplaceAll(http.StatusText(status), " ", ""), "Error") + "Error"
	return object{"error": object{"message": message, "type": kind, "param": nil, "code": status}}
}

// marshal encodes values built here or decoded from JSON, which can't fail.
func marshal(value any) []byte {
	encoded, _ := json.Marshal(value)
	return encoded
}
