package proxy

import (
	"errors"
	"io"
	"os"
	"time"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

const heartbeat = ": keep-alive\n\n"

var (
	crlf      = []byte("\r\n")
	lastChunk = []byte("0\r\n\r\n")
)

// reframing is how the engine's framing becomes the client's.
type reframing uint8

const (
	// asIs passes the bytes on as they came, chunk lines and trailers included.
	asIs reframing = iota
	// addChunks is for a body that ends at close, so that the client can tell its end from a cut.
	addChunks
	// bare sends only the content, to a HTTP/1.0 client, and ends it by closing.
	bare
)

// stream is a response on its way from a leg to the client.
type stream struct {
	*exchange
	leg     *leg
	framing http1.Body
	mode    reframing
	// success is set for a 2xx status, and events for an event stream that is not compressed.
	success, events bool
	// generating is set from the first token on, and betweenEvents while a comment may be added.
	generating, betweenEvents bool
	lastWrite                 time.Time
	// headDue, if set, is when a stream's head goes out without a first event.
	headDue time.Time
	finder  openai.IDFinder
	loans   loans
}

// relay gives the client the response whose head l has read. It returns a fault only if the
// client has had no byte of it, and can still be given another.
//
// Each read is written before the next is made, so a slow client slows the engine.
func (x *exchange) relay(l *leg, data []byte) *fault {
	s := stream{exchange: x, leg: l, betweenEvents: true}
	// The head waits for the body, which saves a write and keeps a retry possible.
	if s.begin() && len(data) == 0 {
		s.headDue = time.Now().Add(x.view.Timeouts.StreamHead)
		s.lastWrite = time.Now()
		s.arm()
	}
	for {
		out, bad := s.consume(data)
		switch {
		case bad != nil:
			if x.started {
				s.write(out)
			}
			return s.cut(l.fail(faultBroken, bad))
		case s.framing.Done():
			s.finish(out)
			return nil
		case len(out) > 0 && !s.write(out):
			return nil
		}

		var err error
		switch data, err = s.read(); {
		case errors.Is(err, io.EOF) && s.framing.EndsAtClose():
			s.finish(nil)
			return nil
		case err != nil:
			return s.cut(l.fail(faultBroken, err))
		}
	}
}

// begin builds the client's head, and reports whether the response is a stream.
func (s *stream) begin() (streaming bool) {
	response := &s.leg.conn.Response
	s.framing = http1.ResponseBody(response)
	s.success = response.Status < 300
	streaming = isEventStream(response.Header)
	s.events = streaming && response.Header.Get("content-encoding") == nil
	s.usage.Reset()

	s.startHead(response.Status)
	s.copyFields(response)
	if streaming && response.Header.Get("x-accel-buffering") == nil {
		// Without this, nginx in front of us would hold events back.
		s.head = append(s.head, "X-Accel-Buffering: no\r\n"...)
	}
	switch {
	case response.Bodiless():
	case response.Length >= 0:
		s.head = http1.AppendNumber(s.head, "Content-Length", response.Length)
		s.betweenEvents = false
	case s.request.Minor == 0:
		s.mode = bare
	default:
		s.head = append(s.head, "Transfer-Encoding: chunked\r\n"...)
		if !response.Chunked {
			s.mode = addChunks
		}
	}
	s.endHead(s.mode != bare)
	return streaming
}

// consume follows the framing of one read, and returns what of it the client is to get.
func (s *stream) consume(data []byte) (out []byte, bad *http1.Error) {
	used, kept := 0, 0
	for used < len(data) && !s.framing.Done() && bad == nil {
		var content []byte
		var n int
		content, n, bad = s.framing.Next(data[used:])
		used += n
		if len(content) > 0 {
			s.notice(content)
		}
		if s.mode == bare {
			kept += copy(data[kept:], content)
		}
	}
	s.leg.reusable = s.framing.Done() && used == len(data) && s.leg.conn.Response.KeepAlive
	if s.mode == bare {
		return data[:kept], bad
	}
	return data[:used], bad
}

// notice learns what it can from a piece of the body, and changes nothing in it.
func (s *stream) notice(content []byte) {
	l := s.leg
	first := l.heardAt.IsZero()
	l.heardAt = time.Now()
	s.betweenEvents = s.events && l.conn.Response.Length < 0 && endsEvent(content)
	if s.success {
		s.usage.Scan(content)
		if s.route.Is(openai.Stores) {
			if id := s.finder.Scan(content); id != "" {
				s.proxy.owners.record(id, l.Target)
			}
		}
		if !s.generating && (!s.events || openai.HasToken(s.route, content)) {
			s.generating, first = true, true
			s.noteFirstToken()
		}
		if s.generating && content[0] != ':' && !s.route.Is(openai.Cheap) {
			l.Target.NoteProgress()
		}
	}
	if first {
		// From here on the idle timeout applies, which may be the nearer one.
		s.arm()
	}
}

func (s *stream) noteFirstToken() {
	l := s.leg
	if !l.streamed {
		// The whole generation is over, which says nothing of how long its prefill took.
		l.stopWaiting()
		return
	}
	l.firstToken()
	s.record.TTFT = s.elapsed()
	s.proxy.meters.ttft.Update(s.record.TTFT.Seconds())
	l.Target.ttfts[l.Target.ttftNext.Add(1)%recentTTFTs].Store(int64(s.record.TTFT))
}

// arm sets the socket's deadline for the next thing that silence should bring about.
func (s *stream) arm() {
	if s.framing.Done() {
		return
	}
	deadline := s.leg.deadline()
	if !s.started && !s.headDue.IsZero() && s.headDue.Before(deadline) {
		deadline = s.headDue
	}
	if every := s.view.Timeouts.Heartbeat; every > 0 && s.events {
		next := s.lastWrite.Add(every)
		if now := time.Now(); !next.After(now) {
			next = now.Add(every)
		}
		if next.Before(deadline) {
			deadline = next
		}
	}
	s.leg.conn.SetDeadline(deadline)
}

// read waits for the engine's next bytes, and sends heartbeats meanwhile.
func (s *stream) read() ([]byte, error) {
	if err := s.lend(); err != nil {
		return nil, err
	}
	for {
		data, err := s.leg.conn.Read()
		if err != os.ErrDeadlineExceeded { //nolint:errorlint // Read returns it bare
			return data, err
		}
		now := time.Now()
		if !now.Before(s.leg.deadline()) {
			return nil, err
		}
		every := s.view.Timeouts.Heartbeat
		beatDue := every > 0 && s.events && now.Sub(s.lastWrite) >= every
		if !s.started && !s.headDue.IsZero() && (beatDue || !now.Before(s.headDue)) {
			// If a write fails the connection is reset, which interrupts the next read.
			s.write(nil)
		}
		if beatDue {
			s.beat()
		}
		s.arm()
	}
}

// beat sends a comment, if the stream stands where one can go.
func (s *stream) beat() {
	beat := []byte(heartbeat)
	switch {
	case !s.betweenEvents || !s.started:
		return
	case s.mode == addChunks || s.mode == asIs && s.framing.BetweenChunks():
		beat = append(append(http1.AppendChunkSize(nil, len(beat)), beat...), crlf...)
	case s.mode == asIs:
		return
	}
	s.wrote(s.client.Write(beat))
	s.lastWrite = time.Now()
}

// frame returns what goes before and after some bytes for the client, the head included if it
// is still due.
func (s *stream) frame(out []byte) (before, after []byte) {
	if s.started {
		s.head = s.head[:0]
	}
	if s.mode == addChunks && len(out) > 0 {
		s.head, after = http1.AppendChunkSize(s.head, len(out)), crlf
	}
	return s.head, after
}

// write passes bytes on, and reports whether the client is still there.
func (s *stream) write(out []byte) bool {
	before, after := s.frame(out)
	first := !s.started
	if first {
		s.commit()
	}
	if !s.wrote(s.client.Write(before, out, after)) {
		return false
	}
	// Time spent waiting for the client is not the engine's silence.
	if s.lastWrite = time.Now(); !s.leg.heardAt.IsZero() {
		s.leg.heardAt = s.lastWrite
	}
	if first && s.view.Timeouts.Heartbeat > 0 {
		s.arm()
	}
	return true
}

// commit marks the point after which there is no retry, and lets the request's body go.
func (s *stream) commit() {
	s.started = true
	s.dropPlan()
	if s.leg.conn.Uploaded() {
		s.client.ReleaseBody()
	}
}

// finish sends the end of a whole response. The lease and the connection go back first, so that
// the client's next request finds them.
func (s *stream) finish(out []byte) {
	l := s.leg
	if s.success {
		l.succeeded()
		if s.usage.CachedKnown && s.usage.PromptTokens > 0 && l.Role != RoleDecode {
			l.ticket.Usage(s.usage.PromptTokens, s.usage.CachedTokens)
		}
	}
	buffer := l.conn.KeepBuffer()
	defer buffer.Free()
	l.release()
	before, after := s.frame(out)
	if s.mode == addChunks {
		after = lastChunk
	}
	s.started = true
	s.wrote(s.client.WriteLast(before, out, after))
}

// cut ends a response that the engine didn't finish, in a way that the client can't mistake for
// its end. If the client has had nothing, it hands the fault back instead.
func (s *stream) cut(f *fault) *fault {
	if !s.started {
		return f
	}
	s.keepAlive, s.record.EndedBy = false, f.endedBy()
	if f.kind == faultCancelled && s.ctx.Err() == nil {
		// The other half of a split failed.
		s.record.EndedBy = EndedEngine
	}
	if s.mode == bare {
		s.client.Reset()
	}
	return nil
}
