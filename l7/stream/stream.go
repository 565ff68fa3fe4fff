// Package stream moves one response from an engine to its client.
//
// A Stream is a state machine that does no I/O and reads no clock. It is fed the engine's bytes and
// told the time, and it writes to a Client. It holds back the start of a response until it knows
// that this is an answer and not an error, so that the request can still go elsewhere.
// Silence (silence.go) decides when an engine has been quiet for too long. The drivers are Relay
// (relay.go), which waits on a goroutine, Flow (flow.go), which runs on an event loop, and the loans to
// the kernel (kernel.go). With a Filter (filter.go), another engine's response can continue one that has begun.
package stream

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

const (
	// maxHeldBytes bounds what is held back. Past it, the client gets the response as it is.
	maxHeldBytes = 64 << 10
	// briefHold is how long an opening that follows the prefill waits for a refusal behind them, and an error for its end.
	briefHold = 50 * time.Millisecond
)

var heartbeat = []byte(": keep-alive\n\n")

// A Client takes one request's response. *edge.Response describes the methods.
type Client interface {
	TakesChunks() bool
	Head(status int, fields []byte, length int64)
	Write(p []byte, framed bool) error
	Finish(p []byte, framed bool) error
	Abort()
}

// An Observer is told what a response shows as it passes.
type Observer interface {
	// Committed comes just before the client is given something that rules out another attempt.
	Committed()
	FirstToken()
	Progress()
	// Created gives the id of a stored response.
	Created(id string)
}

// A Step is what the driver of a Stream must do next.
type Step uint8

// The steps.
const (
	// More is to go on feeding it.
	More Step = iota
	// Refused means that the engine answered with an error, of which the client has had nothing.
	// Either Pass it on, or Begin another response.
	Refused
	// Ended means that the response is whole. Finish sends its end.
	Ended
	// Failed means that the response can't be completed, and Err says why.
	Failed
	// ClientGone means that a write failed.
	ClientGone
	// Flowing comes only from Relay, and means that a loop can carry the stream. Start its Flow.
	Flowing
	// Paused comes only with a Filter, which has a Fault or is Leaving. Either Splice another response, or Unpause.
	Paused
)

// Options pace a Stream.
type Options struct {
	// HeadWait is how long a stream's head waits for its first event.
	HeadWait time.Duration
	// Heartbeat, if set, is the silence after which an event stream gets a comment.
	Heartbeat time.Duration
}

// A Stream is one client's response, which may take several engines' responses to begin.
type Stream struct {
	client Client
	opts   Options
	// headSent is set once the client has a head, and committed once it has more than comments.
	headSent, committed bool
	// wrote is set by a write, and makes the next Tick set lastWrite.
	wrote     bool
	lastWrite time.Time
	// staysUntil is the earliest that the stream may pause to move.
	staysUntil time.Time
	response
}

// response is the state of one engine's response.
type response struct {
	// Usage is what the body has reported so far.
	Usage openai.Usage

	route    *openai.Route
	observer Observer
	filter   Filter // may be nil
	status   int
	fields   []byte
	length   int64
	body     http1.Body
	// framed is set if the engine's chunk lines and trailers pass on as they came.
	framed bool
	// isStream is set for an event stream, and readable if that is a 2xx and not compressed.
	isStream, readable bool

	events openai.Events
	finder openai.IDFinder
	// errorStatus is that of an error, whether the head or the body shows it.
	errorStatus int
	// heard is set by any content, output by content that is part of an answer, and generating
	// once the observer has been told of the first token.
	heard, output, generating bool

	// held is what the client has yet to get. It waits until heldUntil, and the head until headDue.
	held               []byte
	heldUntil, headDue time.Time
	// overran is set if bytes followed the end.
	ended, overran bool
	err            error
}

// Reset prepares for a client's request. The zero Client lets go of everything.
func (s *Stream) Reset(client Client, opts Options) { *s = Stream{client: client, opts: opts} }

// Begin starts on an engine's response, and drops any earlier one. fields are the header lines for
// the client, and must stay as they are until the head has been sent.
func (s *Stream) Begin(head *http1.Response, fields []byte, route *openai.Route, observer Observer) {
	s.response = response{
		route: route, observer: observer, status: head.Status, fields: fields, length: head.Length, body: http1.ResponseBody(head),
		framed: head.Chunked && !head.Bodiless() && s.client.TakesChunks(), isStream: head.IsEventStream(),
	}
	s.readable = s.isStream && head.Status < 300 && head.Header.Get("content-encoding") == nil
	if head.Status >= 300 {
		s.errorStatus = head.Status
	}
}

