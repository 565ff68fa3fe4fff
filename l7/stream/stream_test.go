package stream

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

const (
	events  = "200 OK\r\nContent-Type: text/event-stream\r\n"
	chunked = events + "Transfer-Encoding: chunked\r\n"
	token   = "data: {\"choices\":[]}\n\n"
	busy    = "data: {\"error\":{\"code\":503}}\n\n"
	opening = "event: message_start\ndata: {\"type\":\"message_start\"}\n\n"
	created = "event: response.created\ndata: {\"type\":\"response.created\"}\n\n"
	ping    = ": ping\n\n"
	beat    = ": keep-alive\n\n"
	last    = "0\r\n\r\n"
)

func chunk(data string) string { return fmt.Sprintf("%x\r\n%s\r\n", len(data), data) }

// script drives a Stream in virtual time, and is its client and its observer.
type script struct {
	Stream
	t       *testing.T
	now     time.Time
	step    Step
	old     bool
	log     []string
	content string
}

func (s *script) note(format string, args ...any) {
	s.log = append(s.log, fmt.Sprintf(format, args...))
}

func (s *script) TakesChunks() bool { return !s.old }

func (s *script) Head(status int, fields []byte, _ int64) { s.note("head %d %s", status, fields) }

func (s *script) Write(p []byte, framed bool) error {
	if !framed && len(p) > 0 && !s.old {
		p = []byte(chunk(string(p)))
	}
	s.content += string(p)
	return nil
}

func (s *script) Finish(p []byte, framed bool) error {
	_ = s.Write(p, framed)
	if !framed && !s.old {
		s.content += last
	}
	s.note("end")
	return nil
}

func (s *script) Abort()         { s.note("abort") }
func (s *script) Committed()     { s.note("committed") }
func (s *script) FirstToken()    { s.note("first token") }
func (s *script) Progress()      {}
func (s *script) Created(string) {}

func newScript(t *testing.T, heartbeat time.Duration) *script {
	s := &script{t: t, now: time.Unix(1000, 0)}
	s.Reset(s, Options{HeadWait: time.Second, Heartbeat: heartbeat})
	return s
}

func (s *script) begin(engine, head string) *script {
	var response http1.Response
	if err := response.Parse([]byte("HTTP/1.1 " + head + "\r\n")); err != nil {
		s.t.Fatal(err)
	}
	route, _ := openai.Find([]byte("/v1/messages"))
	s.Begin(&response, []byte(engine), route, s)
	s.step = More
	return s.feed("")
}

// feed stops at the first step other than More, and finishes a response that has ended.
func (s *script) feed(pieces ...string) *script {
	for _, piece := range pieces {
		if s.step == More {
			s.take(s.Feed([]byte(piece)))
		}
	}
	return s
}

func (s *script) take(step Step) *script {
	s.step = step
	if step == Ended {
		_ = s.Stream.Finish()
	}
	return s.wait(0)
}

// wait wakes the stream only when it asks to be.
func (s *script) wait(d time.Duration) *script {
	end := s.now.Add(d)
	for s.step == More {
		var next time.Time
		if s.step, next = s.Tick(s.now); next.IsZero() || next.After(end) {
			break
		}
		s.now = next
	}
	s.now = end
	return s
}

func (s *script) want(step Step, content string, log ...string) *script {
	s.t.Helper()
	if s.step != step || s.content != content || !slices.Equal(s.log, log) {
		s.t.Errorf("got step %d, %q and %q\nwant step %d, %q and %q", s.step, s.content, s.log, step, content, log)
	}
	return s
}

var answeredByB = []string{"committed", "first token", "head 200 b", "end"}

func TestAnAnswerPassesUnchangedThroughAnySplit(t *testing.T) {
	body := chunk(opening) + chunk(token+token) + "5;x=y\r\ndata:\r\n" + chunk(" {}\n\n") + "0\r\nTrailer: 1\r\n\r\n"
	for size := 1; size <= len(body); size++ {
		var pieces []string
		for piece := range slices.Chunk([]byte(body), size) {
			pieces = append(pieces, string(piece))
		}
		newScript(t, 0).begin("b", chunked).feed(pieces...).want(Ended, body, answeredByB...)
		s := newScript(t, 0)
		s.old = true
		s.begin("b", chunked).feed(pieces...).want(Ended, opening+token+token+"data: {}\n\n", answeredByB...)
	}
}

