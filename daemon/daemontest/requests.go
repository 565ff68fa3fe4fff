package daemontest

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"warmpath/daemon/admin/api"
	"warmpath/guards/polltest"
)

// Answer is a whole response.
type Answer struct {
	// Status is 0 if there was no response.
	Status int
	Header http.Header
	Body   string
	// Err is why there was no response, or why its body ended early.
	Err error
}

// Decode reads the body as JSON, and reports whether it could.
func (a Answer) Decode(value any) bool { return json.Unmarshal([]byte(a.Body), value) == nil }

// Endpoint is the endpoint that served the request.
func (a Answer) Endpoint() string { return a.Header.Get("X-Warmpath-Endpoint") }

// Text is what a chat generated, streamed or not.
func (a Answer) Text() string {
	var text strings.Builder
	for line := range strings.Lines(a.Body) {
		var chunk struct {
			Choices []struct{ Delta, Message struct{ Content string } }
		}
		if json.Unmarshal([]byte(strings.TrimPrefix(line, "data:")), &chunk) == nil && len(chunk.Choices) > 0 {
			text.WriteString(chunk.Choices[0].Delta.Content + chunk.Choices[0].Message.Content)
		}
	}
	return text.String()
}

// Read reads and closes a response.
func Read(response *http.Response, err error) Answer {
	if err != nil {
		return Answer{Err: err}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return Answer{response.StatusCode, response.Header, string(body), err}
}

// Chat is a chat request. Its JSON method makes the body.
type Chat struct {
	// Model is demo unless set.
	Model  string
	System string
	// Turns alternate between the user and the assistant.
	Turns     []string
	MaxTokens int
	Stream    bool
}

// JSON returns the request's body.
func (c Chat) JSON() string {
	var messages []map[string]string
	if c.System != "" {
		messages = append(messages, map[string]string{"role": "system", "content": c.System})
	}
	for i, turn := range c.Turns {
		messages = append(messages, map[string]string{"role": []string{"user", "assistant"}[i%2], "content": turn})
	}
	body := map[string]any{"model": "demo", "messages": messages}
	if c.Model != "" {
		body["model"] = c.Model
	}
	if c.MaxTokens > 0 {
		body["max_tokens"] = c.MaxTokens
	}
	if c.Stream {
		body["stream"], body["stream_options"] = true, map[string]bool{"include_usage": true}
	}
	text, _ := json.Marshal(body)
	return string(text)
}

// ChatPath is where a Chat goes.
const ChatPath = "/v1/chat/completions"

// Open sends a request and returns at the response's head. A body is sent as JSON, and header
// holds names and values in turn. Like Post and Chat, it may be called from any goroutine.
func (d *Daemon) Open(ctx context.Context, method, url, body string, header ...string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	if body != "" {
		request.Header.Set("Content-Type", "application/json")
	}
	for pair := range slices.Chunk(header, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	request.Host = request.Header.Get("Host")
	return d.Client.Do(request)
}

// Do sends a request to a whole URL, and reads the response.
func (d *Daemon) Do(method, url, body string, header ...string) Answer {
	ctx, cancel := context.WithTimeout(context.Background(), 2*Patience)
	defer cancel()
	return Read(d.Open(ctx, method, url, body, header...))
}

// Post sends a JSON body to a path of the client listener.
func (d *Daemon) Post(path, body string, header ...string) Answer {
	return d.Do(http.MethodPost, d.URL+path, body, header...)
}

// Chat sends a chat request.
func (d *Daemon) Chat(chat Chat, header ...string) Answer {
	return d.Post(ChatPath, chat.JSON(), header...)
}

// Get reads a path of the admin listener.
func (d *Daemon) Get(path string) Answer {
	return d.Do(http.MethodGet, d.AdminURL+path, "", "Authorization", "Bearer "+d.opts.AdminToken)
}

// Status returns /api/status.
func (d *Daemon) Status() (status api.Status) {
	d.t.Helper()
	if answer := d.Get("/api/status"); answer.Status != http.StatusOK || !answer.Decode(&status) {
		d.t.Fatalf("/api/status: %+v", answer)
	}
	return status
}

// Endpoint returns the endpoint with that id, which without ranks is its URL, or the zero value.
func (d *Daemon) Endpoint(id string) api.Endpoint {
	d.t.Helper()
	for _, e := range d.Status().Endpoints {
		if e.ID == id {
			return e
		}
	}
	return api.Endpoint{}
}

// WaitState waits until an endpoint is in a state. The empty state is that of an absent one.
func (d *Daemon) WaitState(id, state string) {
	d.t.Helper()
	if !polltest.Within(Patience, func() bool { return d.Endpoint(id).State == state }) {
		d.t.Fatalf("gave up waiting for %s to be %q: %+v", id, state, d.Endpoint(id))
	}
}

// WaitStates waits until the endpoints are exactly these, by URL, and in these states.
func (d *Daemon) WaitStates(want map[string]string) {
	d.t.Helper()
	differs := func(e api.Endpoint) bool { return want[e.URL] != e.State }
	if !polltest.Within(Patience, func() bool {
		endpoints := d.Status().Endpoints
		return len(endpoints) == len(want) && !slices.ContainsFunc(endpoints, differs)
	}) {
		d.t.Fatalf("gave up waiting for %v: %+v", want, d.Status().Endpoints)
	}
}

// WaitHealthy waits until no endpoint is starting or unhealthy.
func (d *Daemon) WaitHealthy() {
	d.t.Helper()
	unwell := func(e api.Endpoint) bool { return e.State == api.StateStarting || e.State == api.StateUnhealthy }
	if !polltest.Within(Patience, func() bool { return !slices.ContainsFunc(d.Status().Endpoints, unwell) }) {
		d.t.Fatalf("gave up waiting for healthy endpoints: %+v", d.Status().Endpoints)
	}
}

// Metric sums the series of that name that have all the labels, each written as key="value".
// It is 0 if there is none.
func (d *Daemon) Metric(name string, labels ...string) (sum float64) {
	d.t.Helper()
	answer := d.Get("/metrics")
	if answer.Status != http.StatusOK {
		d.t.Fatalf("/metrics: %+v", answer)
	}
	for line := range strings.Lines(answer.Body) {
		lacks := func(label string) bool { return !strings.Contains(line, label) }
		if (strings.HasPrefix(line, name+"{") || strings.HasPrefix(line, name+" ")) && !slices.ContainsFunc(labels, lacks) {
			value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			sum += value
		}
	}
	return sum
}