// Status is that of the engine's response, or of an error inside it.
func (s *Stream) Status() int { return max(s.errorStatus, s.status) }

// Started reports whether the client has a head.
func (s *Stream) Started() bool { return s.headSent }

// Committed reports whether it is too late for another attempt.
func (s *Stream) Committed() bool { return s.committed }

// Drained reports whether the engine's response has been read to its very end, and no further.
func (s *Stream) Drained() bool { return s.body.Done() && !s.overran }

// Whole reports whether all of the engine's response has arrived.
func (s *Stream) Whole() bool { return s.ended }

// Err is the cause of Failed.
func (s *Stream) Err() error { return s.err }

// Feed takes the engine's next bytes, which it may overwrite. After Ended they must stay as they
// are until Finish.
func (s *Stream) Feed(data []byte) Step {
	out, bad := s.consume(data)
	if s.filter != nil {
		if step := s.sift(out, s.body.Done()); bad == nil || step != More {
			return step
		}
		return s.Fail(bad)
	}
	if bad == nil {
		return s.advance(out, s.body.Done())
	}
	if s.committed {
		s.write(out)
	}
	return s.Fail(bad)
}

// Fail takes the error that ended the engine's bytes, which is io.EOF for a clean close.
func (s *Stream) Fail(err error) Step {
	closed := errors.Is(err, io.EOF) && s.body.EndsAtClose()
	if s.filter != nil && (closed || s.filter.Whole()) {
		return s.sift(nil, true)
	}
	if closed {
		return s.advance(nil, true)
	}
	s.err = err
	return Failed
}

// consume follows the framing of one read, and returns what of it the client is to get.
func (s *Stream) consume(data []byte) (out []byte, bad *http1.Error) {
	used, kept := 0, 0
	for used < len(data) && !s.body.Done() && bad == nil {
		var content []byte
		var n int
		content, n, bad = s.body.Next(data[used:])
		if len(content) > 0 && s.filter == nil {
			s.inspect(content)
		}
		if !s.framed && (kept > 0 || n > len(content)) {
			copy(data[kept:], content)
		}
		used, kept = used+n, kept+len(content)
	}
	s.overran = used < len(data)
	if s.framed {
		return data[:used], bad
	}
	return data[:kept], bad
}

// inspect learns what it can from a piece of the body, and changes nothing in it.
func (s *Stream) inspect(content []byte) {
	first := !s.heard
	s.heard = true
	if s.status >= 300 {
		return
	}
	s.Usage.ScanRoute(s.route, content)
	if s.route.Is(openai.CreatesResponse | openai.CreatesJob) {
		if id := s.finder.Scan(s.route, content); id != "" {
			s.observer.Created(id)
		}
	}
	if s.readable {
		before := s.events.Outputs
		s.output = s.events.Scan(s.route, content) || s.output
		s.errorStatus = s.events.Status
		s.Usage.AddEvents(s.events.Outputs - before)
		return
	}
	s.Usage.AddBytes(len(content))
	if first && bytes.HasPrefix(content, []byte(`{"error"`)) {
		s.errorStatus = openai.ErrorStatus(content)
	}
	s.output = s.errorStatus == 0
}

// advance passes bytes on, or holds them until the response has shown what it is.
func (s *Stream) advance(out []byte, ended bool) Step {
	s.ended = ended
	if ended && s.readable {
		s.events.End(s.route)
		s.errorStatus = s.events.Status
		if s.errorStatus == 0 && !s.events.Answered && s.route.Is(openai.Generates) {
			// A stream with nothing in it is one more way to fail fast.
			s.errorStatus = http.StatusBadGateway
		}
	}
	if s.committed {
		return s.forward(out)
	}
	decided := ended || len(s.held)+len(out) > maxHeldBytes
	if !s.refusing() && (decided || s.events.Answered || s.output) {
		return s.commit(out)
	}
	s.held = append(s.held, out...)
	switch {
	case s.refusing() && decided:
		return Refused
	case !s.events.Opened && s.heard && s.resumable() && s.betweenEvents():
		// Comments keep the connection alive through a long prefill, and commit to nothing.
		comments := s.held
		s.held, s.heldUntil = s.held[:0], time.Time{}
		return s.write(comments)
	}
	return More
}

