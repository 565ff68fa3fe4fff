//go:build real

package real

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

// shape is what an answer has, without its values.
type shape struct {
	status      int
	contentType string
	// events is the names of a stream's events, with repeats folded.
	events []string
	// fields holds each path into its JSON, with the type found there.
	fields map[string]bool
}

func shapeOf(answer daemontest.Answer) shape {
	s := shape{status: answer.Status, fields: map[string]bool{}}
	s.contentType, _, _ = strings.Cut(answer.Header.Get("Content-Type"), ";")
	event := ""
	for line := range strings.Lines(answer.Body) {
		line = strings.TrimSpace(line)
		var value any
		if name, named := strings.CutPrefix(line, "event: "); named {
			event = name
			s.events = append(s.events, name)
		} else if line == "data: [DONE]" {
			s.events = append(s.events, "[DONE]")
		} else if json.Unmarshal([]byte(strings.TrimPrefix(line, "data: ")), &value) == nil {
			s.add(event, value)
		}
	}
	s.events = slices.Compact(s.events)
	return s
}

func (s *shape) add(path string, value any) {
	switch value := value.(type) {
	case nil:
	case map[string]any:
		for key, member := range value {
			s.add(path+"."+key, member)
		}
	case []any:
		for _, item := range value {
			s.add(path+"[]", item)
		}
	default:
		s.fields[fmt.Sprintf("%s:%T", path, value)] = true
	}
}

// seriesOf returns the names of the series in a scrape, and each again with each of its labels.
func seriesOf(scrape string) map[string]bool {
	series := map[string]bool{}
	for line := range strings.Lines(scrape) {
		if end := strings.IndexAny(line, "{ "); end > 0 && line[0] != '#' {
			series[line[:end]] = true
			for pair := range strings.SplitSeq(line[end+1:], `",`) {
				if label, _, found := strings.Cut(pair, `="`); found {
					series[line[:end]+"{"+label+"}"] = true
				}
			}
		}
	}
	return series
}

// onlyIn returns the keys of a that b lacks.
func onlyIn(a, b map[string]bool) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(a)), func(key string) bool { return b[key] })
}

// checkSimulator asks the simulator and a real engine the same things. The simulator may leave out
// fields that no router reads, but it must invent none, and must agree on statuses, events and token counts' names.
func checkSimulator(t *testing.T, flavor engine.Flavor, url string) {
	opts := engine.Options{Flavor: flavor, Models: []string{model}, MaxModelLen: 2048}
	if flavor == engine.SGLang {
		// It caches single tokens, and reports even the shortest hit.
		opts.Timing.BlockTokens = 1
	}
	simulator := engine.StartFor(t, opts)
	const (
		chat     = `{"model":"smol","max_tokens":3,"messages":[{"role":"user","content":"Count."}]`
		prompt   = `{"model":"smol","max_tokens":3,"prompt":"1, 2, 3,"`
		input    = `{"model":"smol","max_output_tokens":3,"input":"Count."`
		streamed = `,"stream":true,"stream_options":{"include_usage":true}}`
	)
	requests := []struct{ name, path, body string }{
		{"health", "/health", ""},
		{"models", "/v1/models", ""},
		{"chat", daemontest.ChatPath, chat + "}"},
		{"chat stream", daemontest.ChatPath, chat + streamed},
		{"chat stream without usage", daemontest.ChatPath, chat + `,"stream":true}`},
		{"completion", "/v1/completions", prompt + "}"},
		{"completion stream", "/v1/completions", prompt + streamed},
		{"message", "/v1/messages", chat + "}"},
		{"message stream", "/v1/messages", chat + streamed},
		{"count", "/v1/messages/count_tokens", chat + "}"},
		{"response", "/v1/responses", input + "}"},
		{"response stream", "/v1/responses", input + streamed},
		{"unknown response", "/v1/responses/resp_absent", ""},
		{"tokenize", "/tokenize", `{"model":"smol","prompt":"a b","content":"a b"}`},
		{"unknown route", "/absent", "{}"},
		{"unknown model", daemontest.ChatPath, chat + `,"model":"absent"}`},
		{"bad JSON", daemontest.ChatPath, "{"},
		{"too long", daemontest.ChatPath, daemontest.Chat{Model: model, Turns: []string{strings.Repeat("word ", 9000)}, Stream: true}.JSON()},
		{"props", "/props", ""},
	}
	for _, r := range requests {
		ours, theirs := shapeOf(call(simulator.URL+r.path, r.body)), shapeOf(call(url+r.path, r.body))
		if ours.status != theirs.status || ours.contentType != theirs.contentType || !slices.Equal(ours.events, theirs.events) {
			t.Errorf("%s: the simulator sends %d %s %v, the engine %d %s %v", r.name,
				ours.status, ours.contentType, ours.events, theirs.status, theirs.contentType, theirs.events)
			continue
		}
		if invented := onlyIn(ours.fields, theirs.fields); len(invented) > 0 {
			t.Errorf("%s: only the simulator sends %v", r.name, invented)
		}
		unread := func(field string) bool {
			return !strings.Contains(field, "usage.") || !slices.ContainsFunc(
				[]string{"prompt_tokens:", "input_tokens:", ".cached_tokens:"}, func(name string) bool { return strings.Contains(field, name) })
		}
		if missing := slices.DeleteFunc(onlyIn(theirs.fields, ours.fields), unread); len(missing) > 0 && theirs.status == http.StatusOK {
			t.Errorf("%s: only the engine sends %v", r.name, missing)
		}
	}
	if invented := onlyIn(seriesOf(call(simulator.URL+"/metrics", "").Body), seriesOf(call(url+"/metrics", "").Body)); len(invented) > 0 {
		t.Errorf("only the simulator has the series %v", invented)
	}
}
