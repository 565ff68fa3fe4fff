package rig

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"warmpath/l7/http1"
)

// Model is the one model that the backend serves.
const Model = "demo"

// maxKeptStreams bounds the connections that a proxy may keep after its round. Those of all the peers
// would otherwise add up to more descriptors than the backend has.
const maxKeptStreams = 1000

var errAccept = errors.New("the backend can't accept")

// An event is 200 bytes. Its text is a marker and the time at which it was written, in hexadecimal.
const (
	eventBytes  = 200
	stampMarker = '@'
	stampDigits = 16
)

func putStamp(digits []byte, value uint64) {
	var raw [8]byte
	binary.BigEndian.PutUint64(raw[:], value)
	hex.Encode(digits, raw[:])
}

func chunk(content string) []byte { return fmt.Appendf(nil, "%x\r\n%s\r\n", len(content), content) }

func response(status, contentType, body string) []byte {
	return fmt.Appendf(nil, "HTTP/1.1 %s\r\nserver: uvicorn\r\ncontent-type: %s\r\ncontent-length: %d\r\n\r\n%s", status, contentType, len(body), body)
}

func eventChunk() []byte {
	const form = `data: {"id":"chatcmpl-%s","object":"chat.completion.chunk","created":1700000000,"model":"demo",` +
		`"choices":[{"index":0,"delta":{"content":"@0000000000000000"},"finish_reason":null}]}` + "\n\n"
	return chunk(fmt.Sprintf(form, strings.Repeat("a", eventBytes-len(form)+len("%s"))))
}

// Backend stands for several engines that answer at once. It answers a POST to a completions route with a
// short completion or, if its load has streams, with a stream.
type Backend struct {
	// Addrs are the engines' loopback addresses.
	Addrs []string

	load                     Load
	loop                     *loop
	pages                    map[string][]byte
	answer, event, notFound  []byte
	streamHead, streamEnding []byte
	stampAt                  int

	// The answer of the render route, around the one id that differs between requests.
	tokensBefore, tokensAfter []byte
	tokenized                 int

	streams []*backendConn // nil between the end of an answer and the request that takes its place
	cursor  int
	due     time.Duration
	ending  atomic.Bool  // set by the generator
	events  atomic.Int64 // written by the loop
}

type backendConn struct {
	socket
	head     headBuffer
	request  http1.Request
	body     http1.Body
	unread   int64  // bytes of a body with a length that are yet to be discarded
	reply    []byte // set from the head until the body ends
	streams  bool   // the reply begins a stream
	event    []byte
	left     int    // events before the answer ends, if the load's answers do
	ownToken []byte // set if the reply is from the render route
}

// StartBackend listens on that many ports.
func StartBackend(endpoints int, load Load, cpus []int) (*Backend, error) {
	l, err := newLoop()
	if err != nil {
		return nil, err
	}
	b := &Backend{load: load, loop: l}
	b.prepareAnswers()
	b.prepareTokens()
	b.ending.Store(true) // until a generator runs, a stream ends after its first event
	for range endpoints {
		if err := b.listen(); err != nil {
			l.close()
			return nil, fmt.Errorf("listen: %w", err)
		}
	}
	// A proxy may close its connections whenever it likes. The generator notices if that loses anything.
	l.start(cpus, b.tick, func(s *socket, err error) error {
		if errors.Is(err, errAccept) {
			return err
		}
		l.remove(s)
		return nil
	})
	return b, nil
}

// Close stops the backend.
func (b *Backend) Close() error { return b.loop.stop() }

// prepareTokens makes the answer of vLLM's render route, on which vllm-router's affinity depends. The ids are made
// up, but two requests share as long a prefix of them as of their text.
func (b *Backend) prepareTokens() {
	const id = "10000"
	before, after := len(b.load.Bodies[0].Before)/4, len(b.load.Bodies[0].After)/4
	tail := strings.Repeat(","+id, after) + "]}"
	whole := response("200 OK", "application/json", fmt.Sprintf(`{"token_ids":[%s%s%s`, strings.Repeat(id+",", before), id, tail))
	b.tokensBefore, b.tokensAfter = whole[:len(whole)-len(tail)-len(id)], []byte(tail)
}

func (b *Backend) prepareAnswers() {
	const ok, json = "200 OK", "application/json"
	promptTokens := len(b.load.Bodies[0].Before)/4 + len(b.load.Bodies[0].After)/4
	b.answer = response(ok, json, fmt.Sprintf(`{"id":"chatcmpl-1","object":"chat.completion","created":1700000000,"model":"demo",`+
		`"choices":[{"index":0,"message":{"role":"assistant","content":"The cache holds it."},"finish_reason":"stop"}],`+
		`"usage":{"prompt_tokens":%d,"completion_tokens":5,"total_tokens":%d}}`, promptTokens, promptTokens+5))
	b.notFound = response("404 Not Found", json, `{"detail":"Not Found"}`)
	b.pages = map[string][]byte{
		"/health":    response(ok, json, ""),
		"/version":   response(ok, json, `{"version":"0.0.0"}`),
		"/v1/models": response(ok, json, `{"object":"list","data":[{"id":"demo","object":"model","owned_by":"vllm","max_model_len":1048576}]}`),
		"/metrics": response(ok, "text/plain", "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\nvllm:kv_cache_usage_perc 0\n"+
			`vllm:cache_config_info{block_size="16",num_gpu_blocks="62500"} 1`+"\n"),
	}
	b.event = eventChunk()
	b.stampAt = bytes.IndexByte(b.event, stampMarker) + 1
	b.streamHead = []byte("HTTP/1.1 200 OK\r\nserver: uvicorn\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n")
	if b.load.Streams > maxKeptStreams {
		b.streamHead = append(b.streamHead, "connection: close\r\n"...)
	}
	b.streamHead = append(b.streamHead, "\r\n"...)
	b.streamEnding = append(chunk("data: [DONE]\n\n"), "0\r\n\r\n"...)
}

