//go:build soak

package soak

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"text/tabwriter"

	"warmpath/daemon/daemontest"
)

type outcome string

const (
	whole outcome = "whole"
	// cut is the right start of an answer, and then an error that the client can see.
	cut outcome = "visibly cut"
	// refused is a JSON error that asks the client to try again.
	refused outcome = "refused"
	// left is a request that its own client gave up.
	left outcome = "left"

	// These must never happen. A response is corrupt if any of it is wrong or another client's,
	// or if it ends properly too soon. A request is lost if its connection ends without a response.
	corrupt outcome = "corrupt"
	lost    outcome = "lost"
	hung    outcome = "hung"
)

var outcomes = []outcome{whole, cut, refused, left, corrupt, lost, hung}

func (o outcome) broken() bool { return o == corrupt || o == lost || o == hung }

type result struct {
	outcome          outcome
	endpoint, detail string
}

func timedOut(err error) bool {
	timeout, ok := errors.AsType[net.Error](err)
	return ok && timeout.Timeout()
}

// judge compares an answer with the text that the engines generate for this request alone.
func judge(a daemontest.Answer, id, want string) result {
	verdict := func(o outcome, format string, args ...any) result {
		return result{o, a.Endpoint(), fmt.Sprintf(format, args...)}
	}
	switch {
	case timedOut(a.Err):
		return verdict(hung, "status %d from %s: %v", a.Status, a.Endpoint(), a.Err)
	case a.Status == 0:
		return verdict(lost, "%v", a.Err)
	case a.Header.Get("X-Request-Id") != id:
		return verdict(corrupt, "the head of request %q: %d %s", a.Header.Get("X-Request-Id"), a.Status, a.Body)
	case slices.Contains([]int{429, 502, 503, 504}, a.Status):
		var refusal struct{ Error struct{ Message, Code any } }
		if a.Decode(&refusal) && refusal.Error.Message != nil {
			return verdict(refused, "%d %v", a.Status, refusal.Error.Code)
		}
	}
	if a.Status != http.StatusOK {
		return verdict(corrupt, "%d %s", a.Status, a.Body)
	}
	text, ended, err := generated(a, id)
	switch {
	case err != nil:
		return verdict(corrupt, "%v", err)
	case a.Err == nil && (text != want || !ended):
		return verdict(corrupt, "it ended properly with %.200q, want %.200q", text, want)
	case !strings.HasPrefix(want, text):
		return verdict(corrupt, "it began with %.200q, want %.200q", text, want)
	case a.Err != nil:
		return verdict(cut, "%v", a.Err)
	}
	return verdict(whole, "")
}

// document is an answer or an event of any route.
type document struct {
	ID, Type, Text string
	Choices        []struct {
		Text           string
		Delta, Message struct{ Content string }
	}
	Delta   any
	Content []struct{ Text string }
	Output  []document
}

func (d *document) text() (text string) {
	if d.Type == "" {
		text = d.Text
	}
	for _, choice := range d.Choices {
		text += choice.Text + choice.Delta.Content + choice.Message.Content
	}
	for _, part := range d.Content {
		text += part.Text
	}
	for _, item := range d.Output {
		text += item.text()
	}
	delta := d.Delta
	if object, ok := delta.(map[string]any); ok {
		delta = object["text"]
	}
	piece, _ := delta.(string)
	return text + piece
}

// generated returns the text in a body, and whether the body has its API's last word.
func generated(a daemontest.Answer, id string) (text string, ended bool, err error) {
	if !strings.HasPrefix(a.Header.Get("Content-Type"), "text/event-stream") {
		var d document
		ended = a.Decode(&d)
		return d.text(), ended, nil
	}
	var all strings.Builder
	events := strings.Split(a.Body, "\n\n")
	for _, event := range events[:len(events)-1] {
		if strings.HasPrefix(event, "event: ") {
			_, event, _ = strings.Cut(event, "\n")
		}
		var d document
		switch data, isData := strings.CutPrefix(event, "data: "); {
		case event == ": keep-alive":
			continue
		case ended || !isData || data != "[DONE]" && json.Unmarshal([]byte(data), &d) != nil || d.ID != "" && !strings.HasSuffix(d.ID, "-"+id):
			return "", false, fmt.Errorf("the event %q does not belong here", event)
		default:
			ended = data == "[DONE]" || d.Type == "message_stop" || d.Type == "response.incomplete"
		}
		all.WriteString(d.text())
	}
	return all.String(), ended && events[len(events)-1] == "", nil
}

// A soak whose judge passed everything would prove nothing.
func TestJudge(t *testing.T) {
	event := func(id, text string) string {
		return `data: {"id":"chatcmpl-` + id + `","choices":[{"delta":{"content":"` + text + "\"}}]}\n\n"
	}
	const done = "data: [DONE]\n\n"
	a, b := event("me", "a"), event("me", "b")
	for _, c := range []struct {
		body string
		err  error
		want outcome
	}{
		{a + ": keep-alive\n\n" + b + done, nil, whole},
		{a + b[:9], io.ErrUnexpectedEOF, cut},
		{a, nil, corrupt},
		{a + b, nil, corrupt},
		{a + done, nil, corrupt},
		{a + a, io.ErrUnexpectedEOF, corrupt},
		{a + event("you", "b") + done, nil, corrupt},
		{a + b[3:] + done, nil, corrupt},
		{a + b + done + done, nil, corrupt},
	} {
		header := http.Header{"Content-Type": {"text/event-stream"}, "X-Request-Id": {"me"}}
		if got := judge(daemontest.Answer{Status: 200, Header: header, Body: c.body, Err: c.err}, "me", "ab"); got.outcome != c.want {
			t.Errorf("%q ending in %v is %s, want %s", c.body, c.err, got.outcome, c.want)
		}
	}
}

// tally counts what happened in a run.
type tally struct {
	mu     sync.Mutex
	counts map[[2]string]int
	notes  map[string]int
}

func (t *tally) add(kind string, r result) {
	if r.outcome == refused {
		t.note("refused with " + r.detail)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[[2]string]int{}
	}
	t.counts[[2]string{kind, string(r.outcome)}]++
	t.counts[[2]string{"all", string(r.outcome)}]++
}

func (t *tally) note(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.notes == nil {
		t.notes = map[string]int{}
	}
	t.notes[name]++
}

// The methods below are for when the clients have stopped.

func (t *tally) count(o outcome) int { return t.counts[[2]string{"all", string(o)}] }

// share is an outcome's part of the requests whose clients waited for them.
func (t *tally) share(o outcome) float64 {
	total := 0
	for _, each := range outcomes {
		total += t.count(each)
	}
	return float64(t.count(o)) / float64(max(total-t.count(left), 1))
}

func (t *tally) table() string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	row := func(kind string, cell func(outcome) any) {
		fmt.Fprint(w, kind)
		for _, o := range outcomes {
			fmt.Fprint(w, "\t", cell(o))
		}
		fmt.Fprintln(w)
	}
	counts := func(kind string) { row(kind, func(o outcome) any { return t.counts[[2]string{kind, string(o)}] }) }
	row("", func(o outcome) any { return o })
	for _, m := range mix {
		if slices.ContainsFunc(outcomes, func(o outcome) bool { return t.counts[[2]string{m.name, string(o)}] > 0 }) {
			counts(m.name)
		}
	}
	counts("all")
	w.Flush()
	for _, name := range slices.Sorted(maps.Keys(t.notes)) {
		fmt.Fprintf(&text, "%5d × %s\n", t.notes[name], name)
	}
	return text.String()
}