// refusing reports whether the response is an error with no answer before it.
func (s *Stream) refusing() bool { return s.errorStatus != 0 && !s.events.Answered }

// resumable reports whether another engine's events could follow this response's head.
func (s *Stream) resumable() bool { return s.readable && (s.length < 0 || s.headSent) }

// betweenEvents reports whether the engine's bytes so far end where a comment can go.
func (s *Stream) betweenEvents() bool {
	return s.events.Between() && (!s.framed || s.body.BetweenChunks())
}

// Pass gives the client a Refused response after all.
func (s *Stream) Pass() Step { return s.commit(nil) }

func (s *Stream) commit(out []byte) Step {
	if s.headSent && !s.readable {
		return s.Fail(errors.New("its answer can't follow the head of a stream"))
	}
	s.committed = true
	s.observer.Committed()
	if len(s.held) > 0 {
		out, s.held = append(s.held, out...), nil
	}
	return s.forward(out)
}

func (s *Stream) forward(out []byte) Step {
	if !s.generating && (s.output || s.events.Token && !s.refusing()) {
		s.generating = true
		s.observer.FirstToken()
	}
	if s.output {
		s.output = false
		s.observer.Progress()
	}
	if s.ended {
		s.held = out
		return Ended
	}
	if len(out) == 0 && s.headSent {
		return More
	}
	return s.write(out)
}

func (s *Stream) write(out []byte) Step { return s.send(out, s.framed) }

func (s *Stream) send(p []byte, framed bool) Step {
	s.sendHead()
	s.wrote = true
	if s.client.Write(p, framed) != nil {
		return ClientGone
	}
	return More
}

func (s *Stream) sendHead() {
	if !s.headSent {
		s.headSent = true
		s.client.Head(s.status, s.fields, s.length)
	}
}

// Finish sends the end of a response that has Ended.
func (s *Stream) Finish() error {
	s.sendHead()
	return s.client.Finish(s.held, s.framed)
}

// Tick does what the time has made due. It should follow every Feed, and come again at next, unless
// that is zero. It has nothing more to do once next is zero after the first token.
func (s *Stream) Tick(now time.Time) (step Step, next time.Time) {
	if s.wrote || s.lastWrite.IsZero() {
		s.wrote, s.lastWrite = false, now
	}
	if !s.committed {
		step, next = s.tickHold(now)
	} else if s.filter != nil {
		if s.leaves(now) {
			return Paused, time.Time{}
		}
		next = now.Add(leavePeriod)
	}
	every := s.opts.Heartbeat
	if step != More || every <= 0 || !s.resumable() {
		return step, next
	}
	if now.Sub(s.lastWrite) >= every {
		// Until it is committed the client has only whole comments, whatever is held.
		if !s.committed || s.betweenEvents() {
			step = s.send(heartbeat, false)
		}
		s.wrote, s.lastWrite = false, now
	}
	return step, earliest(next, s.lastWrite.Add(every))
}

// tickHold limits how long the head, and the bytes behind it, are held back.
func (s *Stream) tickHold(now time.Time) (step Step, next time.Time) {
	s.headDue = earliest(s.headDue, now.Add(s.opts.HeadWait))
	switch {
	case s.refusing() || s.events.Token:
		s.heldUntil = earliest(s.heldUntil, now.Add(briefHold))
	case s.events.Opened:
		// These events came before the engine's scheduler saw the request, so they wait as the head does.
		s.heldUntil = earliest(s.heldUntil, now.Add(max(briefHold, s.headDue.Sub(now))))
	case s.heard && len(s.held) > 0:
		s.heldUntil = earliest(s.heldUntil, now.Add(s.opts.HeadWait))
	}
	switch {
	case !s.heldUntil.IsZero() && !now.Before(s.heldUntil) && s.refusing():
		return Refused, time.Time{}
	case !s.heldUntil.IsZero() && !now.Before(s.heldUntil):
		return s.commit(nil), time.Time{}
	case s.headSent || !s.isStream || s.refusing():
		return More, s.heldUntil
	case now.Before(s.headDue):
		return More, earliest(s.heldUntil, s.headDue)
	case s.resumable():
		return s.send(nil, false), s.heldUntil
	}
	return s.commit(nil), time.Time{}
}

// earliest takes the zero time for never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