func (b *Backend) listen() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = errors.Join(unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}), unix.Listen(fd, 4096),
		b.loop.add(&socket{fd: fd, readable: func() error { return b.accept(fd) }}))
	if err != nil {
		return err
	}
	bound, err := unix.Getsockname(fd)
	if err == nil {
		b.Addrs = append(b.Addrs, fmt.Sprintf("127.0.0.1:%d", bound.(*unix.SockaddrInet4).Port))
	}
	return err
}

func (b *Backend) accept(listener int) error {
	fd, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.ECONNABORTED) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%w: %w", errAccept, err)
	}
	c := &backendConn{socket: socket{fd: fd}}
	c.readable = func() error { return b.read(c) }
	return b.loop.add(&c.socket)
}

func (b *Backend) read(c *backendConn) error {
	if c.unread > 0 {
		// With MSG_TRUNC, TCP drops the bytes and copies nothing.
		n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(c.fd), uintptr(unsafe.Pointer(&b.loop.buffer[0])), uintptr(c.unread), unix.MSG_TRUNC, 0, 0)
		if errno == unix.EAGAIN {
			return nil
		} else if errno != 0 || n == 0 {
			return errClosed
		}
		c.unread -= int64(n)
		return b.answerIfRead(c)
	}
	data, err := b.loop.receive(&c.socket)
	if len(data) == 0 {
		return err
	}
	if c.reply == nil {
		var head []byte
		if head, data, err = c.head.feed(data); head == nil {
			return err
		}
		if fault := c.request.Parse(head); fault != nil {
			return fault
		}
		b.route(c)
		c.body, c.unread = http1.RequestBody(&c.request), max(c.request.Length-int64(len(data)), 0)
	}
	for c.request.Chunked && len(data) > 0 && !c.body.Done() {
		_, n, fault := c.body.Next(data)
		if fault != nil {
			return fault
		}
		data = data[n:]
	}
	return b.answerIfRead(c)
}

func (b *Backend) route(c *backendConn) {
	generates := bytes.HasSuffix(c.request.Path, []byte("/completions"))
	c.streams = generates && b.load.Streams > 0
	if c.ownToken = c.ownToken[:0]; string(c.request.Path) == "/v1/chat/completions/render" {
		b.tokenized++
		c.ownToken = strconv.AppendInt(c.ownToken, int64(10000+b.tokenized%90000), 10)
	}
	if c.reply = b.answer; !generates {
		if c.reply = b.pages[string(c.request.Path)]; c.reply == nil {
			c.reply = b.notFound
		}
	}
}

func (b *Backend) answerIfRead(c *backendConn) error {
	if c.unread > 0 || c.request.Chunked && !c.body.Done() {
		return nil
	}
	reply := c.reply
	c.reply = nil
	if len(c.ownToken) > 0 {
		return b.loop.send(&c.socket, b.tokensBefore, c.ownToken, b.tokensAfter)
	}
	if !c.streams {
		return b.loop.send(&c.socket, reply)
	}
	c.event = slices.Clone(b.event)
	b.seat(c)
	return b.loop.send(&c.socket, b.streamHead, b.stamp(c))
}

// seat gives a new stream its place in the order of events.
func (b *Backend) seat(c *backendConn) {
	if len(b.streams) == b.load.Streams {
		if at := slices.Index(b.streams, nil); at >= 0 {
			b.streams[at], c.left = c, b.load.Events
			return
		}
	}
	// The first answers are of every length, so that the later ones begin at an even rate.
	b.streams = append(b.streams, c)
	c.left = max(1, b.load.Events*len(b.streams)/b.load.Streams)
}

// advance sends the stream at the cursor its next event, or its end.
func (b *Backend) advance() {
	c := b.streams[b.cursor]
	if c == nil || c.fd < 0 || c.blocked {
		return
	}
	next := b.streamEnding
	if b.load.Events == 0 || c.left > 0 {
		next = b.stamp(c)
	} else {
		b.streams[b.cursor] = nil
	}
	if b.loop.send(&c.socket, next) != nil {
		b.loop.remove(&c.socket)
	}
}

func (b *Backend) stamp(c *backendConn) []byte {
	putStamp(c.event[b.stampAt:], uint64(clock()))
	b.events.Add(1)
	c.left--
	return c.event
}

// tick gives each stream its events, once all are open: in turn and evenly spaced, or all together once a period.
func (b *Backend) tick(now time.Duration) (time.Duration, error) {
	if b.ending.Load() {
		b.streams = slices.DeleteFunc(b.streams, func(c *backendConn) bool {
			return c == nil || c.fd < 0 || !c.blocked && b.loop.send(&c.socket, b.streamEnding) == nil
		})
	}
	if b.load.Streams == 0 || len(b.streams) < b.load.Streams {
		b.due = now
		return now + idleWait, nil
	}
	period := time.Duration(float64(time.Second) / b.load.EventRate)
	b.due = max(b.due, now-period)
	for b.due <= now {
		b.advance()
		b.cursor = (b.cursor + 1) % b.load.Streams
		if !b.load.Burst {
			b.due += period / time.Duration(b.load.Streams)
		} else if b.cursor == 0 {
			b.due += period
		}
	}
	return b.due, nil
}