func TestAFailureBeforeAnyEventLeavesRoomForAnotherEngine(t *testing.T) {
	for name, c := range map[string]struct {
		fail   func(s *script)
		step   Step
		status int
	}{
		"an error status":       {func(s *script) { s.begin("a", "503 No\r\nContent-Length: 2\r\n").feed("{", "}") }, Refused, 503},
		"one whose body stalls": {func(s *script) { s.begin("a", "503 No\r\nContent-Length: 2\r\n").wait(briefHold) }, Refused, 503},
		"an error event":        {func(s *script) { s.begin("a", chunked).feed(chunk(busy), chunk("data: [DONE]\n\n"), last) }, Refused, 503},
		"one in two pieces": {func(s *script) {
			s.begin("a", chunked).feed(chunk(busy[:9])).wait(time.Second/2).feed(chunk(busy[9:]), last)
		}, Refused, 503},
		"one with no end":       {func(s *script) { s.begin("a", chunked).feed(chunk(busy)).wait(briefHold) }, Refused, 503},
		"one behind an opening": {func(s *script) { s.begin("a", chunked).feed(chunk(opening)).wait(briefHold/2).feed(chunk(busy), last) }, Refused, 503},
		"one a step after created": {func(s *script) {
			s.begin("a", chunked).feed(chunk(created)).wait(time.Second/2).feed(chunk(busy), last)
		}, Refused, 503},
		"an error as a whole body":  {func(s *script) { s.begin("a", "200 OK\r\nContent-Length: 22\r\n").feed(`{"error":{"code":500}}`) }, Refused, 500},
		"a stream with nothing":     {func(s *script) { s.begin("a", chunked).feed(chunk("data: [DONE]\n\n"), last) }, Refused, 502},
		"a cut in the first event":  {func(s *script) { s.begin("a", chunked).feed(chunk(token)[:9]).take(s.Fail(io.EOF)) }, Failed, 200},
		"bad framing after a token": {func(s *script) { s.begin("a", chunked).feed(chunk(token) + "zz") }, Failed, 200},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, 0)
			if c.fail(s); s.Status() != c.status {
				t.Errorf("the status is %d", s.Status())
			}
			s.want(c.step, "").begin("b", chunked).feed(chunk(token), last).want(Ended, chunk(token)+last, answeredByB...)
		})
	}
}

func TestAnotherEngineContinuesAHeadThatHasGoneOut(t *testing.T) {
	dies := func() *script {
		s := newScript(t, 0).begin("a", chunked).wait(time.Second-1).want(More, "").wait(1).want(More, "", "head 200 a")
		return s.feed(chunk(ping), chunk(token)[:9]).take(s.Fail(io.EOF)).want(Failed, chunk(ping), "head 200 a")
	}
	log := []string{"head 200 a", "committed", "first token", "end"}
	dies().begin("b", chunked).feed(chunk(token), last).want(Ended, chunk(ping)+chunk(token)+last, log...)
	dies().begin("b", events+fmt.Sprintf("Content-Length: %d\r\n", len(token))).feed(token).want(Ended, chunk(ping)+chunk(token)+last, log...)
	s := dies().begin("b", events).feed(token)
	s.take(s.Fail(io.EOF)).want(Ended, chunk(ping)+chunk(token)+last, log...)

	// What is not an event stream can't follow.
	dies().begin("b", "200 OK\r\nContent-Length: 2\r\n").feed("{}").want(Failed, chunk(ping), "head 200 a")
	dies().begin("b", chunked+"Content-Encoding: gzip\r\n").feed(chunk("\x1f\x8b")).want(Failed, chunk(ping), "head 200 a")
	s = dies().begin("b", "400 No\r\nContent-Length: 2\r\n").feed("{}")
	if s.Takes(s.Keep()) {
		t.Error("a JSON error may follow a stream's head")
	}
	s.take(s.Pass()).want(Failed, chunk(ping), "head 200 a")
}

func TestARefusalThatNobodyBettersPassesUnchanged(t *testing.T) {
	body := chunk(opening) + chunk(busy) + last
	s := newScript(t, 0).begin("a", chunked).feed(body)
	s.take(s.Pass()).want(Ended, body, "committed", "head 200 a", "end")

	s = newScript(t, 0).begin("a", chunked).feed(body)
	kept := s.Keep()
	s.begin("b", chunked).take(s.Fail(io.EOF))
	if !s.Takes(kept) || s.Send(kept) != nil {
		t.Fatal("the kept answer was not taken")
	}
	s.want(Failed, body, "head 200 a", "end")
}

func TestHoldingIsBounded(t *testing.T) {
	newScript(t, 0).begin("a", chunked).feed(chunk(opening)).wait(briefHold-1).want(More, "").
		wait(1).want(More, chunk(opening), "committed", "first token", "head 200 a")
	newScript(t, 0).begin("a", chunked).wait(time.Second/2).feed(chunk(created)).wait(time.Second/2-1).want(More, "").
		wait(1).want(More, chunk(created), "committed", "head 200 a")
	newScript(t, 0).begin("a", chunked).feed(chunk("data: no end")).wait(time.Second).want(More, chunk("data: no end"), "committed", "head 200 a")
	huge := chunk("event: response.created\ndata: " + strings.Repeat("x", maxHeldBytes))
	newScript(t, 0).begin("a", chunked).feed(huge).want(More, huge, "committed", "head 200 a")
}

func TestAnErrorAfterATokenPassesAndIsReported(t *testing.T) {
	s := newScript(t, 0).begin("b", chunked).feed(chunk(token)+chunk(busy), last).want(Ended, chunk(token)+chunk(busy)+last, answeredByB...)
	if s.Status() != 503 {
		t.Errorf("the status is %d", s.Status())
	}
}

func TestHeartbeatsGoOnlyBetweenEvents(t *testing.T) {
	const every = 300 * time.Millisecond
	whole := chunk(token)
	newScript(t, every).begin("a", chunked).wait(2*every).want(More, chunk(beat)+chunk(beat), "head 200 a").
		feed(whole, whole[:9]).wait(5*every).feed(whole[9:], chunk(token[:9])).wait(5*every).feed(chunk(token[9:])).wait(every).
		want(More, chunk(beat)+chunk(beat)+whole+whole+chunk(token[:9])+chunk(token[9:])+chunk(beat), "head 200 a", "committed", "first token")
	newScript(t, every).begin("a", "200 OK\r\nContent-Length: 2\r\n").wait(time.Minute).want(More, "")
}
