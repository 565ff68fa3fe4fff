package openai

import (
	"fmt"
	"strings"
	"testing"
)

func TestOutputIsTheEnginesCountOrAnEstimate(t *testing.T) {
	const (
		role    = `data: {"choices":[{"delta":{"role":"assistant","content":""}}]}` + "\n\n"
		token   = `data: {"choices":[{"delta":{"content":"a"}}]}` + "\n\n"
		usage   = `data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":7}}` + "\n\n"
		done    = "data: [DONE]\n\n"
		opening = "event: message_start\n" + `data: {"type":"message_start","message":{"usage":{"input_tokens":9,"output_tokens":0}}}` + "\n\n"
		delta   = "event: content_block_delta\n" + `data: {"type":"content_block_delta","delta":{"text":"a"}}` + "\n\n"
	)
	for name, c := range map[string]struct {
		path   string
		pieces []string
		whole  bool
		want   string
	}{
		"reported":             {"/v1/chat/completions", []string{role, token, token, usage + done}, true, "7 false"},
		"left after the usage": {"/v1/chat/completions", []string{role, token, token + usage, done}, false, "7 false"},
		"not reported":         {"/v1/chat/completions", []string{role + token, token, token + token + done}, true, "4 true"},
		"split anywhere":       {"/v1/chat/completions", strings.Split(role+token+token+done, ""), true, "2 true"},
		"cut after a count":    {"/v1/chat/completions", []string{token, usage, token + token}, false, "9 true"},
		"a cut message":        {"/v1/messages", []string{opening + delta, delta, delta}, false, "3 true"},
		"SGLang's own":         {"/generate", []string{`data: {"text":"a b","meta_info":{"completion_tokens":2}}` + "\n\n"}, false, "2 false"},
	} {
		route, _ := Find([]byte(c.path))
		var u Usage
		var e Events
		for _, piece := range c.pieces {
			before := e.Outputs
			u.ScanRoute(route, []byte(piece))
			e.Scan(route, []byte(piece))
			u.AddEvents(e.Outputs - before)
		}
		if got := fmt.Sprint(u.Output(c.whole)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}

	var whole Usage
	if whole.AddBytes(envelopeBytes + 400); fmt.Sprint(whole.Output(true)) != "100 true" {
		t.Errorf("400 bytes of text are %v", fmt.Sprint(whole.Output(true)))
	}
	var e Events
	e.Scan(&table[0], []byte(token))
	if each := len(token) + chunkBytes; e.Unseen(3, 10*each) != 10 || e.Unseen(3, each) != 3 {
		t.Error("relayed events are not counted by their size and their segments")
	}
}
