package openai

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

var usageBodies = map[string]string{
	`{"choices":[],"usage":{"prompt_tokens":90,"prompt_tokens_details":{"cached_tokens":64}}}`:                               "90 64 true",
	`data: {"usage":null}` + "\n\n" + `data: {"usage": {"prompt_tokens_details": {"cached_tokens": 0}, "prompt_tokens": 9}}`: "9 0 true",
	`{"usage":{"prompt_tokens":90,"prompt_tokens_details":null}}`:                                                            "90 0 false",
	`{"response":{"usage":{"input_tokens":90,"input_tokens_details":{"cached_tokens":16}}}}`:                                 "90 16 true",
	`{"usage":{"input_tokens":10,"cache_read_input_tokens":80}} {"usage":{"output_tokens":5}}`:                               "90 80 true",
	`{"content":"\"usage\":{\"prompt_tokens\":5}","token":"usage"}`:                                                          "0 0 false",
}

func TestUsageInAnySplit(t *testing.T) {
	for body, want := range usageBodies {
		for piece := 1; piece <= len(body); piece++ {
			var u Usage
			for p := range slices.Chunk([]byte(body), piece) {
				u.Scan(p)
			}
			if got := fmt.Sprint(u.PromptTokens, u.CachedTokens, u.CachedKnown); got != want {
				t.Fatalf("%s in pieces of %d: got %s, want %s", body, piece, got, want)
			}
		}
	}
}

func TestOutputTokensInEachAPI(t *testing.T) {
	for _, body := range []string{
		`{"usage":{"prompt_tokens":90,"completion_tokens":7}}`,
		`{"usage":{"input_tokens":10,"output_tokens":0}} {"usage":{"output_tokens":7}}`,
		`{"response":{"usage":{"input_tokens":90,"output_tokens":7,"output_tokens_details":{"reasoning_tokens":3}}}}`,
	} {
		var u Usage
		if u.Scan([]byte(body)); u.OutputTokens != 7 {
			t.Errorf("%s: got %d", body, u.OutputTokens)
		}
	}
}

func TestIDFinderInAnySplit(t *testing.T) {
	body := []byte(`{"previous_response_id":"resp_old","output":[{"id":"msg_1"}],"id": "resp_new-1","x":{"id":"resp_2"}}`)
	for piece := 1; piece <= len(body); piece++ {
		var f IDFinder
		got := ""
		for p := range slices.Chunk(body, piece) {
			got += f.Scan(row("responses", responses), p)
		}
		if got != "resp_new-1" {
			t.Fatalf("in pieces of %d: found %q", piece, got)
		}
	}
}

func FuzzResponseScanners(f *testing.F) {
	for body := range usageBodies {
		f.Add([]byte(body), uint8(7))
	}
	f.Add([]byte(`{"id":"resp_1","usage":`+strings.Repeat("{", 2000)), uint8(200))
	f.Fuzz(func(t *testing.T, body []byte, piece uint8) {
		var u Usage
		var finder IDFinder
		for p := range slices.Chunk(body, int(piece)+1) {
			u.Scan(p)
			if id := finder.Scan(row("videos", videos), p); id != "" && !ValidID(id) {
				t.Fatalf("found the id %q", id)
			}
		}
		if u.PromptTokens < 0 || u.CachedTokens < 0 {
			t.Fatalf("read %d and %d tokens", u.PromptTokens, u.CachedTokens)
		}
	})
}

func BenchmarkScanEvent(b *testing.B) {
	event := []byte(`data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":1,"model":"m",` +
		`"choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null}]}` + "\n\n")
	var u Usage
	b.ReportAllocs()
	for b.Loop() {
		u.Scan(event)
	}
}
