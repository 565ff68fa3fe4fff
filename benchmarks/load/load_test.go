package load

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/guards/polltest"
)

func options(url string) Options {
	return Options{URL: url, Model: "demo", Rate: 200, Duration: 300 * time.Millisecond, Timeout: time.Minute,
		MaxInflight: 1000, Conversations: 4, Turns: 4, SystemBytes: 2000, TurnBytes: 200, OutputTokens: 4, Stream: true}
}

func TestSendTellsWholeAnswersFromBrokenOnes(t *testing.T) {
	server, client := engine.StartFor(t, engine.Options{}), NewClient()
	for _, c := range []struct {
		stream bool
		fault  engine.Fault
		want   string
	}{
		{false, engine.Fault{}, ""},
		{true, engine.Fault{}, ""},
		{true, engine.Fault{OmitDone: true}, ""},
		{true, engine.Fault{Cut: true, AfterTokens: 2}, "cut"},
		{false, engine.Fault{Cut: true}, "unexpected EOF"},
		{true, engine.Fault{ErrorEvent: true, AfterTokens: 2}, "Injected"},
		{true, engine.Fault{Status: 429}, "status 429"},
		{true, engine.Fault{Raw: "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n: ping\n\n"}, "no finish reason"},
	} {
		lift := server.Inject(c.fault)
		chat := Chat{Model: "demo", MaxTokens: 5, Stream: c.stream, Messages: []Message{{"user", "hello"}}}
		s := Send(t.Context(), client, server.URL+"/v1/chat/completions", chat.Body())
		lift()
		if c.want != "" {
			if s.Err == nil || !strings.Contains(s.Err.Error(), c.want) {
				t.Errorf("%+v: error %v, want %q", c.fault, s.Err, c.want)
			}
		} else if s.Err != nil || s.Text != engine.Reply("hello", 5) || s.OutputTokens != 5 || c.stream && len(s.Gaps) != 4 {
			t.Errorf("%+v: %+v", c.fault, s)
		}
	}
}

func TestRunReportsTheEnginesHitRate(t *testing.T) {
	server := engine.StartFor(t, engine.Options{APIKey: "k"})
	opts := options(server.URL + "/v1/")
	opts.APIKey = "k"
	report := Run(t.Context(), opts)
	var prompt, cached float64
	for _, r := range server.Requests() {
		prompt, cached = prompt+float64(r.PromptTokens), cached+float64(r.CachedTokens)
	}
	if report.Failed > 0 || report.Succeeded != server.Count() || report.HitRate == nil || *report.HitRate != cached/prompt || cached == 0 {
		t.Errorf("%+v; the engine saw %d requests, %v of %v tokens cached", report, server.Count(), cached, prompt)
	}
	if r := Run(t.Context(), options(engine.StartFor(t, engine.Options{NoCachedTokens: true}).URL)); r.HitRate != nil {
		t.Errorf("hit rate %v without usage, want unknown", *r.HitRate)
	}
}

func TestArrivalsDoNotWaitForAnswers(t *testing.T) {
	server := engine.StartFor(t, engine.Options{})
	offered := Run(t.Context(), options(server.URL)).Succeeded

	lift := server.Inject(engine.Fault{Hang: true})
	done := make(chan Report)
	go func() { done <- Run(t.Context(), options(server.URL)) }()
	if !polltest.Within(polltest.Patience, func() bool { return server.Inflight() >= offered }) {
		t.Fatalf("%d of %d requests arrived at an engine that answers none", server.Inflight(), offered)
	}
	lift()
	if report := <-done; report.Succeeded != offered || offered < 30 {
		t.Errorf("%+v, want %d", report, offered)
	}
}

func TestPercentiles(t *testing.T) {
	var d Distribution
	for i := range 200 {
		d.Add(time.Duration(200-i) * time.Millisecond)
	}
	if got, want := d.Percentiles(), (Percentiles{100, 180, 198}); got != want {
		t.Errorf("%v, want %v", got, want)
	}
}

func FuzzReadStream(f *testing.F) {
	f.Add([]byte("data: {\"choices\":[{\"text\":\"a\",\"finish_reason\":\"stop\"}],\"usage\":{}}\n\ndata: [DONE]\n\n"))
	f.Add([]byte("data: {\"error\":1}\n"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		var s Sample
		if s.readStream(bytes.NewReader(stream), time.Now()) == nil && !bytes.Contains(stream, []byte("data:")) {
			t.Error("a stream with no events passed as whole")
		}
	})
}
